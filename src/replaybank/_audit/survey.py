"""One pass over the data, a chunk at a time, that gathers what the checks and the report need."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from replaybank._audit.frames import Frames
from replaybank._audit.motion import Motion
from replaybank._audit.source import AuditedData
from replaybank._errors import FormatError
from replaybank._formats.arrays import shapes_agree
from replaybank._formats.columns import role_of
from replaybank._formats.dataset import Dataset, Ending, StepChunk
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.episode_ends import ResolvedChunk, resolve_ends
from replaybank._formats.load import conformed, progress_bar, with_progress
from replaybank._formats.load_checks import OutOfBounds, StepChecks
from replaybank._nested import leaves, named_leaves
from replaybank._store.schema import Schema
from replaybank._store.spaces import schema_of

_FRAMES, _MOST_CAMERAS, _LONGEST_SIDE, _SHORTEST_SIDE = 6, 8, 320, 16
_ACTION_ROWS, _MOST_ACTION_DIMENSIONS = 20_000, 64


@dataclass(frozen=True)
class EpisodeTotals:
    """The length, return and end of every episode."""

    lengths: np.ndarray
    returns: np.ndarray
    ending: np.ndarray  # what the file says of the last step; Ending.NONE at a jump
    terminated: np.ndarray  # as load takes it
    final_known: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def last_rows(self) -> np.ndarray:
        return np.asarray(np.cumsum(self.lengths) - 1)

    @property
    def first_rows(self) -> np.ndarray:
        return np.asarray(self.last_rows + 1 - self.lengths)

    @property
    def jumped(self) -> np.ndarray:
        return np.asarray(self.ending == Ending.NONE)

    def holding(self, row: int) -> int:
        return int(np.searchsorted(self.last_rows, row))

    def first_end(self, chosen: np.ndarray) -> int:
        """The last row of the first episode in a mask."""
        return int(self.last_rows[np.argmax(chosen)])


class _EpisodeCollector:
    def __init__(self) -> None:
        self._parts = [tuple(np.empty(0, kind) for kind in (int, float, np.int8, bool, bool))]
        self._open_return = 0.0

    def watch(self, chunk: ResolvedChunk) -> None:
        last = chunk.last
        ended = len(chunk.lengths)
        reward = np.zeros(len(last)) if chunk.reward is None else chunk.reward.astype(np.float32)
        returns = np.bincount(np.cumsum(last) - last, reward, minlength=ended + 1)
        returns[0] += self._open_return
        self._open_return = returns[ended]
        ends = (chunk.ending[last], chunk.terminated[last], chunk.next_known[last])
        self._parts.append((chunk.lengths, returns[:ended], *ends))

    def finish(self) -> EpisodeTotals:
        return EpisodeTotals(*map(np.concatenate, zip(*self._parts, strict=True)))


class Range:
    """The range of one leaf, element by element, leaving out what is not finite."""

    def __init__(self, rows: np.ndarray) -> None:
        self.shape, self.dtype = rows.shape[1:], rows.dtype
        self.lows, self.highs = np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        self.whole_numbers = True
        self.not_finite = 0
        self.first_not_finite: int | None = None
        self.affected_episodes: set[int] = set()
        self._sum, self._count = 0.0, 0

    @property
    def low(self) -> float:
        return float(self.lows.min()) if self._count else np.nan

    @property
    def high(self) -> float:
        return float(self.highs.max()) if self._count else np.nan

    @property
    def mean(self) -> float:
        return self._sum / self._count if self._count else np.nan

    def include(self, values: np.ndarray, rows: np.ndarray, episodes: np.ndarray) -> None:
        """Takes in values, which come from these rows and episodes."""
        if values.size == 0:
            return
        count, for_lows, for_highs, for_sum = values.size, values.real, values.real, values.real
        if values.dtype.kind in "fc" and (bad := self.find_bad(values, rows, episodes)).any():
            count -= int(bad.sum())
            for_lows, for_highs, for_sum = (
                np.where(bad, stand_in, values.real) for stand_in in (np.inf, -np.inf, 0)
            )
        if values.dtype.kind in "fc" and self.whole_numbers:
            self.whole_numbers = bool((for_sum == np.rint(for_sum)).all())
        self.lows = np.minimum(self.lows, for_lows.min(axis=0))
        self.highs = np.maximum(self.highs, for_highs.max(axis=0))
        self._sum += float(for_sum.sum(dtype=np.float64))
        self._count += count

    def find_bad(self, values: np.ndarray, rows: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Notes where values are not finite, and returns a mask of them."""
        bad: np.ndarray = ~np.isfinite(values)
        if bad.any():
            affected = bad.reshape(len(bad), -1).any(axis=1)
            self.not_finite += int(bad.sum())
            self.affected_episodes.update(episodes[affected].tolist())
            first, earlier = int(rows[affected][0]), self.first_not_finite
            self.first_not_finite = first if earlier is None else min(first, earlier)
        return bad


