"""Finds which row's action moves the state, and so whether the rows were read in their order."""

from collections.abc import Iterable, Iterator

import numpy as np

from replaybank._audit.finding import Finding, as_code
from replaybank._audit.motion import Vectors
from replaybank._audit.source import Options
from replaybank._audit.survey import Survey
from replaybank._formats.row_orders import ACTION_FIRST, DUMMY_ROW, REWARD_FIRST, STEPS, RowOrder

_FEWEST_CHANGES, _ROWS_A_FEATURE, _MOST_ROWS = 30, 5, 3_000
_FAR_BETTER, _BETTER, _ROUNDING, _FREE_CHOICE = 0.1, 0.25, 1e-3, 0.1
# Shares of a fit's error that are left once an action joins it.
_TELLING, _IDLE, _SOMETHING, _NO_WORSE = 0.5, 0.6, 0.75, 0.9
_DEGREE, _REFITS = 5, 5


def misaligned_actions(survey: Survey) -> Iterator[Finding]:
    sample, order = survey.motion.sample, survey.rows
    if sample is None or not survey.motion.can_see_leaps:  # a fit needs continuous states
        return
    if _explains_better(sample, 1) or _acts_first(sample, 1):
        starts = np.append(True, sample.last[:-1])
        is_padded = starts.sum() > 1 and not np.nan_to_num(sample.action[starts]).any()
        other = DUMMY_ROW if is_padded or order.spare_row else ACTION_FIRST
        cure = None if order.action_led_here else _cure(survey, other)
        yield Finding(
            "error",
            "misaligned-actions",
            "the following row's action explains each change of state far better than the row's "
            "own, so each row seems to hold the state after its action",
            f"pass {as_code(cure)}" if cure else "move the actions up one row before loading",
            cure,
            "action",
        )
    elif _explains_better(sample, -1) or (order.action_led_here and _acts_first(sample, -1)):
        other = REWARD_FIRST if order.spare_row else STEPS
        cure = _cure(survey, other) if order.action_led_here else None
        otherwise = f"pass {as_code(cure)}" if cure else "move them down one row before loading"
        yield Finding(
            "warning",
            "misaligned-actions",
            "the previous row's action explains each change of state far better than the row's own",
            f"if actions take effect a step late, that is as it should be; otherwise {otherwise}",
            cure,
            "action",
        )


def _cure(survey: Survey, order: RowOrder) -> Options | None:
    kept: Options = {"columns": {}} if survey.source.columns else {}
    return survey.source.first_cure([{"rows": order.name, **kept}])


def _explains_better(sample: Vectors, shift: int) -> bool:
    """Whether the action `shift` rows away explains each change far better than the row's.

    This is for states that leave little unsaid, whose changes follow from them and an action.
    """
    rows = _rows_within_episodes(sample, int(shift < 0), int(shift > 0))
    obs, same, other = sample.obs[rows], sample.action[rows], sample.action[rows + shift]
    changed = (same != other).any(axis=1)
    features = _DEGREE * (obs.shape[1] + same.shape[1])
    if changed.sum() < _FEWEST_CHANGES or len(rows) < _ROWS_A_FEATURE * features:
        return False
    change = _standardized(sample.next_obs[rows] - obs)

    def unexplained(action: np.ndarray) -> np.ndarray:
        return np.quantile(_misses(np.hstack([obs, action]), change)[changed], 0.75, axis=0)

    with_other = unexplained(other)
    if not (with_other < _FAR_BETTER).any():
        return False
    with_same = unexplained(same)
    without = np.minimum(with_same, unexplained(same[:, :0]))
    if not ((with_other < _FAR_BETTER * without) & (without > _ROUNDING)).any():
        return False
    if ((with_same < _BETTER * with_other) & (with_other > _ROUNDING)).any():
        return False
    return bool(_freedom(sample.obs[rows + shift], other, changed).min() > _FREE_CHOICE)


