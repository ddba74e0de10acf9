"""Hindsight at writing time."""

from typing import Any

import numpy as np

from replaybank._arguments import instance_of, seed_sequence, whole_number
from replaybank._casting import Ids
from replaybank._errors import InputError
from replaybank._native import Timeline
from replaybank._nested import Fields, get_at, map_leaves
from replaybank._sampling.generators import random_from
from replaybank._sampling.goals import Goals
from replaybank._sampling.hindsight import Hindsight, Relabeller
from replaybank._store import writing
from replaybank._store.buffer import Buffer
from replaybank._store.episodes import step_ids
from replaybank._store.reading import Reader, written_names
from replaybank._store.subsets import episode_positions

_STREAM = "hindsight copies"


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
        indices: positions in `source.episodes`, such as `[-1]` for the newest; all by default.
    """
    instance_of("source", source, Buffer)
    instance_of("target", target, Buffer)
    instance_of("hindsight", hindsight, Hindsight)
    if source is target:
        raise InputError("the copies need a buffer of their own, or they would be copied again")
    store = source._store
    with store.ring:
        ids, copy_numbers, goal_ids = _plan_copies(source, hindsight, indices, seed)
        if store.schema is None or len(ids) == 0:
            return np.empty(0, np.int64)
        relabeller, extras = Relabeller(hindsight, store.schema), store.schema.extras
        steps = Reader(store, written_names(store)).read(ids, ids)
        outcomes = Reader(store, [f"next_obs.{hindsight.achieved}"]).read(goal_ids, goal_ids)
    goals = get_at(outcomes["next_obs"], relabeller.achieved)[copy_numbers]
    relabeller.relabel(steps, np.arange(len(ids)), goals)
    steps = _as_closed_episodes(steps, copy_numbers)
    # A copy may well start where the one before it ended.
    with target._ring, target._store.mistakes_muted():
        return writing.extend(target._store, writing.Steps.from_fields(steps, extras), _STREAM)


def _plan_copies(
    source: Buffer, hindsight: Hindsight, indices: Any, seed: int | None
) -> tuple[Ids, Ids, Ids]:
    """The steps to copy, the number of the copy that each is in, and each copy's goal step."""
    store = source._store
    count = 1 if hindsight.strategy == "final" else whole_number("goals", hindsight.goals, 0)
    starts, lengths = source._episode_index.current()
    rng = np.random.default_rng(seed_sequence(seed))
    anywhere = Goals(hindsight, store.ring, Timeline(store.ring))
    known = Reader(store, ["next_known"]).read
    copies, goal_ids = [], []
    for position in episode_positions(indices, len(starts)):
        ids = step_ids(store, int(starts[position]), int(lengths[position]))
        ids = ids[known(ids, ids)["next_known"]]
        for _ in range(count if len(ids) else 0):
            time = len(ids) - 1 if hindsight.strategy == "final" else rng.integers(len(ids))
            copies.append(ids[: time + 1] if hindsight.strategy == "future" else ids)
            goal_ids.append(ids[time])
    goals = np.array(goal_ids, np.int64)
    if hindsight.strategy == "random":
        goals = anywhere.steps_for(goals, random_from(seed_sequence(int(rng.integers(2**63)))))
    numbers = np.repeat(np.arange(len(copies)), [len(copy) for copy in copies])
    return np.concatenate([np.empty(0, np.int64), *copies]), numbers, goals


def _as_closed_episodes(steps: Fields, copy_numbers: Ids) -> Fields:
    terminations_before = np.cumsum(steps["terminated"]) - steps["terminated"]
    first_rows = np.searchsorted(copy_numbers, copy_numbers)
    kept = terminations_before == terminations_before[first_rows]
    closed: Fields = map_leaves(lambda leaf: leaf[kept], steps)
    closed["truncated"] = np.diff(copy_numbers[kept], append=-1) != 0
    return closed
