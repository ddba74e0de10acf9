"""A file, folder or group for each episode, under the usual names: ALOHA, ACT and home-made sets.

The formats that differ from these only in names and row order build on `from_files` and `groups`.
"""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.arrays import Text, flag_on_last, shape_of
from replaybank._formats.columns import (
    BOUNDARIES,
    FLAGS,
    STATE_NAMES,
    Names,
    has_usual_name,
    loose_observations,
    match_names,
)
from replaybank._formats.containers.container import Container, episode_group
from replaybank._formats.containers.episode_files import (
    EPISODE_NAME,
    EpisodeFiles,
    is_episode,
    rate_in,
    with_notes,
)
from replaybank._formats.containers.files import natural_order
from replaybank._formats.containers.hdf5 import text_attributes
from replaybank._formats.containers.side_files import instruction_in
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, leaves

_GROUPS_OF_EPISODES = ("data", "episodes", "trajectories", "demos", "rollouts")
_GROUP_NAME = re.compile(r"((rollout|trial|run|demonstration)[-_ ]?)?[0-9]+", re.I)


def files_of(container: Container, options: ReadOptions) -> EpisodeFiles | None:
    """The episodes at the path, unless it is a folder of tables with some arrays among them."""
    files = container.episode_files
    if files is None or container.kind or options.format or not files.other_suffixes:
        return files
    has_actions = files.outnumber_tables and "action" in _roles(files.sample[1], options)
    return files if has_actions else None


def are_files(container: Container, options: ReadOptions) -> bool:
    files = files_of(container, options)
    if files is None or container.kind is None or options.format is not None:
        return files is not None
    is_named = is_episode(files.paths[0]) or _is_aloha(container.members)
    return is_named and _is_one_episode(_roles(_adapted(options, container.arrays), options))


def read_files(container: Container, options: ReadOptions) -> EpisodeList:
    files = container.episode_files
    assert files is not None
    if len(files.paths) > 1 and _may_be_one_step(_roles(files.sample[1], options), files.sample[1]):
        options.diagnostics.report(
            "ambiguous-layout",
            "each file was taken for an episode whose observations and actions are single numbers",
            "if each is one step, stack an episode's steps in one file",
        )
    format = "aloha" if _is_aloha(files.sample[1]) else None
    adapt, names = functools.partial(_adapted, options), functools.partial(_names, options)
    return from_files(container, adapt, names=names, format=format, may_hold_more=True)


def from_files(
    container: Container, adapt: Callable[[Fields], Fields], **format: Any
) -> EpisodeList:
    """The container's files as episodes, each with its arrays as `adapt` leaves them."""
    if (files := container.episode_files) is None:
        return EpisodeList([0], lambda _: adapt(container.arrays), **format)
    files.report_strays()
    return EpisodeList(
        files.ids,
        lambda at: adapt(files.arrays(at)),
        info=lambda _: {"fps": files.fps()},
        must_agree=True,
        **format,
    )


def groups(container: Container) -> tuple[Mapping[str, Any], list[str]]:
    """The group that has a member for each episode, and their names in natural order."""
    root = container.members
    for parent in (root, *map(root.get, _GROUPS_OF_EPISODES)):
        if isinstance(parent, Mapping):
            names = [name for name in parent if _names_an_episode(name, parent)]
            if names:
                return parent, sorted(names, key=natural_order)
    return {}, []


def are_groups(container: Container, options: ReadOptions) -> bool:
    parent, names = groups(container)
    return bool(names) and _has_actions(parent[names[0]], options)


def read_groups(container: Container, options: ReadOptions) -> EpisodeList:
    parent, names = groups(container)
    if others := [n for n in sorted({*parent} - {*names}) if _has_actions(parent[n], options)]:
        options.diagnostics.report(
            "skipped-episodes",
            f"skipped {len(others):,} groups not named as the episodes are, as {others[0]!r}",
            "if they are episodes, rename them",
        )
    above = (*text_attributes(container.members), *text_attributes(parent))
    task = instruction_in({name: text.rows[:][0] for name, text in above})

    def episode(at: int) -> Fields:
        return _adapted(options, with_notes(episode_group(names[at], parent[names[at]]), {}, task))

    info = {"fps": rate_in(parent, container.members)}
    return EpisodeList(
        names, episode, functools.partial(_names, options), info=info, must_agree=True
    )


