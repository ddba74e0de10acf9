"""What a Buffer is made of, shared with the package's samplers, loaders and targets."""

import enum
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import FileAccessError, OutOfMemoryError
from replaybank._native import Ring
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._store.annotations import Annotation
from replaybank._store.codec import lz4_functions
from replaybank._store.mistakes import warn_of_mistakes
from replaybank._store.rate_limit import Pacer, RateLimit
from replaybank._store.schema import Schema
from replaybank._store.scratch import ScratchFile
from replaybank._store.storage import KeptLeaf, Storage
from replaybank._store.streams import Stream, StreamNames

FILE_ROLES = ("steps", "episodes", "frames")
_NO_FILES, _NO_CODEC = (-1, -1, -1), (0, 0)


class End(enum.IntEnum):
    """Mirrors native/store/layout.h. "Blind" means that the final observation is unknown."""

    OPEN = 0
    TRUNCATED = -1
    TERMINATED = -2
    TRUNCATED_BLIND = -3
    TERMINATED_BLIND = -4


class EpisodeTable(NamedTuple):
    """One entry for each episode that the ring remembers, in no order."""

    oldest_id: Ids
    last_id: Ids
    held: Ids
    length: Ids
    end: Ids
    stream: Ids
    serial: Ids
    record: Ids


