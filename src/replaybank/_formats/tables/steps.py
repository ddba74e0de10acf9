"""Puts a table's rows in the order of its episodes, and takes out those that are no steps."""

from typing import Any

import numpy as np

from replaybank._formats.arrays import mapped, taken
from replaybank._formats.columns import Columns
from replaybank._formats.dataset import Outline
from replaybank._formats.tables.blanks import blank_rows, require_filled, settle_extras
from replaybank._formats.tables.clues import Clues, find_clues
from replaybank._formats.tables.episodes import Episodes, find_episodes
from replaybank._formats.tables.names import FLAGS
from replaybank._formats.tables.sheet import Sheet
from replaybank._nested import Nested, map_named, named_leaves

_COACH_OBSERVATIONS = ("state_feature",)


def arrange_steps(columns: Columns, sheet: Sheet, time_limit: int | None) -> Outline | None:
    """Changes `columns`, so that it has a row for each step."""
    clues = find_clues(columns, sheet)
    episodes = find_episodes(clues, columns.roles, sheet, time_limit)
    order, lengths = _with_steps(episodes, clues)
    stops = np.cumsum(lengths)
    is_step = ~clues.stepless[order]
    steps = order[is_step]
    step_stops = np.cumsum(is_step)[stops - 1]
    last = np.zeros(sheet.rows, bool)
    last[steps[step_stops - 1]] = True
    require_filled(columns, sheet, ~clues.stepless, last)
    settle_extras(columns, sheet, ~clues.stepless)

    roles, has_next_obs = columns.roles, "next_obs" in columns.roles
    made = {role: _on_steps(clues.flags[role][order], is_step) for role in FLAGS if role in roles}
    if not made and _COACH_OBSERVATIONS in sheet.columns:  # Coach takes every end for game over
        made["done"], columns.file_names["done"] = last[steps], "done"
    if has_next_obs and "next_known" not in roles:
        made["next_known"] = ~blank_rows(roles["next_obs"])[steps]
    if has_next_obs:
        roles["obs"] = _wide_enough(roles["obs"], roles["next_obs"])
    obs = taken(roles["obs"], steps if has_next_obs else order, sheet.rows)
    columns.roles = {**taken(roles, steps, sheet.rows), **made, "obs": obs}
    columns.named_extras = taken(columns.named_extras, steps, sheet.rows)
    columns.others = taken(columns.others, steps, sheet.rows)
    columns.place = lambda step: sheet.place(int(steps[step]))
    counts = np.diff(step_stops, prepend=0)
    return None if episodes.are_plain else Outline(counts, (lengths > counts) & (not has_next_obs))


def _with_steps(episodes: Episodes, clues: Clues) -> tuple[np.ndarray, np.ndarray]:
    """A log may stop just after a reset, which leaves an episode of one observation."""
    order, lengths, _ = episodes
    kept = (lengths > 1) | ~clues.stepless[order[np.cumsum(lengths) - 1]]
    return order[np.repeat(kept, lengths)], lengths[kept]


def _on_steps(flags: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """A flag on a final observation's row belongs to the step before it."""
    if is_step[0]:
        flags[:-1] |= flags[1:] & ~is_step[1:]
    on_steps: np.ndarray = flags[is_step]
    return on_steps


def _wide_enough(obs: Nested, next_obs: Nested) -> Nested:
    """A table's dtypes come from its values, and a fraction may show only in a next_obs."""
    successors = dict(named_leaves(next_obs))

    def widened(name: str, array: Any) -> Any:
        dtype = np.result_type(array.dtype, successors.get(name, array).dtype)
        return array if dtype == array.dtype else mapped(array, lambda rows: rows.astype(dtype))

    return map_named(widened, obs)
