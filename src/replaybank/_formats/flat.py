"""Files with a row for each step: D4RL, SQIL-style dicts, stable-baselines' GAIL files and kin."""

import math
from collections.abc import Iterator

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._errors import FormatError
from replaybank._formats.columns import Columns, find_columns
from replaybank._formats.dataset import Dataset, Ending, ReadOptions, Run
from replaybank._formats.flat_ends import FLAG_ROLES, read_endings
from replaybank._formats.overlooked import warn_of_overlooked
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves

_BYTES_AT_ONCE = 4 << 20


def read_flat(arrays: Fields, options: ReadOptions) -> Dataset:
    columns = find_columns(arrays, options.columns)
    steps = count_steps(columns)
    ending = read_endings(columns, steps, options.time_limit)
    with_finals = _has_final_rows(columns, steps, int(np.count_nonzero(ending)))
    if (
        options.columns.get("next_obs", "") is not None
        and options.columns.get("terminated", "") is not None
    ):
        warn_of_overlooked(columns, steps, not with_finals and "next_obs" not in columns.roles)
    extras = columns.extras(steps, options.fields)
    runs = read_runs(columns, extras, ending, with_finals)
    if "episode_start" in columns.roles:
        runs = map(_with_scalar_integers, runs)
    return Dataset(steps, runs)


def count_steps(columns: Columns) -> int:
    """The number of actions, which every other column but the observations must match."""
    per_step = {**columns.roles, **columns.named_extras}
    for name, array in named_leaves(per_step):
        if not array.shape:
            raise FormatError(f"{_label(columns, name)} is a single value, with no rows")
        if name.partition(".")[0] in ("reward", *FLAG_ROLES) and (
            "." in name or array.shape[1:] not in ((), (1,))
        ):
            raise FormatError(
                f"{_label(columns, name)} must have one number a step, not shape {array.shape}"
            )
    steps: int = leaves(per_step["action"])[0].shape[0]
    del per_step["obs"]
    require_rows(columns, per_step, steps, f"there are {steps:,} actions")
    if not 0 < steps <= LARGEST_COUNT:
        raise FormatError(f"it has {steps:,} steps; a buffer takes 1 to {LARGEST_COUNT:,}")
    return steps


def require_rows(columns: Columns, arrays: Fields, rows: int, because: str) -> None:
    for name, array in named_leaves(arrays):
        if array.shape[0] != rows:
            raise FormatError(f"{_label(columns, name)} has {array.shape[0]:,} rows, but {because}")


def read_runs(
    columns: Columns, extras: Fields, ending: np.ndarray, with_finals: bool
) -> Iterator[Run]:
    """`with_finals` says that each episode's observations have one more row, the final one."""
    roles = columns.roles
    row_bytes = sum(
        math.prod(array.shape[1:]) * array.dtype.itemsize for array in leaves((roles, extras))
    )
    rows_at_once = max(1, _BYTES_AT_ONCE // max(row_bytes, 1))
    finals_passed = 0
    for start in range(0, len(ending), rows_at_once):
        stop = min(start + rows_at_once, len(ending))
        ends = ending[start:stop] != Ending.NONE
        known = np.ones(stop - start, bool)
        if "next_obs" in roles:
            obs, next_obs = _rows((roles["obs"], roles["next_obs"]), start, stop)
        elif with_finals:
            obs, next_obs = _around_finals(roles["obs"], start + finals_passed, ends)
            finals_passed += int(ends.sum())
        else:
            obs, next_obs = _shifted(roles["obs"], start, stop)
            known = ~ends
        reward = roles["reward"][start:stop].reshape(-1) if "reward" in roles else None
        action, extra = _rows((roles["action"], extras), start, stop)
        yield Run(obs, action, reward, next_obs, known, ending[start:stop], extra)


def _has_final_rows(columns: Columns, steps: int, episodes: int) -> bool:
    obs = {"obs": columns.roles["obs"]}
    found = "next_obs" not in columns.roles and leaves(obs)[0].shape[0] == steps + episodes
    require_rows(columns, obs, steps + episodes * found, f"there are {steps:,} actions")
    return found


def _rows(arrays: Nested, start: int, stop: int) -> Nested:
    return map_leaves(lambda array: array[start:stop], arrays)


def _shifted(arrays: Nested, start: int, stop: int) -> tuple[Nested, Nested]:
    rows = _rows(arrays, start, stop + 1)
    if len(leaves(rows)[0]) == stop - start:  # the file's last row stands in for its own successor
        rows = map_leaves(lambda array: np.concatenate([array, array[-1:]]), rows)
    return _rows(rows, 0, -1), _rows(rows, 1, stop - start + 1)


def _around_finals(arrays: Nested, first_row: int, ends: np.ndarray) -> tuple[Nested, Nested]:
    places = np.arange(len(ends)) + np.cumsum(ends) - ends
    rows = _rows(arrays, first_row, first_row + int(places[-1]) + 2)
    return map_leaves(lambda a: a[places], rows), map_leaves(lambda a: a[places + 1], rows)


def _with_scalar_integers(run: Run) -> Run:
    """stable-baselines saves discrete observations and actions as columns of width 1."""

    def scalar(array: np.ndarray) -> np.ndarray:
        return array[:, 0] if array.shape[1:] == (1,) and array.dtype.kind in "iu" else array

    run.obs, run.action, run.next_obs = map_leaves(scalar, (run.obs, run.action, run.next_obs))
    return run


def _label(columns: Columns, name: str) -> str:
    role, dot, rest = name.partition(".")
    return repr(columns.file_names.get(name, columns.file_names.get(role, role) + dot + rest))
