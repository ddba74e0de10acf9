"""Gathers the rows of all a table's files into columns, and remembers where each row came from.

Parsed values go to a temporary file, so that memory use stays bounded.
"""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import IO, Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    LONGEST_TEXT,
    Array,
    Joined,
    Run,
    Text,
    mapped,
    release,
    row_bytes,
)
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.tables.cells import (
    PICKLED,
    TOO_BIG,
    CellError,
    Marks,
    Parsed,
    is_blank,
    parse_cells,
    shape_mismatch,
)
from replaybank._formats.tables.names import Key, Names

_BYTES_IN_MEMORY = 8 << 20
_MOST_FIELDS = 4096  # once numbered columns are gathered into vectors
_MOST_CHARACTERS = 32 << 20  # in all the distinct texts that may become labels
_FIRST_CODE = -(2**63)  # integers stand for themselves, so codes begin far from them


@contextmanager
def open_sheet(options: ReadOptions) -> Iterator["Sheet"]:
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as spill:
        yield Sheet(options, spill)


class SheetColumn:
    """One field, as an Array of the narrowest dtype for all its parts. Blanks read as 0 or NaN."""

    def __init__(self) -> None:
        self.dtype: np.dtype[Any] = np.dtype(bool)
        self.rows = 0
        self.cell_shape: tuple[int, ...] | None = None  # None while all rows are blank
        self.fault: str | None = None  # why it cannot be stored; follows its name
        self.is_malformed = False  # whether the fault came after rows of numbers
        self.is_text = False  # then its values are codes, which only tell texts apart
        self.words: SheetColumn | None = None  # a code for each cell, while all are text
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
        """Appends a part, whose rows `blank` are blank, as are any skipped before `start`."""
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
                if part is not self._current:  # only the shard being read keeps its file open
                    release(self._current)
                    self._current = part
                values[low - start : high - start] = part[low - offset : high - offset]
                blank = blank + offset
                values[blank[(low <= blank) & (blank < high)] - start] = self._filler
        return values

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        is_whole = sum(part.shape[0] for part in self._parts) == self.rows
        if not is_whole or any(map(len, self._blank)):
            return iter([Run(self, start, stop)])
        return Joined(self._parts).runs(start, stop)


