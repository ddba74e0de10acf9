"""The source of rows behind a ShardedReplay: one distribution over all the shards."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids, pick_rows
from replaybank._errors import NothingToSampleError, UnknownIdError
from replaybank._native import ID_BITS, check_errors
from replaybank._nested import Fields
from replaybank._sampling.rng import Key, Rng
from replaybank._sampling.source import PriorityStats, RowSource, SourceState, Template
from replaybank._sampling.store_source import StoreSource
from replaybank._store.placement import Placement
from replaybank.integrations.ray._messages import merge_rows
from replaybank.integrations.ray._prefetch import PrefetchQueue
from replaybank.integrations.ray._shard import Job, Shard
from replaybank.integrations.ray._shard_client import (
    ProcessLock,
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

    def __init__(self, client: ShardClient, prototype: RowSource, prefetch: int, rng: Rng) -> None:
        super().__init__(prototype.select, prototype.view, rng)
        self.client, self.prefetch, self.lock = client, prefetch, ProcessLock()
        self._queue = PrefetchQueue(client, prefetch, rng, self.ragged)
        self._prototype = prototype
        self._template: Template | None = None

    def poll(self) -> float:
        with self.lock:
            return self._queue.begin_batch()

    def why_empty(self) -> str:
        with self.lock:
            reasons = self.client.ask(self.client.to_all(Shard.query, StoreSource.why_empty))
        return "; ".join(sorted(set(reasons.values()))) or "every shard is down"

    def priority_stats(self) -> PriorityStats:
        with self.lock:
            stats = [shard.report.stats for shard in self.client.up]
        steps, totals, least = zip((0, 0.0, math.inf), *stats, strict=True)
        return PriorityStats(sum(steps), sum(totals), min(least))

    def draw(
        self, count: int, beta: float | None, into: Placement | None = None
    ) -> tuple[Fields, float]:
        with self.lock:
            fields = self._queue.take(count)
            if fields is None:
                raise NothingToSampleError(f"nothing to sample: {self.why_empty()}")
            if not (select := self.prioritized):
                return fields, 1.0
            masses = fields["weight"]
            least = min(float(masses.min()), self.priority_stats().least_mass)
        fields["weight"] = (least / masses) ** (select.beta if beta is None else beta)
        return fields, least

    def read(self, ids: Ids) -> Fields:
        if len(ids) == 0:
            return {**self.template().fields, "id": ids.copy()}
        with self.lock:
            parts, found, shards = self._read(StoreSource.read, ids)
            if not found.all():
                step, number = ids[~found][0], shards[~found][0]
                if not self.client.shards[number].up:
                    raise ShardError(f"step {step} is in shard {number}, which is down")
                raise UnknownIdError(
                    f"step {step} is from before shard {number} was restarted or restored"
                )
        return merge_rows(parts, shards, self.ragged)

    def read_served(
        self, ids: Ids, key: Key | None = None, into: Placement | None = None
    ) -> Fields | None:
        with self.lock:
            parts, found, shards = self._read(StoreSource.read_served, ids, key)
        return merge_rows(parts, shards[found], self.ragged) if parts else None

    def list_ids(self) -> Ids:
        with self.lock:
            self.client.refresh()
            calls = self.client.send(self.client.to_all(Shard.query, StoreSource.list_ids))
            parts = [local | calls[n].id_prefix for n, local in self.client.collect(calls).items()]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def template(self) -> Template:
        with self.lock:
            started = [shard.number for shard in self.client.up if shard.report.next_id]
            if self._template is None and started:
                job = (Shard.query, StoreSource.template)
                found = self.client.ask({started[0]: job}).get(started[0])
                self._template = found if found and found.unknown is not None else None
            return self._template or self._prototype.template()

    def update_priorities(self, ids: Ids, errors: np.ndarray, apply: bool = True) -> int:
        client, select = self.client, self.prioritized
        check_errors(errors, *((select.alpha, select.epsilon) if select else (0, 0)))
        with self.lock:
            client.require_running()
            groups = self._group(ids)
            for shard, _, mask, local_ids in groups:
                if apply and select and shard.up:
                    shard.updates.append((local_ids, errors[mask]))
            waiting = max(len(shard.updates) for shard in client.shards)
            if apply and (not self.prefetch or waiting >= _MAX_WAITING_UPDATES):
                highest = client.highest_mass
                client.refresh()
                if client.highest_mass > highest:  # the other shards' new steps start there too
                    client.refresh()
            held = (g.local_ids >= g.shard.report.first_id for g in groups if g.current)
            return int(sum(map(np.count_nonzero, held)))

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

    def _group(self, ids: Ids, allow_padding: bool = False) -> list[_Group]:
        """The ids by shard, less earlier generations'. It raises for one that was never given."""
        numbers, generations, local_ids = self.client.id_layout.split(ids)
        groups = []
        for shard in self.client.shards:
            issued = (generations == shard.generation) & (local_ids < shard.report.next_id)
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

    def _read(
        self, method: object, ids: Ids, key: Key | None = None
    ) -> tuple[dict[int, Fields], np.ndarray, Ids]:
        """Each shard's rows by a StoreSource method, which ids got one, and each id's shard."""
        groups = self._group(ids)
        jobs: dict[int, Job] = {g.shard.number: (Shard.query, method, g.local_ids) for g in groups}
        if key:  # each shard gets its own, or they would all make the same choices
            jobs = {number: (*job, (*key, number)) for number, job in jobs.items()}
        parts = self.client.collect_rows(self.client.send(jobs))
        found = np.isin(ids, np.concatenate([ids[:0], *(part["id"] for part in parts.values())]))
        return parts, found, self.client.id_layout.split(ids)[0]
