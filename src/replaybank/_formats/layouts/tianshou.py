"""The ring that Tianshou's `save_hdf5` writes, or a vector buffer's rings laid end to end."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import PICKLED_OBJECTS, shape_of
from replaybank._formats.columns import find_columns
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.hdf5 import Group, attribute
from replaybank._formats.containers.metadata import is_count
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Outline, read_flags
from replaybank._formats.episodes import StepRows
from replaybank._nested import Fields, leaves

_NAMES = {"obs": "obs", "action": "act", "reward": "rew", "next_obs": "obs_next"}
_TIMEOUT = "TimeLimit.truncated"  # Gym's key in `info`, from before `truncated` had a column


def matches(container: Container, options: ReadOptions) -> bool:
    root = container.members if container.kind == "hdf5" else {}
    has_size = attribute(root, "_size") is not None or "_lengths" in root
    return has_size and isinstance(root.get("_meta"), Group)


def read(container: Container, options: ReadOptions) -> StepRows:
    root: Any = container.members
    arrays = _batch(root["_meta"])
    if not arrays:
        raise FormatError("this Tianshou buffer holds no steps")
    flags = [arrays[name] for name in ("done", "terminated", "truncated") if name in arrays]
    info = arrays.get("info")
    if "truncated" not in arrays and isinstance(info, dict) and _TIMEOUT in info:
        arrays["truncated"] = info.pop(_TIMEOUT)
    given = {ours: own and re.sub("^/?_meta[/.]", "", own) for ours, own in options.columns.items()}
    columns = find_columns(arrays, replace(options, columns=given), _NAMES)
    slots = columns.count_steps()
    columns.require_rows({"obs": columns.roles["obs"]}, slots, f"there are {slots:,} actions")
    rings = _rings(root, slots)
    rows = np.concatenate(rings)
    if not rows.size:
        raise FormatError("this Tianshou buffer holds no steps")
    last = np.zeros(slots, bool)
    last[[ring[-1] for ring in rings if ring.size]] = True
    for column in flags:
        if shape_of(column) == (slots,):
            last |= read_flags("an end flag", column)
    lengths = np.diff(np.flatnonzero(last[rows]), prepend=-1)
    stack = attribute(root, "stack_num")
    if is_count(stack) and stack > 1:
        options.diagnostics.report(
            "unstacked-frames",
            f"Tianshou stacks {stack} of these observations when it samples, but each was loaded "
            "alone, as stored",
            "draw stacks with the Sequence view",
        )
    said = {"stack_num": stack if is_count(stack) else None}
    return StepRows(columns.take(rows, rows), Outline(lengths, False), info=said)


def _batch(group: Group) -> Fields:
    """A Batch's members, less the empty Batches. A pickle is stored as an array of its bytes."""
    members: Fields = {}
    for name, member in group.items():
        if isinstance(member, Group):
            member = _batch(member)
        elif group.attribute("__data_type__", of=name) not in (None, "ndarray", "Tensor"):
            member = PICKLED_OBJECTS
        if leaves(member):
            members[name] = member
    return members


def _rings(root: Group, slots: int) -> list[np.ndarray]:
    """The written slots of each ring, oldest first."""
    if "_offset" in root and "_lengths" in root and "last_index" in root:
        starts, sizes, newest = map(root.values_of, ("_offset", "_lengths", "last_index"))
    else:
        cursor = root.attribute("_insertion_idx")  # which is _index up to version 1.1
        cursor = root.attribute("_index") if cursor is None else cursor
        starts, sizes, newest = [0], [root.attribute("_size")], [cursor]
    stops = [*starts[1:], slots]
    if not (
        len(starts) == len(sizes) == len(newest) > 0
        and all(map(is_count, (*starts, *sizes, *newest)))
        and all(
            start + size <= stop and (start <= at <= start + size or not size)
            for start, size, at, stop in zip(starts, sizes, newest, stops, strict=True)
        )
    ):
        raise FormatError(
            f"this Tianshou buffer's sizes and cursors are absent, or do not fit its {slots:,} "
            "slots; save it again"
        )
    past = "_offset" in root  # a vector buffer notes the last slot written, and not the next
    return [
        start + np.roll(np.arange(size), start - at - past)
        for start, size, at in zip(starts, sizes, newest, strict=True)
    ]
