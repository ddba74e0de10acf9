"""The steps of one or more buffers, episode after episode. The caller holds the buffers' locks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._casting import Ids, cast
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, find_path, get_at, leaves, map_leaves
from replaybank._store.chunks import in_chunks
from replaybank._store.schema import Spec
from replaybank._store.store import End, Store

_BLIND_ENDS = (End.TRUNCATED_BLIND, End.TERMINATED_BLIND)


@dataclass(frozen=True)
class Column:
    """One array of a file: where a Batch has it, and the form in which it is written."""

    path: tuple[Any, ...]
    spec: Spec

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def values(self, chunk: Fields) -> np.ndarray:
        values = get_at(chunk, self.path)
        if values.dtype.kind == "c" and self.spec.dtype.kind != "c":
            values = np.stack([values.real, values.imag], axis=-1)
        return cast(self.name, values, self.spec.dtype)


class Steps:
    """`lengths`, `terminated` and `final_known` have an entry for each episode.

    With `drop_unknown`, a truncated episode whose final observation is unknown loses its last
    step, whose observation becomes the final one. What else is lost is added to `losses`.
    """

    def __init__(self, stores: Sequence[Store], drop_unknown: bool, losses: list[str]) -> None:
        ids, *by_episode = zip(*map(_by_episode, stores), strict=True)
        held, ends, beheaded = map(np.concatenate, by_episode)
        _note_partial_episodes(ends, beheaded, losses)
        dropped = (ends == End.TRUNCATED_BLIND) & drop_unknown
        wanted = np.ones(held.sum(), bool)
        wanted[np.cumsum(held)[dropped] - 1] = False
        masks = np.split(wanted, np.cumsum(list(map(len, ids)))[:-1])
        self._parts = [(s, own[mask]) for s, own, mask in zip(stores, ids, masks, strict=True)]
        left = held > dropped
        self.dropped, self.count = int(dropped.sum()), int(wanted.sum())
        self.lengths: Ids = (held - dropped)[left]
        self.terminated = np.isin(ends, (End.TERMINATED, End.TERMINATED_BLIND))[left]
        self.final_known = (~np.isin(ends, _BLIND_ENDS) | dropped)[left]
        if self.count == 0:
            raise InputError("no step has a known successor, so none is left to export")

    def read(self, columns: Nested) -> Iterator[Nested]:
        """Nested Columns' values, for a few megabytes of steps at a time."""
        stops, done = np.cumsum(self.lengths), 0
        for store, ids in self._parts:
            names = _field_names(store, leaves(columns))
            for chunk in in_chunks(store, ids, names):
                rows = np.arange(done, done + len(chunk["id"]))
                episode = np.searchsorted(stops, rows, "right")
                last = rows + 1 == stops[episode]
                chunk.update(episode=episode, truncated=last & ~self.terminated[episode])
                done += len(rows)
                yield _values(columns, chunk)


def field_specs(store: Store) -> Fields:
    """The nested Specs of what a buffer has, apart from rewards and flags."""
    assert store.schema is not None
    return {**store.schema.stored, **{name: own.specs for name, own in store.annotations.items()}}


def _by_episode(store: Store) -> tuple[Ids, Ids, Ids, np.ndarray]:
    """The ids in that order, then each episode's steps held, End, and whether its start is gone."""
    ids, table = store.ids(), store.episode_table()
    serials = np.concatenate([chunk["episode"] for chunk in in_chunks(store, ids, ["episode"])])
    order = np.argsort(table.serial)
    order = order[table.held[order] > 0]
    held = table.held[order]
    return (
        ids[np.argsort(serials, kind="stable")],
        held,
        table.end[order],
        held < table.length[order],
    )


def _note_partial_episodes(ends: Ids, beheaded: np.ndarray, losses: list[str]) -> None:
    if still_open := np.count_nonzero(ends == End.OPEN):
        losses.append(
            f"{still_open:,} of {len(ends):,} episodes are still open, and were written as "
            "truncated; to leave them out, export buffer.subset()"
        )
    if beheaded.any():
        losses.append(
            f"{beheaded.sum():,} of {len(ends):,} episodes have had their first steps evicted, and "
            "were written as if they began later; to leave them out, export buffer.subset()"
        )


def _field_names(store: Store, columns: list[Column]) -> list[str]:
    """A lone leaf is read without its siblings, unless dots in keys make its name ambiguous."""
    specs = field_specs(store)
    if len(columns) == 1:
        (lone,) = columns
        if find_path({**specs, "next_obs": specs["obs"]}, lone.name) == lone.path:
            return [lone.name]
    return list(dict.fromkeys(column.path[0] for column in columns))


def _values(columns: Nested, chunk: Fields) -> Nested:
    return map_leaves(lambda column: column.values(chunk), columns)
