"""LeRobot v2 and v3: frames in Parquet, and cameras as videos or embedded images."""

import functools
import itertools
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Encoded, Unavailable, part_of, release, shape_of
from replaybank._formats.columns import Names
from replaybank._formats.containers.arrow import ArrowFile, SmallTables
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.images import VideoFrames, decoded, first_sound, or_unavailable
from replaybank._formats.dataset import LabelValues, ReadOptions
from replaybank._formats.diagnostics import Diagnostic, Diagnostics
from replaybank._formats.episodes import EpisodeList, listed
from replaybank._formats.labels import label_of
from replaybank._formats.layouts.lerobot_metadata import Entry, MetaFolder, is_seconds
from replaybank._formats.layouts.lerobot_note import LeRobotNote
from replaybank._frames import Camera, File, VideoFile
from replaybank._nested import Fields, map_leaves

_AFTER_THE_STEP = {
    **{"reward": "next.reward", "done": "next.done", "truncated": "next.truncated"},
    "success": "next.success",
}
_INFO_PATHS = ("meta/info.json", "meta_data/info.json")  # the second is version 1's
_SMALLEST_VIDEO_BYTES = 200  # a Git LFS pointer is smaller


class _Span(NamedTuple):
    """An episode's rows in a file."""

    columns: Fields
    start: int
    stop: int
    times: np.ndarray | None
    task: int | None  # the first row's task_index
    changes_task: bool


def matches(container: Container, options: ReadOptions) -> bool:
    folder = container.folder
    return folder is not None and any((folder / path).is_file() for path in _INFO_PATHS)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    assert container.folder is not None
    metadata = MetaFolder(container.folder, options.diagnostics)
    tables = _Tables(metadata, container.stack.enter_context(closing(SmallTables())))
    note = LeRobotNote(metadata, options)
    reader, splits = _Reader(metadata, tables, note, options.diagnostics), metadata.splits()
    return EpisodeList(
        [entry["episode_index"] for entry in metadata.entries],
        lambda at: reader.arrays(metadata.entries[at]),
        lambda arrays: _names(arrays.keys(), list(metadata.cameras), note),
        splits,
        details={"version": metadata.version, "splits": list(splits), "fps": metadata.fps},
        info=reader.info,
        labels={"task": reader.tasks},
        note=note.labels,
    )


def _names(present: Collection[str], cameras: list[str], note: LeRobotNote) -> Names:
    names = {
        ours: theirs
        for ours, theirs in _AFTER_THE_STEP.items()
        if theirs in present and ours not in present
    }
    if note.parts:
        return names | note.names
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


class _Tables:
    """Finds rows by their own episode_index, since the metadata's file numbers can be stale."""

    def __init__(self, metadata: MetaFolder, small: SmallTables) -> None:
        self._metadata, self._small = metadata, small
        self._first_images: dict[str, np.ndarray] = {}
        self._opened: dict[Path, dict[int, list[_Span]]] = {}
        self._damage: FormatError | None = None

    def find(self, entry: Entry) -> _Span:
        number, named = entry["episode_index"], self._metadata.table(entry)
        is_there = named in self._opened or (named is not None and named.is_file())
        found = self._spans_in(named).get(number) if named and is_there else None
        found = found or self._everywhere.get(number, [])
        if not found and self._damage:
            raise self._damage
        rows = sum(span.stop - span.start for span in found)
        if len(found) != 1 or entry.get("length") not in (None, rows):
            raise FormatError(
                f"the episode {number} should have {entry.get('length', 'its')} rows in "
                f"{named.name if named else 'data'!r}, but {rows:,} were found, in {len(found)} "
                "run(s) of rows; fetch it again, or leave it out with episodes="
            )
        return found[0]

    @functools.cached_property
    def _everywhere(self) -> dict[int, list[_Span]]:
        spans: dict[int, list[_Span]] = {}
        for path in sorted((self._metadata.folder / "data").rglob("*.parquet")):
            try:
                for number, found in self._spans_in(path).items():
                    spans.setdefault(number, []).extend(found)
            except FormatError as error:  # it matters only if an episode is nowhere else
                self._damage = self._damage or error
        return spans

    def _spans_in(self, path: Path) -> dict[int, list[_Span]]:
        if path not in self._opened:
            self._opened[path] = _spans(
                path, self._with_images(ArrowFile(path, self._small).columns())
            )
        return self._opened[path]

    def _with_images(self, columns: Fields) -> Fields:
        for name in columns.keys() & self._metadata.cameras.keys():
            stored = columns[name].get("bytes") if isinstance(columns[name], dict) else None
            if isinstance(stored, Encoded):
                columns[name] = or_unavailable(functools.partial(self._images, name, stored.rows))
        return columns

    def _images(self, name: str, encoded: Array) -> Any:
        """The images of one file. Only the first file's are looked at for their shape."""
        if name not in self._first_images:
            images = decoded(name, encoded)
            shape = images.shape[1:]
            channel = (1,) if len(shape) == 2 and self._metadata.is_depth(name) else ()
            self._first_images[name] = np.empty(shape + channel, images.dtype)
        return decoded(name, encoded, self._first_images[name])


