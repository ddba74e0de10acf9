"""Decoded frames in files that processes and later runs share.

An episode's camera has one file, named by a digest of its source's stamp and of all settings. It
has a checksum for each row, seeded by the name and the row, and then each row's pixels. A frame
counts only if its checksum fits, so reading and writing need no lock, and a hole, a torn write or
a lost page is merely a miss. The files are read and written by system calls, since in a mapping a
full disk or a truncation would kill the process.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import warn
from replaybank._frames.sources import Source, Stamp, digest
from replaybank._process import Lock
from replaybank._system import (
    BINARY,
    bytes_on_disk,
    lock_until_closed,
    open_unless_link,
    pread,
    preadv,
    pwrite,
)

_EDITION = 1  # of the format, and of how frames are chosen and resized
_CHECKSUM_BYTES = 8
_SUFFIX, _LEDGER, _LEDGER_BYTES = ".frames", "bytes-reserved", 8
_LEDGER_LOCK = Lock()  # a file's lock does not hold against other threads


def entry_bytes(frame_bytes: int) -> int:
    return frame_bytes + _CHECKSUM_BYTES


class Cache:
    """A folder of decoded frames, which takes no more once its files have `limit` bytes."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        import xxhash

        self.folder, self.limit = os.path.abspath(folder), limit
        self.checksum: Callable[[Any, int], bytes] = xxhash.xxh3_64_digest
        self.versions = {package: _version(package) for package in ("av", "pillow")}
        self.failure: str | None = None  # why a write has failed
        self._has_warned = self._has_counted = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder, self.limit)

    def expect(self, nbytes: int) -> None:
        """Warns if the disk has no room for a cache of this size."""
        nbytes = nbytes if self.limit is None else min(nbytes, self.limit)
        with contextlib.suppress(OSError):  # the first write will report it
            os.makedirs(self.folder, exist_ok=True)
            free = shutil.disk_usage(self.folder).free
            if nbytes > free and nbytes > free + sum(map(bytes_on_disk, self._files())):
                warn(
                    f"the cache in {self.folder!r} will grow to {nbytes / 1e9:,.1f} GB, but the "
                    f"disk has {free / 1e9:,.1f} GB free; set cache_limit= or a smaller image_size="
                )

    def report(self) -> None:
        """Warns, once, if a write has failed."""
        if self.failure is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"the cache in {self.folder!r} cannot be written ({self.failure}), so "
                "the frames that it lacks are decoded each time"
            )

    def reserve(self, path: str, start: int, rows: int, row_bytes: int) -> int:
        """How many of these rows from byte `start` the limit allows; the file grows to fit."""
        if self.limit is None or _length(path) >= start + rows * row_bytes:
            return rows
        with _LEDGER_LOCK.held, _opened(os.path.join(self.folder, _LEDGER)) as ledger:
            lock_until_closed(ledger)
            written = pread(ledger, _LEDGER_BYTES, 0)
            total = int.from_bytes(written, "little")
            if not self._has_counted or not written:  # files may have been deleted
                total = _LEDGER_BYTES + sum(status.st_size for status in self._files())
            length = _length(path)
            rows = min(rows, max(0, length + max(0, self.limit - total) - start) // row_bytes)
            grown = max(length, start + rows * row_bytes) if rows else length
            pwrite(ledger, (total + grown - length).to_bytes(_LEDGER_BYTES, "little"), 0)
            self._has_counted = True
            if grown > length:
                with _opened(path) as descriptor:
                    os.ftruncate(descriptor, grown)
            return rows

    def _files(self) -> Iterator[os.stat_result]:
        with os.scandir(self.folder) as entries:
            # On Windows an entry's own stat() lags behind a file that is open.
            yield from (os.stat(entry) for entry in entries if entry.name.endswith(_SUFFIX))


class CacheFile:
    """The cached frames of one source, as its file is now."""

    def __init__(
        self, cache: Cache, source: Source, stamp: Stamp, form: str, frame_bytes: int
    ) -> None:
        key = f"{_EDITION} {cache.versions[source.library]} {stamp} {source.settings()} {form}"
        name = digest(key.encode())
        self._cache, self._path = cache, f"{cache.folder}/{name}{_SUFFIX}"
        self._hash, self._seed = cache.checksum, int(name[:15], 16)
        self._length, self._frame_bytes = source.length, frame_bytes
        self._start = source.length * _CHECKSUM_BYTES  # of the pixels

    def read(self, frames: dict[int, np.ndarray]) -> list[int]:
        """Fills each row's array, and returns the rows that it lacks, whose arrays are spoilt."""
        first, size, lacking = min(frames), _CHECKSUM_BYTES, []
        try:
            descriptor = os.open(self._path, os.O_RDONLY | BINARY)
            try:
                checksums = pread(descriptor, (max(frames) + 1 - first) * size, first * size)
                for row, frame in frames.items():
                    checksum = checksums[(row - first) * size : (row + 1 - first) * size]
                    # A hole that was read is kept in small pages, which are slower to copy later.
                    if any(checksum):
                        pixels, at = frame.data, self._start + row * self._frame_bytes
                        is_whole = preadv(descriptor, [pixels], at) == self._frame_bytes
                        if is_whole and checksum == self._hash(pixels, self._seed + row):
                            continue
                    lacking.append(row)
            finally:
                os.close(descriptor)
        except OSError:
            return list(frames)
        return lacking

    def room(self) -> int:
        """How many of its first rows may be written."""
        try:
            rows = self._cache.reserve(self._path, self._start, self._length, self._frame_bytes)
            if rows:
                with _opened(self._path):
                    pass
        except OSError as error:
            self._cache.failure, rows = error.strerror, 0
        return rows

    def write(self, row: int, frame: np.ndarray) -> bool:
        """Keeps a frame, and returns whether it could."""
        pixels = np.ascontiguousarray(frame).data
        try:
            with _opened(self._path) as descriptor:
                written = pwrite(descriptor, pixels, self._start + row * self._frame_bytes)
                pwrite(descriptor, self._hash(pixels, self._seed + row), row * _CHECKSUM_BYTES)
        except OSError as error:
            self._cache.failure = error.strerror
            return False
        return written == self._frame_bytes


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    """A file to write, which is made if need be, and so is its folder."""
    try:
        descriptor = open_unless_link(path, os.O_RDWR | os.O_CREAT)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = open_unless_link(path, os.O_RDWR | os.O_CREAT)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _length(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


@functools.cache
def _version(package: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=package)), None)
