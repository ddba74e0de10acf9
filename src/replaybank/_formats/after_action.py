"""Files whose rows hold the state after their action: columns={"obs": None, "next_obs": ...}.

They are read as if those states were the observations. Then each episode's first row gives up all
but its state, which leaves the others between the right two.
"""

from dataclasses import replace

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import taken
from replaybank._formats.columns import Columns
from replaybank._formats.dataset import Ending, ReadOptions
from replaybank._formats.findings import report


def with_states_as_observations(options: ReadOptions) -> ReadOptions:
    given = options.columns
    after = {ours: theirs for ours, theirs in given.items() if ours.partition(".")[0] == "next_obs"}
    if given.get("obs", "") is not None or not any(after.values()):
        return options
    others = {ours: theirs for ours, theirs in given.items() if ours not in (*after, "obs")}
    obs = {ours.removeprefix("next_"): theirs for ours, theirs in after.items()}
    return replace(options, columns={**others, **obs, "next_obs": None}, after_action=True)


def drop_first_rows(
    columns: Columns, ending: np.ndarray, finals: np.ndarray, time_limit: int | None
) -> np.ndarray:
    """Changes `columns`, and returns the steps' endings. Each episode now has a final row."""
    rows, last = len(ending), ending != Ending.NONE
    first = np.append(True, last[:-1])
    if first.all():
        raise FormatError("each episode has one row, and so no step between two states")
    if lone := np.count_nonzero(first & last):
        report("skipped-episodes", f"skipped {lone:,} episodes of one row, which have no steps")
    # Afterwards they will be a step short of the limit, and could pass for terminations.
    ends = np.flatnonzero(last)
    at_limit = ends[np.diff(ends, prepend=-1) == time_limit]
    ending[at_limit[ending[at_limit] == Ending.DONE]] = Ending.TRUNCATED

    steps, place = np.flatnonzero(~first), columns.place
    states = (np.arange(rows) + np.cumsum(finals) - finals)[~(first & last)]
    obs = taken(columns.roles.pop("obs"), states, rows + int(finals.sum()))
    columns.roles = {**taken(columns.roles, steps, rows), "obs": obs}
    columns.named_extras = taken(columns.named_extras, steps, rows)
    columns.others = taken(columns.others, steps, rows)
    columns.place = lambda step: place(int(steps[step]))
    return np.asarray(ending[steps])
