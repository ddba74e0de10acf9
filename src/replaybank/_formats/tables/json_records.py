"""The objects in a file of JSON Lines, or in one JSON document."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from replaybank._errors import FormatError
from replaybank._formats.tables.limits import LONGEST_JSON
from replaybank._formats.tables.text import lines_of, shown
from replaybank._store.schema import MOST_NESTING

_GAP = re.compile(r"[\s,]*")
_COMMENTS = ("#", "//")


class Record(NamedTuple):
    line: int
    size: int  # in characters
    members: dict[str, Any]


def looks_like_json(start: str) -> bool:
    return re.match(r'(\s*+(#|//).*+)*+\s*(\[\s*)?(\{\s*["\'}]|\]\s*$)', start) is not None


def records_of(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, LONGEST_JSON), 1):
        text = line.strip("\ufeff\x1a \t\r\n")
        if not text or text.startswith(_COMMENTS):
            continue
        if not (text.startswith("{") and text.endswith("}")):
            rest = file.read(LONGEST_JSON)
            if file.read(1):
                raise FormatError(
                    f"line {number:,} is not a whole JSON object, and a document of several lines "
                    f"may have {LONGEST_JSON:,} characters at most; write one object a line"
                )
            line += rest
        yield from _objects_in(line.lstrip("\ufeff").rstrip("\x1a"), number)


def _objects_in(text: str, first_line: int) -> Iterator[Record]:
    """Objects one after another, or the members of a list, decoded one at a time."""
    at = _skip_gap(text, 0)
    in_list = text.startswith("[", at)
    at, line, counted = _skip_gap(text, at + in_list), first_line, 0
    while at < len(text) and not (in_list and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        members, end = _decode(text, at, first_line, line)
        yield Record(line, end - at, members)
        at = _skip_gap(text, end)
    if in_list and text[at:].strip() != "]":
        raise FormatError(
            f"the list that begins in line {first_line:,} does not end with the file, which may be "
            "cut off; fetch it again, or write one object a line"
        )


def _decode(text: str, at: int, first_line: int, line: int) -> tuple[dict[str, Any], int]:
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
            f"line {line:,} has {shown(text[at:end])} where an object is needed; write each step "
            'like {"obs": ..., "action": ...}'
        )
    return value, end


def _skip_gap(text: str, at: int) -> int:
    return _GAP.match(text, at).end()  # type: ignore[union-attr]


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"the key {shown(name)} comes twice")
            seen.add(name)
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys)
