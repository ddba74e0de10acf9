"""Watches the steps being loaded, and warns afterwards of what looks wrong with them."""

from typing import Any

import numpy as np

from replaybank._errors import warn
from replaybank._formats.dataset import Ending, Run
from replaybank._formats.time_limits import rows_equal, rows_of
from replaybank._nested import Nested, leaves, named_leaves

_FEWEST_TO_JUDGE = 5
_BOUNDS_SLACK = 1e-5


class Doubts:
    def __init__(self, action_space: Nested | None) -> None:
        self._action_space = action_space
        self._steps = 0
        self._rewards_missing = self._rewards_drawable = self._rewards_undrawable = False
        self._outside: dict[str, tuple[int, int]] = {}  # by leaf: its first such row, and a count
        self._timeouts = self._timeouts_at_next_start = 0

    def watch(self, run: Run, terminated: np.ndarray) -> None:
        if run.reward is None:
            self._rewards_missing = True
        else:
            rewarded, drawable = run.reward != 0, run.next_known | terminated
            self._rewards_drawable |= bool((rewarded & drawable).any())
            self._rewards_undrawable |= bool((rewarded & ~drawable).any())
        if self._action_space is not None:
            self._watch_actions(run.action)
        timeouts = np.flatnonzero(((run.ending != Ending.NONE) & run.next_known & ~terminated)[:-1])
        joined = rows_equal(rows_of(run.next_obs, timeouts), rows_of(run.obs, timeouts + 1))
        self._timeouts += len(timeouts)
        self._timeouts_at_next_start += int(joined.sum())
        self._steps += len(terminated)

    def report(self, capacity: int, unflagged_jumps: int) -> None:
        if self._rewards_missing:
            warn('there are no rewards, so all are 0; name them with columns={"reward": ...}')
        if self._rewards_undrawable and not self._rewards_drawable:
            warn(
                "every reward is on a last step with no final observation and no termination, "
                "which Transition cannot draw, so a learner would see none. If those steps do end "
                'the task, name a column that says so with columns={"terminated": ...}'
            )
        for name, (row, count) in self._outside.items():
            warn(
                f"{count:,} values of {name} are outside the action space, the first at row {row}; "
                "they were kept. Check their scale, and that like= is the right environment"
            )
        if self._timeouts_at_next_start == self._timeouts >= _FEWEST_TO_JUDGE:
            warn(
                "every truncated episode's final observation is the next episode's first. If that "
                'is the observation after a reset, pass columns={"next_obs": None}'
            )
        if unflagged_jumps > max(self._steps // 2, _FEWEST_TO_JUDGE):
            warn(
                "most rows do not start at the previous row's next_obs, as if shuffled or "
                "interleaved. Each was cut off as truncated: 1-step rows are right, but there are "
                "no longer windows, and no time limit can be recognised"
            )
        if capacity < self._steps:
            warn(f"capacity {capacity:,} is below the {self._steps:,} steps; the last were kept")

    def _watch_actions(self, actions: Nested) -> None:
        spaces = named_leaves(self._action_space, "action")
        for (name, space), values in zip(spaces, leaves(actions), strict=True):
            low, high = action_bounds(space)
            outside = ~((values >= low) & (values <= high))
            if outside.any():
                row = self._steps + int(np.argmax(outside.reshape(len(values), -1).any(axis=1)))
                first, count = self._outside.get(name, (row, 0))
                self._outside[name] = (first, count + int(outside.sum()))


def action_bounds(space: Any) -> tuple[Any, Any]:
    if hasattr(space, "low"):
        low, high = np.asarray(space.low, np.float64), np.asarray(space.high, np.float64)
        return low - _BOUNDS_SLACK * (1 + abs(low)), high + _BOUNDS_SLACK * (1 + abs(high))
    if hasattr(space, "nvec"):
        start = getattr(space, "start", 0)
        return start, start + space.nvec - 1
    return (space.start, space.start + space.n - 1) if hasattr(space, "start") else (0, 1)
