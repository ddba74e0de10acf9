"""What a Buffer is made of, shared with the package's samplers, loaders and targets."""

import enum
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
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
from replaybank._store.schema import Schema
from replaybank._store.scratch import ScratchFile
from replaybank._store.storage import KeptLeaf, Storage
from replaybank._store.streams import Stream, StreamNames

_FILE_ROLES = ("steps", "episodes", "frames")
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

    def __init__(self, capacity: int, like: Schema | None, storage: Storage) -> None:
        self.capacity = capacity
        self.like, self.storage = like, storage
        self.streams = StreamNames()
        self.ring = Ring(capacity, self.streams.codes, warn_of_mistakes)
        self.schema: Schema | None = None
        self.field_numbers: Fields = {}
        self.annotations: dict[str, Annotation] = {}
        self.new_recorder_number = itertools.count().__next__
        self.version = 0  # changes whenever the set of fields does
        # By field that can change after it is written: a number that rises whenever it does.
        self.revisions: dict[str, int] = {}
        self._next_revision = itertools.count(1).__next__
        self._files: list[ScratchFile] = []
        if storage.folder is not None:
            _ON_DISK.add(self)
        if like is not None:
            self.define(Schema(like.obs, like.action))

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
            self.annotations = {key: own for key, own in self.annotations.items() if key != name}
            self.revisions = {key: own for key, own in self.revisions.items() if key != name}
            if annotation is not None:
                self.annotations = {**self.annotations, name: annotation}
                annotation.first_revision = self.note_change(name)
            self.version += 1

    def note_change(self, name: str) -> int:
        self.revisions = {**self.revisions, name: self._next_revision()}
        return self.revisions[name]

    def name_streams(self, streams: Iterable[Stream]) -> None:
        """Give each a code, first forgetting unused names if there are many."""
        if self.streams.crowded:
            self.streams.keep_only(self.episode_table().stream)
        self.streams.register(streams)

    @contextmanager
    def mistakes_muted(self) -> Iterator[None]:
        """For the library's own writes, which the warnings about training loops do not concern."""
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
        storage, counter = self.storage, itertools.count()
        plan, numbers = storage.plan(schema), map_leaves(lambda _: next(counter), schema.stored)
        if schema != self.schema or numbers != self.field_numbers:
            self._lay_out(plan, numbers, len(leaves(schema.obs)))
        self.schema, self.field_numbers = schema, numbers
        self.revisions = {name: self._next_revision() for name in ("reward", *schema.extras)}
        self.version += 1

    def _lay_out(self, plan: list[KeptLeaf], numbers: Fields, obs_count: int) -> None:
        storage, folder = self.storage, self.storage.folder
        if self._files:  # the old files' space may be needed for the new ones
            self.ring.define([], 0, (), (), {"": ()}, _NO_CODEC, _NO_FILES)
            self.schema, self._files, self.version = None, [], self.version + 1
        storage.require_room(self.capacity, plan)
        files = [ScratchFile(folder, role) for role in _FILE_ROLES] if folder else []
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
                [file.descriptor for file in files] or _NO_FILES,
            )
        except (OutOfMemoryError, FileAccessError) as error:
            raise storage.no_room(self.capacity, plan, str(error)) from None
        self._files = files

    def ids(self) -> Ids:
        with self.ring:
            return np.arange(self.ring.first_id, self.ring.next_id, dtype=np.int64)

    def episode_table(self, only_open: bool = False) -> EpisodeTable:
        return EpisodeTable(*self.ring.episode_table(only_open).T)


_ON_DISK: weakref.WeakSet[Store] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A child shares its parent's files but not its counters, so would read them half-changed."""
    for store in _ON_DISK:
        if not store.ring.sealed:
            store.ring.disown()


os.register_at_fork(after_in_child=_disown_after_fork)
