"""A Minari dataset in HDF5: a group for each episode, with one more observation than actions."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._formats.arrays import rows_of
from replaybank._formats.layouts.minari import MAIN_FILE, datasets_root
from replaybank._formats.writers.hdf5 import create_datasets, most_bytes, new_hdf5, put_rows
from replaybank._formats.writers.layout import (
    EPISODE,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Layout,
    Rules,
    as_plain_numbers,
    renamed,
)
from replaybank._formats.writers.minari_spaces import describe_environment
from replaybank._formats.writers.steps import Steps
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._store.schema import Spec

_LAYOUT_VERSION = "0.5.0"  # Minari refuses versions that are newer than itself


def write_minari(
    folder: Path, steps: Steps, layout: Layout, name: str, like: Any, losses: list[str]
) -> None:
    environment = describe_environment(steps, layout, like, losses)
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
        "replaybank": {"extras": lifted, "unknown_finals": unknown_finals},
    }
    (file.parent / "metadata.json").write_text(json.dumps(metadata), "ascii")


def _fit(path: tuple[Any, ...], spec: Spec) -> Spec | None:
    """A space is real, and its bounds are nested lists, which end at the first empty axis."""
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
    """Minari wants a version, and among its own datasets an id that equals the path."""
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


def _note_unknown_finals(steps: Steps, losses: list[str]) -> None:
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


def _write_episodes(root: Any, steps: Steps, layout: Layout, infos: Fields) -> None:
    per_step = _per_step(layout)
    reset_infos = map_leaves(lambda own: np.zeros((1, *own.spec.shape), own.spec.dtype), infos)
    columns = {"obs": layout.obs, "next_obs": layout.next_obs, "step": per_step, "infos": infos}
    done = 0
    for number, piece in _pieces(steps, columns):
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


def _pieces(steps: Steps, columns: Fields) -> Iterator[tuple[int, Fields]]:
    """Stretches of steps that each lie in one episode, with its number."""
    for numbers, chunk in steps.read((EPISODE, columns)):
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
            yield int(numbers[start]), rows_of(chunk, slice(start, stop))


def _final_row(next_obs: Nested, usable: bool) -> Nested:
    row = rows_of(next_obs, slice(-1, None))
    return row if usable else map_leaves(lambda leaf: np.full(leaf.shape, np.nan), row)


def _attributes(number: int, rewards: np.ndarray) -> dict[str, float]:
    kinds = ("sum", "mean", "std", "max", "min")
    summary = {f"rewards_{kind}": float(getattr(rewards, kind)()) for kind in kinds}
    return {"id": number, "total_steps": len(rewards), **summary}
