"""`data/demo_N` groups, as robomimic, robosuite, LIBERO and Isaac Lab write them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Joined, shape_of
from replaybank._formats.containers.hdf5 import Group, attribute, whole
from replaybank._formats.containers.metadata import hint, numbered
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.findings import report
from replaybank._formats.picking import picked
from replaybank._nested import Fields, leaves, map_named, named_leaves


def is_robomimic(root: Mapping[str, Any]) -> bool:
    return isinstance(data := root.get("data"), Mapping) and bool(numbered(data, "demo_"))


def read_robomimic(root: Mapping[str, Any], options: ReadOptions) -> Dataset:
    data, masks = root["data"], root.get("mask", {})
    names = numbered(data, "demo_")
    if strangers := sorted(name for name in {*data} - {*names} if isinstance(data[name], Mapping)):
        report(
            "skipped-episodes",
            f"skipped {len(strangers):,} groups not named like demo_7, as {strangers[0]!r}",
            "if they are demonstrations, rename them",
        )
    keys = list(masks) if isinstance(masks, Group) else []
    splits = {key: functools.partial(_filtered, masks, key, names) for key in keys}
    chosen = [names[at] for at in picked(options.episodes, len(names), splits)]
    episodes = [Episode(name, _arrays(name, data[name])) for name in chosen]
    dataset = read_episodes(episodes, options)
    if "obs" not in episodes[0].arrays and not any(k.startswith("obs") for k in options.columns):
        report(
            "simulator-states",
            "there is no 'obs', so the simulator's 'states' were taken as the observations",
            'to take another array, name it with columns={"obs": ...}',
        )
    env = hint(attribute(data, "env_args"), "env_name") or attribute(data, "env")
    details = {
        "env": env if isinstance(env, str) else None,
        "splits": keys,
        "image_convention": attribute(data, "macros_image_convention"),
    }
    return replace(dataset, details={key: value for key, value in details.items() if value})


def _filtered(masks: Group, key: str, names: Sequence[str]) -> list[int]:
    positions, wanted = {name: at for at, name in enumerate(names)}, masks.values_of(key)
    for name in (name for name in wanted if name not in positions):
        raise FormatError(f"its filter key {key!r} lists {name!r}, which is not in the file")
    return sorted(positions[name] for name in wanted)


def _arrays(name: str, demo: Any) -> Fields:
    if not isinstance(demo, Mapping):
        raise FormatError(f"the episode {name!r} {getattr(demo, 'reason', 'is not a group')}")
    arrays: Fields = dict(whole(demo))
    initial = dict(named_leaves(arrays.pop("initial_state", {})))
    if initial and "states" in arrays:  # Isaac Lab records each state after its step
        arrays["states"] = map_named(
            lambda key, after: _after(initial.get(key), after), arrays["states"]
        )
    success, actions = attribute(demo, "success"), leaves(arrays.get("actions", ()))
    if isinstance(success, int) and actions and shape_of(actions[0]):
        arrays.setdefault("success", np.broadcast_to(bool(success), actions[0].shape[:1]))
    return arrays


def _after(initial: Any, states: Any) -> Any:
    fits = bool(shape_of(states)) and shape_of(initial) == (1, *states.shape[1:])
    return Joined([initial, states]) if fits else states
