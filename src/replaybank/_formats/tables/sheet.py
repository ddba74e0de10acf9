"""Gathers the rows of all a table's files into columns, and remembers where each row came from."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array
from replaybank._formats.tables.cells import Block, is_blank, parse_block, unlike
from replaybank._formats.tables.column import Column
from replaybank._formats.tables.limits import MOST_FIELDS
from replaybank._formats.tables.names import Key, Names
from replaybank._formats.tables.scalars import CellError, Marks
from replaybank._formats.tables.spill import Spill

_FIRST_CODE = -(2**63)  # integers stand for themselves, so codes begin far from them


class Sheet:
    """A reader calls `begin` for each stretch of rows, and then puts each of its fields."""

    def __init__(self, names: Names, spill: Spill) -> None:
        self.names, self.spill = names, spill
        self.columns: dict[Key, Column] = {}
        self.rows = 0
        self.seams: list[int] = []  # first rows of parts that were written apart, such as files
        self.marks = Marks()  # of the current file; its indices count the sheet's rows
        self._file = ""
        self._present: set[Key] = set()
        self._starts: list[int] = []
        self._origins: list[tuple[str, str, Array | range]] = []
        self._codes: dict[str, int] = {}

    def begin_file(self, name: str) -> None:
        """`name` is empty for a table's only file."""
        self._file, self._present, self.marks = name, set(), Marks()
        self.seams.append(self.rows)

    def end_file(self) -> set[Key]:
        """Returns the fields that it has."""
        for column in self.columns.values():
            column.rows = self.rows
        return self._present

    def begin(self, unit: str, numbers: Sequence[int]) -> None:
        """The file calls the new rows by these numbers, of lines for example."""
        self._starts.append(self.rows)
        kept = numbers if isinstance(numbers, range) else self.spill.put(np.array(numbers))
        self._origins.append((self._file, unit, kept))
        self.rows += len(numbers)

    def place(self, row: int, with_file: bool = True) -> str:
        index = bisect_right(self._starts, row) - 1
        file, unit, numbers = self._origins[index]
        offset = row - self._starts[index]
        place = f"{unit} {numbers[offset : offset + 1][0]:,}"
        return f"{place} of {file!r}" if file and with_file else place

    def wants(self, key: Key) -> bool:
        """Whether this field of the current rows is worth parsing."""
        self._present.add(key)
        if key not in self.columns:
            if len(self.columns) >= MOST_FIELDS:
                raise FormatError(
                    f"it has more than {MOST_FIELDS:,} fields; name the columns of a vector "
                    "like obs_0, obs_1..."
                )
            self.columns[key] = Column()
            if not self.names.is_wanted(key):
                self.columns[key].fault = "was left out by fields="
        return self.columns[key].fault is None

    def put_cells(
        self, key: Key, cells: Sequence[Any], grid: tuple[int, ...] = (), offset: int = 0
    ) -> None:
        """Each row has as many cells as fill an array of shape `grid`."""
        start, column = self._starts[-1] + offset, self.columns[key]
        try:
            if self.names.is_label(key) and not grid:
                block = self._labels(column, cells)
            else:
                block = parse_block(cells, math.prod(grid))
        except CellError as error:
            column.fault = error.reason(f"in {self.place(start + error.index)}")
            column.is_spoilt = start + error.index > 0
            return
        self.marks.decimal |= block.marks.decimal
        for mark, (row, text) in block.marks.doubtful.items():
            self.marks.doubtful.setdefault(mark, (start + row, text))
        if block.values is not None:
            shape = (*grid, *block.values.shape[1:])
            values = np.zeros((len(block.blank), *shape), block.values.dtype)
            values[~block.blank] = block.values.reshape(np.count_nonzero(~block.blank), *shape)
            self.put_array(key, self.spill.put(values), np.flatnonzero(block.blank), offset)

    def put_array(
        self, key: Key, array: Array, blank: np.ndarray | None = None, offset: int = 0
    ) -> None:
        start, column = self._starts[-1] + offset, self.columns[key]
        if column.cell_shape is None or column.cell_shape == array.shape[1:]:
            column.put(start, array, blank)
        else:
            fault = unlike(array.shape[1:], column.cell_shape)
            column.fault = f"has a value in {self.place(start)} {fault}"
            column.is_spoilt = True

    def _labels(self, column: Column, cells: Sequence[Any]) -> Block:
        """Names of episodes and the like, which may be any text and must never be rounded."""
        texts = ["" if cell is None else str(cell) for cell in cells]
        codes = {text: self._code(text) for text in dict.fromkeys(texts) if not is_blank(text)}
        column.is_text |= any(code < _FIRST_CODE + len(self._codes) for code in codes.values())
        blank = np.array([text not in codes for text in texts])
        values = np.array([codes[text] for text in texts if text in codes], np.int64)
        return Block(values if codes else None, blank)

    def _code(self, text: str) -> int:
        whole = text.strip().removesuffix(".0")
        if whole.removeprefix("-").isdecimal() and len(whole) <= 18:
            return int(whole)
        return self._codes.setdefault(whole, _FIRST_CODE + len(self._codes))
