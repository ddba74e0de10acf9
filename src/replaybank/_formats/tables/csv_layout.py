"""Finds the separator and the header in the first lines of a delimited text file."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from replaybank._formats.tables.limits import CHARACTERS_AT_ONCE, MOST_TITLE_LINES
from replaybank._formats.tables.names import Names, tidy
from replaybank._formats.tables.scalars import is_scalar

_DELIMITERS = ",;\t| "  # the earlier wins a tie
_NAMES_TO_JUDGE = 2000
_ARRAY_START = re.compile(r"\s*[\w.]*[\[(][\s\[(]*[-+.\d]")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    lines_above: int  # the header, or the first row if there is none
    has_header: bool
    rows_above: bool = False  # whether a line above the header looks like the one below it


def find_layout(lines: Iterator[str], names: Names) -> Layout | None:
    """None if these lines look like no table."""
    head = _head(lines)
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.I) if head else None
    candidates = [
        candidate
        for delimiter in (declared[1] if declared else _DELIMITERS)
        for candidate in _candidates(head, delimiter, names)
    ]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def split_rows(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    """A csv.reader."""
    if delimiter == " ":
        lines = (f"{line.strip()}\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def holds_numbers(cell: str) -> bool:
    return bool(_ARRAY_START.match(cell)) or (is_scalar(cell) and not cell.strip().isalpha())


def _head(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    size = 0
    for line in islice(lines, MOST_TITLE_LINES + 2):
        head.append(line)
        size += len(line)
        if size > CHARACTERS_AT_ONCE and len(head) > 2:
            break
    return head


def _candidates(head: list[str], delimiter: str, names: Names) -> Iterator[tuple[Any, Layout]]:
    """Each line that could begin the table, with its merit."""
    rows = [(index, _cells(line, delimiter)) for index, line in enumerate(head)]
    rows = [(index, row) for index, row in rows if filled(row)]
    numbers = [sum(map(holds_numbers, _sample(row))) for _, row in rows]
    has_rows = False
    for place, (index, row) in enumerate(rows):
        width = len(filled(row))
        below = rows[place + 1][1] if place + 1 < len(rows) else None
        fits = below is not None and len(below) == len(row)
        parts = len({names.part_of(tidy(cell)) for cell in _sample(row)} - {None})
        if width < 2 or (has_rows and not parts):
            continue
        if any(numbers[place + 1 : place + 4]) and (parts or (fits and not numbers[place])):
            # Words of a title also split at spaces, and seldom into as many cells as a row has.
            if delimiter != " " or fits or parts > 1:
                alike = fits and numbers[place + 1] > 2 and numbers[place + 1] in numbers[:place]
                yield (parts, fits and numbers[place + 1], 1), Layout(delimiter, index, True, alike)
        elif parts > 1 and delimiter != " ":
            yield (parts, 0, 1), Layout(delimiter, index, True)
        elif not has_rows and 2 * numbers[place] > len(_sample(row)):
            has_rows = True  # only the first such row, or one above it would be dropped
            yield (0, numbers[place], 0), Layout(delimiter, index, False)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(split_rows([line.removeprefix("#")], delimiter, strict=False), [])


def _sample(row: list[str]) -> list[str]:
    cells = filled(row)
    half = _NAMES_TO_JUDGE // 2
    return cells if len(cells) <= _NAMES_TO_JUDGE else cells[:half] + cells[-half:]
