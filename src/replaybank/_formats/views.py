"""Arrays made of other arrays, which read nothing until they are asked for rows."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaybank._formats.arrays import Array, release

RowFunction = Callable[[np.ndarray], np.ndarray]


class View:
    """A range of an array's rows, optionally through a function that keeps their number."""

    def __init__(
        self, array: Array, start: int, stop: int, function: RowFunction | None = None
    ) -> None:
        self.source: Array = getattr(array, "source", array)
        self._array, self._start, self._function = array, start, function
        like: Any = array
        if function is not None:
            like = function(np.empty((0, *array.shape[1:]), array.dtype))
        self.shape: tuple[int, ...] = (stop - start, *like.shape[1:])
        self.dtype: np.dtype[Any] = like.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = self._array[self._start + start : self._start + stop]
        return values if self._function is None else self._function(values)


class Block:
    """Rows that can only be read all at once, and are kept until released."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read
        self._kept: np.ndarray | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._kept is None:
            self._kept = self._read()
        return self._kept[rows]

    def release(self) -> None:
        self._kept = None


class Joined:
    """Arrays laid end to end. Only the one being read keeps its file or its rows at hand."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = parts
        self._starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        self.shape: tuple[int, ...] = (self._starts[-1], *parts[0].shape[1:])
        self.dtype: np.dtype[Any] = np.result_type(*{part.dtype for part in parts})
        self._current: Any = None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._starts)

    def span(self, part: int) -> tuple[int, int]:
        return self._starts[part], self._starts[part + 1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        row = start
        while row < stop:
            index = bisect.bisect_right(self._starts, row) - 1
            first, until = self._starts[index], min(stop, self._starts[index + 1])
            part = self._turn_to(self.parts[index])
            values[row - start : until - start] = part[row - first : until - first]
            row = until
        return values

    def release(self) -> None:
        release(self._current)

    def _turn_to(self, part: Array) -> Array:
        source = getattr(part, "source", part)
        if source is not self._current:
            self.release()
            self._current = source
        return part


def mapped(array: Array, function: RowFunction) -> Array:
    if isinstance(array, Joined):  # which keeps its parts' lengths in sight
        return Joined([mapped(part, function) for part in array.parts])
    return View(array, 0, array.shape[0], function)


def flag_on_last(rows: int, flag: bool) -> Array:
    """A column for formats that have one flag for each episode."""
    return Block((rows,), np.dtype(bool), lambda: (np.arange(rows) == rows - 1) & flag)
