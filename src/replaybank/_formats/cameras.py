"""Finds the cameras among a dataset's arrays, whatever its layout, and how their frames are read.

Up to here a camera is a lazy array of pixels like any other. Those whose rows can be traced to a
file become references, which are either handed on or decoded a chunk at a time.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replaybank._errors import FormatError, InputError, warn
from replaybank._formats.arrays import (
    Array,
    Run,
    Taken,
    chunk_slices,
    mapped,
    row_bytes,
    rows_equal,
    runs_of,
    shapes_agree,
)
from replaybank._formats.columns import Columns, role_of
from replaybank._formats.containers.images import first_sound
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Ends
from replaybank._formats.episodes import ListedEpisodes
from replaybank._frames import FrameReader, Size, Source, resized
from replaybank._nested import Fields, map_named, named_leaves
from replaybank._store.cameras import REFERENCE, Camera, Cameras

_NEVER_BLENDED = re.compile("depth|seg", re.I)
_PIXEL_TYPES = ("uint8", "uint16", "float16", "float32", "float64")
_SHORTEST_SIDE, _MOST_CHANNELS = 8, 4
_SHORTEST_SIDE_OF_STACKS = 32  # which have any number of channels, as small grids of flags do too
_ROWS_TO_SPOT_CHECK = 8


class CameraFinder:
    """Gives a dataset's observations and extra fields with their cameras as the options ask."""

    def __init__(
        self,
        ends: Ends,
        file_names: Mapping[str, str],
        listing: ListedEpisodes,
        options: ReadOptions,
    ) -> None:
        self._ends, self._file_names, self._options = ends, file_names, options
        self._listing = listing
        self._reader = FrameReader(options.threads, options.cache)
        self.cameras = Cameras()  # those whose frames stay in their files
        self.left_in_memory: list[str] = []  # the images that cannot stay, whatever is asked
        self.bytes_to_spare = 0  # of each step, by leaving the others

    def arrays(self, columns: Columns, extras: Fields) -> tuple[Fields, Fields]:
        """The roles and the extras."""
        roles = columns.roles
        arrays = dict(named_leaves({"obs": roles["obs"], **extras}))
        successors = dict(named_leaves(roles.get("next_obs", {}), "obs"))
        changed: dict[str, Array] = {}
        for name, size in self._sizes(arrays).items():
            twins = {name: arrays[name]}
            if name in successors:
                twins[f"next_{name}"] = successors[name]
            changed |= self._camera(name, twins, size)
        if self.cameras.keys() & successors.keys():
            self._join(arrays, successors, changed)
        if not changed:
            return roles, extras
        return map_named(changed.get, roles), map_named(changed.get, extras)

    def _sizes(self, arrays: Mapping[str, Array]) -> dict[str, Size | None]:
        """The cameras, and the size that each is to have."""
        asked = self._options.image_size
        cameras = [name for name, array in arrays.items() if _is_camera(name, array)]
        if not isinstance(asked, dict):
            unclear = [name for name in cameras if asked and not _is_picture(name, arrays[name])]
            if unclear:
                warn(
                    f"image_size= leaves {', '.join(map(repr, unclear))} as stored, since such "
                    "arrays need not be images; give it a dict that names all those to resize"
                )
            return {name: None if name in unclear else asked for name in cameras}
        sizes: dict[str, Size | None] = dict.fromkeys(cameras)
        for key, size in asked.items():
            named = [
                name
                for name, array in arrays.items()
                if (f".{name}".endswith(f".{key}") or self._file_names.get(name) == key)
                and len(array.shape) in (3, 4, 5)
            ]
            if not named:
                known = ", ".join(map(repr, cameras)) or "none"
                raise InputError(f"image_size names {key!r}, but the cameras are {known}")
            sizes |= dict.fromkeys(named, size)
        return sizes

    def _camera(self, name: str, twins: dict[str, Array], size: Size | None) -> dict[str, Array]:
        """New arrays for an image and its next_obs, if they need any."""
        lazy, depth = self._options.lazy, True if _NEVER_BLENDED.search(name) else None
        whole = [run for array in twins.values() for run in runs_of(array, 0, array.shape[0])]
        is_traced = all(hasattr(run.array, "frames") for run in whole)
        is_traced &= twins[name].dtype != REFERENCE.dtype
        is_encoded = is_traced and all(map(_is_encoded, whole))
        if is_encoded or (is_traced and lazy is True):
            camera, references = self._references(name, twins, size, depth)
            if lazy:
                self.cameras[name] = camera
                return references
            self.bytes_to_spare += camera.frame_bytes
            return {twin: _Decoded(rows, camera) for twin, rows in references.items()}
        if size is not None:
            resize = functools.partial(_resized_rows, size, depth)
            twins = {twin: mapped(array, resize) for twin, array in twins.items()}
        if is_traced:
            self.bytes_to_spare += row_bytes(twins[name])
        else:
            self.left_in_memory.append(name)
        return twins

    def _references(
        self, name: str, twins: dict[str, Array], size: Size | None, depth: bool | None
    ) -> tuple[Camera, dict[str, Array]]:
        references = dict[str, Array]()
        camera = first_sound(
            lambda source: Camera(name, source, size, self._reader),
            (source for source, _ in self._sources(name, twins[name], depth)),
        )
        for twin, array in twins.items():
            firsts, lengths = [], []
            for source, rows in self._sources(twin, array, depth):
                added = camera.add(source)[rows]
                firsts.append(int(added[0]))
                lengths.append(len(added))
            references[twin] = _Counting(firsts, lengths)
        stored = twins[name].shape[1:]
        if size is None and not shapes_agree(stored, camera.shape):
            raise FormatError(
                f"{name!r} should have images of shape {stored}, but the first has "
                f"{camera.shape}; leave it out with fields="
            )
        if size is None:  # a space may have an axis of one channel, which an image file lacks
            camera.shape = stored
        elif stored[len(camera.shape) :] == (1,):
            camera.shape += (1,)
        return camera, references

    def _sources(self, name: str, array: Array, depth: Any) -> Iterator[tuple[Source, slice]]:
        """A source for each episode's rows, so that an error can say whose frame it is."""
        stops = np.flatnonzero(self._ends.last) + 1
        if role_of(name) == "obs":
            stops += np.cumsum(self._ends.finals[stops - 1])
        bounds = [0, *stops.tolist()]
        episodes = map(self._listing.ids.__getitem__, self._listing.positions.tolist())
        for episode, start, stop in zip(episodes, bounds, bounds[1:], strict=False):
            for run in runs_of(array, start, stop):
                yield run.array.frames(episode, run.start, run.stop, depth)

    def _join(
        self, obs: Mapping[str, Array], next_obs: Mapping[str, Array], changed: dict[str, Any]
    ) -> None:
        """Gives a stored next_obs the following row's references where it has that row's pixels.

        Otherwise every step would seem to jump. Reading all the frames would defeat the purpose,
        so they are taken to follow where the other parts move and follow, if a few of those do.
        """
        cameras = [name for name in next_obs if name in self.cameras]
        ends = self._ends
        steps = np.flatnonzero(~ends.last)
        states = steps + np.cumsum(ends.finals)[steps]

        def follow(name: str, among: np.ndarray, shift: int = 1) -> np.ndarray:
            return _equal(
                Taken(obs[name], states[among] + shift), Taken(next_obs[name], steps[among])
            )

        every = np.ones(len(steps), bool)
        joined, moved = every.copy(), ~every
        for name in next_obs.keys() & obs.keys() - set(cameras):
            joined &= follow(name, every)
            if obs[name].dtype.kind == "f":
                moved |= ~follow(name, every, 0)
        trusted = np.flatnonzero(joined & moved)
        spots = trusted[:: len(trusted) // _ROWS_TO_SPOT_CHECK + 1]
        for name in cameras:
            doubted = joined & ~moved if follow(name, spots).all() else joined.copy()
            joined[doubted] = follow(name, doubted)
        for name in cameras:
            references = changed[f"next_{name}"] = changed[f"next_{name}"][:]
            references[steps[joined]] = changed[name][:][states[joined] + 1]


def _is_camera(name: str, array: Array) -> bool:
    """Whether its rows are images, or are shaped and typed as images or stacks of them may be."""
    shape = array.shape[1:]
    if len(shape) not in (2, 3, 4) or not array.shape[0]:
        return False
    side = sorted(shape)[-2]
    return (
        _is_picture(name, array)
        or (array.dtype == np.uint8 and side >= _SHORTEST_SIDE_OF_STACKS)
        or (len(shape) == 2 and array.dtype.name in ("uint8", "uint16") and side >= _SHORTEST_SIDE)
    )


def _is_picture(name: str, array: Array) -> bool:
    """Whether each row is plainly one image, and no grid of voxels or tokens."""
    if _is_encoded(next(runs_of(array, 0, 1))):
        return True
    shape, side = array.shape[1:], sorted(array.shape[1:])[-2]
    is_named = bool(_NEVER_BLENDED.search(name)) and array.dtype.kind in "uif"
    if side < _SHORTEST_SIDE or not (is_named or array.dtype.name in _PIXEL_TYPES):
        return False
    if len(shape) == 2:
        return is_named or (array.dtype == np.uint8 and side >= _SHORTEST_SIDE_OF_STACKS)
    return len(shape) == 3 and 0 < min(shape[0], shape[2]) <= _MOST_CHANNELS


def _is_encoded(run: Run) -> bool:
    return run.array.dtype.hasobject or getattr(run.array, "is_encoded", False)


def _resized_rows(size: Size, depth: bool | None, rows: np.ndarray) -> np.ndarray:
    images = rows if len(rows) else np.zeros((1, *rows.shape[1:]), rows.dtype)
    return np.stack([resized(image, size, depth) for image in images])[: len(rows)]


def _equal(one: Array, other: Array) -> np.ndarray:
    """Whether each row is equal, in the first array's dtype."""
    equal = np.zeros(one.shape[0], bool)
    for rows in chunk_slices((one, other), 0, len(equal)) if one.shape == other.shape else ():
        pair = (np.ascontiguousarray(array[rows], one.dtype) for array in (one, other))
        equal[rows] = rows_equal(*pair)
    return equal


class _Counting:
    """Runs of consecutive numbers, laid end to end. Millions of references take no memory so."""

    dtype = np.dtype(np.int64)

    def __init__(self, firsts: list[int], lengths: list[int]) -> None:
        self._stops = np.cumsum(lengths)
        self._shifts = np.array(firsts) - (self._stops - lengths)
        self.shape = (int(self._stops[-1]),)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        first, last = self._stops.searchsorted([start, stop], "right")
        lengths = np.diff(self._stops[first : last + 1].clip(start, stop), prepend=start)
        numbers: np.ndarray = np.arange(start, stop) + self._shifts[first : last + 1].repeat(
            lengths
        )
        return numbers


class _Decoded:
    """The frames of references. It keeps the last, since going back in a video is slow."""

    def __init__(self, references: Array, camera: Camera) -> None:
        self._references, self._camera = references, camera
        self.shape, self.dtype = (*references.shape, *camera.shape), camera.dtype
        self._last: tuple[int, np.ndarray] | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        references = self._references[rows]
        frames, kept = np.empty((len(references), *self.shape[1:]), self.dtype), 0
        if len(references):
            if self._last and self._last[0] == references[0]:
                frames[0], kept = self._last[1], 1
            self._camera.read(references[kept:], frames[kept:])
            self._last = references[-1], frames[-1].copy()
        return frames
