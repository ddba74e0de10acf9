"""What the JSON and text files beside an episode say of it."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT
from replaybank._formats.columns import names_a_task
from replaybank._formats.containers.files import MOST_METADATA_BYTES
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.tables.text import open_text

SUFFIXES = (".json", ".txt")
_TITLES = ("task", "tasks", "task_name")  # which beside an instruction are only its short name
_NAMING_KEY = re.compile(r"(episode_?)?(file_?)?(name|path|id)?|folder|dir", re.I)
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
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        return {"episodes": value}
    return value if isinstance(value, dict) else {"instruction": value} if value else {}


def is_task_name(name: str) -> bool:
    """Whether a key or a file of this name would hold an instruction, or a list of wordings."""
    return names_a_task(name.lower().replace(" ", "_").removesuffix("s"))


def instruction_in(said: Any) -> str | None:
    """The instruction in a JSON value; of several wordings, the first."""
    return next(iter(wordings_in(said)), None)


def wordings_in(said: Any) -> list[str]:
    """The texts under the key of a JSON value that is most like an instruction's."""
    return min(_instructions(said, 0), key=lambda entry: entry[:2], default=(0, 0, []))[2]


def _instructions(said: Any, depth: int) -> Iterator[tuple[bool, int, list[str]]]:
    for key, value in said.items() if isinstance(said, dict) and depth < _DEEPEST else ():
        texts = value if isinstance(value, list) else [value]
        texts = [text.strip() for text in texts if isinstance(text, str) and text.strip()]
        if texts and is_task_name(key):
            yield key.lower() in _TITLES, depth, texts
        if not re.search("[0-9]", key):  # which would be of one episode, or one step
            yield from _instructions(value, depth + 1)


def entries_in(said: Any, depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """What a dataset's JSON may say of single episodes, by each name that it gives one."""
    for key, value in said.items() if isinstance(said, dict) and depth < _DEEPEST else ():
        yield key, value if isinstance(value, dict) else {"task": value}
        yield from entries_in(value, depth + 1)
        for entry in value if isinstance(value, list) else ():
            for own, name in entry.items() if isinstance(entry, dict) else ():
                if isinstance(name, str) and _NAMING_KEY.fullmatch(own):
                    yield from ((part, entry) for part in PureWindowsPath(name).parts)
