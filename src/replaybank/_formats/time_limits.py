"""Settles the ends that a file marks only as done: terminations, except at the time limit."""

from collections import Counter

import numpy as np

from replaybank._formats.dataset import Ending


class TimeLimits:
    """Takes the runs' ends in order."""

    def __init__(self, time_limit: int | None) -> None:
        self._time_limit = time_limit
        self._terminations: Counter[int] = Counter()  # assumed ones, by episode length
        self._longest = 0

    def terminated(
        self, ending: np.ndarray, last_steps: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """For each step, given where the run's episodes end and how long they are."""
        assumed = ending[last_steps] == Ending.DONE
        if self._time_limit is not None:
            assumed &= lengths != self._time_limit
        self._terminations.update(lengths[assumed].tolist())
        self._longest = max(self._longest, int(lengths.max(initial=0)))
        terminated: np.ndarray = ending == Ending.TERMINATED
        terminated[last_steps[assumed]] = True
        return terminated

    def suspected(self) -> tuple[int, int] | None:
        """A length that looks like an unstated limit, and the terminations assumed at it."""
        at_longest = self._terminations[self._longest]
        others = self._terminations.total() - at_longest
        if self._time_limit is not None and self._longest <= self._time_limit:
            return None
        if self._longest > 1 and (at_longest >= 3 or (at_longest == 2 and others <= 2)):
            return self._longest, at_longest
        return None
