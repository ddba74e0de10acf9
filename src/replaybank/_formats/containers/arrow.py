"""Parquet and Arrow IPC files, through pyarrow, as columns that are read a batch at a time."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    Array,
    Encoded,
    Forwards,
    Unparsed,
    Unreadable,
    as_text,
    mapped,
)
from replaybank._formats.containers.files import beyond_limits, refuse_unsupported, reporting_damage
from replaybank._formats.containers.stored_rows import LastUsed
from replaybank._frames import File, ImageRows, Source
from replaybank._nested import Fields, Nested
from replaybank._optional import require
from replaybank._store.schema import MOST_NESTING

_BYTES_AT_ONCE, _MOST_ROWS_AT_ONCE = 4 << 20, 1 << 16
_MOST_VALUES_IF_SMALL, _MOST_BYTES_OF_SMALL = 1 << 18, 32 << 20
_INNER = ("", "list", "bag", "array")  # what Parquet writers call a list's inner level
_CURSORS = LastUsed(4)
_RAGGED = Unparsed("holds lists of unequal length, or empty cells")


class SmallTables:
    """Reads a dataset's small Parquet files whole, and keeps the last of them.

    With a file for each episode, opening one for each column would take most of a load's time, and
    keeping each one's footer most of its memory.
    """

    def __init__(self) -> None:
        self._tables: dict[Path, Any] = {}
        self._bytes, self._schema = 0, None

    def schema_of(self, path: Path, parquet: Any) -> Any:
        """The schema of an open file, or None unless it is small, of numbers, and sound."""
        footer = parquet.metadata
        groups = map(footer.row_group, range(footer.num_row_groups))
        values = 0
        for chunk in (group.column(at) for group in groups for at in range(group.num_columns)):
            values += chunk.num_values
            if values > _MOST_VALUES_IF_SMALL or "BYTE_ARRAY" in chunk.physical_type:
                return None
        try:
            table = self._keep(path, parquet.read(use_threads=False))
        except (_pyarrow().ArrowException, OSError):  # perhaps in a column that is not needed
            return None
        if self._schema is None or not table.schema.equals(self._schema):
            self._schema = table.schema
        return self._schema if table.num_rows == footer.num_rows else None

    def batches(self, path: Path, opened: Callable[[], Any]) -> list[Any]:
        if (table := self._tables.get(path)) is None:
            with opened() as parquet:
                table = self._keep(path, parquet.read(use_threads=False))
        return list(table.to_batches())

    def close(self) -> None:
        """Arrow would otherwise keep tens of megabytes for as long as the program runs."""
        self._tables, self._bytes = {}, 0
        if (pyarrow := sys.modules.get("pyarrow")) is not None:
            pyarrow.default_memory_pool().release_unused()

    def _keep(self, path: Path, table: Any) -> Any:
        self._tables[path] = table
        self._bytes += _weight(table)
        while self._bytes > _MOST_BYTES_OF_SMALL:
            self._bytes -= _weight(self._tables.pop(next(iter(self._tables))))
        return table


def _weight(table: Any) -> int:
    return int(table.get_total_buffer_size() + 1024 * table.num_columns)


class ArrowFile:
    """A file's columns, each named by a string or a path through structs. It keeps no file open."""

    def __init__(self, path: Path, small: SmallTables | None = None) -> None:
        self.path, self._pa = path, _pyarrow()
        self._small: SmallTables | None = None
        self._metadata: Any = None  # Parquet's, unless the file is read whole
        with path.open("rb") as file:
            self._start = file.read(64)
        with self.reading():
            if self._start.startswith(b"PAR1"):
                with self._parquet() as parquet:
                    self._look_into(parquet, small)
            else:
                self._refuse_unsupported()
                with self._pa.memory_map(str(path)) as source:
                    reader, batches = self._ipc(source)
                    self.schema, self.rows = reader.schema, sum(map(len, batches))
            if len(set(self.schema.names)) < len(self.schema.names):
                raise FormatError(f"{path.name!r} has two columns of the same name")

    def reading(self) -> AbstractContextManager[None]:
        errors = (self._pa.ArrowException, OSError, ValueError, KeyError, MemoryError)
        return reporting_damage(errors, repr(self.path.name))

    def columns(self) -> Fields:
        with self.reading():
            pairs = zip(map(sys.intern, self.schema.names), self.schema.types, strict=True)
            return {name: self._member((name,), kind) for name, kind in pairs}

    def batches(self, column: str | tuple[str, ...]) -> Iterator[Any]:
        """The column's values, as Arrow arrays."""
        return (batch for _, batch in self.batches_from(column, 0))

    def batches_from(self, column: str | tuple[str, ...], row: int) -> Iterator[tuple[int, Any]]:
        """The column's batches from `row` or earlier, each after the number of its first row."""
        path = (column,) if isinstance(column, str) else column
        first = self.nearest_start(row)
        with self.reading():
            for batch in self._parquet_batches(path, first) if self._metadata else self._batches():
                values = batch.column(path[0])
                values.validate(full=True)  # Arrow trusts the offsets in a file
                for name in path[1:]:
                    values = getattr(values, "storage", values)
                    values = values.flatten()[values.type.get_field_index(name)]
                yield first, values
                first += len(values)

    def nearest_start(self, row: int) -> int:
        """The last row up to `row` at which reading can begin."""
        if self._metadata is None:
            return 0
        return int(self._group_starts[np.searchsorted(self._group_starts, row, "right") - 1])

    @functools.cached_property
    def for_frames(self) -> tuple[File, np.ndarray]:
        """The file as cameras know it, and the rows at which reading can begin."""
        file = File(self.path, f"{self.path.parent.name}/{self.path.name}")
        return file, self._group_starts[:-1] if self._metadata else np.zeros(1, np.int64)

    def _look_into(self, parquet: Any, small: SmallTables | None) -> None:
        footer = parquet.metadata
        if small and (schema := small.schema_of(self.path, parquet)) is not None:
            self._small, self.schema, self.rows = small, schema, footer.num_rows
            return
        self._metadata, self.schema = footer, parquet.schema_arrow
        groups = map(footer.row_group, range(footer.num_row_groups))
        self._group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self.rows = int(self._group_starts[-1])

    def _refuse_unsupported(self) -> None:
        try:
            refuse_unsupported(self._start)
        except FormatError as error:
            raise FormatError(f"{self.path.name!r}: {error}") from None

    def _parquet(self) -> Any:
        parquet = require("pyarrow.parquet", extra="arrow", purpose="reading Parquet")
        return parquet.ParquetFile(
            str(self.path), metadata=self._metadata, buffer_size=1 << 20, pre_buffer=False
        )

    def _parquet_batches(self, path: tuple[str, ...], first_row: int) -> Iterator[Any]:
        size = sum(chunk.total_uncompressed_size for chunk in self._chunks(path))
        values = sum(chunk.num_values for chunk in self._chunks(path))
        rows = min(_MOST_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * self.rows // max(size, 8 * values, 1))
        groups = np.flatnonzero(self._group_starts[:-1] >= first_row).tolist()
        with self._parquet() as file:
            for group in groups:  # one at a time, or pyarrow keeps them all
                yield from file.iter_batches(rows, [group], [".".join(path)], use_threads=False)

    @functools.cached_property
    def _leaf_names(self) -> list[str]:
        return [self._metadata.schema.column(i).path for i in range(self._metadata.num_columns)]

    def _chunks(self, path: tuple[str, ...]) -> list[Any]:
        metadata, prefix = self._metadata, ".".join(path) + "."
        below = [i for i, name in enumerate(self._leaf_names) if f"{name}.".startswith(prefix)]
        # A sibling's name can begin alike, as "action.gripper" beside "action".
        exact = [i for i in below if self._leaf_names[i][len(prefix) :].partition(".")[0] in _INNER]
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return [group.column(i) for group in groups for i in exact or below]

    def _batches(self) -> Iterator[Any]:
        if self._small:
            yield from self._small.batches(self.path, self._parquet)
            return
        with self._pa.memory_map(str(self.path)) as source:
            yield from self._ipc(source)[1]

    def _ipc(self, source: Any) -> tuple[Any, Iterator[Any]]:
        if not self._start.startswith(b"ARROW1"):
            stream = self._pa.ipc.open_stream(source)
            return stream, iter(stream)
        file = self._pa.ipc.open_file(source)
        return file, map(file.get_batch, range(file.num_record_batches))

    def _member(self, path: tuple[str, ...], kind: Any) -> Nested:
        tensor_shape, kind = getattr(kind, "shape", None), _storage_type(kind)
        if len(path) > MOST_NESTING:
            raise FormatError(f"{path[0]!r} is nested more than {MOST_NESTING} deep")
        if self._pa.types.is_struct(kind):
            return {field.name: self._member((*path, field.name), field.type) for field in kind}
        if self._pa.types.is_binary(kind) or self._pa.types.is_large_binary(kind):
            return Encoded("holds bytes, not numbers", _Bytes(self, path))
        dtype, element = element_dtype(kind), _element_type(kind)
        is_text = _is_text(element)
        if is_text and not list_depth(kind):
            return as_text(_Column(self, path, (), np.dtype(object)))
        if is_text or self._pa.types.is_decimal(element):
            return Unparsed(f"holds {'text' if is_text else kind}, not numbers")
        if dtype is None:
            return Unreadable(f"holds {kind}, not numbers")
        shape = self._row_shape(path, kind, dtype)
        if shape is None:
            return _RAGGED
        if refusal := beyond_limits((self.rows, *shape), dtype, self.path.stat().st_size):
            return refusal
        column: Array = _Column(self, path, shape, dtype)
        column = column if self._small else Forwards(column, self.nearest_start)
        if tensor_shape and shape == (math.prod(tensor_shape),):
            return mapped(column, lambda rows: rows.reshape(len(rows), *tensor_shape))
        return column

    def _row_shape(
        self, path: tuple[str, ...], kind: Any, dtype: np.dtype[Any]
    ) -> tuple[int, ...] | None:
        """The shape of all rows, or None if they differ, as Parquet's counts mostly show unread."""
        sizes = list_depth(kind)
        if self._metadata is None or (None in sizes and self.rows):
            batches = filter(len, self.batches(path))
            shapes = set()
            for batch in batches if self._metadata is None else [next(batches, None)]:
                values = None if batch is None else as_numpy(batch)
                shapes.add(None if values is None else values.shape[1:])
            if len(shapes) > 1 or None in shapes:
                return None
            sizes = shapes.pop() if shapes else sizes  # type: ignore[assignment]
        shape = tuple(size or 0 for size in sizes)
        if self._metadata is None or not math.prod(shape):
            return shape
        chunks = self._chunks(path)
        nulls = any(chunk.is_stats_set and chunk.statistics.null_count for chunk in chunks)
        even = sum(chunk.num_values for chunk in chunks) == self.rows * math.prod(shape)
        return shape if even and not (nulls and dtype.kind != "f") else None


class _Column:
    """An Array that keeps the batch it read last."""

    __slots__ = ("_batch", "_batches", "_file", "_first", "_path", "dtype", "shape")

    def __init__(
        self, file: ArrowFile, path: tuple[str, ...], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._file, self._path = file, path
        self.shape, self.dtype = (file.rows, *shape), dtype
        self.release()

    def release(self) -> None:
        self._batches: Iterator[tuple[int, Any]] | None = None
        self._first, self._batch = 0, ()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        row = start
        while row < stop:
            batch = self._batch_with(row)[row - self._first : stop - self._first]
            with self._file.reading():
                piece = as_numpy(batch)
            if piece is None or piece.shape[1:] != self.shape[1:]:
                raise FormatError(
                    f"{'.'.join(self._path)!r} {_RAGGED.reason}, from row {row:,} of "
                    f"{self._file.path.name!r}; leave it out with fields="
                )
            values[row - start : row - start + len(piece)] = piece
            row += len(piece)
        return values

    def _batch_with(self, row: int) -> Any:
        after = self._first + len(self._batch)
        if self._batches is None or row < self._first or self._file.nearest_start(row) > after:
            self._batches, self._batch = self._file.batches_from(self._path, row), ()
        while not self._first <= row < self._first + len(self._batch):
            self._first, self._batch = next(self._batches, (-1, ()))
            if self._first < 0:
                raise FormatError(f"{self._file.path.name!r} is cut off; fetch it again")
        return self._batch


class _Bytes(_Column):
    """A column of bytes, which may be images."""

    def __init__(self, file: ArrowFile, path: tuple[str, ...]) -> None:
        super().__init__(file, path, (), np.dtype(object))
        self._later = _BytesLater(file.path.absolute(), path)

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        file, starts = self._file.for_frames
        style: Any = {"member": ".".join(self._path), "chunk": starts, "depth": depth}
        return ImageRows(file, episode, self._later, start, stop, **style), slice(None)


@dataclass(frozen=True, eq=False)
class _BytesLater:
    """Reads any rows of a column, long after it was loaded.

    A row group is unpacked from its start, so the last few columns stay where they stopped.
    """

    file: Path
    path: tuple[str, ...]

    def __call__(self, rows: np.ndarray) -> Iterator[Any]:
        cells = []
        try:
            with _CURSORS.borrowed(self, lambda: _Bytes(ArrowFile(self.file), self.path)) as column:
                for row in rows.tolist():
                    cells.append(column[row : row + 1][0])
        except FormatError:
            yield from cells  # so that the error comes at its own row
            raise
        yield from cells


def _pyarrow() -> Any:
    return require("pyarrow", extra="arrow", purpose="reading Parquet or Arrow")


def _storage_type(kind: Any) -> Any:
    """The type beneath an extension type or a dictionary encoding."""
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if _pyarrow().types.is_dictionary(kind) else kind


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _is_list(kind: Any) -> bool:
    types = _pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def list_depth(kind: Any) -> tuple[int | None, ...]:
    """The size of each level of lists, or None where the type leaves it open."""
    sizes = []
    while _is_list(kind := _storage_type(kind)):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return tuple(sizes)


def _element_type(kind: Any) -> Any:
    while _is_list(kind := _storage_type(kind)):
        kind = kind.value_type
    return kind


def element_dtype(kind: Any) -> np.dtype[Any] | None:
    """The dtype of the numbers in a type's lists, or None if it holds no numbers."""
    types, kind = _pyarrow().types, _element_type(kind)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if not (types.is_integer(kind) or types.is_floating(kind)):
        return None
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def as_numpy(values: Any) -> np.ndarray | None:
    """An Arrow array with its lists as axes, or None if it is ragged or has nulls in integers."""
    shape = [len(values)]
    while _is_list((values := _decoded(values)).type):
        lengths = None if values.null_count else values.value_lengths().to_numpy()
        if lengths is None or (lengths != lengths[:1]).any():
            return None
        shape.append(int(lengths[0]) if len(lengths) else getattr(values.type, "list_size", 0))
        values = values.flatten()
    if values.null_count and not (
        _pyarrow().types.is_floating(values.type) or _is_text(values.type)
    ):
        return None
    array: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


def _decoded(values: Any) -> Any:
    values = getattr(values, "storage", values)
    return values.dictionary_decode() if _pyarrow().types.is_dictionary(values.type) else values
