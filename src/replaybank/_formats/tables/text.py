"""Opens a text file in the encoding it was saved in, and reads its lines in chunks."""

import codecs
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO, TypeVar

from replaybank._errors import FormatError
from replaybank._formats.arrays import OPEN_IT_YOURSELF

CHUNK_CHARACTERS = 1 << 20
_CHUNK_ITEMS = 4096  # few enough that their cells stay in the cache
_SAMPLE_BYTES = 1 << 16
_Item = TypeVar("_Item")


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SAMPLE_BYTES)


def open_text(path: Path) -> TextIO:
    """Opens a file as Unicode if it is, and otherwise as Windows-1252."""
    start = first_bytes(path)
    encoding: str = json.detect_encoding(start)  # by a byte order mark, or else by zero bytes
    if encoding == "utf-8" or (encoding.endswith(("-le", "-be")) and start[:16].count(0) < 8):
        text, size = codecs.utf_8_decode(start, "ignore")  # the last character may be cut off
        encoding = "utf-8" if len(text.encode()) == size else "cp1252"
    # A stray byte in a column of remarks does no harm, and in a number it is reported there.
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "backslashreplace"
    return path.open(encoding=encoding, errors=errors, newline="")


class Lines:
    """The lines of a text file, counted, of which none may be longer than `longest`."""

    def __init__(self, file: TextIO, longest: int) -> None:
        self._lines, self._longest = iter(partial(file.readline, longest + 1), ""), longest
        self.count = 0

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.chunks(1))

    def chunks(self, most: int = _CHUNK_ITEMS) -> Iterator[list[str]]:
        for chunk in chunked(self._lines, len, most):
            self.count += len(chunk)
            if len(chunk[-1]) > self._longest:  # a line that long ends its chunk
                raise FormatError(
                    f"line {self.count:,} is longer than the limit of {self._longest:,} "
                    "characters; write one step a line, or use Parquet"
                )
            yield chunk


def chunked(
    items: Iterator[_Item], characters: Callable[[_Item], int], most: int = _CHUNK_ITEMS
) -> Iterator[list[_Item]]:
    """Lists of at most `most` items and about a megabyte of text. It never reads ahead."""
    while True:
        chunk, size = [], 0
        for item in islice(items, most):
            chunk.append(item)
            size += characters(item)
            if size > CHUNK_CHARACTERS:
                break
        if not chunk:
            return
        yield chunk


def not_a_table(path: Path) -> FormatError:
    return FormatError(
        "it is neither a table (CSV, JSON Lines, Parquet) nor another known format (it starts "
        f"{first_bytes(path)[:24]!r}); fetch it again, or {OPEN_IT_YOURSELF}"
    )


def quoted(value: object) -> str:
    """A value from a file, shortened and quoted for a one-line message."""
    text = "null" if value is None else str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