def _acts_first(sample: Vectors, shift: int) -> bool:
    """Whether the action `shift` rows away tells much about each change, and the row's own little.

    This is for robots, whose actions are smooth, whose motion lags, and whose speed may not be
    observed.
    """
    rows = _rows_within_episodes(sample, 2, 1)
    changed = (sample.action[rows] != sample.action[rows + shift]).any(axis=1)
    width, moving = sample.action.shape[1], (sample.obs != sample.next_obs)[rows].any(axis=0).sum()
    fewest = max(_FEWEST_CHANGES, _ROWS_A_FEATURE * width)
    if changed.sum() < fewest or len(rows) < _ROWS_A_FEATURE * (3 * moving + 4 * width):
        return False
    left = _error_left(sample, shift, rows, changed)
    if left >= _TELLING or shift < 0:
        return left < _TELLING
    # An action that is made from its row's state gives that state away, and proves nothing.
    offsets, is_reached = _offsets(sample, rows)
    if _error_left(sample._replace(action=offsets), shift, rows, changed) > _SOMETHING:
        return False
    freedom = _freedom(sample.next_obs[rows], offsets[rows + 1][:, ~is_reached], changed)
    return not freedom.size or bool(np.median(freedom) > max(_FREE_CHOICE, left / 2))


def _error_left(sample: Vectors, shift: int, rows: np.ndarray, judged: np.ndarray) -> float:
    """The least share of a linear fit's error that the other action leaves; 1 if the own tells."""
    change = sample.next_obs - sample.obs
    targets = _standardized(change[rows])

    def error(lags: Iterable[int], *known: np.ndarray) -> np.ndarray:
        inputs = [sample.obs[rows], *known, *(sample.action[rows + lag] for lag in lags)]
        misses = _misses(np.hstack(inputs), targets, 1)[judged]
        clipped = np.minimum(misses, np.quantile(misses, 0.9, axis=0))
        return np.asarray(np.sqrt(np.square(clipped).mean(axis=0)) + _ROUNDING)

    none, own, other = error([]), error([0]), error([shift])
    alone = (other / np.minimum(own, none)).min(initial=1) if (own > _NO_WORSE * other).all() else 1
    # The last two changes stand in for what is hidden, and give away the actions that have taken
    # effect already. So each further action tells only what it does itself.
    past = (change[rows - 1], change[rows - 2])
    up_to = {last: error(range(-2, last + 1), *past) for last in {shift - 1, shift, -1, 0}}
    by_other, by_own = ((up_to[lag] / up_to[lag - 1]).min(initial=1) for lag in (shift, 0))
    return float(min(alone, by_other if by_own > max(_IDLE, 1.25 * by_other) else 1))


def _offsets(sample: Vectors, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The actions with positions to reach made relative, and a mask of those reached already."""
    obs, offsets = sample.obs[rows], sample.action.copy()
    is_reached = np.zeros(offsets.shape[1], bool)
    spread, step = obs.std(axis=0), np.abs(sample.next_obs[rows] - obs).mean(axis=0)
    for part, action in enumerate(sample.action[rows].T):
        distance = np.abs(action[:, None] - obs).mean(axis=0)
        near = int(np.argmin(np.where(spread > 0, distance / spread, np.inf)))
        is_reached[part] = distance[near] < step[near] / 2
        if distance[near] < spread[near] / 2 and not is_reached[part]:
            offsets[:, part] -= sample.obs[:, near]
    return offsets, is_reached


def _rows_within_episodes(sample: Vectors, before: int, after: int) -> np.ndarray:
    """The steps that have so many sound neighbours in their episodes."""
    usable = np.pad(~sample.last & np.isfinite(np.hstack(sample[:3])).all(axis=1), (before, after))
    windows = np.lib.stride_tricks.sliding_window_view(usable, before + 1 + after)
    return np.flatnonzero(windows.all(axis=1))[:_MOST_ROWS]


def _freedom(obs: np.ndarray, action: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How far each part of the actions usually is from a function of their states, in spreads."""
    return np.asarray(np.median(_misses(obs, _standardized(action))[among], axis=0))


def _misses(inputs: np.ndarray, targets: np.ndarray, degree: int = _DEGREE) -> np.ndarray:
    """A polynomial fit's absolute errors. Refitting plays down rare events, such as a bounce."""
    scaled = _standardized(inputs) / 2
    powers = np.cumprod([scaled] * degree, axis=0)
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
    """The values standardized, without the dimensions that never change."""
    varying = values[:, np.ptp(values, axis=0) > 0].astype(np.float64)
    return np.asarray((varying - varying.mean(axis=0)) / varying.std(axis=0))
