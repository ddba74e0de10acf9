"""Reads a delimited text file into a sheet: finds its header, and leaves out what is not a row."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.tables.cells import is_scalar
from replaybank._formats.tables.fields import gather_numbered
from replaybank._formats.tables.names import Names, tidy
from replaybank._formats.tables.sheet import Sheet
from replaybank._formats.tables.text import CHUNK_CHARACTERS, Lines, not_a_table, open_text, quoted

_LONGEST_LINE = 16 << 20  # characters; also of a quoted cell that spans lines
_MOST_COLUMNS = 250_000  # an Atari frame and its successor have 201,600 values
_MOST_TITLE_LINES, _MOST_NOTE_ROWS = 100, 50
_SAMPLE_CELLS = 1000  # from each end of a row, to judge it by
_DELIMITERS = ",;\t| "  # the earlier wins a tie
_ARRAY_START = re.compile(r"\s*[\w.]*[\[(][\s\[(]*[-+.\d]")
_PANDAS_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_BY_POSITION = re.compile(r"array(?:\[(-?\d+)\]|\[(-?\d*):(-?\d*)\])?")
_SPREADSHEET_ERROR = re.compile(r"##+|#[A-Z/0]+[!?]?|#\d+")  # such as #N/A, which is no comment
_TOTALS = re.compile(
    r"\W*(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg|count|min|max|std)\b", re.I
)

_Row = list[str]
# Rows, after the numbers of the lines in which they begin.
_Chunk = tuple[Sequence[int], "list[_Row] | _PlainRows"]


class _Layout(NamedTuple):
    delimiter: str
    lines_above: int  # the header, or the first row if there is none
    has_header: bool
    has_rows_above: bool = False  # whether a line above the header looks like the one below it


class _PlainRows(NamedTuple):
    """Rows as positions in their text, since a string for each cell costs more than parsing it."""

    text: np.ndarray  # UTF-8
    starts: np.ndarray  # of each row's cells
    sizes: np.ndarray

    def cells(self, columns: Any, rows: Any = slice(None)) -> str:
        """The cells of these columns, row by row, one a line."""
        starts, sizes = self.starts[rows, columns].ravel(), self.sizes[rows, columns].ravel() + 1
        stops = np.cumsum(sizes)
        picked = self.text.take(np.repeat(starts + sizes - stops, sizes) + np.arange(stops[-1]))
        picked[stops - 1] = ord("\n")
        return str(picked[:-1].tobytes(), "utf-8")

    def row(self, index: int) -> _Row:
        return self.cells(slice(None), index).split("\n")


def read_csv(path: Path, sheet: Sheet) -> None:
    with _long_cells_allowed(), open_text(path) as file:
        layout = _find_layout(Lines(file, _LONGEST_LINE), sheet.names)
        if layout is None:
            raise not_a_table(path)
        if layout.has_rows_above:
            raise FormatError(
                f"there are rows of numbers above the header in line {layout.lines_above + 1}; "
                "move the header to the top, or delete them"
            )
        file.seek(0)
        _read_rows(Lines(file, _LONGEST_LINE), layout, sheet)
    _check_marks(sheet, layout.delimiter)


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    before = csv.field_size_limit(_LONGEST_LINE)
    try:
        yield
    finally:
        if before != _LONGEST_LINE:  # or else another thread is reading, and will restore it
            csv.field_size_limit(before)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    lines = _trimmed(lines, delimiter)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(lines: Iterable[str], delimiter: str) -> Iterable[str]:
    return (f"{line.strip()}\n" for line in lines) if delimiter == " " else lines


def _filled(row: _Row) -> list[str]:
    return list(filter(str.strip, row))


def _holds_numbers(cell: str) -> bool:
    return bool(_ARRAY_START.match(cell)) or (is_scalar(cell) and not cell.strip().isalpha())


def _find_layout(lines: Lines, names: Names) -> _Layout | None:
    """The likeliest delimiter and first line, or None if the file looks like no table."""
    head: list[str] = []
    for line in islice(lines, _MOST_TITLE_LINES + 2):
        head.append(line)
        if len(head) > 2 and sum(map(len, head)) > CHUNK_CHARACTERS:
            break
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.I) if head else None
    delimiters = declared[1] if declared else _DELIMITERS
    scored = [found for delimiter in delimiters for found in _layouts(head, delimiter, names)]
    return max(scored, key=itemgetter(0))[1] if scored else None


def _layouts(head: list[str], delimiter: str, names: Names) -> Iterator[tuple[Any, _Layout]]:
    """A score and a layout for each line that could begin the table."""
    split = (_cells(line.removeprefix("#"), delimiter) for line in head)
    rows = [(index, len(row), _sample(row)) for index, row in enumerate(split) if _filled(row)]
    numbers = [sum(map(_holds_numbers, sample)) for *_, sample in rows]
    has_rows = False
    for at, (index, length, sample) in enumerate(rows):
        if len(sample) < 2:
            continue
        fits = at + 1 < len(rows) and rows[at + 1][1] == length
        parts = len({names.part_of(tidy(cell)) for cell in sample} - {None})
        if has_rows and not parts:
            continue
        if any(numbers[at + 1 : at + 4]) and (parts or (fits and not numbers[at])):
            # Words of a title also split at spaces, and seldom into as many cells as a row has.
            if delimiter != " " or fits or parts > 1:
                alike = fits and numbers[at + 1] > 2 and numbers[at + 1] in numbers[:at]
                yield (parts, fits and numbers[at + 1], 1), _Layout(delimiter, index, True, alike)
        elif parts > 1 and delimiter != " ":
            yield (parts, 0, 1), _Layout(delimiter, index, True)
        elif not has_rows and 2 * numbers[at] > len(sample):
            has_rows = True  # only the first such row, or one above it would be dropped
            yield (0, numbers[at], 0), _Layout(delimiter, index, False)


def _cells(line: str, delimiter: str) -> _Row:
    return next(_reader([line], delimiter, strict=False), [])


def _sample(row: _Row) -> list[str]:
    cells = _filled(row)
    del cells[_SAMPLE_CELLS:-_SAMPLE_CELLS]
    return cells


def _read_rows(lines: Lines, layout: _Layout, sheet: Sheet) -> None:
    first = next(islice(lines, layout.lines_above, None))
    if layout.has_header:
        first = first.removeprefix("#")  # as np.savetxt writes it
    first_lines, (header,) = _split([first], lines, layout.delimiter, 0)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    if width > _MOST_COLUMNS:
        raise FormatError(
            f"it has {width:,} columns, and the limit is {_MOST_COLUMNS:,}; use Parquet or HDF5"
        )
    chunks: Iterator[_Chunk] = (
        _plain_rows(chunk, lines.count, layout.delimiter, header[:width])
        or _split(chunk, lines, layout.delimiter, width)
        for chunk in lines.chunks()
    )
    if layout.has_header:
        fields = _fields_by_name(header[:width], sheet)
    else:
        fields = _fields_by_position(width, sheet.names)
        # pandas writes the columns' numbers in place of names.
        if _is_row(header, width) and _filled(header) != list(map(str, range(width))):
            chunks = chain([(first_lines, [header])], chunks)
    for numbers, rows in _without_notes(chunks, sheet):
        if isinstance(rows, list):
            _check_widths(numbers, rows, width)
            if layout.has_header and header[1] in map(itemgetter(1), rows):
                # Files that were joined end to end repeat their header.
                kept = [row[1:] != header[1:] for row in rows]
                sheet.seams += (sheet.rows + np.cumsum(kept)[np.logical_not(kept)]).tolist()
                numbers, rows = list(compress(numbers, kept)), list(compress(rows, kept))
        if numbers:
            sheet.begin_rows("line", numbers)
            for name, grid in fields.items():
                if sheet.wants((name,)):
                    sheet.put_cells((name,), _pick(rows, grid.ravel().tolist()), grid.shape)


def _pick(rows: list[_Row] | _PlainRows, columns: list[int]) -> list[str] | str:
    if isinstance(rows, _PlainRows):
        return rows.cells(columns)
    picked: Iterator[Any] = map(itemgetter(*columns), rows)
    return list(chain.from_iterable(picked) if len(columns) > 1 else picked)


def _plain_rows(chunk: list[str], last_line: int, delimiter: str, header: _Row) -> _Chunk | None:
    """What `_split` would give, or None unless each line is simply a row of the header's width."""
    joined = "".join(_trimmed(chunk, delimiter)).removesuffix("\n")
    text = np.frombuffer(f"{joined}\n".encode(), np.uint8)
    stops = np.flatnonzero((text == ord(delimiter)) | (text == ord("\n")) | (text == ord('"')))
    is_quote = text[stops] == ord('"')
    stops = stops[~(is_quote | np.logical_xor.accumulate(is_quote))]  # those outside quotes
    if stops.size != len(chunk) * len(header) or delimiter not in _DELIMITERS:
        return None
    starts, stops = np.r_[0, stops[:-1] + 1].reshape(len(chunk), -1), stops.reshape(len(chunk), -1)
    if (text[stops[:, -1]] != ord("\n")).any() or (text[starts] == ord(" ")).any():
        return None
    stops[:, -1] -= text[stops[:, -1] - 1] == ord("\r")
    is_quoted = (text[starts] == ord('"')) & (text[stops - 1] == ord('"'))
    rows = _PlainRows(text, starts + is_quoted, stops - starts - 2 * is_quoted)
    initials = text[rows.starts[:, 0]]
    # Inner quotes, comments, empty rows, repeated headers and notes are left to `_split`.
    if (
        2 * np.count_nonzero(is_quoted) != np.count_nonzero(is_quote)
        or not ((ord("$") <= initials) & (initials < ord("~")) & (rows.sizes[:, 0] > 0)).all()
        or f"\n{header[1]}\n" in f"\n{rows.cells(1)}\n"
        or _is_note(rows.row(-1), ["0"] * len(header))
    ):
        return None
    return range(last_line - len(chunk) + 1, last_line + 1), rows


