"""Reads one file of JSON Lines, or one JSON document, into a sheet."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.tables.json_batches import (
    Row,
    holds_columns,
    is_rllib_batch,
    rows_of_batch,
)
from replaybank._formats.tables.json_records import Record, records_of
from replaybank._formats.tables.limits import CHARACTERS_AT_ONCE
from replaybank._formats.tables.names import Key, tidy
from replaybank._formats.tables.numbered import gather_numbered
from replaybank._formats.tables.sheet import Sheet
from replaybank._formats.tables.text import open_text
from replaybank._store.schema import MOST_NESTING

_MOST_ROWS_AT_ONCE = 4096


def read_json(path: Path, sheet: Sheet) -> None:
    with open_text(path) as file:
        for stretch in _stretches(_rows(records_of(file), sheet)):
            sheet.begin("line", [record.line for record in stretch])
            _put([record.members for record in stretch], sheet)


def _rows(records: Iterator[Record], sheet: Sheet) -> Iterator[Record]:
    head = next(_stretches(records, 20), [])
    head += islice(records, 1)
    if len(head) == 1 and (wrapped := _wrapped_list(head[0].members, sheet)):
        size = head[0].size // len(wrapped)
        head = [Record(head[0].line, size, members) for members in wrapped]
    if not any(holds_columns(own.members, sheet.names, len(head) == 1) for own in head[:20]):
        yield from chain(head, records)
        return
    count = sheet.rows
    for line, size, members in chain(head, records):
        if not is_rllib_batch(members):  # whose episodes go on from line to line
            sheet.seams.append(count)
        rows = list(rows_of_batch(members, sheet.names, line))
        count += len(rows)
        yield from (Record(line, size // len(rows), row) for row in rows)


def _wrapped_list(members: Row, sheet: Sheet) -> list[Row]:
    """As in {"env": "CartPole-v1", "steps": [{...}, {...}]}."""
    lists = [
        value
        for value in members.values()
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
    ]
    is_step = any(sheet.names.part_of(tidy(name)) for name in members)
    return lists[0] if len(lists) == 1 and not is_step else []


def _stretches(records: Iterator[Record], most: int = _MOST_ROWS_AT_ONCE) -> Iterator[list[Record]]:
    stretch: list[Record] = []
    size = 0
    for record in records:
        stretch.append(record)
        size += record.size
        if size > CHARACTERS_AT_ONCE or len(stretch) == most:
            yield stretch
            stretch, size = [], 0
    if stretch:
        yield stretch


def _put(rows: list[Row], sheet: Sheet) -> None:
    header = list(dict.fromkeys(chain.from_iterable(rows)))
    for name, grid in gather_numbered(list(map(tidy, header)), sheet.names).items():
        own = [header[place] for place in grid.ravel().tolist()]
        cells = [row.get(member) for row in rows for member in own]
        if grid.ndim == 0:
            _put_nested((name,), cells, sheet)
        elif sheet.wants((name,)):
            sheet.put_cells((name,), cells, grid.shape)


def _put_nested(key: Key, cells: list[Any], sheet: Sheet) -> None:
    if len(key) > MOST_NESTING:
        raise FormatError(f"{key[0]!r} is nested more than {MOST_NESTING} deep; flatten it")
    types = set(map(type, cells))
    if dict not in types or not types <= {dict, type(None)}:
        if sheet.wants(key):
            sheet.put_cells(key, cells)
        return
    objects = [cell or {} for cell in cells]
    for name in dict.fromkeys(chain.from_iterable(objects)):
        _put_nested((*key, name), [members.get(name) for members in objects], sheet)
