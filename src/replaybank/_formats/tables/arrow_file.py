"""Puts a Parquet or Arrow file into a sheet. Plain numbers stay in the file until needed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._formats.arrays import (
    Array,
    Block,
    Unparsed,
    Unreadable,
    copy_rows,
    release,
    scratch,
)
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.files import NOTE
from replaybank._formats.containers.images import as_images
from replaybank._formats.tables.fields import gather_numbered
from replaybank._formats.tables.names import Key, tidy
from replaybank._formats.tables.sheet import Sheet
from replaybank._nested import Nested

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0|")


def read_arrow(path: Path, sheet: Sheet) -> None:
    file = ArrowFile(path)
    if file.rows == 0:
        return
    members = file.columns()
    sheet.notes.append((file.schema.metadata or {}).get(NOTE.encode()))
    header = [name for name in members if not _PANDAS_INDEX.fullmatch(name)]
    sheet.begin_rows("row", range(file.rows))
    fields = {name: np.array(index) for index, name in enumerate(header)}
    if "next_known" not in header:  # in an export, extras such as q0 and q1 are fields apart
        fields = gather_numbered(list(map(tidy, header)), sheet)
    for name, grid in fields.items():
        titles = [header[index] for index in grid.ravel().tolist()]
        if grid.ndim == 0:
            _put_nested(file, (name,), (titles[0],), members[titles[0]], sheet)
        elif sheet.wants((name,)):
            _put(file, (name,), {(title,): members[title] for title in titles}, grid.shape, sheet)


def _put_nested(file: ArrowFile, key: Key, path: Key, member: Nested, sheet: Sheet) -> None:
    if (images := as_images(".".join(key), member)) is not member:
        if sheet.wants(key):
            _put(file, key, {path: images}, (), sheet)
    elif isinstance(member, dict):
        for name, inner in member.items():
            _put_nested(file, (*key, name), (*path, name), inner, sheet)
    elif sheet.wants(key):
        _put(file, key, {path: member}, (), sheet)


def _put(
    file: ArrowFile, key: Key, members: dict[Key, Any], grid: tuple[int, ...], sheet: Sheet
) -> None:
    arrays = list(members.values())
    faults = [array for array in arrays if isinstance(array, Unreadable)]
    if any(isinstance(array, dict) for array in arrays):
        sheet.columns[key].fault = "is numbered like a vector, but holds structs"
    elif not all(isinstance(fault, Unparsed) for fault in faults):
        sheet.columns[key].fault = faults[0].reason
    elif faults or len({a.shape for a in arrays}) > 1 or _may_lack_steps(file, key, members, sheet):
        _put_as_cells(file, key, list(members), grid, sheet)
    else:
        sheet.put_array(key, _stacked(arrays, grid) if grid else arrays[0])


def _may_lack_steps(file: ArrowFile, key: Key, members: dict[Key, Any], sheet: Sheet) -> bool:
    """Whether an action or reward has null floats, which may mark final observations' rows."""
    return sheet.names.part_of(key[0]) in ("action", "reward") and any(
        batch.null_count
        for path, array in members.items()
        if array.dtype.kind == "f" and len(array.shape) == 1
        for batch in file.batches(path)
    )


def _put_as_cells(
    file: ArrowFile, key: Key, paths: list[Key], grid: tuple[int, ...], sheet: Sheet
) -> None:
    others = [
        (cell for batch in file.batches(path) for cell in batch.to_pylist()) for path in paths[1:]
    ]
    offset = 0
    with file.reading():
        for batch in filter(len, file.batches(paths[0])):
            rows = zip(batch.to_pylist(), *others, strict=False)
            sheet.put_cells(key, [cell for row in rows for cell in row], grid, offset)
            offset += len(batch)
            if not sheet.wants(key):
                return


def _stacked(arrays: Sequence[Any], grid: tuple[int, ...]) -> Array:
    """Columns as one array, copied one at a time, since each holds the file open while read."""
    rows, *cell = arrays[0].shape
    dtype = np.result_type(*{array.dtype for array in arrays})

    def read() -> np.ndarray:
        columns = scratch((len(arrays), rows, *cell), dtype)
        for column, array in zip(columns, arrays, strict=True):
            copy_rows(array, column)
            release(array)
        by_grid = columns.reshape(*grid, rows, *cell)
        return np.moveaxis(by_grid, len(grid), 0)

    return Block((rows, *grid, *cell), dtype, read)
