"""A buffer's finished episodes, as a sequence."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import overload

import numpy as np

from replaybank._batch import Batch
from replaybank._casting import Ids
from replaybank._errors import InputTypeError, ReplayError
from replaybank._native import Gather, Source, follow
from replaybank._store.store import End, Store


class EpisodeIndexError(ReplayError, IndexError):
    """There is no episode at that position."""


class EpisodeIndex:
    """The first ids and lengths of the finished episodes held whole, redone only after a write."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._state: tuple[int, ...] = ()
        self._starts = self._lengths = np.empty(0, np.int64)

    def current(self) -> tuple[Ids, Ids]:
        ring = self._store.ring
        with ring:
            state = (ring.first_id, ring.next_id, ring.cuts, self._store.version)
            if state != self._state:
                table = self._store.episode_table()
                whole = np.flatnonzero((table.end != End.OPEN) & (table.held == table.length))
                whole = whole[np.argsort(table.oldest_id[whole])]
                self._starts, self._lengths = table.oldest_id[whole], table.length[whole]
                self._state = state
            return self._starts, self._lengths


def step_ids(store: Store, start: int, length: int) -> Ids:
    ids: Ids = follow(store.ring, np.array([start], np.int64), length, False)[0][0]
    return ids


def extent_reader(store: Store) -> Callable[[Ids], tuple[Ids, Ids]]:
    """A function from steps to their episodes' oldest held ids and lengths."""
    sources = (Source.EPISODE_START, Source.EPISODE_LENGTH)
    gather = Gather(store.ring, [(source, 0, np.empty(0, np.int64)) for source in sources], (0, 1))
    return lambda ids: gather.run(ids, ids)


class Episodes(Sequence[Batch]):
    """A live view: it follows the buffer, and reads an episode only when asked for it."""

    def __init__(self, store: Store, index: EpisodeIndex, read: Callable[[Ids], Batch]) -> None:
        self._store, self._index, self._read = store, index, read

    def __len__(self) -> int:
        return self._store.ring.whole_episodes

    @overload
    def __getitem__(self, position: int) -> Batch: ...
    @overload
    def __getitem__(self, position: slice) -> list[Batch]: ...
    def __getitem__(self, position: int | slice) -> Batch | list[Batch]:
        with self._store.ring:
            starts, lengths = self._index.current()
            if isinstance(position, slice):
                return list(map(self._episode, starts[position], lengths[position]))
            if not hasattr(position, "__index__"):
                raise InputTypeError(f"episodes are picked by an int or a slice, not {position!r}")
            at = operator.index(position)
            if not -len(starts) <= at < len(starts):
                raise EpisodeIndexError(f"no episode {at}; the buffer holds {len(starts)} whole")
            return self._episode(starts[at], lengths[at])

    def __iter__(self) -> Iterator[Batch]:
        """The episodes held when iteration began, less any that are evicted on the way."""
        for start, length in zip(*self._index.current(), strict=True):
            with self._store.ring:
                if start < self._store.ring.first_id:
                    continue
                episode = self._episode(start, length)
            yield episode

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"

    def _episode(self, start: int, length: int) -> Batch:
        return self._read(step_ids(self._store, int(start), int(length)))
