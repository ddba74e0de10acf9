"""d3rlpy's dumps. Versions 0 and 1 are flat; version 2 has arrays for each episode."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import View, flag_on_last, mapped, shape_of
from replaybank._formats.containers.hdf5 import Group, whole
from replaybank._formats.containers.metadata import is_count
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.flat import read_flat
from replaybank._formats.flat_ends import episode_bounds
from replaybank._formats.picking import picked
from replaybank._nested import Fields

_MEMBER = re.compile(r"([a-z_]+)_([0-9]{1,9})(?:_([0-9]{1,9}))?")


def is_d3rlpy(root: Mapping[str, Any]) -> bool:
    return "episode_terminals" in root or "discrete_action" in root or _is_version_2(root)


def _is_version_2(root: Mapping[str, Any]) -> bool:
    return isinstance(root, Group) and "columns" in root and "num_episodes" in root


def read_d3rlpy(root: Any, options: ReadOptions) -> Dataset:
    is_file = isinstance(root, Group)
    version = _scalar(root, "version") if is_file and "version" in root else None
    if _is_version_2(root):
        dataset = _read_version_2(root, options)
    elif is_file and version is None and ("create_mask" in root or "mask_size" in root):
        dataset, version = _read_version_0(whole(root), options), "0"
    else:
        arrays = {name: whole(root[name]) for name in root if name != "version"}
        dataset = read_flat(arrays, options)
    return replace(dataset, details={} if version is None else {"version": str(version)})


def _scalar(root: Group, name: str) -> Any:
    return next(iter(root.values_of(name)), None)


def _read_version_0(arrays: Fields, options: ReadOptions) -> Dataset:
    """A row has the reward and flag of the step that led to it, so the last is no step itself."""
    names = ("observations", "actions", "rewards", "terminals", "episode_terminals")
    rows = {shape_of(arrays.get(name))[:1] for name in names}
    if len(rows) > 1 or () in rows:
        raise FormatError(f"a d3rlpy 0.x file needs {', '.join(names)}, all equally long")
    bounds = episode_bounds("episode_terminals", arrays["episode_terminals"])
    episodes = []
    for at in picked(options.episodes, len(bounds) - 1):
        start, stop = bounds[at : at + 2]
        own = {
            "observations": View(arrays["observations"], start, stop),
            "actions": View(arrays["actions"], start, stop - 1),
            "rewards": View(arrays["rewards"], start + 1, stop),
            "terminated": View(arrays["terminals"], start + 1, stop),
        }
        episodes.append(Episode(str(at), own))
    return read_episodes(episodes, options)


def _read_version_2(root: Group, options: ReadOptions) -> Dataset:
    members: dict[int, list[re.Match[str]]] = {}
    for match in filter(None, map(_MEMBER.fullmatch, root)):
        members.setdefault(int(match[2]), []).append(match)
    count = _scalar(root, "num_episodes")
    if not is_count(count) or count != len(members) or max(members, default=-1) >= count:
        raise FormatError(
            f"'num_episodes' is {count}, but it holds {len(members):,}; fetch it again"
        )
    chosen = picked(options.episodes, count)
    return read_episodes([Episode(str(at), _arrays(root, members[at])) for at in chosen], options)


def _arrays(root: Group, members: list[re.Match[str]]) -> Fields:
    arrays: Fields = {}
    for match in (match for match in members if match[1] != "terminated"):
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
