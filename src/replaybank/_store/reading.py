"""Reads a fixed choice of fields for any ids."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replaybank._casting import BOOL, FLOAT32, INT64, Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import Gather, Source
from replaybank._nested import Fields, find_path, get_at, map_leaves, take_rows, with_value_at
from replaybank._store.schema import STEP_FIELDS, Spec
from replaybank._store.store import Store


class _Output:
    """A leaf of the result, and where the ring finds it."""

    def __init__(self, source: Source, spec: Spec, field: int = 0) -> None:
        self.description = (source, field, spec.no_rows())


_SCALARS = {
    "reward": _Output(Source.REWARD, Spec((), FLOAT32)),
    "terminated": _Output(Source.TERMINATED, Spec((), BOOL)),
    "truncated": _Output(Source.TRUNCATED, Spec((), BOOL)),
    "next_known": _Output(Source.NEXT_KNOWN, Spec((), BOOL)),
    "episode": _Output(Source.EPISODE, Spec((), INT64)),
    "t": _Output(Source.TIME, Spec((), INT64)),
    "stream": _Output(Source.STREAM, Spec((), INT64)),
}


class Reader:
    """Valid while `store.version` stays the same.

    `read(firsts, lasts)` takes the ids of each row's first and last step, in any shape, with -1
    for rows of zeros. `next_obs`, `next_action`, `next_known` and the flags are the last step's;
    everything else is the first's.
    """

    def __init__(self, store: Store, names: Iterable[str], next_action: bool = False) -> None:
        names = tuple(names)
        self.nesting = _choose(_outputs(store), names)
        if next_action:
            self.nesting["next_action"] = _leaf_outputs(store, "action", Source.NEXT_VALUE)
        descriptions: list[tuple[Source, int, np.ndarray]] = []

        def number(output: _Output) -> int:
            descriptions.append(output.description)
            return len(descriptions) - 1

        derived = {name: own for name, own in self.nesting.items() if name in store.annotations}
        in_ring = {name: own for name, own in self.nesting.items() if name not in derived}
        numbers = map_leaves(number, in_ring)
        gather = Gather(store.ring, descriptions, numbers)
        self.read: Callable[[Ids, Ids], Fields] = gather.run
        if derived or "stream" in in_ring:
            self.read = functools.partial(_read_beyond_ring, store, gather, derived)
        self._in_part = self.nesting.keys() - {*names, "next_action"}

    def pick(self, fields: Fields) -> Fields:
        """This reader's fields among those of one that reads more, without copying."""
        picked = {name: fields[name] for name in self.nesting}
        for name in self._in_part:
            picked[name] = take_rows(self.nesting[name], fields[name], None)
        return picked


def _read_beyond_ring(
    store: Store, gather: Gather, derived: Fields, firsts: Ids, lasts: Ids
) -> Fields:
    with store.ring:
        fields: Fields = gather.run(firsts, lasts)
        if "stream" in fields:
            fields["stream"] = store.streams.names(fields["stream"])
        for name, wanted in derived.items():
            fields[name] = take_rows(wanted, store.annotations[name].read(firsts), None)
    return fields


def field_names(fields: Any) -> tuple[str, ...] | None:
    """A caller's `fields=` argument. Every batch has `id`, so asking for it changes nothing."""
    if fields is None:
        return None
    names = (
        [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else list(fields)
    )
    if not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"fields must be a list of field names, not {fields!r}")
    return tuple(name for name in names if name != "id")


def written_names(store: Store) -> tuple[str, ...]:
    if store.schema is None:
        return ("reward", "terminated", "truncated")
    return (*STEP_FIELDS, *store.schema.extras)


def all_names(store: Store) -> tuple[str, ...]:
    """The fields that are read unless others are asked for."""
    return (*written_names(store), *store.annotations)


def _leaf_outputs(store: Store, name: str, source: Source) -> Any:
    assert store.schema is not None
    return map_leaves(
        lambda spec, number: _Output(source, spec, number),
        store.schema.stored[name],
        store.field_numbers[name],
    )


def _outputs(store: Store) -> Fields:
    if store.schema is None:
        return dict(_SCALARS)
    stored = {name: _leaf_outputs(store, name, Source.VALUE) for name in store.schema.stored}
    derived = {name: annotation.specs for name, annotation in store.annotations.items()}
    next_obs = _leaf_outputs(store, "obs", Source.NEXT_OBS)
    return {**stored, "next_obs": next_obs, **_SCALARS, **derived}


def _choose(available: Fields, names: Iterable[str]) -> Fields:
    chosen: Fields = {}
    for name in names:
        path = find_path(available, name)
        if path is None:
            raise InputError(f"the buffer has no field {name!r}; it has {', '.join(available)}")
        chosen = with_value_at(chosen, path, get_at(available, path))
    return chosen
