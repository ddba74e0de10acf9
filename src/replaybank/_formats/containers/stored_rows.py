"""Reads any rows of an array in an HDF5 file or a zarr store, long after it was loaded.

These pickle, open their file when first called in each process, and are safe in any thread.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._frames import File
from replaybank._optional import require
from replaybank._process import mend_after_fork
from replaybank._system import preadv

_MOST_FILES, _MOST_DATASETS = 16, 64


class LastUsed:
    """The values that were used last, up to a number. A copy or a forked child has none."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.after_fork()
        mend_after_fork(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LastUsed, (self._most,)

    def after_fork(self) -> None:
        self._inherited = getattr(self, "_kept", None)  # closing them could wait for a lost thread
        self._lock = threading.RLock()
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """A value that threads can share."""
        with self._lock, self.borrowed(key, make) as value:
            return value

    @contextmanager
    def borrowed(self, key: Hashable, make: Callable[[], Any]) -> Iterator[Any]:
        """A value that no other thread has meanwhile. It is dropped after an error."""
        with self._lock:
            value = self._kept.pop(key, None)
        value = make() if value is None else value
        yield value
        with self._lock:
            self._kept[key] = value
            if len(self._kept) > self._most:
                self.drop(list(self._kept)[0])  # noqa: RUF015, a finalizer may drop one meanwhile

    def drop(self, key: Hashable) -> None:
        """Forgets a value. It takes no lock, so a finalizer can call it."""
        self._kept.pop(key, None)


class Held:
    """A value whose files are closed once nothing refers to this, so never under a reader."""

    def __init__(self, make: Callable[[ExitStack], Any]) -> None:
        with ExitStack() as stack:
            self.value = make(stack)
            weakref.finalize(self, stack.pop_all().close)


@dataclass(frozen=True)
class PlainRows:
    """An array that lies in one piece, uncompressed, from a byte of a file on."""

    path: str
    offset: int
    shape: tuple[int, ...]  # of a row
    dtype: np.dtype[Any]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        values = np.empty((len(rows), size), np.uint8)
        with open(self.path, "rb", buffering=0) as file:
            for row, value in zip(rows.tolist(), values, strict=True):
                if preadv(file.fileno(), [value.data], self.offset + row * size) < size:
                    raise EOFError("it ends too soon")
        return values.view(self.dtype).reshape(len(rows), *self.shape)


class Hdf5File:
    """A file whose datasets are read by name. A process keeps only a few such files open."""

    _opened = LastUsed(_MOST_FILES)

    def __init__(self, path: str) -> None:
        self._path, self._key = path, object()
        weakref.finalize(self, self._opened.drop, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hdf5File, (self._path,)

    def rows(self, name: str, rows: np.ndarray) -> Any:
        held = self._opened.get(self._key, lambda: Held(self._open))
        root, datasets = held.value
        dataset = datasets.get(name, lambda: root[name])
        return dataset[rows[0] : rows[-1] + 1][rows - rows[0]]

    def _open(self, stack: ExitStack) -> tuple[Any, LastUsed]:
        h5py = require("h5py", extra="hdf5", purpose="reading HDF5")
        # Through Python's file, HDF5 neither locks it nor shares a position with a forked parent.
        file = stack.enter_context(open(self._path, "rb", buffering=0))  # noqa: SIM115
        return stack.enter_context(h5py.File(file, "r", rdcc_nbytes=0)), LastUsed(_MOST_DATASETS)


class ZarrRows:
    """An array in a folder or a zip. Only the chunks in `absent` may be missing."""

    def __init__(
        self, path: Path, name: str, version: int, file: File, absent: Collection[str]
    ) -> None:
        self._path, self._name, self._version = path, name, version
        self._file, self._absent = file, absent
        self._array = LastUsed(1)

    def __call__(self, rows: np.ndarray) -> Any:
        array = self._array.get(None, self._open)
        values = array[rows[0] : rows[-1] + 1]
        for key in chunk_keys(array, rows[0], rows[-1] + 1):
            try:
                self._file.check_part(key)
            except FileNotFoundError:  # zarr has given its fill value
                if key not in self._absent:
                    raise
        return values[rows - rows[0]]

    def _open(self) -> Any:
        zarr = require("zarr", extra="zarr", purpose="reading zarr")
        if self._path.is_dir():
            store = zarr.storage.LocalStore(self._path, read_only=True)
        else:
            store = zarr.storage.ZipStore(self._path, mode="r")
        return zarr.open_array(store, path=self._name, mode="r", zarr_format=self._version)


def chunk_keys(array: Any, start: int, stop: int) -> list[str]:
    """The files, below a zarr array's folder, that hold these rows."""
    block = array.shards or array.chunks
    spans = zip(((start, stop), *((0, size) for size in array.shape[1:])), block, strict=True)
    places = (range(low // step, -(-high // step)) for (low, high), step in spans)
    return list(map(array.metadata.encode_chunk_key, itertools.product(*places)))
