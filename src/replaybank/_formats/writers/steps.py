"""What an export reads from its buffers: the fields that all have, and the steps by episode.

The caller holds the buffers' locks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from replaybank._casting import INT64, Ids, cast
from replaybank._errors import InputError
from replaybank._formats.arrays import rows_of
from replaybank._formats.load import progress_bar
from replaybank._native import End
from replaybank._nested import (
    Fields,
    Nested,
    children,
    dotted,
    find_path,
    get_at,
    leaves,
    map_leaves,
    named_leaves,
)
from replaybank._store.schema import Spec
from replaybank._store.store import Store

_UNKNOWN_FINALS = (End.TRUNCATED_NEXT_UNKNOWN, End.TERMINATED_NEXT_UNKNOWN)
# The writers hold several copies of a piece. With fewer rows, videos would be sought too often.
_PIECE_BYTES, _FEWEST_ROWS = 4 << 20, 32
_Steps: TypeAlias = Ids | range  # a range takes no memory


@dataclass(frozen=True)
class OutputArray:
    """One array of a file: where a Batch has it, and the form in which it is written."""

    path: tuple[Any, ...]
    spec: Spec

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def as_next_obs(self) -> "OutputArray":
        """The same part of `next_obs`, for a part of `obs`."""
        return OutputArray(("next_obs", *self.path[1:]), self.spec)

    def values(self, chunk: Fields) -> np.ndarray:
        values = get_at(chunk, self.path)
        if values.dtype.kind == "c" and self.spec.dtype.kind != "c":
            values = np.stack([values.real, values.imag], axis=-1)
        # On Windows and macOS longdouble equals float64, so no cast would change its type.
        return cast(self.name, values, self.spec.dtype).view(self.spec.dtype)


EPISODE = OutputArray(("episode",), Spec((), INT64))


class ExportedSteps:
    """The steps to write. `lengths`, `terminated` and `final_known` have an entry an episode.

    With `drop_unknown`, a truncated episode whose final observation is unknown loses its last
    step, whose observation becomes the final one. What else is lost is added to `losses`.
    """

    def __init__(
        self, stores: Sequence[Store], drop_unknown: bool, progress: bool, losses: list[str]
    ) -> None:
        self._progress = progress
        ids, *by_episode = zip(*map(_by_episode, stores), strict=True)
        held, ends, partial = map(np.concatenate, by_episode)
        _note_partial_episodes(ends, partial, losses)
        dropped = (ends == End.TRUNCATED_NEXT_UNKNOWN) & drop_unknown
        self._parts = list(zip(stores, ids, strict=True))
        if dropped.any():
            wanted = np.ones(held.sum(), bool)
            wanted[np.cumsum(held)[dropped] - 1] = False
            masks = np.split(wanted, np.cumsum(list(map(len, ids)))[:-1])
            pairs = zip(self._parts, masks, strict=True)
            self._parts = [(store, _picked(own, np.flatnonzero(m))) for (store, own), m in pairs]
        left = held > dropped
        self.dropped, self.count = int(dropped.sum()), int(held.sum() - dropped.sum())
        self.lengths: Ids = (held - dropped)[left]
        self.terminated = np.isin(ends, (End.TERMINATED, End.TERMINATED_NEXT_UNKNOWN))[left]
        self.final_known = (~np.isin(ends, _UNKNOWN_FINALS) | dropped)[left]
        if self.count == 0:
            raise InputError("no step has a known successor, so none is left to export")

    def firsts(self) -> Iterator[tuple[Store, Ids]]:
        """Each store, and the id of the first step written of each of its episodes."""
        return self._at(np.cumsum(self.lengths) - self.lengths)

    def finals(self, columns: Nested) -> Iterator[tuple[Ids, Nested]]:
        """Some episodes whose final observations are known, and the values at their last steps."""
        episodes, done = np.flatnonzero(self.final_known), 0
        for store, ids in self._at(np.cumsum(self.lengths)[episodes] - 1):
            for chunk in _pieces(store, ids, _field_names(store, leaves(columns))):
                yield episodes[done : done + len(chunk["id"])], _values(columns, chunk)
                done += len(chunk["id"])

    def by_episode(self, columns: Fields) -> Iterator[tuple[int, Fields]]:
        """The values in pieces that each lie in one episode, with its number."""
        for numbers, chunk in self.read((EPISODE, columns)):
            starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
                yield int(numbers[start]), rows_of(chunk, slice(start, stop))

    def read(self, columns: Nested) -> Iterator[Nested]:
        """Nested OutputArrays' values, for a few megabytes of steps at a time."""
        stops, done = np.cumsum(self.lengths), 0
        with progress_bar("writing", self.count) as advance:
            for store, ids in self._parts:
                names = _field_names(store, leaves(columns))
                for chunk in _pieces(store, ids, names):
                    rows = np.arange(done, done + len(chunk["id"]))
                    episode = np.searchsorted(stops, rows, "right")
                    last = rows + 1 == stops[episode]
                    chunk.update(episode=episode, truncated=last & ~self.terminated[episode])
                    done += len(rows)
                    yield _values(columns, chunk)
                    if self._progress:
                        advance(len(rows))

    def _at(self, rows: Ids) -> Iterator[tuple[Store, Ids]]:
        """Each store, and its ids among these ascending rows of the file."""
        done = 0
        for store, ids in self._parts:
            low, high = np.searchsorted(rows, [done, done + len(ids)])
            yield store, _picked(ids, rows[low:high] - done)
            done += len(ids)


def _picked(ids: _Steps, rows: Ids) -> Ids:
    return ids.start + rows if isinstance(ids, range) else ids[rows]