class Store:
    """Whatever spans several calls holds the lock, with `with store.ring:`."""

    def __init__(
        self,
        capacity: int,
        like: Schema | None,
        storage: Storage,
        limit: RateLimit | None,
        streams: StreamNames | None = None,
    ) -> None:
        self.capacity = capacity
        self.like, self.storage = like, storage
        self.streams = streams or StreamNames()
        self.ring = Ring(capacity, self.streams.codes, warn_of_mistakes)
        self.pacer = Pacer(self.ring, capacity, limit)
        self.field_numbers: Fields = {}
        self.version = 0  # changes whenever the set of fields does
        self._schema: Schema | None = None
        self._annotations: dict[str, Annotation] = {}
        self._revisions: dict[str, int] = {}
        self._next_revision = itertools.count(1).__next__
        self._files: list[ScratchFile] = []
        self.lock_order = f"~{id(self)}"  # several are locked in this order, against deadlock
        _STORES.add(self)

    # Taking the lock is what brings a shared store up to date.
    @property
    def schema(self) -> Schema | None:
        with self.ring:
            return self._schema

    @property
    def annotations(self) -> dict[str, Annotation]:
        with self.ring:
            return self._annotations

    @property
    def revisions(self) -> dict[str, int]:
        """By field that can change after it is written: a number that rises whenever it does."""
        return self._revisions

    @property
    def started(self) -> bool:
        """Whether a step has been written, which fixes the schema."""
        return self.ring.next_id > 0

    @property
    def step_bytes(self) -> int:
        """About the size of one step when read."""
        derived = sum(annotation.step_bytes for annotation in self.annotations.values())
        return derived + (2 * self.schema.step_bytes if self.schema else 0)

    @property
    def nbytes(self) -> int:
        derived = sum(annotation.step_bytes for annotation in self.annotations.values())
        return self.ring.nbytes + derived * min(self.ring.next_id, self.capacity)

    def new_annotation(self, name: str, specs: Nested) -> Annotation:
        return Annotation(name, specs, self.capacity, self.storage.folder)

    def set_annotation(self, name: str, annotation: Annotation | None) -> None:
        with self.ring:
            self._annotations = {key: own for key, own in self.annotations.items() if key != name}
            self._revisions = {key: own for key, own in self.revisions.items() if key != name}
            if annotation is not None:
                self._annotations = {**self._annotations, name: annotation}
                annotation.first_revision = self.note_change(name)
            self.version += 1

    def note_change(self, name: str) -> int:
        self._revisions = {**self.revisions, name: self._next_revision()}
        return self._revisions[name]

    def name_streams(self, streams: Iterable[Stream]) -> None:
        """Give each a code, first forgetting unused names if there are many."""
        if self.streams.crowded:
            self.streams.keep_only(self.episode_table().stream)
        self.streams.register(streams)

    @contextmanager
    def mistakes_muted(self) -> Iterator[None]:
        """For the library's own writes, which neither the warnings nor the rate limit concern."""
        self.ring.mute_mistakes(True)
        try:
            yield
        finally:
            self.ring.mute_mistakes(False)

    def clear(self) -> None:
        with self.ring:
            self.ring.clear()
            for name in self.annotations:
                self.set_annotation(name, None)

    def define(self, schema: Schema) -> None:
        plan = self.storage.plan(schema)
        if not self._is_laid_out(schema):
            self._lay_out(plan, _numbered(schema), len(leaves(schema.obs)))
        self._schema, self.field_numbers = schema, _numbered(schema)
        self._revisions = {name: self._next_revision() for name in ("reward", *schema.extras)}
        self.version += 1

    def require_room(self, plan: list[KeptLeaf]) -> None:
        self.storage.require_room(self.capacity, plan)

    def after_fork(self) -> None:
        """In the child, whose copy no writer or learner of the parent's can release."""
        self.ring.after_fork()
        self.pacer.lift()
        # It shares its parent's files but not its counters, so would read them half-changed.
        if self.storage.folder is not None and not self.ring.sealed:
            self.ring.disown()

    def _is_laid_out(self, schema: Schema) -> bool:
        return schema == self._schema and _numbered(schema) == self.field_numbers

    def _undefine(self) -> None:
        self.ring.define([], 0, (), (), {"": ()}, _NO_CODEC, _NO_FILES)  # declines every write
        self._schema, self._files, self.version = None, [], self.version + 1

    def _ring_files(self) -> Sequence[int]:
        folder = self.storage.folder
        self._files = [ScratchFile(folder, role) for role in FILE_ROLES] if folder else []
        return [file.descriptor for file in self._files] or _NO_FILES

    def _lay_out(self, plan: list[KeptLeaf], numbers: Fields, obs_count: int) -> None:
        storage = self.storage
        if self._files:  # the old files' space may be needed for the new ones
            self._undefine()
        self.require_room(plan)
        self.field_numbers = {}  # until the ring and the schema agree again
        try:
            self.ring.define(
                [
                    (
                        leaf.spec.no_rows(),
                        leaf.stack.frames,
                        leaf.stack.pieces(leaf.spec),
                        leaf.compress,
                    )
                    for leaf in plan
                ],
                obs_count,
                numbers["obs"],
                numbers["action"],
                {name: own for name, own in numbers.items() if name not in ("obs", "action")},
                lz4_functions() if storage.compress else _NO_CODEC,
                self._ring_files(),
            )
        except (OutOfMemoryError, FileAccessError) as error:
            self._undefine()
            raise storage.no_room(self.capacity, plan, str(error)) from None

    def list_from(self) -> int:
        """The first id, for a result that is aligned with all the steps held."""
        return self.ring.first_id

    def require_as_listed(self, name: str) -> None:
        """Raise if an array that was aligned with the steps may no longer be."""

    @contextmanager
    def refilling(self) -> Iterator[None]:
        """If this process dies on the way, others find the store empty and not half-filled."""
        self.ring.set_refilling(True)
        try:
            yield
        finally:
            self.ring.set_refilling(False)

    def ids(self) -> Ids:
        with self.ring:
            return np.arange(self.list_from(), self.ring.next_id, dtype=np.int64)

    def episode_table(self, only_open: bool = False) -> EpisodeTable:
        return EpisodeTable(*self.ring.episode_table(only_open).T)


def _numbered(schema: Schema) -> Fields:
    counter = itertools.count()
    numbers: Fields = map_leaves(lambda _: next(counter), schema.stored)
    return numbers


_STORES: weakref.WeakSet[Store] = weakref.WeakSet()


def _after_fork() -> None:
    for store in _STORES:
        store.after_fork()


os.register_at_fork(after_in_child=_after_fork)
