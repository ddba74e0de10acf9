"""Lazy arrays: what containers give, and views of them that read nothing until asked for rows."""

import bisect
import functools
import itertools
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaybank._errors import FormatError
from replaybank._native import same_rows
from replaybank._nested import Nested, leaves, map_leaves

OPEN_IT_YOURSELF = "open it yourself and pass load a dict of arrays"
LONGEST_TEXT = 2048  # characters in a label that comes from a file
_CHUNK_BYTES = 8 << 20
_BYTES_AT_ONCE = 4 << 20
_BYTES_WORTH_SKIPPING, _BYTES_WORTH_A_TURN = 256 << 10, 1 << 20
_MOST_READINGS = 3

RowFunction = Callable[[np.ndarray], np.ndarray]


class Array(Protocol):
    """Numbers that are read a range of rows at a time.

    Ranges mostly come in order, and may overlap the last one by a row. An array that holds a file
    or a cache has a method `release`, after which it can still be read. One that only rearranges
    others' rows has `runs`, and one whose rows can stay in their file as images has `frames`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Run(NamedTuple):
    """Consecutive rows of an array that is no view of another."""

    array: Any
    start: int
    stop: int


class RowDecoder(ABC):
    """A function from rows of bytes to the images that they stand for."""

    @abstractmethod
    def __call__(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Unreadable:
    """Stands for a member that cannot be stored."""

    reason: str  # follows the member's name

    def refusal(self, name: str) -> FormatError:
        """The error for when the member cannot be done without."""
        return FormatError(
            f"{name!r} {self.reason}; name another array with columns=, or {OPEN_IT_YOURSELF}"
        )


PICKLED_OBJECTS = Unreadable("holds pickled objects, which are never loaded")


class Unparsed(Unreadable):
    """Text, decimals or uneven cells, which a table's reader can still take one at a time."""


@dataclass(frozen=True)
class Text(Unparsed):
    """Strings, which become a label if each episode has only one."""

    rows: Array  # of str objects, with "" for an empty cell; a lone string is one row
    is_incidental: bool = False  # as an attribute is, which nobody would miss


@dataclass(frozen=True)
class Unavailable(Unreadable):
    """A camera that cannot be read, which is an error only if it is asked for by name."""

    kind: str = "skipped-observation"  # of the diagnostic

    def refusal(self, name: str) -> FormatError:
        return FormatError(f"{name!r} {self.reason}; leave it out with fields= or episodes=")


@dataclass(frozen=True)
class Mismatched(Unreadable):
    """A member on which the episodes disagree, where that is an error unless it is left out."""

    example: tuple[int, int]  # an episode that has it, and its rows there

    def refusal(self, name: str) -> FormatError:
        return FormatError(
            f"{name!r} {self.reason}; take episodes that agree with episodes=, or leave it out "
            "with fields= or columns="
        )


@dataclass(frozen=True)
class Encoded(Unreadable):
    """Strings of bytes, which a format that knows them for images can decode."""

    rows: Array


def as_text(strings: Array, is_incidental: bool = False) -> Text:
    """An array of str or of UTF-8 bytes, with one in each row."""

    def decoded(rows: np.ndarray) -> np.ndarray:
        cells = rows.reshape(-1).tolist()
        texts = {
            cell: cell.decode(errors="replace") if isinstance(cell, bytes) else cell or ""
            for cell in set(cells)
        }
        return np.fromiter(map(texts.__getitem__, cells), object, len(cells))

    return Text("holds text, not numbers", mapped(strings, decoded), is_incidental)


def lone_text(string: str | bytes) -> Text:
    return as_text(np.array([string], object), is_incidental=True)


def rows_equal(left: Nested, right: Nested) -> np.ndarray:
    """Whether each row is equal byte for byte, as the store compares. Leaves must be contiguous."""
    equal = np.ones(len(leaves(left)[0]), bool)
    for a, b in zip(leaves(left), leaves(right), strict=True):
        equal &= same_rows(a, b)
    return equal


