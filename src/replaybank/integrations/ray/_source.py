"""The source of rows behind a ShardedReplay: one distribution over all the shards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids, pick_rows
from replaybank._errors import NothingToSampleError, UnknownIdError
from replaybank._native import ID_BITS, check_errors
from replaybank._nested import Fields
from replaybank._sampling.rng import Key, Rng
from replaybank._sampling.source import (
    VIEWS,
    PriorityStats,
    RowSource,
    SourceState,
    Template,
    too_few,
)
from replaybank._sampling.store_source import StoreSource
from replaybank._sampling.views import View
from replaybank._store.placement import Placement
from replaybank.integrations.ray._messages import merge_rows
from replaybank.integrations.ray._prefetch import PrefetchQueue
from replaybank.integrations.ray._shard import Job, Shard
from replaybank.integrations.ray._shard_client import (
    ShardClient,
    ShardError,
    ShardState,
)

_MAX_WAITING_UPDATES = 8


class _Group(NamedTuple):
    """The ids, among those given, of one generation of one shard."""

    shard: ShardState
    generation: int
    mask: np.ndarray
    local_ids: Ids

    @property
    def current(self) -> bool:
        return self.shard.up and self.shard.generation == self.generation


class ShardedSource(RowSource):
    """Rows from a client's shards. `prototype` is an empty local source with their settings."""

    places_rows = False

    def __init__(
        self, client: ShardClient, prototype: StoreSource, prefetch: int, rng: Rng
    ) -> None:
        super().__init__(prototype.select, prototype.view, rng)
        self.client, self.prefetch, self.lock = client, prefetch, client.lock
        self._queue = PrefetchQueue(client, prefetch, rng)
        self._prototype = prototype
        self._template: Template | None = None

    def prepare_view(self, view: View) -> Callable[[], None]:
        with self.lock:
            self._prototype.prepare_view(view)
            self.client.ask(self.client.to_all(Shard.check_view, view))
        return lambda: self.take_on(view, self.beta)

    def set_beta(self, beta: float) -> None:
        self.take_on(self.view, beta)

    def take_on(self, view: View, beta: float | None) -> None:
        """As StoreSource.take_on. The shards follow with their next calls."""
        with self.lock:
            if view != self.view:
                self._queue.clear()
                self._template = None
            (prototype := self._prototype).take_on(view, beta)
            self.select, self.prioritized = prototype.select, prototype.prioritized
            self.view, self.beta = view, beta
            self.client.assign((view, beta))
            VIEWS.edition = object()

    def poll(self) -> float:
        with self.lock:
            return self._queue.begin_batch()

    def why_empty(self) -> str:
        with self.lock:
            reasons = self.client.ask(self.client.to_all(Shard.query, StoreSource.why_empty))
        return "; ".join(sorted(set(reasons.values()))) or "every shard is down"

    def priority_stats(self) -> PriorityStats:
        figures = self.client.figures
        return PriorityStats(
            sum(figures.eligible), sum(figures.total_mass), min(figures.least_mass)
        )

    def draw(
        self, count: int, beta: float | None, into: Placement | None = None
    ) -> tuple[Fields, float]:
        with self.lock:
            fields = self._queue.take(count, self.is_ragged())
            if fields is None:
                raise NothingToSampleError(f"nothing to sample: {self.why_empty()}")
            if not (select := self.prioritized):
                return fields, 1.0
            masses = fields["weight"]
            least = min(masses.item(masses.argmin()), *self.client.figures.least_mass)
        fields["weight"] = (least / masses) ** (select.beta if beta is None else beta)
        return fields, least

    def draw_distinct(self, count: int, into: Placement | None = None) -> Fields:
        """Each row takes a different place among all the steps, which decides its shard."""
        client = self.client
        with self.lock:
            while True:  # until no shard has gone down or lost steps between the two calls
                client.refresh()
                ends = np.cumsum(client.masses()).astype(np.int64)
                if ends[-1] < count:
                    reason = too_few(count, int(ends[-1])) if ends[-1] else self.why_empty()
                    raise NothingToSampleError(f"nothing to sample: {reason}")
                self.rng.random.shuffle(np.arange(2))  # moves the generator on
                seed = self.rng.random.state
                places = np.random.default_rng(seed).choice(ends[-1], count, replace=False)
                shards = ends.searchsorted(places, side="right")
                counts = enumerate(np.bincount(shards).tolist())
                jobs = {n: (Shard.draw_distinct, rows, seed) for n, rows in counts if rows}
                if len(parts := client.collect_rows(client.send(jobs))) == len(jobs):
                    return merge_rows(parts, shards, self.is_ragged())

    def read(self, ids: Ids, view: View | None = None) -> Fields:
        if len(ids) == 0:
            return {**self.template(view).fields, "id": ids.copy()}
        with self.lock:
            jobs = _queries(self._group(ids), StoreSource.read, view)
            parts, found, shards = self._read(jobs, ids)
            self._require_found(ids, found)
            return merge_rows(parts, shards, self.is_ragged(view))

    def priorities(self, ids: Ids) -> np.ndarray:
        masses, found = np.zeros(len(ids), np.float32), np.zeros(len(ids), bool)
        with self.lock:
            groups = self._group(ids)
            answers = self.client.ask(_queries(groups, StoreSource.priorities))
            for shard, _, mask, _ in groups:
                if shard.number in answers:
                    masses[mask], found[mask] = answers[shard.number], True
            self._require_found(ids, found)
        return masses

    def read_served(
        self, ids: Ids, key: Key | None = None, into: Placement | None = None
    ) -> Fields | None:
        with self.lock:
            jobs = _queries(self._group(ids), StoreSource.read_served)
            if key:  # each shard gets its own, or they would all make the same choices
                jobs = {number: (*job, (*key, number)) for number, job in jobs.items()}
            parts, found, shards = self._read(jobs, ids)
            return merge_rows(parts, shards[found], self.is_ragged()) if parts else None

    def list_ids(self) -> Ids:
        with self.lock:
            self.client.refresh()
            call = self.client.send(self.client.to_all(Shard.query, StoreSource.list_ids))
            prefixes = call.request.id_prefixes
            parts = [local | prefixes[n] for n, local in self.client.collect(call).items()]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def template(self, view: View | None = None) -> Template:
        with self.lock:
            known, taken = None if view else self._template, self.client.figures.next_id
            started = (s.number for s in self.client.shards if s.up and taken[s.number])
            if known is None and (number := next(started, None)) is not None:
                job = (Shard.query, StoreSource.template, view)
                found = self.client.ask({number: job}).get(number)
                known = found if found and found.unknown is not None else None
                self._template = self._template if view else known
            return known or self._prototype.template(view)

    def update_priorities(self, ids: Ids, errors: np.ndarray, apply: bool = True) -> int:
        client, select = self.client, self.prioritized
        check_errors(errors, *((select.alpha, select.epsilon) if select else (0, 0)))
        with self.lock:
            client.require_running()
            held = self._count_held(ids)
            if apply and select and ids.size:
                client.updates.append((ids.tobytes(), errors.tobytes()))
            if apply and (not self.prefetch or len(client.updates) >= _MAX_WAITING_UPDATES):
                highest = client.highest_mass
                client.refresh()
                if client.highest_mass > highest:  # the other shards' new steps start there too
                    client.refresh()
                held = self._count_held(ids)
            return held

    def prepare_update(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        with self.lock:
            groups = self._group(np.asarray(ids), allow_padding=True)
        rows = [pick_rows("", fields, np.asarray(group.mask)) for group in groups]

        def update(apply: bool) -> int:
            with self.lock:
                jobs = {
                    group.shard.number: (Shard.update, group.local_ids, values, apply)
                    for group, values in zip(groups, rows, strict=True)
                    if group.current
                }
                return sum(self.client.ask(jobs).values())

        update(False)
        return lambda: update(True)

    def highest_held(self) -> float:
        with self.lock:
            held = self.client.ask(self.client.to_all(Shard.query, StoreSource.highest_held))
        return float(max(held.values(), default=0))

    def set_highest(self, mass: float) -> None:
        with self.lock:
            self.client.set_highest(mass)

    def highest_mass(self) -> float:
        return self.client.highest_mass

    def raise_highest(self, mass: float) -> None:
        with self.lock:
            if mass > self.client.highest_mass:
                self.client.highest_mass = mass
                if not self.prefetch:
                    self.client.refresh()

    def reseed(self, seed: np.random.SeedSequence) -> None:
        with self.lock:
            super().reseed(seed)
            self._queue.clear()

    def load_state(self, state: SourceState) -> None:
        with self.lock:
            super().load_state(state)
            self._queue.clear()
            self._template = None

    def _count_held(self, ids: Ids) -> int:
        """How many of the ids are held, by the latest figures. It raises as `_group` does."""
        held, are_present = self.client.count_held(ids)
        if not are_present:
            self._group(ids)
        return held

    def _group(self, ids: Ids, allow_padding: bool = False) -> list[_Group]:
        """The ids by shard, less earlier generations'. It raises for one that was never given."""
        numbers, generations, local_ids = self.client.id_layout.split(ids)
        groups = []
        for shard in self.client.shards:
            taken = self.client.figures.next_id[shard.number]
            issued = (generations == shard.generation) & (local_ids < taken)
            if len(found := local_ids[mask := issued & (numbers == shard.number)]):
                groups.append(_Group(shard, shard.generation, mask, found))
        if sum(len(group.local_ids) for group in groups) == ids.size:
            return groups
        known = np.any([(ids == -1) & allow_padding, *(group.mask for group in groups)], axis=0)
        for shard in self.client.shards:
            earlier = (generations > 0) & (generations < shard.generation)
            known |= earlier & (numbers == shard.number)
        if not known.all():
            unknown = ids[~known][0]
            hint = " (ids from a Mix go to the mix, or through mix.split)"
            raise UnknownIdError(
                f"id {unknown} is not from this replay's batches"
                + (hint if unknown >> ID_BITS > 0 else "")
            )
        return groups

    def _require_found(self, ids: Ids, found: np.ndarray) -> None:
        if found.all():
            return
        step, number = ids[~found][0], self.client.id_layout.split(ids[~found])[0][0]
        if not self.client.shards[number].up:
            raise ShardError(f"step {step} is in shard {number}, which is down")
        raise UnknownIdError(f"step {step} is from before shard {number} was restarted or restored")

    def _read(self, jobs: dict[int, Job], ids: Ids) -> tuple[dict[int, Fields], np.ndarray, Ids]:
        """Each shard's rows from its job, which ids got one, and each id's shard."""
        parts = self.client.collect_rows(self.client.send(jobs))
        found = np.isin(ids, np.concatenate([ids[:0], *(part["id"] for part in parts.values())]))
        return parts, found, self.client.id_layout.split(ids)[0]


def _queries(groups: list[_Group], method: object, *arguments: object) -> dict[int, Job]:
    """For each shard, a call of a StoreSource method with its ids."""
    return {g.shard.number: (Shard.query, method, g.local_ids, *arguments) for g in groups}
