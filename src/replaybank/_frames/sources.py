"""What a source of frames is, the file behind it, and the errors that name both."""

import errno
import hashlib
import os
import stat
from collections.abc import Generator
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from replaybank._errors import FileAccessError, FormatError, MissingExtraError, MissingFileError

Size: TypeAlias = tuple[int, int]  # height and width
Stamp: TypeAlias = tuple[int, ...]

MOST_PIXELS = 1 << 26
_BAD_DATA = (None, errno.EINVAL)  # a library's own OSError, and a seek to an impossible place
_PIECES, _PIECE_BYTES = 8, 8 << 10


class Source(Protocol):
    """One camera's frames in one episode, by row. Its methods are safe in any thread."""

    file: "File"
    episode: int | str
    length: int
    library: str  # the package whose version can change its pixels

    def settings(self) -> str:
        """All but the file and the size that decides which pixels a row has."""

    def groups(self, rows: list[int]) -> list[list[int]]:
        """These ascending rows in groups that are each decoded in one pass.

        A group may have further rows that the same pass gives.
        """

    def decode(self, rows: list[int], size: Size | None) -> Generator[np.ndarray, None, None]:
        """The frame of each of these rows of one group."""


class File:
    """A file that holds frames, or a zarr array's folder, as it was when the dataset was loaded."""

    __slots__ = ("_fingerprint", "_is_folder", "_is_rewritten", "_stamp", "name", "path")

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or path.name
        self._fingerprint: str | None = None
        self._is_rewritten = False
        try:
            status = os.stat(self.path)
            self._is_folder = stat.S_ISDIR(status.st_mode)
            self._stamp = _folder_stamp(self.path) if self._is_folder else _stamp(status)
        except OSError as error:
            raise explained(repr(self.name), error) from error
        if not self._is_folder and not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.name!r} is not a regular file")

    @property
    def size(self) -> int:
        return self._stamp[0]

    def stamp(self) -> Stamp:
        """Numbers that any write to the file changes. It raises if the file is now another.

        A folder's stamp is the one that it had when loaded.
        """
        now = _stamp(os.stat(self.path))
        if now != self._stamp and not self._is_folder:
            known = self._fingerprint
            if now[0] != self.size or (known is not None and known != _fingerprint(self.path)):
                raise FormatError("the file has changed since it was loaded; load it again")
            self._is_rewritten |= now[1] != self._stamp[1]
            self._stamp = now
        return self._stamp

    def remember(self) -> None:
        """Notes the contents if they are still those loaded, so that `stamp` sees them change."""
        if not self._is_rewritten:
            self.fingerprint()

    def fingerprint(self) -> str:
        """A digest of the size and of samples of the contents, which a copy shares."""
        if self._fingerprint is None:
            self.stamp()
            of = _folder_fingerprint if self._is_folder else _fingerprint
            self._fingerprint = of(self.path)
        return self._fingerprint


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _stamp(status: os.stat_result) -> Stamp:
    # Tools that copy files set the time of modification back, but none can set that of change.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _fingerprint(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        last = max(size - _PIECE_BYTES, 0)
        starts = sorted({last * piece // (_PIECES - 1) for piece in range(_PIECES)})
        pieces = [os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts]
    return digest(b"".join([b"%d " % size, *pieces]))


def _files_in(folder: str) -> list[str]:
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(filter(os.path.isfile, paths))


def _folder_stamp(folder: str) -> Stamp:
    stamps = [_stamp(os.stat(path)) for path in _files_in(folder)]
    return sum(stamp[0] for stamp in stamps), int(digest(repr(stamps).encode()), 16)


def _folder_fingerprint(folder: str) -> str:
    paths = _files_in(folder)
    listing = [(path[len(folder) :], os.path.getsize(path)) for path in paths]
    samples = [_fingerprint(path) for path in paths[:: len(paths) // _PIECES + 1]]
    return digest(repr((listing, samples)).encode())


def explained(what: str, error: Exception) -> Exception:
    """Whatever reading `what` raised, as a ReplayError that names it and the cause."""
    # FFmpeg reports bad data with the system's codes too, such as EPERM and ENOMEM.
    is_from_ffmpeg = type(error).__module__.startswith("av.")
    if isinstance(error, MissingExtraError | MemoryError) and not is_from_ffmpeg:
        return error
    kind: type[Exception] = FormatError
    cause = (getattr(error, "strerror", None) or str(error)).partition("\n")[0]
    if isinstance(error, FileNotFoundError):
        kind, cause = MissingFileError, "the file is missing"
    elif isinstance(error, OSError) and error.errno not in _BAD_DATA and not is_from_ffmpeg:
        kind = FileAccessError
    elif not isinstance(error, FormatError):
        cause = f"the file is damaged or cut off ({cause}); fetch it again"
    return kind(f"{what} cannot be read: {cause}")


def frame_name(source: Source, row: int) -> str:
    return f"frame {row} of episode {source.episode!r} in {source.file.name!r}"
