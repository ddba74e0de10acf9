"""What a Buffer is made of, shared with the package's samplers, loaders and targets."""

import itertools
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._native import Ring
from replaybank._nested import Fields, leaves, map_leaves
from replaybank._store.mistakes import warn_of_mistakes
from replaybank._store.schema import Schema
from replaybank._store.streams import StreamNames


class EpisodeTable(NamedTuple):
    """One entry for each episode that the ring remembers, in no order."""

    oldest_id: Ids
    held: Ids
    length: Ids
    end: Ids  # 0 while open; see End in native/store/layout.h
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
        self.version = 0  # changes whenever the set of fields does
        if like is not None:
            self.define(Schema(like.obs, like.action))

    @property
    def started(self) -> bool:
        """Whether a step has been written, which fixes the schema."""
        return self.ring.next_id > 0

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