def _split(
    chunk: list[str], lines: Lines, delimiter: str, width: int
) -> tuple[list[int], list[_Row]]:
    """The rows that begin in `chunk`, just read from `lines`, into which the last may run on."""
    reader = _reader(chain(chunk, lines), delimiter)
    line = first = lines.count - len(chunk) + 1
    stop, numbers, rows = first + len(chunk), [], []
    try:
        for row in reader:
            # Most rows begin with an ASCII character that is neither white space nor #.
            if (row and "$" <= row[0] < "~") or _is_row(row, width):
                numbers.append(line)
                rows.append(row)
            line = first + reader.line_num
            if line >= stop:
                break
    except csv.Error as error:
        raise FormatError(
            f"the row at line {line:,} cannot be read ({error}); the file may be cut off, or a "
            "quotation mark is not closed"
        ) from error
    return numbers, rows


def _is_row(row: _Row, width: int) -> bool:
    """Whether it is neither empty nor a comment. DOS ends a file with Ctrl-Z."""
    if row and row[0].startswith("#"):
        return len(_filled(row)) >= width or bool(_SPREADSHEET_ERROR.fullmatch(row[0]))
    return bool(row and (row[0].replace("\x1a", "").strip() or _filled(row[1:])))


def _without_notes(chunks: Iterator[_Chunk], sheet: Sheet) -> Iterator[_Chunk]:
    """Drops the totals and notes below the table, by holding back rows that look like them."""
    numbers: list[int] = []
    rows: list[_Row] = []
    first: _Row = []
    for more_numbers, more_rows in chunks:
        if isinstance(more_rows, _PlainRows):  # which never end in a note
            yield numbers, rows
            yield more_numbers, more_rows
            numbers, rows, first = [], [], first or more_rows.row(0)
            continue
        numbers, rows = [*numbers, *more_numbers], rows + more_rows
        first = first or next(iter(rows), [])
        stop = len(rows)
        while stop > max(len(rows) - _MOST_NOTE_ROWS, 0) and _is_note(rows[stop - 1], first):
            stop -= 1
        yield numbers[:stop], rows[:stop]
        numbers, rows = numbers[stop:], rows[stop:]
    if rows:
        sheet.diagnostics.report(
            "skipped-rows",
            f"the last {f'{len(rows)} rows were' if len(rows) > 1 else 'row was'} skipped as "
            f"totals or notes, from {quoted(_filled(rows[0])[0])} in line {numbers[0]:,}",
        )


