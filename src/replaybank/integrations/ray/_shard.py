"""The actor: an ordinary buffer and sampler, serving writers and one client."""

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._checkpoint.checkpoint import restore, save
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import InputError, NothingToSampleError, ReplayError
from replaybank._nested import Fields
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._sampling.source import PriorityStats, Template
from replaybank.integrations.ray._ids import IdLayout
from replaybank.integrations.ray._keeper import Keeper, place_in
from replaybank.integrations.ray._parcels import Parcel, unpack
from replaybank.integrations.ray._recipe import Recipe

Job = tuple[Any, ...]  # the name of one of Shard's private methods, and its arguments
Update = tuple[Ids, np.ndarray]
Request = tuple[bytes, list[Update], float, Job | None]  # one argument is the quickest to send


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    capacity: int
    number: int
    shards: int
    checkpoints: Path | None
    checkpoint_every: float
    run: bytes


class Report(NamedTuple):
    """How a shard stands. One comes with every answer."""

    life: bytes  # new whenever the shard's own ids may be given out again
    process: int
    first_id: int
    next_id: int
    census: PriorityStats
    highest: float
    born_with: int  # the next id when this life began
    lost: int  # over all lives, as far as the shard can tell
    trouble: str | None


class Shard:
    """Ray runs the constructor again when it restarts the actor, and that must never fail."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lost = plan, 0
        self._most_steps = IdLayout(plan.shards).most_steps
        self._saving = threading.RLock()
        self._keeper: Keeper | None = None
        self._trouble: str | None = None
        self._failure: ReplayError | None = None
        self._restored: Sampler | None = None
        try:
            self._begin_life(self._new_sampler())
        except ReplayError as error:
            self._failure = error
        if plan.checkpoints is not None and self._failure is None:
            try:
                self._recover(plan.checkpoints)
            except (ReplayError, OSError) as error:
                self._trouble = f"keeps no checkpoints: {error}"
            threading.Thread(target=self._save_now_and_then, daemon=True).start()

    def open(self, resume: bool) -> Report:
        """The client's first call, which raises what a constructor cannot."""
        if self._failure is not None:
            raise self._failure
        if self._plan.checkpoints is not None and self._keeper is None:
            keeper = Keeper(self._place_in(self._plan.checkpoints), self._plan.run)
            if is_checkpoint(keeper.place):
                if not resume:
                    raise InputError(
                        f"{keeper.place} is an earlier run's checkpoint; pass resume=True to go "
                        "on from it, or name a new folder"
                    )
                self._go_on_from(keeper.place)
            keeper.claim(self._store.next_id)
            self._keeper, self._trouble = keeper, None
        return self._report()

    def ping(self) -> None:
        pass

    def write(self, route: str, turn: int, parcel: Parcel) -> bool:
        """False for a parcel whose predecessor this life has not seen."""
        if self._turns.get(route, 0) != turn:
            return False
        self._turns[route] = turn + 1
        if self._store.next_id + parcel.size > self._most_steps:
            raise InputError(f"its ids are used up, after {self._most_steps:,} steps")
        unpack(parcel, self._sampler.buffer, route)
        self._changes += 1
        if self._keeper:
            self._keeper.note(self._lost + self._store.next_id)
        return True

    def forget(self, route: str) -> None:
        self._turns.pop(route, None)

    def serve(self, request: Request) -> tuple[Report, Any]:
        """Updates and a job that were meant for another life are not carried out."""
        life, updates, highest, job = request
        if self._failure is not None:
            raise self._failure
        for ids, errors in updates if life == self._life else ():
            self._source.update_priorities(ids, errors, True)
            self._changes += 1
        if self._source.prioritized:
            self._source.raise_highest(highest)
        result = getattr(self, job[0])(*job[1:]) if job and life == self._life else None
        return self._report(), result

    def _draw(self, count: int, seed: list[int]) -> Fields | None:
        """`weight` holds each row's mass, since only the client can turn that into a weight."""
        self._source.reseed(np.random.SeedSequence([*seed, self._plan.number]))
        try:
            fields = self._source.draw(count, None)[0]
        except NothingToSampleError:
            return None
        if self._source.prioritized:
            fields["weight"] = self._source.masses(fields["id"])
        return fields

    def _read(self, ids: Ids) -> Fields:
        return self._source.read(ids)

    def _read_served(self, ids: Ids) -> Fields | None:
        return self._source.read_served(ids.copy())

    def _list(self) -> Ids:
        return self._source.list_ids()

    def _template(self) -> Template:
        return self._source.template()

    def _why_empty(self) -> str:
        return self._source.why_empty()

    def _write_back(self, ids: Ids, fields: Fields, apply: bool) -> int:
        write = self._source.prepare_update(ids, fields)
        self._changes += apply
        return write() if apply else 0

    def _save(self, folder: Path | None, generator: list[int]) -> bool:
        """The sampler's generator is seeded for each draw, so its place can keep the client's."""
        self._source.rng.restore(generator)
        if folder is not None:
            with self._saving:
                save(self._sampler, self._place_in(folder))
        elif self._keeper:
            self._save_own(self._keeper)
        else:
            raise InputError(f"it {self._trouble}")
        return True

    def _prepare_restore(self, folder: Path) -> list[int]:
        restore(sampler := self._new_sampler(), self._place_in(folder))
        self._restored = sampler
        return source_of(sampler).state().generator

    def _finish_restore(self, commit: bool) -> bool:
        restored, self._restored = self._restored, None
        if commit and restored is not None:
            with self._saving:
                self._begin_life(restored)
                if self._keeper:  # or a crash would undo the restore
                    self._keeper.note(self._lost + self._store.next_id)
                    self._try_saving(self._keeper)
        return True

    def _report(self) -> Report:
        source, store = self._source, self._store
        highest = source.highest_mass() if source.prioritized else 0.0
        standing = (store.first_id, store.next_id, source.priority_stats(), highest)
        return Report(
            self._life, os.getpid(), *standing, self._born_with, self._lost, self._trouble
        )

    def _new_sampler(self) -> Sampler:
        return self._plan.recipe.sampler(self._plan.capacity)

    def _place_in(self, folder: Path) -> Path:
        return place_in(folder, self._plan.number, self._plan.shards)

    def _go_on_from(self, place: Path) -> None:
        restore(self._sampler, place)
        self._begin_life(self._sampler)

    def _begin_life(self, sampler: Sampler) -> None:
        sampler.buffer.cut()  # what followed these episodes is not here
        self._sampler, self._source = sampler, source_of(sampler)
        self._store = self._source.store
        self._life, self._born_with = os.urandom(8), self._store.next_id
        self._turns: dict[str, int] = {}  # by route, the number of the parcel that comes next
        self._changes = self._changes_saved = 0

    def _recover(self, folder: Path) -> None:
        keeper = Keeper(self._place_in(folder), self._plan.run)
        taken = keeper.steps_taken()
        if is_checkpoint(keeper.place):
            if taken is None:
                raise InputError(f"{keeper.place} is another run's")
            try:
                self._go_on_from(keeper.place)
            except ReplayError as error:
                self._trouble = f"started empty: {error}. That is now {keeper.set_aside()}"
        self._lost = max(0, (taken or 0) - self._store.next_id)
        keeper.claim(self._lost + self._store.next_id)
        self._keeper = keeper

    def _save_now_and_then(self) -> None:
        while True:
            time.sleep(self._plan.checkpoint_every)
            if self._keeper and self._changes != self._changes_saved:
                self._try_saving(self._keeper)

    def _try_saving(self, keeper: Keeper) -> None:
        try:
            self._save_own(keeper)
        except Exception as error:
            self._trouble = f"could not save its checkpoint: {error}"

    def _save_own(self, keeper: Keeper) -> None:
        with self._saving:
            if keeper.steps_taken() is None:
                raise InputError(f"{keeper.place} was removed, or another run has taken it over")
            changes = self._changes
            save(self._sampler, keeper.place)
            self._changes_saved = changes
        if self._trouble and self._trouble.startswith("could not save"):
            self._trouble = None
