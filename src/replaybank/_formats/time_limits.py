"""Settles the ends that a file marks only as done: terminations, except at the time limit."""

from collections import Counter

import numpy as np

from replaybank._formats.dataset import Ending
from replaybank._native import same_rows
from replaybank._nested import Nested, leaves, map_leaves


def rows_equal(left: Nested, right: Nested) -> np.ndarray:
    """Row by row and byte for byte, as the store compares. The leaves must be contiguous."""
    equal = np.ones(len(leaves(left)[0]), bool)
    for a, b in zip(leaves(left), leaves(right), strict=True):
        equal &= same_rows(a, b)
    return equal


def rows_of(values: Nested, rows: slice | np.ndarray) -> Nested:
    return map_leaves(lambda leaf: leaf[rows], values)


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
