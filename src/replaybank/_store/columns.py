"""The interface of a stored field, and the fields that the ring itself holds."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._casting import BOOL, FLOAT32, INT64, Ids, as_rewards, require_shape
from replaybank._native import Gather, Quantity, Ring
from replaybank._nested import Nested, leaves, map_leaves, take_rows
from replaybank._store.cameras import Cameras
from replaybank._store.placement import ALONE, Placement
from replaybank._store.schema import Schema, Spec, conform
from replaybank._store.streams import StreamNames

_SERIALS = itertools.count()


class Column(ABC):
    """One field's values, by step id. All but `finish` need the store's lock, and held ids."""

    updatable = False  # whether Buffer.update can write to it
    step_bytes = 0  # what it keeps for each step outside the ring

    def __init__(self, name: str, specs: Nested) -> None:
        self.name, self.specs = name, specs
        self.serial = next(_SERIALS)  # tells it from an earlier column of the same name
        self.updates = 0

    @abstractmethod
    def fetch(self, ids: Ids) -> Nested:
        """A copy of what is stored for these ids, in their shape, with zeros for padding."""

    def finish(self, fetched: Nested, into: Placement = ALONE) -> Nested:
        """The field's values from what was fetched. Slow work, such as decoding, belongs here.

        It should take the arrays for large leaves from `into`.
        """
        return fetched

    def covers(self, ids: Ids) -> np.ndarray | None:
        """Which of these steps have a value; None for a column in which every step has one."""
        return None

    def state(self, ids: Ids) -> tuple[np.ndarray | None, Nested]:
        """What a checkpoint keeps: which steps have a value, as from `covers`, and those values."""
        covered = self.covers(ids)
        return covered, self.fetch(ids if covered is None else ids[covered])

    def conform(self, values: Nested, leading: tuple[int, ...]) -> Nested:
        """A caller's values as `write` takes them."""
        return conform(self.name, values, self.specs, leading)

    def write(self, ids: Ids, values: Nested) -> None:
        """Set the values of an updatable column. Of repeated ids the last wins."""
        raise TypeError(f"{self.name} cannot be updated")


class RingColumn(Column):
    """A field in the ring. A Reader gathers all of these in one native call.

    `numbers` is nested like `specs`, and has each leaf's number in the ring. For a leaf that is
    one of the `cameras`, references are fetched.
    """

    def __init__(
        self,
        ring: Ring,
        name: str,
        quantity: Quantity,
        specs: Nested,
        numbers: Nested = 0,
        cameras: Cameras | None = None,
    ) -> None:
        super().__init__(name, specs)
        self._ring, self._quantity, self._numbers = ring, quantity, numbers
        self._in_ring = cameras.as_references(specs, name) if cameras else specs
        self.updatable = quantity is Quantity.VALUE and name not in ("obs", "action")
        self.updatable &= self._in_ring == specs

    def outputs(self, wanted: Nested, described: list[Any]) -> Nested:
        """Describes the wanted leaves to a Gather, and returns their places in `described`."""

        def describe(spec: Spec, number: int) -> int:
            described.append((self._quantity, number, spec.no_rows()))
            return len(described) - 1

        stored = (take_rows(wanted, each, None) for each in (self._in_ring, self._numbers))
        return map_leaves(describe, *stored)

    def fetch(self, ids: Ids) -> Nested:
        described: list[Any] = []
        places = self.outputs(self.specs, described)
        return Gather(self._ring, described, places).run(ids, ids)

    def write(self, ids: Ids, values: Nested) -> None:
        for number, leaf in zip(leaves(self._numbers), leaves(values), strict=True):
            self._ring.overwrite(number, ids, leaf)


class _RewardColumn(RingColumn):
    def __init__(self, ring: Ring) -> None:
        super().__init__(ring, "reward", Quantity.REWARD, Spec((), FLOAT32))
        self.updatable = True

    def conform(self, values: Nested, leading: tuple[int, ...]) -> Nested:
        return require_shape(self.name, as_rewards(self.name, values), leading)

    def write(self, ids: Ids, values: Nested) -> None:
        self._ring.overwrite(None, ids, values)


class _StreamColumn(RingColumn):
    def __init__(self, ring: Ring, streams: StreamNames) -> None:
        super().__init__(ring, "stream", Quantity.STREAM, Spec((), INT64))
        self._streams = streams

    def fetch(self, ids: Ids) -> Nested:
        return self._streams.names(super().fetch(ids))


def ring_columns(
    ring: Ring, schema: Schema | None, streams: StreamNames, cameras: Cameras | None
) -> dict[str, Column]:
    """The fields that a ring with this schema has, by name."""
    columns = []
    if schema is not None:
        numbers = schema.numbers
        for name, specs in schema.stored.items():
            columns.append(RingColumn(ring, name, Quantity.VALUE, specs, numbers[name], cameras))
        successor = ("next_obs", Quantity.NEXT_OBS, schema.obs, numbers["obs"])
        columns.append(RingColumn(ring, *successor, cameras))
    columns += [
        _RewardColumn(ring),
        RingColumn(ring, "terminated", Quantity.TERMINATED, Spec((), BOOL)),
        RingColumn(ring, "truncated", Quantity.TRUNCATED, Spec((), BOOL)),
        RingColumn(ring, "next_known", Quantity.NEXT_KNOWN, Spec((), BOOL)),
        RingColumn(ring, "episode", Quantity.EPISODE, Spec((), INT64)),
        RingColumn(ring, "t", Quantity.TIME, Spec((), INT64)),
        _StreamColumn(ring, streams),
    ]
    return {column.name: column for column in columns}


def episode_gather(ring: Ring, *quantities: Quantity) -> Callable[[Ids], tuple[Ids, ...]]:
    """A function that gives these integers of each step's episode."""
    outputs = [(quantity, 0, np.empty(0, np.int64)) for quantity in quantities]
    run = Gather(ring, outputs, tuple(range(len(outputs)))).run
    return lambda ids: run(ids, ids)


def next_action_column(ring: Ring, schema: Schema) -> Column:
    """The action of each step's successor, or zeros."""
    numbers = schema.numbers["action"]
    return RingColumn(ring, "next_action", Quantity.NEXT_VALUE, schema.action, numbers)
