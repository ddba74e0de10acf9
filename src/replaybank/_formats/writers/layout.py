"""Fits fields to what a format can hold, noting every change that a reader would see."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import BOOL, FLOAT32
from replaybank._errors import InputError
from replaybank._formats.columns import has_usual_name
from replaybank._formats.writers.steps import OutputArray
from replaybank._nested import Fields, Nested, children, map_leaves
from replaybank._store.schema import Spec, is_reserved

REWARD = OutputArray(("reward",), Spec((), FLOAT32))
TERMINATED = OutputArray(("terminated",), Spec((), BOOL))
TRUNCATED = OutputArray(("truncated",), Spec((), BOOL))
NEXT_KNOWN = OutputArray(("next_known",), Spec((), BOOL))

# Slashes and dots alone mean something in HDF5 and zip paths; the rest cannot be encoded.
_UNFIT_IN_NAMES = re.compile(r"[/\\\0\ud800-\udfff]|\A\.{0,2}\Z")
_TUPLE_MEMBER = re.compile(r"_index_\d+")
_SIGNS_OF_OTHER_FORMATS = ("discrete_action", "num_episodes")


class Rules(NamedTuple):
    """What a format cannot hold. The defaults change nothing."""

    # From a field's path and Spec to the Spec in which it is written, or None if there is none.
    fit: Callable[[tuple[Any, ...], Spec], Spec | None] = lambda path, spec: spec
    extra_name: Callable[[str], str] = str  # one that the format's reader will leave alone
    note_fits: Callable[[str], bool] = lambda note: True  # of the JSON with labels and info


class Layout(NamedTuple):
    """Nested OutputArrays, under keys that the file can have."""

    obs: Nested
    action: Nested
    extras: Fields

    @property
    def next_obs(self) -> Nested:
        return map_leaves(OutputArray.as_next_obs, self.obs)


def lay_out(fields: Fields, rules: Rules, losses: list[str]) -> Layout:
    placed = {name: _placed((name,), specs, rules, losses) for name, specs in fields.items()}
    obs, action = placed.pop("obs"), placed.pop("action")
    if obs is None or action is None:
        raise InputError(
            f"{'obs' if obs is None else 'action'} holds no values, which this format cannot "
            "express; a checkpoint can, with save"
        )
    extras = {name: member for name, member in placed.items() if member is not None}
    names = {name: _extra_name(name, rules) for name in extras}
    return Layout(obs, action, renamed(extras, names, losses))


def members(node: Nested) -> Fields | None:
    """A dict's or tuple's members, by their names in a file; None for a leaf."""
    if isinstance(node, tuple):
        return {f"_index_{index}": member for index, member in enumerate(node)}
    return node if isinstance(node, dict) else None


def slashed_leaves(node: Nested, name: str = "") -> Iterator[tuple[str, Any]]:
    group = members(node)
    if group is None:
        yield name, node
        return
    for key, member in group.items():
        yield from slashed_leaves(member, f"{name}/{key}" if name else key)


def as_plain_numbers(spec: Spec) -> Spec:
    """The Spec with a last axis of two for complex numbers, and no extended precision."""
    if spec.dtype.kind == "c":
        spec = Spec((*spec.shape, 2), np.finfo(spec.dtype).dtype)
    return Spec(spec.shape, np.dtype(np.float64)) if spec.dtype.char == "g" else spec


def renamed(
    group: dict[Any, Nested], wanted: dict[Any, str], losses: list[str], owner: str = ""
) -> Fields:
    """The group under the `wanted` names, which are lengthened where they would collide."""
    taken, result = {name for key, name in wanted.items() if name == key}, {}
    for key, member in group.items():
        name = wanted[key]
        if name != key:
            while name in taken:
                name += "_"
            taken.add(name)
            what = f"the key {key!r} of {owner}" if owner else repr(key)
            losses.append(f"{what} was written as {name!r}, since it would not read back as it is")
        result[name] = member
    return result


def _placed(path: tuple[Any, ...], specs: Nested, rules: Rules, losses: list[str]) -> Nested | None:
    name, pairs = ".".join(map(str, path)), children(specs)
    fitted = rules.fit(path, specs) if pairs is None else specs or None
    if fitted is None:
        losses.append(f"skipped {name!r}, which is empty in a way that this format cannot express")
        return None
    if pairs is None:
        if fitted != specs:
            losses.append(
                f"this format cannot hold {name!r} as {specs}; it was written as {fitted}"
            )
        return OutputArray(path, fitted)
    every = {key: _placed((*path, key), child, rules, losses) for key, child in pairs}
    kept = {key: child for key, child in every.items() if child is not None}
    if isinstance(specs, tuple) and len(kept) == len(specs):
        return tuple(kept.values())
    return renamed(kept, {key: _key_name(key) for key in kept}, losses, name) or None


def _key_name(key: Any) -> str:
    name = _UNFIT_IN_NAMES.sub("_", str(key))
    return f"key{name}" if _TUPLE_MEMBER.fullmatch(name) else name


def _extra_name(key: str, rules: Rules) -> str:
    name = rules.extra_name(_key_name(key))
    misread = has_usual_name(name) or name in _SIGNS_OF_OTHER_FORMATS or is_reserved(name)
    return f"extra_{name}" if misread else name
