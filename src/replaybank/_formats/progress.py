"""A progress bar for reads that turn out to be long."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from replaybank._formats.dataset import Dataset, Run

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 10.0


@contextmanager
def with_progress(dataset: Dataset, wanted: bool = True) -> Iterator[Dataset]:
    if not wanted or sys.stderr is None:
        yield dataset
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # no thread, since callers go on to fork

    on_screen = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
    with Bar(
        desc="reading",
        total=dataset.steps,
        unit=" steps",
        unit_scale=True,
        leave=False,
        delay=_QUIET_SECONDS,
        mininterval=0.1 if on_screen else _SECONDS_BETWEEN_LOG_LINES,
    ) as bar:
        yield replace(dataset, runs=_counted(dataset.runs, bar))


def _counted(runs: Iterator[Run], bar: Any) -> Iterator[Run]:
    for run in runs:
        yield run
        bar.update(len(run.ending))
