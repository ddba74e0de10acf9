"""LeRobot v2 and v3: frames in Parquet, and cameras as videos or embedded images."""

import functools
import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaybank._errors import FormatError, MissingExtraError
from replaybank._formats.arrays import Encoded, Unreadable, View, release, shape_of
from replaybank._formats.columns import (
    Names,
)
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.frames import Frames, decoded, frame_shape
from replaybank._formats.containers.metadata import inside, is_count, read_json, read_json_lines
from replaybank._formats.dataset import ReadOptions, Splits
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, map_leaves

_AFTER_THE_STEP = {
    **{"reward": "next.reward", "done": "next.done", "truncated": "next.truncated"},
    "success": "next.success",
}
_INFO_PATHS = ("meta/info.json", "meta_data/info.json")  # the second is version 1's
_SMALLEST_VIDEO_BYTES = 200  # a Git LFS pointer is smaller
Entry: TypeAlias = dict[str, Any]  # an episode's line or row in the metadata
Span: TypeAlias = tuple[Fields, int, int]  # a file's columns, and a range of rows in them

_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?([0-9]?)d)?\}")
_LOCATING = re.compile(r"episode_index|length|(data|videos/.+)/(\w+_index|from_timestamp)")


def matches(container: Container, options: ReadOptions) -> bool:
    folder = container.folder
    return folder is not None and any((folder / path).is_file() for path in _INFO_PATHS)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    folder = container.folder
    assert folder is not None
    old = not (folder / "meta" / "info.json").exists()
    info = {} if old else read_json(folder / "meta" / "info.json")
    version, features = info.get("codebase_version", "v1"), info.get("features")
    if not re.match(r"v?[23]\.", str(version)) or not isinstance(features, dict):
        raise FormatError(
            f"it is a LeRobot {str(version)[:20]} dataset, and only v2 and v3 with their list of "
            "features are read; convert it with LeRobot's own script"
        )
    kinds = {name: spec.get("dtype") for name, spec in features.items() if isinstance(spec, dict)}
    cameras = [name for name, kind in kinds.items() if kind in ("video", "image")]
    index = _Index(folder, info, options.diagnostics)
    reader, splits = _Reader(index, kinds), index.splits()
    return EpisodeList(
        [entry["episode_index"] for entry in index.entries],
        lambda at: reader.arrays(index.entries[at]),
        lambda arrays: _names(arrays.keys(), cameras),
        splits,
        details={"version": str(version), "splits": list(splits), "fps": index.fps},
    )


def _names(present: Collection[str], cameras: list[str]) -> Names:
    names = {
        ours: theirs
        for ours, theirs in _AFTER_THE_STEP.items()
        if theirs in present and ours not in present
    }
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
    """Our names for a field's parts. Dots nest, but not in "state.gripper" beside "state"."""
    nested = {}
    for name in names:
        key = name.removeprefix(prefix)
        extends = any(name.startswith(f"{other}.") for other in names)
        nested[f"{part}.{key.replace('.', '_') if extends else key}"] = name
    return nested


class _Index:
    """The metadata's list of episodes, and the files that it names for each."""

    def __init__(self, folder: Path, info: dict[str, Any], diagnostics: Diagnostics) -> None:
        self.folder, self._info = folder, info
        self._in_shards = "3." in str(info["codebase_version"])[:3]
        self.fps = _number("fps", info.get("fps", 30), 1e-6)
        listed = (
            self._rows() if self._in_shards else read_json_lines(folder / "meta/episodes.jsonl")
        )
        if not all(is_count(entry.get("episode_index")) for entry in listed):
            raise FormatError("its list of episodes has one with no episode_index; fetch it again")
        by_number = {entry["episode_index"]: entry for entry in listed}
        self.entries = [by_number[number] for number in sorted(by_number)]
        if is_count(total := info.get("total_episodes")) and total != len(self.entries):
            diagnostics.report(
                "wrong-count",
                f"info.json counts {total:,} episodes, but their list has {len(self.entries):,}",
                "if some are missing, fetch it again",
            )

    def splits(self) -> Splits:
        named = self._info.get("splits")
        found = {
            name: re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", str(span))
            for name, span in (named.items() if isinstance(named, dict) else ())
        }
        return {
            name: functools.partial(self._between, int(span[1]), int(span[2]))
            for name, span in found.items()
            if span
        }

    def table(self, entry: Entry) -> Path:
        return self._path("data_path", entry, "data")

    def video(self, entry: Entry, name: str) -> tuple[Path, float]:
        """The file, and the second in it at which the episode starts."""
        offset = entry.get(f"videos/{name}/from_timestamp") if self._in_shards else 0.0
        path = self._path("video_path", {**entry, "video_key": name}, f"videos/{name}")
        return path, _number(f"the start of the video {name!r}", offset, 0.0)

    def _between(self, first: int, stop: int) -> list[int]:
        return [
            at for at, entry in enumerate(self.entries) if first <= entry["episode_index"] < stop
        ]

    def _rows(self) -> list[Entry]:
        entries: list[Entry] = []
        for file in map(ArrowFile, sorted((self.folder / "meta/episodes").rglob("*.parquet"))):
            names = list(filter(_LOCATING.fullmatch, file.schema.names))
            with file.reading():
                columns = [[v for b in file.batches(n) for v in b.to_pylist()] for n in names]
            entries += [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=False)]
        return entries

    def _path(self, template: str, entry: Entry, prefix: str) -> Path:
        """Fills in a path template. str.format would let a file's text reach attributes."""
        size = self._info.get("chunks_size")
        values = {key.removeprefix(f"{prefix}/"): value for key, value in entry.items()}
        values["episode_chunk"] = entry["episode_index"] // (
            size if is_count(size) and size else 1000
        )
        pattern = self._info.get(template)
        if not isinstance(pattern, str):
            raise FormatError(f"its info.json has no {template}")
        filled = _PLACEHOLDER.sub(lambda m: str(values.get(m[1])).zfill(int(m[2] or 0)), pattern)
        return inside(self.folder, filled)


