"""A sampler's `where=`, and keeping a selection in step with the fields that it depends on."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import Selection
from replaybank._nested import Fields, find_path, get_at
from replaybank._sampling.selectors import Masses, Rule, Selector, require_field_name
from replaybank._store.annotations import Annotation
from replaybank._store.changes import REPLACED
from replaybank._store.labels import TABLE_FIELDS, Label, as_text_or_numbers
from replaybank._store.schema import Spec
from replaybank._store.store import Store

_FEW_IDS, _IDS_AT_ONCE = 256, 1 << 16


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


def absence(store: Store, part: Filter) -> str:
    """The end of a message about a filter, if the buffer has no field of its name."""
    if isinstance(part, Selector) or find_path(_specs(store), part.name):
        return ""
    if part.name in TABLE_FIELDS:
        return f": {part.name!r} is in the episode table only; give it to a label of another name"
    names = [*(store.schema.extras if store.schema else ()), *store.annotations, *store.labels]
    return f": the buffer has no {part.name!r}" + (f", only {', '.join(names)}" if names else "")


def _specs(store: Store) -> Fields:
    return {name: column.specs for name, column in store.columns.items()}


class _Test:
    """A filter on a field, for one version of the store's fields."""

    def __init__(self, store: Store, part: Present) -> None:
        self.name, columns, specs = part.name, store.columns, _specs(store)
        path = find_path(specs, part.name) or ()
        self.column, self._path = columns[path[0]] if path else None, path
        self._wanted = None
        if path and isinstance(part, Among):
            self._wanted = _as_stored(part, get_at(specs, path))
            self._fetch = store.reader([part.name]).fetch

    def passes(self, ids: Ids) -> np.ndarray:
        if not isinstance(column := self.column, Annotation):
            if column is None or self._wanted is None:
                return np.full(len(ids), column is not None)
            return self._matches(get_at(self._fetch(ids, ids), self._path))
        slots, owners = column.keys(ids)
        passes = column.slots.have(slots, owners)
        if self._wanted is not None:
            values = get_at(column.slots.values, self._path[1:])
            of_id: Any = ...
            if len(ids) > _FEW_IDS:  # an episode's steps have one slot, and text is slow to compare
                slots, of_id = np.unique(slots, return_inverse=True)
            passes &= self._matches(values.take(slots, axis=0, mode="clip"))[of_id]
        return passes

    def _matches(self, values: np.ndarray) -> np.ndarray:
        wanted: Any = self._wanted
        matches: np.ndarray = values == wanted if len(wanted) == 1 else np.isin(values, wanted)
        return matches.reshape(-1)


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
        in_files = self._store.storage.folder is not None

        def call(*arguments: Any) -> Any:
            with lock:
                if in_files:
                    self._require_no_hidden_update()
                if (now := progress()) != self._seen:
                    self._catch_up(*now)
                    self._seen = now
                return method(*arguments)

        setattr(self, name, call)
        return call

    def _require_no_hidden_update(self) -> None:
        store = self._store
        if store.updated_by_parent and any(part.name not in store.labels for part in self._parts):
            raise InputError(
                "where= and Weighted cannot follow the updates that a forked process's parent has "
                "made to a buffer with directory=; give it shared=True"
            )

    def _catch_up(self, history: int, next_id: int, changes: int) -> None:
        store, selection = self._store, self._selection
        if self._first_scores and (first := selection.first_unseen()) < next_id:
            ids = np.arange(first, next_id, dtype=np.int64)
            selection.update(ids, self._first_scores(store, ids), True)
        if not self._parts:
            return
        if self._tests_version != store.version:
            self._tests = [_Test(store, part) for part in self._parts]
            self._tests_version = store.version
        seen_history, first_new, seen_changes = self._seen
        if history != seen_history:
            first_new = 0
        elif changes != seen_changes:
            if (changed := self._changed(seen_changes)) is None:
                first_new = 0
            else:
                changed = changed[(changed >= store.first_id) & (changed < first_new)]
                for start in range(0, len(changed), _IDS_AT_ONCE):
                    self._test(changed[start : start + _IDS_AT_ONCE])
        for start in range(max(first_new, store.first_id), next_id, _IDS_AT_ONCE):
            self._test(np.arange(start, min(start + _IDS_AT_ONCE, next_id), dtype=np.int64))

    def _test(self, ids: Ids) -> None:
        passes = self._tests[0].passes(ids)
        for test in self._tests[1:]:
            passes &= test.passes(ids)
        if self._weights and len(passing := ids[passes]):
            self._selection.update(passing, self._weights(self._store, passing), True)
        self._selection.filter(ids, passes)

    def _changed(self, count: int) -> Ids | None:
        """The steps that the changes from that count on may bear on; None if that could be any."""
        store, found = self._store, []
        for test in self._tests:
            if (ids := store.changes.since(count, test.name)) is None:
                return None
            if (ids == REPLACED).any():  # those that failed before can pass only by a new value
                found.append(self._selection.passing())
            ids = ids[(ids >= store.first_id) & (ids < store.next_id)]
            if isinstance(test.column, Label):
                ids = store.episode_ids(np.unique(store.episode_extents(ids)[0]))
            found.append(ids)
        return np.concatenate(found)
