"""The steps that a writer sends in one message, and how a shard adds them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._store import writing
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.schema import Steps, conform
from replaybank._store.streams import Stream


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
    store = store_of(buffer)
    assert store.schema is not None
    rows = store.read(ids, (*store.written_names, "next_known"))
    return Steps.from_fields(rows, store.schema.extras), rows["next_known"]


def extend(buffer: Buffer, steps: Steps, next_known: np.ndarray, stream: Stream) -> None:
    writing.extend(store_of(buffer), steps, stream, None if next_known.all() else next_known)


def unpack(parcel: Parcel, buffer: Buffer, route: str) -> None:
    """Adds all the steps or none. If none, their streams are cut, so nothing joins over the gap."""
    for stream in parcel.cuts:
        buffer.cut(_private(route, stream))
    try:
        with store_of(buffer).warnings_muted():  # the writer has warned of them
            for stream, steps, next_known in _checked_runs(parcel, buffer):
                extend(buffer, steps, next_known, _private(route, stream))
    except Exception:
        for run in parcel.runs:
            buffer.cut(_private(route, run.stream))
        raise


def _checked_runs(parcel: Parcel, buffer: Buffer) -> Iterator[tuple[Stream, Steps, np.ndarray]]:
    steps, schema, leading = parcel.steps, store_of(buffer).schema, (parcel.size,)
    if steps is None or parcel.next_known is None:
        return
    if schema is not None and store_of(buffer).started:
        steps = steps._replace(
            obs=conform("obs", steps.obs, schema.obs, leading),
            action=conform("action", steps.action, schema.action, leading),
            next_obs=conform("next_obs", steps.next_obs, schema.obs, leading),
            extras=conform("", steps.extras, schema.extras, leading),
        )
    for stream, start, stop in parcel.runs:
        yield stream, steps.rows(slice(start, stop)), parcel.next_known[start:stop]


def _private(route: str, stream: Stream) -> str:
    return f"{route}/{stream!r}"
