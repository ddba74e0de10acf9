"""Opens a file as named arrays, telling its kind by content and never by name."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from replaybank._errors import FileAccessError, FormatError, MissingFileError
from replaybank._formats.hdf5 import open_hdf5
from replaybank._formats.npz import open_npz
from replaybank._nested import Fields

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_PICKLE_STARTS = (
    *(bytes([0x80, protocol]) for protocol in range(2, 6)),
    *(b"(dp", b"(lp", b"}q", b"]q", b"cnumpy", b"ccopy_reg"),
)
_OPEN_IT_YOURSELF = "open it yourself and pass load a dict of arrays"


def open_arrays(path: Path) -> AbstractContextManager[Fields]:
    if os.path.isdir(path):
        raise FormatError("it is a folder, but has no manifest.json as a checkpoint would")
    try:
        if path.exists() and not path.is_file():
            raise FormatError("it is not a regular file")
        with path.open("rb") as file:
            start = file.read(64)
            if _has_hdf5_signature(file.fileno()):
                return open_hdf5(path)
    except FileNotFoundError as error:
        raise MissingFileError(f"{path} does not exist") from error
    except OSError as error:
        raise FileAccessError(f"{path} cannot be read: {error.strerror}") from error
    if start.startswith(b"PK"):
        return open_npz(path)
    raise FormatError(_explain_unreadable(start))


def _has_hdf5_signature(descriptor: int) -> bool:
    """It stands at the start, or after a user block of 512 bytes times a power of two."""
    offsets = (0, *(512 << doubling for doubling in range(12)))
    return any(os.pread(descriptor, 8, offset) == _HDF5_SIGNATURE for offset in offsets)


def _explain_unreadable(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(_PICKLE_STARTS):
        return f"it is a pickle, and pickles are never loaded; if you trust it, {_OPEN_IT_YOURSELF}"
    if start.startswith(b"\x93NUMPY"):
        return f"it is a single .npy array, with no names for its parts; {_OPEN_IT_YOURSELF}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer and not the data; run git lfs pull"
    if start.startswith(b"\x1f\x8b"):
        return "it is compressed with gzip; unpack it first"
    return f"it is neither an .npz nor an HDF5 file (it starts {start[:12]!r}); {_OPEN_IT_YOURSELF}"
