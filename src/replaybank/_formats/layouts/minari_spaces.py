"""Gives Minari's stored values the nesting and shapes that its descriptions of spaces have."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Encoded, View, shape_of
from replaybank._formats.containers.files import MOST_AXES, beyond_limits
from replaybank._formats.containers.images import decoded, starts_with_image
from replaybank._formats.containers.metadata import is_count, parse_json
from replaybank._nested import Nested, dotted
from replaybank._store.schema import MOST_NESTING

_UINT8 = np.dtype(np.uint8)


def space_in(metadata: Mapping[str, Any], key: str) -> Nested:
    """Nested dicts of shapes, a tuple's members under their numbers. None where it is not known."""
    text = metadata.get(f"{key}_space")
    return None if text is None else _shapes(parse_json(f"its {key} space", text), 0)


def _shapes(space: Any, depth: int) -> Nested:
    if not isinstance(space, dict) or depth > MOST_NESTING:
        return None
    members, kind = space.get("subspaces"), space.get("type")
    if isinstance(members, dict):
        return {key: _shapes(member, depth + 1) for key, member in members.items()}
    if isinstance(members, list):
        return {f"_index_{i}": _shapes(member, depth + 1) for i, member in enumerate(members)}
    sizes: Any = space.get(
        "n" if kind == "MultiBinary" else "shape", [] if kind == "Discrete" else None
    )
    if kind == "MultiDiscrete":
        sizes, values = [], space.get("nvec")
        while isinstance(values, list) and values:
            sizes, values = [*sizes, len(values)], values[0]
    sizes = [sizes] if is_count(sizes) else sizes
    fits = isinstance(sizes, list) and len(sizes) < MOST_AXES and all(map(is_count, sizes))
    return tuple(sizes) if fits else None


def shaped_by_space(name: str, member: Nested, space: Nested) -> Nested:
    if isinstance(member, dict):
        parts = space if isinstance(space, dict) else {}
        # Arrow calls a tuple's members "0", "1"...
        named = {k if f"_index_{k}" not in parts else f"_index_{k}": v for k, v in member.items()}
        order = [key for key in parts if key in named] + [key for key in named if key not in parts]
        return {k: shaped_by_space(dotted(name, k), named[k], parts.get(k)) for k in order}
    shape = space if isinstance(space, tuple) else None
    if isinstance(member, Encoded) or _is_equally_long_images(member, shape):
        refusal = shape and beyond_limits((1, *shape), _UINT8, 0)
        like = None if shape is None or refusal else np.broadcast_to(_UINT8.type(0), shape)
        return refusal or decoded(
            name, member.rows if isinstance(member, Encoded) else member, like
        )
    return member if shape is None else _reshaped(name, member, shape)


def with_time_axis(action: Nested, space: Nested) -> Nested:
    """Version 0.5.0 stores the only action of a one-step episode bare."""
    if isinstance(action, dict) and isinstance(space, dict):
        return {key: with_time_axis(own, space.get(key)) for key, own in action.items()}
    if getattr(action, "shape", None) != space or space is None:
        return action
    return (action[:] if space else action)[None]


def shaped_by_fields(member: Nested, field: Any) -> Nested:
    """Arrow's infos are flattened too, and each field notes its own shape."""
    if isinstance(member, dict):
        fields = {inner.name: inner for inner in getattr(field.type, "storage_type", field.type)}
        return {key: shaped_by_fields(own, fields[key]) for key, own in member.items()}
    noted = (field.metadata or {}).get(b"shape")
    sizes = [] if not noted else noted.split(b",")
    if (
        noted is None
        or len(sizes) >= MOST_AXES
        or not all(s.isdigit() and len(s) < 10 for s in sizes)
    ):
        return member
    return _reshaped(field.name, member, tuple(map(int, sizes)))


def _is_equally_long_images(member: Any, shape: tuple[int, ...] | None) -> bool:
    """HDF5 keeps JPEGs that happen to be equally long as a plain matrix."""
    if (
        len(shape_of(member)) != 2
        or member.dtype != _UINT8
        or (shape is not None and len(shape) < 2)
    ):
        return False
    return member.shape[1] > 100 and starts_with_image(member)


def _reshaped(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """Only what was flattened; otherwise the values know their shape better than the metadata."""
    if len(shape_of(array)) != 2 or array.shape[1:] == shape:
        return array
    if array.shape[1] != math.prod(shape):
        if len(shape) < 2:
            return array
        raise FormatError(
            f"{name!r} has {array.shape[1]:,} values a row, which cannot have the shape {shape} "
            "that the metadata gives; fetch it again"
        )
    return View(array, 0, array.shape[0], lambda rows: rows.reshape(len(rows), *shape))
