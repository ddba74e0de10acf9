"""A Minari dataset in HDF5: a group for each episode, with one more observation than actions."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._casting import INT64
from replaybank._errors import InputError
from replaybank._formats.arrays import rows_of
from replaybank._formats.containers.files import NOTE
from replaybank._formats.layouts.minari import MAIN_FILE, datasets_root
from replaybank._formats.writers.hdf5 import create_datasets, most_bytes, new_hdf5, put_rows
from replaybank._formats.writers.layout import (
    REWARD,
    TERMINATED,
    TRUNCATED,
    Layout,
    Rules,
    as_plain_numbers,
    renamed,
)
from replaybank._formats.writers.steps import ExportedSteps, OutputArray
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves
from replaybank._store.schema import Spec
from replaybank._store.spaces import spaces_of

_LAYOUT_VERSION = "0.5.0"  # Minari refuses versions that are newer than itself
Description = dict[str, Any]


def write_minari(
    folder: Path,
    steps: ExportedSteps,
    layout: Layout,
    note: Fields,
    name: str,
    like: Any,
    losses: list[str],
) -> None:
    environment = _describe_environment(steps, layout, like, losses)
    infos, lifted = _as_infos(layout.extras, losses)
    _note_unknown_finals(steps, losses)
    file = folder / "data" / MAIN_FILE
    file.parent.mkdir(parents=True)
    episodes, members = len(steps.lengths), {"obs": layout.obs, **_per_step(layout), "infos": infos}
    room = most_bytes({"episode": members}, steps.count + episodes, episodes)
    with new_hdf5(file, room) as root:
        _write_episodes(root, steps, layout, infos)
    unknown_finals = np.flatnonzero(~steps.final_known).tolist()
    metadata = {
        "dataset_id": name,
        "total_episodes": episodes,
        "total_steps": steps.count,
        "dataset_size": round(file.stat().st_size / 1e6, 1),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _LAYOUT_VERSION,
        **environment,
        NOTE: {"extras": lifted, "unknown_finals": unknown_finals, **note},
    }
    (file.parent / "metadata.json").write_text(json.dumps(metadata), "ascii")


def _fit(path: tuple[Any, ...], spec: Spec) -> Spec | None:
    """The Spec in which a space can hold a leaf: real, and with no empty axis before its last."""
    if path[0] not in ("obs", "action"):
        return spec
    fitted = as_plain_numbers(spec)
    return None if 0 in fitted.shape[:-1] else fitted


MINARI_RULES = Rules(_fit)


def can_mark_unknown(layout: Layout) -> bool:
    """Whether a final observation can be filled so that no reader could take it for a real one."""
    specs = [column.spec for column in leaves(layout.obs) if column.spec.nbytes]
    return all(spec.dtype.kind == "f" for spec in specs)


def dataset_id(folder: Path) -> str:
    """The id for a dataset here: it has a version, and under Minari's root it is the path."""
    root = datasets_root()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r"[^/]-v\d+$", name) else f"{name}-v0"


def _as_infos(extras: Fields, losses: list[str]) -> tuple[Fields, list[str]]:
    """What goes in `infos`, and which of its keys are extra fields in their own right."""
    others = dict(extras)
    infos = others.pop("infos") if isinstance(others.get("infos"), dict) else {}
    wanted = {name: name for name in others}
    for name in others:
        while wanted[name] in ("infos", *infos) or (
            wanted[name] != name and wanted[name] in others
        ):
            wanted[name] = f"extra_{wanted[name]}"
    others = renamed(others, wanted, losses)
    return {**infos, **others}, list(others)


def _note_unknown_finals(steps: ExportedSteps, losses: list[str]) -> None:
    if count := np.count_nonzero(~steps.final_known & steps.terminated):
        losses.append(
            f"{count:,} terminated episodes have no final observation, which Minari needs; the "
            "last one was repeated. Nothing bootstraps from it, and load knows it as unknown"
        )
    if count := np.count_nonzero(~steps.final_known & ~steps.terminated):
        losses.append(
            f"{count:,} truncated episodes have no final observation, which Minari needs; it was "
            "written as NaN, which load knows as unknown. For other readers, leave out those "
            "episodes' last steps with drop_unknown=True (--drop-unknown)"
        )


def _per_step(layout: Layout) -> Fields:
    return {
        "actions": layout.action,
        "rewards": REWARD,
        "terminations": TERMINATED,
        "truncations": TRUNCATED,
    }


