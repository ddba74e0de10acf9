"""What the JSON and text files beside an episode say of it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT
from replaybank._formats.columns import names_a_task
from replaybank._formats.containers.files import MOST_METADATA_BYTES
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.tables.text import open_text

SUFFIXES = (".json", ".txt")
_TITLES = ("task", "tasks", "task_name")  # which beside an instruction are only its short name
_DEEPEST = 3


def read_side_files(paths: Iterable[Path], diagnostics: Diagnostics) -> dict[str, Any]:
    """The files' objects as one. A file of plain text is taken for an instruction."""
    said: dict[str, Any] = {}
    for path in paths:
        try:
            said = _read(path) | said
        except (FormatError, ValueError, RecursionError) as error:
            diagnostics.report(
                "skipped-side-file",
                f"skipped '{path.parent.name}/{path.name}', which cannot be read ({error})",
                "if it has an episode's instruction, correct it",
            )
    return said


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_METADATA_BYTES:
        raise FormatError(f"it is over the limit of {MOST_METADATA_BYTES >> 20} MiB")
    with open_text(path) as file:
        text = "\n".join(file.read().splitlines()).strip()
    value = json.loads(text) if path.suffix.lower() == ".json" else text
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        raise FormatError(f"a label has up to {LONGEST_TEXT:,} characters")
    return value if isinstance(value, dict) else {"instruction": value} if value else {}


def is_task_name(name: str) -> bool:
    """Whether a key or a file of this name would hold an instruction, or a list of wordings."""
    return names_a_task(name.lower().replace(" ", "_").removesuffix("s"))


def instruction_in(said: Any) -> str | None:
    """The instruction in a JSON value; of several wordings, the first."""
    found = sorted(_instructions(said, 0), key=lambda entry: entry[:2])
    return found[0][2] if found else None


def _instructions(said: Any, depth: int) -> Iterator[tuple[bool, int, str]]:
    for key, value in said.items() if isinstance(said, dict) and depth < _DEEPEST else ():
        text = value[0] if isinstance(value, list) and value else value
        if isinstance(text, str) and text.strip() and is_task_name(key):
            yield key.lower() in _TITLES, depth, text.strip()
        yield from _instructions(value, depth + 1)
