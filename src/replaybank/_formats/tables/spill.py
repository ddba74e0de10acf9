"""Keeps parsed rows in a temporary file, so that memory use stays bounded."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from replaybank._formats.arrays import Array, row_bytes

_BYTES_IN_MEMORY = 8 << 20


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


class _Spilled:
    def __init__(
        self, file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._file, self._offset, self.shape, self.dtype = file, offset, shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        self._file.seek(self._offset + start * row_bytes(self))
        data = self._file.read((stop - start) * row_bytes(self))
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
