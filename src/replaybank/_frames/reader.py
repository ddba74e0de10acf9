"""Turns a batch's references into pixels: from the cache if it has them, or else on threads."""

import contextlib
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._errors import InputError
from replaybank._frames.cache import Cache, CacheFile
from replaybank._frames.camera import Camera
from replaybank._frames.sources import Source, explained, frame_name

_MOST_DEFAULT_THREADS, _SOURCES_A_THREAD = 8, 8
_MOST_SPARE, _BYTES_WORTH_KEEPING = 16, range(1 << 20, 128 << 20)

Task: TypeAlias = Iterator[None]  # work, which may be stopped at each yield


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
        self._spare: deque[np.ndarray] = deque(maxlen=_MOST_SPARE)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameReader, (self.threads, self.cache)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """A new array, in the memory of an earlier one that nothing refers to any longer.

        The system takes half as long to hand out fresh pages as the cache takes to fill them.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes not in _BYTES_WORTH_KEEPING:
            return np.empty(shape, dtype)
        others = []
        try:
            while (block := self._spare.pop()).nbytes != nbytes:
                others.append(block)
            self._spare.extend(others)
        except IndexError:  # the others are let go, so that no more is kept than was once in use
            block = np.empty(nbytes, np.uint8)
        root = np.frombuffer(block.data, dtype)  # the base of every view, since `data` is no array
        weakref.finalize(root, self._spare.append, block).atexit = False
        return root.reshape(shape)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Each request's array. A frame that is asked for several times is decoded once."""
        wanted: dict[tuple[Camera, Source], dict[int, np.ndarray]] = {}
        repeats: list[tuple[np.ndarray, np.ndarray]] = []
        outs = [self._output(request) for request in requests]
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

        readings = [_Reading(camera, source, frames) for (camera, source), frames in wanted.items()]
        threads = self.threads or min(_cores(), _MOST_DEFAULT_THREADS)
        # With sources enough for all threads, each is decoded at once, while its index is at hand.
        later: list[Task] | None = [] if len(readings) < _SOURCES_A_THREAD * threads else None
        _run([reading.look_up(self.cache, later) for reading in readings], threads)
        _run(later or [], threads)
        for target, first in repeats:
            target[...] = first
        if self.cache is not None:
            self.cache.report()
        return outs

    def _output(self, request: Request) -> np.ndarray:
        camera, refs, out, rows = request
        shape = refs.shape + camera.shape
        if out is None:
            return self.empty(shape, camera.dtype)
        given = out.shape if rows is None else (len(rows), *out.shape[1:])
        if (given, out.dtype) != (shape, camera.dtype):
            raise InputError(
                f"{camera.name!r} needs a {camera.dtype} array of shape {shape}, not {out.dtype} "
                f"of shape {given}"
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


def _run(tasks: list[Task], threads: int) -> None:
    """Runs the tasks on this thread and others. An error stops them all."""
    waiting = deque(tasks)
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            try:
                for _ in task:
                    if errors:
                        return
            except Exception as error:
                errors.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread starts while Python is exiting
            for _ in range(min(threads, len(tasks)) - 1):
                helpers.append(threading.Thread(target=work, name="replaybank-frames"))
                helpers[-1].start()
        work()
        _join(helpers)
    except BaseException as interrupt:  # nothing may go on writing to the caller's arrays
        errors.append(interrupt)
        _join(helpers)
        raise
    if errors:
        raise errors[0]


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()


class _Reading:
    """The frames that one call wants of one source, as the array to fill for each row."""

    def __init__(self, camera: Camera, source: Source, frames: dict[int, np.ndarray]) -> None:
        self._camera, self._source, self._frames = camera, source, frames
        self._cached: CacheFile | None = None

    def look_up(self, cache: Cache | None, later: list[Task] | None) -> Task:
        """Reads what the cache has, and decodes the rest, or leaves its groups for `later`."""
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
            task = self._decode(group, lacking.intersection(group))
            if later is None:
                yield from task
            else:
                later.append(task)

    def _decode(self, group: list[int], lacking: set[int]) -> Task:
        """Decodes the group's rows that are lacking, and the others that the cache has room for."""
        room = self._cached.room() if self._cached else 0
        rows = [row for row in group if row in lacking or row < room]
        frames = self._source.decode(rows, self._camera.size)
        try:
            for row, decoded in zip(rows, frames, strict=True):
                frame = self._camera.conformed(decoded)
                if row in lacking:
                    self._frames[row][...] = frame
                    lacking.remove(row)
                if self._cached and row < room and not self._cached.write(row, frame):
                    room = 0
                    if not lacking:
                        return
                yield
        except Exception as error:
            if lacking:  # damage beyond the wanted frames is for those who want that
                raise explained(frame_name(self._source, min(lacking)), error) from error
        finally:
            frames.close()
