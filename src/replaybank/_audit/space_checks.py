"""Compares the data with an environment's spaces."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank._audit.finding import Finding, counted
from replaybank._audit.ranges import Range
from replaybank._audit.samples import is_image
from replaybank._audit.survey import Survey
from replaybank._formats.bounds import bounds_of, fits
from replaybank._nested import named_leaves

_RESCALE = "no option of load rescales values; mend the data, or give the Sampler a transform="
_RARELY = 0.01


def misfit(survey: Survey) -> Iterator[Finding]:
    if survey.misfit:
        yield Finding(
            "error",
            "space-mismatch",
            f"load refuses the data for this environment: {survey.misfit}",
            "check the environment and its wrappers, or pick other arrays with columns=",
        )


def outside_spaces(survey: Survey) -> Iterator[Finding]:
    steps = survey.episodes.lengths.sum()
    actions = {d.field: d.row for d in survey.doubts if d.kind == "outside-space"}
    for name, own, space in _with_spaces(survey):
        excess = survey.outside.found.get(name)
        low, high = (np.broadcast_to(bound, space.shape).ravel() for bound in bounds_of(space))
        lows, highs = own.lows.ravel(), own.highs.ravel()
        beyond = np.maximum(low - lows, highs - high)
        if (excess is None and name not in actions) or not (beyond > 0).any():
            continue  # NaN alone, which has a finding of its own
        at = int(np.nanargmax(beyond))
        yield Finding(
            # Some environments leave their own space in the step that ends an episode.
            "warning" if excess and excess.rows < _RARELY * steps else "error",
            "outside-space",
            f"{name}{f'[{at}]' * (lows.size > 1)} runs from {lows[at]:.4g} to {highs[at]:.4g}, but "
            f"its space is [{low[at]:.4g}, {high[at]:.4g}]"
            + (f"; {counted(excess.rows, 'step')} are outside" if excess else ""),
            _RESCALE,
            field=name,
            row=excess.first_row if excess else actions[name],
        )


def wrong_scales(survey: Survey) -> Iterator[Finding]:
    for name, own, space in _with_spaces(survey):
        if not hasattr(space, "low") or not -1 - 1e-5 <= own.low < own.high <= 1 + 1e-5:
            continue
        low, high = bounds_of(space)
        if name.startswith("action") and _normalised(own, low.ravel(), high.ravel()):
            meant = "normalised for a policy, not as the environment takes them"
        elif is_image(own.shape) and (high == 255).all() and own.dtype.kind == "f":
            meant = "pixels divided by 255"
        else:
            continue
        yield Finding(
            "error",
            "wrong-scale",
            f"{name} runs from {own.low:.4g} to {own.high:.4g}, but its space is "
            f"[{low.min():.4g}, {high.max():.4g}]; the values seem to be {meant}",
            _RESCALE,
            field=name,
        )


def _normalised(own: Range, low: np.ndarray, high: np.ndarray) -> bool:
    """Actions that reach 1 or -1 and stop there, though the space goes well beyond."""
    at_top = (own.highs.ravel() > 0.95) & (high >= 1.5) & np.isfinite(high)
    at_bottom = (own.lows.ravel() < -0.95) & (low <= -1.5) & np.isfinite(low)
    return bool((at_top | at_bottom).any())


def _with_spaces(survey: Survey) -> Iterator[tuple[str, Range, Any]]:
    if survey.source.like is None:
        return
    for name, space in named_leaves(
        dict(zip(("obs", "action"), survey.source.spaces, strict=True))
    ):
        own = survey.ranges.fields.get(name)
        if own is not None and fits(own.shape, space.shape):
            yield name, own, space
