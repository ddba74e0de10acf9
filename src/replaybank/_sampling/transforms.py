"""A sampler's `transform=`: functions applied to finished rows."""

import re
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._batch import NEXT, Batch
from replaybank._callbacks import call_back
from replaybank._casting import as_numbers
from replaybank._errors import InputError, InputTypeError, warn
from replaybank._native import Rescaler, adopt, can_watch
from replaybank._nested import (
    Fields,
    Nested,
    find_path,
    get_at,
    is_mapping,
    leaf_paths,
    leaves,
    map_named,
    with_value_at,
)
from replaybank._store.schema import is_reserved
from replaybank._store.stats import terms_of

Transform: TypeAlias = Mapping[str, Callable[[Any], Any]] | Callable[[Batch], Mapping[str, Any]]

# A field's function also serves these, unless they are given one of their own.
_COVERS = {
    "obs": ("next_obs", "one_step.next_obs"),
    "next_obs": ("one_step.next_obs",),
    "action": ("next_action",),
    "reward": ("one_step.reward",),
}
# An extra field's function also serves the field of its name under these.
_EXTRAS_WITHIN = (NEXT, "one_step", f"one_step.{NEXT}")
_UNDER_NEXT = re.compile(r"^(one_step\.)?next(?=\.|$)")
_ONE_A_STEP = ("reward", "discount", "terminated", "truncated")
_NOT_DATA = ("id", "step_id", "weight")


_Step: TypeAlias = tuple[tuple[Any, ...], Any]  # as for a Rescaler


class _Work(NamedTuple):
    rescale: Callable[[Fields], bool]  # for the standard functions; false once it is out of date
    called: list[tuple[str, str]]  # the other targets, each with its function's name
    wanted: set[str]  # the other functions, which must each find a target