class _Reader:
    """Gives each episode's rows and cameras as lazy arrays."""

    def __init__(
        self, metadata: MetaFolder, tables: _Tables, note: LeRobotNote, diagnostics: Diagnostics
    ) -> None:
        self._note = note
        self._metadata, self._tables, self._diagnostics = metadata, tables, diagnostics
        self._videos = {
            name: _Videos(metadata, name, diagnostics)
            for name, kind in metadata.cameras.items()
            if kind == "video"
        }
        self._spans: dict[int, _Span] = {}  # of the episodes that are read, by their numbers
        self._flaws: set[FormatError] = set()

    def arrays(self, entry: Entry) -> Fields:
        span = self._spans[entry["episode_index"]] = self._tables.find(entry)
        columns, start, stop, times, *_ = span
        if (flaw := entry.get("flaw")) and flaw not in self._flaws:
            self._flaws.add(flaw)
            message = f"episodes from {entry['episode_index']} on were found without their list"
            self._diagnostics.report("wrong-count", f"{message}, since {flaw}")
        arrays: Fields = map_leaves(lambda member: part_of(member, start, stop), columns)
        if times is None:
            times = np.arange(stop - start) / self._metadata.fps
        arrays |= {name: videos.frames(entry, times) for name, videos in self._videos.items()}
        return self._note.arrays(arrays, entry["episode_index"]) if self._note.parts else arrays

    def info(self, file_names: Names) -> dict[str, Any]:
        """Buffer.info. Only now is it known which cameras are read, and so whose flaws matter."""
        metadata, dimensions, units = self._metadata, {}, {}
        keys = self._note.keys(file_names)
        for ours, theirs in keys.items():
            if not self._note.parts and (names := metadata.dimensions(theirs)):
                dimensions[ours] = names
            if theirs in self._videos:
                self._videos[theirs].report_overlaps(ours)
            if metadata.is_depth(theirs) and theirs not in self._videos:
                units[ours] = metadata.settings(theirs).get("depth_unit")
            elif metadata.depth(theirs):  # other videos of depth give their codes
                units[ours] = "mm"
        return {
            **self._note.info,
            **{key: metadata.info.get(key) for key in ("fps", "robot_type")},
            "tasks": metadata.tasks or None,
            "names": dimensions or self._note.info.get("names"),
            "depth_units": units or None,
            "lerobot_keys": keys,
        }

    def tasks(self, positions: np.ndarray) -> LabelValues | None:
        """Each episode's task, by its first row's task_index or else by its entry."""
        texts, changing = [], []
        for entry in map(self._metadata.entries.__getitem__, positions.tolist()):
            span, named = self._spans[entry["episode_index"]], entry.get("tasks")
            known = span.task is not None and 0 <= span.task < len(self._metadata.tasks)
            first = named[0] if isinstance(named, list) and named else named
            text = self._metadata.tasks[span.task or 0] if known else None
            texts.append(text or (first if isinstance(first, str) else ""))
            changing += [entry["episode_index"]] * span.changes_task
        if changing and any(texts):
            self._diagnostics.report(
                "changing-task",
                f"the task changes within {listed(changing)}; the label has the first",
                'each step\'s is info["tasks"][task_index]',
            )
        return label_of(texts) if any(texts) else None


