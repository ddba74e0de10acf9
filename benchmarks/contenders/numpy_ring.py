"""The ring of NumPy arrays that people write themselves. It is a baseline, not a peer."""

from collections.abc import Iterable

import numpy as np

from benchmarks.steps import BATCH, HELD, Steps
from benchmarks.timing import Adds, Draws

NAME = "NumPy ring"


class Ring:
    def __init__(self, columns: Iterable[np.ndarray]) -> None:
        self._arrays = [rows[-HELD:].copy() for rows in columns]
        self._rng, self._at = np.random.default_rng(0), 0

    def add(self, *values: np.ndarray) -> None:
        count = len(values[0])
        for array, value in zip(self._arrays, values, strict=False):
            array[self._at : self._at + count] = value
        self._at = (self._at + count) % HELD

    def sample(self, size: int = BATCH) -> list[np.ndarray]:
        rows = self._rng.integers(HELD, size=size)
        return [array.take(rows, axis=0) for array in self._arrays]


def uniform(steps: Steps) -> list[Draws]:
    ring = Ring(steps.flat()[:5])
    return [Draws(ring.sample, Adds(ring.add, steps.feed()))]
