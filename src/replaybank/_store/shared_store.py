"""A store that several processes attach to.

The steps and counters are shared natively. What Python knows of them, the fields and the
annotations, is a catalog: whoever changes it publishes a new edition, which the others follow
when they next take the lock.
"""

import collections
import functools
import os
import pickle
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from replaybank._errors import FileAccessError, InputError, OutOfMemoryError
from replaybank._nested import Nested
from replaybank._store.annotations import Annotation
from replaybank._store.rate_limit import RateLimit
from replaybank._store.schema import Schema
from replaybank._store.shared_annotation import SharedAnnotation, stretch_bytes
from replaybank._store.shared_files import Handle, SharedFiles
from replaybank._store.storage import KeptLeaf, Storage, available_memory
from replaybank._store.store import FILE_ROLES, Store
from replaybank._store.streams import StreamNames


class _Catalog(NamedTuple):
    schema: Schema | None
    annotations: dict[str, tuple[Nested, int]]  # each one's Specs and offset


class SharedStore(Store):
    def __init__(
        self,
        capacity: int,
        like: Schema | None,
        storage: Storage,
        limit: RateLimit | None,
        files: SharedFiles | None = None,
    ) -> None:
        """Without `files` it is a new store."""
        self._shared = shared = files or SharedFiles.create(storage.folder)
        super().__init__(capacity, like, storage, limit, _STREAMS[shared.token])
        self._listed_from: int | None = None
        self.lock_order, self._seen_updates = shared.token, 0
        follow = functools.partial(SharedStore._follow, weakref.proxy(self))  # without a cycle
        self.ring.set_writer(_writer_of(os.getpid()))
        self.ring.share(shared["control"], shared["log"], self._ring_files(), not files, follow)
        _ATTACHED[shared.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        settings = (self.capacity, self.like, self.storage, self.pacer.limit)
        return _attached, (settings, self._shared.handle(), self.ring.sealed)

    @property
    def revisions(self) -> dict[str, int]:
        """Which field another process has updated is not known, so all count as changed."""
        with self.ring:
            if self._seen_updates != self.ring.updates:
                self._revisions = {name: self._next_revision() for name in self._revisions}
                self._seen_updates = self.ring.updates
            return self._revisions

    def note_change(self, name: str) -> int:
        revision = super().note_change(name)
        self.ring.count_update()
        self._seen_updates += 1
        return revision

    def define(self, schema: Schema) -> None:
        with self._changing_catalog():
            super().define(schema)

    def new_annotation(self, name: str, specs: Nested) -> Annotation:
        size = stretch_bytes(specs, self.capacity)
        needs = f"the annotation {name!r} needs {size:,} bytes"
        if self.storage.folder is None and size > available_memory():
            raise OutOfMemoryError(f"{needs} of shared memory, which are not free")
        try:
            with self.ring:
                file = self._shared["annotations"]
                return SharedAnnotation.appended(name, specs, self.capacity, file)
        except OSError as error:
            kind = FileAccessError if self.storage.folder else OutOfMemoryError
            raise kind(f"{needs}: {error.strerror}") from error

    def set_annotation(self, name: str, annotation: Annotation | None) -> None:
        with self.ring:
            replaced = self.annotations.get(name)
            with self._changing_catalog():
                super().set_annotation(name, annotation)
            if replaced is not None:
                replaced.discard()

    def list_from(self) -> int:
        self._listed_from = super().list_from()
        return self._listed_from

    def require_as_listed(self, name: str) -> None:
        if self._listed_from not in (None, self.ring.first_id):
            raise InputError(
                "steps have been evicted since this process last read them all, so the values of "
                f"{name!r} may not line up with them; pass their ids=, or annotate with a function"
            )

    def require_room(self, plan: list[KeptLeaf]) -> None:
        self.storage.require_room(self.capacity, plan, self._shared.reserved_bytes(FILE_ROLES))

    def after_fork(self) -> None:
        self.ring.after_fork()
        self.ring.set_writer(_writer_of(os.getpid()))

    def _ring_files(self) -> list[int]:
        return [self._shared[role] for role in FILE_ROLES]

    @contextmanager
    def _changing_catalog(self) -> Iterator[None]:
        """Editions take turns in two files, so a process that dies here spoils only the next."""
        with self.ring:
            self.ring.draft()
            yield
            annotations: dict[str, Any] = self._annotations
            places = {name: (own.specs, own.offset) for name, own in annotations.items()}
            file = self._catalog_file(self.ring.edition + 1)
            os.pwrite(file, pickle.dumps(_Catalog(self._schema, places)), 0)
            self.ring.publish()

    def _follow(self) -> None:
        """The catalog lies in memory that only this buffer's own processes can write."""
        catalog = _Catalog(None, {})
        if edition := self.ring.edition:
            file = self._catalog_file(edition)
            catalog = pickle.loads(os.pread(file, os.fstat(file).st_size, 0))
        if catalog.schema is None:
            self._undefine()
        elif not self._is_laid_out(catalog.schema):
            super().define(catalog.schema)
        self._annotations = {
            name: self._mapped(name, *place) for name, place in catalog.annotations.items()
        }
        extras = catalog.schema.extras if catalog.schema else {}
        names = ("reward", *extras, *self._annotations) if catalog.schema else ()
        self._revisions = {name: self._next_revision() for name in names}
        self.version += 1

    def _mapped(self, name: str, specs: Nested, offset: int) -> Annotation:
        known = self._annotations.get(name)
        if isinstance(known, SharedAnnotation) and known.offset == offset:
            return known
        new = SharedAnnotation(name, specs, self.capacity, self._shared["annotations"], offset)
        new.first_revision = self._next_revision()
        return new

    def _catalog_file(self, edition: int) -> int:
        return self._shared[f"catalog{edition % 2}"]


_ATTACHED: weakref.WeakValueDictionary[str, SharedStore] = weakref.WeakValueDictionary()
# They outlast an attachment, since a process that attaches anew goes on with its episodes.
_STREAMS: dict[str, StreamNames] = collections.defaultdict(StreamNames)
_attaching = threading.Lock()


def _attached(settings: tuple[Any, ...], handle: Handle, sealed: bool) -> SharedStore:
    """A process has one store for each buffer, since its streams are one set."""
    with _attaching:
        store = _ATTACHED.get(handle.token)
        if store is None:
            capacity, like, storage, limit = settings
            store = SharedStore(capacity, like, storage, limit, SharedFiles.attach(handle))
            store.ring.sealed = sealed
        return store


@functools.lru_cache(1)
def _writer_of(pid: int) -> int:
    """Pids are reused, so a process's name has random bits too."""
    return secrets.randbits(31) << 32 | pid