def _is_note(row: _Row, first: _Row) -> bool:
    """Whether it is unlike the first row. A mistyped or cut-off row is no note, but an error."""
    index, label = next((index, cell) for index, cell in enumerate(row) if cell.strip())
    above = first[index] if index < len(first) else ""
    if row is first or _holds_numbers(label):
        return False
    if _TOTALS.match(label) and not _TOTALS.match(above):
        return True
    numbers = sum(map(_holds_numbers, row))
    return numbers == 0 or (numbers == 1 and _holds_numbers(above) and len(_filled(first)) > 3)


def _check_widths(numbers: Sequence[int], rows: list[_Row], width: int) -> None:
    for line, row in zip(numbers, rows, strict=True):
        if len(row) != width and (len(row) < width or _filled(row[width:])):
            advice = (
                "the file may be cut off. Complete or delete that line"
                if len(row) < width
                else "name every column, and put quotation marks around lists and numbers that "
                "hold the separator"
            )
            raise FormatError(
                f"line {line:,} has {len(row):,} cells where {width:,} are expected; {advice}"
            )


def _fields_by_name(header: _Row, sheet: Sheet) -> dict[str, np.ndarray]:
    tidied = [tidy(name) for name in header]
    first = next((i for i, name in enumerate(tidied) if not _PANDAS_INDEX.fullmatch(name)), 0)
    named = [name or f"column {index + 1}" for index, name in enumerate(tidied)][first:]
    return {name: np.asarray(grid + first) for name, grid in gather_numbered(named, sheet).items()}


