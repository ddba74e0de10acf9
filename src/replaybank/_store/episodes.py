"""A buffer's finished episodes: listing them, choosing among them, and copying them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from replaybank._arguments import seed_sequence, whole_number
from replaybank._batch import Batch, adopt
from replaybank._callbacks import call_back
from replaybank._casting import Ids, as_ids, as_numbers, require_shape
from replaybank._errors import InputError, InputTypeError, ReplayError
from replaybank._store.schema import Steps
from replaybank._store.store import Store
from replaybank._store.writing import copy_in

_CHOOSE_BY_FUNCTION = "list the episodes again with the writers paused, or choose with a function"


class EpisodeIndexError(ReplayError, IndexError):
    """There is no episode at that position."""


class Episodes(Sequence[Batch]):
    """Buffer.episodes. It follows the buffer, and reads an episode only when asked for it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return self._store.ring.whole_episodes

    @overload
    def __getitem__(self, position: int) -> Batch: ...
    @overload
    def __getitem__(self, position: slice) -> list[Batch]: ...
    def __getitem__(self, position: int | slice) -> Batch | list[Batch]:
        with self._store.lock:
            starts, lengths = self._store.whole_episodes()
            if isinstance(position, slice):
                self._store.episode_alignment.note(len(starts))
                return list(map(self._episode, starts[position], lengths[position]))
            if not hasattr(position, "__index__") or np.ndim(position):
                raise InputTypeError(f"episodes are picked by an int or a slice, not {position!r}")
            at = operator.index(position)
            if not -len(starts) <= at < len(starts):
                raise EpisodeIndexError(f"no episode {at}; the buffer holds {len(starts)} whole")
            if at == 0:  # as a loop over positions begins
                self._store.episode_alignment.note(len(starts))
            return self._episode(starts[at], lengths[at])

    def __iter__(self) -> Iterator[Batch]:
        """The episodes held when iteration began, less any that are evicted on the way."""
        with self._store.lock:
            starts, lengths = self._store.whole_episodes()
            history = self._store.episode_alignment.note(len(starts)).history
        for _, episode in _still_held(self._store, history, starts, lengths):
            yield episode

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"

    def _episode(self, start: Any, length: Any) -> Batch:
        return adopt(self._store.read(self._store.episode_ids(start, length)))


def _still_held(
    store: Store, history: int, starts: Ids, lengths: Ids
) -> Iterator[tuple[int, Batch]]:
    """Each of these episodes, with its first id, if it is whole when its turn comes."""
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        with store.lock:
            store.require_history(history)
            if start < store.first_id:
                continue
            episode = store.read(store.episode_ids(start, length))
        yield start, adopt(episode)


class Accepted(NamedTuple):
    """The first ids of the episodes that a `where` function accepted."""

    starts: Ids
    history: int


def episode_positions(store: Store, indices: Any) -> Ids:
    """A caller's indices into `buffer.episodes` as positions; all for None. It needs the lock."""
    held = store.ring.whole_episodes
    if indices is None or isinstance(indices, slice):
        return np.arange(held)[slice(None) if indices is None else indices]
    positions = as_ids(indices, "indices").reshape(-1)
    if (positions >= 0).any():
        store.episode_alignment.require_positions("indices", _CHOOSE_BY_FUNCTION)
    outside = positions[(positions >= held) | (positions < -held)]
    if len(outside):
        raise InputError(f"indices has {outside[0]}, but the buffer holds {held} whole episodes")
    return positions % max(held, 1)


def accepted_by(where: Callable[[Batch], Any], store: Store, indices: Any) -> Accepted:
    """The episodes that `where` accepts. It runs with the lock free, so some may be evicted."""
    with store.lock:
        history, (starts, lengths) = store.history, store.whole_episodes()
        positions, accepted = episode_positions(store, indices), []
    for start, episode in _still_held(store, history, starts[positions], lengths[positions]):
        verdict = call_back("where", where, episode)
        if np.prod(np.shape(verdict)) != 1:
            raise InputError("the where function must give one True or False for an episode")
        if verdict:
            accepted.append(start)
    return Accepted(np.array(accepted, np.int64), history)


def choose_episodes(
    store: Store, count: Any, indices: Any, where: Any, seed: Any
) -> tuple[Ids, Ids]:
    """The first ids and lengths of the episodes that Buffer.subset takes. It needs the lock."""
    starts, lengths = store.whole_episodes()
    held = len(starts)
    if isinstance(where, Accepted):
        store.require_history(where.history)
        positions = np.searchsorted(starts, where.starts[np.isin(where.starts, starts)])
    else:
        positions = episode_positions(store, indices)
        if where is not None:
            mask = require_shape("where", as_numbers("where", where), (held,))
            if mask.dtype != bool:
                raise InputTypeError("where must be a function, or a mask with an entry an episode")
            store.episode_alignment.require("the mask", mask, held, _CHOOSE_BY_FUNCTION)
            positions = positions[mask[positions]]
    wanted = 1 if count is None else whole_number("count", count)
    if wanted > len(positions):
        raise InputError(
            f"{len(positions)} of the buffer's {held} whole episodes qualify, "
            f"but the subset needs {wanted}"
        )
    if count is not None:
        rng = np.random.default_rng(seed_sequence(seed))
        positions = positions[np.sort(rng.choice(len(positions), wanted, replace=False))]
    return starts[positions], lengths[positions]


def copy_episodes(source: Store, starts: Ids, lengths: Ids, target: Store) -> None:
    """Copy episodes, with their streams and annotations. The caller holds the source's lock."""
    assert source.schema is not None
    names = (*source.written_names, "next_known", "stream")
    for name, column in source.annotations.items():
        target.set_annotation(name, target.new_annotation(name, column.specs))
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        for chunk in source.chunks(source.episode_ids(start, length), names):
            steps = Steps.from_fields(chunk, source.schema.extras)
            new_ids = copy_in(target, steps, chunk["stream"][0], chunk["next_known"])
            for name, column in source.annotations.items():
                covered, values = column.state(chunk["id"])
                target.update(new_ids if covered is None else new_ids[covered], {name: values})
