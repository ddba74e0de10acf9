"""Batches for PyTorch: as an IterableDataset, or drawn ahead in a background thread."""

import functools
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from replaybank._arguments import instance_of, whole_number
from replaybank._batch import Batch, converted, require_device
from replaybank._errors import InputError, warn
from replaybank._nested import leaves
from replaybank._optional import require
from replaybank._sampling.mix import Mix, mixer_of, samplers_of
from replaybank._sampling.sampler import BaseSampler, Sampler, source_of
from replaybank._store.buffer import store_of
from replaybank._store.rate_limit import STOP_WAITING

torch = require("torch", extra="torch", purpose="replaybank.integrations.torch")

__all__ = ["Prefetcher", "ReplayDataset"]

_LONGEST_CLOSE = 5.0  # seconds; a thread that is stuck in a callback, or on a lock, is left behind


class ReplayDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined]
    """Yields `batches` batches of tensors from a Sampler or Mix, or goes on for ever.

    Give a DataLoader `batch_size=None`. Its workers each draw different batches: from the steps of
    a shared buffer as they arrive, and otherwise from those held when the workers started.
    Priorities belong to a sampler, so later updates never reach a worker. A worker's
    batches follow from the source's seed, PyTorch's seed and the process's rank.
    """

    _rank = 0  # of the process that pickled it, since a spawned worker is in no process group

    def __init__(
        self,
        source: BaseSampler[Any] | Mix,
        batch_size: int,
        *,
        batches: int | None = None,
        device: Any = None,
    ) -> None:
        _require_source(source)
        self._source, self._batch_size = source, whole_number("batch_size", batch_size)
        self._batches = None if batches is None else whole_number("batches", batches, 0, 2**62)
        self._device, self._passes = device, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rank": _rank()}

    def __iter__(self) -> Iterator[Batch]:
        source, worker, first, step = self._source, torch.utils.data.get_worker_info(), 0, 1
        if worker is not None:
            first, step = worker.id, worker.num_workers
            self._passes += 1  # a persistent worker keeps its seed from one pass to the next
            _reseed(source, [worker.seed, self._passes], _rank() or self._rank)
            if worker.id == 0:
                _warn_of_frozen_priorities(source)
        require_device(torch, self._device)
        for _ in itertools.count() if self._batches is None else range(first, self._batches, step):
            yield _on_device(source.sample(self._batch_size), self._device)


class Prefetcher(Iterator[Batch]):
    """Keeps up to `depth` batches of tensors ready, drawn by a background thread.

    So a batch can predate the last `depth + 1` priority updates. An error in the thread is raised
    by the `next` that would have given its batch. Use it in a `with` block, or call `close`.

    For a CUDA device the copy runs on a stream of its own. A batch is ready for the stream that is
    current when `next` gives it.
    """

    def __init__(
        self, source: BaseSampler[Any] | Mix, batch_size: int, *, depth: int = 2, device: Any = None
    ) -> None:
        _require_source(source)
        draw = functools.partial(source.sample, whole_number("batch_size", batch_size))
        self._ready: queue.Queue[Any] = queue.Queue(whole_number("depth", depth))
        self._stop, self._transfer, self._pid = threading.Event(), _Transfer(device), os.getpid()
        # The thread knows nothing of this object, so dropping the object can stop the thread.
        arguments = (draw, self._transfer, self._ready, self._stop)
        thread = threading.Thread(target=_fill, args=arguments, daemon=True)
        self._finalizer = weakref.finalize(
            self, _shut_down, thread, self._ready, self._stop, self._pid
        )
        thread.start()

    def __next__(self) -> Batch:
        if os.getpid() != self._pid:
            raise InputError("a Prefetcher's thread does not survive a fork; make a new one here")
        while not self._stop.is_set():
            try:
                item = self._ready.get(timeout=0.1)
            except queue.Empty:
                continue
            if not isinstance(item, BaseException):
                return self._transfer.finish(*item)
            self.close()
            raise item
        raise StopIteration

    def close(self) -> None:
        """Stop the thread, and wait for it, though for no more than a few seconds."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Transfer:
    """Takes batches to a device: `start` in one thread, and `finish` in the one that uses them."""

    def __init__(self, device: Any) -> None:
        require_device(torch, device)
        self._device, self._stream = device, None
        if _is_cuda(device):
            self._stream = torch.cuda.Stream(device)
            self._device = self._stream.device  # with its index, since threads differ in theirs

    def start(self, batch: Batch) -> tuple[Batch, Any]:
        """The batch of tensors, and on CUDA the event of its copy's end."""
        if self._stream is None:
            return batch.to_torch(self._device), None
        with torch.cuda.stream(self._stream):
            return _on_device(batch, self._device), self._stream.record_event()

    def finish(self, batch: Batch, copied: Any) -> Batch:
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for leaf in leaves(batch):
                if isinstance(leaf, torch.Tensor):
                    leaf.record_stream(stream)  # or a later copy could reuse its memory too soon
        return batch


def _require_source(source: Any) -> None:
    instance_of("source", source, BaseSampler, Mix, wanted="Sampler, Mix or ShardedReplay")


def _is_cuda(device: Any) -> bool:
    try:
        return device is not None and torch.device(device).type == "cuda"
    except (TypeError, ValueError, RuntimeError):
        return False  # to_torch says what is wrong with it


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    found = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return int(next(filter(str.isdecimal, found), 0))


def _reseed(source: BaseSampler[Any] | Mix, words: list[int], rank: int) -> None:
    """Seed a worker's copy of the source from these words, the rank, and any seeds it was given."""
    inner = mixer_of(source) if isinstance(source, Mix) else source_of(source)
    for rng in (inner.rng, *(source_of(sampler).rng for sampler in samplers_of(source))):
        words += rng.random.state if rng.seeded else []
    inner.reseed(np.random.SeedSequence([*words, rank] if rank else words))


def _warn_of_frozen_priorities(source: BaseSampler[Any] | Mix) -> None:
    samplers = [sampler for sampler in samplers_of(source) if isinstance(sampler, Sampler)]
    if any(source_of(s).prioritized and store_of(s.buffer).storage.shared for s in samplers):
        warn(
            "a DataLoader worker sees a shared buffer's new steps, but not the learner's priority "
            "updates; use Prefetcher, or num_workers=0, with Prioritized"
        )


def _on_device(batch: Batch, device: Any) -> Batch:
    if not _is_cuda(device):
        return batch.to_torch(device)
    return converted(
        batch, lambda array: torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    )


def _fill(
    draw: Callable[[], Batch], transfer: _Transfer, ready: queue.Queue[Any], stop: threading.Event
) -> None:
    STOP_WAITING.set(stop)
    try:
        while not stop.is_set():
            ready.put(transfer.start(draw()))
    except BaseException as error:
        ready.put(error)


def _shut_down(
    thread: threading.Thread, ready: queue.Queue[Any], stop: threading.Event, pid: int
) -> None:
    if os.getpid() != pid:  # the thread is not here, and may have left the queue locked
        return
    stop.set()
    deadline = time.monotonic() + _LONGEST_CLOSE
    while thread.is_alive() and thread is not threading.current_thread():
        while not ready.empty():
            ready.get_nowait()
        if time.monotonic() > deadline:
            return
        thread.join(0.01)
