"""The actor's side: takes steps as a Buffer does, and sends them to a shard in batches."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from replaybank._casting import Ids, as_flags, as_numbers, pick_rows
from replaybank._errors import InputError, warn
from replaybank._recording.record import record
from replaybank._store import writing
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.schema import Steps
from replaybank._store.store import Store
from replaybank._store.streams import Stream
from replaybank.integrations.ray._mass_field import mass_field_of
from replaybank.integrations.ray._messages import read_steps
from replaybank.integrations.ray._outbox import Outbox, Settings
from replaybank.integrations.ray._shard_client import ProcessLock, ShardError


class Writer:
    """Adds steps to a ShardedReplay, from any process in the cluster. `replay.writer()` makes one.

    It has a Buffer's writing methods and checks, but they return no ids. Steps wait here until
    there is a batch of them, so use it in a `with` block, or call `close`. Passing it to a task or
    an actor makes a new writer, with streams of its own. It is thread-safe.

    A write that raises ShardError has kept its steps, so do not repeat it.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, size = settings, settings.batch_steps
        # Steps pass through a small buffer, so a bad one is refused by the call that brings it.
        self._stage = Buffer(2 * size, like=settings.like, frame_stack=settings.frame_stack)
        self._outbox = Outbox(store_of(self._stage), settings)
        self._mass_field = mass_field_of(settings.select)
        self._lock, self._copies = ProcessLock(), itertools.count()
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
        given = (obs, action, reward, next_obs, terminated, truncated)
        with self._lock:
            if self._mass_field:
                self._mass_field.check(given, extras, ())
            self._make_room(1)
            self._stage.add(*given, stream=stream, **extras)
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
        next_known: Any = None,
        **extras: Any,
    ) -> None:
        """As Buffer.add_vector."""
        given = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        self._write_streams(Buffer.add_vector, given, streams, where, next_known)

    def extend_vector(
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
        next_known: Any = None,
        **extras: Any,
    ) -> None:
        """As Buffer.extend_vector."""
        given = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        self._write_streams(Buffer.extend_vector, given, streams, where, next_known)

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
        given = (obs, action, reward, next_obs, terminated, truncated)
        count = as_numbers("reward", reward).size
        if self._mass_field and count:
            self._mass_field.check(given, extras, (count,))

        def copy(checked: Store, ids: Ids) -> None:
            steps, next_known = read_steps(checked, ids)
            # As given, since the stage warns of truncations that are terminated too.
            steps = steps._replace(truncated=as_flags("truncated", truncated)[ids])
            writing.extend(store_of(self._stage), steps, stream, next_known)

        self._write_many(count, lambda buffer: buffer.extend(*given, stream=stream, **extras), copy)

    def cut(self, stream: Stream | None = None) -> None:
        """As Buffer.cut. The shard learns of it with the next batch."""
        with self._lock:
            self._stage.cut(stream)

    def record(
        self,
        env: Any,
        *,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        action_key: str | None = None,
    ) -> Any:
        """As `replaybank.record`, adding the steps to this writer."""
        target = _RecorderTarget(self, self._stage)
        return record(env, target, info_keys=info_keys, action_key=action_key)

    def flush(self) -> None:
        """Send every step, and wait until the shards have them."""
        with self._lock:
            self._outbox.flush()
            self._send_at = math.inf
            self._outbox.report_problems()

    def close(self) -> None:
        """Cut the open episodes, and flush."""
        with self._lock:
            if not self._closed:
                self.cut()
                self._outbox.flush(closing=True)
                self._closed = True
                self._outbox.report_problems()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies take the shards in turn, so that one writer can be handed to many actors."""
        settings = self._settings._replace(before_write=None)
        if not settings.pinned:
            home = (settings.home + next(self._copies)) % len(settings.actors)
            settings = settings._replace(home=home)
        return Writer, (settings,)

    def __del__(self) -> None:
        outbox = getattr(self, "_outbox", None)
        if outbox and outbox.unsent and not outbox.shut_down:
            warn(f"a writer was dropped with {outbox.unsent:,} steps unsent; call its close first")

    def __repr__(self) -> str:
        return f"<Writer to shard {self._settings.home}>"

    def _write_streams(
        self, method: Callable[..., Ids], given: Steps, streams: Any, where: Any, next_known: Any
    ) -> None:
        shape = as_numbers("reward", given.reward).shape
        if self._mass_field:
            self._mass_field.check(given, given.extras, shape, where)

        def write(buffer: Buffer) -> Ids:
            masks = {"where": where, "next_known": next_known}
            ids = method(buffer, *given[:-1], streams=streams, **masks, **given.extras)
            return ids if ids.ndim == 1 else ids[ids >= 0]

        def copy(checked: Store, ids: Ids) -> None:
            assert checked.schema is not None
            steps, known = read_steps(checked, ids)
            mask = np.ones(shape, bool) if where is None else as_flags("where", where)
            # As given, since the stage warns of truncations that are terminated too.
            truncated = pick_rows("truncated", given.truncated, mask)[ids]
            steps = steps._replace(truncated=as_flags("truncated", truncated))
            names = checked.read(ids, ["stream"])["stream"].tolist()
            writing.add_rows(store_of(self._stage), checked.schema, steps, names, known)

        self._write_many(math.prod(shape), write, copy)

    def _write_many(
        self, count: int, write: Callable[[Buffer], Ids], copy: Callable[[Store, Ids], None]
    ) -> None:
        """Stage a write. One that is too large goes to a new buffer, and is copied in pieces.

        So a bad step refuses the whole write, before any piece is sent.
        """
        with self._lock:
            if count <= self._stage.capacity:
                self._make_room(count)
                write(self._stage)
            else:
                stage, size = store_of(self._stage), self._settings.batch_steps
                like = stage.schema if stage.started else stage.like
                whole = Buffer(count, like=like, frame_stack=self._settings.frame_stack)
                with store_of(whole).warnings_muted():  # the stage will give them
                    ids = write(whole)
                failure = None
                for start in range(0, len(ids), size):
                    self._make_room(size)
                    copy(store_of(whole), ids[start : start + size])
                    try:
                        if failure is None:
                            self._outbox.keep_pace()
                    except ShardError as error:  # the other pieces are kept too
                        failure = error
                if failure:
                    raise failure
            self._send_if_due()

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
        elif self._send_at == math.inf:
            self._send_at = now + self._settings.max_delay
        if self._outbox.keep_pace():
            self._outbox.report_problems()


class _RecorderTarget(Buffer):
    """A writer as the Buffer that `record` takes. The stage numbers its recorders."""

    def __init__(self, writer: Writer, stage: Buffer) -> None:
        self._store = store_of(stage)
        vars(self).update(add=writer.add, add_vector=writer.add_vector, cut=writer.cut)
