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
        store = self._store
        with store.lock:
            held = len(self)
            if isinstance(position, slice):
                store.episode_alignment.note(held)
                starts = store.episode_starts(episode_positions(store, position))
                return [_episode(store, start) for start in starts]
            if not hasattr(position, "__index__") or np.ndim(position):
                raise InputTypeError(f"episodes are picked by an int or a slice, not {position!r}")
            at = operator.index(position)
            if not -held <= at < held:
                raise EpisodeIndexError(f"no episode {at}; the buffer holds {held} whole")
            if at == 0:  # as a loop over positions begins
                store.episode_alignment.note(held)
            return _episode(store, store.episode_starts(np.array([at % held], np.int64)))

    def __iter__(self) -> Iterator[Batch]:
        """The episodes held when iteration began, less any that are evicted on the way."""
        store = self._store
        with store.lock:
            starts = store.episode_starts(episode_positions(store, None))
            history = store.episode_alignment.note(len(starts)).history
        for _, episode in _still_held(store, history, starts):
            yield episode

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"


def _episode(store: Store, start: Any) -> Batch:
    return adopt(store.read(store.episode_ids(start)))


def _still_held(store: Store, history: int, starts: Ids) -> Iterator[tuple[int, Batch]]:
    """Each of these episodes, with its first id, if it is whole when its turn comes."""
    for start in starts.tolist():
        with store.lock:
            store.require_history(history)
            if start < store.first_id:
                continue
            episode = _episode(store, start)
        yield start, episode


class Accepted(NamedTuple):
    """The first ids of the episodes that a `where` function accepted."""

    starts: Ids
    history: int


def episode_positions(store: Store, indices: Any) -> Ids:
    """A caller's indices into `buffer.episodes` as positions; all for None. It needs the lock."""
    held = store.ring.whole_episodes
    if indices is None or isinstance(indices, slice):
        return np.arange(*(indices or slice(None)).indices(held), dtype=np.int64)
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
        history, starts = store.history, store.episode_starts(episode_positions(store, indices))
    accepted = []
    for start, episode in _still_held(store, history, starts):
        verdict = call_back("where", where, episode)
        if np.prod(np.shape(verdict)) != 1:
            raise InputError("the where function must give one True or False for an episode")
        if verdict:
            accepted.append(start)
    return Accepted(np.array(accepted, np.int64), history)


def choose_episodes(store: Store, count: Any, indices: Any, where: Any, seed: Any) -> Ids:
    """The first ids of the episodes that Buffer.subset takes. It needs the lock."""
    held = store.ring.whole_episodes
    if isinstance(where, Accepted):
        store.require_history(where.history)
        starts: Ids = where.starts[where.starts >= store.first_id]
        return _drawn(starts, held, count, seed)
    positions = episode_positions(store, indices)
    if where is not None:
        mask = require_shape("where", as_numbers("where", where), (held,))
        if mask.dtype != bool:
            raise InputTypeError("where must be a function, or a mask with an entry an episode")
        store.episode_alignment.require("the mask", mask, held, _CHOOSE_BY_FUNCTION)
        positions = positions[mask[positions]]
    return store.episode_starts(_drawn(positions, held, count, seed))


def _drawn(qualified: Ids, held: int, count: Any, seed: Any) -> Ids:
    wanted = 1 if count is None else whole_number("count", count)
    if wanted > len(qualified):
        raise InputError(
            f"{len(qualified)} of the buffer's {held} whole episodes qualify, "
            f"but the subset needs {wanted}"
        )
    if count is None:
        return qualified
    rng = np.random.default_rng(seed_sequence(seed))
    return qualified[np.sort(rng.choice(len(qualified), wanted, replace=False))]


def copy_episodes(source: Store, starts: Ids, lengths: Ids, target: Store) -> None:
    """Fill a new store with episodes, their streams and annotations. It needs the source's lock."""
    assert source.schema is not None
    streams = source.read(starts, ["stream"])["stream"].tolist()
    serials = np.repeat(np.arange(len(starts), dtype=np.int64), lengths)
    with target.warnings_muted():
        target.define(source.schema)
        target.skip_to(0, len(starts))
        target.name_streams(streams)
        codes = np.array([target.streams.codes.get(name, name) for name in streams], np.int64)
        for name, column in source.annotations.items():
            target.set_annotation(name, target.new_annotation(name, column.specs))
        names = (*source.written_names, "next_known", "t")
        for chunk in source.chunks(source.episode_ids(starts), source.history, names):
            steps = Steps.from_fields(chunk, source.schema.extras)
            new_ids = target.next_id + np.arange(len(chunk["id"]), dtype=np.int64)
            episodes = serials[new_ids]
            target.replay(steps, chunk["next_known"], codes[episodes], episodes, chunk["t"])
            for name, column in source.annotations.items():
                covered, values = column.state(chunk["id"])
                target.update(new_ids if covered is None else new_ids[covered], {name: values})
