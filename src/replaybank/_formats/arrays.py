"""Named arrays, whatever holds them, read a range of rows at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import FormatError, InputError, ReplayError
from replaybank._native import same_rows
from replaybank._nested import Fields, Nested, children, dotted, leaves, map_leaves
from replaybank._store.schema import MOST_NESTING

OPEN_IT_YOURSELF = "open it yourself and pass load a dict of arrays"


class Array(Protocol):
    """Numbers. Ranges mostly come in order, and may overlap the last one by a row.

    One that holds a file or a cache has a method `release`, after which it can still be read.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Unreadable:
    """Stands for a member that cannot be stored."""

    reason: str  # follows the member's name

    def refusal(self, name: str) -> FormatError:
        """For a member that cannot be done without."""
        return FormatError(
            f"{name!r} {self.reason}; name another array with columns=, or {OPEN_IT_YOURSELF}"
        )


class Unparsed(Unreadable):
    """Text, decimals or uneven cells, which a table's reader can still take one at a time."""


@dataclass(frozen=True)
class Encoded(Unreadable):
    """Strings of bytes, which a format that knows them for images can decode."""

    rows: Array


@contextmanager
def reporting_damage(signs: tuple[type[Exception], ...], what: str) -> Iterator[None]:
    """Turns what a library raises on a bad file into a FormatError."""
    try:
        yield
    except ReplayError:
        raise
    except signs as error:
        cause = str(error).partition("\n")[0]
        raise FormatError(f"{what} is damaged or cut off ({cause}); fetch it again") from error


def arrays_of_dict(data: Mapping[Any, Any]) -> Fields:
    def convert(name: str, value: Any, depth: int) -> Nested:
        pairs = children(value)
        if pairs is None:
            try:
                return as_numbers(name, value)
            except InputError:
                return Unreadable("is not a rectangular array of numbers")
        if depth > MOST_NESTING:
            raise FormatError(f"it is nested more than {MOST_NESTING} deep")
        members = {key: convert(dotted(name, key), child, depth + 1) for key, child in pairs}
        return tuple(members.values()) if isinstance(value, tuple) else members

    def member(key: Any) -> Nested:
        try:
            value = data[key]
        except ValueError:  # what np.load's own mapping raises
            return Unreadable("holds pickled objects, which are never loaded")
        return convert(str(key), value, 1)

    return {str(key): member(key) for key in data}


def nest_by_slashes(members: Mapping[str, Any]) -> Fields:
    """{"a/b": x} as {"a": {"b": x}}."""
    root: Fields = {}
    for name, member in members.items():
        *groups, last = name.split("/")
        if len(groups) > MOST_NESTING:
            raise FormatError(f"{name!r} is nested more than {MOST_NESTING} deep")
        node = root
        for group in groups:
            node = node.setdefault(group, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise FormatError(f"the name {name!r} clashes with another member's")
        node[last] = member
    return root


def with_tuples(node: Nested) -> Nested:
    """Files have no tuples, so Minari's way of naming their members stands for one anywhere."""
    if not isinstance(node, dict):
        return node
    members = {key: with_tuples(child) for key, child in node.items()}
    names = [f"_index_{index}" for index in range(len(members))]
    return tuple(map(members.get, names)) if names and members.keys() == set(names) else members


def rows_equal(left: Nested, right: Nested) -> np.ndarray:
    """Row by row and byte for byte, as the store compares. The leaves must be contiguous."""
    equal = np.ones(len(leaves(left)[0]), bool)
    for a, b in zip(leaves(left), leaves(right), strict=True):
        equal &= same_rows(a, b)
    return equal


def rows_of(values: Nested, rows: slice | np.ndarray) -> Nested:
    return map_leaves(lambda leaf: leaf[rows], values)


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def release(array: Any) -> None:
    """Lets go of whatever file or cache is behind it."""
    getattr(getattr(array, "source", array), "release", bool)()


def shape_of(member: Any) -> tuple[int, ...]:
    """Empty for groups and for whatever cannot be read."""
    return getattr(member, "shape", ())
