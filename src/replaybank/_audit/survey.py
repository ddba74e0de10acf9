"""One pass over the data, a run at a time, gathering all that is said of it afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaybank._audit.duplicates import Duplicates
from replaybank._audit.episodes import EpisodeCollector, Episodes
from replaybank._audit.motion import Motion
from replaybank._audit.ranges import Ranges
from replaybank._audit.samples import Samples
from replaybank._audit.source import Source
from replaybank._errors import FormatError
from replaybank._formats.bounds import Outside
from replaybank._formats.dataset import Dataset, Run
from replaybank._formats.diagnostics import Diagnostic, Diagnostics
from replaybank._formats.doubts import Doubts
from replaybank._formats.findings import collecting
from replaybank._formats.loader import conformed
from replaybank._formats.progress import with_progress
from replaybank._formats.stretches import stretches_of
from replaybank._formats.time_limits import TimeLimits
from replaybank._store.schema import Schema
from replaybank._store.spaces import schema_of


@dataclass
class Survey:
    source: Source
    format: str
    details: dict[str, Any]
    file_names: dict[str, str]
    episodes: Episodes
    ranges: Ranges
    motion: Motion
    duplicates: Duplicates
    samples: Samples
    outside: Outside  # of the observation space
    suspected_limit: tuple[int, int] | None
    doubts: list[Diagnostic] = field(default_factory=list)  # all that load would warn of
    misfit: str | None = None  # why load would refuse to cast the data to the environment's spaces

    @property
    def time_limit(self) -> int | None:
        """The caller's, or failing that the one that the file declares."""
        declared = self.details.get("time_limit")
        usable = isinstance(declared, int) and declared > 0
        return self.source.time_limit or (declared if usable else None)

    @property
    def can_pick_episodes(self) -> bool:
        """Whether `episodes=` numbers them as here. It counts jumps only if there are no flags."""
        jumped = self.episodes.jumped[:-1]
        numbered_alike = bool(jumped.all() or not jumped.any())
        return self.source.is_whole and not self.source.is_checkpoint and numbered_alike


class _MisfitError(Exception):
    """The data cannot be cast to the environment's spaces."""


def survey_of(source: Source) -> Survey:
    try:
        return _read(source, None if source.like is None else schema_of(source.like))
    except _MisfitError as misfit:
        survey = _read(source, None)
        survey.misfit = str(misfit)
        return survey


def _read(source: Source, schema: Schema | None) -> Survey:
    diagnostics = Diagnostics(quiet=True)
    with (
        collecting(diagnostics),
        source.open(diagnostics) as opened,
        with_progress(opened) as dataset,
        np.errstate(all="ignore"),  # NaN and overflow in the data become findings
    ):
        survey = _gather(source, dataset, schema)
    # A reader counts the file's rows, which are ours only if all were read.
    survey.doubts[:0] = [
        own if source.is_whole else own._replace(row=None) for own in diagnostics.found
    ]
    return survey


def _gather(source: Source, dataset: Dataset, schema: Schema | None) -> Survey:
    obs_space, action_space = source.spaces
    limits, outside = TimeLimits(source.time_limit), Outside("obs", obs_space)
    doubts, episodes = Doubts(limits, action_space), EpisodeCollector()
    ranges, motion, duplicates, samples = Ranges(), Motion(), Duplicates(), Samples(dataset.steps)
    for stretch in stretches_of(_cast(dataset.runs, schema), limits):
        for watcher in (doubts, episodes, ranges, motion, duplicates, samples):
            watcher.watch(stretch)
        outside.watch(stretch.run.obs, stretch.first_row)
    motion.finish()
    gathered = (episodes.finish(), ranges, motion, duplicates, samples, outside)
    told = (source, dataset.format, dataset.details, dataset.file_names)
    return Survey(*(told + gathered), limits.suspected(), doubts.found())


def _cast(runs: Iterator[Run], schema: Schema | None) -> Iterator[Run]:
    if schema is None:
        yield from conformed(runs, None)
        return
    for run in runs:  # outside the try, since a reader's own errors are no misfit
        try:
            yield from conformed([run], schema)
        except FormatError as error:
            raise _MisfitError(error) from error
