"""Tables in CSV, JSON Lines or Parquet, in one file or a folder of shards, as rows of steps."""

from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import mapped
from replaybank._formats.columns import FLAGS, Columns, find_columns, match_names
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Outline
from replaybank._formats.episodes import StepRows
from replaybank._formats.row_orders import DUMMY_ROW, STEPS
from replaybank._formats.tables.blanks import blank_rows, require_filled, settle_extras
from replaybank._formats.tables.episode_keys import EpisodeKeys, RowSorter
from replaybank._formats.tables.fields import Malformed, arrays_of
from replaybank._formats.tables.shards import read_shards
from replaybank._formats.tables.sheet import Sheet, open_sheet
from replaybank._nested import Fields, Nested, map_named, named_leaves

_COACH_OBSERVATIONS = ("state_feature",)


def matches(container: Container, options: ReadOptions) -> bool:
    return container.folder is not None or container.kind is None


def read(container: Container, options: ReadOptions) -> StepRows:
    assert container.path is not None
    sheet = container.stack.enter_context(open_sheet(options))
    format = read_shards(container.path, sheet, options.format)
    if sheet.rows == 0:
        raise FormatError("it is a table with no rows, and may be cut off; fetch it again")
    arrays = arrays_of(sheet)
    _refuse_malformed_observations(arrays, options)
    columns = find_columns(arrays, options)
    columns.count_steps()  # which checks that rewards and flags are single numbers
    if len(sheet.notes) > 1 and any(sheet.notes):
        message = "skipped the labels and info of its files, which were exported apart"
        options.diagnostics.report("skipped", message, "to keep them, load the files one by one")
    note = sheet.notes[0] if len(sheet.notes) == 1 else None
    return replace(_steps(columns, sheet, options), format=format, note=note)


def _refuse_malformed_observations(arrays: Fields, options: ReadOptions) -> None:
    """Raises for a part with a bad cell, which would otherwise be skipped as if it were text."""
    wanted = tuple(f"{name}." for name in options.fields or () if name.startswith("obs."))
    for name, leaf in named_leaves(match_names(arrays, options.columns).roles.get("obs"), "obs"):
        if isinstance(leaf, Malformed) and name != "obs" and f"{name}.".startswith(wanted or ""):
            raise leaf.refusal(name)


def _steps(columns: Columns, sheet: Sheet, options: ReadOptions) -> StepRows:
    """The rows in the order of their episodes, without those that hold only an observation."""
    keys, roles = EpisodeKeys(columns, sheet), columns.roles
    order, lengths, by_flags_alone = RowSorter(keys, roles, sheet, options).episodes()
    # A log may stop just after a reset, which leaves an episode of one observation.
    kept = (lengths > 1) | ~keys.stepless[order[np.cumsum(lengths) - 1]]
    order, lengths = order[np.repeat(kept, lengths)], lengths[kept]
    is_step = ~keys.stepless[order]
    steps, step_stops = order[is_step], np.cumsum(is_step)[np.cumsum(lengths) - 1]
    last = np.zeros(sheet.rows, bool)
    last[steps[step_stops - 1]] = True
    require_filled(columns, sheet, ~keys.stepless, last, _unused(order, lengths, is_step, options))
    columns.others = settle_extras(columns.others, sheet, ~keys.stepless, options.diagnostics)

    made = {role: _on_steps(keys.flags[role][order], is_step) for role in FLAGS if role in roles}
    if not made and _COACH_OBSERVATIONS in sheet.columns:  # Coach takes every end for game over
        made["done"], columns.file_names["done"] = last[steps], "done"
    has_next_obs = "next_obs" in roles
    if has_next_obs:
        roles["obs"] = _wide_enough(roles["obs"], roles["next_obs"])
        if "next_known" not in roles:
            made["next_known"] = ~blank_rows(roles["next_obs"])[steps]
    columns = replace(columns, place=sheet.place).take(steps, steps if has_next_obs else order)
    columns.roles |= made
    counts = np.diff(step_stops, prepend=0)
    outline = Outline(counts, (lengths > counts) & (not has_next_obs))
    return StepRows(columns, None if by_flags_alone else outline)


def _unused(
    order: np.ndarray, lengths: np.ndarray, is_step: np.ndarray, options: ReadOptions
) -> Fields:
    """The rows whose action, and those whose reward, mean nothing in the order of `rows=`."""
    rows, stops = options.rows or STEPS, np.cumsum(lengths)
    if rows.reward_on_arriving and rows != DUMMY_ROW and not is_step[0]:
        raise FormatError(
            f'its first row has only an observation, so its order is "{DUMMY_ROW.name}"; pass '
            "that as rows=, or leave the option out"
        )
    shifted = is_step[stops - lengths] & is_step[stops - 1] & (rows != STEPS)
    firsts, lasts = order[stops - lengths][shifted], order[stops - 1][shifted]
    return {
        "action": firsts if rows.action_led_here else lasts,
        "reward": firsts if rows.reward_on_arriving else lasts,
    }


def _on_steps(flags: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """The steps' flags. One on a final observation's row belongs to the step before it."""
    if is_step[0]:
        flags[:-1] |= flags[1:] & ~is_step[1:]
    on_steps: np.ndarray = flags[is_step]
    return on_steps


def _wide_enough(obs: Nested, next_obs: Nested) -> Nested:
    """The observations in dtypes that hold next_obs too, where alone a fraction may show."""
    successors = dict(named_leaves(next_obs))

    def widened(name: str, array: Any) -> Any:
        dtype = np.result_type(array.dtype, successors.get(name, array).dtype)
        return array if dtype == array.dtype else mapped(array, lambda rows: rows.astype(dtype))

    return map_named(widened, obs)
