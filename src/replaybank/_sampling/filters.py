"""A sampler's `where=`, and keeping a selection in step with the fields that it depends on."""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import Selection
from replaybank._nested import find_path, get_at
from replaybank._sampling.selectors import Masses, Rule, Selector, require_field_name
from replaybank._store.changes import REPLACED
from replaybank._store.labels import Label, as_text_or_numbers
from replaybank._store.schema import Spec
from replaybank._store.store import Store

_IDS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Present:
    """The steps that have a field."""

    name: str


@dataclass(frozen=True)
class Has(Present):
    """For `where=`: the steps that have this annotation, or whose episode has this label."""

    def __post_init__(self) -> None:
        require_field_name("where", self.name)


@dataclass(frozen=True, repr=False)
class Among(Present):
    """`{name: values}` in `where=`. Samplers' pickles name this class."""

    values: tuple[Any, ...]

    def __repr__(self) -> str:
        shown = repr(self.values[0] if len(self.values) == 1 else list(self.values))
        return f"{{{self.name!r}: {shown if len(shown) <= 80 else shown[:80] + '...'}}}"


Filter: TypeAlias = Present | Selector


def filters_of(where: Any) -> tuple[Filter, ...]:
    """A caller's `where=` as the filters that must all hold."""
    if where is None:
        return ()
    if isinstance(where, list | tuple):
        return tuple(part for member in where for part in filters_of(member))
    if isinstance(where, str):
        where = {where: True}
    if isinstance(where, Mapping):
        return tuple(_among(name, values) for name, values in where.items())
    if isinstance(where, Present) or (isinstance(where, Selector) and where._masses() is None):
        return (where,)
    if isinstance(where, type) and issubclass(where, Has | Selector):
        raise InputTypeError(f"where must be an instance: write {where.__name__}(...)")
    raise InputTypeError(
        "where takes {name: value}, a name, Has, Initial, Recent, Earliest or a list of those, not "
        f"{type(where).__name__}. For a mask or a function, store it with annotate or label first"
    )


def _among(name: Any, values: Any) -> Among:
    require_field_name("where", name)
    role = f"where's value of {name!r}"
    array = as_text_or_numbers(role, list(values) if isinstance(values, Set) else values)
    if array.ndim > 1 or array.dtype.kind == "c" or (array != array).any():
        raise InputError(f"{role} must be a real number, a flag, a string or a list of them")
    return Among(name, tuple(np.unique(array).tolist()))


def rule_of(rule: Rule, where: tuple[Filter, ...]) -> Rule:
    """The rule, made stricter by the filters that go by a step's time or age."""
    for part in where:
        if isinstance(part, Selector):
            rule = part._filter(rule)
    return rule


def follow(
    store: Store, selection: Selection, where: tuple[Filter, ...], masses: Masses | None
) -> Selection:
    """The selection, or one that first brings it up to date with the fields in every call."""
    tests = [part for part in where if not isinstance(part, Selector)]
    if masses and masses.follows:
        tests.append(Present(masses.follows))
    if not tests and not (masses and masses.scores):
        return selection
    return cast(Selection, _Follower(store, selection, tests, masses))


def why_none_pass(store: Store, part: Filter) -> str:
    """The end of a message about a filter that excludes every step."""
    if isinstance(part, Selector) or _Test(store, part).column is not None:
        return ""
    names = [*(store.schema.extras if store.schema else ()), *store.annotations, *store.labels]
    return f": the buffer has no {part.name!r}" + (f", only {', '.join(names)}" if names else "")


class _Test:
    """A filter on a field, for one version of the store's fields."""

    def __init__(self, store: Store, part: Present) -> None:
        self.name, columns = part.name, store.columns
        specs = {name: column.specs for name, column in columns.items()}
        path = find_path(specs, part.name) or ()
        self.column, self._path = columns[path[0]] if path else None, path
        self._wanted = None
        if path and isinstance(part, Among):
            self._wanted = _as_stored(part, get_at(specs, path))
            self._fetch = store.reader([part.name]).fetch

    def passing(self, ids: Ids) -> Ids:
        """The places in `ids` of those that pass."""
        if self.column is None:
            return ids[:0]
        covered = self.column.covers(ids)
        places = np.arange(len(ids)) if covered is None else covered.nonzero()[0]
        if self._wanted is None:
            return places
        ids = ids[places]
        of_id: Any = slice(None)
        if isinstance(self.column, Label) and len(ids) > 1:  # compare once for each episode
            records = self.column.keys(ids)[0]
            _, firsts, of_id = np.unique(records, return_index=True, return_inverse=True)
            ids = ids[firsts]
        values = get_at(self._fetch(ids, ids), self._path).reshape(len(ids))
        is_one = len(self._wanted) == 1
        matches = values == self._wanted[0] if is_one else np.isin(values, self._wanted)
        return places.compress(matches[of_id])


