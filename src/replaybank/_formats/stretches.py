"""Finds the episodes in a format's runs, just as the store will."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from replaybank._formats.arrays import rows_equal, rows_of
from replaybank._formats.dataset import Ending, Run
from replaybank._formats.time_limits import TimeLimits


@dataclass
class Stretch:
    """A run, with what only its neighbours can tell."""

    run: Run
    first_row: int
    joined: np.ndarray  # whether each step's next_obs is the following step's obs
    last: np.ndarray  # whether it ends an episode, by a flag or by a jump
    lengths: np.ndarray  # of the episodes that end here
    terminated: np.ndarray

    @property
    def jumps(self) -> np.ndarray:
        return np.asarray(self.last & (self.run.ending == Ending.NONE))


def stretches_of(runs: Iterable[Run], limits: TimeLimits) -> Iterator[Stretch]:
    """It reads one run ahead. The runs' observations must be contiguous and of one dtype."""
    first_row = open_steps = 0
    for run, following in pairwise(chain(runs, [None])):
        assert run is not None
        joined = _joined(run, following)
        last = (run.ending != Ending.NONE) | ~joined
        last_steps = np.flatnonzero(last)
        bounds = np.append(-1 - open_steps, last_steps)
        lengths = np.diff(bounds)
        terminated = limits.terminated(run.ending, last_steps, lengths)
        yield Stretch(run, first_row, joined, last, lengths, terminated)
        first_row += len(last)
        open_steps = len(last) - 1 - int(bounds[-1])


def _joined(run: Run, following: Run | None) -> np.ndarray:
    inner = rows_equal(rows_of(run.next_obs, slice(-1)), rows_of(run.obs, slice(1, None)))
    if following is None:
        return np.append(inner, False)
    outer = rows_equal(rows_of(run.next_obs, slice(-1, None)), rows_of(following.obs, slice(1)))
    return np.append(inner, outer)
