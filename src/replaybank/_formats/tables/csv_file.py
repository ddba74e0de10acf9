"""Reads one delimited text file into a sheet."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.findings import report
from replaybank._formats.tables.csv_layout import Layout, filled, find_layout, split_rows
from replaybank._formats.tables.csv_rows import Row, numbered_rows, stretches
from replaybank._formats.tables.limits import LONGEST_CSV_LINE, MOST_CSV_COLUMNS
from replaybank._formats.tables.names import Names, tidy
from replaybank._formats.tables.numbered import gather_numbered
from replaybank._formats.tables.sheet import Sheet
from replaybank._formats.tables.text import first_bytes, foreign, lines_of, open_text

_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas', perhaps read and saved again
_BY_POSITION = re.compile(r"array(?:\[(-?\d+)\]|\[(-?\d*):(-?\d*)\])?")


def read_csv(path: Path, sheet: Sheet) -> None:
    with _long_cells_allowed(), open_text(path) as file:
        layout = find_layout(lines_of(file, LONGEST_CSV_LINE), sheet.names)
        if layout is None:
            raise foreign(first_bytes(path))
        if layout.rows_above:
            raise FormatError(
                f"there are rows of numbers above the header in line {layout.lines_above + 1}; "
                "move the header to the top, or delete them"
            )
        file.seek(0)
        lines: Iterator[str] = islice(lines_of(file, LONGEST_CSV_LINE), layout.lines_above, None)
        if layout.has_header:
            lines = chain([next(lines).removeprefix("#")], lines)  # as np.savetxt writes it
        _read_rows(
            numbered_rows(split_rows(lines, layout.delimiter), layout.lines_above), layout, sheet
        )
    _check_marks(sheet, layout.delimiter)


def _read_rows(rows: Iterator[Row], layout: Layout, sheet: Sheet) -> None:
    line, header = next(rows)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    if width > MOST_CSV_COLUMNS:
        raise FormatError(
            f"it has {width:,} columns, and the limit is {MOST_CSV_COLUMNS:,}; use Parquet or HDF5"
        )
    if layout.has_header:
        places = _named_places(header[:width], sheet.names)
    else:
        places = _numbered_places(width, sheet.names)
        if filled(header) != list(map(str, range(width))):  # which is pandas' stand-in for names
            rows = chain([(line, header)], rows)
    for stretch in stretches(rows, width):
        _put(
            _without_headers(stretch, header, sheet) if layout.has_header else stretch,
            places,
            sheet,
        )


def _put(stretch: list[Row], places: dict[str, np.ndarray], sheet: Sheet) -> None:
    if not stretch:
        return
    rows = [cells for _, cells in stretch]
    sheet.begin("line", [line for line, _ in stretch])
    for name, grid in places.items():
        if sheet.wants((name,)):
            picked = map(itemgetter(*grid.ravel().tolist()), rows)
            cells = list(chain.from_iterable(picked) if grid.size > 1 else picked)
            sheet.put_cells((name,), cells, grid.shape)


def _without_headers(stretch: list[Row], header: list[str], sheet: Sheet) -> list[Row]:
    """Files that were joined end to end repeat their header."""
    kept: list[Row] = []
    for row in stretch:
        if row[1][1] == header[1] and row[1][1:] == header[1:]:
            sheet.seams.append(sheet.rows + len(kept))
        else:
            kept.append(row)
    return kept


def _named_places(header: list[str], names: Names) -> dict[str, np.ndarray]:
    tidied = [tidy(name) for name in header]
    first = next((i for i, name in enumerate(tidied) if not _INDEX.fullmatch(name)), 0)
    named = [name or f"column {index + 1}" for index, name in enumerate(tidied)][first:]
    return {name: np.asarray(grid + first) for name, grid in gather_numbered(named, names).items()}


def _numbered_places(width: int, names: Names) -> dict[str, np.ndarray]:
    places = {}
    for name in sorted(names.in_columns):
        if found := _BY_POSITION.fullmatch(name):
            start, stop = (int(bound) if bound else None for bound in found.groups()[1:])
            grid = np.arange(width)[start:stop]
            if found[1]:
                grid = grid[int(found[1]) :][: -width <= int(found[1])]
            if grid.size == 0:
                raise FormatError(f"columns= names {name!r}, but there are {width:,} columns")
            places[name] = grid.reshape(()) if found[1] else grid
    if not places:
        raise FormatError(
            f"its {width:,} columns have no header; add one, or give their positions, as in "
            'columns={"obs": "array[0:4]", "action": "array[4]"}'
        )
    return places


def _check_marks(sheet: Sheet, delimiter: str) -> None:
    """Every lone point or comma was read as decimal, which the rest of the file must bear out."""
    decimal = sheet.marks.decimal or (set() if delimiter == ";" else {"."})
    for mark, (row, text) in sheet.marks.doubtful.items():
        if decimal != {mark}:
            raise FormatError(
                f"{text!r} in {sheet.place(row, with_file=False)} could be a fraction or "
                f"{text.replace(mark, '')}; drop thousands separators, or write {text}0"
            )
    if "," in decimal and (delimiter == "," or "." in decimal):
        report(
            "decimal-commas",
            "cells such as 1,5 were read as numbers with a decimal comma",
            "if they are pairs, put brackets around them",
        )


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    before = csv.field_size_limit(LONGEST_CSV_LINE)
    try:
        yield
    finally:
        if before != LONGEST_CSV_LINE:  # or else another thread is reading, and will restore it
            csv.field_size_limit(before)
