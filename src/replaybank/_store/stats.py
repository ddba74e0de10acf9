"""A field's statistics, and normalisation with them."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from replaybank._arguments import as_list, instance_of, one_of, real_number, truth_value
from replaybank._casting import Ids, as_numbers, as_row_ids
from replaybank._errors import InputError, InputTypeError, memory_advice
from replaybank._native import rescale
from replaybank._nested import (
    Nested,
    children,
    dotted,
    find_path,
    get_at,
    is_mapping,
    leaves,
    map_leaves,
    map_named,
)
from replaybank._store.moments import Moments
from replaybank._store.quantiles import QuantileSearch
from replaybank._store.store import Store

_MOMENTS = ("mean", "std", "min", "max")


@dataclass(frozen=True, eq=False)
class Stats:
    """Population statistics in float64, shaped and nested like one step's value.

    The methods suit `transform=`. They take any leading axes, return float32 unless given float64,
    and turn a constant dimension into 0. One that varies only by rounding counts as constant, and
    has a `std` of 0. `quantiles` maps those that were asked for to their values.

    Examples:
        >>> stats = Stats(mean=2.0, std=1.0, min=0.0, max=8.0, quantiles={0.1: 1.0, 0.9: 5.0})
        >>> stats.to_range([0, 4]), stats.to_range([0, 4], quantiles=(0.1, 0.9))
        (array([-1.,  0.], dtype=float32), array([-1.5,  0.5], dtype=float32))
    """

    mean: Any
    std: Any
    min: Any
    max: Any
    quantiles: Mapping[float, Any] | None = None

    def quantile(self, q: float) -> Any:
        """The values of a quantile that `Buffer.stats` was asked for; 0 and 1 are always known."""
        q, known = real_number("q", q, 0, 1), {0: self.min, 1: self.max, **(self.quantiles or {})}
        nearest = min(known, key=lambda other: abs(other - q))
        if not math.isclose(nearest, q, rel_tol=1e-7):  # 1 - 0.99 is not quite 0.01
            raise InputError(
                f"these statistics have no quantile {q:g}, only {sorted(known)}; ask for it with "
                f"buffer.stats(field, quantiles=[{q:g}])"
            )
        return known[nearest]

    def standardize(self, values: Any) -> Any:
        """To mean 0 and standard deviation 1."""
        return _rescale(_forward, values, self.mean, self.std)

    def unstandardize(self, values: Any) -> Any:
        """The inverse of `standardize`."""
        return _rescale(_backward, values, self.mean, self.std)

    def to_unit_range(self, values: Any) -> Any:
        """To between 0 and 1."""
        return _rescale(_forward, values, *self._extent(None))

    def from_unit_range(self, values: Any) -> Any:
        """The inverse of `to_unit_range`."""
        return _rescale(_backward, values, *self._extent(None))

    def to_range(
        self, values: Any, low: float = -1, high: float = 1, *, quantiles: Any = None
    ) -> Any:
        """Maps `min` and `max`, or a pair of quantiles, to `low` and `high`, without clipping.

        A dimension whose two quantiles coincide uses its `min` and `max`. A constant one becomes
        0, or the end of the range that is nearest to 0.
        """
        change = functools.partial(_into_range, *_checked_range(low, high))
        return _rescale(change, values, *self._extent(quantiles))

    def from_range(
        self, values: Any, low: float = -1, high: float = 1, *, quantiles: Any = None
    ) -> Any:
        """The inverse of `to_range`."""
        change = functools.partial(_out_of_range, *_checked_range(low, high))
        return _rescale(change, values, *self._extent(quantiles))

    def to_dict(self) -> dict[str, Any]:
        """The statistics as plain JSON values, to be saved with a policy."""
        quantiles = {repr(float(q)): _to_json(own) for q, own in (self.quantiles or {}).items()}
        return {name: _to_json(getattr(self, name)) for name in _MOMENTS} | {"quantiles": quantiles}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The statistics that `to_dict` was called on, exactly."""
        instance_of("saved", saved, Mapping, wanted="dict from Stats.to_dict")
        if missing := [name for name in _MOMENTS if name not in saved]:
            raise InputError(f"saved statistics need {missing[0]!r}, but these have {list(saved)}")
        try:
            mean, std, least, most = (_from_json(saved[name]) for name in _MOMENTS)
            quantiles = {float(q): _from_json(own) for q, own in saved.get("quantiles", {}).items()}
            for other in (std, least, most, *quantiles.values()):
                _require_alike(mean, other)
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"these are not statistics from Stats.to_dict: {error}") from error
        return cls(mean, std, least, most, quantiles or None)

    def _extent(self, quantiles: Any) -> tuple[Nested, Nested]:
        """Where each dimension's range starts, and its span, which is 0 if it is constant."""
        ends = [self.min, self.max]
        if quantiles is not None:
            pair = _checked_quantiles(quantiles)
            if len(pair) != 2 or pair[0] >= pair[1]:
                raise InputError(f"quantiles must be a lower and a higher one, not {quantiles!r}")
            inner = [self.quantile(q) for q in pair]
            tied = map_leaves(_are_tied, *inner)
            ends = [map_leaves(np.where, tied, *choice) for choice in zip(ends, inner, strict=True)]

        def span(low: Any, high: Any, std: Any) -> Any:
            return np.where(np.equal(std, 0), 0, np.subtract(high, low))

        return ends[0], map_leaves(span, *ends, self.std)