def _pieces(store: Store, ids: _Steps, names: list[str]) -> Iterator[Fields]:
    size = max(_FEWEST_ROWS, _PIECE_BYTES // store.step_bytes)
    for start in range(0, len(ids), size):
        rows = np.arange(start, min(start + size, len(ids)), dtype=np.int64)
        yield from store.chunks(_picked(ids, rows), store.history, names)


def _field_specs(store: Store) -> Fields:
    """The nested Specs of what a buffer has, apart from rewards and flags."""
    assert store.schema is not None
    return {**store.schema.stored, **{name: kept.specs for name, kept in store.annotations.items()}}


def _by_episode(store: Store) -> tuple[_Steps, Ids, Ids, np.ndarray]:
    """The ids in that order, then each episode's steps held, End, and whether its start is gone."""
    ids: _Steps = range(store.first_id, store.next_id)
    table = store.episode_table()

    def serials() -> Iterator[Ids]:
        return (chunk["episode"] for chunk in _pieces(store, ids, ["episode"]))

    order = np.argsort(table.serial)
    order = order[table.held[order] > 0]
    held, latest = table.held[order], 0
    for some in serials():  # a file's steps are in order already, and sorting takes memory
        if (np.diff(some, prepend=latest) < 0).any():
            ids = _picked(ids, np.argsort(np.concatenate(list(serials())), kind="stable"))
            break
        latest = some[-1]
    return ids, held, table.end[order], held < table.length[order]


def _note_partial_episodes(ends: Ids, partial: np.ndarray, losses: list[str]) -> None:
    if still_open := np.count_nonzero(ends == End.OPEN):
        losses.append(
            f"{still_open:,} of {len(ends):,} episodes are still open, and were written as "
            "truncated; to leave them out, export buffer.subset()"
        )
    if partial.any():
        losses.append(
            f"{partial.sum():,} of {len(ends):,} episodes have had their first steps evicted, and "
            "were written as if they began later; to leave them out, export buffer.subset()"
        )


def _field_names(store: Store, columns: list[OutputArray]) -> list[str]:
    """The fields to read: a lone leaf alone, unless dots in keys make its name ambiguous."""
    specs = _field_specs(store)
    if len(columns) == 1:
        (lone,) = columns
        if find_path({**specs, "next_obs": specs["obs"]}, lone.name) == lone.path:
            return [lone.name]
    return list(dict.fromkeys(column.path[0] for column in columns))


def _values(columns: Nested, chunk: Fields) -> Nested:
    return map_leaves(lambda column: column.values(chunk), columns)


def common_fields(stores: Mapping[str, Store], losses: list[str]) -> Fields:
    """The Specs of the fields that every step has. `stores` are keyed by names for messages."""
    complete = {source: _complete_fields(store, losses) for source, store in stores.items()}
    fields: Fields = _merged("", complete, losses)
    return fields


def _complete_fields(store: Store, losses: list[str]) -> Fields:
    specs, complete = _field_specs(store), {}
    for name, field in specs.items():
        if name in store.annotations and name not in store.annotations_of(store.held_ids()):
            losses.append(f"skipped the annotation {name!r}, which some steps lack; annotate again")
        elif find_path({"next_obs": specs["obs"], **specs}, name) != (name,):
            losses.append(f"skipped {name!r}, whose name also stands for a part of another field")
        else:
            complete[name] = field
    return complete


def _merged(name: str, nodes: dict[str, Nested], losses: list[str], whole: bool = False) -> Nested:
    """The Specs that hold each source's `nodes`. A `whole` field cannot lose a member."""
    (first_source, first), *others = nodes.items()
    for source, node in others:
        if _structure(node, whole) != _structure(first, whole):
            raise InputError(
                f"cannot merge: {name} has {_described(first)} in {first_source}, but "
                f"{_described(node)} in {source}. Choose fields that agree with --fields or "
                "--columns, or convert them apart"
            )
    if isinstance(first, Spec):
        return widest(name, list(nodes.values()), losses)
    members = {source: dict(children(node) or ()) for source, node in nodes.items()}
    kept = {}
    for key in dict.fromkeys(key for group in members.values() for key in group):
        lacking = next((source for source, group in members.items() if key not in group), None)
        if lacking is None:
            alike = {source: group[key] for source, group in members.items()}
            is_part = not name and key in ("obs", "action")
            kept[key] = _merged(dotted(name, key), alike, losses, whole or is_part)
        else:
            losses.append(f"skipped {dotted(name, key)!r}, which {lacking} does not have")
    return tuple(kept.values()) if isinstance(first, tuple) else kept


def _structure(node: Nested, whole: bool) -> object:
    """What sources must agree in."""
    if isinstance(node, Spec):
        return node.shape
    if isinstance(node, tuple):
        return len(node)
    return set(node) if whole else None


def _described(node: Nested) -> str:
    if isinstance(node, Spec):
        return f"shape {node.shape}"
    if isinstance(node, tuple):
        return f"{len(node)} members"
    return f"the keys {[name for name, _ in named_leaves(node)]}"


def widest(name: str, specs: list[Spec], losses: list[str]) -> Spec:
    """The Spec that holds the values of all these, which have one shape."""
    dtypes = list(dict.fromkeys(spec.dtype for spec in specs))
    dtype = np.result_type(*dtypes)
    if len(dtypes) > 1:
        found = " and ".join(map(str, dtypes))
        losses.append(f"{name} is {found} in different sources, and was written as {dtype}")
    return Spec(specs[0].shape, dtype)
