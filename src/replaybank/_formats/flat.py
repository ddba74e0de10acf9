"""Files with a row for each step: D4RL, SQIL-style dicts, stable-baselines' GAIL files and kin."""

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._errors import FormatError
from replaybank._formats.after_action import drop_first_rows
from replaybank._formats.columns import Columns, find_columns
from replaybank._formats.dataset import Dataset, Ending, Outline, ReadOptions, Run
from replaybank._formats.flat_ends import FLAG_ROLES, last_steps, read_endings
from replaybank._formats.flat_rows import Rows
from replaybank._formats.overlooked import warn_of_overlooked
from replaybank._formats.picking import picked_spans, row_among
from replaybank._nested import Fields, leaves, map_leaves, named_leaves

_SCALAR_ROLES = ("reward", *FLAG_ROLES)


def read_flat(arrays: Fields, options: ReadOptions, outline: Outline | None = None) -> Dataset:
    return read_columns(find_columns(arrays, options), options, outline)


def read_columns(columns: Columns, options: ReadOptions, outline: Outline | None) -> Dataset:
    steps = count_steps(columns)
    ending = read_endings(columns, steps, options.time_limit, outline)
    finals = _final_rows(columns, ending != Ending.NONE, outline)
    warn_of_overlooked(columns, options.columns, steps, bool(finals.any()))
    if options.after_action:
        ending = drop_first_rows(columns, ending, finals, options.time_limit)
        steps, finals = len(ending), ending != Ending.NONE
    rows = Rows(columns.roles, columns.extras(steps, options.fields), ending, finals)
    ends = ending != Ending.NONE
    if options.episodes is not None and outline is None and not ends[:-1].any():
        ends = rows.jumps()
        ending[ends & (ending == Ending.NONE)] = Ending.TRUNCATED
    spans = picked_spans(options.episodes, ends)
    runs = rows.runs(spans)
    if "episode_start" in columns.roles:
        runs = map(with_scalar_integers, runs)
    count = sum(stop - start for start, stop in spans)

    def place(step: int) -> str:
        return columns.place(row_among(spans, step))

    return Dataset("flat", count, runs, file_names=columns.file_names, place=place)


def count_steps(columns: Columns) -> int:
    """The number of actions, which every other column but the observations must match."""
    per_step = {**columns.roles, **columns.named_extras}
    for name, array in named_leaves(per_step):
        if not array.shape:
            raise FormatError(f"{label(columns, name)} is a single value, with no rows")
        if name.partition(".")[0] not in _SCALAR_ROLES:
            continue
        if "." in name or array.shape[1:] not in ((), (1,)):
            raise FormatError(
                f"{label(columns, name)} must have one number a step, not shape {array.shape}"
            )
        if array.dtype.kind == "c":
            raise FormatError(f"{label(columns, name)} must be real, but is complex")
    steps: int = leaves(per_step["action"])[0].shape[0]
    del per_step["obs"]
    require_rows(columns, per_step, steps, f"there are {steps:,} actions")
    if not 0 < steps <= LARGEST_COUNT:
        raise FormatError(f"it has {steps:,} steps; a buffer takes 1 to {LARGEST_COUNT:,}")
    return steps


def require_rows(columns: Columns, arrays: Fields, rows: int, because: str) -> None:
    for name, array in named_leaves(arrays):
        if array.shape[0] != rows:
            raise FormatError(
                f"{label(columns, name)} has {array.shape[0]:,} rows, but {because}; make them "
                "agree, or name other arrays with columns="
            )


def _final_rows(columns: Columns, ends: np.ndarray, outline: Outline | None) -> np.ndarray:
    """The steps after which the observations have a row of their own, the final one."""
    obs, steps = {"obs": columns.roles["obs"]}, len(ends)
    if outline is not None:
        finals = last_steps(outline.lengths, outline.finals)
    else:
        rows = leaves(obs)[0].shape[0]
        finals = ends & ("next_obs" not in columns.roles and rows == steps + np.count_nonzero(ends))
    episodes = "" if outline is None else f" in {len(outline.lengths):,} episodes"
    require_rows(
        columns,
        obs,
        steps + int(np.count_nonzero(finals)),
        f"there are {steps:,} actions{episodes}",
    )
    return finals


def with_scalar_integers(run: Run) -> Run:
    """stable-baselines and d3rlpy save discrete observations and actions as columns of width 1."""

    def scalar(array: np.ndarray) -> np.ndarray:
        return array[:, 0] if array.shape[1:] == (1,) and array.dtype.kind in "iu" else array

    run.obs, run.action, run.next_obs = map_leaves(scalar, (run.obs, run.action, run.next_obs))
    return run


def label(columns: Columns, name: str) -> str:
    role, dot, rest = name.partition(".")
    return repr(columns.file_names.get(name, columns.file_names.get(role, role) + dot + rest))
