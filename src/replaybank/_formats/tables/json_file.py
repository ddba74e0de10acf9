"""Reads JSON Lines or a JSON document into a sheet. An object is a row, or holds columns."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT
from replaybank._formats.columns import FLAGS
from replaybank._formats.tables.fields import gather_numbered
from replaybank._formats.tables.names import Key, Names, tidy
from replaybank._formats.tables.sheet import Sheet
from replaybank._formats.tables.text import Lines, chunked, open_text, quoted
from replaybank._store.schema import MOST_NESTING

_LONGEST = 256 << 20  # characters in a line of JSON Lines, or in a whole document
_SAMPLE_OBJECTS = 20
_GAP = re.compile(r"[\s,]*")
_OBSERVATIONS = ("obs", "state")

_Object = dict[str, Any]
_Record = tuple[int, int, _Object]  # an object, after its line's number and its size in characters
_Chunk = tuple[Sequence[int], Sequence[int], Sequence[_Object]]  # the same, of several objects


class _Misfit(str):
    """Describes, in each of its cells, a column that does not fit the rows. It is no label."""


def looks_like_json(start: str) -> bool:
    return re.match(r'(\s*+(#|//).*+)*+\s*(\[\s*)?(\{\s*["\'}]|\]\s*$)', start) is not None


def read_json(path: Path, sheet: Sheet) -> None:
    with open_text(path) as file:
        for numbers, _, rows in _rows(_objects(file), sheet):
            sheet.begin_rows("line", numbers)
            _put_rows(rows, sheet)


def _put_rows(rows: Sequence[_Object], sheet: Sheet) -> None:
    header = list(dict.fromkeys(chain.from_iterable(rows)))
    for name, grid in gather_numbered(list(map(tidy, header)), sheet).items():
        keys = [header[index] for index in grid.ravel().tolist()]
        columns = [map(dict.get, rows, repeat(key)) for key in keys]
        cells = list(chain.from_iterable(zip(*columns, strict=True)) if keys[1:] else columns[0])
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


def _chunks(records: Iterator[_Record]) -> Iterator[_Chunk]:
    for chunk in chunked(records, itemgetter(1)):
        numbers, sizes, objects = zip(*chunk, strict=True)
        yield numbers, sizes, objects


def _records(chunks: Iterable[_Chunk]) -> Iterator[_Record]:
    return chain.from_iterable(zip(*chunk, strict=True) for chunk in chunks)


def _objects(file: TextIO) -> Iterator[_Chunk]:
    lines = Lines(file, _LONGEST)
    for chunk in lines.chunks():
        first = lines.count - len(chunk) + 1
        if objects := _decode_lines(chunk):
            yield range(first, lines.count + 1), list(map(len, chunk)), objects
        else:
            yield from _chunks(_line_by_line(iter(chunk), first, file))


def _line_by_line(lines: Iterator[str], first: int, file: TextIO) -> Iterator[_Record]:
    """The objects in lines just read. One that is no whole object begins a document."""
    for number, line in enumerate(lines, first):
        text = line.strip("\ufeff\x1a \t\r\n")
        if not text or text.startswith(("#", "//")):
            continue
        if not (text.startswith("{") and text.endswith("}")):
            line = "".join([line, *lines, file.read(_LONGEST)])
            if file.read(1):
                raise FormatError(
                    f"line {number:,} is not a whole JSON object, and a document of several "
                    f"lines may have {_LONGEST:,} characters at most; write one object a line"
                )
        yield from _decode_document(line.lstrip("\ufeff").rstrip("\x1a"), number)


def _decode_lines(lines: list[str]) -> list[_Object] | None:
    """An object for each line, or None unless all are strict JSON with no key twice.

    msgspec is several times faster than `json`, but refuses the NaN that Python writes.
    """
    import msgspec

    try:
        objects = list(map(msgspec.json.Decoder(dict).decode, lines))
        # A repeated key is dropped, and its colon with it.
        colons = "".join(lines).count(":")
        if colons == sum(map(len, objects)) or colons == msgspec.json.encode(objects).count(b":"):
            return objects
    except (ValueError, RecursionError):
        pass
    return None


def _decode_document(text: str, first_line: int) -> Iterator[_Record]:
    """The objects that follow each other in `text`, or in its list, decoded one at a time."""
    at = _skip_gap(text, 0)
    in_list = text.startswith("[", at)
    at, line, counted = _skip_gap(text, at + in_list), first_line, 0
    while at < len(text) and not (in_list and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        members, end = _decode_object(text, at, first_line, line)
        yield line, end - at, members
        at = _skip_gap(text, end)
    if in_list and text[at:].strip() != "]":
        raise FormatError(
            f"the list that begins in line {first_line:,} does not end with the file, which may be "
            "cut off; fetch it again, or write one object a line"
        )


def _decode_object(text: str, at: int, first_line: int, line: int) -> tuple[_Object, int]:
    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')}, at column {error.colno:,}"
        raise FormatError(
            f"line {first_line + error.lineno - 1:,} is not valid JSON ({cause}); the file may be "
            f"cut off. Correct or delete the object that begins in line {line:,}"
        ) from None
    except RecursionError:
        raise FormatError(
            f"line {line:,} is nested more than {MOST_NESTING} deep; flatten it"
        ) from None
    except ValueError as error:
        raise FormatError(f"line {line:,} cannot be read ({str(error)[:60]}); correct it") from None
    if not isinstance(value, dict):
        raise FormatError(
            f"line {line:,} has {quoted(text[at:end])} where an object is needed; write each step "
            'like {"obs": ..., "action": ...}'
        )
    return value, end


def _skip_gap(text: str, at: int) -> int:
    return _GAP.match(text, at).end()  # type: ignore[union-attr]


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> _Object:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {quoted(repeated)} comes twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys)


def _rows(chunks: Iterator[_Chunk], sheet: Sheet) -> Iterator[_Chunk]:
    """An object for each row. The first few show whether they are rows or hold columns."""
    ahead = list(islice(chunks, 2))
    chunks, records = chain(ahead, chunks), _records(ahead)
    head = next(chunked(records, itemgetter(1), _SAMPLE_OBJECTS), [])
    head += islice(records, 1)
    if len(head) == 1 and (wrapped := _wrapped_list(head[0][2], sheet.names)):
        line, size, _ = head[0]
        head = [(line, size // len(wrapped), members) for members in wrapped]
        chunks = _chunks(iter(head))
    sample = [members for *_, members in head[:_SAMPLE_OBJECTS]]
    if any(_holds_columns(members, sheet.names, len(head) == 1) for members in sample):
        return _chunks(_rows_of_batches(_records(chunks), sheet))
    return chunks


def _rows_of_batches(records: Iterator[_Record], sheet: Sheet) -> Iterator[_Record]:
    start = sheet.rows
    for line, size, members in records:
        if _is_rllib_batch(members):  # whose episodes go on from line to line
            members = _only_policy(members, line)
        else:
            sheet.seams.append(start)
        rows = _rows_of_columns(members, sheet.names, line)
        start += len(rows)
        yield from ((line, size // len(rows), row) for row in rows)


def _wrapped_list(members: _Object, names: Names) -> list[_Object]:
    """The rows in an object like {"env": "CartPole-v1", "steps": [{...}, {...}]}, if it is one."""
    lists = [
        value
        for value in members.values()
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
    ]
    is_step = any(names.part_of(tidy(name)) for name in members)
    return lists[0] if len(lists) == 1 and not is_step else []


def _is_rllib_batch(members: _Object) -> bool:
    return members.get("type") in ("SampleBatch", "MultiAgentBatch")


def _holds_columns(members: _Object, names: Names, is_only: bool) -> bool:
    """Whether it has a list of several rewards or flags, where a step would have one."""
    parts = {names.part_of(tidy(name)): _as_list(value) for name, value in members.items()}
    scalars = [parts[part] for part in ("reward", *FLAGS, "episode") if part in parts]
    if is_only and not scalars:
        scalars = [parts.get("action")]
    return _is_rllib_batch(members) or any(isinstance(v, list) and len(v) > 1 for v in scalars)


def _rows_of_columns(members: _Object, names: Names, line: int) -> list[_Object]:
    """The rows of an object that holds an episode, a whole table or RLlib's batch."""
    columns = {name: _as_list(value) for name, value in members.items()}
    parts = {name: names.part_of(tidy(name)) for name in columns}
    lengths = {name: _length(value, 1) for name, value in columns.items()}
    steps = next(
        (n for name, n in lengths.items() if parts[name] == "action" and n is not None), None
    )
    if steps is None:
        steps = max(filter(None, lengths.values()), default=1)
    rows = steps + any(
        parts[name] in _OBSERVATIONS and lengths[name] == steps + 1 for name in parts
    )
    for name, length in lengths.items():
        part, value = parts[name], columns[name]
        if length is None and part in FLAGS:  # it tells how the episode ends
            columns[name] = [False] * (steps - 1) + [value]
        elif part is None and length not in (None, steps, rows):
            columns[name] = _Misfit(f"a list of {length:,} values for {steps:,} steps")
        elif part is not None and not _fits(part, value, length, steps, rows):
            raise FormatError(
                f"{name!r} has {length or 0:,} rows in line {line:,}, but there are {steps:,} "
                "actions; give it one for each"
            )
    return [_at(columns, row) for row in range(rows)]


