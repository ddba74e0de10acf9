"""A field's statistics, and normalisation with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import InputError, memory_advice
from replaybank._nested import (
    Nested,
    children,
    dotted,
    find_path,
    get_at,
    is_mapping,
    leaves,
    map_leaves,
)
from replaybank._store.store import Store


@dataclass(frozen=True, eq=False)
class Stats:
    """Population statistics in float64, shaped and nested like one step's value.

    The methods suit `transform=`. They take any leading axes, return float32 unless given float64,
    and turn a constant dimension into 0. One that varies only by rounding counts as constant, and
    has a `std` of 0.
    """

    mean: Any
    std: Any
    min: Any
    max: Any

    def standardize(self, values: Any) -> Any:
        """To mean 0 and standard deviation 1."""
        return _rescale(_forward, values, self.mean, self.std)

    def unstandardize(self, values: Any) -> Any:
        """The inverse of `standardize`."""
        return _rescale(_backward, values, self.mean, self.std)

    def to_unit_range(self, values: Any) -> Any:
        """To between 0 and 1."""
        return _rescale(_forward, values, self.min, self._spans())

    def from_unit_range(self, values: Any) -> Any:
        """The inverse of `to_unit_range`."""
        return _rescale(_backward, values, self.min, self._spans())

    def _spans(self) -> Nested:
        def span(low: Any, high: Any, std: Any) -> Any:
            return np.where(np.equal(std, 0), 0, np.subtract(high, low))

        return map_leaves(span, self.min, self.max, self.std)


def _forward(values: np.ndarray, origin: np.ndarray, scale: np.ndarray) -> Any:
    return (values - origin) / np.where(scale > 0, scale, 1)


def _backward(values: np.ndarray, origin: np.ndarray, scale: np.ndarray) -> Any:
    return values * np.where(scale > 0, scale, 1) + origin


def _rescale(
    change: Callable[..., Any], values: Nested, origin: Nested, scale: Nested, name: str = "values"
) -> Nested:
    """`change` applied to each leaf of `values`, which may lack keys, as after `fields=`."""
    if children(origin) is None:
        array = as_numbers(name, values)
        origin, scale = as_numbers("a statistic", origin), as_numbers("a statistic", scale)
        if array.shape[max(0, array.ndim - origin.ndim) :] != origin.shape:
            raise InputError(f"{name} has shape {array.shape}, but the statistics {origin.shape}")
        return change(array, origin, scale).astype(
            np.float64 if array.dtype == float else np.float32
        )
    pairs, known = dict(children(values) or ()), dict(children(origin) or ())
    if not pairs or not pairs.keys() <= known.keys():
        raise InputError(f"{name} must be nested like the statistics, with keys {list(known)}")
    changed = {
        key: _rescale(change, value, origin[key], scale[key], dotted(name, key))
        for key, value in pairs.items()
    }
    return changed if is_mapping(values) else tuple(changed.values())


class _Moments:
    """Running statistics. Merging each chunk's mean and squares stays exact far from zero."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.count = dtype, 0
        self.mean: Any = 0.0
        self.squares: Any = 0.0
        self.min: Any = np.inf
        self.max: Any = -np.inf

    def include(self, rows: np.ndarray) -> None:
        if rows.dtype.kind not in "biuf":
            raise InputError(f"statistics need real numbers, not {rows.dtype}")
        self.min = np.minimum(self.min, rows.min(axis=0), dtype=np.float64)
        self.max = np.maximum(self.max, rows.max(axis=0), dtype=np.float64)
        mean = rows.mean(axis=0, dtype=np.float64)
        shift, share = mean - self.mean, len(rows) / (self.count + len(rows))
        self.squares += np.square(rows - mean).sum(axis=0) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += len(rows)

    @property
    def constant(self) -> Any:
        """Which dimensions vary by no more than a few rounding steps."""
        if self.dtype.kind != "f":
            return self.min == self.max
        with np.errstate(all="ignore"):
            step = np.spacing(np.maximum(abs(self.min), abs(self.max)).astype(self.dtype))
            steps = 1 if self.dtype == np.float16 else 4  # four of float16's are a real change
            return (self.min == self.max) | (self.max - self.min <= steps * step)


@memory_advice("take the statistics of a subset")
def stats_of(store: Store, field: str) -> Stats:
    moments = None
    with store.lock:
        ids, history = store.held_ids(), store.history
    for chunk in store.chunks(ids, history, [field]):
        values = get_at(chunk, find_path(chunk, field) or ())
        moments = map_leaves(lambda v: _Moments(v.dtype), values) if moments is None else moments
        for leaf, rows in zip(leaves(moments), leaves(values), strict=True):
            leaf.include(rows)
    if moments is None:
        raise InputError(f"the buffer is empty, so {field!r} has no statistics")
    # Rounding must not give a constant dimension a tiny spread to be divided by.
    return Stats(
        map_leaves(lambda m: np.where(m.min == m.max, m.min, m.mean), moments),
        map_leaves(lambda m: np.where(m.constant, 0, np.sqrt(m.squares / m.count)), moments),
        map_leaves(lambda m: np.asarray(m.min), moments),
        map_leaves(lambda m: np.asarray(m.max), moments),
    )
