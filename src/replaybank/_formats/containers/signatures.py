"""Tells what kind of file something is, by content and never by name."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from replaybank._errors import FormatError
from replaybank._formats.arrays import OPEN_IT_YOURSELF

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_PICKLE_STARTS = (
    *(bytes([0x80, protocol]) for protocol in range(2, 6)),
    *(b"(dp", b"(lp", b"}q", b"]q", b"cnumpy", b"ccopy_reg"),
)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def kind_of_file(path: Path) -> Literal["hdf5", "npz", "npy", "zarr", "other"]:
    """Raises for the kinds that are known and never read."""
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
    refuse_known_strangers(start)
    return "other"


def refuse_known_strangers(start: bytes) -> None:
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
    """It stands at the start, or after a user block of 512 bytes times a power of two."""
    offsets = (0, *(512 << doubling for doubling in range(12)))
    return any(os.pread(descriptor, 8, offset) == _HDF5_SIGNATURE for offset in offsets)


def _is_zipped_zarr(path: Path) -> bool:
    # The .npz reader says what is wrong with a damaged zip.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return not {".zgroup", "zarr.json"}.isdisjoint(archive.namelist())
    return False