class _Videos:
    """One camera's videos. Only the first sound one is opened, for the shape of its frames."""

    def __init__(self, metadata: MetaFolder, name: str, diagnostics: Diagnostics) -> None:
        self._metadata, self._name, self._diagnostics = metadata, name, diagnostics
        self._paths = {e["episode_index"]: metadata.video(e, name) for e in metadata.entries}
        self._entries: dict[str | None, list[Entry]] = {}
        for entry, path in zip(metadata.entries, self._paths.values(), strict=True):
            self._entries.setdefault(path, []).append(entry)
        self._files: dict[str | None, Any] = {}
        self._camera: Any = None
        self._overlapping: set[int | str] = set()
        self._read: list[int] = []

    def frames(self, entry: Entry, times: np.ndarray) -> Any:
        if isinstance(video := self._video_of(entry), Unavailable):
            return video
        number = entry["episode_index"]
        self._camera = self._camera or or_unavailable(
            lambda: first_sound(self._camera_at, [entry, *self._metadata.entries]), "damaged-video"
        )
        self._read.append(number)
        is_readable = isinstance(self._camera, Camera)
        return VideoFrames(video.clip(number, times), self._camera) if is_readable else self._camera

    def _camera_at(self, entry: Entry) -> Camera:
        if isinstance(video := self._video_of(entry), Unavailable):
            raise FormatError(video.reason)
        return Camera(self._name, video.clip(entry["episode_index"], np.zeros(1)))

    def _video_of(self, entry: Entry) -> Any:
        path = self._paths[entry["episode_index"]]
        if path not in self._files:
            self._files[path] = or_unavailable(lambda: self._video(path), "damaged-video")
        if isinstance(video := self._files[path], Unavailable):
            return video
        if len(self._entries[path]) > 1 and self._span(entry)[0] is None:
            reason = f"has no from_timestamp to find it in {video.file.name!r}"
            return Unavailable(reason, "missing-video")
        return video

    def report_overlaps(self, field: str) -> None:
        if found := [number for number in self._read if number in self._overlapping]:
            message = (
                f"the frames of {field!r} in {listed(found)} are claimed by another episode too, "
                "so they may be the wrong ones"
            )
            advice = "correct from_timestamp and to_timestamp, or leave them out with episodes="
            self._diagnostics.add(Diagnostic("overlapping-videos", message, advice, field))

    def _span(self, entry: Entry) -> tuple[Any, Any]:
        start, stop = (entry.get(f"videos/{self._name}/{end}_timestamp") for end in ("from", "to"))
        return start if is_seconds(start) else None, stop if is_seconds(stop) else None

    def _video(self, name: str | None) -> VideoFile | Unavailable:
        if name is None:
            return Unavailable("lacks its video, which the metadata does not name", "missing-video")
        path, entries = self._metadata.folder / name, self._entries[name]
        if not path.is_file() or path.stat().st_size < _SMALLEST_VIDEO_BYTES:
            return Unavailable(f"lacks its video {name!r}", "missing-video")
        spans = {entry["episode_index"]: self._span(entry) for entry in entries}
        if len(spans) > 1:
            spans = {number: span for number, span in spans.items() if span[0] is not None}
        depth = self._metadata.depth(self._name) or self._metadata.is_depth(self._name)
        video = VideoFile(File(path, name), spans, depth)
        self._overlapping.update(*video.overlaps())
        return video


def _spans(path: Path, columns: Fields) -> dict[int, list[_Span]]:
    numbers, frames, tasks = (
        _integers(columns.get(name)) for name in ("episode_index", "frame_index", "task_index")
    )
    times = _numbers(columns.get("timestamp"))
    if numbers is None:
        raise FormatError(f"{path.name!r} has no column episode_index of whole numbers")
    changes = numbers[1:] != numbers[:-1]
    if frames is not None and (back := np.flatnonzero((frames[1:] <= frames[:-1]) & ~changes)).size:
        raise FormatError(
            f"frame_index goes back at row {back[0] + 1} of {path.name!r}; sort the rows"
        )
    bounds = [0, *(np.flatnonzero(changes) + 1).tolist(), len(numbers)] if len(numbers) else []
    spans: dict[int, list[_Span]] = {}
    for start, stop in itertools.pairwise(bounds):
        task = None if tasks is None else int(tasks[start])
        changes_task = tasks is not None and bool((tasks[start:stop] != task).any())
        span = _Span(
            columns, start, stop, None if times is None else times[start:stop], task, changes_task
        )
        spans.setdefault(int(numbers[start]), []).append(span)
    return spans


def _numbers(column: Any) -> np.ndarray | None:
    """A column with one number in each row, or None."""
    if not shape_of(column) or column.shape[1:] not in ((), (1,)) or column.dtype.kind not in "iuf":
        return None
    values: np.ndarray = column[:].reshape(-1)
    release(column)
    return values


def _integers(column: Any) -> np.ndarray | None:
    values = _numbers(column)
    if values is None or values.dtype.kind != "f":
        return values
    is_whole = np.isfinite(values).all() and (values == values.round().clip(-(2**53), 2**53)).all()
    return values if is_whole else None
