"""`data/demo_N` groups, as robomimic, robosuite, LIBERO and Isaac Lab write them."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Joined, lone_text, shape_of
from replaybank._formats.columns import STATE_NAMES, Names, names_a_task, role_of
from replaybank._formats.containers.container import Container, episode_group
from replaybank._formats.containers.hdf5 import Group, attribute, text_attributes
from replaybank._formats.containers.metadata import hint, numbered, parse_json
from replaybank._formats.dataset import LabelValues, ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._formats.labels import label_of
from replaybank._formats.row_orders import ACTION_FIRST, STEPS
from replaybank._nested import Fields, leaves, map_named, named_leaves

_NAMES = {
    **{"obs": "obs", "next_obs": "next_obs"},
    **{"action": "actions", "reward": "rewards", "done": "dones"},
}


def matches(container: Container, options: ReadOptions) -> bool:
    data = container.members.get("data")
    return isinstance(data, Mapping) and bool(numbered(data, "demo_"))


def read(container: Container, options: ReadOptions) -> EpisodeList:
    data, masks = container.members["data"], container.members.get("mask", {})
    demos = numbered(data, "demo_")
    if others := sorted(name for name in {*data} - {*demos} if isinstance(data[name], Mapping)):
        options.diagnostics.report(
            "skipped-episodes",
            f"skipped {len(others):,} groups not named like demo_7, as {others[0]!r}",
            "if they are demonstrations, rename them",
        )
    keys = list(masks) if isinstance(masks, Group) else []
    env = hint(attribute(data, "env_args"), "env_name") or attribute(data, "env")
    details = {
        "env": env if isinstance(env, str) else None,
        "splits": keys,
        "image_convention": attribute(data, "macros_image_convention"),
    }
    task = _task_of(data)
    return EpisodeList(
        demos,
        lambda at: _arrays(demos[at], data[demos[at]], task),
        functools.partial(_names, attribute(data, "bddl_file_name") is not None, options),
        {key: functools.partial(_filtered, masks, key, demos) for key in keys},
        details={key: value for key, value in details.items() if value},
        info={"env_id": details["env"], "splits": keys or None, **_environment(data)},
        labels={f"split_{key}": functools.partial(_in_split, masks, key, demos) for key in keys},
        states=("robot_states",),  # LIBERO makes them from `obs`
    )


def _environment(data: Any) -> dict[str, Any]:
    """What the file says of its environment. robosuite's own files call it env_info."""
    found: dict[str, Any] = {"bddl_file_name": attribute(data, "bddl_file_name")}
    for name in ("env_args", "env_info", "problem_info"):
        with suppress(FormatError):
            found[name] = parse_json(name, attribute(data, name))
    settings = hint(found.get("env_args"), "env_kwargs") or found.get("env_info")
    rate = hint(settings, "control_freq")
    return {**found, "fps": rate if isinstance(rate, int | float) else None}


def _task_of(data: Any) -> Any:
    """The instruction for all the demonstrations, as Text, or None."""
    said = hint(attribute(data, "problem_info"), "language_instruction")  # LIBERO's
    if isinstance(said, list) and all(isinstance(word, str) for word in said):
        said = " ".join(said)
    said = said or hint(attribute(data, "env_args"), "lang")
    if isinstance(said, str):
        return lone_text(said.strip('"'))
    return next((text for name, text in text_attributes(data) if names_a_task(name)), None)


def _in_split(
    masks: Group, key: str, demos: Sequence[str], positions: np.ndarray
) -> LabelValues | None:
    try:
        members = set(masks.values_of(key))
    except FormatError:  # which only matters to episodes=
        return None
    return label_of([demos[at] in members for at in positions.tolist()])


def _names(is_libero: bool, options: ReadOptions, demo: Fields) -> Names:
    """The format's names. It reports if `obs` is absent, or may come after the actions."""
    chosen = [theirs or "" for ours, theirs in options.columns.items() if role_of(ours) == "obs"]
    takes_obs = not chosen or any(theirs.startswith("obs") for theirs in chosen)
    if is_libero and takes_obs and "obs" in demo and "next_obs" not in demo:
        because = (
            "LIBERO's own files have in each row the observation that its action returned, but "
            "regenerated copies may have the one before"
        )
        options.report_guess(STEPS, ACTION_FIRST, because)
    has_states = any(name.lower() in STATE_NAMES["obs"] for name in demo)
    if has_states and "obs" not in demo and not any(k.startswith("obs") for k in options.columns):
        options.diagnostics.report(
            "simulator-states",
            "there is no 'obs', so the simulator's 'states' were taken as the observations",
            'to take another array, name it with columns={"obs": ...}',
        )
    return _NAMES


def _filtered(masks: Group, key: str, demos: Sequence[str]) -> list[int]:
    """The positions of the demonstrations that a filter key lists."""
    positions, wanted = {name: at for at, name in enumerate(demos)}, masks.values_of(key)
    for name in wanted:
        if name not in positions:
            raise FormatError(f"its filter key {key!r} lists {name!r}, which is not in the file")
    return sorted(positions[name] for name in wanted)


def _arrays(name: str, demo: Any, task: Any) -> Fields:
    arrays = episode_group(name, demo)
    own = hint(attribute(demo, "ep_meta"), "lang")  # RoboCasa's
    if isinstance(own, str):
        arrays.setdefault("task", lone_text(own))
    elif task and not any(map(names_a_task, arrays)):
        arrays["task"] = task
    initial = dict(named_leaves(arrays.pop("initial_state", {})))
    if initial and "states" in arrays:  # Isaac Lab records each state after its step
        arrays["states"] = map_named(
            lambda key, after: _with_initial(initial.get(key), after), arrays["states"]
        )
    success, actions = attribute(demo, "success"), leaves(arrays.get("actions", ()))
    if isinstance(success, int) and actions and shape_of(actions[0]):
        arrays.setdefault("success", np.broadcast_to(bool(success), actions[0].shape[:1]))
    return arrays


def _with_initial(initial: Any, states: Any) -> Any:
    fits = bool(shape_of(states)) and shape_of(initial) == (1, *states.shape[1:])
    return Joined([initial, states]) if fits else states
