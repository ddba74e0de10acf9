"""Watches the steps being read, and says afterwards what looks wrong with them.

`load` warns of these doubts, and the audit makes findings of them.
"""

from collections.abc import Iterator

import numpy as np

from replaybank._formats.bounds import Outside
from replaybank._formats.dataset import Ending
from replaybank._formats.diagnostics import Diagnostic
from replaybank._formats.stretches import Stretch
from replaybank._formats.time_limits import TimeLimits
from replaybank._nested import Nested

_FEWEST_TO_JUDGE = 5


class Doubts:
    def __init__(self, limits: TimeLimits, action_space: Nested | None) -> None:
        self._limits = limits
        self._actions = Outside("action", action_space)
        self._steps = self._jumps = 0
        self._rewards_missing = self._rewards_drawable = self._rewards_undrawable = False
        self._timeouts = self._timeouts_at_next_start = 0
        self._ends_in_timeout = False

    def watch(self, stretch: Stretch) -> None:
        run = stretch.run
        if run.reward is None:
            self._rewards_missing = True
        elif not self._rewards_drawable:
            rewarded, drawable = run.reward != 0, run.next_known | stretch.terminated
            self._rewards_drawable |= bool((rewarded & drawable).any())
            self._rewards_undrawable |= bool((rewarded & ~drawable).any())
        self._actions.watch(run.action, stretch.first_row)
        ends = np.flatnonzero(stretch.last)
        flagged = ends[run.ending[ends] != Ending.NONE]
        timeouts = flagged[run.next_known[flagged] & ~stretch.terminated[flagged]]
        self._timeouts += len(timeouts)
        self._timeouts_at_next_start += int(np.count_nonzero(stretch.joined[timeouts]))
        self._ends_in_timeout = len(stretch.last) - 1 in timeouts[-1:]
        self._jumps += len(ends) - len(flagged)
        self._steps += len(stretch.last)

    def found(self) -> list[Diagnostic]:
        return [*self._of_time_limit(), *self._of_values(), *self._of_successors()]

    def _of_time_limit(self) -> Iterator[Diagnostic]:
        if suspected := self._limits.suspected():
            length, count = suspected
            yield Diagnostic(
                "timeout-as-terminal",
                f"{count:,} episodes are flagged done after exactly {length} steps and "
                "none is longer, which looks like a time limit. They were loaded as terminations",
                f"pass time_limit={length} to load them as truncations",
            )

    def _of_values(self) -> Iterator[Diagnostic]:
        if self._rewards_missing:
            yield Diagnostic(
                "missing-rewards",
                "there are no rewards, so all are 0",
                'name them with columns={"reward": ...}',
                "reward",
            )
        if self._rewards_undrawable and not self._rewards_drawable:
            yield Diagnostic(
                "unreachable-rewards",
                "every reward is on a last step with no final observation and no termination, "
                "which Transition cannot draw, so a learner would see none",
                "if those steps do end the task, name a column that says so with "
                'columns={"terminated": ...}',
                "reward",
            )
        for name, excess in self._actions.found.items():
            yield Diagnostic(
                "outside-space",
                f"{excess.values:,} values of {name} are outside the action space, the first at "
                f"row {excess.first_row}; they were kept",
                "check their scale, and that like= is the right environment",
                name,
                excess.first_row,
            )

    def _of_successors(self) -> Iterator[Diagnostic]:
        followed = self._timeouts - self._ends_in_timeout
        if self._timeouts_at_next_start == followed >= _FEWEST_TO_JUDGE:
            yield Diagnostic(
                "final-observation-after-reset",
                "every truncated episode's final observation is the next episode's first",
                'if that is the observation after a reset, pass columns={"next_obs": None}',
                "next_obs",
            )
        if self._jumps > max(self._steps // 2, _FEWEST_TO_JUDGE):
            yield Diagnostic(
                "shuffled-rows",
                "most rows do not start at the previous row's next_obs, as if shuffled or "
                "interleaved. Each was cut off as truncated: 1-step rows are right, but there are "
                "no longer windows, and no time limit can be recognised",
            )
