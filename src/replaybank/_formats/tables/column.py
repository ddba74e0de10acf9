"""One field of a table, put together from stretches of rows."""

from bisect import bisect_right
from typing import Any

import numpy as np

from replaybank._formats.arrays import Array, release


class Column:
    """An Array of the narrowest dtype that holds all its stretches. Blank rows read as 0 or NaN."""

    def __init__(self) -> None:
        self.dtype: np.dtype[Any] = np.dtype(bool)
        self.rows = 0
        self.cell_shape: tuple[int, ...] | None = None  # None while all rows are blank
        self.fault: str | None = None  # why it cannot be stored; follows its name
        self.is_spoilt = False  # whether the fault came after rows of numbers
        self.is_text = False  # then its values are codes, which only tell texts apart
        self._starts: list[int] = []
        self._parts: list[Array] = []
        self._blank: list[np.ndarray] = []
        self._filler = 0.0
        self._current: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *(self.cell_shape or ()))

    @property
    def blank(self) -> np.ndarray:
        """A flag for each row."""
        flags = np.ones(self.rows, bool)
        for start, part, blank in zip(self._starts, self._parts, self._blank, strict=True):
            flags[start : start + part.shape[0]] = False
            flags[start + blank] = True
        return flags

    def put(self, start: int, part: Array, blank: np.ndarray | None = None) -> None:
        """Rows between the last part and `start` are blank, as are the rows `blank` of this one."""
        self.dtype = np.result_type(self.dtype, part.dtype)
        self.cell_shape, self.rows = part.shape[1:], start + part.shape[0]
        self._starts.append(start)
        self._parts.append(part)
        self._blank.append(np.empty(0, np.int64) if blank is None else blank)

    def read_blanks_as_nan(self) -> None:
        self.dtype, self._filler = np.result_type(self.dtype, np.float32), np.nan

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.rows)
        values = np.full((max(stop - start, 0), *self.shape[1:]), self._filler, self.dtype)
        first = max(bisect_right(self._starts, start) - 1, 0)
        for index in range(first, bisect_right(self._starts, stop - 1)):
            offset, part, blank = self._starts[index], self._parts[index], self._blank[index]
            low, high = max(start, offset), min(stop, offset + part.shape[0])
            if low < high:
                self._turn_to(part)
                values[low - start : high - start] = part[low - offset : high - offset]
                blank = blank + offset
                values[blank[(low <= blank) & (blank < high)] - start] = self._filler
        return values

    def _turn_to(self, part: Array) -> None:
        """Only the shard being read keeps its file open."""
        if part is not self._current:
            release(self._current)
        self._current = part
