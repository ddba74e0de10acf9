"""Turns a stretch of one field's cells, as text or as JSON values, into an array."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaybank._formats.tables.scalars import BLANKS, CellError, Marks, parse_scalars
from replaybank._formats.tables.vectors import mixes_separators, unpack
from replaybank._store.schema import MOST_NESTING

_PACKED_BY_RLLIB = "BCJNG"  # an LZ4 frame's signature in base64
_PICKLED = (
    "which is a packed pickle, and pickles are never loaded; write it with compress_columns=[]"
)


@dataclass
class Block:
    values: np.ndarray | None  # of the rows that are not blank; None if all are
    blank: np.ndarray  # a flag for each row
    marks: Marks = field(default_factory=Marks)  # its indices count rows


def parse_block(cells: Sequence[Any], width: int) -> Block:
    """Each row has `width` cells, and gives `width` values. A CellError's index is a row."""
    marks = Marks()
    blank = _blank_rows(cells, width)
    rows = np.flatnonzero(~blank)
    if rows.size == 0:
        return Block(None, blank)
    if blank.any():
        cells = [cell for row in rows.tolist() for cell in cells[row * width : (row + 1) * width]]
    try:
        values = _parse(cells, marks)
    except CellError as error:
        error.index = int(rows[error.index // width])
        if is_blank(error.value):
            error.fault = "where a number is missing; fill it in, with nan if it is unknown"
        raise
    marks.doubtful = {
        mark: (int(rows[index // width]), text) for mark, (index, text) in marks.doubtful.items()
    }
    return Block(values, blank, marks)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in BLANKS)


def _blank_rows(cells: Sequence[Any], width: int) -> np.ndarray:
    firsts = cells[::width]
    blank = np.zeros(len(firsts), bool)
    for row, cell in enumerate(firsts):
        if cell is None or (type(cell) is str and not cell[-1:].isdigit() and is_blank(cell)):
            blank[row] = all(map(is_blank, cells[row * width : (row + 1) * width]))
    return blank


def _parse(cells: Sequence[Any], marks: Marks) -> np.ndarray:
    """One value for each cell. The usual spellings have quick ways, and the rest one slow way."""
    types, values = set(map(type, cells)), None
    if str not in types:
        values = _from_values(cells)
    elif types == {str} and cells[0].startswith(_PACKED_BY_RLLIB):
        raise CellError(0, cells[0], _PICKLED)
    elif types == {str} and _unpacked(0, cells[0]) == ((), [cells[0].strip()]):
        return parse_scalars(cells, marks)
    elif types == {str}:
        values = _from_json(cells)
    return _cell_by_cell(cells, marks) if values is None else values


def _unpacked(index: int, cell: Any) -> tuple[tuple[int, ...], list[str]]:
    try:
        return unpack(cell)
    except ValueError as error:
        raise CellError(index, cell, str(error)) from None


def _from_values(cells: Sequence[Any]) -> np.ndarray | None:
    try:
        values = np.array(cells)
    except ValueError:
        return None
    if values.dtype.kind not in "bif" or values.ndim > MOST_NESTING:
        return None
    # NumPy makes floats of integers beyond 64 bits.
    return None if values.dtype.kind == "f" and (abs(values) >= 2.0**63).any() else values


def _from_json(cells: Sequence[str]) -> np.ndarray | None:
    text = f"[{','.join(cells)}]"
    if '"' in text or mixes_separators(text) or not all(cell.endswith("]") for cell in cells):
        return None
    try:
        lists = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return _from_values(lists) if len(lists) == len(cells) else None


def _cell_by_cell(cells: Sequence[Any], marks: Marks) -> np.ndarray:
    shape = _unpacked(0, cells[0])[0]
    numbers: list[str] = []
    for index, cell in enumerate(cells):
        own, texts = _unpacked(index, cell)
        if own != shape:
            raise CellError(index, cell, unlike(own, shape))
        numbers += texts
    try:
        # Inside brackets a point is always decimal, and says nothing of the other cells.
        return parse_scalars(numbers, Marks() if shape else marks).reshape(len(cells), *shape)
    except CellError as error:
        error.index //= len(numbers) // len(cells)
        raise


def unlike(shape: tuple[int, ...], earlier: tuple[int, ...]) -> str:
    return f"which has shape {shape} after rows of shape {earlier}; give all rows one shape"
