"""What an export keeps beside a LeRobot dataset, so that `load` gives its fields back as they were.

LeRobot's features are vectors and RGB pictures. The note says which part of which feature each
field became, and a table has the final observations, for which LeRobot has no row.
"""

import functools
import math
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    Array,
    Joined,
    RowRange,
    Unreadable,
    mapped,
    runs_of,
    shape_of,
)
from replaybank._formats.columns import Names, role_of
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.files import NOTE
from replaybank._formats.containers.images import as_images
from replaybank._formats.containers.metadata import read_json
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.layouts.lerobot_metadata import MetaFolder
from replaybank._frames import Size, Source, resized
from replaybank._nested import Fields, with_value_at
from replaybank._store.schema import MOST_NESTING

NOTE_PATH, FINALS_PATH = f"{NOTE}/note.json", f"{NOTE}/final_observations.parquet"
INDEX_KEYS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_MOST_AXES = 30  # NumPy 1 has 32
_DTYPE = re.compile("bool|u?int(8|16|32|64)|float(16|32|64)")


@dataclass(frozen=True)
class Part:
    """A leaf of the buffer, which is in the feature `key` from its entry `start` on."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    key: str = ""
    start: int = 0
    form: Literal["numbers", "picture", "depth"] = "numbers"

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Tiling(NamedTuple):
    """How frames of any axes become pictures: stacked ones below each other, and grey as RGB."""

    shape: tuple[int, ...]

    @property
    def channel_axis(self) -> int:
        """As `resized` takes it. A frame of two axes has none, which comes to the same as -3."""
        *_, first, middle, last = (1, *self.shape)
        return -3 if len(self.shape) == 2 or (first < min(middle, last) and last > 4) else -1

    @property
    def planes(self) -> tuple[int, ...]:
        """A frame's shape with its channels before its height and width."""
        *stack, first, middle, last = self.shape if len(self.shape) > 2 else (1, *self.shape)
        is_first = self.channel_axis == -3
        return (*stack, first, middle, last) if is_first else (*stack, last, first, middle)

    @property
    def tiles(self) -> tuple[int, int, int, int]:
        """The number of tiles, and the channels, height and width of each."""
        *_, channels, height, width = self.planes
        colours = 1 if channels % 3 else 3
        return math.prod(self.planes[:-2]) // colours, colours, height, width

    @property
    def size(self) -> Size:
        """A picture's height and width."""
        count, _, height, width = self.tiles
        return count * height, width

    def pictures(self, frames: np.ndarray) -> np.ndarray:
        planes = frames if self.channel_axis == -3 else np.moveaxis(frames, -1, -3)
        tiles = np.moveaxis(planes.reshape(len(frames), *self.tiles), 2, -1)
        pictures = tiles.reshape(len(frames), *self.size, self.tiles[1])
        return np.broadcast_to(pictures, (len(frames), *self.size, 3))

    def frames(self, pictures: np.ndarray) -> np.ndarray:
        count, colours, height, width = self.tiles
        channels = math.prod(pictures.shape[3:])
        tiles = pictures.reshape(len(pictures), count, height, width, channels)[..., :colours]
        planes = np.moveaxis(tiles, -1, 2).reshape(len(pictures), *self.planes)
        frames = planes if self.channel_axis == -3 else np.moveaxis(planes, -3, -1)
        return frames.reshape(len(pictures), *self.shape)


class LeRobotNote:
    """A dataset's note, if it has one. `parts` is empty if it is to be read as LeRobot sees it."""

    def __init__(self, metadata: MetaFolder, options: ReadOptions) -> None:
        self._finals_path = metadata.folder / FINALS_PATH
        self.parts: list[Part] = []
        self.labels: Any = None  # as an EpisodeList's note
        self.info: Fields = {}
        if not (metadata.folder / NOTE_PATH).exists():
            return
        try:
            note = read_json(metadata.folder / NOTE_PATH)
            self.labels = {"labels": note.get("labels")}
            self.info = note["info"] if isinstance(note.get("info"), dict) else {}
            if {"obs", "action"}.isdisjoint(map(role_of, options.columns)):
                self.parts = _checked_parts(note.get("fields"), metadata)
        except FormatError as error:
            message = f"skipped {NOTE_PATH!r}, so the fields are LeRobot's own, since {error}"
            options.diagnostics.report("skipped-observation", message)
        self._places = _places(self.parts)

    @property
    def names(self) -> dict[str, str]:
        """From our names for the observations and actions to those of their `arrays`."""
        return {
            part.name if len(place) == 1 else place[0]: place[0]
            for part, place in self._places.items()
            if part.path[0] in ("obs", "action")
        }

    def keys(self, file_names: Names) -> dict[str, str]:
        """LeRobot's key for each field that is read, given the names of their `arrays`."""
        own = {
            part.name: part.key
            for part in (self._places if self.parts else ())
            if part.name in file_names or part.path[0] in file_names
        }
        tops = {part.path[0] for part in self.parts}
        return own | {ours: key for ours, key in file_names.items() if ours not in (*own, *tops)}

    def arrays(self, features: Fields, episode: int) -> Fields:
        """An episode's lazy arrays, with the buffer's fields in place of their features."""
        replaced = {part.key for part in self.parts} | {top for top, *_ in self._places.values()}
        arrays = {key: array for key, array in features.items() if key not in replaced}
        rows, finals = self._finals
        for part, place in self._places.items():
            array = _restored(part, features.get(part.key), part.start)
            if part.path[0] == "obs" and episode in rows and shape_of(array):
                final = RowRange(finals[part.name], rows[episode], rows[episode] + 1)
                array = _Ended(array, final) if part.form == "numbers" else Joined([array, final])
            arrays = with_value_at(arrays, place, array)
        return arrays

    @functools.cached_property
    def _finals(self) -> tuple[dict[int, int], Fields]:
        """The row of each episode that has a final observation, and the rows of each leaf."""
        if not self._finals_path.exists():
            return {}, {}
        parts = [part for part in self._places if part.path[0] == "obs"]
        columns = {
            n: as_images(n, own) for n, own in ArrowFile(self._finals_path).columns().items()
        }
        finals = {part.name: _restored(part, columns.get(part.name), 0) for part in parts}
        episodes: Any = columns.get("episode_index")
        if len(shape_of(episodes)) != 1 or not all(map(shape_of, finals.values())):
            raise FormatError(f"{FINALS_PATH!r} is damaged; fetch it again, or delete it")
        finals |= {part.name: finals[part.name][:] for part in parts if part.form == "numbers"}
        return {episode: row for row, episode in enumerate(episodes[:].tolist())}, finals


