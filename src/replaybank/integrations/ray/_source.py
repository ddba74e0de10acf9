"""The source of rows behind a ShardedReplay: one distribution over all the shards."""

import math
import threading
from collections.abc import Callable

import numpy as np

from replaybank._casting import Ids, pick_rows
from replaybank._errors import NothingToSampleError
from replaybank._nested import Fields
from replaybank._sampling.rng import Rng
from replaybank._sampling.source import PriorityStats, RowSource, SourceState, Template
from replaybank.integrations.ray._addressing import Addresses
from replaybank.integrations.ray._fleet import Fleet
from replaybank.integrations.ray._ids import IdLayout
from replaybank.integrations.ray._joining import Joiner
from replaybank.integrations.ray._priorities import ErrorCheck
from replaybank.integrations.ray._supply import Supply

_MOST_WAITING_UPDATES = 8


class ShardedSource(RowSource):
    """`twin` is a small local source with the shards' settings."""

    def __init__(self, fleet: Fleet, twin: RowSource, prefetch: int, rng: Rng) -> None:
        super().__init__(twin.select, twin.view, rng)
        self._fleet, self._twin, self._prefetch = fleet, twin, prefetch
        layout, self._errors = IdLayout(len(fleet.members)), ErrorCheck(self.prioritized)
        joiner = Joiner(layout, self.ragged)
        self._addresses = Addresses(fleet, layout, joiner)
        self._supply = Supply(fleet, joiner, prefetch, rng)
        self.lock = threading.RLock()
        self._known_template: Template | None = None

    def poll(self) -> float:
        with self.lock:
            return self._supply.begin_turn()

    def why_empty(self) -> str:
        with self.lock:
            reasons = self._fleet.ask({own.number: ("_why_empty",) for own in self._fleet.up})
        return "; ".join(sorted(set(reasons.values()))) or "every shard is down"

    def priority_stats(self) -> PriorityStats:
        with self.lock:
            each = [member.report.census for member in self._fleet.up]
        least = min((own.least_mass for own in each), default=math.inf)
        return PriorityStats(
            sum(own.steps for own in each), sum(own.total_mass for own in each), least
        )

    def draw(self, count: int, beta: float | None) -> tuple[Fields, float]:
        with self.lock:
            fields = self._supply.take(count)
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
            return self._addresses.rows(ids)

    def read_served(self, ids: Ids) -> Fields | None:
        with self.lock:
            return self._addresses.rows_still_served(ids)

    def shuffled_ids(self) -> Ids:
        with self.lock:
            ids = self._addresses.listed()
            self.rng.random.shuffle(ids)
        return ids

    def template(self) -> Template:
        with self.lock:
            started = [own.number for own in self._fleet.up if own.report.next_id]
            if self._known_template is None and started:
                found = self._fleet.ask({started[0]: ("_template",)}).get(started[0])
                self._known_template = found if found and found.unknown is not None else None
            return self._known_template or self._twin.template()

    def update_priorities(self, ids: Ids, errors: np.ndarray, apply: bool = True) -> int:
        self._errors.require_usable(errors)
        with self.lock:
            self._fleet.require_running()
            groups = self._addresses.grouped(ids)
            for member, _, mask, own in groups if apply and self.prioritized else ():
                if member.up:
                    member.updates.append((own, errors[mask]))
            waiting = max(len(member.updates) for member in self._fleet.members)
            if apply and (not self._prefetch or waiting >= _MOST_WAITING_UPDATES):
                highest = self._fleet.highest
                self._fleet.refresh()
                if self._fleet.highest > highest:  # the other shards' new steps start there too
                    self._fleet.refresh()
            return sum(group.held() for group in groups)

    def prepare_update(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        with self.lock:
            groups = self._addresses.grouped(ids, padding=True)
        rows = [pick_rows("", fields, np.asarray(group.mask)) for group in groups]

        def write_back(apply: bool) -> int:
            with self.lock:
                jobs = {
                    group.member.number: ("_write_back", group.own, own, apply)
                    for group, own in zip(groups, rows, strict=True)
                    if group.current
                }
                return sum(self._fleet.ask(jobs).values())

        write_back(False)
        return lambda: write_back(True)

    def highest_mass(self) -> float:
        return self._fleet.highest

    def raise_highest(self, mass: float) -> None:
        with self.lock:
            if mass > self._fleet.highest:
                self._fleet.highest = mass
                if not self._prefetch:
                    self._fleet.refresh()

    def reseed(self, seed: np.random.SeedSequence) -> None:
        with self.lock:
            super().reseed(seed)
            self._supply.start_over()

    def load_state(self, state: SourceState) -> None:
        with self.lock:
            super().load_state(state)
            self._supply.start_over()
            self._known_template = None