def _fields_by_position(width: int, names: Names) -> dict[str, np.ndarray]:
    fields = {}
    for name in sorted(names.in_columns):
        if found := _BY_POSITION.fullmatch(name):
            start, stop = (int(bound) if bound else None for bound in found.groups()[1:])
            grid = np.arange(width)[start:stop]
            if found[1]:
                grid = grid[int(found[1]) :][: -width <= int(found[1])]
            if grid.size == 0:
                raise FormatError(f"columns= names {name!r}, but there are {width:,} columns")
            fields[name] = grid.reshape(()) if found[1] else grid
    if not fields:
        raise FormatError(
            f"its {width:,} columns have no header; add one, or give their positions, as in "
            'columns={"obs": "array[0:4]", "action": "array[4]"}'
        )
    return fields


def _check_marks(sheet: Sheet, delimiter: str) -> None:
    """Checks that the file's other numbers bear out reading 1,234 or 1.234 as a fraction."""
    decimal = sheet.marks.decimal or (set() if delimiter == ";" else {"."})
    for mark, (row, text) in sheet.marks.ambiguous.items():
        if decimal != {mark}:
            raise FormatError(
                f"{text!r} in {sheet.place(row, with_file=False)} could be a fraction or "
                f"{text.replace(mark, '')}; drop thousands separators, or write {text}0"
            )
    if "," in decimal and (delimiter == "," or "." in decimal):
        sheet.diagnostics.report(
            "decimal-commas",
            "cells such as 1,5 were read as numbers with a decimal comma",
            "if they are pairs, put brackets around them",
        )
