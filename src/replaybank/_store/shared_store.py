"""A store that several processes attach to.

The steps and counters are shared natively. What Python knows of them, the fields, annotations and
labels, is a catalog: whoever changes it publishes a new edition, which the others follow when they
next take the lock.
"""

import collections
import contextlib
import functools
import math
import mmap
import os
import pickle
import secrets
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import FileAccessError, OutOfMemoryError
from replaybank._nested import Nested, leaves
from replaybank._process import Lock, signals_deferred
from replaybank._store.annotations import STAMP, Annotation, Slots
from replaybank._store.backing import available_memory
from replaybank._store.changes import ChangeLog, log_bytes
from replaybank._store.columns import Column
from replaybank._store.labels import Label
from replaybank._store.rate_limit import RateLimit
from replaybank._store.schema import Schema, Spec
from replaybank._store.shared_files import Handle, SharedFiles
from replaybank._store.storage import Storage
from replaybank._store.store import FILE_ROLES, Store
from replaybank._store.streams import StreamNames
from replaybank._system import pread, pwrite

_ARRAY_ALIGNMENT = 64


class _Catalog(NamedTuple):
    schema: Schema | None
    derived: dict[str, tuple[bool, Nested, int, int]]  # whether it is a label; its Slots' place


class SharedStore(Store):
    """A new shared store, or with `files` an attachment to one that exists."""

    def __init__(
        self,
        capacity: int,
        like: Schema | None,
        storage: Storage,
        limit: RateLimit | None,
        files: SharedFiles | None = None,
    ) -> None:
        self._shared = shared = files or SharedFiles.create(storage.folder, log_bytes(capacity))
        super().__init__(capacity, like, storage, limit, _STREAMS[shared.token])
        self.lock_order, self._updates_here = shared.token, 0
        self.changes = ChangeLog(capacity, shared["changes"])
        follow = functools.partial(SharedStore._follow, weakref.proxy(self))  # without a cycle
        self.ring.set_writer(_writer_of(os.getpid()))
        descriptors = (shared["control"], shared["log"], self._ring_files())
        self.ring.share(*descriptors, not files, follow, _without_signals)
        _ATTACHED[shared.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        settings = (self.capacity, self.like, self.storage, self.limiter.limit)
        return _attached, (settings, self._shared.handle(), self.sealed, self.info)

    def define(self, schema: Schema) -> None:
        with self._undisturbed(), self._changing_catalog():
            super().define(schema)

    def new_slots(self, name: str, specs: Nested, count: int, folder: Path | None = None) -> Slots:
        size, file = _region_bytes(specs, count), self._shared["annotations"]
        needs = f"{name!r} needs {size:,} bytes"
        if self.storage.folder is None and size > available_memory():
            raise OutOfMemoryError(f"{needs} of shared memory, which are not free")
        try:
            with self._undisturbed():
                offset = _aligned(os.fstat(file).st_size, mmap.ALLOCATIONGRANULARITY)
                os.posix_fallocate(file, offset, size)
                return _SharedSlots(specs, count, file, offset)
        except OSError as error:
            kind = FileAccessError if self.storage.folder else OutOfMemoryError
            raise kind(f"{needs}: {error.strerror}") from error

    def set_column(self, name: str, column: Column | None) -> None:
        with self._undisturbed():
            replaced = self._derived.get(name)
            with self._changing_catalog():
                super().set_column(name, column)
            if isinstance(replaced, Annotation):
                replaced.slots.discard()

    def require_room(self, schema: Schema) -> None:
        self.storage.require_room(self.capacity, schema, self._shared.reserved_bytes(FILE_ROLES))

    def after_fork(self) -> None:
        self.ring.after_fork()
        self.ring.set_writer(_writer_of(os.getpid()))

    def _before_update(self, column: Column) -> None:
        self.ring.count_update()
        self._updates_here += 1

    def _updates_elsewhere(self) -> int:
        """How many updates other processes have made. Each may have been to any field."""
        return self.ring.updates - self._updates_here

    def _ring_files(self) -> list[int]:
        return [self._shared[role] for role in FILE_ROLES]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Holds the lock, and keeps out signal handlers, whose saves may let go of it."""
        with self.lock, signals_deferred():
            yield

    @contextlib.contextmanager
    def _changing_catalog(self) -> Iterator[None]:
        """Publishes the block's changes. Editions take turns in two files, in case it dies."""
        self.ring.draft()
        yield
        derived: dict[str, Any] = self._derived
        places = {
            name: (name in self._labels, column.specs, column.slots.count, column.slots.offset)
            for name, column in derived.items()
        }
        file = self._catalog_file(self.ring.edition + 1)
        pwrite(file, pickle.dumps(_Catalog(self._schema, places)), 0)
        self.ring.publish()

    def _follow(self) -> None:
        """Take on the newest catalog, which only this buffer's own processes can have written."""
        catalog = _Catalog(None, {})
        if edition := self.ring.edition:
            file = self._catalog_file(edition)
            catalog = pickle.loads(pread(file, os.fstat(file).st_size, 0))
        if catalog.schema is None:
            self._undefine()
        elif not catalog.schema.is_laid_out_as(self._laid_out):
            super().define(catalog.schema)
        self._set_derived({name: self._mapped(name, *at) for name, at in catalog.derived.items()})

    def _mapped(self, name: str, is_label: bool, specs: Nested, count: int, offset: int) -> Column:
        known: Any = self._derived.get(name)
        if known is None or known.slots.offset != offset:
            slots = _SharedSlots(specs, count, self._shared["annotations"], offset)
            return Label(name, slots, self.ring) if is_label else Annotation(name, slots)
        return cast(Column, known)

    def _catalog_file(self, edition: int) -> int:
        return self._shared[f"catalog{edition % 2}"]


class _SharedSlots(Slots):
    """Slots in a region of a shared file. No offset is used twice, so it names them."""

    _being_written: Ids | None = None

    def __init__(self, specs: Nested, count: int, file: int, offset: int) -> None:
        self.offset, self._used = offset, 0
        self._mapping = mmap.mmap(file, _region_bytes(specs, count), offset=offset)
        super().__init__(specs, count, None)

    def put(self, slots: Ids, owners: Ids, values: Nested) -> None:
        """Set the values. If this process dies on the way they are lacking, and not torn."""
        self._being_written = owners[self.have(slots, owners)]
        self._stamps[slots] = 0
        try:
            super().put(slots, owners, values)
        finally:
            self._being_written = None

    def have(self, slots: Ids, owners: Ids) -> np.ndarray:
        found = super().have(slots, owners)
        if self._being_written is not None:  # so a signal handler is saving in the middle of that
            found |= np.isin(owners, self._being_written)
        return found

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # some file systems cannot free part of a file
            self._mapping.madvise(mmap.MADV_REMOVE)

    def _allocate(self, spec: Spec) -> np.ndarray:
        shape = (self.count, *spec.shape)
        array = np.frombuffer(self._mapping, spec.dtype, math.prod(shape), self._used)
        self._used += _aligned(array.nbytes, _ARRAY_ALIGNMENT)
        return array.reshape(shape)


def _without_signals(function: Callable[[], None]) -> None:
    with signals_deferred():
        function()


def _region_bytes(specs: Nested, count: int) -> int:
    sizes = (_aligned(count * spec.nbytes, _ARRAY_ALIGNMENT) for spec in leaves((specs, STAMP)))
    return _aligned(sum(sizes), mmap.ALLOCATIONGRANULARITY)


def _aligned(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


_ATTACHED: weakref.WeakValueDictionary[str, SharedStore] = weakref.WeakValueDictionary()
# They outlast an attachment, since a process that attaches anew goes on with its episodes.
_STREAMS: dict[str, StreamNames] = collections.defaultdict(StreamNames)
_attaching = Lock()


def _attached(
    settings: tuple[Any, ...], handle: Handle, sealed: bool, info: dict[str, Any] | None = None
) -> SharedStore:
    """This process's store for the buffer. It has only one, since its streams are one set."""
    with _attaching.held:
        store = _ATTACHED.get(handle.token)
        if store is None:
            capacity, like, storage, limit = settings
            store = SharedStore(capacity, like, storage, limit, SharedFiles.attach(handle))
            store.sealed, store.info = sealed, info or {}
        return store


@functools.lru_cache(1)
def _writer_of(pid: int) -> int:
    """A name for this process: its pid, and random bits since pids are reused."""
    return secrets.randbits(31) << 32 | pid
