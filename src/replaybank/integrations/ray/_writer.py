"""The actor's side: takes steps as a Buffer does, and sends them to a shard in batches."""

import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from replaybank._casting import as_numbers
from replaybank._errors import InputError, warn
from replaybank._recording.record import record
from replaybank._sampling.selectors import Prioritized
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.schema import Schema
from replaybank._store.storage import FrameStack
from replaybank._store.streams import Stream
from replaybank.integrations.ray import _parcels
from replaybank.integrations.ray._outbox import Outbox, Post
from replaybank.integrations.ray._priorities import ErrorCheck


@dataclasses.dataclass(frozen=True)
class Settings:
    post: Post
    pinned: bool
    batch_steps: int
    max_delay: float
    schema: Schema | None
    frame_stack: FrameStack
    prioritized: Prioritized | None


class Writer:
    """Adds steps to a ShardedReplay, from any process in the cluster. `replay.writer()` makes one.

    It has a Buffer's writing methods and checks, but they return no ids. Steps wait here until
    there is a batch of them, so use it in a `with` block, or call `close`. Passing it to a task or
    an actor makes a new writer, with streams of its own. It is thread-safe.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Steps pass through a small buffer, so a bad one is refused by the call that brings it.
        self._stage = self._new_stage(settings.schema, 2 * settings.batch_steps)
        self._outbox = Outbox(self._stage, settings.post)
        self._errors = ErrorCheck(settings.prioritized)
        self._lock, self._copies = threading.RLock(), itertools.count()
        self._send_at, self._closed = math.inf, False

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: Stream = 0,
        **extras: Any,
    ) -> None:
        """As Buffer.add."""
        with self._lock:
            self._errors.require_initial(_named(obs, action, reward, extras), ())
            self._make_room(1)
            step = (obs, action, reward, next_obs, terminated, truncated)
            self._stage.add(*step, stream=stream, **extras)
            self._send_if_due()

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Iterable[Stream] | None = None,
        where: Any = None,
        **extras: Any,
    ) -> None:
        """As Buffer.add_vector."""
        count = as_numbers("reward", reward).size
        with self._lock:
            self._errors.require_initial(_named(obs, action, reward, extras), (count,), where)
            target = self._buffer_for(count)
            steps = (obs, action, reward, next_obs, terminated, truncated)
            with self._unwarned(target):
                ids = target.add_vector(*steps, streams=streams, where=where, **extras)
            for rows in self._pieces(target):
                own = _parcels.read_steps(target, ids[rows])[0]
                own = own._replace(next_obs=None) if next_obs is None else own
                names = target.read(ids[rows], ["stream"]).stream.tolist()
                self._stage.add_vector(*own[:-1], streams=names, **own.extras)
            self._send_if_due()

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: Stream = 0,
        **extras: Any,
    ) -> None:
        """As Buffer.extend."""
        count = as_numbers("reward", reward).size
        with self._lock:
            if count:
                self._errors.require_initial(_named(obs, action, reward, extras), (count,))
            target = self._buffer_for(count)
            steps = (obs, action, reward, next_obs, terminated, truncated)
            with self._unwarned(target):
                ids = target.extend(*steps, stream=stream, **extras)
            for rows in self._pieces(target):
                _parcels.extend(self._stage, *_parcels.read_steps(target, ids[rows]), stream)
            self._send_if_due()

    def cut(self, stream: Stream | None = None) -> None:
        """As Buffer.cut. The shard learns of it with the next batch."""
        with self._lock:
            self._stage.cut(stream)

    def record(self, env: Any, *, info_keys: Iterable[str] | Mapping[str, Any] = ()) -> Any:
        """As `replaybank.record`, adding the steps to this writer."""
        return record(env, _AsBuffer(self), info_keys=info_keys)

    def flush(self) -> None:
        """Send every step, and wait until the shards have them."""
        with self._lock:
            self._outbox.drain()
            self._send_at = math.inf
            self._outbox.pass_on_news()

    def close(self) -> None:
        """Cut the open episodes, and flush."""
        with self._lock:
            if not self._closed:
                self.cut()
                self._outbox.drain()
                self._closed = True
                self._outbox.close()
                self._outbox.pass_on_news()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies take the shards in turn, so that one writer can be handed to many actors."""
        settings, post = self._settings, self._settings.post
        if not settings.pinned:
            home = (post.home + next(self._copies)) % len(post.actors)
            settings = dataclasses.replace(settings, post=dataclasses.replace(post, home=home))
        return Writer, (settings,)

    def __del__(self) -> None:
        if (
            hasattr(self, "_outbox")
            and (unsent := self._outbox.unsent)
            and not self._outbox.in_vain
        ):
            warn(f"a writer was dropped with {unsent:,} steps unsent; call its close first")

    def __repr__(self) -> str:
        return f"<Writer to shard {self._settings.post.home}>"

    def _new_stage(self, schema: Schema | None, capacity: int) -> Buffer:
        return Buffer(capacity, like=schema, frame_stack=self._settings.frame_stack)

    def _buffer_for(self, count: int) -> Buffer:
        """A write too large for the stage is checked whole in a buffer of its own first."""
        if count <= self._stage.capacity:
            self._make_room(count)
            return self._stage
        store = store_of(self._stage)
        return self._new_stage(store.schema if store.started else store.like, count)

    def _unwarned(self, target: Buffer) -> AbstractContextManager[None]:
        """Only the stage warns of mistakes, since every step comes to it in the end."""
        return nullcontext() if target is self._stage else store_of(target).warnings_muted()

    def _pieces(self, checked: Buffer) -> Iterable[slice]:
        """The rows still to be staged, making room for each piece in turn."""
        size = self._settings.batch_steps
        for start in range(0, 0 if checked is self._stage else len(checked), size):
            self._make_room(size)
            yield slice(start, start + size)

    def _make_room(self, count: int) -> None:
        if self._closed:
            raise InputError("this writer is closed; replay.writer() makes another")
        if self._outbox.unsent + count > self._stage.capacity:
            self._outbox.send()

    def _send_if_due(self) -> None:
        now = time.monotonic()
        if self._outbox.unsent >= self._settings.batch_steps or now >= self._send_at:
            self._outbox.send()
            self._send_at = now + self._settings.max_delay
            self._outbox.pass_on_news()
        elif self._send_at == math.inf:
            self._send_at = now + self._settings.max_delay


class _AsBuffer(Buffer):
    """As much of a buffer as a recorder uses."""

    def __init__(self, writer: Writer) -> None:
        self._store = store_of(writer._stage)
        vars(self).update(add=writer.add, add_vector=writer.add_vector, cut=writer.cut)


def _named(obs: Any, action: Any, reward: Any, extras: dict[str, Any]) -> dict[str, Any]:
    return {"obs": obs, "action": action, "reward": reward, **extras}
