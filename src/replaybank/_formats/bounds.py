"""Counts the values that lie outside an environment's spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._nested import Nested, named_leaves

_SLACK = 1e-5


@dataclass
class Excess:
    first_row: int
    rows: int = 0
    values: int = 0


class Outside:
    def __init__(self, field: str, space: Nested | None) -> None:
        self._field = field
        self._spaces = {} if space is None else dict(named_leaves(space, field))
        self._bounds = {name: tolerant_bounds(own) for name, own in self._spaces.items()}
        self.found: dict[str, Excess] = {}  # by leaf

    def watch(self, values: Nested, first_row: int) -> None:
        for name, leaf in named_leaves(values, self._field):
            if name not in self._spaces or not fits(leaf.shape[1:], self._spaces[name].shape):
                continue
            low, high = self._bounds[name]
            rows = leaf.reshape(len(leaf), *self._spaces[name].shape)
            outside = ~((rows >= low) & (rows <= high)).reshape(len(leaf), -1)
            if outside.any():
                bad_rows = np.flatnonzero(outside.any(axis=1))
                excess = self.found.setdefault(name, Excess(first_row + int(bad_rows[0])))
                excess.rows += len(bad_rows)
                excess.values += int(outside.sum())


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Apart from axes of length 1, on which files and spaces often disagree."""
    return [n for n in shape if n != 1] == [n for n in wanted if n != 1]


def bounds_of(space: Any) -> tuple[Any, Any]:
    if hasattr(space, "low"):
        return np.asarray(space.low, np.float64), np.asarray(space.high, np.float64)
    if hasattr(space, "nvec"):
        start = getattr(space, "start", 0)
        return start, start + space.nvec - 1
    return (space.start, space.start + space.n - 1) if hasattr(space, "start") else (0, 1)


def tolerant_bounds(space: Any) -> tuple[Any, Any]:
    """Widened a little, since values at a bound get rounded."""
    low, high = bounds_of(space)
    if not hasattr(space, "low"):
        return low, high
    with np.errstate(over="ignore"):
        return low - _SLACK * (1 + abs(low)), high + _SLACK * (1 + abs(high))
