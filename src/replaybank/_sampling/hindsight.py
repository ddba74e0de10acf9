"""Hindsight: choosing goals that were achieved, and relabelling steps with them."""

import weakref
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from replaybank._arguments import instance_of, one_of, real_number, seed_sequence, whole_number
from replaybank._callbacks import call_back, finite_numbers
from replaybank._casting import Ids, as_flags, cast, one_per_row
from replaybank._errors import InputError, InputTypeError
from replaybank._native import UNLIMITED, End, Random, Selection, Strategy, Timeline, put_rows
from replaybank._nested import Fields, find_path, get_at, map_leaves, named_leaves, take_rows
from replaybank._sampling.rng import random_from
from replaybank._sampling.selectors import Rule
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.episodes import episode_positions
from replaybank._store.schema import Schema, Spec, Steps
from replaybank._store.store import Store
from replaybank._store.writing import copy_in

GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, Any]], Any]

_KNOWN_OUTCOMES = Rule({End.TRUNCATED_NEXT_UNKNOWN: 1, End.TERMINATED_NEXT_UNKNOWN: 1})
_STREAM_OF_COPIES = "hindsight copies"
# Kept, since a new one would scan the buffer in each call of add_hindsight.
_RANDOM_GOALS: weakref.WeakKeyDictionary[Store, Selection] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hindsight:
    """Gives a share `goals / (goals + 1)` of rows a goal that was really achieved.

    Args:
        reward: `reward(achieved, desired, info)`, called once a batch on the relabelled steps, like
            Gymnasium-Robotics' `compute_reward`. `info` is a dict of their extra fields.
        strategy: where goals come from: the step's own outcome or a later one ("future"), its
            episode's last ("final", which waits for the end), any in its episode ("episode") or
            any in the buffer ("random").
        terminated: is called like `reward`, and replaces the relabelled steps' flag.
        achieved, desired: keys of the observation, dotted when nested.
    """

    reward: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode", "random"] = "future"
    goals: float = 4
    terminated: GoalFunction | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise InputTypeError(
                "Hindsight's reward and terminated must be functions of (achieved, desired, info)"
            )
        one_of("strategy", self.strategy, ("future", "final", "episode", "random"))
        real_number("goals", self.goals, 0)
        instance_of("achieved", self.achieved, str)
        instance_of("desired", self.desired, str)
        if self.achieved == self.desired:
            raise InputError(f"achieved and desired are both {self.achieved!r}")

    def _filter(self, rule: Rule) -> Rule:
        if self.strategy != "final":
            return rule
        return replace(rule, excluded_tail={**rule.excluded_tail, End.OPEN: UNLIMITED})


class Goals:
    """Chooses the step that supplies each row's goal."""

    def __init__(self, hindsight: Hindsight, store: Store, timeline: Timeline) -> None:
        self.hindsight, self._timeline = hindsight, timeline
        self.share = hindsight.goals / (hindsight.goals + 1)
        self._strategy = Strategy.__members__.get(hindsight.strategy.upper())
        if self._strategy is None:
            if store not in _RANDOM_GOALS:
                _RANDOM_GOALS[store] = _KNOWN_OUTCOMES.selection(store)
            self._anywhere = _RANDOM_GOALS[store]

    def steps_for(self, ids: Ids, random: Random) -> Ids:
        """For each id, a step whose next_obs is a goal for it, or -1 if there is none."""
        if self._strategy is not None:
            return self._timeline.goals(ids, self._strategy, random)
        found = self._anywhere.draw(random, len(ids))
        return np.full(len(ids), -1, np.int64) if found is None else found


class Relabeller:
    """Gives steps of one schema their new goals."""

    def __init__(self, hindsight: Hindsight, schema: Schema) -> None:
        self._hindsight, self._extras = hindsight, schema.extras
        self.achieved, achieved_spec = _goal_leaf(schema, "achieved", hindsight.achieved)
        self._desired, self._desired_spec = _goal_leaf(schema, "desired", hindsight.desired)
        if achieved_spec.shape != self._desired_spec.shape:
            raise InputError(
                f"{hindsight.achieved!r} is {achieved_spec}, so it cannot stand in for "
                f"{hindsight.desired!r}, which is {self._desired_spec}"
            )

    def reads(self, leaf: str) -> bool:
        """Whether `relabel` needs this leaf of the steps, by its dotted name."""
        goals = (f"obs.{self._hindsight.achieved}", f"obs.{self._hindsight.desired}")
        return leaf in goals or leaf.partition(".")[0] != "obs"

    def relabel(self, steps: Fields, rows: Ids, goals: np.ndarray) -> None:
        """In place, give these steps these goals, and the rewards and flags that follow."""
        hindsight = self._hindsight
        goals = cast(hindsight.desired, goals, self._desired_spec.dtype)
        put_rows(get_at(steps["obs"], self._desired), rows, goals)
        put_rows(get_at(steps["next_obs"], self._desired), rows, goals)

        def arguments() -> tuple[Any, ...]:  # copies, since a function may change them
            achieved = get_at(steps["next_obs"], self.achieved).take(rows, axis=0)
            info = {
                name: take_rows(specs, steps[name], rows) for name, specs in self._extras.items()
            }
            return achieved, goals.copy(), info

        rewards = finite_numbers("hindsight reward", hindsight.reward, len(rows), *arguments())
        steps["reward"][rows] = rewards
        if hindsight.terminated is not None:
            name = "the hindsight terminated function's result"
            result = call_back("hindsight terminated", hindsight.terminated, *arguments())
            terminated = one_per_row(name, as_flags(name, result), rows.shape)
            # An episode that ended for the old goal's sake is merely cut short for the new one.
            ended = steps["terminated"][rows] | steps["truncated"][rows]
            steps["terminated"][rows], steps["truncated"][rows] = terminated, ended & ~terminated


