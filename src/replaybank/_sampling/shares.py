"""Splits each batch between sources in exact shares."""

import math
from collections.abc import Mapping
from typing import Any

from replaybank._arguments import real_number
from replaybank._errors import InputError, InputTypeError

# A quota this close to a whole number is one, whatever floating point made of it.
_SLACK = 1e-9


class Shares:
    def __init__(self, names: tuple[str, ...], weights: Any) -> None:
        if weights is None:
            weights = dict.fromkeys(names, 1.0)
        if not isinstance(weights, Mapping):
            raise InputTypeError(f'shares must be a dict of weights or "priority", not {weights!r}')
        if weights.keys() != set(names):
            raise InputError(f"shares names {list(weights)}, but the sources are {list(names)}")
        self.weights = [real_number(f"the share of {name!r}", weights[name], 0) for name in names]
        if not 0 < sum(self.weights) < math.inf:
            raise InputError("at least one share must be above 0, and their sum finite")
        self.owed = [0.0] * len(names)  # fractions of a row, carried from batch to batch
        self._whole_split: tuple[Any, list[int]] = (None, [])

    def counts(self, batch_size: int, available: list[bool]) -> list[int] | None:
        """Each source's rows: its quota, rounded down or up. None if no source can give any."""
        if self._whole_split[0] == (batch_size, available):
            return self._whole_split[1]
        weights = [weight * ready for weight, ready in zip(self.weights, available, strict=True)]
        total = sum(weights)
        if total == 0:
            return None
        quotas = [weight / total * batch_size for weight in weights]
        counts = [int(quota + _SLACK) for quota in quotas]
        uneven = [source for source, count in enumerate(counts) if quotas[source] - count > _SLACK]
        if not uneven:
            self._whole_split = ((batch_size, available), counts)
        for source in uneven:
            self.owed[source] += quotas[source] - counts[source]
        uneven.sort(key=self.owed.__getitem__, reverse=True)
        for source in uneven[: batch_size - sum(counts)]:
            counts[source] += 1
            self.owed[source] -= 1
        return counts
