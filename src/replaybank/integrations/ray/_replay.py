"""The learner's side: one sampler over all the shards."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from replaybank._arguments import real_number, seed_sequence, truth_value, whole_number
from replaybank._batch import Batch, adopt
from replaybank._casting import Ids, as_ids, pick_rows
from replaybank._errors import InputError, InputTypeError, NothingToSampleError
from replaybank._native import Random
from replaybank._nested import Fields
from replaybank._sampling.generators import random_from
from replaybank._sampling.hindsight import Hindsight
from replaybank._sampling.priorities import ids_and_errors
from replaybank._sampling.rewards import Reward
from replaybank._sampling.sampler import Sampler, row_ids
from replaybank._sampling.selectors import Earliest, Recent, Selector
from replaybank._sampling.source import Census, Source, Template
from replaybank._sampling.views import View
from replaybank._store.buffer import schema_like
from replaybank._store.reading import field_names
from replaybank._store.stacking import FrameStack
from replaybank.integrations.ray import _launch
from replaybank.integrations.ray._addressing import Addresses
from replaybank.integrations.ray._ids import IdLayout
from replaybank.integrations.ray._joining import Joiner
from replaybank.integrations.ray._outbox import Post
from replaybank.integrations.ray._priorities import ErrorCheck
from replaybank.integrations.ray._recipe import Recipe, buffer_with
from replaybank.integrations.ray._supply import Supply
from replaybank.integrations.ray._writer import Settings, Writer

PathLike = str | os.PathLike[str]
_MOST_WAITING_UPDATES = 8


class ShardStatus(NamedTuple):
    """How one shard stands. While it is down, these are the last figures that it gave."""

    up: bool
    steps: int
    restarts: int
    steps_lost: int  # in all its restarts; at least this many
    pid: int


class ShardedReplay(Source):
    """A Buffer and a Sampler in each of several Ray actors, drawn from as if they were one.

    It has a Sampler's methods, can be a source of a Mix, and is thread-safe. Steps come from
    `writer()`. It uses the cluster that this process has joined. Arguments not described here are
    those of Buffer and Sampler.

    Args:
        capacity: the steps held in all, divided evenly among `shards` (2 by default), or a list of
            each shard's.
        prefetch: how many batches are drawn ahead. With 0, every batch follows the present
            priorities exactly; otherwise it can predate the last `2 * prefetch` updates.
        checkpoints: a folder that every machine sees. Each shard saves itself there every
            `checkpoint_every` seconds, and comes back from there after a crash.
        resume: go on from an earlier run's `checkpoints`, if there are any.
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
        transform: Mapping[str, Callable[[Any], Any]] | None = None,
        fields: Iterable[str] | None = None,
        prefetch: int = 0,
        checkpoints: PathLike | None = None,
        checkpoint_every: float = 60.0,
        resume: bool = False,
        actor_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(select, Recent | Earliest):
            raise InputError(
                f"{select} needs one order of all the steps, which shards do not have; "
                "Mix in a second replay that holds only those steps"
            )
        capacities = _launch.capacities(capacity, shards)
        storage = {"frame_stack": frame_stack, "compress": compress}
        options: dict[str, Any] = {"select": select, "view": view, "fields": field_names(fields)}
        options.update(reward=reward, hindsight=hindsight, transform=transform)
        self._recipe = Recipe(
            schema_like(like),
            {**storage, "directory": _launch.absolute("directory", directory)},
            options,
        )
        # A small local twin checks the settings, and knows the fields before any shard does.
        self._twin = twin = Sampler(buffer_with(self._recipe.schema, 1, **storage), **options)
        self._prioritized, self._burn_in = twin._prioritized, twin._burn_in
        self._ragged = twin._ragged
        self._prefetch = whole_number("prefetch", prefetch, 0, 1024)
        random, self._seeded = random_from(seed_sequence(seed)), seed is not None
        self._checkpoints = _launch.absolute("checkpoints", checkpoints)
        self._fleet = _launch.launch(
            self._recipe,
            capacities,
            self._checkpoints,
            real_number("checkpoint_every", checkpoint_every, 0.01, 1e9),
            truth_value("resume", resume),
            actor_options,
        )
        layout, self._errors = IdLayout(len(capacities)), ErrorCheck(self._prioritized)
        joiner = Joiner(layout, self._ragged)
        self._addresses = Addresses(self._fleet, layout, joiner)
        self._supply = Supply(self._fleet, joiner, self._prefetch, random)
        self._lock, self._homes = threading.RLock(), itertools.cycle(range(len(capacities)))
        self._known_template: Template | None = None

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
        """
        actors = [member.actor for member in self._fleet.members]
        home = None if shard is None else whole_number("shard", shard, 0, len(actors) - 1)
        post = Post(
            actors,
            next(self._homes) if home is None else home,
            whole_number("max_pending", max_pending),
            real_number("timeout", timeout, 0),
        )
        settings = Settings(
            post,
            pinned=home is not None,
            batch_steps=whole_number("batch_steps", batch_steps, 1, 2**24),
            max_delay=real_number("max_delay", max_delay, 0),
            schema=self._recipe.schema,
            frame_stack=self._recipe.buffer_options["frame_stack"],
            prioritized=self._prioritized,
        )
        return Writer(settings)

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw rows independently, with replacement. `beta` overrides the selector's."""
        batch_size = whole_number("batch_size", batch_size)
        beta = None if beta is None else real_number("beta", beta, 0)
        with self._lock:
            self._supply.begin_turn()
            return adopt(self._draw(batch_size, beta)[0])

    def can_sample(self) -> bool:
        """Whether any step can be drawn."""
        with self._lock:
            if not (self._prefetch and any(self._fleet.masses())):
                self._fleet.refresh()
            return any(self._fleet.masses())

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """As Sampler.epoch. The steps of a shard that goes down on the way are left out."""
        batch_size = whole_number("batch_size", batch_size)
        if self._prioritized:
            raise InputError("epoch visits every step alike, so it cannot be Prioritized")
        with self._lock:
            ids = self._addresses.listed()
            if len(ids) == 0:
                raise NothingToSampleError(f"nothing to go through: {self._why_empty()}")
            self._supply.random.shuffle(ids)
        return self._batches_of(ids, batch_size)

    def read(self, ids: Any) -> Batch:
        """The rows that drawing these ids would give, without importance weights."""
        return adopt(self._rows_for(row_ids(ids)))

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As Sampler.update_priorities. With `prefetch` it does not wait for the shards.

        Ids from before their shard's restart count as evicted, as do those of a shard that is down.
        """
        return self._update(*ids_and_errors(ids, errors), True)

    def update(self, ids: Any, **fields: Any) -> int:
        """As Buffer.update, for `id` or `step_id` from this replay's batches."""
        if not fields:
            raise InputError("update needs a field to write, as in update(ids, reward=...)")
        given = as_ids(ids).reshape(()) if np.isscalar(ids) else as_ids(ids)
        return self._checked_write_back(given, fields)()

    def status(self) -> tuple[ShardStatus, ...]:
        """How each shard stands now."""
        with self._lock:
            self._fleet.refresh()
            return tuple(
                ShardStatus(own.up, own.steps, own.restarts, own.lost, own.report.process)
                for own in self._fleet.members
            )

    def __len__(self) -> int:
        """The steps held by the shards that are up."""
        return sum(shard.steps for shard in self.status() if shard.up)

    def save(self, path: PathLike | None = None) -> None:
        """Have every shard save itself under `path`, or else under `checkpoints`.

        Each shard's save is atomic. Steps that still wait in writers are not part of it.
        """
        folder = _launch.absolute("path", path)
        if folder is None and self._checkpoints is None:
            raise InputError("save needs a path, since this replay has no checkpoints= folder")
        with self._lock:
            self._fleet.ask_all(("_save", folder, self._supply.random.state), "save")

    def restore(self, path: PathLike) -> None:
        """Replace every shard's contents with what `save` wrote, from a replay built like this one.

        If any shard cannot read its part, none changes. Open episodes come back truncated, and all
        earlier ids count as evicted.
        """
        if path is None:
            raise InputTypeError("path must be a path, not None")
        with self._lock:
            generator = self._fleet.restore(_launch.absolute("path", path))
            self._supply.start_over(Random(generator))
            self._seeded, self._known_template = True, None

    def shutdown(self) -> None:
        """End the shards, without saving. Later calls, and writers' later batches, raise."""
        with self._lock:
            self._fleet.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> Any:
        raise InputTypeError(
            "a ShardedReplay stays in the process that made it; give actors replay.writer()"
        )

    def __repr__(self) -> str:
        shards = len(self._fleet.members)
        return f"ShardedReplay({shards} shards, {self._twin.select}, {self._twin.view})"

    def _total_mass(self) -> float:
        with self._lock:
            return self._supply.begin_turn()

    def _why_empty(self) -> str:
        with self._lock:
            reasons = self._fleet.ask({own.number: ("_why_empty",) for own in self._fleet.up})
        return "; ".join(sorted(set(reasons.values()))) or "every shard is down"

    def _census(self) -> Census:
        with self._lock:
            each = [member.report.census for member in self._fleet.up]
        least = min((own.least_mass for own in each), default=math.inf)
        return Census(sum(own.steps for own in each), sum(own.total_mass for own in each), least)

    def _draw(self, count: int, beta: float | None) -> tuple[Fields, float]:
        with self._lock:
            fields = self._supply.take(count)
            if fields is None:
                raise NothingToSampleError(f"nothing to sample: {self._why_empty()}")
            if not (select := self._prioritized):
                return fields, 1.0
            masses = fields["weight"]
            least = min(float(masses.min()), self._census().least_mass)
        fields["weight"] = (least / masses) ** (select.beta if beta is None else beta)
        return fields, least

    def _rows_for(self, ids: Ids) -> Fields:
        if len(ids) == 0:
            return {**self._template().fields, "id": ids.copy()}
        with self._lock:
            return self._addresses.rows(ids)

    def _batches_of(self, ids: Ids, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(ids), batch_size):
            with self._lock:
                rows = self._addresses.rows_still_served(ids[start : start + batch_size])
            if rows:
                yield adopt(rows)

    def _template(self) -> Template:
        with self._lock:
            started = [own.number for own in self._fleet.up if own.report.next_id]
            if self._known_template is None and started:
                found = self._fleet.ask({started[0]: ("_template",)}).get(started[0])
                self._known_template = found if found and found.unknown is not None else None
            return self._known_template or self._twin._template()

    def _update(self, ids: Ids, errors: np.ndarray, apply: bool) -> int:
        self._errors.require_usable(errors)
        with self._lock:
            self._fleet.require_running()
            groups = self._addresses.grouped(ids)
            for member, _, mask, own in groups if apply and self._prioritized else ():
                if member.up:
                    member.updates.append((own, errors[mask]))
            waiting = max(len(member.updates) for member in self._fleet.members)
            if apply and (not self._prefetch or waiting >= _MOST_WAITING_UPDATES):
                highest = self._fleet.highest
                self._fleet.refresh()
                if self._fleet.highest > highest:  # the other shards' new steps start there too
                    self._fleet.refresh()
            return sum(group.held() for group in groups)

    def _checked_write_back(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        with self._lock:
            groups = self._addresses.grouped(ids, padding=True)
        rows = [pick_rows("", fields, np.asarray(group.mask)) for group in groups]

        def write_back(apply: bool) -> int:
            with self._lock:
                jobs = {
                    group.member.number: ("_write_back", group.own, own, apply)
                    for group, own in zip(groups, rows, strict=True)
                    if group.current
                }
                return sum(self._fleet.ask(jobs).values())

        write_back(False)
        return lambda: write_back(True)

    def _raise_highest(self, mass: float) -> float:
        with self._lock:
            if mass > self._fleet.highest:
                self._fleet.highest = mass
                if not self._prefetch:
                    self._fleet.refresh()
            return self._fleet.highest

    def _reseed(self, seed: np.random.SeedSequence) -> None:
        with self._lock:
            self._supply.start_over(random_from(seed))
            self._seeded = True

    def _seed_if_unseeded(self, seed: np.random.SeedSequence) -> None:
        if not self._seeded:
            self._reseed(seed)
