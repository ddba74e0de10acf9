"""Settles the ends that a file marks only as done: terminations, except at the time limit."""

from collections import Counter

import numpy as np

from replaybank._errors import warn
from replaybank._formats.dataset import Ending, Run
from replaybank._nested import Nested, leaves, map_leaves


def rows_equal(left: Nested, right: Nested) -> np.ndarray:
    """Row by row and byte for byte, as the store compares. The leaves must be contiguous."""
    equal = np.ones(len(leaves(left)[0]), bool)
    for a, b in zip(leaves(left), leaves(right), strict=True):
        if a.size:
            row = np.dtype((np.void, a[0].nbytes))
            equal &= (a.reshape(len(a), -1).view(row) == b.reshape(len(a), -1).view(row))[:, 0]
    return equal


def rows_of(values: Nested, rows: slice | np.ndarray) -> Nested:
    return map_leaves(lambda leaf: leaf[rows], values)


class TimeLimits:
    """Takes the runs in order, counting steps across them."""

    def __init__(self, time_limit: int | None) -> None:
        self._time_limit = time_limit
        self._open_steps = 0
        self._last_next_obs: Nested = None
        self._terminations: Counter[int] = Counter()  # assumed ones, by episode length
        self._longest = 0

    def terminated(self, run: Run) -> np.ndarray:
        last_steps, lengths = self._episodes(run)
        assumed = run.ending[last_steps] == Ending.DONE
        if self._time_limit is not None:
            assumed &= lengths != self._time_limit
        self._terminations.update(lengths[assumed].tolist())
        self._longest = max(self._longest, int(lengths.max(initial=0)))
        terminated: np.ndarray = run.ending == Ending.TERMINATED
        terminated[last_steps[assumed]] = True
        return terminated

    def report(self) -> None:
        at_longest = self._terminations[self._longest]
        others = self._terminations.total() - at_longest
        if self._time_limit is not None and self._longest <= self._time_limit:
            return
        if self._longest > 1 and (at_longest >= 3 or (at_longest == 2 and others <= 2)):
            warn(
                f"{at_longest:,} episodes are flagged done after exactly {self._longest} steps and "
                "none is longer, which looks like a time limit. They were loaded as terminations; "
                f"pass time_limit={self._longest} to load them as truncations"
            )

    def _episodes(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """The last step and the length of each episode that ends in this run."""
        if self._open_steps and not rows_equal(self._last_next_obs, rows_of(run.obs, slice(1)))[0]:
            self._open_steps = 0
        ends = run.ending != Ending.NONE
        ends[:-1] |= ~rows_equal(rows_of(run.next_obs, slice(-1)), rows_of(run.obs, slice(1, None)))
        last_steps = np.flatnonzero(ends)
        bounds = np.append(-1 - self._open_steps, last_steps)
        self._open_steps = len(ends) - 1 - int(bounds[-1])
        self._last_next_obs = rows_of(run.next_obs, slice(-1, None))
        return last_steps, np.diff(bounds)
