"""Joins the rows of a Mix's sources, settling the differences between their fields."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from replaybank._casting import FLOAT32, Ids
from replaybank._errors import InputError, warn
from replaybank._native import interleave
from replaybank._nested import Fields, Nested, children, dotted, map_leaves, map_named
from replaybank._sampling.source import Template

_PER_ROW = ("id", "weight", "relabeled")
_CURE = (
    "store it alike in the buffers, or make a Mix of Samplers that convert it with transform= or "
    "leave it out with fields="
)


def stand_in(template: Template, real: Fields) -> Fields:
    """A source's part of no rows. What it cannot tell of its own fields follows another's."""
    unknown = real.keys() - template.fields.keys() if template.unknown is None else template.unknown
    borrowed = {
        name: map_leaves(lambda leaf: leaf[:0], value)
        for name, value in real.items()
        if name in unknown or name == "weight"
    }
    return {**template.fields, **borrowed}


def fill_relabeled(parts: list[Fields]) -> None:
    """If any part has `relabeled`, give the others one that is all false."""
    lacking = [part for part in parts if "relabeled" not in part]
    if len(lacking) < len(parts):
        for part in lacking:
            part["relabeled"] = np.zeros(len(part["id"]), bool)


def padded_alike(parts: list[Fields], labels: Collection[str] = ()) -> list[Fields]:
    """Parts of whole episodes, each padded to the longest of all."""
    longest = max((part["mask"].shape[1] for part in parts if "mask" in part), default=0)

    def padded(name: str, leaf: np.ndarray) -> np.ndarray:
        if name in _PER_ROW or name in labels or leaf.ndim < 2 or leaf.shape[1] >= longest:
            return leaf
        wider = np.full((len(leaf), longest, *leaf.shape[2:]), -(name == "step_id"), leaf.dtype)
        wider[:, : leaf.shape[1]] = leaf
        return wider

    return [map_named(padded, part) for part in parts]


class Merger:
    """Merges parts, and warns once of each field that only some have."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._reported: set[str] = set()

    def merge(self, parts: list[Fields], sources: Ids) -> Fields:
        """Row i of the result is the next unused row of parts[sources[i]]."""
        merged, complete = interleave(parts, sources)
        if complete:
            return merged
        left_out: list[str] = []
        merged = self._merge_keys("", parts, sources, left_out, merged)
        if not self._reported.issuperset(left_out):
            self._reported.update(left_out)
            warn(
                f"not every source of this Mix has {', '.join(map(repr, left_out))}, so batches "
                "leave that out"
            )
        return merged

    def _merge_keys(
        self, name: str, parts: list[Any], sources: Ids, left_out: list[str], merged: Fields
    ) -> Fields:
        for key in {key: None for part in parts for key in part if key not in merged}:
            if all(key in part for part in parts):
                values = [part[key] for part in parts]
                merged[key] = self._merge_field(dotted(name, key), values, sources, left_out)
            else:
                left_out.append(dotted(name, key))
        return merged

    def _merge_field(
        self, name: str, values: list[Any], sources: Ids, left_out: list[str]
    ) -> Nested:
        if all(isinstance(value, Mapping) for value in values):
            return self._merge_keys(name, values, sources, left_out, {})
        if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
            items = [dict(enumerate(value)) for value in values]
            return tuple(self._merge_keys(name, items, sources, left_out, {}).values())
        if any(children(value) is not None for value in values):
            raise InputError(f"the sources of this Mix nest {name!r} differently; {_CURE}")
        if len({value.shape[1:] for value in values}) > 1:
            raise self._mismatch(name, "shape", [value.shape[1:] for value in values])
        dtype = self._common_dtype(name, [value.dtype for value in values])
        if dtype.kind in "OU":
            return np.concatenate(values, dtype=dtype)[
                np.argsort(np.argsort(sources, kind="stable"))
            ]
        alike = [{name: np.array(value, dtype, order="C")} for value in values]
        return interleave(alike, sources)[0][name]

    def _common_dtype(self, name: str, dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
        kinds = {dtype.kind for dtype in dtypes}
        if kinds == {"f"} and FLOAT32 in dtypes:
            return FLOAT32
        if "U" in kinds and len(kinds) > 1:
            raise self._mismatch(name, "dtype", dtypes)
        common = np.result_type(*dtypes)
        # Integers beside floats usually mean two scales, as with raw and normalised pixels.
        if len(kinds) > 1 and common.kind in "fc":
            raise self._mismatch(name, "dtype", dtypes)
        return common

    def _mismatch(self, name: str, what: str, found: list[Any]) -> InputError:
        each = " and ".join(
            f"{form} in {source!r}" for source, form in zip(self._names, found, strict=True)
        )
        return InputError(f"{name!r} has {what} {each}; {_CURE}")