class Transforms:
    """A `transform=`: functions, each matched with the fields that it serves, or one of a Batch."""

    def __init__(self, transform: Transform) -> None:
        self._of_batch: Callable[[Batch], Any] | None = None
        self._warned: set[str] = set()
        functions: Any = transform
        if callable(transform) and not is_mapping(transform):
            self._of_batch, functions = transform, {}
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in functions.items()
        ):
            raise InputTypeError(
                "transform must be a dict from field names to functions, or a function of a Batch"
            )
        if refused := functions.keys() & _NOT_DATA:
            raise InputError(f"{min(refused)!r} cannot be transformed")
        self._given = dict(functions)
        # By target: the name under which its function was given. Later entries take precedence.
        self._givers: dict[str, str] = {}
        for name in sorted(functions, key=lambda name: name.startswith("next_obs")):
            self._givers.update(dict.fromkeys(_twins(name), name))
        self._givers.update({name: name for name in functions})
        for target in [target for target in self._givers if _internal(target) != target]:
            self._givers.pop(_internal(target), None)  # "next.legal" has a function of its own

    @property
    def may_add_fields(self) -> bool:
        return self._of_batch is not None

    def touches(self, field: str) -> bool:
        if self._of_batch is not None:
            return field not in _NOT_DATA
        targets = (*self._givers, *map(_internal, self._givers))
        return any(field in (target, target.partition(".")[0]) for target in targets)

    def sees(self, leaf: str) -> bool:
        """Whether a function is given the array of this dotted name."""
        return self._of_batch is not None or any(
            f"{leaf}.".startswith(f"{target}.") for target in self._givers
        )

    def require_names(self, fields: Fields) -> None:
        """Raise if a function would have nothing to do in rows with these fields."""
        used = {name for target, name in self._givers.items() if _path_of(fields, target)}
        if unused := self._given.keys() - used:
            raise _no_such_field(min(unused), fields)

    def call(self, work: _Work, fields: Fields) -> Fields:
        """The rows after the functions that are not standard."""
        if self._of_batch is not None:
            return self._apply_to_batch(self._of_batch, fields)
        _, called, wanted = work
        for target, name in called:
            if (path := _path_of(fields, target)) is not None:
                wanted = wanted - {name}
                result = call_back(f"{name!r} transform", self._given[name], get_at(fields, path))
                fields = _with_result(fields, name, path, result)
        if wanted:
            raise _no_such_field(min(wanted), fields)
        return fields

    def work_for(self, fields: Fields) -> _Work:
        watched, steps, called, wanted = {}, [], [], set(self._given)
        for target, name in self._givers.items():
            function, path = self._given[name], _path_of(fields, target)
            # What a function is given is not known beforehand if another has had its turn there.
            if sum(_overlap(_internal(target), _internal(other)) for other in self._givers) > 1:
                called.append((target, name))
            elif path and (
                known := call_back(f"{name!r} transform", _steps, function, fields, path)
            ):
                watched[id(function)] = known[0]
                steps += known[1]
                wanted.discard(name)
            elif path:
                called.append((target, name))
        return _Work(Rescaler(steps, tuple(watched.values())).apply, called, wanted)

    def _apply_to_batch(self, function: Callable[[Batch], Any], fields: Fields) -> Fields:
        # It gets dicts and ids of its own, so that only what it returns can replace ours.
        shown = map_named(lambda name, leaf: leaf.copy() if name in _NOT_DATA else leaf, fields)
        changed = call_back("transform", function, adopt(shown))
        if not is_mapping(changed) or not all(isinstance(name, str) for name, _ in changed.items()):
            raise InputTypeError(
                "the transform must return a dict from field names to their new values, "
                f"not {changed!r:.60}"
            )
        changed, given = dict(changed.items()), fields
        for name in sorted(changed, key=lambda name: "." in name):  # a field before its parts
            path = _path_of(fields, name)
            if name in _NOT_DATA:
                if path is None or not np.array_equal(changed[name], fields[name]):
                    raise InputError(f"{name!r} cannot be transformed")
            elif path is None and "." in name:
                raise _no_such_field(name, fields)
            elif path is None and is_reserved(name):
                raise InputError(f"the transform cannot add {name!r}, since that name is reserved")
            else:
                fields = _with_result(fields, name, path or (name,), changed[name])
        if "reward" not in changed and _has_nan(fields.get("reward", ())):  # changed in place
            raise InputError("the transform of 'reward' gave NaN")
        self._warn_of_twins(changed, given)
        return fields

    def _warn_of_twins(self, changed: Fields, fields: Fields) -> None:
        for name in changed.keys() - self._warned:
            for target in _twins(name):
                twin = _public(target)
                named = any(_overlap(twin, other) for other in changed)
                if not named and _path_of(fields, target):
                    self._warned.add(name)
                    warn(
                        f"the transform changes {name!r} but not {twin!r}. Return that too, even "
                        "if unchanged, or leave it out of the batch"
                    )


class Plan:
    """Transforms rows of one form, as worked out from the first of them."""

    def __init__(self, transforms: Transforms) -> None:
        self._transforms, self._work = transforms, _Work(lambda fields: False, [], set())
        self.whole: Callable[[Fields], bool] | None = None  # `rescale`, if there is no more to do

    def apply(self, fields: Fields) -> Fields:
        """The changed rows. It may change `fields` in place."""
        work = self._work
        while not work.rescale(fields):
            work = self._work = self._transforms.work_for(fields)
            is_whole = not (work.called or work.wanted or self._transforms.may_add_fields)
            self.whole = work.rescale if is_whole else None
        return self._transforms.call(work, fields)


