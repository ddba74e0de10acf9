"""The data under audit: opens it as `load` would, and tries out other options on it."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from replaybank._batch import Batch
from replaybank._casting import Ids
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import ReplayError
from replaybank._formats.camera_options import checked_image_size
from replaybank._formats.columns import role_of
from replaybank._formats.dataset import Dataset, Ending, StepChunk
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.load import load, read_options
from replaybank._formats.registry import open_dataset
from replaybank._formats.writers.note import labels_at
from replaybank._nested import Nested
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.cameras import Cameras
from replaybank._store.schema import STEP_FIELDS
from replaybank._store.spaces import spaces_of, time_limit_of
from replaybank._store.store import Store

Options = dict[str, Any]
Decoding = Literal["none", "some", "all"]
_BYTES_AT_ONCE = 4 << 20
_MOST_PLAIN_BYTES = 512 << 20  # of images that need no decoding, to be read like any other array


class AuditedData:
    """A path or a dict of arrays, with keyword arguments of `load`.

    `frames` says how many to decode of those that can stay in their files.
    """

    def __init__(
        self, path: Path | Mapping[str, Any], options: Options, frames: Decoding = "some"
    ) -> None:
        self.path, self.options, self.like = path, options, options.get("like")
        self.frames = frames
        asked = read_options(
            *map(options.get, ("format", "columns", "time_limit", "fields", "episodes", "rows"))
        )
        self.columns, self.time_limit = asked.columns, asked.time_limit or time_limit_of(self.like)
        self.is_checkpoint = isinstance(path, Path) and is_checkpoint(path)
        self.is_whole = asked.episodes is None
        size = checked_image_size(options.get("image_size"))
        self._read_options = replace(asked, time_limit=self.time_limit, image_size=size)

    @property
    def spaces(self) -> tuple[Nested, Nested]:
        return (None, None) if self.like is None else spaces_of(self.like)

    @contextmanager
    def open(self, diagnostics: Diagnostics) -> Iterator[Dataset]:
        if self.is_checkpoint:
            # Its streams are interleaved; a buffer in mapped files sorts them in bounded memory.
            buffer = load(self.path, directory=tempfile.gettempdir(), **self.options)
            yield _as_dataset(buffer, diagnostics)
            return
        options = replace(self._read_options, lazy="encoded", diagnostics=diagnostics)
        with open_dataset(self.path, options) as dataset:
            if self.frames == "all" or dataset.lazy_bytes * dataset.steps <= _MOST_PLAIN_BYTES:
                yield dataset
                return
        diagnostics.found.clear()  # it would be found twice
        with open_dataset(self.path, replace(options, lazy=True)) as dataset:
            yield dataset

    def first_cure(
        self,
        changes: Iterable[Options],
        row: int = 0,
        wanted: Collection[int] = range(Ending.DONE + 1),
    ) -> Options | None:
        """The first change of options with which the data opens, and `row` ends as wanted.

        What an option does depends on the format and its columns, so advice is tried first.
        """
        if self.is_checkpoint:
            return None
        for change in changes:
            if "columns" in change:
                new = change["columns"]
                kept = {
                    ours: theirs
                    for ours, theirs in self.columns.items()
                    if role_of(ours) not in new
                }
                change = {**change, "columns": {**kept, **new}}
            with suppress(ReplayError):
                if _ending_at(AuditedData(self.path, {**self.options, **change}), row) in wanted:
                    return change
        return None


def _ending_at(data: AuditedData, row: int) -> int | None:
    with data.open(Diagnostics(quiet=True)) as dataset:
        for chunk in dataset.chunks:
            if row < len(chunk):
                return int(chunk.ending[row])
            row -= len(chunk)
    return None


def _as_dataset(buffer: Buffer, diagnostics: Diagnostics) -> Dataset:
    """A saved buffer's steps, episode after episode."""
    ids = _by_episode(buffer, diagnostics) if len(buffer) else buffer.ids
    store = store_of(buffer)
    return Dataset(
        "checkpoint",
        len(ids),
        _chunks_of(store, ids),
        info=buffer.info,
        labels=lambda firsts: labels_at(store, ids[firsts]),
        cameras=store.cameras or Cameras(),
    )


def _chunks_of(store: Store, ids: Ids) -> Iterator[StepChunk]:
    names = [*STEP_FIELDS, "next_known", *(store.schema.extras if store.schema else ())]
    rows = max(1, _BYTES_AT_ONCE // max(store.ring_step_bytes, 1))
    for start in range(0, len(ids), rows):
        steps = Batch(store.read(ids[start : start + rows], names, references=True))
        ending = np.where(steps.terminated, Ending.TERMINATED, steps.truncated).astype(np.int8)
        extras = {name: steps[name] for name in names[len(STEP_FIELDS) + 1 :]}
        yield StepChunk(
            steps.obs, steps.action, steps.reward, steps.next_obs, steps.next_known, ending, extras
        )


def _by_episode(buffer: Buffer, diagnostics: Diagnostics) -> Ids:
    """The ids by episode, whole ones first, so that they are numbered as in `buffer.episodes`."""
    steps = buffer.read(fields=["episode", "t"])
    _, firsts, episode = np.unique(steps.episode, return_index=True, return_inverse=True)
    partial = steps.t[firsts] > 0
    if partial.any():
        diagnostics.report(
            "partial-episodes",
            f"the last {partial.sum():,} of the episodes counted here lost their first steps to "
            "eviction, so their lengths and returns are partial and buffer.episodes omits them",
        )
    ids: Ids = steps.id[np.lexsort((firsts[episode], partial[episode]))]
    return ids
