"""LeRobot v2 and v3: frames in Parquet, and cameras as videos or embedded images."""

import functools
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FormatError, MissingExtraError
from replaybank._formats.arrays import Encoded, Unreadable, View, shape_of
from replaybank._formats.containers.images import decoded
from replaybank._formats.containers.metadata import read_json
from replaybank._formats.containers.video import Frames, frame_shape
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.layouts.lerobot_index import Entry, Index, Tables
from replaybank._formats.part_names import with_defaults
from replaybank._formats.picking import picked
from replaybank._nested import Fields, map_leaves

_AFTER_THE_STEP = {
    **{"reward": "next.reward", "done": "next.done", "truncated": "next.truncated"},
    "success": "next.success",
}
_SMALLEST_VIDEO_BYTES = 200  # a Git LFS pointer is smaller


def is_lerobot(folder: Path) -> bool:
    return any((folder / name / "info.json").is_file() for name in ("meta", "meta_data"))


def read_lerobot(folder: Path, options: ReadOptions) -> Dataset:
    old = not (folder / "meta" / "info.json").exists()
    info = {} if old else read_json(folder / "meta" / "info.json")
    version, features = info.get("codebase_version", "v1"), info.get("features")
    if not re.match(r"v?[23]\.", str(version)) or not isinstance(features, dict):
        raise FormatError(
            f"it is a LeRobot {str(version)[:20]} dataset, and only v2 and v3 with their list of "
            "features are read; convert it with LeRobot's own script"
        )
    kinds = {name: own.get("dtype") for name, own in features.items() if isinstance(own, dict)}
    index = Index(folder, info)
    reader = _Reader(index, kinds)
    splits = index.splits()
    chosen = [index.entries[at] for at in picked(options.episodes, len(index.entries), splits)]
    episodes = [Episode(str(entry["episode_index"]), reader.arrays(entry)) for entry in chosen]
    cameras = [name for name, kind in kinds.items() if kind in ("video", "image")]
    names = _default_names(episodes[0].arrays.keys(), cameras)
    dataset = read_episodes(episodes, with_defaults(options, names))
    details = {"version": str(version), "splits": list(splits), "fps": index.fps}
    return replace(dataset, details=details)


def _default_names(present: Collection[str], cameras: list[str]) -> dict[str, str]:
    names = {ours: theirs for ours, theirs in _AFTER_THE_STEP.items() if theirs in present}
    names = {ours: theirs for ours, theirs in names.items() if ours not in present}
    obs = [name for name in present if name.startswith("observation.")]
    if cameras and not obs:
        obs = [name for name in present if name in ("state", "observation", "obs")]
    obs += [name for name in cameras if name in present and name not in obs]
    names.update(_nested_under("obs", "observation.", obs))
    if {"action", "actions"}.isdisjoint(present):
        parts = [name for name in present if name.startswith("action.")]
        names.update(_nested_under("action", "action.", parts))
    return names


def _nested_under(part: str, prefix: str, names: list[str]) -> dict[str, str]:
    """Dots nest, unless a name goes on from another, as "state.gripper" from "state"."""
    nested = {}
    for name in names:
        key = name.removeprefix(prefix)
        extends = any(name.startswith(f"{other}.") for other in names)
        nested[f"{part}.{key.replace('.', '_') if extends else key}"] = name
    return nested


class _Reader:
    def __init__(self, index: Index, kinds: dict[str, Any]) -> None:
        self._index, self._kinds = index, kinds
        self._tables = Tables(index, self._with_images)
        self._frame_shapes: dict[str, tuple[int, ...]] = {}

    def arrays(self, entry: Entry) -> Fields:
        columns, start, stop = self._tables.find(entry)
        arrays: Fields = map_leaves(
            lambda own: View(own, start, stop) if shape_of(own) else own, columns
        )
        times = arrays.get("timestamp")
        if shape_of(times)[1:] not in ((), (1,)) or not shape_of(times):
            times = np.arange(stop - start) / self._index.fps
        for name in (name for name, kind in self._kinds.items() if kind == "video"):
            arrays[name] = self._video(entry, name, times)
        return arrays

    def _with_images(self, columns: Fields) -> Fields:
        for name in (name for name in columns if self._kinds.get(name) == "image"):
            stored = columns[name].get("bytes") if isinstance(columns[name], dict) else None
            if isinstance(stored, Encoded):
                columns[name] = _or_the_reason(functools.partial(decoded, name, stored.rows))
        return columns

    def _video(self, entry: Entry, name: str, times: Any) -> Any:
        path, offset = self._index.video(entry, name)
        if not path.is_file() or path.stat().st_size < _SMALLEST_VIDEO_BYTES:
            return Unreadable(f"lacks its video {str(path.relative_to(self._index.folder))!r}")
        if name not in self._frame_shapes:
            self._frame_shapes[name] = _or_the_reason(lambda: frame_shape(path))
        shape = self._frame_shapes[name]
        if isinstance(shape, Unreadable):
            return shape
        return Frames(path, shape, times, offset, 1 / self._index.fps)


def _or_the_reason(make: Any) -> Any:
    """A camera that cannot be read at all is left out, like one whose files are missing."""
    try:
        return make()
    except (MissingExtraError, FormatError) as error:
        return Unreadable(f"cannot be read, since {error}")