def _write_episodes(root: Any, steps: ExportedSteps, layout: Layout, infos: Fields) -> None:
    per_step = _per_step(layout)
    reset_infos = map_leaves(lambda leaf: np.zeros((1, *leaf.spec.shape), leaf.spec.dtype), infos)
    columns = {"obs": layout.obs, "next_obs": layout.next_obs, "step": per_step, "infos": infos}
    done = 0
    for number, piece in steps.by_episode(columns):
        length = int(steps.lengths[number])
        if done == 0:
            group = root.create_group(f"episode_{number}")
            obs_sets = create_datasets(group, {"observations": layout.obs}, length + 1)
            step_sets = create_datasets(group, per_step, length)
            info_sets = create_datasets(group.create_group("infos"), infos, length + 1)
            put_rows(info_sets, 0, reset_infos)
            rewards = []
        put_rows(obs_sets, done, piece["obs"])
        put_rows(step_sets, done, piece["step"])
        put_rows(info_sets, done + 1, piece["infos"])
        rewards.append(piece["step"]["rewards"])
        done += len(rewards[-1])
        if done == length:
            usable = steps.final_known[number] or steps.terminated[number]
            put_rows(obs_sets, length, _final_row(piece["next_obs"], usable))
            group.attrs.update(_attributes(number, np.concatenate(rewards, dtype=np.float64)))
            done = 0


def _final_row(next_obs: Nested, usable: bool) -> Nested:
    row = rows_of(next_obs, slice(-1, None))
    return row if usable else map_leaves(lambda leaf: np.full(leaf.shape, np.nan), row)


def _attributes(number: int, rewards: np.ndarray) -> dict[str, float]:
    kinds = ("sum", "mean", "std", "max", "min")
    summary = {f"rewards_{kind}": float(getattr(rewards, kind)()) for kind in kinds}
    return {"id": number, "total_steps": len(rewards), **summary}


def _describe_environment(
    steps: ExportedSteps, layout: Layout, like: Any, losses: list[str]
) -> Fields:
    """Entries for metadata.json. Without `like`, the spaces are ones that hold the data."""
    spaces = None if like is None else dict(named_leaves(_by_part(like)))

    def describe(column: OutputArray) -> Description:
        if spaces is None:
            return _derived(column, steps)
        return _given(column, spaces[column.name], losses)

    return {
        "observation_space": json.dumps(_nested(layout.obs, describe)),
        "action_space": json.dumps(_nested(layout.action, describe)),
        **_env_spec(like, losses),
    }


def require_matching_spaces(like: Any, fields: Fields) -> None:
    for name, space in _by_part(like).items():
        theirs, ours = (
            {leaf_name: tuple(leaf.shape) for leaf_name, leaf in named_leaves(node, name)}
            for node in (space, fields[name])
        )
        if theirs != ours:
            raise InputError(f"like has the shapes {theirs}, but the steps have {ours}")


def _by_part(like: Any) -> Fields:
    return dict(zip(("obs", "action"), spaces_of(like), strict=True))


def _nested(columns: Nested, describe: Callable[[OutputArray], Description]) -> Description:
    if isinstance(columns, tuple):
        return {"type": "Tuple", "subspaces": [_nested(leaf, describe) for leaf in columns]}
    if isinstance(columns, dict):
        members = {key: _nested(leaf, describe) for key, leaf in columns.items()}
        return {"type": "Dict", "subspaces": members}
    return describe(columns)


def _given(column: OutputArray, space: Any, losses: list[str]) -> Description:
    if (dtype := np.dtype(space.dtype)) != column.spec.dtype:
        losses.append(
            f"{column.name} was written as {column.spec.dtype}, but its space is {dtype}; "
            "to convert the values, load them with like="
        )
    if hasattr(space, "low"):
        return _box(Spec(space.shape, dtype), space.low, space.high)
    if hasattr(space, "nvec"):
        start = getattr(space, "start", np.zeros_like(space.nvec))
        sizes = {"nvec": space.nvec.tolist(), "start": start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(dtype), **sizes}
    if hasattr(space, "start"):
        return _discrete(int(space.start), int(space.n))
    if hasattr(space, "n"):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return _widest_box(column.spec)


def _derived(column: OutputArray, steps: ExportedSteps) -> Description:
    """A space that holds the data. That shows no true bounds, so a box is as wide as its type."""
    if column.spec == Spec((), INT64):
        successor = column.as_next_obs()
        least = most = 0
        for chunk in steps.read((column, successor) if column.path[0] == "obs" else (column,)):
            least, most = min(least, int(np.min(chunk))), max(most, int(np.max(chunk)))
        if most - least < LARGEST_COUNT:
            return _discrete(least, most - least + 1)
    return _widest_box(column.spec)


def _widest_box(spec: Spec) -> Description:
    if spec.dtype.kind in "iu":
        return _box(spec, np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
    return _box(spec, 0, 1) if spec.dtype.kind == "b" else _box(spec, -np.inf, np.inf)


def _box(spec: Spec, low: Any, high: Any) -> Description:
    low, high = (np.full(spec.shape, bound, spec.dtype).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": str(spec.dtype), "shape": spec.shape, "low": low, "high": high}


def _discrete(start: int, count: int) -> Description:
    return {"type": "Discrete", "dtype": "int64", "start": start, "n": count}


def _env_spec(like: Any, losses: list[str]) -> Fields:
    if hasattr(like, "single_observation_space"):  # its own spec would make many environments
        like = getattr(like.unwrapped, "envs", [None])[0]
    spec = getattr(like, "spec", None)
    try:
        return {} if spec is None else {"env_spec": spec.to_json()}
    except (TypeError, ValueError):
        losses.append("the environment's spec is not JSON, so Minari cannot recover it")
        return {}