class Sheet:
    """A table's columns. A reader calls `begin_rows` for each chunk, and then puts its fields."""

    def __init__(self, options: ReadOptions, spill: IO[bytes]) -> None:
        self.names, self.diagnostics = Names(options), options.diagnostics
        self.columns: dict[Key, SheetColumn] = {}
        self.rows = 0
        self.seams: list[int] = []  # first rows of parts that were written apart, such as files
        self.marks = Marks()  # of the current file; its indices count the sheet's rows
        self.notes: list[bytes | None] = []  # what an export said in each file
        self._spill = spill
        self._file = ""
        self._present: set[Key] = set()
        self._starts: list[int] = []
        self._origins: list[tuple[str, str, Array | range]] = []
        self._codes: dict[str, int] = {}
        self._texts, self._characters = {"": 0}, 0
        # An integer beyond 64 bits is a fault unless the file has floats in the same column.
        self._too_big: dict[Key, tuple[int, CellError]] = {}
        self._has_floats: set[Key] = set()

    def begin_file(self, name: str) -> None:
        """Starts a file, whose `name` is empty if it is the table's only one."""
        self._file, self._present, self.marks = name, set(), Marks()
        self._too_big, self._has_floats = {}, set()
        self.seams.append(self.rows)

    def end_file(self) -> set[Key]:
        """Ends the current file, and returns the fields that it has."""
        for column in self.columns.values():
            column.rows = self.rows
        for key in self._too_big.keys() - self._has_floats:
            self._refuse(key, *self._too_big[key])
        return self._present

    def begin_rows(self, unit: str, numbers: Sequence[int]) -> None:
        """Starts a chunk of rows, which messages call by these numbers, as in "line 7"."""
        self._starts.append(self.rows)
        kept = numbers if isinstance(numbers, range) else _Spilled(self._spill, np.array(numbers))
        self._origins.append((self._file, unit, kept))
        self.rows += len(numbers)

    def place(self, row: int, with_file: bool = True) -> str:
        """Where a row is in its file, for a message."""
        index = bisect_right(self._starts, row) - 1
        file, unit, numbers = self._origins[index]
        offset = row - self._starts[index]
        place = f"{unit} {numbers[offset : offset + 1][0]:,}"
        return f"{place} of {file!r}" if file and with_file else place

    def wants(self, key: Key) -> bool:
        """Whether this field of the current rows is worth parsing."""
        self._present.add(key)
        if key not in self.columns:
            if len(self.columns) >= _MOST_FIELDS:
                raise FormatError(
                    f"it has more than {_MOST_FIELDS:,} fields; name the columns of a vector "
                    "like obs_0, obs_1..."
                )
            self.columns[key] = SheetColumn()
            if not self.names.is_wanted(key):
                self.columns[key].fault = "was left out by fields="
        return self.columns[key].fault is None or self.columns[key].words is not None

    def put_cells(
        self, key: Key, cells: Sequence[Any] | str, grid: tuple[int, ...] = (), offset: int = 0
    ) -> None:
        """Parses a field's cells, from row `offset` of the chunk. Each row's fill a `grid`."""
        start, column = self._starts[-1] + offset, self.columns[key]
        is_first = column.cell_shape is None and not grid
        if column.words is not None:
            self._put_words(column, start, cells)
        if column.fault is not None:
            return
        try:
            if self.names.is_label(key) and not grid:
                values, blank, marks = self._labels(column, cells)
                if is_first and column.is_text and self.names.part_of(key[0]) is None:
                    self._put_words(column, start, cells)
            else:
                values, blank, marks = self._numbers(key, start, cells, math.prod(grid))
        except CellError as error:
            self._refuse(key, start, error)
            is_text = is_first and all(map(is_blank, _listed(cells)[: error.index]))
            if is_text and not error.fault.startswith(PICKLED):
                self._put_words(column, start, cells)
            return
        self.marks.decimal |= marks.decimal
        for mark, (row, text) in marks.ambiguous.items():
            self.marks.ambiguous.setdefault(mark, (start + row, text))
        if values is not None:
            shape = (*grid, *values.shape[1:])
            rows = np.zeros((len(blank), *shape), values.dtype)
            rows[~blank] = values.reshape(np.count_nonzero(~blank), *shape)
            self.put_array(key, _Spilled(self._spill, rows), np.flatnonzero(blank), offset)

    def put_array(
        self, key: Key, array: Array, blank: np.ndarray | None = None, offset: int = 0
    ) -> None:
        start, column = self._starts[-1] + offset, self.columns[key]
        if column.fault is not None:  # numbers in one shard, and text in another
            column.words = None
        elif column.cell_shape is None or column.cell_shape == array.shape[1:]:
            column.put(start, array, blank)
        else:
            fault = shape_mismatch(array.shape[1:], column.cell_shape)
            column.fault = f"has a value in {self.place(start)} {fault}"
            column.is_malformed = True

    def text_of(self, column: SheetColumn, reason: str) -> Text | None:
        """The column as text, if it is that. `reason` says why it is no field."""
        if column.words is None:
            return None
        column.words.rows, texts = self.rows, np.array(list(self._texts), object)
        return Text(reason, mapped(column.words, texts.take))

    def _put_words(self, column: SheetColumn, start: int, cells: Sequence[Any] | str) -> None:
        cells, words, column.words = _listed(cells), column.words or SheetColumn(), None
        if not set(map(type, cells)) <= {str, type(None)}:
            return
        codes = {}
        for cell in set(cells):
            text = (cell or "").strip()
            self._characters += 0 if text in self._texts else len(text)
            if len(text) > LONGEST_TEXT or self._characters > _MOST_CHARACTERS:
                return
            codes[cell] = self._texts.setdefault(text, len(self._texts))
        words.put(start, _Spilled(self._spill, np.fromiter(map(codes.get, cells), np.int32)))
        column.words = words

    def _refuse(self, key: Key, start: int, error: CellError) -> None:
        self.columns[key].fault = error.reason(self.place(start + error.index))
        self.columns[key].is_malformed = start + error.index > 0

    def _numbers(self, key: Key, start: int, cells: Sequence[Any] | str, width: int) -> Parsed:
        try:
            parsed = parse_cells(cells, width)
        except CellError as error:
            if error.fault != TOO_BIG:
                raise
            self._too_big.setdefault(key, (start, error))
            return parse_cells(cells, width, as_float=True)
        if parsed.values is not None and parsed.values.dtype.kind == "f":
            self._has_floats.add(key)
        return parsed

    def _labels(self, column: SheetColumn, cells: Sequence[Any] | str) -> Parsed:
        """Codes for the names of episodes and the like, which may be text and are never rounded."""
        texts = cells.split("\n") if isinstance(cells, str) else list(map(str, cells))
        codes = {text: self._code(text) for text in dict.fromkeys(texts) if not is_blank(text)}
        column.is_text |= any(code < _FIRST_CODE + len(self._codes) for code in codes.values())
        filled = np.fromiter(map(codes.__contains__, texts), bool)
        values = np.fromiter(map(codes.get, compress(texts, filled.tolist())), np.int64)
        return Parsed(values if codes else None, ~filled, Marks())

    def _code(self, text: str) -> int:
        whole = text.strip().removesuffix(".0")
        if whole.removeprefix("-").isdecimal() and len(whole) <= 18:
            return int(whole)
        return self._codes.setdefault(whole, _FIRST_CODE + len(self._codes))


def _listed(cells: Sequence[Any] | str) -> Sequence[Any]:
    return cells.split("\n") if isinstance(cells, str) else cells


class _Spilled:
    """An Array whose values are kept at the end of a file."""

    def __init__(self, file: IO[bytes], values: np.ndarray) -> None:
        self.shape, self.dtype = values.shape, values.dtype
        self._file, self._offset = file, file.seek(0, 2)
        file.write(values.tobytes())

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        self._file.seek(self._offset + start * row_bytes(self))
        data = self._file.read((stop - start) * row_bytes(self))
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
