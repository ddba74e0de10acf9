"""A progress bar for reads that turn out to be long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from replaybank._formats.dataset import Dataset, Run

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 10.0


@contextmanager
def with_progress(dataset: Dataset, wanted: bool = True) -> Iterator[Dataset]:
    with ExitStack() as stack:
        shown = wanted and sys.stderr is not None
        yield replace(dataset, runs=_counted(dataset, stack)) if shown else dataset


def _counted(dataset: Dataset, stack: ExitStack) -> Iterator[Run]:
    due, steps, bar = time.monotonic() + _QUIET_SECONDS, 0, None
    for run in dataset.runs:
        yield run
        steps += len(run.ending)
        if bar is not None:
            bar.update(len(run.ending))
        elif time.monotonic() >= due:
            bar = stack.enter_context(_bar(steps, dataset.steps))


def _bar(done: int, total: int) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # no thread, since callers go on to fork

    Bar.set_lock(threading.RLock())  # tqdm's own would fix multiprocessing's start method
    on_screen = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
    pause = 0.1 if on_screen else _SECONDS_BETWEEN_LOG_LINES
    style = {"unit": " steps", "unit_scale": True, "leave": False, "mininterval": pause}
    return Bar(desc="reading", initial=done, total=total, **style)
