"""Finds which of a file's arrays plays which part, by their usual names and by `columns=`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable, mapped, shape_of
from replaybank._formats.containers.members import with_tuples
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.findings import report
from replaybank._formats.part_names import STATE_NAMES, UNAMBIGUOUS_TERMINATED, USUAL_NAMES
from replaybank._nested import (
    Fields,
    Nested,
    children,
    dotted,
    find_path,
    get_at,
    leaves,
    named_leaves,
    with_value_at,
)
from replaybank._store.schema import is_reserved

_SLICE = re.compile(r"(.+)\[(-?\d{0,9})(:?)(-?\d{0,9})\]")


@dataclass
class Columns:
    roles: Fields = field(default_factory=dict)  # keyed like USUAL_NAMES
    file_names: dict[str, str] = field(default_factory=dict)  # by our names
    named_extras: Fields = field(default_factory=dict)  # those that columns= asked for
    others: Fields = field(default_factory=dict)
    place: Callable[[int], str] = "row {:,}".format  # where the file has a step

    @property
    def terminated_is_explicit(self) -> bool:
        """Whether the terminated column's own name says that it leaves out time limits."""
        return self.file_names.get("terminated", "").lower() in UNAMBIGUOUS_TERMINATED

    def extras(self, steps: int, wanted: Iterable[str] | None) -> Fields:
        """The arrays with a row for each step that play no other part."""
        others = self.others
        if wanted is not None:
            parts, others = {*USUAL_NAMES, *self.named_extras}, {}
            for name in (name for name in wanted if name.partition(".")[0] not in parts):
                path = _path_of(self.others, name, "fields")
                others = with_value_at(others, path, get_at(self.others, path))
        extras = dict(self.named_extras)
        for name, member in others.items():
            kept = _per_step(name, member, steps)
            if kept is not None:
                ours = _free_name(name, extras.keys() | others.keys() - {name})
                extras[ours], self.file_names[ours] = kept, name
        return extras


def find_columns(arrays: Fields, options: ReadOptions) -> Columns:
    columns = find_parts(arrays, options.columns)
    for role in ("obs", "action"):
        if role not in columns.roles:
            raise FormatError(
                f"no array is named like {role!r} among {_listing(arrays)}; "
                f'say which it is, with columns={{"{role}": ...}}'
            )
    for role, arrays_of_role in columns.roles.items():
        if not leaves(arrays_of_role):
            raise FormatError(f"{columns.file_names.get(role, role)!r} holds no arrays")
    _narrow_observations(columns, options.fields or ())
    for name, leaf in named_leaves({**columns.roles, **columns.named_extras}):
        if isinstance(leaf, Unreadable):
            raise leaf.refusal(columns.file_names.get(name, name))
    return columns


def find_parts(arrays: Fields, given: Mapping[str, str | None]) -> Columns:
    """Whichever parts are there, unchecked."""
    arrays = {name: with_tuples(member) for name, member in arrays.items()}
    columns = Columns(others=dict(arrays))
    for ours, theirs in given.items():
        if theirs is not None:
            _take_given(columns, arrays, ours, theirs)
    undecided = USUAL_NAMES.keys() - {ours.partition(".")[0] for ours in given}
    for role in filter(undecided.__contains__, USUAL_NAMES):
        _take_usual(columns, role, USUAL_NAMES[role])
    if "obs" in undecided and "obs" not in columns.roles:
        _take_usual(columns, "obs", STATE_NAMES["obs"])
    undecided -= columns.roles.keys()
    if "next_obs" in undecided and columns.file_names.get("obs", "").lower() in STATE_NAMES["obs"]:
        _take_usual(columns, "next_obs", STATE_NAMES["next_obs"])
    if "terminated" in undecided:
        # "masks" can mean many things, but beside "dones_float" it is jaxrl's.
        jaxrl = columns.file_names.get("done") == "dones_float"
        _take_usual(columns, "terminated", ("not_done", "not_dones", *["masks"] * jaxrl))
        if shape_of(columns.roles.get("terminated")):
            columns.roles["terminated"] = mapped(columns.roles["terminated"], _negated)
    for role in (ours for ours, theirs in given.items() if theirs is None):
        for name in _matches(columns.others, USUAL_NAMES.get(role, (role,))):
            del columns.others[name]
    return columns


def _negated(flags: np.ndarray) -> np.ndarray:
    return ~flags if flags.dtype == bool else 1 - flags