class Ranges:
    """What values each field takes."""

    def __init__(self) -> None:
        self.fields: dict[str, Range] = {}  # by dotted name
        self.finals: dict[str, Range] = {}  # of the observations that no step starts from
        self._episodes = 0

    def watch(self, chunk: ResolvedChunk) -> None:
        last = chunk.last
        rows = chunk.first_row + np.arange(len(last))
        episodes = self._episodes + np.cumsum(last) - last
        self._episodes += len(chunk.lengths)
        reward = {} if chunk.reward is None else {"reward": chunk.reward.astype(np.float32)}
        fields = {"obs": chunk.obs, "action": chunk.action, **reward, **chunk.extras}
        for name, values in named_leaves(fields):
            _range(self.fields, name, values).include(values, rows, episodes)
        final = last & chunk.next_known
        for name, values in named_leaves(chunk.next_obs, "next_obs"):
            _range(self.finals, name, values).find_bad(values[final], rows[final], episodes[final])


def _range(ranges: dict[str, Range], name: str, values: np.ndarray) -> Range:
    if name not in ranges:
        ranges[name] = Range(values)
    return ranges[name]


class Duplicates:
    """Finds episodes whose observations and actions repeat an earlier one's exactly."""

    def __init__(self) -> None:
        self.originals: dict[int, int] = {}  # from each copy's number
        self._seen: dict[bytes, int] = {}
        self._episodes = 0
        self._open: list[Any] = []  # a hash a leaf, so that where a chunk stops does not matter

    def watch(self, chunk: ResolvedChunk) -> None:
        arrays = leaves((chunk.obs, chunk.action))
        start = 0
        stops = (np.flatnonzero(chunk.last) + 1).tolist()
        for stop, length in zip(stops, chunk.lengths.tolist(), strict=True):
            if length > 1:  # single steps repeat by chance, and shuffled data has millions
                self._include(arrays, start, stop)
                self._close()
            self._episodes += 1
            start = stop
        if start < len(chunk):
            self._include(arrays, start, len(chunk))

    def _include(self, arrays: list[np.ndarray], start: int, stop: int) -> None:
        self._open = self._open or [hashlib.sha256() for _ in arrays]
        for digest, array in zip(self._open, arrays, strict=True):
            digest.update(array[start:stop].tobytes())

    def _close(self) -> None:
        key = hashlib.sha256(b"".join(digest.digest() for digest in self._open)).digest()[:16]
        self._open = []
        if (original := self._seen.setdefault(key, self._episodes)) != self._episodes:
            self.originals[self._episodes] = original


