"""Chooses whole episodes, and copies them to another store."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaybank._arguments import seed_sequence, whole_number
from replaybank._batch import Batch
from replaybank._callbacks import call_back
from replaybank._casting import Ids, as_ids, as_numbers, require_shape
from replaybank._errors import InputError, InputTypeError
from replaybank._store import writing
from replaybank._store.chunks import in_chunks
from replaybank._store.episodes import EpisodeIndex, step_ids
from replaybank._store.reading import written_names
from replaybank._store.store import Store


class Passing(NamedTuple):
    """The first ids of the episodes that a `where` function accepted."""

    starts: Ids


def episode_positions(indices: Any, held: int) -> Ids:
    """Indices into `buffer.episodes`, as for a list; all of them for None."""
    if indices is None or isinstance(indices, slice):
        return np.arange(held)[slice(None) if indices is None else indices]
    positions = as_ids(indices, "indices").reshape(-1)
    for position in positions[(positions >= held) | (positions < -held)]:
        raise InputError(f"indices has {position}, but the buffer holds {held} whole episodes")
    return positions % max(held, 1)


def passing_starts(
    store: Store,
    index: EpisodeIndex,
    read: Callable[[Ids], Batch],
    indices: Any,
    where: Callable[[Batch], Any],
) -> Passing:
    """Asks `where` of each episode with the lock free, so some may be evicted meanwhile."""
    starts, lengths = index.current()
    passing = []
    for position in episode_positions(indices, len(starts)):
        with store.ring:
            if starts[position] < store.ring.first_id:
                continue
            episode = read(step_ids(store, int(starts[position]), int(lengths[position])))
        verdict = call_back("where", where, episode)
        if np.size(verdict) != 1:
            raise InputError("the where function must give one True or False for an episode")
        passing += [starts[position]] * bool(verdict)
    return Passing(np.array(passing, np.int64))


def choose_episodes(starts: Ids, count: Any, indices: Any, where: Any, seed: Any) -> Ids:
    """Positions among `starts`, the first ids of the whole episodes."""
    held = len(starts)
    positions = episode_positions(None if isinstance(where, Passing) else indices, held)
    if isinstance(where, Passing):
        positions = np.searchsorted(starts, where.starts[np.isin(where.starts, starts)])
    elif where is not None:
        mask = require_shape("where", as_numbers("where", where), (held,))
        if mask.dtype != bool:
            raise InputTypeError("where must be a function, or a mask with an entry an episode")
        positions = positions[mask[positions]]
    wanted = 1 if count is None else whole_number("count", count)
    if wanted > len(positions):
        raise InputError(
            f"{len(positions)} of the buffer's {held} whole episodes qualify, "
            f"but the subset needs {wanted}"
        )
    if count is None:
        return positions
    rng = np.random.default_rng(seed_sequence(seed))
    return positions[np.sort(rng.choice(len(positions), wanted, replace=False))]


def copy_episodes(source: Store, starts: Ids, lengths: Ids, target: Store) -> None:
    """With their streams' names and their annotations. The caller holds the source's lock."""
    assert source.schema is not None
    names = (*written_names(source), "next_known", "stream")
    copies = {
        name: target.new_annotation(name, own.specs) for name, own in source.annotations.items()
    }
    with target.mistakes_muted():
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            for chunk in in_chunks(source, step_ids(source, start, length), names):
                steps = writing.Steps.from_fields(chunk, source.schema.extras)
                new_ids = writing.extend(target, steps, chunk["stream"][0], chunk["next_known"])
                for name, copy in copies.items():
                    covered = source.annotations[name].covers(chunk["id"])
                    copy.write(
                        new_ids[covered], source.annotations[name].read(chunk["id"][covered])
                    )
    for name, copy in copies.items():
        target.set_annotation(name, copy)