class _Tables:
    """Finds rows by their own episode_index, since the metadata's file numbers can be stale."""

    def __init__(self, index: _Index, prepare: Callable[[Fields], Fields]) -> None:
        self._index, self._prepare = index, prepare
        self._opened: dict[Path, dict[int, list[Span]]] = {}

    def find(self, entry: Entry) -> Span:
        number, named = entry["episode_index"], self._index.table(entry)
        found = self._spans_in(named).get(number) if named.is_file() else None
        found = found or self._everywhere.get(number, [])
        rows = sum(stop - start for _, start, stop in found)
        if len(found) != 1 or entry.get("length") not in (None, rows):
            raise FormatError(
                f"the episode {number} should have {entry.get('length')} rows in {named.name!r}, "
                f"but {rows:,} were found, in {len(found)} run(s) of rows; fetch it again, or "
                "leave it out with episodes="
            )
        return found[0]

    @functools.cached_property
    def _everywhere(self) -> dict[int, list[Span]]:
        spans: dict[int, list[Span]] = {}
        for path in sorted((self._index.folder / "data").rglob("*.parquet")):
            for number, found in self._spans_in(path).items():
                spans.setdefault(number, []).extend(found)
        return spans

    def _spans_in(self, path: Path) -> dict[int, list[Span]]:
        if path not in self._opened:
            self._opened[path] = _spans(path, self._prepare(ArrowFile(path).columns()))
        return self._opened[path]


class _Reader:
    """Gives each episode's rows and cameras as lazy arrays."""

    def __init__(self, index: _Index, kinds: dict[str, Any]) -> None:
        self._index, self._kinds = index, kinds
        self._tables = _Tables(index, self._with_images)
        self._frame_shapes: dict[str, tuple[int, ...]] = {}

    def arrays(self, entry: Entry) -> Fields:
        columns, start, stop = self._tables.find(entry)
        arrays: Fields = map_leaves(
            lambda array: View(array, start, stop) if shape_of(array) else array, columns
        )
        times = arrays.get("timestamp")
        if shape_of(times)[1:] not in ((), (1,)) or not shape_of(times):
            times = np.arange(stop - start) / self._index.fps
        for name, kind in self._kinds.items():
            if kind == "video":
                arrays[name] = self._video(entry, name, times)
        return arrays

    def _with_images(self, columns: Fields) -> Fields:
        for name, member in columns.items():
            stored = member.get("bytes") if isinstance(member, dict) else None
            if self._kinds.get(name) == "image" and isinstance(stored, Encoded):
                columns[name] = _or_unreadable(functools.partial(decoded, name, stored.rows))
        return columns

    def _video(self, entry: Entry, name: str, times: Any) -> Any:
        path, offset = self._index.video(entry, name)
        if not path.is_file() or path.stat().st_size < _SMALLEST_VIDEO_BYTES:
            return Unreadable(f"lacks its video {str(path.relative_to(self._index.folder))!r}")
        if name not in self._frame_shapes:
            self._frame_shapes[name] = _or_unreadable(lambda: frame_shape(path))
        shape = self._frame_shapes[name]
        if isinstance(shape, Unreadable):
            return shape
        return Frames(path, shape, times, offset, 1 / self._index.fps)


def _or_unreadable(make: Any) -> Any:
    """What `make` returns, or an Unreadable, so that a camera that cannot be read is left out."""
    try:
        return make()
    except (MissingExtraError, FormatError) as error:
        return Unreadable(f"cannot be read, since {error}")


def _spans(path: Path, columns: Fields) -> dict[int, list[Span]]:
    numbers, frames = (_integers(columns.get(name)) for name in ("episode_index", "frame_index"))
    if numbers is None:
        raise FormatError(f"{path.name!r} has no column episode_index")
    changes = numbers[1:] != numbers[:-1]
    if frames is not None and (back := np.flatnonzero((frames[1:] <= frames[:-1]) & ~changes)).size:
        raise FormatError(
            f"frame_index goes back at row {back[0] + 1} of {path.name!r}; sort the rows"
        )
    bounds = [0, *(np.flatnonzero(changes) + 1).tolist(), len(numbers)] if len(numbers) else []
    spans: dict[int, list[Span]] = {}
    for start, stop in itertools.pairwise(bounds):
        spans.setdefault(int(numbers[start]), []).append((columns, start, stop))
    return spans


def _integers(column: Any) -> np.ndarray | None:
    if not shape_of(column) or column.shape[1:] not in ((), (1,)) or column.dtype.kind not in "iu":
        return None
    values: np.ndarray = column[:].reshape(-1)
    release(column)
    return values


def _number(name: str, value: Any, least: float) -> float:
    if not isinstance(value, int | float) or not least <= value < 1e12:
        raise FormatError(f"its metadata gives {name} as {value!r}; fetch it again")
    return float(value)
