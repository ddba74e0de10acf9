"""LeRobot v2 and v3: frames in Parquet, and cameras as videos or embedded images."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError, MissingExtraError
from replaybank._formats.arrays import Encoded, Unavailable, part_of, release, shape_of
from replaybank._formats.columns import Names
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.frames import Frames, decoded, frame_shape
from replaybank._formats.dataset import Label, ReadOptions
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.episodes import EpisodeList, listed
from replaybank._formats.labels import label_of
from replaybank._formats.layouts.lerobot_metadata import Entry, Metadata, is_seconds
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
    task: int | None  # the first row's task_index
    changes_task: bool


def matches(container: Container, options: ReadOptions) -> bool:
    folder = container.folder
    return folder is not None and any((folder / path).is_file() for path in _INFO_PATHS)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    assert container.folder is not None
    metadata = Metadata(container.folder, options.diagnostics)
    reader, splits = _Reader(metadata, options.diagnostics), metadata.splits()
    return EpisodeList(
        [entry["episode_index"] for entry in metadata.entries],
        lambda at: reader.arrays(metadata.entries[at]),
        lambda arrays: _names(arrays.keys(), list(reader.cameras)),
        splits,
        details={"version": metadata.version, "splits": list(splits), "fps": metadata.fps},
        info=functools.partial(_info, metadata),
        labels={"task": reader.tasks},
    )


def _info(metadata: Metadata, file_names: Names) -> dict[str, Any]:
    dimensions = {}
    for ours, theirs in file_names.items():
        names = metadata.features.get(theirs, {}).get("names")
        if isinstance(names, dict) and len(names) == 1:  # as {"motors": [...]}
            (names,) = names.values()
        if names:
            dimensions[ours] = names
    return {
        **{key: metadata.info.get(key) for key in ("fps", "robot_type")},
        "tasks": metadata.tasks or None,
        "names": dimensions or None,
        "lerobot_keys": dict(file_names),
    }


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


class _Tables:
    """Finds rows by their own episode_index, since the metadata's file numbers can be stale."""

    def __init__(self, metadata: Metadata, prepare: Callable[[Fields], Fields]) -> None:
        self._metadata, self._prepare = metadata, prepare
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
            self._opened[path] = _spans(path, self._prepare(ArrowFile(path).columns()))
        return self._opened[path]


class _Reader:
    """Gives each episode's rows and cameras as lazy arrays."""

    def __init__(self, metadata: Metadata, diagnostics: Diagnostics) -> None:
        self._metadata, self._diagnostics = metadata, diagnostics
        kinds = {name: spec.get("dtype") for name, spec in metadata.features.items()}
        self.cameras = {name: kind for name, kind in kinds.items() if kind in ("video", "image")}
        self._tables = _Tables(metadata, self._with_images)
        self._frame_shapes: dict[str, tuple[int, ...]] = {}
        self._flaws: set[FormatError] = set()

    def arrays(self, entry: Entry) -> Fields:
        columns, start, stop, *_ = self._tables.find(entry)
        if (flaw := entry.get("flaw")) and flaw not in self._flaws:
            self._flaws.add(flaw)
            message = f"episodes from {entry['episode_index']} on were found without their list"
            self._diagnostics.report("wrong-count", f"{message}, since {flaw}")
        arrays: Fields = map_leaves(lambda member: part_of(member, start, stop), columns)
        times = arrays.get("timestamp")
        if shape_of(times)[1:] not in ((), (1,)) or not shape_of(times):
            times = np.arange(stop - start) / self._metadata.fps
        for name, kind in self.cameras.items():
            if kind == "video":
                arrays[name] = self._video(entry, name, times)
        return arrays

    def tasks(self, positions: np.ndarray) -> Label | None:
        """Each episode's task, by its first row's task_index or else by its entry."""
        texts, changing = [], []
        for entry in map(self._metadata.entries.__getitem__, positions.tolist()):
            span, named = self._tables.find(entry), entry.get("tasks")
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

    def _with_images(self, columns: Fields) -> Fields:
        for name, member in columns.items():
            stored = member.get("bytes") if isinstance(member, dict) else None
            if self.cameras.get(name) == "image" and isinstance(stored, Encoded):
                columns[name] = _or_unavailable(functools.partial(decoded, name, stored.rows))
        return columns

    @functools.cached_property
    def _sharers(self) -> Counter[Path | None]:
        pairs = itertools.product(self._metadata.entries, self.cameras)
        return Counter(itertools.starmap(self._metadata.video, pairs))

    def _video(self, entry: Entry, name: str, times: Any) -> Any:
        path, folder = self._metadata.video(entry, name), self._metadata.folder
        if path is None:
            return Unavailable("lacks its video, which the metadata does not name", "missing-video")
        if not path.is_file() or path.stat().st_size < _SMALLEST_VIDEO_BYTES:
            return Unavailable(
                f"lacks its video {str(path.relative_to(folder))!r}", "missing-video"
            )
        offset: Any = entry.get(f"videos/{name}/from_timestamp")
        if not is_seconds(offset) and self._sharers[path] > 1:
            reason = f"has no from_timestamp to find it in {str(path.relative_to(folder))!r}"
            return Unavailable(reason, "missing-video")
        if name not in self._frame_shapes:
            self._frame_shapes[name] = _or_unavailable(lambda: frame_shape(path))
        shape = self._frame_shapes[name]
        if isinstance(shape, Unavailable):
            return shape
        return Frames(
            path, shape, times, offset if is_seconds(offset) else 0, 1 / self._metadata.fps
        )


def _or_unavailable(make: Any) -> Any:
    """What `make` returns, or why not, so that a camera that cannot be read is left out."""
    try:
        return make()
    except (MissingExtraError, FormatError) as error:
        return Unavailable(f"cannot be read, since {error}")


def _spans(path: Path, columns: Fields) -> dict[int, list[_Span]]:
    numbers, frames, tasks = (
        _integers(columns.get(name)) for name in ("episode_index", "frame_index", "task_index")
    )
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
        span = _Span(columns, start, stop, task, changes_task)
        spans.setdefault(int(numbers[start]), []).append(span)
    return spans


def _integers(column: Any) -> np.ndarray | None:
    if not shape_of(column) or column.shape[1:] not in ((), (1,)) or column.dtype.kind not in "iuf":
        return None
    values: np.ndarray = column[:].reshape(-1)
    release(column)
    is_whole = (
        values.dtype.kind != "f" or ((abs(values) < 2**53) & (values == values.round())).all()
    )
    return values if is_whole else None