def _checked_parts(fields: Any, metadata: MetaFolder) -> list[Part]:
    import msgspec

    try:
        parts = msgspec.convert(fields, list[Part])
    except msgspec.ValidationError as error:
        raise FormatError(f"it is damaged ({error})") from None
    paths = {part.path for part in parts}
    for part in parts:
        if part.key not in metadata.features:
            raise FormatError(f"the dataset no longer has {part.key!r}")
        if (
            not (0 < len(part.path) <= MOST_NESTING + 1 and _DTYPE.fullmatch(part.dtype))
            or min([part.start + 1, *part.shape]) < 1
            or len(part.shape) > _MOST_AXES
            or (part.form != "numbers" and len(part.shape) not in (2, 3, 4))
            or any(part.path[:depth] in paths for depth in range(len(part.path)))
        ):
            raise FormatError(f"it is damaged at {part.name!r}")
    if not {"obs", "action"} <= {top for top, *_ in paths}:
        raise FormatError("it lacks the observations or the actions")
    return parts


def _places(parts: list[Part]) -> dict[Part, tuple[str, ...]]:
    """Where each leaf goes among an episode's arrays. A leaf that was written twice goes once.

    Observations and actions keep their features' keys, by which `image_size=` can name them, unless
    dotted names could not describe their nesting.
    """
    firsts = {part.path: part for part in reversed(parts)}
    parts = [part for part in parts if firsts[part.path] is part]
    keys = [part.key for part in parts]
    flat = {"obs", "action"} - {
        part.path[0] for part in parts if any("." in key or "_index_" in key for key in part.path)
    }
    return {
        part: (part.key + f"[{part.start}:]" * (keys.count(part.key) > 1),)
        if part.path[0] in flat
        else part.path
        for part in parts
    }


def _restored(part: Part, feature: Any, start: int) -> Any:
    """A leaf's array, from that of its feature."""
    if isinstance(feature, Unreadable):
        return feature
    stored, stop = shape_of(feature)[1:], start + math.prod(part.shape)
    if part.form == "numbers":
        fits = bool(shape_of(feature)) and stop <= math.prod(stored)
    else:
        channels = ((3,),) if part.form == "picture" else ((), (1,))
        fits = stored[:2] == Tiling(part.shape).size and stored[2:] in channels
    if not fits:
        return Unreadable(f"is not as {NOTE_PATH!r} describes it; delete that file")
    if (start, stored, feature.dtype) == (0, part.shape, part.dtype):
        return feature
    if part.form != "numbers":
        return _Untiled(feature, part)

    def entries(rows: np.ndarray) -> np.ndarray:
        own = rows.reshape(len(rows), math.prod(stored))[:, start:stop]
        return own.reshape(len(rows), *part.shape).astype(part.dtype)

    return mapped(feature, entries)


class _Ended:
    """An episode's rows and its final one. Unlike a Joined, it leaves their file open."""

    def __init__(self, rows: Array, final: Array) -> None:
        self._rows, self._final, self.source = rows, final, getattr(rows, "source", rows)
        self.shape, self.dtype = (rows.shape[0] + 1, *rows.shape[1:]), rows.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = self._rows[start:stop]
        return np.concatenate([values, self._final[:]]) if start < stop == self.shape[0] else values


class _Untiled:
    """Pictures as the frames that they were made from, which can stay in their file too."""

    is_encoded = True

    def __init__(self, pictures: Any, part: Part) -> None:
        self._pictures, self._part = pictures, part
        self.shape, self.dtype = (pictures.shape[0], *part.shape), np.dtype(part.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return Tiling(self._part.shape).frames(self._pictures[rows]).astype(self.dtype)

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        (run,) = runs_of(self._pictures, start, stop)
        source, rows = run.array.frames(episode, run.start, run.stop, depth)
        return _UntiledSource(source, self._part, depth), rows


class _UntiledSource:
    def __init__(self, pictures: Source, part: Part, depth: bool | None) -> None:
        self._pictures, self._part, self._depth = pictures, part, depth
        self.file, self.episode = pictures.file, pictures.episode
        self.length, self.library = pictures.length, pictures.library

    def settings(self) -> str:
        return f"{self._pictures.settings()} {self._part.shape} {self._part.dtype}"

    def groups(self, rows: list[int]) -> list[list[int]]:
        return self._pictures.groups(rows)

    def decode(self, rows: list[int], size: Size | None) -> Generator[np.ndarray, None, None]:
        for picture in self._pictures.decode(rows, None):
            (frame,) = Tiling(self._part.shape).frames(picture[None])
            yield resized(frame.astype(self._part.dtype), size, self._depth)
