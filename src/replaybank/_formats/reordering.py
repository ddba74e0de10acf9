"""Takes an array's rows in any order, through a temporary file if they do not come in its own."""

import math
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._formats.arrays import Array, Unreadable, release, row_bytes
from replaybank._nested import Nested, map_leaves

_BYTES_AT_ONCE = 4 << 20
_MOST_READINGS = 3


class Taken:
    """Some of an array's rows, in a given order, each at most once."""

    def __init__(self, array: Array, rows: np.ndarray) -> None:
        self._array, self._rows = array, rows
        self._ascending = bool((rows[1:] > rows[:-1]).all())
        self._copy: np.ndarray | None = None
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        wanted = self._rows[rows]
        if wanted.size == 0:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if self._ascending:
            span = self._array[int(wanted[0]) : int(wanted[-1]) + 1]
            return np.asarray(span[wanted - wanted[0]])
        if self._copy is None:
            self._copy = _copy_of(self._array)  # the source is only quick to read forwards
        return np.asarray(self._copy[wanted])


class Forwards:
    """An array that goes back by starting again, from the row that `restart` gives.

    Once that has cost several readings of it, as for shuffled episodes, it is read from a copy.
    """

    def __init__(self, array: Array, restart: Callable[[int], int] = lambda row: 0) -> None:
        self._array, self._restart = array, restart
        self.shape, self.dtype = array.shape, array.dtype
        self._stop = self._passed_over = 0
        self._copy: np.ndarray | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if start < self._stop - 1:
            self._passed_over += start - self._restart(start)
        self._stop = stop
        if self._copy is None and self._passed_over > _MOST_READINGS * self.shape[0]:
            self._copy = _copy_of(self._array)
        return self._array[rows] if self._copy is None else np.array(self._copy[rows])

    def release(self) -> None:
        self._stop, self._passed_over, self._copy = 0, 0, None
        release(self._array)


def taken(arrays: Nested, rows: np.ndarray, count: int) -> Nested:
    """These rows of each array that has `count` of them. The others are left with none."""

    def take(array: Any) -> Any:
        if isinstance(array, Unreadable):
            return array
        return Taken(array, rows) if array.shape[:1] == (count,) else np.empty(())

    return arrays if np.array_equal(rows, np.arange(count)) else map_leaves(take, arrays)


def _copy_of(array: Array) -> np.ndarray:
    copy = scratch(array.shape, array.dtype)
    copy_rows(array, copy)
    return copy


def copy_rows(source: Array, target: np.ndarray) -> None:
    at_once = max(1, _BYTES_AT_ONCE // max(row_bytes(source), 1))
    for start in range(0, len(target), at_once):
        stop = min(start + at_once, len(target))
        target[start:stop] = source[start:stop]


def scratch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Zeros that may be written in any order."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _BYTES_AT_ONCE:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:  # it lasts as long as the map
        # A full disk is an error when writing, but would be a crash in a map.
        for _ in range(0, size, _BYTES_AT_ONCE):
            file.write(bytes(_BYTES_AT_ONCE))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)
