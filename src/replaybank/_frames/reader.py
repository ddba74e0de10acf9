"""Turns a batch's references into pixels: from the cache if it has them, or else on threads."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from replaybank._errors import InputError
from replaybank._frames.cache import Cache, CacheFile
from replaybank._frames.camera import Camera
from replaybank._frames.sources import Source, explained, frame_name

_MOST_DEFAULT_THREADS = 8

Task: TypeAlias = Callable[[], None]


class Request(NamedTuple):
    """Frames to read, into a new array or into `out`; with `rows`, into `out[rows]`."""

    camera: Camera
    refs: np.ndarray
    out: np.ndarray | None = None
    rows: np.ndarray | None = None


class FrameReader:
    """Reads frames, for any number of callers at once. No thread or open file outlives a call."""

    def __init__(self, threads: int | None = None, cache: Cache | None = None) -> None:
        self.threads, self.cache = threads, cache

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Each request's array. A frame that is asked for several times is decoded once."""
        wanted: dict[tuple[Camera, Source], dict[int, np.ndarray]] = {}
        repeats: list[tuple[np.ndarray, np.ndarray]] = []
        outs = [_output(request) for request in requests]
        for request, out in zip(requests, outs, strict=True):
            refs = request.refs.ravel().tolist()
            for reference, target in zip(refs, _targets(request, out), strict=True):
                if not reference:
                    target.fill(0)
                    continue
                source, row = request.camera.locate(reference)
                own = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
                first = wanted.setdefault((request.camera, source), {}).setdefault(row, own)
                if first is not target:
                    repeats.append((target, first))

        tasks = _Tasks()
        for (camera, source), frames in wanted.items():
            _Reading(camera, source, frames, tasks).plan(self.cache)
        tasks.run(self.threads or min(_cores(), _MOST_DEFAULT_THREADS))
        for target, first in repeats:
            target[...] = first
        if self.cache is not None:
            self.cache.report()
        return outs


def _output(request: Request) -> np.ndarray:
    camera, refs, out, rows = request
    shape = refs.shape + camera.shape
    if out is None:
        return np.empty(shape, camera.dtype)
    given = out.shape if rows is None else (len(rows), *out.shape[1:])
    if (given, out.dtype) != (shape, camera.dtype):
        raise InputError(
            f"{camera.name!r} needs a {camera.dtype} array of shape {shape}, not {out.dtype} of "
            f"shape {given}"
        )
    return out


def _targets(request: Request, out: np.ndarray) -> list[np.ndarray]:
    """A view of `out` for each reference."""
    views, axes = [out], request.refs.ndim
    if request.rows is not None:
        views, axes = [out[row] for row in request.rows.tolist()], axes - 1
    for _ in range(axes):
        views = [inner for view in views for inner in view]
    return views


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Tasks:
    """Work that the calling thread shares with others, which it starts and waits for."""

    def __init__(self) -> None:
        self.waiting: deque[Task] = deque()
        self.is_cancelled = False
        self._errors: list[Exception] = []

    def run(self, threads: int) -> None:
        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # no thread starts while Python is exiting
                for _ in range(min(threads, len(self.waiting)) - 1):
                    helper = threading.Thread(target=self._work, name="replaybank-frames")
                    helper.start()
                    helpers.append(helper)
            self._work()
            for helper in helpers:
                helper.join()
        finally:  # after Ctrl-C, nothing may go on writing to the caller's arrays
            self.is_cancelled = True
            for helper in helpers:
                helper.join()
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        while not self.is_cancelled:
            try:
                task = self.waiting.popleft()
            except IndexError:
                return
            try:
                task()
            except Exception as error:
                self._errors.append(error)
                self.is_cancelled = True


class _Reading:
    """The frames that one call wants of one source, as the array to fill for each row."""

    def __init__(
        self, camera: Camera, source: Source, frames: dict[int, np.ndarray], tasks: _Tasks
    ) -> None:
        self._camera, self._source, self._frames, self._tasks = camera, source, frames, tasks
        self._cached: CacheFile | None = None

    def plan(self, cache: Cache | None) -> None:
        """Reads what the cache has, and adds tasks that decode the rest."""
        camera, source, rows = self._camera, self._source, list(self._frames)
        try:
            stamp = source.file.stamp()
            if cache is not None:
                form = f"{camera.size} {camera.shape} {camera.dtype.str}"
                self._cached = CacheFile(cache, source, stamp, form, camera.frame_bytes)
                rows = self._cached.read(self._frames)
            groups = source.groups(sorted(rows)) if rows else []
        except Exception as error:
            raise explained(frame_name(source, min(rows)), error) from error
        lacking = set(rows)
        for group in groups:
            self._tasks.waiting.append(partial(self._decode, group, lacking.intersection(group)))

    def _decode(self, group: list[int], lacking: set[int]) -> None:
        """Decodes the group's rows that are lacking, and the others that the cache has room for."""
        room = self._cached.room() if self._cached else 0
        rows = [row for row in group if row in lacking or row < room]
        try:
            frames = self._source.decode(rows, self._camera.size)
            for row, decoded in zip(rows, frames, strict=True):
                frame = self._camera.conformed(decoded)
                if row in lacking:
                    self._frames[row][...] = frame
                    lacking.remove(row)
                if self._cached and row < room:
                    room = room if self._cached.write(row, np.ascontiguousarray(frame)) else 0
                if self._tasks.is_cancelled:
                    return
        except Exception as error:
            if lacking:  # damage beyond the wanted frames is for those who want that
                row = next(row for row in rows if row in lacking)
                raise explained(frame_name(self._source, row), error) from error
