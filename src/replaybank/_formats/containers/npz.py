"""NumPy's .npy, and .npz, a zip of them, each read as a stream. Pickled ones are never opened."""

import base64
import functools
import lzma
import math
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from replaybank._casting import NUMERIC_KINDS
from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    OPEN_IT_YOURSELF,
    PICKLED_OBJECTS,
    Forwards,
    Unreadable,
    as_text,
    runs_of,
)
from replaybank._formats.containers.files import (
    NOTE,
    beyond_limits,
    nest_by_slashes,
    reporting_damage,
)
from replaybank._formats.containers.stored_rows import Held, LastUsed, PlainRows
from replaybank._nested import Fields, get_at

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, OverflowError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),
    RuntimeError,  # an encrypted member, or a compression method that is not available
)
_reading = functools.partial(reporting_damage, _DAMAGE)
_MOST_STREAMS = 8
_BEFORE_A_NOTE = f"{NOTE} ".encode()


class _Member:
    def __init__(
        self, name: str, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._name, self._stream, self._origin = name, stream, stream.tell()
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._next_row, self._last_row = 0, b""

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        # Going back in a compressed stream means starting again, so the last row is kept.
        kept = self._last_row if start == self._next_row - 1 and stop > start else b""
        with _reading(f"the member {self._name!r}"):
            if not kept and start != self._next_row:
                self._stream.seek(self._origin + start * self._row_bytes)
            data = kept + self._stream.read((stop - start) * self._row_bytes - len(kept))
            array = np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
        self._next_row, self._last_row = stop, data[len(data) - self._row_bytes :]
        return array


@contextmanager
def open_npz(path: Path, only: str | None = None) -> Iterator[Fields]:
    """The file's arrays, or only one that it is known to have."""
    with ExitStack() as stack:
        with _reading("the zip file"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            if only is None:
                _check_directory(archive)
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            if not entries:
                raise FormatError(_explain_foreign_zip(archive.namelist()))
        members = {}
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            if only not in (None, name):
                continue
            with _reading(f"the member {name!r}"):
                stream = stack.enter_context(archive.open(entry))
                members[name] = _member(name, stream, entry.file_size, path.stat().st_size)
        yield nest_by_slashes(members)


@contextmanager
def open_npy(path: Path) -> Iterator[Fields]:
    """The file's one array, under the name "array"."""
    with path.open("rb") as stream:
        with _reading("the .npy file"):
            member = _member("array", stream, path.stat().st_size, path.stat().st_size)
        if isinstance(member, Unreadable):
            raise FormatError(f"it {member.reason}; {OPEN_IT_YOURSELF}")
        yield {"array": member}


def rows_in_place(path: Path, name: str) -> tuple[Callable[[np.ndarray], Any], int]:
    """A function that reads any rows of a member later, and how many are unpacked together."""
    with _reading(f"the member {name!r}"), path.open("rb") as file, ExitStack() as stack:
        stream: IO[bytes] = file
        start, is_packed = 0, False
        if not (is_lone := file.peek(1).startswith(b"\x93")):
            archive = stack.enter_context(zipfile.ZipFile(file))
            entry = archive.getinfo(f"{name}.npy")
            stream = stack.enter_context(archive.open(entry))
            start, is_packed = file.tell(), entry.compress_type != zipfile.ZIP_STORED
        shape, column_major, dtype = _header(stream)
        if is_packed or column_major:
            return _PackedRows(path.absolute(), name, is_lone), shape[0]
        return PlainRows(str(path.absolute()), start + stream.tell(), shape[1:], dtype), 1


class _PackedRows:
    """A member that is unpacked from its start, or from where a recent read of it stopped."""

    _opened = LastUsed(_MOST_STREAMS)

    def __init__(self, path: Path, name: str, is_lone: bool) -> None:
        self._path, self._name, self._is_lone, self._key = path, name, is_lone, object()
        weakref.finalize(self, self._opened.drop, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedRows, (self._path, self._name, self._is_lone)

    def __call__(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        with self._opened.borrowed(self._key, lambda: Held(self._open)) as held:
            for row in rows.tolist():
                yield held.value[row : row + 1][0]

    def _open(self, stack: ExitStack) -> Any:
        file = open_npy(self._path) if self._is_lone else open_npz(self._path, self._name)
        member = get_at(stack.enter_context(file), tuple(self._name.split("/")))
        return next(runs_of(member, 0, 1)).array  # not Forwards, which would copy it all


def as_comment(note: str) -> bytes:
    """An export's note as a zip's comment, where NumPy does not take it for an array."""
    return _BEFORE_A_NOTE + base64.b85encode(zlib.compress(note.encode()))


def npz_note(path: Path) -> bytes | None:
    """The note in the zip's comment, if there is one."""
    with _reading("the zip file"), zipfile.ZipFile(path) as archive:
        if archive.comment.startswith(_BEFORE_A_NOTE):
            try:
                return zlib.decompress(base64.b85decode(archive.comment[len(_BEFORE_A_NOTE) :]))
            except (ValueError, zlib.error):
                return archive.comment  # no JSON, so it is reported and the steps still load
    return None


def _check_directory(archive: zipfile.ZipFile) -> None:
    """Raises for damage to the zip's directory, which has no checksum and could hide a member."""
    for entry in archive.infolist():
        archive.open(entry).close()  # compares the name with the member's own copy
        if b"PK\x01\x02" in entry.comment + entry.extra:
            raise ValueError("one directory entry runs into the next")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)


def _member(name: str, stream: IO[bytes], size: int, size_on_disk: int) -> Any:
    shape, column_major, dtype = _header(stream)
    if dtype.hasobject:
        return PICKLED_OBJECTS
    is_text = dtype.kind in "SU" and dtype.itemsize > 0 and shape[1:] in ((), (1,))
    if dtype.kind not in NUMERIC_KINDS and not is_text:
        return Unreadable(f"holds {'text' if dtype.kind in 'SU' else dtype}, not numbers")
    declared = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or declared != size - stream.tell():
        raise ValueError(f"its size does not match its shape {shape}")
    if refusal := beyond_limits(shape, dtype, size_on_disk):
        return refusal
    if is_text:
        return as_text(Forwards(_Member(name, stream, shape[:1] or (1,), dtype)))
    if not shape or (column_major and len(shape) > 1):  # it has no rows that could be streamed
        return np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
    member = _Member(name, stream, shape, dtype)
    return Forwards(member) if isinstance(stream, zipfile.ZipExtFile) else member


def _explain_foreign_zip(names: list[str]) -> str:
    if any(name.endswith((".pkl", ".pth")) for name in names):
        return (
            "it is a zip of pickles, as PyTorch saves, and pickles are never loaded; "
            f"if you trust it, {OPEN_IT_YOURSELF}"
        )
    if any(name.startswith("xl/") or name == "content.xml" for name in names):
        return "it is a spreadsheet; save the sheet as CSV"
    return "it is a zip file with no .npy members, so not a NumPy .npz; unpack it first"
