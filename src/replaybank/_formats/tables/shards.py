"""Finds a table's files, detects their formats by content, and reads them in order."""

import re
from pathlib import Path

from replaybank._errors import FormatError
from replaybank._formats.containers.files import (
    NOT_DATA,
    TABLE_SUFFIXES,
    natural_order,
    refuse_unsupported,
)
from replaybank._formats.tables.arrow_file import read_arrow
from replaybank._formats.tables.csv_file import read_csv
from replaybank._formats.tables.json_file import looks_like_json, read_json
from replaybank._formats.tables.names import Key
from replaybank._formats.tables.sheet import Sheet
from replaybank._formats.tables.text import first_bytes, not_a_table, open_text

_READERS = {"csv": read_csv, "jsonl": read_json, "parquet": read_arrow}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_MOST_CONTROL_CHARACTERS = 8  # in the first 1,024 of a file that is text
_ARROW_STARTS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_WORKBOOK_STARTS = (b"\xd0\xcf\x11\xe0", b"PK\x03\x04")
# In a folder, the first of these sets that any file has picks the shards.
_SUFFIXES = (TABLE_SUFFIXES, (".json",), (".txt", ".dat", ".log", ""))
_DEEPEST_FOLDER = 3


def read_shards(path: Path, sheet: Sheet, format: str | None) -> str:
    """Reads a file, or a folder of shards, into `sheet`, and returns the format."""
    if not path.is_dir():
        return _read(path, "", sheet, format)[0]
    kinds: dict[str, str] = {}
    fields: dict[str, set[Key]] = {}
    for shard in _shards_in(path, format):
        name, before = shard.relative_to(path).as_posix(), sheet.rows
        try:
            kind, present = _read(shard, name, sheet, format)
        except FormatError as error:
            raise FormatError(f"in {name!r}, {error}") from error.__cause__
        kinds.setdefault(kind, name)
        if len(kinds) > 1:
            one, other = kinds.values()
            raise FormatError(
                f"{one!r} and {other!r} are tables of different formats, perhaps of the same "
                "steps; load one file, or choose with format="
            )
        if sheet.rows > before:
            fields[name] = present
    _check_same_fields(fields, sheet)
    return next(iter(kinds))


def _read(path: Path, name: str, sheet: Sheet, format: str | None) -> tuple[str, set[Key]]:
    kind = _kind(path)
    if format in _READERS and kind != format:
        raise FormatError(f"its content looks like {kind}, not {format}; leave out format=")
    sheet.begin_file(name)
    _READERS[kind](path, sheet)
    return kind, sheet.end_file()


def _kind(path: Path) -> str:
    """The format that a file's content has."""
    start = first_bytes(path)
    if start.startswith(_ARROW_STARTS):
        return "parquet"
    refuse_unsupported(start)
    if start.startswith(_WORKBOOK_STARTS):
        raise FormatError("it looks like a spreadsheet's own file; save the sheet as CSV")
    with open_text(path) as file:
        text = file.read(len(start))
    is_binary = len(_CONTROL_CHARACTER.findall(text[:1024])) > _MOST_CONTROL_CHARACTERS
    if len(start) < 1024 and not text.strip():
        raise FormatError("the file is empty but for white space; fetch it again")
    if is_binary or re.match(r"\s*<[!?a-zA-Z]", text):
        raise not_a_table(path)
    return "jsonl" if looks_like_json(text) else "csv"


def _shards_in(folder: Path, format: str | None) -> list[Path]:
    files = _files_in(folder)
    if format in _READERS:
        files = [file for file in files if _may_be(file, format)]
    for suffixes in _SUFFIXES:
        if shards := [file for file in files if file.suffix.lower() in suffixes]:
            return sorted(
                shards, key=lambda shard: natural_order(shard.relative_to(folder).as_posix())
            )
    inner = [entry for entry in sorted(folder.iterdir()) if not NOT_DATA.match(entry.name)]
    examples = [entry for entry in inner if entry.is_dir()] or files
    kind = "file" if examples is files else "folder"
    example = (
        examples and f"; to load a {kind} in it, such as {examples[0].name!r}, name that {kind}"
    )
    raise FormatError(
        "it is a folder with no tables (.csv, .jsonl, .parquet), no episodes (.npz, .hdf5), no "
        f"known layout, and no manifest.json as a checkpoint has{example or '; check the path'}"
    )


def _files_in(folder: Path, depth: int = 0) -> list[Path]:
    """The files in a folder and its partitions, like part=3. Other subfolders may be other data."""
    files: list[Path] = []
    for entry in sorted(folder.iterdir()):
        if NOT_DATA.match(entry.name):
            continue
        if entry.is_file():
            files.append(entry)
        elif entry.is_dir() and "=" in entry.name and depth < _DEEPEST_FOLDER:
            files += _files_in(entry, depth + 1)
        elif not entry.exists():
            raise FormatError(f"{entry.name!r} is a link to nothing; restore or delete it")
    return files


def _may_be(file: Path, format: str | None) -> bool:
    try:
        return _kind(file) == format
    except FormatError:  # a damaged shard must not be passed over
        return True


def _check_same_fields(fields: dict[str, set[Key]], sheet: Sheet) -> None:
    for key, column in sheet.columns.items():
        lacking = next((name for name, present in fields.items() if key not in present), None)
        if lacking is not None and column.fault is None and column.cell_shape is not None:
            column.fault = f"is missing from {lacking!r}; give all files the same columns"
            column.is_malformed = True
