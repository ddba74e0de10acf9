"""The tree of named arrays that every container gives."""

from collections.abc import Mapping
from typing import Any

from replaybank._casting import as_numbers
from replaybank._errors import FormatError, InputError
from replaybank._formats.arrays import Unreadable
from replaybank._nested import Fields, Nested, children, dotted
from replaybank._store.schema import MOST_NESTING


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
