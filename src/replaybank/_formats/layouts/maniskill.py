"""ManiSkill's `traj_N` groups, with T + 1 observations, and the JSON file of the same name.

`terminated` follows success and `truncated` the step count, and recording goes on past both.
"""

import functools
from collections.abc import Mapping

from replaybank._formats.columns import Names, role_of
from replaybank._formats.containers.container import Container, episode_group
from replaybank._formats.containers.episode_files import with_notes
from replaybank._formats.containers.metadata import hint, is_count, numbered
from replaybank._formats.containers.side_files import instruction_in, read_side_files
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, leaves

_MARKS = {"env_states", "env_init_state", "success"}


def matches(container: Container, options: ReadOptions) -> bool:
    names = numbered(container.members, "traj_")
    first = container.members[names[0]] if names else None
    if not isinstance(first, Mapping) or "actions" not in first:
        return False
    return options.format is not None or not _MARKS.isdisjoint(first)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    root, beside = container.members, container.path and container.path.with_suffix(".json")
    said = read_side_files([beside] if beside and beside.is_file() else [], options.diagnostics)
    names, listed = numbered(root, "traj_"), said.pop("episodes", None)
    notes = {
        f"traj_{note.get('episode_id')}": note
        for note in (listed if isinstance(listed, list) else ())
        if isinstance(note, dict)
    }
    env, limit, settings = (
        hint(said.get("env_info"), key) for key in ("env_id", "max_episode_steps", "env_kwargs")
    )
    details = {
        **({"env": env} if isinstance(env, str) else {}),
        **({"time_limit": limit} if is_count(limit) and limit else {}),
    }
    task = instruction_in(said)

    def episode(at: int) -> Fields:
        arrays = episode_group(names[at], root[names[at]])
        arrays.pop("truncated", None)  # as every end is that is no termination
        if not leaves(arrays.get("obs", {})):  # which the mode "none" leaves empty
            arrays.pop("obs", None)
        return with_notes(arrays, notes.get(names[at], {}), task)

    return EpisodeList(
        names,
        episode,
        functools.partial(_names, options),
        details=details,
        info={"env_id": details.get("env"), "max_episode_steps": limit, "env_kwargs": settings},
        must_agree=True,
    )


def _names(options: ReadOptions, first: Fields) -> Names:
    if "obs" in first or "env_states" not in first or "obs" in map(role_of, options.columns):
        return {}
    options.diagnostics.report(
        "simulator-states",
        "there is no 'obs', so the simulator's 'env_states' were taken as the observations",
        "for others, have ManiSkill replay the trajectories in that mode",
    )
    return {"obs": "env_states"}
