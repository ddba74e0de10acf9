"""Formats that keep each episode apart: their arrays are laid end to end, and read as flat ones."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Joined, Unreadable, View, shape_of
from replaybank._formats.columns import Columns, find_columns
from replaybank._formats.dataset import Dataset, Outline, ReadOptions
from replaybank._formats.findings import report
from replaybank._formats.flat import label, read_columns
from replaybank._nested import Fields, Nested, leaves, map_leaves, map_named, named_leaves

_NOT_PER_STEP = np.empty(())
_ROWS_TO_COMPARE = 64


class Episode(NamedTuple):
    name: str
    arrays: Fields  # nested dicts


def read_episodes(
    episodes: Sequence[Episode], options: ReadOptions, finals_expected: bool = False
) -> Dataset:
    """`episodes` are those already picked. Each may or may not have its final observation."""
    names = [episode.name for episode in episodes]
    options = replace(options, episodes=None)
    columns = find_columns(_joined([episode.arrays for episode in episodes], names), options)
    obs = columns.roles.pop("obs")
    for name, array in named_leaves({"obs": obs, **columns.roles, **columns.named_extras}):
        if not isinstance(array, Joined):
            raise FormatError(f"{label(columns, name)} is a single value, with no rows")
    lengths = leaves(columns.roles["action"])[0].lengths
    _require_lengths(columns, {**columns.roles, **columns.named_extras}, lengths, names, 0)
    _require_lengths(columns, {"obs": obs}, lengths, names, 1)
    kept = lengths > 0
    if not kept.all():
        count, empty = np.sum(~kept), names[int(np.argmin(kept))]
        report("skipped-episodes", f"skipped {count:,} episodes with no steps, as {empty!r}")
    finals = kept & _finals(obs, lengths)
    if (finals_expected or finals.any()) and (lacking := np.flatnonzero(kept & ~finals)).size:
        report(
            "missing-final-observation",
            f"{lacking.size:,} episodes lack their final observation, the first being "
            f"{names[lacking[0]]!r}; their last steps have an unknown successor",
        )

    def per_step(_: str, array: Any) -> Any:
        if not isinstance(array, Joined):
            return array
        fits = np.isin(array.lengths - lengths, (0, 1)).all()
        return _fitted(array, lengths) if fits else _NOT_PER_STEP

    columns.others, columns.named_extras, columns.roles = (
        map_named(per_step, group)
        for group in (columns.others, columns.named_extras, columns.roles)
    )
    columns.roles["obs"] = map_leaves(lambda array: _fitted(array, lengths + finals), obs)
    columns.place = functools.partial(_place, names, lengths)
    return read_columns(columns, options, Outline(lengths[kept], finals[kept]))


def _place(names: list[str], lengths: np.ndarray, step: int) -> str:
    at = int(np.searchsorted(np.cumsum(lengths), step, "right"))
    return f"row {step - lengths[:at].sum():,} of the episode {names[at]!r}"


def _joined(members: list[Any], names: list[str]) -> Nested:
    """One member of every episode as one; None stands for an episode that lacks it."""
    if all(isinstance(member, Mapping) for member in members):
        keys = dict.fromkeys(key for member in members for key in member)
        return {key: _joined([member.get(key) for member in members], names) for key in keys}
    for member, name in zip(members, names, strict=True):
        if isinstance(member, Unreadable):
            return member
        if member is None:
            return Unreadable(f"is missing from the episode {name!r}")
    if not any(map(shape_of, members)) and not any(isinstance(m, Mapping) for m in members):
        return _NOT_PER_STEP
    usual = max(members, key=lambda member: shape_of(member)[:1] not in ((), (0,)))
    parts = []
    for member, name in zip(members, names, strict=True):
        shape = shape_of(member)
        if shape[:1] != (0,) and (not shape or shape[1:] != shape_of(usual)[1:]):
            return Unreadable(f"changes its shape in the episode {name!r}")
        parts.append(member if shape[0] else View(usual, 0, 0))
    return Joined(parts)


def _require_lengths(
    columns: Columns, arrays: Fields, lengths: np.ndarray, names: list[str], slack: int
) -> None:
    for name, array in named_leaves(arrays):
        excess = array.lengths - lengths
        for at in np.flatnonzero((excess < 0) | (excess > slack))[:1]:
            raise FormatError(
                f"{label(columns, name)} has {array.lengths[at]:,} rows in the episode "
                f"{names[at]!r}, but there are {lengths[at]:,} actions; leave it out with episodes="
            )


def _finals(obs: Nested, lengths: np.ndarray) -> np.ndarray:
    """Beside parts that have a final row, one that never changes, such as a goal, needs none."""
    longer = np.array([array.lengths > lengths for array in leaves(obs)])
    finals = np.asarray(longer.any(axis=0))
    for array, has_final in zip(leaves(obs), longer, strict=True):
        for at in np.flatnonzero(finals & ~has_final & (lengths > 0)):
            finals[at] = lengths[at] > 1 and _is_constant(array, int(at))
    return finals


def _is_constant(array: Joined, episode: int) -> bool:
    start, stop = array.span(episode)
    first = array[start : start + 1]
    pieces = range(start, stop, _ROWS_TO_COMPARE)
    return all((array[at : min(at + _ROWS_TO_COMPARE, stop)] == first).all() for at in pieces)


def _fitted(array: Joined, lengths: np.ndarray) -> Joined:
    """Each part cut to its length, or with its last row repeated."""
    if np.array_equal(array.lengths, lengths):
        return array
    parts: list[Array] = []
    for part, length in zip(array.parts, lengths.tolist(), strict=True):
        rows = part.shape[0]
        parts.append(View(part, 0, min(length, rows)))
        if length > rows:
            parts.append(View(part, rows - 1, rows))
    return Joined(parts)
