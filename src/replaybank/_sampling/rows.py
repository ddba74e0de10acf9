"""Turns drawn ids into rows. A view says which steps a row has and how they are put together."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from replaybank._batch import Batch
from replaybank._callbacks import finite_numbers
from replaybank._casting import Ids
from replaybank._errors import InputError
from replaybank._native import Random, Timeline, Walker
from replaybank._nested import Fields, get_at, leaves, map_leaves, take_rows
from replaybank._sampling.hindsight import Goals, Relabeller
from replaybank._sampling.rewards import Reward, reward_override
from replaybank._store.placement import Placement
from replaybank._store.reading import OF_LAST_STEP, Reader
from replaybank._store.store import Store

# Gives a reader's fields at the places of each row's first and last step, and zeros at -1.
Read: TypeAlias = Callable[[Reader, Ids, Ids], Fields]


@dataclass(frozen=True)
class RowOptions:
    """What a sampler's arguments ask of every view."""

    store: Store
    fields: tuple[str, ...] | None
    reward: Reward | None
    goals: Goals | None
    timeline: Timeline  # costs nothing until it is used
    filtered: tuple[str, ...] = ()  # the fields that `where=` names

    @property
    def names(self) -> tuple[str, ...]:
        """The fields that are wanted of each step."""
        return self.step_names()

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(name for name in self.fields or () if name in self.store.labels)

    def step_names(self, *usual: str) -> tuple[str, ...]:
        """As `names`, for a view that has these among its usual fields too."""
        store, labels = self.store, self.labels
        names = (*store.usual_names, *usual) if self.fields is None else self.fields
        return tuple(name for name in store.expanded(names, *usual) if name not in labels)


def require_free(options: RowOptions, *added: str, by: str) -> None:
    """Raise if the rows would have a stored field or label with a name that an option adds."""
    wanted = {name.partition(".")[0] for name in (*options.names, *options.labels)}
    for name in added:
        if name in wanted and name in options.store.columns:
            raise InputError(
                f"{by} would write over the stored field {name!r}; leave that out with fields="
            )


class Rows(ABC):
    """A view's rows, for one version of the store's fields.

    A subclass writes `steps_of` and `assemble`, and thereby works with `reward=` and `hindsight=`.
    Without callbacks the rows are assembled straight from the store. With them, the steps are
    copied out, changed while the lock is free, and assembled from the copies.

    Args:
        reader: the stored fields that the rows have.
        drawn: the drawn step's position among a row's steps.
        looks_ahead: whether the rows have fields of the step after their last, beside `reader`'s.
    """

    def __init__(
        self, options: RowOptions, reader: Reader, drawn: int = 0, looks_ahead: bool = False
    ) -> None:
        self.store, self.reader = options.store, reader
        self.labels = self.store.reader(options.labels) if options.labels else None
        self.override = reward_override(options.store, options.reward)
        self.copier = None
        if callable(options.reward) or options.goals is not None:
            self.copier = _Copier(options, drawn, "next_action" in reader.specs, looks_ahead)
        # Otherwise `finish` does nothing.
        self.unfinished = bool(self.copier or reader.unfinished or reader.cameras)

    @abstractmethod
    def steps_of(self, ids: Ids) -> Ids:
        """Each row's steps in order, as (rows, time) with -1 for padding, or just `ids`."""

    @abstractmethod
    def assemble(self, step_ids: Ids, places: Ids, read: Read) -> Fields:
        """The rows. `places` is shaped like `step_ids`, and says where `read` finds each step."""

    def placing(self, into: Placement) -> "Rows":
        """The same for one batch, with readers that place their large leaves.

        Only a view that passes those leaves on untouched may override this.
        """
        return self

    def walker(self) -> Walker | None:
        """What can stand in for `fetch` in one native call, if the options allow."""
        return None

    def planned(self) -> Self:
        """Itself, with its walker in place of `fetch` if it has one."""
        if walker := self.walker():
            self.fetch = walker.rows  # type: ignore[method-assign, assignment]
        return self

    def fetch(self, ids: Ids, random: Random) -> Any:
        """Copy out all that the rows need. The caller holds the lock."""
        step_ids = self.steps_of(ids)
        if self.copier is None:
            return self.assemble(step_ids, step_ids, self.read_stored)
        return self.copier.fetch(ids, step_ids, random)

    def finish(self, fetched: Any) -> Fields:
        """The rows, made without touching the store, so that callbacks need not hold its lock."""
        if self.copier is None:
            return self.reader.finish(fetched)
        self.copier.finish(fetched)
        fields = self.reader.decode(self.assemble_copies(fetched))
        if fetched.relabeled is not None:
            fields["relabeled"] = fetched.relabeled
        return fields

    def assemble_copies(self, copies: "Copies") -> Fields:
        return self.assemble(copies.step_ids, copies.places, copies.read)

    def read_stored(self, reader: Reader, firsts: Ids, lasts: Ids) -> Fields:
        fields = reader.fetch(firsts, lasts)
        if self.override and "reward" in fields:
            self.override(fields["reward"], firsts)
            fields["reward"][firsts < 0] = 0
        return fields


@dataclass
class Copies:
    """The real steps of all the rows, laid end to end."""

    step_ids: Ids
    places: Ids  # shaped like `step_ids`: each step's index in `steps`, or -1
    steps: Fields
    bounds: Ids | None  # of the rows in `step_ids`, if those too are laid end to end
    rewards: np.ndarray | None = None  # of `steps`, from a constant or a field
    relabeled: np.ndarray | None = None  # by row
    goals: Fields | None = None  # by row, as fetched
    following: Fields | None = None  # by step, the `next_fields` of its successor

    def read(self, reader: Reader, firsts: Ids, lasts: Ids) -> Fields:
        if firsts is lasts is self.places and firsts.ndim == 1:  # every step, already in order
            return reader.pick(self.steps)
        fields = {
            name: take_rows(specs, self.steps[name], lasts if name in OF_LAST_STEP else firsts)
            for name, specs in reader.specs.items()
        }
        if np.count_nonzero(padding := firsts < 0):
            for leaf in leaves(fields):
                leaf[padding] = 0
        return fields


