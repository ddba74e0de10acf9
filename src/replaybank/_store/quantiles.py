"""Exact quantiles of values that are read in chunks, a few times over."""

import math
from typing import Any

import numpy as np

from replaybank._errors import InputError

_MOST_BITS = 11  # found in one pass; three passes cover a float32
_MOST_COUNTERS = 1 << 24
_VALUES_AT_ONCE = 1 << 18


class QuantileSearch:
    """A radix selection of the two values around each quantile, in each group of a step's entries.

    A pass counts, by their next few bits, the values that start with the bits found so far. So
    memory depends on the number of groups, and not on that of steps. Give `include` all the rows
    and call `end_pass`, until it is `done`.

    Args:
        groups: the number of each entry's group, from 0, in the shape of one step.
    """

    def __init__(
        self, quantiles: tuple[float, ...], dtype: np.dtype[Any], groups: np.ndarray
    ) -> None:
        self._quantiles, self._dtype, self._groups = np.array(quantiles), dtype, groups.ravel()
        self._unknown_bits = 8 * dtype.itemsize
        # These have a row for each value sought, or at first one for all, and a column a group.
        self._found = np.zeros((1, int(groups.max(initial=-1)) + 1), f"u{dtype.itemsize}")
        self._ranks: Any = None  # among the values that start with the bits found
        self._sharing: Any = None  # how many values do
        self._begin_pass()

    @property
    def done(self) -> bool:
        return self._unknown_bits == 0

    def include(self, rows: np.ndarray) -> None:
        rows = rows.reshape(len(rows), len(self._groups))
        shift, starts = self._unknown_bits - self._bits, self._groups << self._bits
        at_once = max(1, _VALUES_AT_ONCE // max(1, len(self._groups)))
        for first in range(0, len(rows), at_once):
            keys = _sort_keys(rows[first : first + at_once]) >> shift
            if self._ranks is None:
                np.add.at(self._counts[0], (starts + keys.astype(np.intp)).ravel(), 1)
                continue
            places, known = starts + (keys & (1 << self._bits) - 1).astype(int), keys >> self._bits
            for counts, found in zip(self._counts, self._found, strict=True):
                np.add.at(counts, places[known == found[self._groups]], 1)

    def end_pass(self) -> None:
        counts = self._counts.reshape(*self._found.shape, 1 << self._bits)
        up_to = np.cumsum(counts, axis=-1, out=counts)
        if self._ranks is None:
            place = self._quantiles[:, None] * (up_to[0, :, -1] - 1)
            self._ranks = np.concatenate([np.floor(place), np.ceil(place)]).astype(np.int64)
            self._fraction = place - np.floor(place)
        elif not np.array_equal(up_to[..., -1], self._sharing):
            raise InputError(
                "steps were evicted or updated while their quantiles were being found; pause the "
                "writers, or pass ids= without the oldest"
            )
        up_to = np.broadcast_to(up_to, (*self._ranks.shape, up_to.shape[-1]))
        sought = zip(up_to, self._ranks, strict=True)
        digits = np.array([(totals <= ranks[:, None]).sum(axis=-1) for totals, ranks in sought])
        ends = np.take_along_axis(up_to, np.stack([digits - 1, digits], axis=-1), axis=-1)
        before = np.where(digits > 0, ends[..., 0], 0)
        self._ranks, self._sharing = self._ranks - before, ends[..., 1] - before
        self._found = self._found << self._bits | digits.astype(self._found.dtype)
        self._unknown_bits -= self._bits
        self._begin_pass()

    def result(self) -> Any:
        """A row for each quantile and a column for each group, interpolated as NumPy does."""
        below, above = np.split(_values_of(self._found, self._dtype).astype(np.float64), 2)
        with np.errstate(invalid="ignore", over="ignore"):
            gap, fraction = above - below, self._fraction
            between = np.where(fraction < 0.5, below + gap * fraction, above - gap * (1 - fraction))
            return np.where(np.isinf(below) | np.isinf(above), below + above, between)

    def _begin_pass(self) -> None:
        affordable = int(math.log2(max(2, _MOST_COUNTERS // max(1, self._found.size))))
        self._bits = min(self._unknown_bits, _MOST_BITS, affordable)
        self._counts = np.zeros((len(self._found), self._found.shape[1] << self._bits), np.int64)


def _sort_keys(values: np.ndarray) -> Any:
    """Unsigned integers that are in the same order as the values."""
    bits = values.view(f"u{values.itemsize}")
    if values.dtype.kind in "bu":
        return bits
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    return bits ^ sign if values.dtype.kind == "i" else np.where(bits < sign, bits ^ sign, ~bits)


def _values_of(keys: np.ndarray, dtype: np.dtype[Any]) -> Any:
    """The inverse of `_sort_keys`."""
    if dtype.kind in "bu":
        return keys
    sign = keys.dtype.type(1 << 8 * dtype.itemsize - 1)
    bits = keys ^ sign if dtype.kind == "i" else np.where(keys < sign, ~keys, keys ^ sign)
    return bits.view(dtype)
