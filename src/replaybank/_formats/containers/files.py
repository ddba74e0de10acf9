"""What kind of file something is, by its content, and the guards against bad files."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from replaybank._errors import FormatError, ReplayError
from replaybank._formats.arrays import OPEN_IT_YOURSELF, Unreadable
from replaybank._nested import Fields
from replaybank._store.schema import MOST_NESTING
from replaybank._system import pread

NOTE = "replaybank"  # what exports call the JSON in which they keep labels and info
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_PICKLE_STARTS = (
    *(bytes([0x80, protocol]) for protocol in range(2, 6)),
    *(b"(dp", b"(lp", b"}q", b"]q", b"cnumpy", b"ccopy_reg"),
)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
TABLE_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".csv", ".tsv", ".jsonl", ".ndjson")
NOT_DATA = re.compile(  # the names of the other files that lie among a dataset's
    r"[._~]|(readme|licen[cs]e|notes?|changelog|manifest|meta|metadata|info|dataset_info|state"
    r"|config|params|stats)(\.|$)",
    re.I,
)

# Limits on what a file may declare, so that a small one cannot ask for hours of work.
MOST_MEMBERS = 5_000_000
MOST_METADATA_BYTES = 256 << 20
MOST_AXES = 16
MOST_ROW_BYTES = 1 << 30
_MOST_EXPANSION = 10_000  # deflate reaches about 1,000 on constant data
_ALWAYS_PLAUSIBLE_BYTES = 64 << 20


def kind_of_file(path: Path) -> Literal["hdf5", "npz", "npy", "zarr"] | None:
    """The kind of container that a file is, or None. It raises for kinds that are never read."""
    if path.exists() and not path.is_file():
        raise FormatError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
        if _has_hdf5_signature(file.fileno()):
            return "hdf5"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or start == b"PK":
        return "zarr" if _is_zipped_zarr(path) else "npz"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    refuse_unsupported(start)
    return None


def refuse_unsupported(start: bytes) -> None:
    """Raises if a file's first bytes show it to be of a known kind that is never read."""
    if not start:
        raise FormatError("the file is empty; fetch it again")
    if start.startswith(_PICKLE_STARTS):
        raise FormatError(
            f"it is a pickle, and pickles are never loaded; if you trust it, {OPEN_IT_YOURSELF}"
        )
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer and not the data; run git lfs pull")
    for signature, name in _COMPRESSIONS.items():
        if start.startswith(signature):
            raise FormatError(f"it is compressed with {name}; unpack it first")


def _has_hdf5_signature(descriptor: int) -> bool:
    """Looks at the start, and after a user block of 512 bytes times a power of two."""
    offsets = (0, *(512 << doubling for doubling in range(12)))
    return any(pread(descriptor, 8, offset) == _HDF5_SIGNATURE for offset in offsets)


def _is_zipped_zarr(path: Path) -> bool:
    # The .npz reader says what is wrong with a damaged zip.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return not {".zgroup", "zarr.json"}.isdisjoint(archive.namelist())
    return False


def beyond_limits(
    shape: tuple[int, ...], dtype: np.dtype[Any], file_bytes: int
) -> Unreadable | None:
    """Why an array that lies in `file_bytes` bytes is not read, or None."""
    row_bytes = math.prod(max(length, 1) for length in shape[1:]) * dtype.itemsize
    declared = math.prod(shape[:1]) * row_bytes
    if len(shape) > MOST_AXES:
        return Unreadable(f"has {len(shape)} axes, and the limit is {MOST_AXES}")
    if declared > max(_ALWAYS_PLAUSIBLE_BYTES, _MOST_EXPANSION * file_bytes):
        return Unreadable(
            f"declares {declared:,} bytes, over the limit of {_MOST_EXPANSION:,} times the "
            f"{file_bytes:,} on disk, so it was probably never written"
        )
    if row_bytes > MOST_ROW_BYTES:
        return Unreadable(f"declares {row_bytes:,} bytes a row, and the limit is 1 GiB")
    return None


@contextmanager
def reporting_damage(signs: tuple[type[Exception], ...], what: str) -> Iterator[None]:
    """Turns what a library raises on a bad file into a FormatError."""
    try:
        yield
    except ReplayError:
        raise
    except signs as error:
        cause = str(error).partition("\n")[0]
        raise FormatError(f"{what} is damaged or cut off ({cause}); fetch it again") from error


def natural_order(name: str) -> list[int | str]:
    """A sort key that puts part-2 before part-10."""
    pieces = re.split(r"(\d{1,255})", name.lower())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def nest_by_slashes(members: Mapping[str, Any]) -> Fields:
    """Members with names like "a/b", as nested dicts."""
    root: Fields = {}
    for name, member in members.items():
        *groups, last = name.split("/")
        if len(groups) > MOST_NESTING:
            raise FormatError(f"{name!r} is nested more than {MOST_NESTING} deep")
        node = root
        for group in groups:
            node = node.setdefault(group, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise FormatError(f"the name {name!r} clashes with another member's")
        node[last] = member
    return root
