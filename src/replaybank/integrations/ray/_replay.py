"""The learner's side: one sampler over all the shards."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from replaybank._arguments import real_number, seed_sequence, truth_value, whole_number
from replaybank._batch import Batch
from replaybank._casting import as_ids
from replaybank._errors import InputError, InputTypeError
from replaybank._paths import as_path
from replaybank._sampling.filters import Has, filters_of
from replaybank._sampling.hindsight import Hindsight
from replaybank._sampling.rewards import Reward
from replaybank._sampling.rng import Rng
from replaybank._sampling.sampler import BaseSampler, Sampler, source_of
from replaybank._sampling.selectors import Earliest, Recent, Selector
from replaybank._sampling.source import SourceState, require_equal_masses
from replaybank._sampling.transforms import Transform
from replaybank._sampling.views import View
from replaybank._store.buffer import Buffer, schema_like
from replaybank._store.reading import field_names
from replaybank._store.storage import FrameStack
from replaybank.integrations.ray._messages import MAX_SHARDS
from replaybank.integrations.ray._outbox import Settings
from replaybank.integrations.ray._shard import Shard, ShardConfig
from replaybank.integrations.ray._shard_client import ShardClient
from replaybank.integrations.ray._source import ShardedSource
from replaybank.integrations.ray._writer import Writer

PathLike = str | os.PathLike[str]


class ShardStatus(NamedTuple):
    """How one shard stands. While it is down, these are the last figures that it gave."""

    up: bool
    steps: int
    restarts: int
    steps_lost: int  # in all its restarts; at least this many
    pid: int


class ShardedReplay(BaseSampler[ShardedSource]):
    """A Buffer and a Sampler in each of several Ray actors, drawn from as if they were one.

    It has a Sampler's methods, can be a source of a Mix, and is thread-safe. Steps come from
    `writer()`. It uses the cluster that this process has joined. Arguments not described here are
    those of Buffer and Sampler.

    Args:
        capacity: the steps held in all, divided evenly among `shards` (2 by default), or a list of
            each shard's.
        prefetch: how many batches are drawn ahead, by a process beside this one. With 0, every
            batch follows the present priorities exactly; otherwise it can predate the updates
            that followed the last `2 * prefetch` batches.
        checkpoints: a folder that every machine sees. Each shard saves itself there every
            `checkpoint_every` seconds, and comes back from there after a crash.
        resume: go on from an earlier run's `checkpoints`, if there are any.
        timeout: the seconds after which a call that a shard has not answered raises ShardError.
            It must be longer than a `save` or a `restore` takes.
        actor_options: for each shard's actor, such as `{"num_cpus": 1}`.
    """

    def __init__(
        self,
        capacity: int | Sequence[int],
        select: Selector | None = None,
        view: View | None = None,
        *,
        shards: int | None = None,
        like: Any = None,
        frame_stack: FrameStack = None,
        compress: bool = False,
        directory: PathLike | None = None,
        reward: Reward | None = None,
        hindsight: Hindsight | None = None,
        transform: Transform | None = None,
        fields: Iterable[str] | None = None,
        where: Any = None,
        prefetch: int = 0,
        checkpoints: PathLike | None = None,
        checkpoint_every: float = 60.0,
        resume: bool = False,
        timeout: float = 600.0,
        actor_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        for part in (select, *(filters := filters_of(where))):
            if isinstance(part, Recent | Earliest):
                raise InputError(
                    f"{part} needs one order of all the steps, which shards do not have; "
                    "Mix in a second replay that holds only those steps"
                )
            if isinstance(part, Has):
                raise InputError(
                    f"{part} needs annotations or labels, which shards do not have; write an "
                    "extra field, and filter by its value"
                )
        capacities = _capacities(capacity, shards)
        options: dict[str, Any] = {"select": select, "view": view, "fields": field_names(fields)}
        options.update(reward=reward, hindsight=hindsight, transform=transform, where=filters)
        storage: dict[str, Any] = {"frame_stack": frame_stack, "compress": compress}
        storage["like"] = schema_like(like)
        # A local one checks the settings, and knows the fields before any shard does.
        prototype = source_of(Sampler(Buffer(1, **storage), **options))
        prefetch = whole_number("prefetch", prefetch, 0, 1024)
        rng = Rng(seed_sequence(seed), seeded=seed is not None)
        self._config = ShardConfig(
            capacities,
            {**storage, "directory": _absolute("directory", directory)},
            options,
            _absolute("checkpoints", checkpoints),
            real_number("checkpoint_every", checkpoint_every, 0.01, 1e9),
            run_id=os.urandom(16),
        )
        if (resume := truth_value("resume", resume)) and checkpoints is None:
            raise InputError("resume=True needs the checkpoints= folder to go on from")
        timeout = real_number("timeout", timeout, 0.01, 1e6)
        self._client = ShardClient(self._config, resume, actor_options, timeout, prefetch)
        self._source = ShardedSource(self._client, prototype, prefetch, rng)
        self._lock, self._homes = self._source.lock, itertools.cycle(range(len(capacities)))
        if resume and (saved := self._client.ask(self._client.to_all(Shard.assigned))):
            built = (prototype.view, prototype.beta)
            if assigned := [found for found in saved.values() if found != built]:
                self._source.take_on(*assigned[0])

    def writer(
        self,
        *,
        shard: int | None = None,
        batch_steps: int = 256,
        max_delay: float = 1.0,
        max_pending: int = 4,
        timeout: float = 60.0,
    ) -> Writer:
        """A new writer, to `shard` or to the next in turn. Make one for each actor.

        Args:
            batch_steps: a batch is sent when it has this many steps, or by the first write that
                comes `max_delay` seconds after the last batch.
            max_pending: a write waits while this many batches are unanswered.
            timeout: a write raises ShardError when every shard has been down for so many seconds.
                For a shard that hangs, it goes by the replay's `timeout`.
        """
        actors = [state.actor for state in self._client.shards]
        home = None if shard is None else whole_number("shard", shard, 0, len(actors) - 1)
        settings = Settings(
            actors,
            home=next(self._homes) if home is None else home,
            pinned=home is not None,
            max_pending=whole_number("max_pending", max_pending),
            down_timeout=real_number("timeout", timeout, 0),
            answer_timeout=self._client.timeout,
            batch_steps=whole_number("batch_steps", batch_steps, 1, 2**24),
            max_delay=real_number("max_delay", max_delay, 0),
            like=self._config.buffer_options["like"],
            frame_stack=self._config.buffer_options["frame_stack"],
            select=self._source.select,
            before_write=self._client.before_write,
        )
        return Writer(settings)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | None = None,
        replace: bool = True,
        out: Batch | None = None,
    ) -> Batch:
        """As Sampler.sample. Rows with `replace=False` are never drawn ahead."""
        # A refused call must not count as a batch, which would age the prefetched rows.
        batch_size = whole_number("batch_size", batch_size)
        beta = None if beta is None else real_number("beta", beta, 0)
        if not truth_value("replace", replace):
            require_equal_masses(self._source)
            return self._draw(batch_size, None, out, distinct=True)
        finish = self._destination(out, batch_size)[1]
        with self._lock:
            self._source.poll()
            return finish(self._source.draw(batch_size, beta)[0])

    def can_sample(self) -> bool:
        """Whether any step can be drawn."""
        with self._lock:
            if not (self._source.prefetch and any(self._client.masses())):
                self._client.refresh()
            return any(self._client.masses())

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As Sampler.update_priorities. With `prefetch` it does not wait for the shards.

        Ids from before their shard's restart count as evicted, as do those of a shard that is down.
        """
        return super().update_priorities(ids, errors)

    def update(self, ids: Any, **fields: Any) -> int:
        """As Buffer.update, for `id` or `step_id` from this replay's batches."""
        if not fields:
            raise InputError("update needs a field to write, as in update(ids, reward=...)")
        given = as_ids(ids).reshape(()) if np.isscalar(ids) else as_ids(ids)
        return self._source.prepare_update(given, fields)()

    def status(self) -> tuple[ShardStatus, ...]:
        """How each shard stands now."""
        with self._lock:
            (client := self._client).refresh()
            return tuple(
                ShardStatus(s.up, client.steps(s.number), s.restarts, s.steps_lost, s.report.pid)
                for s in client.shards
            )

    def __len__(self) -> int:
        """The steps held by the shards that are up."""
        return sum(shard.steps for shard in self.status() if shard.up)

    def save(self, path: PathLike | None = None) -> None:
        """Have every shard save itself under `path`, or else under `checkpoints`.

        Each shard's save is atomic. Steps that still wait in writers are not part of it.
        """
        folder = _absolute("path", path)
        if folder is None and self._config.checkpoints is None:
            raise InputError("save needs a path, since this replay has no checkpoints= folder")
        with self._lock:
            self._client.save(folder, self._source.rng.random.state)

    def restore(self, path: PathLike) -> None:
        """Replace every shard's contents with what `save` wrote, from a replay built like this one.

        If any shard cannot read its part, none changes. Open episodes come back truncated, and all
        earlier ids count as evicted.
        """
        if path is None:
            raise InputTypeError("path must be a path, not None")
        with self._lock:
            self._source.take_on(self.view, self.beta)  # should only some shards get to restore
            generator, assigned = self._client.restore(_absolute("path", path))
            self._source.take_on(*assigned)
            self._source.load_state(SourceState(generator, None))

    def shutdown(self) -> None:
        """End the shards, without saving. Later calls, and writers' later batches, raise."""
        with self._lock:
            self._client.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> Any:
        raise InputTypeError(
            "a ShardedReplay stays in the process that made it; give actors replay.writer()"
        )

    def __repr__(self) -> str:
        shards = len(self._client.shards)
        return f"ShardedReplay({shards} shards, {self._source.select}, {self._source.view})"


def _capacities(capacity: Any, shards: Any) -> list[int]:
    """Each shard's capacity, from the arguments of ShardedReplay."""
    if isinstance(capacity, Iterable) and not isinstance(capacity, str):
        each = [whole_number("capacity", size) for size in capacity]
        if shards is not None and shards != len(each):
            raise InputError(f"capacity lists {len(each)} shards, but shards is {shards}")
        whole_number("the number of shards", len(each), 1, MAX_SHARDS)
        return each
    count = 2 if shards is None else whole_number("shards", shards, 1, MAX_SHARDS)
    share, left = divmod(whole_number("capacity", capacity, count, 2**62), count)
    return [whole_number("a shard's capacity", share + (n < left)) for n in range(count)]


def _absolute(name: str, path: Any) -> Path | None:
    """The path made absolute, since an actor's working folder need not be the caller's."""
    return None if path is None else as_path(name, path).absolute()