# Normalising. A change gives the terms of `(values - a) / b * c + d`, where -0.0 is the neutral d.


def _forward(origin: np.ndarray, scale: np.ndarray) -> tuple[Any, ...]:
    return origin, np.where(scale > 0, scale, 1), 1, -0.0


def _backward(origin: np.ndarray, scale: np.ndarray) -> tuple[Any, ...]:
    return 0, 1, np.where(scale > 0, scale, 1), origin


def _into_range(low: float, high: float, origin: Any, span: Any) -> tuple[Any, ...]:
    return _forward(origin, span)[:2] + _backward(*_target(low, high, span))[2:]


def _out_of_range(low: float, high: float, origin: Any, span: Any) -> tuple[Any, ...]:
    return _forward(*_target(low, high, span))[:2] + _backward(origin, span)[2:]


def _target(low: float, high: float, span: np.ndarray) -> tuple[Any, Any]:
    """The start and width of each dimension's range. A constant one is only shifted."""
    return np.where(span > 0, low, min(max(0, low), high)), np.where(span > 0, high - low, 1)


def _checked_range(low: Any, high: Any) -> tuple[float, float]:
    low, high = real_number("low", low), real_number("high", high)
    if low >= high:
        raise InputError(f"low must be below high, but they are {low:g} and {high:g}")
    return low, high


def _checked_quantiles(quantiles: Any) -> tuple[float, ...]:
    listed = as_list(quantiles)
    if listed is None:
        raise InputTypeError(f"quantiles must be a list, such as [0.01, 0.99], not {quantiles!r}")
    return tuple(real_number("a quantile", q, 0, 1) for q in listed)


def _only_rounding(low: Any, high: Any, dtype: Any) -> Any:
    """Where `low` and `high` are no more than a few of the dtype's rounding steps apart."""
    if np.dtype(dtype).kind != "f":
        return low == high
    with np.errstate(all="ignore"):
        step = np.spacing(np.maximum(abs(low), abs(high)).astype(dtype))
        steps = 1 if dtype == np.float16 else 4  # four of float16's are a real change
        return (low == high) | (high - low <= steps * step)


def _are_tied(low: Any, high: Any) -> Any:
    """Where two quantiles differ only by rounding. Their values show whether they are float32."""
    ends = np.array(np.broadcast_arrays(low, high), np.float64)
    with np.errstate(over="ignore"):
        narrow = (ends.astype(np.float32) == ends).all(axis=0)
    return np.where(narrow, *(_only_rounding(ends[0], ends[1], kind) for kind in ("f4", "f8")))


def _fitting(shape: tuple[int, ...], axes: int) -> tuple[tuple[int, ...], ...]:
    """The shapes that a statistic can have: the last axes, or as for channels that come first."""
    own = shape[max(0, len(shape) - axes) :]
    return own, (*own[:1], *[1] * (len(own) - 1))


@dataclass(frozen=True)
class _Form:
    """Stands in for an array, so that a method gives its terms instead of applying them."""

    shape: tuple[int, ...]