def _as_stored(part: Among, spec: Any) -> np.ndarray:
    """The values that a filter asks for, rounded as the field's are."""
    if not isinstance(spec, Spec) or spec.shape not in ((), (1,)):
        raise InputError(
            f"where={part} needs one value for each step or episode, but {part.name!r} has several"
        )
    wanted = np.array(part.values) if part.values else np.empty(0, spec.dtype)
    if (wanted.dtype.kind == "U") != (spec.dtype.kind == "U"):
        held = "text" if spec.dtype.kind == "U" else "numbers"
        raise InputTypeError(f"where={part} can match nothing, since {part.name!r} holds {held}")
    with np.errstate(over="ignore"):
        return wanted.astype(spec.dtype) if spec.dtype.kind == "f" else wanted


class _Follower:
    """A Selection whose every method first tests and scores the steps that are new or changed."""

    def __init__(
        self, store: Store, selection: Selection, parts: list[Present], masses: Masses | None
    ) -> None:
        self._store, self._selection, self._parts = store, selection, parts
        self._weights = masses.scores if masses and masses.follows else None
        self._first_scores = masses.scores if masses and not masses.follows else None
        self._seen = (-1, 0, 0)  # the store's progress
        self._tests: list[_Test] = []
        self._tests_version = -1

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, lock, progress = (
            getattr(self._selection, name),
            self._store.lock,
            self._store.progress,
        )

        def call(*arguments: Any) -> Any:
            with lock:
                if (now := progress()) != self._seen:
                    self._catch_up()
                    self._seen = now
                return method(*arguments)

        setattr(self, name, call)
        return call

    def _catch_up(self) -> None:
        store, selection = self._store, self._selection
        if self._first_scores and selection.first_unseen() < store.next_id:
            ids = np.arange(selection.first_unseen(), store.next_id, dtype=np.int64)
            selection.update(ids, self._first_scores(store, ids), True)
        if not self._parts:
            return
        if self._tests_version != store.version:
            self._tests = [_Test(store, part) for part in self._parts]
            self._tests_version = store.version
        for ids in self._unsettled():
            places = self._tests[0].passing(ids)
            for test in self._tests[1:]:
                places = places[test.passing(ids[places])]
            if self._weights and len(places):
                selection.update(ids[places], self._weights(store, ids[places]), True)
            passes = np.zeros(len(ids), bool)
            passes[places] = True
            selection.filter(ids, passes)

    def _unsettled(self) -> Iterator[Ids]:
        """The steps that are new, or whose fields may have changed, a part at a time."""
        store, (history, first_new, _) = self._store, self._seen
        changed = self._changed() if history == store.history else None
        if changed is None:
            first_new = 0
        else:
            for start in range(0, len(changed), _IDS_AT_ONCE):
                yield changed[start : start + _IDS_AT_ONCE]
        for start in range(max(first_new, store.first_id), store.next_id, _IDS_AT_ONCE):
            yield np.arange(start, min(start + _IDS_AT_ONCE, store.next_id), dtype=np.int64)

    def _changed(self) -> Ids | None:
        """The steps seen before whose fields may have changed; None if that could be any."""
        store, (_, first_new, count) = self._store, self._seen
        found = [np.empty(0, np.int64)]
        for test in self._tests if count != store.changes.count[0] else ():
            if (ids := store.changes.since(count, test.name)) is None:
                return None
            if (ids == REPLACED).any():  # those that failed before can pass only by a new value
                found.append(self._selection.passing())
            ids = ids[(ids >= store.first_id) & (ids < store.next_id)]
            if isinstance(test.column, Label):
                ids = store.episode_ids(np.unique(store.episode_extents(ids)[0]))
            found.append(ids)
        changed = np.concatenate(found)
        return changed[(changed >= store.first_id) & (changed < first_new)]