def sample_of_many(container: Container, options: ReadOptions) -> Path | None:
    """One of a folder's files, if it holds more than an episode."""
    if container.kind or not (files := container.episode_files) or not files.sample[1]:
        return None
    roles = _roles(_adapted(options, files.sample[1]), options)
    return None if "action" in roles and _is_one_episode(roles) else files.sample[0]


def _has_actions(group: Any, options: ReadOptions) -> bool:
    return isinstance(group, Mapping) and "action" in _roles(episode_group("", group), options)


def _adapted(options: ReadOptions, arrays: Fields) -> Fields:
    """The arrays with a lone end flag on the last step, and without a lone episode number."""
    kept = {name: arrays[name] for name in arrays if name != "compress_len"}  # ALOHA's, by camera
    for name, member in arrays.items():
        if getattr(member, "shape", None) not in ((), (1,)):
            continue
        if has_usual_name(name, *BOUNDARIES):
            del kept[name]
        elif has_usual_name(name, *FLAGS) and (rows := _action_rows(arrays, options)):
            kept[name] = flag_on_last(rows[0], bool((member[:] if member.shape else member).any()))
    return kept


def _action_rows(arrays: Fields, options: ReadOptions) -> tuple[int, ...]:
    return shape_of([*leaves(_roles(arrays, options).get("action")), None][0])[:1]


def _names_an_episode(name: str, parent: Mapping[str, Any]) -> bool:
    if EPISODE_NAME.fullmatch(name) or _GROUP_NAME.fullmatch(name):
        return True
    return EPISODE_NAME.match(name) is not None and isinstance(parent[name], Mapping)


def _names(options: ReadOptions, arrays: Fields) -> Names:
    has_states = any(name.lower() in STATE_NAMES["obs"] for name in arrays)
    rows = _action_rows(arrays, options)
    per_step = {
        name: member
        for name, member in arrays.items()
        if not isinstance(member, Text)
        if any(_has_steps(getattr(leaf, "rows", leaf), rows) for leaf in leaves(member))
    }
    return {} if has_states else loose_observations(per_step, options)


def _has_steps(array: Any, actions: tuple[int, ...]) -> bool:
    rows = shape_of(array)[:1]
    return bool(rows) and (not actions or rows[0] - actions[0] in (0, 1))


def _roles(arrays: Fields, options: ReadOptions) -> Fields:
    with suppress(FormatError):  # which reading will report
        return match_names(arrays, options.columns).roles
    return {}


def _is_aloha(members: Mapping[str, Any]) -> bool:
    obs = members.get("observations")
    return "action" in members and isinstance(obs, Mapping) and "qpos" in obs


def _may_be_one_step(roles: Fields, arrays: Fields) -> bool:
    """Whether the actions may be one vector, as no reward, flag or matrix has a row for each."""
    rows = shape_of(roles.get("action"))
    if len(rows) != 1 or roles["action"].dtype.kind != "f" or roles.keys() & {"reward", *FLAGS}:
        return False
    return not any(shape_of(leaf)[1:] and _has_steps(leaf, rows) for leaf in leaves(arrays))


def _is_one_episode(roles: Fields) -> bool:
    """Whether nothing in a lone file could end an episode before its last row."""
    marks = {role: roles[role] for role in (*FLAGS, *BOUNDARIES) if role in roles}
    if not all(map(shape_of, marks.values())) or ("next_obs" in roles and not marks):
        return False
    for role, array in marks.items():
        before, after = (values := array[:])[:-1], values[1:]
        cuts = {"episode_start": after, "episode_end": before, "episode": before != after}
        if cuts.get(role, (before != 0) & (after == 0)).any():  # a flag may stay set to the end
            return False
    return True
