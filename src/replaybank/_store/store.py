"""What a Buffer is made of, shared with the package's samplers, loaders and targets."""

import enum
import itertools
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._native import Ring
from replaybank._nested import Fields, leaves, map_leaves
from replaybank._store.annotations import Annotation
from replaybank._store.mistakes import warn_of_mistakes
from replaybank._store.schema import Schema
from replaybank._store.streams import StreamNames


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


class Store:
    """Whatever spans several calls holds the lock, with `with store.ring:`."""

    def __init__(self, capacity: int, like: Schema | None) -> None:
        self.capacity = capacity
        self.like = like
        self.streams = StreamNames()
        self.ring = Ring(capacity, self.streams.codes, warn_of_mistakes)
        self.schema: Schema | None = None
        self.field_numbers: Fields = {}
        self.annotations: dict[str, Annotation] = {}
        self.new_recorder_number = itertools.count().__next__
        self.version = 0  # changes whenever the set of fields does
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

    def set_annotation(self, name: str, annotation: Annotation | None) -> None:
        with self.ring:
            kept = {key: own for key, own in self.annotations.items() if key != name}
            self.annotations = (
                kept if annotation is None else {**self.annotations, name: annotation}
            )
            self.version += 1

    def clear(self) -> None:
        with self.ring:
            self.ring.clear()
            for name in self.annotations:
                self.set_annotation(name, None)

    def define(self, schema: Schema) -> None:
        counter = itertools.count()
        numbers = map_leaves(lambda _: next(counter), schema.stored)
        self.ring.define(
            [spec.no_rows() for spec in leaves(schema.stored)],
            len(leaves(schema.obs)),
            numbers["obs"],
            numbers["action"],
            {name: numbers[name] for name in schema.extras},
        )
        self.schema, self.field_numbers = schema, numbers
        self.version += 1

    def ids(self) -> Ids:
        with self.ring:
            return np.arange(self.ring.first_id, self.ring.next_id, dtype=np.int64)

    def episode_table(self) -> EpisodeTable:
        return EpisodeTable(*self.ring.episode_table().T)
