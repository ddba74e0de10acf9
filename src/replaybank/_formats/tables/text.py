"""Reads a text file a line at a time, in whichever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from replaybank._errors import FormatError
from replaybank._formats.arrays import OPEN_IT_YOURSELF

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_MOST_STRAY_CHARACTERS = 8
_SAMPLE_BYTES = 1 << 16


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SAMPLE_BYTES)


def as_text(start: bytes) -> str | None:
    """The start of a file as text, or None if it is binary."""
    text = start.decode(_encoding(start), "replace")
    return None if len(_CONTROL_CHARACTER.findall(text[:1024])) > _MOST_STRAY_CHARACTERS else text


def open_text(path: Path) -> TextIO:
    encoding = _encoding(first_bytes(path))
    # A stray byte in a column of remarks does no harm, and in a number it is reported there.
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "backslashreplace"
    return path.open(encoding=encoding, errors=errors, newline="")


def lines_of(file: TextIO, longest: int) -> Iterator[str]:
    number = 0
    while line := file.readline(longest + 1):
        number += 1
        if len(line) > longest:
            raise FormatError(
                f"line {number:,} is longer than the limit of {longest:,} characters; "
                "write one step a line, or use Parquet"
            )
        yield line


def foreign(start: bytes) -> FormatError:
    return FormatError(
        "it is neither a table (CSV, JSON Lines, Parquet) nor another known format (it starts "
        f"{start[:24]!r}); fetch it again, or {OPEN_IT_YOURSELF}"
    )


def shown(value: object) -> str:
    """A file's value as it may stand in a one-line message."""
    text = "null" if value is None else str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def _encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    for first, encoding in enumerate(("utf-16-be", "utf-16-le")):
        high, low = start[first:16:2], start[1 - first : 16 : 2]
        if len(high) == 8 and not any(high) and all(low):
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