class _Copier:
    """Copies out the rows' steps, and applies hindsight and a reward function to the copies."""

    def __init__(
        self, options: RowOptions, drawn: int, next_action: bool, looks_ahead: bool
    ) -> None:
        self._store = store = options.store
        assert store.schema is not None
        # Callbacks see the whole step, whatever the batch is to hold.
        self._names = (*options.names, *options.labels, *store.written_names, "next_known")
        self._reader = store.reader(self._names, next_action)
        self._reward, self._override = options.reward, reward_override(store, options.reward)
        self._wants_annotations = callable(self._reward) and bool(store.annotations)
        self._goals, self._drawn, self._next_action = options.goals, drawn, next_action
        self._looks_ahead = looks_ahead or next_action
        if self._goals:
            hindsight = self._goals.hindsight
            self._relabeller = Relabeller(hindsight, store.schema)
            self._goal_reader = store.reader([f"next_obs.{hindsight.achieved}"])
            self._recomputes_ends = hindsight.terminated is not None

    def fetch(self, ids: Ids, step_ids: Ids, random: Random, bounds: Ids | None = None) -> Copies:
        flat = step_ids
        places: Ids = np.arange(step_ids.size, dtype=np.int64)
        if step_ids.ndim > 1:
            flat = step_ids.reshape(-1)
            if not (real := flat >= 0).all():
                flat, places = flat[real], np.where(real, real.cumsum() - 1, -1)
            places = places.reshape(step_ids.shape)
        steps = self._reader.fetch(flat, flat)
        steps["id"] = flat
        if self._wants_annotations:
            unasked = [name for name in self._store.annotations_of(flat) if name not in self._names]
            steps.update(self._store.read(flat, unasked))
        copies = Copies(step_ids, places, steps, bounds)
        if self._override:
            copies.rewards = np.empty(len(flat), np.float32)
            self._override(copies.rewards, flat)
        if self._goals and len(ids) == 0:
            copies.relabeled = np.zeros(0, bool)
        elif self._goals:
            goal_ids = self._goals.steps_for(ids, random)
            copies.relabeled = random.thin(goal_ids, self._goals.share)
            copies.goals = self._goal_reader.fetch(goal_ids, goal_ids)
        return copies

    def finish(self, copies: Copies) -> None:
        """Relabel, end the rows where their new goals end them, and then replace the rewards."""
        steps, cameras = self._reader.finish(copies.steps, references=True), self._store.cameras
        if copies.goals is not None and copies.relabeled is not None:
            for name, camera in cameras.items() if cameras else ():
                if cameras and self._relabeller.reads(name):
                    cameras.decode(steps, only=camera)
            found = self._goal_reader.finish(copies.goals)["next_obs"]
            self._relabel(copies, copies.relabeled, get_at(found, self._relabeller.achieved))
        if copies.rewards is not None:
            steps["reward"] = copies.rewards
        elif callable(self._reward) and len(steps["id"]):
            # The function may change what it is given.
            given = Batch(cameras.on_demand(steps) if cameras else map_leaves(np.copy, steps))
            steps["reward"] = finite_numbers("reward", self._reward, len(steps["id"]), given)

    def _relabel(self, copies: Copies, relabeled: np.ndarray, goals: np.ndarray) -> None:
        """Changes the steps, and takes out of the rows and `relabeled` what cannot be changed."""
        steps = copies.steps
        if len(steps["id"]) == len(relabeled):  # each row is one step
            relabeled &= steps["next_known"]
            if self._looks_ahead and self._recomputes_ends:
                relabeled &= ~steps["terminated"]
            rows = relabeled.nonzero()[0]
            self._give_goals(steps, rows, goals.take(rows, axis=0))
            return
        if copies.bounds is None:
            row_of, drawn = (copies.places >= 0).nonzero()[0], copies.places[:, self._drawn]
        else:
            drawn = copies.bounds[:-1]
            row_of = np.arange(len(drawn)).repeat(copies.bounds[1:] - drawn)
        # What a step with an unknown outcome would earn for another goal cannot be known.
        relabeled &= steps["next_known"][drawn]
        kept = steps["next_known"] | ~relabeled[row_of]
        if self._looks_ahead and self._recomputes_ends:
            # No step followed a stored termination, and another goal could need one.
            relabeled[row_of[steps["terminated"] & kept]] = False
        chosen = (kept & relabeled[row_of]).nonzero()[0]
        self._give_goals(steps, chosen, goals.take(row_of[chosen], axis=0))
        if self._recomputes_ends:  # no termination may part a step from the drawn one
            ends_before = steps["terminated"].cumsum() - steps["terminated"]
            kept &= ends_before == ends_before[drawn][row_of]
        if not kept.all():
            copies.places = np.where(kept[copies.places], copies.places, -1)
            copies.step_ids = np.where(copies.places < 0, -1, copies.step_ids)

    def _give_goals(self, steps: Fields, chosen: Ids, goals: np.ndarray) -> None:
        if len(chosen) == 0:
            return
        self._relabeller.relabel(steps, chosen, goals)
        if self._recomputes_ends and self._next_action:
            for actions in leaves(steps["next_action"]):
                actions[steps["terminated"]] = 0
