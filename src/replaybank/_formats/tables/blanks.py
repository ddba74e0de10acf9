"""Decides what empty and unreadable cells mean, by the part that their column plays."""

from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable
from replaybank._formats.columns import Columns
from replaybank._formats.findings import report
from replaybank._formats.flat import label
from replaybank._formats.tables.sheet import Column, Sheet
from replaybank._nested import Nested, leaves, map_named, named_leaves

_TEXT = "holds text, not numbers"


def blank_rows(arrays: Nested) -> np.ndarray:
    """The rows in which all of these are empty."""
    every: np.ndarray = np.all([_column(array).blank for array in leaves(arrays)], axis=0)
    return every


def rows_without_steps(columns: Columns) -> np.ndarray:
    """Those with neither an action nor a reward, which hold only an observation."""
    return blank_rows((columns.roles["action"], columns.roles.get("reward", ())))


def require_filled(columns: Columns, sheet: Sheet, steps: np.ndarray, last: np.ndarray) -> None:
    """`steps` flags the rows that are steps, and `last` those that end an episode."""
    needed = {"obs": steps | ("next_obs" not in columns.roles), "episode": np.ones_like(steps)}
    needed["truncated"] = np.zeros_like(steps)  # Gym's TimeLimit.truncated is absent until true
    if "next_obs" in columns.roles:
        needed["next_obs"] = steps & ~(last & blank_rows(columns.roles["next_obs"]))
    for name, array in named_leaves({**columns.roles, **columns.named_extras}):
        role = name.partition(".")[0]
        require_cells(label(columns, name), array, needed.get(role, steps), sheet)
        if _column(array).is_text and role != "episode":
            raise FormatError(f"{label(columns, name)} {_TEXT}")


def require_cells(name: str, array: Any, needed: np.ndarray, sheet: Sheet) -> None:
    missing = np.flatnonzero(_column(array).blank & needed)
    if missing.size:
        others = f" and {missing.size - 1:,} more" if missing.size > 1 else ""
        raise FormatError(
            f"{name} is empty in {sheet.place(int(missing[0]))}{others}; fill it in, or delete "
            "the row"
        )


def settle_extras(columns: Columns, sheet: Sheet, steps: np.ndarray) -> None:
    def settled(name: str, array: Any) -> Any:
        if isinstance(array, Unreadable):
            return array
        if array.is_text or array.cell_shape is None:
            return Unreadable(_TEXT if array.is_text else "is empty")
        missing = np.flatnonzero(array.blank & steps)
        if missing.size:
            array.read_blanks_as_nan()
        if missing.size and sheet.names.is_kept(name):
            report(
                "empty-cells",
                f"{name!r} is empty in {missing.size:,} rows, first in "
                f"{sheet.place(int(missing[0]))}; those were loaded as NaN",
            )
        return array

    columns.others = map_named(settled, columns.others)


def _column(array: Any) -> Column:
    """columns= may have put a view in front of it."""
    column: Column = getattr(array, "source", array)
    return column
