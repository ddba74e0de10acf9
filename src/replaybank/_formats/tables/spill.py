"""Keeps parsed or reordered rows in a temporary file, so that memory use stays bounded."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from replaybank._formats.arrays import Array

_BYTES_IN_MEMORY = 8 << 20
_BYTES_AT_ONCE = 4 << 20


@contextmanager
def open_spill() -> Iterator["Spill"]:
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
        yield Spill(file)


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def put(self, values: np.ndarray) -> Array:
        offset = self._file.seek(0, 2)
        self._file.write(values.tobytes())
        return _Spilled(self._file, offset, values.shape, values.dtype)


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


class _Spilled:
    def __init__(
        self, file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._file, self._offset, self.shape, self.dtype = file, offset, shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        self._file.seek(self._offset + start * _row_bytes(self))
        data = self._file.read((stop - start) * _row_bytes(self))
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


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
            taken: np.ndarray = self._array[int(wanted[0]) : int(wanted[-1]) + 1][
                wanted - wanted[0]
            ]
            return taken
        if self._copy is None:
            self._copy = scratch(self._array.shape, self.dtype)
            copy_rows(self._array, self._copy)  # the source is only quick to read forwards
        return np.asarray(self._copy[wanted])


def copy_rows(source: Array, target: np.ndarray) -> None:
    at_once = max(1, _BYTES_AT_ONCE // max(_row_bytes(source), 1))
    for start in range(0, len(target), at_once):
        stop = min(start + at_once, len(target))
        target[start:stop] = source[start:stop]


def _row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize
