"""The steps that writers send to shards, and the ids and rows that come back to the client.

A client's id holds, from the top, the shard's generation, the shard, and the shard's local id. A
shard that goes back to a checkpoint gives out local ids again, so that begins a new generation.
Generations count from 1, which makes a plain buffer's id an error here and never some other step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replaybank._casting import INT64, Ids
from replaybank._errors import InputError
from replaybank._native import ID_BITS, interleave
from replaybank._nested import Fields, named_leaves
from replaybank._sampling.merging import Merger, padded_alike
from replaybank._store import writing
from replaybank._store.schema import Steps, conform
from replaybank._store.store import Store
from replaybank._store.streams import Stream

_GENERATION_BITS = 12  # of the ID_BITS that a Mix leaves
_GENERATION_SHIFT = ID_BITS - _GENERATION_BITS
MAX_SHARDS, MAX_GENERATIONS = 1024, 2**_GENERATION_BITS - 1


class StepMessage(NamedTuple):
    """One batch of a writer's steps."""

    cuts: list[Stream]  # the streams whose open episodes ended before these steps
    segments: list[tuple[Stream, int]]  # the stream and the number of steps of each episode
    steps: Steps | None = None
    next_known: np.ndarray | None = None

    @property
    def size(self) -> int:
        return 0 if self.next_known is None else len(self.next_known)

    def add_to(self, store: Store, route: str) -> None:
        """Add all the steps or none, on streams prefixed with `route`."""
        for stream in self.cuts:
            store.cut(f"{route}/{stream!r}")
        steps, schema, start = self.steps, store.schema, 0
        if steps is None or self.next_known is None:
            return
        segments = [(f"{route}/{stream!r}", count) for stream, count in self.segments]
        try:
            if schema is not None and store.started:  # refuse any step before adding the first
                steps = steps._replace(
                    obs=conform("obs", steps.obs, schema.obs, (self.size,)),
                    action=conform("action", steps.action, schema.action, (self.size,)),
                    next_obs=conform("next_obs", steps.next_obs, schema.obs, (self.size,)),
                    extras=conform("", steps.extras, schema.extras, (self.size,)),
                )
            with store.warnings_muted():  # the writer has given them
                for stream, count in segments:
                    rows = slice(start, start := start + count)
                    writing.extend(store, steps.rows(rows), stream, self.next_known[rows])
        except Exception:
            for stream, _ in segments:  # or later steps would join across the gap
                store.cut(stream)
            raise


def read_steps(store: Store, ids: Ids) -> tuple[Steps, np.ndarray]:
    """These steps as a write takes them, and whether each one's next_obs is known."""
    assert store.schema is not None
    rows = store.read(ids, (*store.written_names, "next_known"))
    return Steps.from_fields(rows, store.schema.extras), rows["next_known"]


class IdLayout:
    """How a client's ids divide their bits, for a number of shards."""

    def __init__(self, shards: int) -> None:
        self.local_bits = _GENERATION_SHIFT - (shards - 1).bit_length()
        self.max_steps: int = 2**self.local_bits  # that one shard can ever be given

    def prefix(self, shard: int, generation: int) -> int:
        """The bits to set in a local id. Padding is -1, so they leave it as it is."""
        return generation << _GENERATION_SHIFT | shard << self.local_bits

    def split(self, ids: Ids) -> tuple[Ids, Ids, Ids]:
        """Each id's shard, generation and local id."""
        shards = (ids & (2**_GENERATION_SHIFT - 1)) >> self.local_bits
        return shards, ids >> _GENERATION_SHIFT, ids & (self.max_steps - 1)


def with_prefix(rows: Fields, prefix: int) -> Fields:
    """A shard's rows, with the client's ids in place of its local ones."""
    names = [n for n in ("id", "step_id", "episode") if n in rows and rows[n].dtype == INT64]
    return {**rows, **{name: rows[name] | prefix for name in names}}


def merge_rows(by_key: Mapping[int, Fields], keys: Ids, ragged: bool) -> Fields:
    """One batch, whose row i is the next row of by_key[keys[i]]. Keys without rows are skipped."""
    places = np.full(max(int(keys.max()), *by_key) + 1, -1)
    places[list(by_key)] = range(len(by_key))
    order = places[keys]
    order, parts = order[order >= 0], list(by_key.values())
    parts = padded_alike(parts) if ragged else parts
    merged, complete = interleave(parts, order)
    if complete:
        return merged
    shapes = [{(name, leaf.shape[1:]) for name, leaf in named_leaves(part)} for part in parts]
    if differing := set.union(*shapes) - set.intersection(*shapes):
        raise InputError(
            f"the shards differ in the field {min(differing)[0]!r}; every writer must write the "
            "same fields, with the same shapes"
        )
    return Merger(("a shard",) * len(parts)).merge(parts, order)
