"""Finds actions recorded a row away from their states, by which action explains each change."""

from collections.abc import Iterator

import numpy as np

from replaybank._audit.finding import Finding, as_code
from replaybank._audit.motion import Block
from replaybank._audit.ranges import role_of
from replaybank._audit.survey import Survey

_FEWEST_CHANGES, _ROWS_A_FEATURE, _MOST_ROWS = 30, 5, 3_000
_FAR_BETTER, _BETTER, _ROUNDING, _FREE_CHOICE = 0.1, 0.25, 1e-3, 0.1
_DEGREE, _REFITS = 5, 5


def misaligned_actions(survey: Survey) -> Iterator[Finding]:
    sample, source = survey.motion.sample, survey.source
    if sample is None or not survey.motion.can_see_leaps:  # a fit needs continuous states
        return
    if _explains_better(sample, 1):
        names = survey.file_names
        after = {f"next_{ours}": names[ours] for ours in names if role_of(ours) == "obs"}
        is_tried = source.columns.get("obs", "") is None
        cure = None if is_tried else source.first_cure([{"columns": {"obs": None, **after}}])
        yield Finding(
            "error",
            "misaligned-actions",
            "the following row's action explains each change of state far better than the row's "
            "own, so each row seems to hold the state after its action",
            f"pass {as_code(cure)}" if cure else "move the actions up one row before loading",
            cure,
            "action",
        )
    elif _explains_better(sample, -1):
        yield Finding(
            "warning",
            "misaligned-actions",
            "the previous row's action explains each change of state far better than the row's own",
            "if actions take effect a step late, that is as it should be; otherwise move them down "
            "one row before loading",
            field="action",
        )


def _explains_better(sample: Block, shift: int) -> bool:
    usable = ~sample.last & np.isfinite(np.hstack(sample[:3])).all(axis=1)
    rows = np.flatnonzero(usable[:-1] & usable[1:])[:_MOST_ROWS] + (shift < 0)
    obs, own, other = sample.obs[rows], sample.action[rows], sample.action[rows + shift]
    changed = (own != other).any(axis=1)
    features = _DEGREE * (obs.shape[1] + own.shape[1])
    if changed.sum() < _FEWEST_CHANGES or len(rows) < _ROWS_A_FEATURE * features:
        return False
    change = _standardized(sample.next_obs[rows] - obs)

    def unexplained(action: np.ndarray) -> np.ndarray:
        return np.quantile(_misses(np.hstack([obs, action]), change)[changed], 0.75, axis=0)

    with_other = unexplained(other)
    if not (with_other < _FAR_BETTER).any():
        return False
    with_own = unexplained(own)
    without = np.minimum(with_own, unexplained(own[:, :0]))
    if not ((with_other < _FAR_BETTER * without) & (without > _ROUNDING)).any():
        return False
    if ((with_own < _BETTER * with_other) & (with_other > _ROUNDING)).any():
        return False
    # An action that is a function of its own state gives that state away, and proves nothing.
    choices = _misses(sample.obs[rows + shift], _standardized(other))[changed]
    return bool(np.median(choices, axis=0).min() > _FREE_CHOICE)


def _misses(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A polynomial fit's absolute errors. Refitting plays down rare events, such as a bounce."""
    scaled = _standardized(inputs) / 2
    powers = np.cumprod([scaled] * _DEGREE, axis=0)
    design = np.hstack([np.ones((len(scaled), 1)), *powers])
    weights = np.ones((len(design), 1))
    ridge = np.diag(1e-11 * np.square(design).sum(axis=0))  # inputs often repeat each other
    for _ in range(_REFITS):
        weighted = design * weights
        fit = np.linalg.solve(weighted.T @ weighted + ridge, weighted.T @ (targets * weights))
        misses: np.ndarray = np.abs(design @ fit - targets)
        size = np.linalg.norm(misses, axis=1, keepdims=True)
        weights = 1 / np.maximum(size / (3 * np.median(size) + 1e-9), 1)
    return misses


def _standardized(values: np.ndarray) -> np.ndarray:
    """Without the dimensions that never change."""
    varying = values[:, np.ptp(values, axis=0) > 0].astype(np.float64)
    return np.asarray((varying - varying.mean(axis=0)) / varying.std(axis=0))