def _steps(
    function: Any, fields: Fields, path: tuple[Any, ...]
) -> tuple[Nested, list[_Step]] | None:
    """For a cast or a normalisation, whose results need no checks: its statistics and its steps."""
    value = get_at(fields, path)
    paths = [(*path, *rest) for rest in leaf_paths(value)]
    if not all(type(get_at(fields, own[:-1])) is dict for own in paths):
        return None
    if not all(leaf.dtype.kind in "biuf" for leaf in leaves(value)):
        return None
    if isinstance(function, type) and issubclass(function, np.floating) and paths == [path]:
        return None, [(path, methodcaller("astype", function, copy=False))]
    if (found := terms_of(function, value)) is None:
        return None
    statistics, terms = found[0], leaves(found[1])
    if not (can_watch(statistics) and all(np.isfinite(own).all() for own in terms)):
        return None
    return statistics, list(zip(paths, terms, strict=True))


def _overlap(name: str, other: str) -> bool:
    """Whether they are the same, or one is a part of the other."""
    return f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.")


def _twins(name: str) -> list[str]:
    """The fields that hold the same kind of value as this one, which may be dotted."""
    field, dot, rest = name.partition(".")
    if not is_reserved(field):
        return [f"{outer}.{name}" for outer in _EXTRAS_WITHIN]
    return [twin + dot + rest for twin in _COVERS.get(field, ())]


def _internal(name: str) -> str:
    """The name by which rows have a part of `batch.next`; any other name as it is."""
    return _UNDER_NEXT.sub(rf"\1{NEXT}", name)


def _public(name: str) -> str:
    return ".".join("next" if key == NEXT else key for key in name.split("."))


def _path_of(fields: Fields, name: str) -> tuple[Any, ...] | None:
    if name in fields:
        return (name,)
    return find_path(fields, name) or (
        find_path(fields, _internal(name)) if NEXT in fields else None
    )


def _no_such_field(name: str, fields: Fields) -> InputError:
    names = ", ".join(map(_public, fields))
    return InputError(f"transform names {name!r}, but the batch has {names}")


def _with_result(fields: Fields, name: str, path: tuple[Any, ...], result: Nested) -> Fields:
    """A copy of `fields` with a function's result at `path`, once it has been checked."""
    if path[0] not in fields:
        rows = _as_rows(name, result, len(fields["id"]), takes_text=True)
        if _has_nan(rows) and not _has_nan(fields):
            raise InputError(f"the transform of {name!r} gave NaN")
        return {**fields, name: rows}
    given = get_at(fields, path)
    rows = _as_rows(name, result, len(fields["id"]), any(map(_is_text, leaves(given))))
    _check_against(name, path[-1], given, rows)
    changed: Fields = with_value_at(fields, path, rows)
    return changed


def _as_rows(name: str, result: Nested, rows: int, takes_text: bool) -> Nested:
    def check(leaf_name: str, leaf: Any) -> np.ndarray:
        label = f"the transform of {leaf_name!r}"
        array = np.asarray(leaf) if takes_text and _is_text(leaf) else as_numbers(label, leaf)
        if array.shape[:1] != (rows,):
            raise InputError(f"{label} must keep the {rows} rows, but gave shape {array.shape}")
        return array.copy()  # the function may use the same array again

    return map_named(check, result, name)


def _is_text(leaf: Any) -> bool:
    """Whether it is an array or a list of strings. Streams' names are objects, and may be ints."""
    if isinstance(leaf, list):
        return all(isinstance(item, str) for item in leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O":
        return all(isinstance(item, str | int) for item in leaf.flat)
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UT"


def _check_against(name: str, key: Any, given: Nested, result: Nested) -> None:
    if key in _ONE_A_STEP and np.shape(result) != np.shape(given):
        raise InputError(
            f"the transform of {name!r} must keep its shape {np.shape(given)}, "
            f"not give {np.shape(result)}"
        )
    # A function that works in place has changed `given` too, so a reward is judged by itself.
    if _has_nan(result) and (key == "reward" or not _has_nan(given)):
        raise InputError(f"the transform of {name!r} gave NaN")


def _has_nan(values: Nested) -> bool:
    return any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in leaves(values))
