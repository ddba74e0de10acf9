"""The data under audit: opens it as `load` would, and tries out other options on it."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from replaybank._arguments import one_of
from replaybank._audit.checkpoints import dataset_of
from replaybank._audit.ranges import role_of
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import ReplayError
from replaybank._formats.dataset import Dataset, Ending, ReadOptions
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.findings import collecting
from replaybank._formats.load import load
from replaybank._formats.part_names import checked_columns
from replaybank._formats.picking import checked_pick
from replaybank._formats.sources import FORMATS, open_dataset
from replaybank._nested import Nested
from replaybank._store.reading import field_names
from replaybank._store.spaces import spaces_of, time_limit_of

Options = dict[str, Any]


class Source:
    def __init__(self, path: Path | Mapping[str, Any], options: Options) -> None:
        """`options` are keyword arguments of `load`."""
        one_of("format", options.get("format"), (None, *FORMATS))
        self.path, self.options = path, options
        self.like = options.get("like")
        self.columns = checked_columns(options.get("columns"))
        self.time_limit: int | None = options.get("time_limit") or time_limit_of(self.like)
        self.is_checkpoint = isinstance(path, Path) and is_checkpoint(path)
        self.is_whole = options.get("episodes") is None

    @property
    def spaces(self) -> tuple[Nested, Nested]:
        return (None, None) if self.like is None else spaces_of(self.like)

    @contextmanager
    def open(self, diagnostics: Diagnostics) -> Iterator[Dataset]:
        if self.is_checkpoint:
            # Its streams are interleaved; a buffer in mapped files sorts them in bounded memory.
            with tempfile.TemporaryDirectory(prefix="replaybank-") as scratch:
                yield dataset_of(load(self.path, directory=scratch, **self.options))
            return
        get = self.options.get
        fields, episodes = field_names(get("fields")), checked_pick(get("episodes"))
        options = ReadOptions(
            self.columns, fields, self.time_limit, episodes, get("format"), diagnostics=diagnostics
        )
        with open_dataset(self.path, options) as dataset:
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
        for change in () if self.is_checkpoint else changes:
            if "columns" in change:
                new = change["columns"]
                kept = {ours: own for ours, own in self.columns.items() if role_of(ours) not in new}
                change = {**change, "columns": {**kept, **new}}
            with suppress(ReplayError):
                if Source(self.path, {**self.options, **change})._ending_at(row) in wanted:
                    return change
        return None

    def _ending_at(self, row: int) -> int | None:
        diagnostics = Diagnostics(quiet=True)
        with collecting(diagnostics), self.open(diagnostics) as dataset:
            for run in dataset.runs:
                if row < len(run.ending):
                    return int(run.ending[row])
                row -= len(run.ending)
        return None
