"""A buffer's finished episodes: listing them, choosing among them, and copying them."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from replaybank._arguments import instance_of, seed_sequence, whole_number
from replaybank._batch import Batch
from replaybank._callbacks import call_back
from replaybank._casting import Ids, as_flags, as_ids, as_numbers, require_shape
from replaybank._errors import InputError, InputTypeError, ReplayError
from replaybank._native import adopt
from replaybank._nested import Fields, Nested, map_named, named_leaves
from replaybank._store.labels import TABLE_FIELDS, label
from replaybank._store.schema import STEP_FIELDS, Steps, is_reserved
from replaybank._store.store import Store
from replaybank._store.writing import copy_in

_CHOOSE_BY_FUNCTION = "list the episodes again with the writers paused, or choose with a function"
_STREAM_OF_COPIES = "added episodes"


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
            else:
                starts = self._start_at(position, held)
            fetched = [_episode(store, start) for start in starts]
        episodes = [adopt(store.decoded(steps)) for steps in fetched]
        return episodes if isinstance(position, slice) else episodes[0]

    def _start_at(self, position: Any, held: int) -> Ids:
        if not hasattr(position, "__index__") or np.ndim(position):
            raise InputTypeError(f"episodes are picked by an int or a slice, not {position!r}")
        at = operator.index(position)
        if not -held <= at < held:
            raise EpisodeIndexError(f"no episode {at}; the buffer holds {held} whole")
        if at == 0:  # as a loop over positions begins
            self._store.episode_alignment.note(held)
        return self._store.episode_starts(np.array([at % held], np.int64))

    def __iter__(self) -> Iterator[Batch]:
        """The episodes held when iteration began, less any that are evicted on the way."""
        store = self._store
        with store.lock:
            starts = store.episode_starts(episode_positions(store, None))
            history = store.episode_alignment.note(len(starts)).history
        for _, episode in _still_held(store, history, starts):
            yield adopt(store.decoded(episode))

    def table(self) -> Batch:
        """A row for each episode, with the labels that all of them have. It reads no observation.

        The other fields are `first_id`, `length`, `reward_sum` and `terminated`.
        """
        store = self._store
        with store.lock:
            fields: Fields = dict(zip(TABLE_FIELDS, store.ring.summarize_episodes(), strict=True))
            firsts = fields["first_id"]
            for name, column in store.labels.items():
                if column.slots.have(*(keys := column.keys(firsts))).all():
                    fields[name] = column.slots.take(keys[0])
            store.episode_alignment.mark(fields, store.episode_alignment.note(len(firsts)))
        return adopt(fields)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"


def _episode(store: Store, start: Any) -> Fields:
    """An episode's steps, for `Store.decoded` once the lock is free."""
    return store.read(store.episode_ids(start), references=True)


def _still_held(store: Store, history: int, starts: Ids) -> Iterator[tuple[int, Fields]]:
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
        given = adopt(store.cameras.on_demand(episode) if store.cameras else episode)
        verdict = call_back("where", where, given)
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
        if isinstance(where, Mapping | str):
            raise InputTypeError(
                "subset's where is a function or a mask, as in buffer.episodes.table().task == 'a'"
            )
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
    """Fill a new store with episodes and all that is known of them. It needs the source's lock."""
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
        for chunk in source.chunks(
            source.episode_ids(starts), source.history, names, bool(target.cameras)
        ):
            steps = Steps.from_fields(chunk, source.schema.extras)
            new_ids = target.next_id + np.arange(len(chunk["id"]), dtype=np.int64)
            episodes = serials[new_ids]
            target.replay(steps, chunk["next_known"], codes[episodes], episodes, chunk["t"])
            for name, column in source.annotations.items():
                covered, values = column.state(chunk["id"])
                target.update(new_ids if covered is None else new_ids[covered], {name: values})
        for name, column in source.labels.items():
            covered, values = column.state(starts)
            label(target, (lengths.cumsum() - lengths)[covered], {name: values})
    target.info = copy.deepcopy(source.info)


def add_episode(store: Store, episode: Any, extras: Fields) -> Ids:
    """Buffer.add_episode. It is one write that ends its episode, so no other can come between."""
    instance_of("episode", episode, Mapping, wanted="Batch along time, as from episode_of")
    if lacking := [name for name in STEP_FIELDS if name not in episode]:
        raise InputError(f"the episode has no {lacking[0]!r}; pass one as episode_of gives it")
    truncated = as_flags("truncated", episode["truncated"])
    if truncated.ndim != 1:
        raise InputError(f"an episode has one axis of time, but this has shape {truncated.shape}")
    if "mask" in episode and not as_flags("mask", episode["mask"]).all():
        raise InputError("this row has padding; pass episode_of(id) for one of its steps")
    for name, value in extras.items():
        if name in store.labels or isinstance(value, str):
            raise InputError(f"{name!r} is a label; give it with label(ids[0], {name}=...) after")
    rows = len(truncated)
    known = as_flags("next_known", episode.get("next_known", np.ones(rows, bool)))
    truncated = truncated | ~require_shape("next_known", known, (rows,))
    if "t" in episode:  # which shows a gap even if the observation is the same on both sides
        truncated[:-1] |= np.diff(require_shape("t", as_numbers("t", episode["t"]), (rows,))) != 1
    truncated[-1:] = True
    with store.lock:
        schema, annotations = store.schema, store.annotations
        if schema and store.started:
            specs = {**schema.extras, **{name: kept.specs for name, kept in annotations.items()}}
        else:  # this write fixes the extra fields
            specs = dict.fromkeys([*(name for name in episode if not is_reserved(name)), *extras])
        if unknown := [name for name in extras if name not in specs]:
            raise InputError(f"the buffer has no extra field {unknown[0]!r}; it has {list(specs)}")
        given = {name: _along_time(name, extras[name], specs[name], rows) for name in extras}
        given.update(episode, truncated=truncated)
        for name in ("obs", "next_obs") if schema else ():
            given[name] = _parts_in(schema and schema.obs, given[name])
        names = [name for name in specs if name not in annotations]
        if lacking := [name for name in names if name not in given]:
            raise InputError(
                f"the episode has no {lacking[0]!r}; fill it in, as in "
                f"add_episode(episode, {lacking[0]}=...)"
            )
        derived = {
            name: column.conform(given[name], (rows,))
            for name, column in annotations.items()
            if name in given
        }
        ids = copy_in(store, Steps.from_fields(given, names), _STREAM_OF_COPIES, known)
        store.update(ids, derived)
    return ids


def _along_time(name: str, value: Nested, specs: Nested, rows: int) -> Nested:
    """The value with a row for each step. One that has a single step's shape is repeated."""
    shapes = {} if specs is None else {key: spec.shape for key, spec in named_leaves(specs, name)}

    def repeated(leaf_name: str, leaf: Any) -> np.ndarray:
        array = as_numbers(leaf_name, leaf)
        shape = shapes.get(leaf_name)
        is_one = array.shape[:1] != (rows,) if shape is None else array.shape == shape
        return np.broadcast_to(array, (rows, *array.shape)) if is_one else array

    return map_named(repeated, value, name)


def _parts_in(specs: Nested, values: Nested) -> Nested:
    """The values, less the keys that the specs lack."""
    if not (isinstance(specs, dict) and isinstance(values, Mapping)):
        return values
    return {key: _parts_in(specs[key], value) for key, value in values.items() if key in specs}