def terms_of(function: Any, values: Nested) -> tuple[Nested, Nested] | None:
    """For a method of Stats, or a partial of one: the statistics it uses, and each leaf's terms."""
    method = function.func if type(function) is functools.partial else function
    stats = getattr(method, "__self__", None)
    if type(stats) is not Stats or not method.__name__.endswith(("standardize", "_range")):
        return None
    used = (stats.mean, stats.std) if method.__name__.endswith("standardize") else vars(stats)
    return used, function(map_leaves(lambda leaf: _Form(leaf.shape), values))


def _rescale(
    change: Callable[..., Any], values: Nested, origin: Nested, scale: Nested, name: str = "values"
) -> Nested:
    """`change` applied to each leaf of `values`, which may lack keys, as after `fields=`."""
    if children(origin) is None:
        array = values if type(values) is _Form else as_numbers(name, values)
        origin, scale = as_numbers("a statistic", origin), as_numbers("a statistic", scale)
        if origin.shape not in _fitting(array.shape, origin.ndim):
            raise InputError(f"{name} has shape {array.shape}, but the statistics {origin.shape}")
        shape = np.broadcast(origin, scale).shape
        fitting = _fitting(array.shape, len(shape))
        terms = np.empty((4, *(shape if shape in fitting else fitting[0])))
        terms[0], terms[1], terms[2], terms[3] = change(origin, scale)
        return terms if isinstance(array, _Form) else rescale(terms, False, array)[()]
    pairs, known = dict(children(values) or ()), dict(children(origin) or ())
    if not pairs or not pairs.keys() <= known.keys():
        raise InputError(f"{name} must be nested like the statistics, with keys {list(known)}")
    changed = {
        key: _rescale(change, value, origin[key], scale[key], dotted(name, key))
        for key, value in pairs.items()
    }
    return changed if is_mapping(values) else tuple(changed.values())


# As JSON.


def _to_json(node: Nested) -> Any:
    """Arrays become lists. What JSON would lose, such as tuples and NaN, is spelled out."""
    if isinstance(node, tuple):
        return {"$tuple": [_to_json(child) for child in node]}
    if is_mapping(node):
        items = [[key, _to_json(child)] for key, child in node.items()]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in items)
        return dict(items) if is_plain else {"$items": items}
    array = as_numbers("a statistic", node).astype(np.float64)
    if array.size == 0:
        return {"$empty": list(array.shape)}
    spelled, odd = array.astype(object), ~np.isfinite(array)
    spelled[odd] = [str(value) for value in array[odd]]
    return spelled.tolist()


def _from_json(node: Any) -> Nested:
    if not is_mapping(node):
        array = np.array(node, np.float64)
        if None in np.array(node, object).flat:  # NumPy reads it as NaN
            raise InputError("a value is null")
        return array
    if "$empty" in node:
        return np.empty(0).reshape(node["$empty"])
    if "$tuple" in node:
        return tuple(_from_json(child) for child in node["$tuple"])
    return {key: _from_json(child) for key, child in node.get("$items", node.items())}


def _require_alike(mean: Nested, other: Nested) -> None:
    ours, theirs = (dict(children(node) or ()) for node in (mean, other))
    if type(mean) is not type(other) or ours.keys() != theirs.keys():
        raise InputError("they are not all nested like the mean")
    if isinstance(mean, np.ndarray) and mean.ndim and other.shape not in (mean.shape, ()):
        raise InputError(f"one has shape {other.shape}, but its mean {mean.shape}")
    for key in ours:
        _require_alike(ours[key], theirs[key])


# Measuring.


@memory_advice("take the statistics of one field at a time, or by channel")
def stats_of(store: Store, field: str, quantiles: Any, per_channel: Any, ids: Any) -> Stats:
    instance_of("field", field, str)
    wanted = _checked_quantiles(quantiles)
    if isinstance(per_channel, str):
        one_of("per_channel, if not True or False,", per_channel, ("first", "last", "single"))
    else:
        per_channel = truth_value("per_channel", per_channel)
    with store.lock:
        history, why_none = store.history, "the buffer is empty"
        if ids is None:
            ids = _IdRange(store.first_id, store.next_id)
        else:
            store.alignment.require_same_history(ids)
            store.require_held(ids := np.sort(as_row_ids(ids)))
            why_none = "ids names no step that is held"

    def new_summary(name: str, rows: np.ndarray) -> _Summary:
        return _Summary(name, rows, wanted, per_channel)

    summaries = None
    while summaries is None or not all(summary.done for summary in leaves(summaries)):
        for chunk in store.chunks(ids, history, [field]):
            if (path := find_path(chunk, field)) is None:
                raise InputError(f"stats takes one field, not {field!r}")
            values = get_at(chunk, path)
            summaries = map_named(new_summary, values, field) if summaries is None else summaries
            map_leaves(_Summary.include, summaries, values)
        if summaries is None:
            raise InputError(f"{why_none}, so {field!r} has no statistics")
        map_leaves(_Summary.end_pass, summaries)
    results = map_leaves(_Summary.result, summaries)
    mean, std, least, most, *others = (
        map_leaves(lambda result, at=at: result[at, ...], results) for at in range(4 + len(wanted))
    )
    return Stats(mean, std, least, most, dict(zip(wanted, others, strict=True)) or None)


