"""Decides what empty and unreadable cells mean, by the role that their column plays."""

from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable
from replaybank._formats.columns import Columns
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.tables.sheet import Sheet, SheetColumn
from replaybank._nested import Fields, Nested, leaves, map_named, named_leaves

_TEXT = "holds text, not numbers"


def blank_rows(arrays: Nested) -> np.ndarray:
    """The rows in which all of these are empty."""
    every: np.ndarray = np.all([_column(array).blank for array in leaves(arrays)], axis=0)
    return every


def require_filled(
    columns: Columns, sheet: Sheet, steps: np.ndarray, last: np.ndarray, unused: Fields
) -> None:
    """Raises if a role lacks a cell. `steps` and `last` mask the steps and the episodes' last.

    `unused` has, by role, the rows whose cells the row order drops.
    """
    needed = {"obs": steps | ("next_obs" not in columns.roles), "episode": np.ones_like(steps)}
    for role, rows in unused.items():
        needed[role] = steps.copy()
        needed[role][rows] = False
    needed["truncated"] = np.zeros_like(steps)  # Gym's TimeLimit.truncated is absent until true
    if "next_obs" in columns.roles:
        needed["next_obs"] = steps & ~(last & blank_rows(columns.roles["next_obs"]))
    for name, array in named_leaves({**columns.roles, **columns.named_extras}):
        role = name.partition(".")[0]
        require_cells(columns.label(name), array, needed.get(role, steps), sheet)
        if _column(array).is_text and role != "episode":
            raise FormatError(f"{columns.label(name)} {_TEXT}")


def require_cells(name: str, array: Any, needed: np.ndarray, sheet: Sheet) -> None:
    missing = np.flatnonzero(_column(array).blank & needed)
    if missing.size:
        others = f" and {missing.size - 1:,} more" if missing.size > 1 else ""
        raise FormatError(
            f"{name} is empty in {sheet.place(int(missing[0]))}{others}; fill it in, or delete "
            "the row"
        )


def settle_extras(
    extras: Fields, sheet: Sheet, steps: np.ndarray, diagnostics: Diagnostics
) -> Fields:
    """The extras with NaN for empty cells, and as Text or unreadable if they hold no numbers."""

    def settled(name: str, array: Any) -> Any:
        if isinstance(array, Unreadable):
            return getattr(array, "text", None) or array
        if array.is_text:
            return sheet.text_of(array, _TEXT) or Unreadable(_TEXT)
        if array.cell_shape is None:
            return Unreadable("is empty")
        missing = np.flatnonzero(array.blank & steps)
        if missing.size:
            array.read_blanks_as_nan()
        if missing.size and sheet.names.is_kept(name):
            diagnostics.report(
                "empty-cells",
                f"{name!r} is empty in {missing.size:,} rows, first in "
                f"{sheet.place(int(missing[0]))}; those were loaded as NaN",
            )
        return array

    return {name: map_named(settled, member, name) for name, member in extras.items()}


def _column(array: Any) -> SheetColumn:
    """The column behind an array, which columns= may have sliced."""
    column: SheetColumn = getattr(array, "source", array)
    return column
