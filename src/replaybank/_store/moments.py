"""The mean, variance and range of rows that come a chunk at a time."""

from typing import Any

import numpy as np


class Moments:
    """Each entry's statistics, in float64. Merging chunks' own is exact far from zero."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.min: Any = np.inf
        self.max: Any = -np.inf
        self._squares: Any = 0.0  # of the distances from the mean

    @property
    def variance(self) -> Any:
        return self._squares / self.count

    def include(self, rows: np.ndarray) -> None:
        self.min = np.minimum(self.min, rows.min(axis=0), dtype=np.float64)
        self.max = np.maximum(self.max, rows.max(axis=0), dtype=np.float64)
        mean = rows.mean(axis=0, dtype=np.float64)
        shift, share = mean - self.mean, len(rows) / (self.count + len(rows))
        offsets = np.subtract(rows, mean, dtype=np.float64)  # NumPy 1 would narrow a lone mean
        squares = np.square(offsets, out=offsets).sum(axis=0)
        self._squares += squares + shift**2 * self.count * share
        self.mean += shift * share
        self.count += len(rows)
