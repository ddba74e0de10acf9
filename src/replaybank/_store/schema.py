"""The shapes, types and nesting of a buffer's fields."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import as_numbers, cast, require_shape
from replaybank._errors import InputError
from replaybank._nested import (
    Fields,
    Nested,
    children,
    dotted,
    is_mapping,
    leaves,
    map_leaves,
    map_named,
)

STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RESERVED_NAMES = frozenset(
    (
        *STEP_FIELDS,
        *("episode", "t", "stream", "next_known"),
        *("id", "weight", "source", "discount", "one_step", "next_action"),
        *("mask", "step_id", "relabeled"),
        *("size", "keys", "values", "items", "get", "to_torch", "to_jax"),
        *("streams", "where", "ids", "self"),
    )
)
MOST_NESTING = 16
_MOST_AXES = 16


@dataclass(frozen=True)
class Spec:
    """One step's value of one leaf."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def no_rows(self) -> np.ndarray:
        return np.empty((0, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@dataclass(frozen=True)
class Schema:
    """Nested Specs. Rewards and flags are the same in every buffer, and are not listed."""

    obs: Nested
    action: Nested
    extras: dict[str, Nested] = field(default_factory=dict)

    @property
    def stored(self) -> dict[str, Nested]:
        """The fields in the order in which their leaves are numbered."""
        return {"obs": self.obs, "action": self.action, **self.extras}

    @property
    def numbers(self) -> Fields:
        """Each leaf's number in the ring, nested like `stored`."""
        counter = itertools.count()
        numbers: Fields = map_leaves(lambda _: next(counter), self.stored)
        return numbers

    @property
    def step_bytes(self) -> int:
        return sum(spec.nbytes for spec in leaves(self.stored))

    def is_laid_out_as(self, other: "Schema | None") -> bool:
        """Whether the two are equal, and have their keys in the same order."""
        return other is not None and self == other and self.numbers == other.numbers


class Steps(NamedTuple):
    """The values of a write, in the order in which the ring takes them."""

    obs: Nested
    action: Nested
    reward: Any
    next_obs: Nested
    terminated: Any
    truncated: Any
    extras: Fields

    @classmethod
    def from_fields(cls, fields: Fields, extra_names: Iterable[str]) -> "Steps":
        extras = {name: fields[name] for name in extra_names}
        return cls._make((*(fields[name] for name in STEP_FIELDS), extras))

    def rows(self, picked: Any) -> "Steps":
        """The steps that a slice, indices or a mask pick from arrays."""
        return Steps(*map_leaves(lambda leaf: leaf[picked], tuple(self)))


def is_reserved(name: str) -> bool:
    return name in RESERVED_NAMES or name.startswith("_")


def require_free_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise InputError(f"a field's name must be a string, not {name!r}")
    if is_reserved(name):
        raise InputError(f"the field name {name!r} is reserved; choose another")


def infer_specs(name: str, value: Nested, leading_axes: int) -> Nested:
    """The Specs of a first value, which has `leading_axes` axes before each step's own."""
    require_plain_nesting(name, value)

    def infer(leaf_name: str, leaf: Any) -> Spec:
        array = as_numbers(leaf_name, leaf)
        if array.ndim > _MOST_AXES:
            raise InputError(f"{leaf_name} has {array.ndim} axes; the limit is {_MOST_AXES}")
        return Spec(array.shape[leading_axes:], array.dtype.newbyteorder("="))

    return map_named(infer, value, name)


def require_plain_nesting(name: str, value: Nested, depth_left: int = MOST_NESTING) -> None:
    for key, child in children(value) or ():
        if not isinstance(key, str | int):
            raise InputError(f"{name} has the key {key!r}; keys must be strings or ints")
        if depth_left == 0:
            raise InputError(f"{name} is nested more than {MOST_NESTING} deep")
        require_plain_nesting(dotted(name, key), child, depth_left - 1)


def conform(name: str, value: Nested, specs: Nested, leading: tuple[int, ...]) -> Nested:
    """`value` as exactly the arrays that `specs` describe, or an error naming the leaf."""
    if isinstance(specs, Spec):
        if is_mapping(value):
            raise InputError(f"{name} must be {specs}, not a dict")
        array = require_shape(name, as_numbers(name, value), leading + specs.shape)
        return cast(name, array, specs.dtype)
    if isinstance(specs, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(specs):
            raise InputError(f"{name} must be a tuple of {len(specs)} items")
        pairs = enumerate(zip(value, specs, strict=True))
        return tuple(conform(dotted(name, i), item, spec, leading) for i, (item, spec) in pairs)
    if not is_mapping(value):
        raise InputError(
            f"{name} must be a dict with keys {list(specs)}, not {type(value).__name__}"
        )
    value = dict(value.items())  # a TensorDict iterates over its rows
    _require_same_keys(name, value, specs)
    return {key: conform(dotted(name, key), value[key], specs[key], leading) for key in specs}


def _require_same_keys(name: str, given: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> None:
    fixed = f"{name} has keys" if name else "the first step fixed the extra fields as"
    for problem, keys, others in (("missing", wanted, given), ("unknown", given, wanted)):
        for key in keys:
            if key not in others:
                raise InputError(f"{problem} field {dotted(name, key)!r}; {fixed} {list(wanted)}")