def _goal_leaf(schema: Schema, role: str, key: str) -> tuple[tuple[Any, ...], Spec]:
    path = find_path(schema.obs, key)
    if path is None or not isinstance(spec := get_at(schema.obs, path), Spec):
        keys = [name for name, _ in named_leaves(schema.obs) if name]
        found = f"has {', '.join(keys)}" if keys else "is a plain array, not a dict"
        raise InputError(f"hindsight needs an array obs[{key!r}] ({role}=), but obs {found}")
    return path, spec


def add_hindsight(
    source: Buffer,
    target: Buffer,
    hindsight: Hindsight,
    *,
    indices: Any = None,
    seed: int | None = None,
) -> Ids:
    """Add relabelled copies of `source`'s finished episodes to `target`, and return the new ids.

    Each episode gives `hindsight.goals` copies, or one with "final". A copy has one goal
    throughout, so every view works on it. It ends at its first recomputed termination, and with
    "future" no later than the step that achieved its goal.

    Args:
        indices: positions in `source.episodes`, all by default. `[-1]` is the one that
            began last, which with one stream is the newest.
    """
    instance_of("source", source, Buffer)
    instance_of("target", target, Buffer)
    instance_of("hindsight", hindsight, Hindsight)
    if source is target:
        raise InputError("the copies need a buffer of their own, or they would be copied again")
    store, rng = store_of(source), np.random.default_rng(seed_sequence(seed))

    def starts() -> Ids:
        return store.episode_starts(episode_positions(store, indices))

    return add_copies(store, store_of(target), hindsight, starts, rng)


def add_copies(
    store: Store,
    target: Store,
    hindsight: Hindsight,
    starts: Callable[[], Ids],
    rng: np.random.Generator,
) -> Ids:
    """As `add_hindsight`. `starts` runs under the lock, and gives each episode's oldest step."""
    with store.lock:
        ids, copy_numbers, goal_ids = _plan_copies(store, hindsight, starts(), rng)
        if store.schema is None or len(ids) == 0:
            return np.empty(0, np.int64)
        relabeller, extras = Relabeller(hindsight, store.schema), store.schema.extras
        steps = store.read(ids, store.written_names)
        outcomes = store.read(goal_ids, [f"next_obs.{hindsight.achieved}"])
    goals = get_at(outcomes["next_obs"], relabeller.achieved)[copy_numbers]
    relabeller.relabel(steps, np.arange(len(ids)), goals)
    copies = Steps.from_fields(_as_closed_episodes(steps, copy_numbers), extras)
    return copy_in(target, copies, _STREAM_OF_COPIES, None)


def _plan_copies(
    store: Store, hindsight: Hindsight, starts: Ids, rng: np.random.Generator
) -> tuple[Ids, Ids, Ids]:
    """The steps to copy, the number of the copy that each is in, and each copy's goal step."""
    count = 1 if hindsight.strategy == "final" else whole_number("goals", hindsight.goals, 0)
    ids = store.episode_ids(starts)
    lengths = store.episode_extents(starts)[1] - store.read(starts, ["t"])["t"]
    ends = lengths.cumsum()
    usable = lengths - ~store.read(ids[ends - 1], ["next_known"])["next_known"]
    firsts, sizes = (np.repeat(values[usable > 0], count) for values in (ends - lengths, usable))
    times = sizes - 1 if hindsight.strategy == "final" else rng.integers(sizes)
    goals = ids[firsts + times]
    if hindsight.strategy == "random":
        random = random_from(seed_sequence(int(rng.integers(2**63))))
        goals = Goals(hindsight, store, store.timeline()).steps_for(goals, random)
    if hindsight.strategy == "future":
        sizes = times + 1
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    shifts = firsts - (sizes.cumsum() - sizes)
    return ids[np.arange(len(numbers)) + shifts[numbers]], numbers, goals


def _as_closed_episodes(steps: Fields, copy_numbers: Ids) -> Fields:
    terminations_before = np.cumsum(steps["terminated"]) - steps["terminated"]
    first_rows = np.searchsorted(copy_numbers, copy_numbers)
    kept = terminations_before == terminations_before[first_rows]
    closed: Fields = map_leaves(lambda leaf: leaf[kept], steps)
    closed["truncated"] = np.diff(copy_numbers[kept], append=-1) != 0
    return closed
