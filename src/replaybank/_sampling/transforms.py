"""A sampler's `transform=`: functions applied to finished rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replaybank._callbacks import call_back
from replaybank._casting import as_numbers
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Fields, Nested, find_path, get_at, leaves, map_named, with_value_at

# A field's function also serves these, unless they are given one of their own.
_COVERS = {
    "obs": ("next_obs", "one_step.next_obs"),
    "next_obs": ("one_step.next_obs",),
    "action": ("next_action",),
    "reward": ("one_step.reward",),
}
_ONE_A_STEP = ("reward", "discount", "terminated", "truncated")
_NOT_DATA = ("id", "step_id", "weight")


class Transforms:
    """The functions of `transform=`, each matched with the fields that it serves."""

    def __init__(self, functions: Mapping[str, Callable[[Any], Any]]) -> None:
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in functions.items()
        ):
            raise InputTypeError("transform must be a dict from field names to functions")
        if refused := functions.keys() & _NOT_DATA:
            raise InputError(f"{min(refused)!r} cannot be transformed")
        self._given = dict(functions)
        # By target: the name under which its function was given. Later entries take precedence.
        self._givers: dict[str, str] = {}
        for name in sorted(functions, key=lambda name: name.startswith("next_obs")):
            field, dot, rest = name.partition(".")
            self._givers.update({twin + dot + rest: name for twin in _COVERS.get(field, ())})
        self._givers.update({name: name for name in functions})

    def touches(self, field: str) -> bool:
        return any(field in (target, target.partition(".")[0]) for target in self._givers)

    def apply(self, fields: Fields) -> Fields:
        unused = set(self._given)
        for target, name in self._givers.items():
            path = (target,) if target in fields else find_path(fields, target)
            if path is not None:
                unused.discard(name)
                given = get_at(fields, path)
                result = call_back(f"{name!r} transform", self._given[name], given)
                rows = _as_rows(name, result, len(fields["id"]))
                _check_against(name, path[-1], given, rows)
                fields = with_value_at(fields, path, rows)
        if unused:
            raise InputError(
                f"transform names {min(unused)!r}, but the batch has {', '.join(fields)}"
            )
        return fields


def _as_rows(name: str, result: Nested, rows: int) -> Nested:
    def check(leaf_name: str, leaf: Any) -> np.ndarray:
        label = f"the transform of {leaf_name!r}"
        array = as_numbers(label, leaf)
        if array.shape[:1] != (rows,):
            raise InputError(f"{label} must keep the {rows} rows, but gave shape {array.shape}")
        return array.copy()  # the function may use the same array again

    return map_named(check, result, name)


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