class Samples:
    """A few frames and some actions, from all over the data, for the report."""

    def __init__(self, steps: int) -> None:
        self.frame_rows = np.unique(np.linspace(0, max(steps - 1, 0), _FRAMES).astype(int))
        chosen = np.random.default_rng(0).choice(steps, min(steps, _ACTION_ROWS), replace=False)
        self._action_rows = np.sort(chosen)
        self.frames: dict[str, dict[int, np.ndarray]] = {}  # by leaf and row
        self._actions: dict[str, list[np.ndarray]] = {}

    def watch(self, chunk: ResolvedChunk) -> None:
        for name, values in named_leaves({"obs": chunk.obs, **chunk.extras}):
            if is_image(values.shape[1:]):
                self.keep_frames(name, values, chunk.first_row)
        rows = _inside(self._action_rows, chunk.first_row, len(chunk))
        for name, values in named_leaves(chunk.action, "action"):
            flat = values.real.reshape(len(values), -1)[rows, :_MOST_ACTION_DIMENSIONS]
            self._actions.setdefault(name, []).append(flat)

    def has_room_for(self, name: str) -> bool:
        return name in self.frames or len(self.frames) < _MOST_CAMERAS

    def keep_frames(self, name: str, images: np.ndarray, first_row: int) -> None:
        if self.has_room_for(name):
            rows, frames = _inside(self.frame_rows, first_row, len(images)), self.frames
            frames.setdefault(name, {}).update({first_row + at: _frame(images[at]) for at in rows})

    def actions(self) -> dict[str, np.ndarray]:
        """Each of the first dimensions, by a name such as action[0]."""
        columns = {}
        for name, parts in self._actions.items():
            values = np.concatenate(parts).astype(np.float64)
            for index, column in enumerate(values.T):
                columns[f"{name}[{index}]" if values.shape[1] > 1 else name] = column
        return dict(list(columns.items())[:_MOST_ACTION_DIMENSIONS])


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether it has two long axes together, and at most a stack's and the channels' besides."""
    return 2 <= len(shape) <= 4 and 0 not in shape and _height_axis(shape) is not None


def _height_axis(shape: tuple[int, ...]) -> int | None:
    sides = [min(shape[axis : axis + 2]) for axis in range(len(shape) - 1)]
    return int(np.argmax(sides)) if max(sides) >= _SHORTEST_SIDE else None


def _frame(image: np.ndarray) -> np.ndarray:
    """A small copy shaped (height, width) or (height, width, 3); of a stack, the newest frame."""
    axis = _height_axis(image.shape) or 0
    image = np.moveaxis(image.real, (axis, axis + 1), (0, 1))
    if image.ndim == 4:
        image = image[:, :, -1] if image.shape[3] in (1, 3) else image[..., -1]
    # Four channels are taken for a stack of grey frames unless the last is an opaque alpha.
    if image.ndim == 3 and image.shape[2] == 4 and np.ptp(image[..., 3].astype(float)) == 0:
        image = image[..., :3]
    if image.ndim == 3 and image.shape[2] != 3:
        image = image[..., -1]
    stride = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    return image[::stride, ::stride].astype(np.float32)


def _inside(rows: np.ndarray, first_row: int, count: int) -> list[int]:
    start, stop = np.searchsorted(rows, [first_row, first_row + count])
    inside: list[int] = (rows[start:stop] - first_row).tolist()
    return inside


class Survey:
    """All that the checks and the summary know of the data."""

    def __init__(self, source: AuditedData, dataset: Dataset, schema: Schema | None) -> None:
        self.source, self.format, self.details = source, dataset.format, dataset.details
        self.file_names, self.info, self.rows = dataset.file_names, dataset.info, dataset.rows
        obs_space, action_space = source.spaces
        self.ranges, self.motion, self.duplicates = Ranges(), Motion(), Duplicates()
        self.samples, self.outside = Samples(dataset.steps), OutOfBounds("obs", obs_space)
        checks, episodes = StepChecks(source.time_limit, action_space), _EpisodeCollector()
        watchers = (checks, episodes, self.ranges, self.motion, self.duplicates, self.samples)
        self.frames = Frames(dataset.cameras)
        chunks = resolve_ends(_cast(dataset, schema), source.time_limit)
        for chunk in map(self.frames.set_aside, chunks):
            for watcher in watchers:
                watcher.watch(chunk)
            self.outside.watch(chunk.obs, chunk.first_row)
        self.motion.finish()
        self.episodes = episodes.finish()
        self.labels = dataset.labels(self.episodes.first_rows)
        for name in dataset.cameras if len(self.episodes) else ():
            self.frames.check_videos(name, self.episodes.first_rows)
            self._look_through(name)
        self.suspects_time_limit = checks.suspects_time_limit
        self.diagnostics = list(checks.found())  # all that load would warn of
        self.misfit: str | None = None  # why load would refuse to cast the data to the spaces

    def _look_through(self, name: str) -> None:
        """Takes in a camera's frames, as many as are to be decoded."""
        last_rows, samples = self.episodes.last_rows, self.samples
        seen = self.ranges.fields[name] = Range(self.frames.cameras[name].spec.no_rows())
        if self.source.frames == "all":
            pieces = self.frames.all(name, last_rows)
        elif self.source.frames == "some" and samples.has_room_for(name):
            pieces = self.frames.at(name, samples.frame_rows, last_rows)
        else:
            return
        with progress_bar("decoding", int(self.episodes.lengths.sum())) as advance:
            for first_row, frames in pieces:
                rows = first_row + np.arange(len(frames))
                seen.include(frames, rows, last_rows.searchsorted(rows))
                samples.keep_frames(name, frames, first_row)
                if role_of(name) == "obs":
                    self.outside.watch(frames if name == "obs" else {name[4:]: frames}, first_row)
                if self.source.frames == "all":
                    advance(len(frames))

    @property
    def sampled_cameras(self) -> dict[str, int]:
        """How many frames were decoded, for each camera that has more."""
        steps = self.episodes.lengths.sum()
        return {name: count for name, count in self.frames.decoded.items() if count < steps}

    @property
    def time_limit(self) -> int | None:
        """The caller's limit, or failing that the one that the file declares."""
        declared = self.details.get("time_limit")
        usable = isinstance(declared, int) and declared > 0
        return self.source.time_limit or (declared if usable else None)

    @property
    def can_pick_episodes(self) -> bool:
        """Whether `episodes=` numbers episodes as here; it counts jumps only without flags."""
        jumped = self.episodes.jumped[:-1]
        numbered_alike = bool(jumped.all() or not jumped.any())
        return self.source.is_whole and not self.source.is_checkpoint and numbered_alike


