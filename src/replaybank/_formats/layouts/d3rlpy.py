"""d3rlpy's dumps. Versions 0 and 1 are flat; version 2 has arrays for each episode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import RowRange, flag_on_last, mapped, shape_of
from replaybank._formats.columns import find_columns
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.hdf5 import Group, whole
from replaybank._formats.containers.metadata import is_count
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import episode_bounds
from replaybank._formats.episodes import EpisodeList, StepRows
from replaybank._formats.row_orders import REWARD_FIRST
from replaybank._nested import Fields

_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminated",
}
_MEMBER = re.compile(r"([a-z_]+)_([0-9]{1,9})(?:_([0-9]{1,9}))?")


def matches(container: Container, options: ReadOptions) -> bool:
    root = container.members
    return "episode_terminals" in root or "discrete_action" in root or _is_version_2(root)


def read(container: Container, options: ReadOptions) -> EpisodeList | StepRows:
    root: Any = container.members
    is_hdf5 = container.kind == "hdf5"
    version = _scalar(root, "version") if is_hdf5 and "version" in root else None
    details = {} if version is None else {"version": str(version)}
    if _is_version_2(root):
        return _read_version_2(root, details)
    if is_hdf5 and version is None and ("create_mask" in root or "mask_size" in root):
        return _read_version_0(container.arrays)
    arrays = {name: whole(root[name]) for name in root if name != "version"}
    return StepRows(find_columns(arrays, options), details=details)


def _is_version_2(root: Mapping[str, Any]) -> bool:
    return isinstance(root, Group) and "columns" in root and "num_episodes" in root


def _scalar(root: Group, name: str) -> Any:
    return next(iter(root.values_of(name)), None)


def _read_version_0(arrays: Fields) -> EpisodeList:
    """The episodes of a file whose rows have the reward and flag of the step that led to them."""
    needed = ("observations", "actions", "rewards", "terminals", "episode_terminals")
    rows = {shape_of(arrays.get(name))[:1] for name in needed}
    if len(rows) > 1 or () in rows:
        raise FormatError(f"a d3rlpy 0.x file needs {', '.join(needed)}, all equally long")
    bounds = episode_bounds("episode_terminals", arrays["episode_terminals"])
    columns = {ours: arrays[name] for ours, name in zip(_NAMES.values(), needed, strict=False)}
    return EpisodeList(
        range(len(bounds) - 1),
        lambda at: {
            name: RowRange(rows, bounds[at], bounds[at + 1]) for name, rows in columns.items()
        },
        _NAMES,
        details={"version": "0"},
        rows=REWARD_FIRST,
    )


def _read_version_2(root: Group, details: Mapping[str, str]) -> EpisodeList:
    members: dict[int, list[re.Match[str]]] = {}
    for match in filter(None, map(_MEMBER.fullmatch, root)):
        members.setdefault(int(match[2]), []).append(match)
    count = _scalar(root, "num_episodes")
    if not is_count(count) or count != len(members) or max(members, default=-1) >= count:
        raise FormatError(
            f"'num_episodes' is {count}, but it holds {len(members):,}; fetch it again"
        )
    return EpisodeList(range(count), lambda at: _arrays(root, members[at]), _NAMES, details=details)


def _arrays(root: Group, members: list[re.Match[str]]) -> Fields:
    arrays: Fields = {}
    for match in members:
        if match[1] == "terminated":
            continue
        if match[3] is None:
            arrays[match[1]] = whole(root[match[0]])
        elif isinstance(arrays.setdefault(match[1], {}), dict):
            arrays[match[1]][f"_index_{match[3]}"] = whole(root[match[0]])
    actions: Any = arrays.get("actions")
    if shape_of(actions)[1:] == (1,) and np.issubdtype(actions.dtype, np.integer):
        arrays["actions"] = mapped(actions, lambda rows: rows[:, 0])
    for match in members:
        if match[1] == "terminated" and shape_of(actions):
            arrays["terminated"] = flag_on_last(actions.shape[0], bool(_scalar(root, match[0])))
    return arrays
