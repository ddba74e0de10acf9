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
from replaybank._system import pread, time_of_change

Size: TypeAlias = tuple[int, int]  # height and width
Stamp: TypeAlias = tuple[int, ...]  # size, time of modification, inode and time of change
_INODE, _CTIME = 2, 3

MOST_PIXELS = 1 << 26
_BAD_DATA = (None, errno.EINVAL)  # a library's own OSError, and a seek to an impossible place
_PIECES, _PIECE_BYTES = 8, 8 << 10
_CHANGED = "the file has changed since it was loaded; load it again"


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

    __slots__ = ("_fingerprint", "_is_folder", "_stamp", "name", "path")

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or path.name
        self._fingerprint: str | None = None
        try:
            status = os.stat(self.path)
            self._is_folder = stat.S_ISDIR(status.st_mode)
            self._stamp = _folder_stamp(self.path) if self._is_folder else _stamp(self.path)
        except OSError as error:
            raise explained(repr(self.name), error) from error
        if not self._is_folder and not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.name!r} is not a regular file")

    def stamp(self) -> Stamp:
        """Numbers that any write to the file changes. It raises if the file is now another.

        Only the time of change may move, as chmod moves it. A folder keeps the stamp that it had
        when loaded, so whoever reads a file in it must call `check_part`.
        """
        now = _stamp(self.path)
        if self._is_folder:
            now = (*self._stamp[:_INODE], now[_INODE], self._stamp[_CTIME])
        if now[:_CTIME] != self._stamp[:_CTIME]:
            raise FormatError(_CHANGED)
        return now

    def check_part(self, name: str) -> None:
        """Raises if that file in a folder is missing, or has changed since the load."""
        if self._is_folder and _stamp(f"{self.path}/{name}")[_CTIME] > self._stamp[_CTIME]:
            raise FormatError(_CHANGED)

    def fingerprint(self) -> str:
        """A digest of the size and of samples of the contents, which a copy shares."""
        if self._fingerprint is None:
            self.stamp()
            if self._is_folder and _folder_stamp(self.path) != self._stamp:
                raise FormatError(_CHANGED)
            of = _folder_fingerprint if self._is_folder else _fingerprint
            self._fingerprint = of(self.path)
        return self._fingerprint


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _stamp(path: str) -> Stamp:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ino, time_of_change(path, status)


def _fingerprint(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        last = max(size - _PIECE_BYTES, 0)
        starts = sorted({last * piece // (_PIECES - 1) for piece in range(_PIECES)})
        pieces = [pread(file.fileno(), _PIECE_BYTES, start) for start in starts]
    return digest(b"".join([b"%d " % size, *pieces]))


def _files_in(folder: str) -> list[str]:
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(path.replace(os.sep, "/") for path in paths if os.path.isfile(path))


def _folder_stamp(folder: str) -> Stamp:
    """As a file's, with a digest of its files' stamps, and the last time that any changed."""
    stamps = [_stamp(path) for path in _files_in(folder)]
    newest = max((stamp[_CTIME] for stamp in stamps), default=0)
    return len(stamps), int(digest(repr(stamps).encode()), 16), os.stat(folder).st_ino, newest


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