class _MisfitError(Exception):
    """The data cannot be cast to the environment's spaces."""


def survey_of(source: AuditedData) -> Survey:
    try:
        return _read(source, None if source.like is None else schema_of(source.like))
    except _MisfitError as misfit:
        survey = _read(source, None)
        survey.misfit = str(misfit)
        return survey


def _read(source: AuditedData, schema: Schema | None) -> Survey:
    reported = Diagnostics(quiet=True)
    with (
        source.open(reported) as opened,
        with_progress(opened) as dataset,
        np.errstate(all="ignore"),  # NaN and overflow in the data become findings
    ):
        survey = Survey(source, dataset, schema)
    # A reader counts the file's rows, which are ours only if all were read.
    survey.diagnostics[:0] = [
        d if source.is_whole else d._replace(row=None) for d in reported.found
    ]
    return survey


def _cast(dataset: Dataset, schema: Schema | None) -> Iterator[StepChunk]:
    if schema is None:
        yield from conformed(dataset.chunks, None)
        return
    for name, spec in named_leaves(schema.stored):
        if (camera := dataset.cameras.get(name)) and not shapes_agree(camera.shape, spec.shape):
            raise _MisfitError(
                f"{name} has shape {camera.shape} in the data, but {spec.shape} in like"
            )
    for chunk in dataset.chunks:  # outside the try, since a reader's own errors are no misfit
        try:
            yield from conformed([chunk], schema, dataset.cameras)
        except FormatError as error:
            raise _MisfitError(error) from error
