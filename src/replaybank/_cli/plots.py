"""The report's pictures, as data URIs. No text from a file is drawn; captions hold it."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaybank._audit.survey import EpisodeTotals
from replaybank._optional import require

_BLUE, _ORANGE, _GREY = "#3b6fb6", "#dd8030", "#59636e"
_MOST_BINS, _MOST_POINTS = 40, 5000
_LARGEST_DRAWN = 1e30
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
}


@contextmanager
def plain_style() -> Iterator[None]:
    """Sets a style that makes the same page whatever the user's matplotlibrc says."""
    with _matplotlib("style").context(["default", _STYLE]):
        yield


def by_ending(values: np.ndarray, episodes: EpisodeTotals, label: str) -> str:
    """A histogram with one value an episode."""
    axes = _axes(4.6, 2.9)
    groups = list(_groups(episodes, _drawable(values)))
    if groups:
        masks, names, colours = zip(*groups, strict=True)
        parts, bins = [values[mask] for mask in masks], _bins(axes, values[_drawable(values)])
        axes.hist(parts, bins, stacked=True, label=names, color=colours, rwidth=0.9)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    axes.set(xlabel=label, ylabel="episodes")
    _whole_ticks(axes.yaxis)
    return _drawn(axes)


def in_order(values: np.ndarray, episodes: EpisodeTotals, label: str) -> str:
    """A dot for each episode, coloured like the histogram. A legend's dots would pass for more."""
    axes = _axes(4.6, 2.9)
    numbers = np.arange(len(values))
    shown = _drawable(values) & (numbers % -(-len(values) // _MOST_POINTS) == 0)
    size = 7 if len(values) < 200 else 3
    for mask, _, colour in _groups(episodes, shown):
        axes.plot(numbers[mask], values[mask], ".", markersize=size, color=colour)
    axes.set(xlabel="episode", ylabel=label)
    _whole_ticks(axes.xaxis)
    return _drawn(axes)


def distribution(values: np.ndarray, large: bool) -> str:
    axes = _axes(4.6, 2.2) if large else _axes(2.2, 1.3)
    values = values[_drawable(values)]
    if values.size:
        axes.hist(values, _bins(axes, values, ticks=8 if large else 3), color=_BLUE, rwidth=0.9)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    return _drawn(axes)


def picture(frame: np.ndarray, low: float, high: float) -> str:
    """A frame, scaled by its whole field's range so that frames can be compared."""
    if low >= 0 and high <= 255 and (high <= 1 or high > 64):
        low, high = 0, 1 if high <= 1 else 255
    with np.errstate(all="ignore"):
        levels = np.clip(np.nan_to_num((frame - low) / (high - low)), 0, 1)
    pixels = np.rint(255 * levels).astype(np.uint8)
    file = io.BytesIO()
    rgb = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    _matplotlib("image").imsave(file, np.ascontiguousarray(rgb), format="png")
    return _as_uri(file)


def _groups(episodes: EpisodeTotals, shown: np.ndarray) -> Iterator[tuple[np.ndarray, str, str]]:
    for mask, name, colour in (
        (~episodes.terminated & shown, "truncated", _BLUE),
        (episodes.terminated & shown, "terminated", _ORANGE),
    ):
        if mask.any():
            yield mask, name, colour


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values) < _LARGEST_DRAWN)


def _bins(axes: Any, values: np.ndarray, ticks: int = 6) -> np.ndarray:
    """A histogram's bins, with ticks set to suit. Whole numbers get bins of equally many."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):
        width = max(1, abs(high) / 100)
        axes.set_xticks([low], [f"{low:.5g}"])
        return low + width * np.arange(-5.5, 6)
    if (values == np.rint(values)).all():
        _whole_ticks(axes.xaxis, ticks)
        width = np.ceil((high - low + 1) / _MOST_BINS)
        return np.asarray(low - 0.5 + width * np.arange((high - low) // width + 2))
    axes.locator_params(axis="x", nbins=ticks)
    return np.linspace(low, high, min(_MOST_BINS, max(10, len(values) // 2)) + 1)


def _whole_ticks(axis: Any, ticks: int = 6) -> None:
    steps = [1, 2, 5, 10]
    locator = _matplotlib("ticker").MaxNLocator(ticks, steps=steps, integer=True, min_n_ticks=1)
    axis.set_major_locator(locator)


def _axes(width: float, height: float) -> Any:
    return _matplotlib("figure").Figure((width, height), layout="constrained").subplots()


def _drawn(axes: Any) -> str:
    file = io.BytesIO()
    axes.figure.savefig(file, format="png", dpi=160)
    return _as_uri(file)


def _as_uri(file: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", extra="report", purpose="--report")
