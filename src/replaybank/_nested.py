"""Nested dicts and tuples of leaves, the form that observations, actions and extras take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Nested: TypeAlias = Any
Fields: TypeAlias = dict[str, Nested]


def is_mapping(node: Nested) -> bool:
    """Whether it is a Mapping, or acts as one without being an array, as Tianshou's Batch does."""
    kind = type(node)
    return isinstance(node, Mapping) or (hasattr(kind, "items") and not hasattr(kind, "__array__"))


def children(node: Nested) -> Iterator[tuple[Any, Nested]] | None:
    """The (key, child) pairs of a dict or tuple; None for a leaf."""
    if type(node) is np.ndarray:  # the usual case, and the Mapping test is slow
        return None
    if is_mapping(node):
        pairs: Iterator[tuple[Any, Nested]] = iter(node.items())
        return pairs
    return enumerate(node) if isinstance(node, tuple) else None


def named_leaves(node: Nested, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted name, in order."""
    pairs = children(node)
    if pairs is None:
        yield name, node
        return
    for key, child in pairs:
        yield from named_leaves(child, dotted(name, key))


def leaves(node: Nested) -> list[Any]:
    return [leaf for _, leaf in named_leaves(node)]


def leaf_paths(node: Nested) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf, in order."""
    if (pairs := children(node)) is None:
        return [()]
    return [(key, *rest) for key, child in pairs for rest in leaf_paths(child)]


def dotted(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def map_leaves(function: Callable[..., Any], node: Nested, *alike: Nested) -> Nested:
    """Apply `function` to each leaf, together with its counterparts in `alike`."""
    if isinstance(node, dict):
        return {
            key: map_leaves(function, child, *[other[key] for other in alike])
            for key, child in node.items()
        }
    if isinstance(node, tuple):
        return tuple(map_leaves(function, *group) for group in zip(node, *alike, strict=True))
    return function(node, *alike)


def map_named(function: Callable[[str, Any], Any], node: Nested, name: str = "") -> Nested:
    """Apply `function` to each leaf's dotted name and value. Any mapping becomes a dict."""
    pairs = children(node)
    if pairs is None:
        return function(name, node)
    mapped = {key: map_named(function, child, dotted(name, key)) for key, child in pairs}
    return tuple(mapped.values()) if isinstance(node, tuple) else mapped


def find_path(node: Nested, name: str) -> tuple[Any, ...] | None:
    """The keys that a dotted name stands for, or None. Keys may hold dots themselves."""
    for key, child in children(node) or ():
        if name == str(key):
            return (key,)
        if name.startswith(f"{key}."):
            rest = find_path(child, name.removeprefix(f"{key}."))
            if rest is not None:
                return (key, *rest)
    return None


def get_at(node: Nested, path: tuple[Any, ...]) -> Nested:
    for key in path:
        node = node[key]
    return node


def with_value_at(node: Nested, path: tuple[Any, ...], value: Nested) -> Nested:
    """A copy of `node` with one place set, sharing everything else. Missing dicts are made."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(node, tuple):
        return (*node[:key], with_value_at(node[key], rest, value), *node[key + 1 :])
    return {**node, key: with_value_at(node.get(key, {}), rest, value)}


def take_rows(nesting: Nested, values: Nested, places: Any) -> Nested:
    """These rows of the leaves that `nesting` has; for None, all rows and no copy."""
    if isinstance(nesting, dict):
        return {key: take_rows(child, values[key], places) for key, child in nesting.items()}
    if isinstance(nesting, tuple):
        return tuple(take_rows(child, values[i], places) for i, child in enumerate(nesting))
    return values if places is None else values.take(places, axis=0)