def _fits(part: str, value: Any, length: int | None, steps: int, rows: int) -> bool:
    if length is None:  # text is refused later, for what it is
        return isinstance(value, str) or steps == 1 or part not in ("reward", "next_obs", "obs")
    return length in (steps, rows) if part in _OBSERVATIONS else length == steps


def _only_policy(members: _Object, line: int) -> _Object:
    policies = members.get("policy_batches", {"": members})
    batches = list(policies.values()) if isinstance(policies, dict) else []
    if len(batches) != 1 or not isinstance(batches[0], dict):
        raise FormatError(
            f"line {line:,} holds batches of {len(batches)} policies; write a file for each policy"
        )
    return {name: value for name, value in batches[0].items() if name != "type"}


def _as_list(value: Any) -> Any:
    """A column that pandas wrote, as an object with row numbers for keys, as a list."""
    is_numbered = isinstance(value, dict) and value and all(map(str.isdecimal, value))
    return list(value.values()) if is_numbered else value


def _length(value: Any, depth: int) -> int | None:
    """A column's number of rows, or None for a value that holds for all rows."""
    if isinstance(value, dict):
        if depth > MOST_NESTING:
            raise FormatError(f"it is nested more than {MOST_NESTING} deep; flatten it")
        lengths = [_length(member, depth + 1) for member in value.values()]
        return max((length for length in lengths if length is not None), default=None)
    return len(value) if isinstance(value, list) else None


def _at(value: Any, row: int) -> Any:
    if isinstance(value, dict):
        return {name: _at(member, row) for name, member in value.items()}
    if isinstance(value, list):
        return value[row] if row < len(value) else None
    return value[: LONGEST_TEXT + 1] if type(value) is str else value  # a packed one can be huge