def rows_of(values: Nested, rows: slice | np.ndarray) -> Nested:
    return map_leaves(lambda leaf: leaf[rows], values)


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def chunk_slices(arrays: Nested, start: int, stop: int) -> Iterator[slice]:
    """A range of rows, in pieces that take a few megabytes in these arrays together."""
    at_once = max(1, _CHUNK_BYTES // max(sum(map(row_bytes, leaves(arrays))), 1))
    for first in range(start, stop, at_once):
        yield slice(first, min(first + at_once, stop))


def shapes_agree(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether they are equal but for axes of length 1, on which files and spaces often differ."""
    return [n for n in shape if n != 1] == [n for n in wanted if n != 1]


def release(array: Any) -> None:
    """Lets go of whatever file or cache is behind it."""
    source = getattr(array, "source", array)
    if hasattr(source, "release"):
        source.release()


def runs_of(array: Any, start: int, stop: int) -> Iterator[Run]:
    """Where a range of an array's rows comes from."""
    if start < stop:
        yield from array.runs(start, stop) if hasattr(array, "runs") else [Run(array, start, stop)]


def shape_of(member: Any) -> tuple[int, ...]:
    """A member's shape, which is empty for groups and for whatever cannot be read."""
    return getattr(member, "shape", ())


class RowRange:
    """A range of an array's rows, optionally through a function that keeps their number."""

    __slots__ = ("_array", "_function", "_start", "dtype", "shape", "source")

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

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        if self._function is None or isinstance(self._function, RowDecoder):
            return runs_of(self._array, self._start + start, self._start + stop)
        return iter([Run(self, start, stop)])

    def leads_to(self, other: Array) -> bool:
        """Whether the other is a view that goes on where this one stops."""
        return (
            isinstance(other, RowRange)
            and other._array is self._array
            and other._start == self._start + self.shape[0]
            and other._function is self._function
        )

    def lengthened(self, rows: int) -> "RowRange":
        return RowRange(self._array, self._start, self._start + rows, self._function)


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
        row, (parts, starts) = start, self._merged
        while row < stop:
            index = bisect.bisect_right(starts, row) - 1
            first, until = starts[index], min(stop, starts[index + 1])
            part = self._turn_to(parts[index])
            values[row - start : until - start] = part[row - first : until - first]
            row = until
        return values

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        starts = self._starts
        for at in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            first, until = starts[at], min(stop, starts[at + 1])
            yield from runs_of(self.parts[at], max(start - first, 0), until - first)

    def release(self) -> None:
        release(self._current)

    @functools.cached_property
    def _merged(self) -> tuple[list[Array], list[int]]:
        """The parts and their first rows, with views that follow each other in an array as one."""
        pairs = enumerate(itertools.pairwise(self.parts), 1)
        firsts = [
            0,
            *(at for at, (a, b) in pairs if not (isinstance(a, RowRange) and a.leads_to(b))),
        ]
        starts = [*(self._starts[at] for at in firsts), self._starts[-1]]
        parts: list[Any] = [self.parts[at] for at in firsts]
        return [
            part if part.shape[0] == stop - start else part.lengthened(stop - start)
            for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True)
        ], starts

    def _turn_to(self, part: Array) -> Array:
        source = getattr(part, "source", part)
        if source is not self._current:
            self.release()
            self._current = source
        return part


def mapped(array: Array, function: RowFunction) -> Array:
    """The array through a function of its rows that keeps their number."""
    if isinstance(array, Joined):  # which keeps its parts' lengths in sight
        return Joined([mapped(part, function) for part in array.parts])
    return RowRange(array, 0, array.shape[0], function)


def part_of(member: Any, start: int, stop: int) -> Any:
    """A range of the rows of an array, text or bytes. Any other member is returned as it is."""
    if isinstance(member, Text | Encoded):
        return replace(member, rows=RowRange(member.rows, start, stop))
    return RowRange(member, start, stop) if shape_of(member) else member


def flag_on_last(rows: int, flag: bool) -> Array:
    """A column for formats that have one flag for each episode."""
    return Block((rows,), np.dtype(bool), lambda: (np.arange(rows) == rows - 1) & flag)


class Taken:
    """Some of an array's rows, in a given order. Rows that lie close together are read at once."""

    def __init__(self, array: Array, rows: np.ndarray) -> None:
        self._array, self._rows = self._given = array, rows
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype
        turns = np.count_nonzero(rows[1:] <= rows[:-1])
        self._is_scattered = turns * _BYTES_WORTH_A_TURN > len(rows) * row_bytes(array)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_scattered and not isinstance(self._array, np.ndarray):
            self._copy_in_order()
        array, wanted = self._array, self._rows[rows]
        if isinstance(array, np.ndarray):
            array = np.asarray(array)
            return array.take(wanted, axis=0) if array.flags.c_contiguous else array[wanted]
        if wanted.size == 0:
            return np.empty((0, *self.shape[1:]), self.dtype)
        size, rises = max(row_bytes(array), 1), np.diff(wanted)
        apart = (rises <= 0) | (rises > 1 + _BYTES_WORTH_SKIPPING // size)
        apart |= np.diff(wanted // max(_CHUNK_BYTES // size, 1)) != 0
        pieces = []
        for near in np.split(wanted, np.flatnonzero(apart) + 1):
            span = array[int(near[0]) : int(near[-1]) + 1]
            pieces.append(span if len(span) == len(near) else span.take(near - near[0], axis=0))
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        array, rows = self._given[0], self._given[1][start:stop]
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            yield from runs_of(array, int(run[0]), int(run[-1]) + 1)

    def _copy_in_order(self) -> None:
        """Copies the wanted rows in one pass, since files are only quick to read forwards."""
        wanted = np.zeros(self._array.shape[0], bool)
        wanted[self._rows] = True
        self._array = _copy_of(Taken(self._array, np.flatnonzero(wanted)))
        self._rows = np.cumsum(wanted)[self._rows] - 1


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

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        return runs_of(self._array, start, stop)

    def release(self) -> None:
        self._stop, self._passed_over, self._copy = 0, 0, None
        release(self._array)


def taken(arrays: Nested, rows: np.ndarray, count: int) -> Nested:
    """These rows of each array that has `count` of them. The others are left with none."""

    def take(array: Any) -> Any:
        if isinstance(array, Unreadable):
            return array
        return Taken(array, rows) if array.shape[:1] == (count,) else np.empty(())

    is_all = len(rows) == count and np.array_equal(rows, np.arange(count))
    return arrays if is_all else map_leaves(take, arrays)


def _copy_of(array: Array) -> np.ndarray:
    copy = scratch(array.shape, array.dtype)
    copy_rows(array, copy)
    return copy


def copy_rows(source: Array, target: np.ndarray) -> None:
    for rows in chunk_slices(source, 0, len(target)):
        target[rows] = source[rows]


def scratch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array of zeros to write in any order, which lies in a temporary file if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _BYTES_AT_ONCE or dtype.hasobject:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:  # it lasts as long as the map
        # A full disk is an error when writing, but would be a crash in a map.
        for _ in range(0, size, _BYTES_AT_ONCE):
            file.write(bytes(_BYTES_AT_ONCE))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)
