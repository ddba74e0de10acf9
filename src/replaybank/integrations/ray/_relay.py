"""Runs the fan-out in a Ray task on the learner's machine, so that the learner makes no Ray calls.

They talk through a Unix socket, with one message of several requests on its way at a time. The
relay holds nothing that the learner lacks, so after any fault a new one gets that message again.
"""

import contextlib
import io
import itertools
import os
import pickle
import selectors
import socket
import struct
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from replaybank.integrations.ray._fan_out import FanOut, Reply, Request, is_ready

_HEADER = struct.Struct("<QQ")  # the pickle's bytes, and how many large arrays follow it
_LARGE_BYTES = 1 << 16  # such an array is not copied into the pickle and out again
_START_SECONDS = 60


@dataclass(slots=True)
class Call:
    """A request, and its reply once that has come."""

    number: int
    request: Request
    reply: Reply | None = None


class Relay:
    """The learner's end. Requests are carried out in order."""

    def __init__(self, actors: list[Any], timeout: float, prefetch: int, runtime_env: Any) -> None:
        self._actors, self._timeout, self._runtime_env = actors, timeout, runtime_env
        # The fewest with which a message's reply is wanted before the next message is full.
        self._draws_a_message = prefetch // 2 + 1
        self._calls: list[tuple[Call, bytes]] = []  # without replies, each with its pickle
        self._sent = 0  # how many of them the relay has
        self._patience = timeout + 5  # it outlasts the relay's wait for a shard
        self._serials = itertools.count()
        self._start()

    def send(self, call: Call) -> None:
        """Send a request, or keep a draw until there are enough for a message."""
        pickler = pickle if call.request.draw else cloudpickle  # a job may hold users' functions
        self._calls.append((call, pickler.dumps(tuple(call.request))))
        if not call.request.draw or len(self._calls) - self._sent >= self._draws_a_message:
            try:
                self._receive()
                self._transmit()
            except OSError:
                self._in_step = False  # so `wait` starts a new relay

    def wait(self, call: Call) -> None:
        """Get this call's reply. It raises OSError if a new relay fails too."""
        faults = 0
        while call.reply is None:
            try:
                if not self._in_step:
                    self.close()
                    self._start()
                self._transmit()
                self._receive()
            except OSError:
                self._in_step = False
                if (faults := faults + 1) > 1:
                    raise

    def settle(self) -> None:
        """Wait until the shards have carried out every request."""
        with contextlib.suppress(OSError):  # the learner's next call reports it
            if self._calls:
                self.wait(self._calls[-1][0])

    def close(self) -> None:
        """The relay then ends by itself."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold it open
        self._close_socket()

    def _transmit(self) -> None:
        if self._in_step and not self._sent:
            self._in_step = False
            _write(self._socket, pickle.dumps([request for _, request in self._calls]), [])
            self._sent, self._in_step = len(self._calls), True

    def _receive(self) -> None:
        deadline = time.monotonic() + self._patience
        # In short waits, since a signal handler that uses the replay takes the reply itself.
        while self._in_step and self._sent and not self._selector.select(0.1):
            if time.monotonic() > deadline:
                raise TimeoutError("it gave no reply")
        if self._in_step and self._sent:
            self._in_step = False
            for (call, _), reply in zip(self._calls, _read(self._socket), strict=False):
                call.reply = Reply(*reply)
            self._calls, self._sent, self._in_step = self._calls[self._sent :], 0, True

    def _start(self) -> None:
        fan_out = FanOut(self._actors, self._timeout, next(self._serials))
        try:
            self._socket = self._start_task(fan_out)
        except OSError:  # Ray's workers cannot reach this process, as through Ray Client
            self._socket, far_end = socket.socketpair()
            threading.Thread(target=_serve, args=(far_end, fan_out), daemon=True).start()
        self._close_socket = weakref.finalize(self, self._socket.close)
        self._socket.settimeout(self._patience)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        # False during a transfer, so that the call after Ctrl-C never meets half a message.
        self._sent, self._in_step = 0, True

    def _start_task(self, fan_out: FanOut) -> socket.socket:
        if not hasattr(socket, "AF_UNIX"):
            raise ConnectionError("this system has no Unix sockets")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        task = ray.remote(relay).options(
            num_cpus=0, max_retries=0, scheduling_strategy=here, runtime_env=self._runtime_env
        )
        # Only this user can enter the folder, and it is gone once the relay has connected.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := os.path.join(folder, "relay"))
            listener.listen(1)
            listener.settimeout(0.1)
            running = task.remote(path, key := os.urandom(16), fan_out)
            for _ in range(10 * _START_SECONDS):
                with contextlib.suppress(TimeoutError):
                    connection = listener.accept()[0]
                    connection.sendall(key)
                    return connection
                if is_ready(running):
                    break
        raise ConnectionError("the relay did not connect")


def relay(path: str, key: bytes, fan_out: FanOut) -> None:
    """The task, which lasts until the learner's end closes."""
    with socket.socket(socket.AF_UNIX) as connection:
        # A task that starts late finds the folder gone, and any user can have made another.
        if not connection.connect_ex(path) and connection.recv(len(key), socket.MSG_WAITALL) == key:
            _serve(connection, fan_out)


def _serve(connection: socket.socket, fan_out: FanOut) -> None:
    with connection, contextlib.suppress(OSError):
        while True:
            replies = fan_out.exchange([Request(*pickle.loads(data)) for data in _read(connection)])
            _write(connection, *_pickled([tuple(reply) for reply in replies]))


class _Pickler(cloudpickle.Pickler):
    """Gives an array a form that loads in one native call, which NumPy's own does not."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size:
            memory = pickle.PickleBuffer(np.require(value, None, ["C", "W"]).data)
            return np.ndarray, (value.shape, value.dtype.str, memory)
        return super().reducer_override(value)


def _pickled(message: Any) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the large arrays that it leaves out."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes >= _LARGE_BYTES:
            large.append(data)
        return data.nbytes < _LARGE_BYTES

    _Pickler(file := io.BytesIO(), 5, is_small).dump(message)
    return file.getvalue(), large


def _write(connection: socket.socket, data: bytes, large: list[memoryview]) -> None:
    sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
    connection.sendall(_HEADER.pack(len(data), len(large)) + sizes + data)
    for array in large:
        connection.sendall(array)


def _read(connection: socket.socket) -> Any:
    def take(size: int) -> memoryview:
        rest = data = np.empty(size, np.uint8).data
        while rest:
            if not (count := connection.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
        return data

    size, count = _HEADER.unpack(take(_HEADER.size))
    data = take(8 * count + size)
    large = [take(size) for size in struct.unpack_from(f"<{count}Q", data)]
    return pickle.loads(data[8 * count :], buffers=large)
