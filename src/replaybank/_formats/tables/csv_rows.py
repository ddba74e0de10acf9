"""The rows of a delimited text file, without the empty rows, comments and notes among them."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.findings import report
from replaybank._formats.tables.csv_layout import filled, holds_numbers
from replaybank._formats.tables.limits import CHARACTERS_AT_ONCE, MOST_NOTE_ROWS
from replaybank._formats.tables.text import shown

Row = tuple[int, list[str]]  # its first line's number, and its cells
_TOTALS = re.compile(
    r"\W*(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg|count|min|max|std)\b", re.I
)


def numbered_rows(reader: Any, lines_above: int) -> Iterator[Row]:
    line = lines_above + 1
    try:
        for row in reader:
            if (row and row[0].replace("\x1a", "").strip()) or filled(row[1:]):
                yield line, row
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"the row at line {line:,} cannot be read ({error}); the file may be cut off, or a "
            "quotation mark is not closed"
        ) from error


def stretches(rows: Iterator[Row], width: int) -> Iterator[list[Row]]:
    """Rows of exactly `width` cells, a megabyte or so at a time."""
    pending: list[Row] = []
    example: list[str] = []
    size = 0
    for row in rows:
        cells = row[1]
        if cells[0].startswith("#") and len(filled(cells)) < width and not _is_error(cells[0]):
            continue
        example = example or cells
        pending.append(row)
        size += len("".join(cells)) + len(cells)
        if size > CHARACTERS_AT_ONCE and (held := _count_notes(pending, example)) < len(pending):
            yield _fitted(pending[: len(pending) - held], width)
            pending, size = pending[len(pending) - held :], 0
    if notes := _count_notes(pending, example):
        line, cells = pending[-notes]
        report(
            "skipped-rows",
            f"the last {f'{notes} rows were' if notes > 1 else 'row was'} skipped as totals or "
            f"notes, from {shown(filled(cells)[0])} in line {line:,}",
        )
    if notes < len(pending):
        yield _fitted(pending[: len(pending) - notes], width)


def _is_error(cell: str) -> bool:
    """Such as a spreadsheet's #N/A, which begins no comment."""
    return re.fullmatch(r"##+|#[A-Z/0]+[!?]?|#\d+", cell) is not None


def _count_notes(rows: list[Row], example: list[str]) -> int:
    count = 0
    while count < min(len(rows), MOST_NOTE_ROWS) and _is_note(rows[-1 - count][1], example):
        count += 1
    return count


def _is_note(cells: list[str], example: list[str]) -> bool:
    """A mistyped or cut-off row is none: it must be refused, and not dropped."""
    if cells is example:
        return False
    index, label = next((index, cell) for index, cell in enumerate(cells) if cell.strip())
    above = example[index] if index < len(example) else ""
    if holds_numbers(label):
        return False
    if _TOTALS.match(label) and not _TOTALS.match(above):
        return True
    numbers = sum(map(holds_numbers, cells))
    return numbers == 0 or (numbers == 1 and holds_numbers(above) and len(filled(example)) > 3)


def _fitted(rows: list[Row], width: int) -> list[Row]:
    for line, cells in rows:
        if len(cells) < width:
            raise FormatError(
                f"line {line:,} has {len(cells):,} cells where {width:,} are expected; the file "
                "may be cut off. Complete or delete that line"
            )
        if len(cells) > width and filled(cells[width:]):
            raise FormatError(
                f"line {line:,} has {len(cells):,} cells where {width:,} are expected; name every "
                "column, and put quotation marks around lists and numbers that hold the separator"
            )
    return rows
