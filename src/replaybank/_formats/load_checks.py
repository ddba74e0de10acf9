"""The checks that every load makes. `load` warns of what they find, and the audit builds on it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._formats.arrays import shape_of, shapes_agree
from replaybank._formats.columns import Columns
from replaybank._formats.dataset import Ending, ReadOptions
from replaybank._formats.diagnostics import Diagnostic
from replaybank._formats.episode_ends import Ends, ResolvedChunk
from replaybank._nested import Nested, leaves, named_leaves

# A name is taken for the first role that it suggests.
_LIKE_A_FLAG = {
    "truncated": re.compile(r"trunc|time_?out|time_?limit", re.I),
    "terminated": re.compile(r"termin|mask|(^|_)term$", re.I),
    "done": re.compile(r"done", re.I),
    "episode_start": re.compile(r"(^|_)(first|start)", re.I),
    "episode_end": re.compile(r"(^|_)(end|last)", re.I),
}
_LIKE_A_SUCCESSOR = re.compile(r"next|new|prime|post|tp1|2$|_$|^sp$", re.I)
_ROWS_TO_JUDGE, _FEWEST_TO_JUDGE = 10_000, 5
_BOUND_SLACK = 1e-5


def may_be_overlooked(name: str) -> bool:
    """Whether `report_overlooked` would look at an array of this name."""
    return _flag_like(name) is not None or _LIKE_A_SUCCESSOR.search(name) is not None


def report_overlooked(columns: Columns, ends: Ends, options: ReadOptions) -> None:
    """Reports unused arrays that look like a role which the file otherwise lacks."""
    unused, settled = dict(named_leaves(columns.others)), {*columns.roles, *options.columns}
    if "next_obs" not in settled and not ends.finals.any():
        shapes = [array.shape for array in leaves(columns.roles["obs"])]
        alike = (name for name, array in unused.items() if shape_of(array) in shapes)
        if name := next(filter(_LIKE_A_SUCCESSOR.search, alike), None):
            options.diagnostics.report(
                "overlooked-column",
                f"{name!r} may be the next observations, but each step was taken to lead to the "
                "following row",
                f'if it is, pass columns={{"next_obs": "{name}"}}',
            )
    if settled & {"terminated", "done"}:
        settled |= _LIKE_A_FLAG.keys() - {"truncated"}
    steps = len(ends.ending)
    for name, array in unused.items():
        role = _flag_like(name)
        if role is None or role in settled or shape_of(array) not in ((steps,), (steps, 1)):
            continue
        values = np.nan_to_num(array[:_ROWS_TO_JUDGE])
        if np.isin(values, (0, 1)).all():
            settled.add(role)
            options.diagnostics.report(
                "overlooked-column",
                f"{name!r} was not recognised as an end flag, so it has no say in how episodes end",
                'if it is 0 at terminations, rename it "not_done"'
                if role == "terminated" and values.mean() > 0.5
                else f'if it is one, pass columns={{"{role}": "{name}"}}',
            )


def _flag_like(name: str) -> str | None:
    return next((role for role, pattern in _LIKE_A_FLAG.items() if pattern.search(name)), None)


class StepChecks:
    """Watches the chunks being read, and says afterwards what looks wrong with their steps."""

    def __init__(self, time_limit: int | None, action_space: Nested | None) -> None:
        self._time_limit = time_limit
        self._actions = OutOfBounds("action", action_space)
        self._assumed_terminations: Counter[int] = Counter()  # by episode length
        self._steps = self._jumps = self._longest = 0
        self._rewards_missing = self._rewards_drawable = self._rewards_undrawable = False
        self._timeouts = self._timeouts_at_next_start = 0
        self._ends_in_timeout = False

    def watch(self, chunk: ResolvedChunk) -> None:
        if chunk.reward is None:
            self._rewards_missing = True
        elif not self._rewards_drawable:
            rewarded, drawable = chunk.reward != 0, chunk.next_known | chunk.terminated
            self._rewards_drawable |= bool((rewarded & drawable).any())
            self._rewards_undrawable |= bool((rewarded & ~drawable).any())
        self._actions.watch(chunk.action, chunk.first_row)
        ends = np.flatnonzero(chunk.last)
        ending, terminated = chunk.ending[ends], chunk.terminated[ends]
        assumed = terminated & (ending == Ending.DONE)
        self._assumed_terminations.update(chunk.lengths[assumed].tolist())
        self._longest = max(self._longest, int(chunk.lengths.max(initial=0)))
        timeouts = ends[(ending != Ending.NONE) & chunk.next_known[ends] & ~terminated]
        self._timeouts += len(timeouts)
        self._timeouts_at_next_start += int(np.count_nonzero(chunk.joined[timeouts]))
        self._ends_in_timeout = len(chunk) - 1 in timeouts[-1:]
        self._jumps += int(np.count_nonzero(ending == Ending.NONE))
        self._steps += len(chunk)

    @property
    def suspects_time_limit(self) -> bool:
        """Whether so many terminations were assumed at the longest length that it seems a limit."""
        at_longest = self._assumed_terminations[self._longest]
        others = self._assumed_terminations.total() - at_longest
        is_piled_up = at_longest >= 3 or (at_longest == 2 and others <= 2)
        return is_piled_up and self._longest > (self._time_limit or 1)

    def found(self) -> Iterator[Diagnostic]:
        if self.suspects_time_limit:
            length = self._longest
            yield Diagnostic(
                "timeout-as-terminal",
                f"{self._assumed_terminations[length]:,} episodes are flagged done after exactly "
                f"{length} steps and none is longer, which looks like a time limit. They were "
                "loaded as terminations",
                f"pass time_limit={length} to load them as truncations",
            )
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


@dataclass
class Excess:
    """How much of one leaf lies outside its space."""

    first_row: int
    rows: int = 0
    values: int = 0


class OutOfBounds:
    """Counts the values of a field that lie outside its space."""

    def __init__(self, field: str, space: Nested | None) -> None:
        self._field = field
        self._spaces = {} if space is None else dict(named_leaves(space, field))
        self._bounds = {name: tolerant_bounds(leaf) for name, leaf in self._spaces.items()}
        self.found: dict[str, Excess] = {}  # by leaf

    def watch(self, values: Nested, first_row: int) -> None:
        for name, leaf in named_leaves(values, self._field):
            space = self._spaces.get(name)
            if space is None or not shapes_agree(leaf.shape[1:], space.shape):
                continue
            low, high = self._bounds[name]
            rows = leaf.reshape(len(leaf), *space.shape)
            outside = ~((rows >= low) & (rows <= high)).reshape(len(leaf), -1)
            if outside.any():
                bad_rows = np.flatnonzero(outside.any(axis=1))
                excess = self.found.setdefault(name, Excess(first_row + int(bad_rows[0])))
                excess.rows += len(bad_rows)
                excess.values += int(outside.sum())


def bounds_of(space: Any) -> tuple[Any, Any]:
    """The lowest and highest values of a space that has no members."""
    if hasattr(space, "low"):
        return np.asarray(space.low, np.float64), np.asarray(space.high, np.float64)
    if hasattr(space, "nvec"):
        start = getattr(space, "start", 0)
        return start, start + space.nvec - 1
    return (space.start, space.start + space.n - 1) if hasattr(space, "start") else (0, 1)


def tolerant_bounds(space: Any) -> tuple[Any, Any]:
    """A space's bounds, widened a little, since values at a bound get rounded."""
    low, high = bounds_of(space)
    if not hasattr(space, "low"):
        return low, high
    with np.errstate(over="ignore"):
        return low - _BOUND_SLACK * (1 + abs(low)), high + _BOUND_SLACK * (1 + abs(high))
