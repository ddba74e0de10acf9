"""A checkpoint's folder: locking it, and writing to it so that a crash at any moment is harmless.

Parts are never changed, and are synced before a manifest names them. Replacing the manifest is the
one step that publishes, and only then are the parts that it no longer names removed.
"""

import contextlib
import errno
import json
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaybank._checkpoint.layout import (
    FORMAT,
    MANIFEST,
    PART_NAME,
    Arrays,
    NewerFormatError,
    decode_manifest,
    decode_part,
    encode_manifest,
    encode_part,
)
from replaybank._errors import FileAccessError, FormatError, MissingFileError, ReplayError
from replaybank._process import mend_after_fork, signals_deferred
from replaybank._store.store import locks_released
from replaybank._system import FolderLock, open_unless_link, sync

_PARTS, _UNFINISHED = "parts", "replaybank.unfinished"
_IGNORED = {".DS_Store"}
_MOST_WAITING = 16 << 20
_PAUSE = 0.005  # seconds between tries at a folder's lock

Stamp = tuple[int, int, int]  # a file's inode, size and time of change, which betray tampering


def is_checkpoint(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST)


@contextlib.contextmanager
def reading(path: Path) -> Iterator["Folder"]:
    with _explained("open the checkpoint", path):
        if path.exists() and not path.is_dir():
            raise FormatError("it is not a folder, as a checkpoint is")
        with _locked(path, exclusive=False):
            yield Folder(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator["Folder"]:
    """The folder, once no one else is using it. If the block fails, its files are removed."""
    with _explained("save to", path):
        path.mkdir(parents=True, exist_ok=True)
        with _locked(path, exclusive=True):
            _require_ours(path)
            (path / _PARTS).mkdir(exist_ok=True)
            folder = Folder(path)
            try:
                yield folder
            finally:
                folder.remove_unpublished()


class Folder:
    """The files of a checkpoint, while it is locked for reading or writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamps: dict[str, Stamp] = {}  # of the parts known to be sound
        self._new: list[str] = []
        self._waiting: dict[str, bytes | memoryview] | None = None

    def manifest(self) -> dict[str, Any]:
        return decode_manifest(_contents(self.path, MANIFEST)[0])

    def get(self, name: Any) -> Arrays:
        if not isinstance(name, str) or not PART_NAME.fullmatch(name):
            raise FormatError(f"{MANIFEST} names {name!r}, which is not a part of a checkpoint")
        if (self.path / _PARTS).is_symlink():
            raise FormatError(f"{_PARTS} is a link, which is not followed")
        data, stamp = _contents(self.path, f"{_PARTS}/{name}")
        arrays = decode_part(name, data)
        self.stamps[name] = stamp
        return arrays

    def has(self, name: str) -> bool:
        """Whether the part is there, untouched since it was written or checked."""
        try:
            return self.stamps.get(name) == _stamp(os.lstat(self.path / _PARTS / name))
        except FileNotFoundError:
            return False

    def put(self, arrays: Arrays, compress: bool) -> str:
        name, data = encode_part(arrays, compress)
        if self._waiting is not None and sum(map(len, self._waiting.values())) < _MOST_WAITING:
            self._waiting[name] = data
        else:
            self._write(name, data)
        return name

    @contextlib.contextmanager
    def postponing(self) -> Iterator[None]:
        """Parts put in this block wait in memory for its end, so that it need not wait for disk."""
        waiting: dict[str, bytes | memoryview] = {}
        self._waiting = waiting
        try:
            yield
        finally:
            self._waiting = None
        for name, data in waiting.items():
            self._write(name, data)

    def publish(self, content: dict[str, Any], parts: set[str]) -> None:
        self._stage(encode_manifest(content))
        for folder in (self.path / _PARTS, self.path):  # on macOS this empties the drive's cache
            sync(folder)
        # If anything interrupts the next lines, it is better to leave a part than to lose one.
        new, self._new = self._new, []
        try:
            os.replace(self.path / _UNFINISHED, self.path / MANIFEST)
        except OSError:
            self._new = new
            raise
        sync(self.path)
        with contextlib.suppress(OSError):  # it may not be ours to read
            sync(self.path.parent)
        self.stamps = {name: self.stamps[name] for name in parts}
        self._remove(set(os.listdir(self.path / _PARTS)) - parts)

    def remove_unpublished(self) -> None:
        self._remove(set(self._new))
        with contextlib.suppress(OSError):
            (self.path / _UNFINISHED).unlink()

    def _remove(self, names: set[str]) -> None:
        for name in filter(PART_NAME.fullmatch, names):
            with contextlib.suppress(OSError):
                (self.path / _PARTS / name).unlink()

    def _write(self, name: str, data: bytes | memoryview) -> None:
        if self.has(name):
            return
        target = self.path / _PARTS / name
        if not target.exists():
            self._new.append(name)
        self._stage(data)
        os.replace(self.path / _UNFINISHED, target)
        self.stamps[name] = _stamp(os.lstat(target))

    def _stage(self, data: bytes | memoryview) -> None:
        (self.path / _UNFINISHED).unlink(missing_ok=True)
        with open(self.path / _UNFINISHED, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


class MemoryFolder(Folder):
    """A checkpoint as a dict from file names to bytes."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(Path("<in memory>"))
        self.files = files

    def manifest(self) -> dict[str, Any]:
        return decode_manifest(self._file(MANIFEST))

    def get(self, name: Any) -> Arrays:
        return decode_part(name, self._file(name))

    def has(self, name: str) -> bool:
        return name in self.files

    def publish(self, content: dict[str, Any], parts: set[str]) -> None:
        self.files = {
            MANIFEST: encode_manifest(content),
            **{n: self.files[n] for n in sorted(parts)},
        }

    def _write(self, name: str, data: bytes | memoryview) -> None:
        self.files[name] = bytes(data)

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise FormatError(f"the saved state has no {name}")
        return self.files[name]


@contextlib.contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot {action} {path}: {error}") from error.__cause__
    except ReplayError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        failure = kind(f"cannot {action} {path}: {error}")
        failure.errno = error.errno
        raise failure from error


@contextlib.contextmanager
def _locked(path: Path, exclusive: bool) -> Iterator[None]:
    """Holds the folder's lock. Signal handlers, which may want it too, run only while it waits."""
    with contextlib.closing(FolderLock(path)) as lock:
        mend_after_fork(lock)
        while True:
            with signals_deferred():
                try:
                    if lock.try_to_take(exclusive):
                        yield
                        return
                finally:
                    lock.release()
            with locks_released():  # whoever has the folder may be waiting for a store
                time.sleep(_PAUSE)


def _require_ours(path: Path) -> None:
    parts = path / _PARTS
    foreign = set(os.listdir(path)) - {MANIFEST, _UNFINISHED} - _IGNORED
    if parts.is_dir() and not parts.is_symlink():
        foreign.remove(_PARTS)
        others = (name for name in os.listdir(parts) if not PART_NAME.fullmatch(name))
        foreign.update(f"{_PARTS}/{name}" for name in others if name not in _IGNORED)
    if os.path.lexists(path / MANIFEST) and not _is_our_manifest(path):
        foreign.add(MANIFEST)
    if foreign:
        raise FormatError(
            f"it holds {min(foreign)!r}, which is not part of a checkpoint; name a new folder"
        )


def _is_our_manifest(path: Path) -> bool:
    """Whether the manifest may be replaced: a damaged one may, but not a later release's."""
    data = _contents(path, MANIFEST)[0]
    try:
        decode_manifest(data)
    except NewerFormatError:
        raise
    except FormatError:
        has_parts = (path / _PARTS).is_dir() and bool(os.listdir(path / _PARTS))
        return has_parts or json.dumps(FORMAT).encode() in data[:100]
    return True


def _contents(folder: Path, name: str) -> tuple[bytes, Stamp]:
    try:
        descriptor = open_unless_link(folder / name, os.O_RDONLY)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise FormatError(f"{name} is a link, which is not followed") from error
        raise
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{name} is not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(), _stamp(status)
    finally:
        os.close(descriptor)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns
