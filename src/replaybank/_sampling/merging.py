"""Joins the rows of a Mix's sources, settling the differences between their fields."""

from collections.abc import Collection, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np

from replaybank._batch import NEXT
from replaybank._casting import FLOAT32, Ids
from replaybank._errors import InputError, warn
from replaybank._native import interleave
from replaybank._nested import Fields, Nested, children, dotted, map_leaves, map_named, named_leaves
from replaybank._sampling.source import Template
from replaybank._sampling.views import Episode, View
from replaybank._store.schema import Spec

_PER_ROW = ("id", "weight", "relabeled")
_CURE = (
    "store and view it alike in the sources, or make a Mix of Samplers that convert it with "
    "transform= or leave it out with fields="
)
_SHORTEST_SIDE = 32  # of an image, unless its dtype and channels show it to be one


def require_same_layout(views: Mapping[str, View]) -> None:
    """Raise if the views of a Mix's sources give one field different meanings."""
    layouts = {name: view._layout() for name, view in views.items()}
    for setting in dict.fromkeys(chain(*layouts.values())):
        values = {name: layout.get(setting) for name, layout in layouts.items()}
        if len(set(values.values())) > 1:
            raise InputError(
                f"the sources differ in {setting}, {values}, so their rows would not be alike"
            )
    lengths = {name: view.length for name, view in views.items() if isinstance(view, Episode)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the sources differ in the length of Episode, {lengths}")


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
    for marked in parts:
        if "relabeled" in marked:
            for part in parts:
                if "relabeled" not in part:
                    part["relabeled"] = np.zeros(len(part["id"]), bool)
            return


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
    """Merges parts, and warns once of each field that only some have.

    With `keeps_cameras` it refuses to leave out a camera. The first release allowed that, so only
    a Mix with a lazy source asks for it.
    """

    def __init__(self, names: tuple[str, ...], keeps_cameras: bool = False) -> None:
        self._names, self._keeps_cameras = names, keeps_cameras
        self._reported: set[str] = set()

    def merge(self, parts: list[Fields], sources: Ids) -> Fields:
        """Row i of the result is the next unused row of parts[sources[i]].

        A leaf that has been placed has its rows where they belong already.
        """
        merged, complete = interleave(parts, sources)
        if complete:
            return merged
        left_out: list[str] = []
        try:
            merged = self._merge_keys("", parts, sources, left_out, merged)
        except InputError:
            self._require_same_time_axis(parts)
            self._require_same_cameras(parts)
            raise
        if not self._reported.issuperset(left_out):
            if self._keeps_cameras:
                self._require_same_cameras(parts)
            self._reported.update(left_out)
            warn(
                f"not every source of this Mix has {', '.join(map(repr, left_out))}, so batches "
                "leave that out"
            )
        return merged

    def _require_same_time_axis(self, parts: list[Fields]) -> None:
        """Raise if the sources' views differ in their rows' length.

        It only explains a merge that failed, since a transform can make such rows alike.
        """
        axes = [part["step_id"].shape[1:] if "step_id" in part else () for part in parts]
        if len(set(axes)) > 1:
            rows = [f"sequences of length {axis[0]}" if axis else "transitions" for axis in axes]
            raise InputError(
                f"the views of this Mix give rows that cannot be joined: {self._each(rows)}. Give "
                "the Samplers the same view=, or assign one to mix.view"
            ) from None

    def _require_same_cameras(self, parts: list[Fields]) -> None:
        """Raise, naming the cure, if the sources' cameras differ in their names or shapes."""
        steps = [_observed(part) for part in parts]
        cameras = [[name for name, step in own.items() if _is_image(step)] for own in steps]
        for name in dict.fromkeys(chain(*cameras)):
            if not all(name in own for own in steps):
                field = name.partition(".")[0]
                has = [
                    ", ".join(repr(n) for n in own if n.startswith(field)) or "none"
                    for own in cameras
                ]
                raise InputError(
                    f"the sources of this Mix have different cameras: {self._each(has)}. Keep "
                    "the common ones with fields=, or give them the same names with "
                    'load(..., columns={"obs.NAME": ...})'
                ) from None
            if len(set(shapes := [own[name].shape for own in steps])) > 1:
                raise InputError(
                    f"the camera {name!r} has shape {self._each(shapes)}. Give it one size with "
                    "load(..., image_size=(height, width)), convert its channels with transform=, "
                    "or leave it out with fields="
                ) from None

    def _merge_keys(
        self, name: str, parts: list[Any], sources: Ids, left_out: list[str], merged: Fields
    ) -> Fields:
        for key in {key: None for part in parts for key in part if key not in merged}:
            field = dotted(name, "next" if key == NEXT else key)
            if all(key in part for part in parts):
                values = [part[key] for part in parts]
                merged[key] = self._merge_field(field, values, sources, left_out)
            else:
                left_out.append(field)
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
        alike = []
        for index, value in enumerate(values):
            if value.dtype != dtype or not value.flags.carray:
                # The other rows of a placed leaf are not its own, and may be unset.
                own = value[sources == index] if len(value) == len(sources) else value
                value = np.array(own, dtype, order="C")
            alike.append({name: value})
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
        return InputError(f"{name!r} has {what} {self._each(found)}; {_CURE}")

    def _each(self, found: list[Any]) -> str:
        return " and ".join(
            f"{form} in {source!r}" for source, form in zip(self._names, found, strict=True)
        )


def _observed(part: Fields) -> dict[str, Spec]:
    """One step's form of each leaf of a part's observations, under our names or LeRobot's."""
    return {
        name: Spec(leaf.shape[1 + ("mask" in part or f"{name}_is_pad" in part) :], leaf.dtype)
        for name, leaf in named_leaves(part)
        if name.partition(".")[0] in ("obs", "next_obs", "observation")
    }


def _is_image(step: Spec) -> bool:
    has_pixels = step.dtype.kind == "u" and len(step.shape) > 2
    return has_pixels or any(min(sides) >= _SHORTEST_SIDE for sides in pairwise(step.shape))
