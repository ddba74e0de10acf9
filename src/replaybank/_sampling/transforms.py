"""A sampler's `transform=`: functions applied to finished rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replaybank._callbacks import call_back
from replaybank._casting import as_numbers
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Fields, Nested, find_path, get_at, map_named, with_value_at

# A field's function also serves these, unless they are given one of their own.
_COVERS = {
    "obs": ("next_obs", "one_step.next_obs"),
    "next_obs": ("one_step.next_obs",),
    "action": ("next_action",),
    "reward": ("one_step.reward",),
}
_NOT_DATA = ("id", "step_id", "weight")


class Transforms:
    def __init__(self, functions: Mapping[str, Callable[[Any], Any]]) -> None:
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in functions.items()
        ):
            raise InputTypeError("transform must be a dict from field names to functions")
        for name in functions.keys() & _NOT_DATA:
            raise InputError(f"{name!r} cannot be transformed")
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
                result = call_back(f"{name!r} transform", self._given[name], get_at(fields, path))
                fields = with_value_at(fields, path, _as_rows(name, result, len(fields["id"])))
        for name in unused:
            raise InputError(f"transform names {name!r}, but the batch has {', '.join(fields)}")
        return fields


def _as_rows(name: str, result: Nested, rows: int) -> Nested:
    def check(leaf_name: str, leaf: Any) -> np.ndarray:
        label = f"the transform of {leaf_name!r}"
        array = as_numbers(label, leaf)
        if array.shape[:1] != (rows,):
            raise InputError(f"{label} must keep the {rows} rows, but gave shape {array.shape}")
        return array if array.flags.c_contiguous and array.flags.writeable else array.copy()

    return map_named(check, result, name)
