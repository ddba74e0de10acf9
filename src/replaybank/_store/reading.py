"""Reads a fixed choice of fields for any ids."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replaybank._arguments import as_list
from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import Gather, Ring
from replaybank._nested import (
    Fields,
    Nested,
    find_path,
    get_at,
    leaves,
    named_leaves,
    take_rows,
    with_value_at,
)
from replaybank._store.cameras import Cameras
from replaybank._store.columns import Column, RingColumn
from replaybank._store.placement import ALONE, LARGE_BYTES, Placement, copy_with

OF_LAST_STEP = frozenset(("next_obs", "next_action", "next_known", "terminated", "truncated"))


class Reader:
    """Reads the named fields, dotted when nested, until the store's `version` changes.

    `fetch(firsts, lasts)` needs the lock. It takes the ids of each row's first and last step, in
    any shape, with -1 for a row of zeros. The fields in OF_LAST_STEP are the last step's, and all
    others the first's. `finish` completes its result, and needs no lock. Until then, frames that
    stay in their files are references.
    """

    def __init__(
        self,
        ring: Ring,
        columns: Mapping[str, Column],
        names: tuple[str, ...],
        cameras: Cameras | None = None,
    ) -> None:
        self.specs = _choose({name: column.specs for name, column in columns.items()}, names)
        self._in_part = self.specs.keys() - names
        chosen = [(columns[name], wanted) for name, wanted in self.specs.items()]
        described: list[Any] = []
        places = {
            column.name: column.outputs(wanted, described)
            for column, wanted in chosen
            if isinstance(column, RingColumn)
        }
        self._gather, self._into = Gather(ring, described, places), ALONE
        self._apart = [pair for pair in chosen if type(pair[0]).fetch is not RingColumn.fetch]
        self.fetch = self._with_others(self._gather.run)
        self.unfinished = [
            column for column, _ in chosen if type(column).finish is not Column.finish
        ]
        final = {n: at for n, at in places.items() if columns[n] not in self.unfinished}
        self._names = {at: name for name, at in named_leaves(final)}
        self._no_rows = [no_rows for *_, no_rows in described]
        # Keys may hold dots, and leaves of one name would be given one array.
        sizes = {name: spec.nbytes for name, spec in named_leaves(self.specs)}
        is_named = len(sizes) == len(leaves(self.specs))
        self.large = is_named and max(sizes.values(), default=0) >= LARGE_BYTES
        self.cameras = cameras if cameras and any(map(cameras.of, sizes)) else None

    def placing(self, into: Placement) -> "Reader":
        """A reader for one batch, whose large leaves are the arrays that `into` gives."""
        if not self.large:
            return self
        fetch = self._with_others(functools.partial(self._gather_into, into))
        return copy_with(self, fetch=fetch, _into=into)

    def finish(self, fetched: Fields, references: bool = False) -> Fields:
        """The values of the fields that were fetched; with `references`, no frame is decoded."""
        for column in self.unfinished:
            fetched[column.name] = column.finish(fetched[column.name], self._into)
        return fetched if references else self.decode(fetched)

    def decode(self, fields: Fields) -> Fields:
        """The fields with frames in place of references, in `one_step` too."""
        return self.cameras.decode(fields, self._into) if self.cameras else fields

    def pick(self, fields: Fields) -> Fields:
        """This reader's fields among those of one that reads more, without copying."""
        picked = {name: fields[name] for name in self.specs}
        for name in self._in_part:
            picked[name] = take_rows(self.specs[name], fields[name], None)
        return picked

    def _with_others(self, gather: Callable[[Ids, Ids], Fields]) -> Callable[[Ids, Ids], Fields]:
        return functools.partial(_fetch_with, self._apart, gather) if self._apart else gather

    def _gather_into(self, into: Placement, firsts: Ids, lasts: Ids) -> Fields:
        targets: list[Any] = [None] * len(self._no_rows)
        for at, name in self._names.items():
            shape, dtype = self._no_rows[at].shape[1:], self._no_rows[at].dtype
            if dtype.itemsize * math.prod(shape) >= LARGE_BYTES:
                targets[at] = into.array(name, firsts.shape + shape, dtype)
        fields: Fields = self._gather.run_into(firsts, lasts, targets)
        return fields


def field_names(fields: Any) -> tuple[str, ...] | None:
    """A caller's `fields=` as a tuple, without `id`, which every batch has."""
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else as_list(fields)
    if names is None or not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"fields must be a list of field names, not {fields!r}")
    return tuple(name for name in names if name != "id")


def _fetch_with(
    apart: list[tuple[Column, Nested]], gather: Callable[..., Fields], firsts: Ids, lasts: Ids
) -> Fields:
    fields = gather(firsts, lasts)
    for column, wanted in apart:
        fields[column.name] = take_rows(wanted, column.fetch(firsts), None)
    return fields


def _choose(available: Fields, names: Iterable[str]) -> Fields:
    chosen: Fields = {}
    for name in names:
        path = find_path(available, name)
        if path is None:
            raise InputError(f"the buffer has no field {name!r}; it has {', '.join(available)}")
        chosen = with_value_at(chosen, path, get_at(available, path))
    return chosen