def _narrow_observations(columns: Columns, fields: Iterable[str]) -> None:
    """Keeps the parts that `fields` names, if it names any, and that can be stored."""
    wanted = [name.removeprefix("obs.") for name in fields if name.startswith("obs.")]
    obs = columns.roles["obs"]
    for name in (name for name in wanted if find_path(obs, name) is None):
        parts = ", ".join(name for name, _ in named_leaves(obs, "obs"))
        raise FormatError(f"fields= names 'obs.{name}', but the observations are {parts}")
    chosen = {
        name: leaf
        for name, leaf in named_leaves(obs)
        if not wanted or any(f"{name}.".startswith(f"{part}.") for part in wanted)
    }
    unreadable = {name: leaf for name, leaf in chosen.items() if isinstance(leaf, Unreadable)}
    if len(unreadable) < len(chosen):  # otherwise the caller raises
        for name, leaf in unreadable.items():
            report("skipped-observation", f"skipped the observation {name!r}, which {leaf.reason}")
            del chosen[name]
    left_out = {name for name, _ in named_leaves(obs)} - chosen.keys()
    for role in columns.roles.keys() & {"obs", "next_obs"} if left_out else ():
        kept = _kept("", columns.roles[role], lambda name, _: name not in left_out)
        columns.roles[role] = {} if kept is None else kept


def _take_given(columns: Columns, arrays: Fields, ours: str, theirs: str) -> None:
    sliced = None if find_path(arrays, theirs) else _SLICE.fullmatch(theirs)
    path = _path_of(arrays, sliced[1] if sliced else theirs, "columns")
    member, place = get_at(arrays, path), tuple(ours.split("."))
    if sliced and not isinstance(member, Unreadable):
        member = _sliced(theirs, member, *sliced.groups()[1:])
    if place[0] in USUAL_NAMES:
        columns.roles = with_value_at(columns.roles, place, member)
    else:
        columns.named_extras = with_value_at(columns.named_extras, place, member)
    columns.file_names[ours] = theirs
    columns.others = _without(columns.others, path)


def _sliced(name: str, array: Any, first: str, colon: str, last: str) -> Any:
    """Part of the last axis, written as in Python."""
    width = shape_of(array)[-1] if len(shape_of(array)) > 1 else 0
    numbers = [int(text) if text.strip("-") else None for text in (first, last)]
    part: Any = slice(*numbers) if colon else numbers[0]
    beyond = any(number is not None and not -width <= number <= width for number in numbers)
    if beyond or (not range(width)[part] if colon else part in (None, width)):
        raise FormatError(f"columns= names {name!r}, but that array has {width} columns")
    return mapped(array, lambda rows: rows[..., part])


def _take_usual(columns: Columns, role: str, usual: tuple[str, ...]) -> None:
    found = _matches(columns.others, usual)
    if len(found) > 1:
        raise FormatError(
            f"{found[0]!r} and {found[1]!r} could each be {role!r}; "
            f'choose with columns={{"{role}": "{found[0]}"}}'
        )
    for name in found:
        columns.roles[role], columns.file_names[role] = columns.others.pop(name), name


def _matches(arrays: Fields, usual: tuple[str, ...]) -> list[str]:
    return [name for name in arrays if name.lower() in usual]


def _path_of(arrays: Fields, name: str, argument: str) -> tuple[Any, ...]:
    path = find_path(arrays, name) or find_path(arrays, name.strip("/").replace("/", "."))
    if path is None:
        raise FormatError(f"{argument}= names {name!r}, which is not among {_listing(arrays)}")
    return path


def _without(node: Nested, path: tuple[Any, ...]) -> Nested:
    if not isinstance(node, dict) or path[0] not in node:
        return node
    rest = {key: child for key, child in node.items() if key != path[0]}
    return rest if len(path) == 1 else {**node, path[0]: _without(node[path[0]], path[1:])}


def _per_step(name: str, member: Nested, steps: int) -> Nested | None:
    def is_per_step(leaf_name: str, leaf: Any) -> bool:
        if isinstance(leaf, Unreadable):
            report("skipped", f"skipped {leaf_name!r}, which {leaf.reason}")
        return shape_of(leaf)[:1] == (steps,)

    return _kept(name, member, is_per_step)


def _kept(name: str, member: Nested, keep: Callable[[str, Any], bool]) -> Nested | None:
    """A tuple that loses a member becomes a dict, so that the others keep their numbers."""
    pairs = children(member)
    if pairs is None:
        return member if keep(name, member) else None
    every = {key: _kept(dotted(name, key), child, keep) for key, child in pairs}
    kept = {key: child for key, child in every.items() if child is not None}
    if isinstance(member, tuple) and len(kept) == len(member):
        return tuple(kept.values()) or None
    return kept or None


def _free_name(name: str, taken: set[str]) -> str:
    free = name
    while not free or is_reserved(free) or free in taken:
        free = f"file_{free}"
    if free != name:
        report("renamed", f"the name {name!r} is taken, so that array is loaded as {free!r}")
    return free


def _listing(arrays: Fields) -> str:
    names = [repr(name) for name in list(arrays)[:12]]
    return f"its arrays ({', '.join(names) or 'none'}{', ...' if len(arrays) > 12 else ''})"
