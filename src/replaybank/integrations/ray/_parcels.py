"""The steps that a writer sends in one message, and how a shard adds them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._nested import map_leaves
from replaybank._store import writing
from replaybank._store.buffer import Buffer
from replaybank._store.schema import STEP_FIELDS, conform
from replaybank._store.streams import Stream
from replaybank._store.writing import Steps


class Run(NamedTuple):
    """Consecutive steps of one episode."""

    stream: Stream
    start: int
    stop: int


class Parcel(NamedTuple):
    cuts: list[Stream]  # whose open episodes ended before these steps
    runs: list[Run]
    steps: Steps | None = None
    next_known: np.ndarray | None = None

    @property
    def size(self) -> int:
        return self.runs[-1].stop if self.runs else 0


def read_steps(buffer: Buffer, ids: Ids) -> tuple[Steps, np.ndarray]:
    """These steps as a write would take them, and whether each one's next_obs is known."""
    assert buffer._store.schema is not None
    rows = dict(buffer.read(ids, (*STEP_FIELDS, *buffer._store.schema.extras, "next_known")))
    return Steps.from_fields(rows, buffer._store.schema.extras), rows["next_known"]


def rows_of(steps: Steps, rows: slice) -> Steps:
    return Steps._make(map_leaves(lambda leaf: leaf[rows], tuple(steps)))


def extend(buffer: Buffer, steps: Steps, next_known: np.ndarray, stream: Stream) -> None:
    if next_known.all():
        buffer.extend(*steps[:-1], stream=stream, **steps.extras)
    else:
        writing.extend(buffer._store, steps, stream, next_known)


def unpack(parcel: Parcel, buffer: Buffer, route: str) -> None:
    """Adds all the steps or none. If none, their streams are cut, so nothing joins over the gap."""
    for stream in parcel.cuts:
        buffer.cut(_private(route, stream))
    try:
        with buffer._store.mistakes_muted():  # the writer has warned of them
            for stream, steps, next_known in _checked_runs(parcel, buffer):
                extend(buffer, steps, next_known, _private(route, stream))
    except Exception:
        for run in parcel.runs:
            buffer.cut(_private(route, run.stream))
        raise


def _checked_runs(parcel: Parcel, buffer: Buffer) -> Iterator[tuple[Stream, Steps, np.ndarray]]:
    steps, schema, leading = parcel.steps, buffer._store.schema, (parcel.size,)
    if steps is None or parcel.next_known is None:
        return
    if schema is not None and buffer._store.started:
        steps = steps._replace(
            obs=conform("obs", steps.obs, schema.obs, leading),
            action=conform("action", steps.action, schema.action, leading),
            next_obs=conform("next_obs", steps.next_obs, schema.obs, leading),
            extras=conform("", steps.extras, schema.extras, leading),
        )
    for stream, start, stop in parcel.runs:
        yield stream, rows_of(steps, slice(start, stop)), parcel.next_known[start:stop]


def _private(route: str, stream: Stream) -> str:
    return f"{route}/{stream!r}"