class _IdRange:
    """Consecutive ids, of which only a slice at a time is made an array."""

    def __init__(self, first: int, stop: int) -> None:
        self._ids = range(first, stop)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, part: slice) -> Ids:
        ids = self._ids[part]
        return np.arange(ids.start, ids.stop, dtype=np.int64)


class _Summary:
    """One leaf's statistics, gathered in as many passes as its quantiles need."""

    def __init__(
        self, name: str, rows: np.ndarray, quantiles: tuple[float, ...], per_channel: bool | str
    ) -> None:
        if rows.dtype.kind not in "biuf":
            held = "text" if rows.dtype.kind in "OSUT" else rows.dtype
            raise InputError(f"statistics need real numbers, but {name!r} holds {held}")
        self._dtype, self._moments, self._passes = rows.dtype, Moments(), 0
        entries = rows.shape[1:]
        self._shape = _channel_shape(name, entries, rows.dtype, per_channel)
        padded = (1,) * (len(entries) - len(self._shape)) + self._shape
        self._pooled = tuple(axis for axis, size in enumerate(entries) if size != padded[axis])
        self._search = None
        if quantiles:
            if rows.itemsize > 8:
                raise InputError(f"quantiles need 64 bits or fewer, but {name!r} is {rows.dtype}")
            groups = np.arange(math.prod(self._shape)).reshape(self._shape)
            self._search = QuantileSearch(quantiles, rows.dtype, np.broadcast_to(groups, entries))

    @property
    def done(self) -> bool:
        return self._search is None or self._search.done

    def include(self, rows: np.ndarray) -> None:
        if self._search and not self._search.done:
            self._search.include(rows)
        if not self._passes:
            self._moments.include(rows)

    def end_pass(self) -> None:
        self._passes += 1
        if self._search and not self._search.done:
            self._search.end_pass()

    def result(self) -> np.ndarray:
        """The mean, std, min, max and each quantile, along a first axis."""
        moments = self._moments
        mean, variance, least, most = moments.mean, moments.variance, moments.min, moments.max
        if axes := self._pooled:
            mean, variance = mean.mean(axes), variance.mean(axes) + mean.var(axes)
            least, most = least.min(axes), most.max(axes)
        # Rounding must not give a constant dimension a tiny spread to be divided by.
        std = np.where(_only_rounding(least, most, self._dtype), 0, np.sqrt(variance))
        rows = [np.where(least == most, least, mean), std, least, most]
        if self._search:
            for row in self._search.result():
                rows.append(np.where(np.isnan(least), np.nan, row.reshape(least.shape)))
        return np.array(rows).reshape(len(rows), *self._shape)


def _channel_shape(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], per_channel: bool | str
) -> tuple[int, ...]:
    """The shape of a leaf's statistics, which broadcasts against its values."""
    if not per_channel or len(shape) < 2 or 0 in shape:
        return shape
    image = shape[-3:]  # any axes before these are stacked frames
    shapes = {"first": (image[0], *[1] * (len(image) - 1)), "last": image[-1:], "single": ()}
    if isinstance(per_channel, str):
        return shapes[per_channel]
    if len(image) == 2:
        likely = ["single"] if dtype.kind == "u" else []
    else:
        sizes = {"first": image[0], "last": image[2]}
        few = [end for end, size in sizes.items() if size <= 4 and size != image[1]]
        likely = [end for end in few if sizes[end] == 3] or few
    if len(likely) != 1:
        raise InputError(
            f"{name!r} has shape {shape}, which does not show where its channels are; pass "
            'per_channel="first" or "last", or "single" if it has no axis of channels'
        )
    return shapes[likely[0]]
