"""The small JSON files that describe a dataset, and the paths that they name."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

from replaybank._errors import FormatError
from replaybank._formats.containers.files import MOST_METADATA_BYTES


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(repr(path.name), _read(path))


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    lines = enumerate(_read(path).splitlines(), 1)
    return (parse_json(f"line {at} of {path.name!r}", line) for at, line in lines if line.strip())


def parse_json(what: str, text: Any) -> dict[str, Any]:
    """The JSON object in `text`, which may also be one that is decoded already."""
    try:
        parsed = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is damaged or cut off ({error}); fetch it again") from None
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object; fetch it again")
    return parsed


def hint(text: Any, key: str) -> Any:
    """A value from optional JSON, whose damage is no reason to refuse the steps."""
    try:
        return parse_json("", text).get(key)
    except FormatError:
        return None


def is_count(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**62


def inside(folder: Path, name: Any) -> Path:
    """The path `name` in `folder`. It may not lead out but by a link, as download caches do."""
    if not isinstance(name, str) or "\0" in name or not name.isprintable():
        raise FormatError(f"its metadata has {name!r} where a file's name should be")
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise FormatError(f"its metadata names {name!r}, which lies outside the dataset's folder")
    return folder / name


def numbered(names: Any, prefix: str) -> list[str]:
    """The names that are `prefix` and a number, sorted by that number."""
    found = (re.fullmatch(rf"{prefix}([0-9]{{1,18}})", name) for name in names)
    return [match[0] for match in sorted(filter(None, found), key=lambda match: int(match[1]))]


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise FormatError(f"it lacks {path.name!r}; fetch it again")
    if path.stat().st_size > MOST_METADATA_BYTES:
        raise FormatError(f"{path.name!r} is over the limit of {MOST_METADATA_BYTES >> 20} MiB")
    return path.read_bytes()
