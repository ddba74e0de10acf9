"""The small columns that show which rows of a table belong together."""

from dataclasses import dataclass

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.columns import Columns
from replaybank._formats.flat import label
from replaybank._formats.tables.blanks import blank_rows, require_cells, rows_without_steps
from replaybank._formats.tables.names import COUNTERS, FLAGS, STREAMS, plain
from replaybank._formats.tables.sheet import Column, Sheet


@dataclass
class Clues:
    """Each array has a value for every row, in the file's order."""

    stepless: np.ndarray  # it holds only an observation
    flags: dict[str, np.ndarray]  # by role
    groups: np.ndarray  # equal for rows of one episode and environment, as far as columns say
    pieces: np.ndarray  # equal for rows of one file, or of another part that was written apart
    has_episodes: bool
    counter: np.ndarray | None
    counter_name: str

    def any_of(self, *roles: str) -> np.ndarray:
        flags = [self.flags[role] for role in roles if role in self.flags]
        return np.asarray(np.any([np.zeros_like(self.stepless), *flags], axis=0))


def find_clues(columns: Columns, sheet: Sheet) -> Clues:
    stepless = rows_without_steps(columns)
    if stepless.all():
        raise FormatError(f"{label(columns, 'action')} is empty in every row; fill it in")
    roles = [role for role in (*FLAGS, "episode_start", "episode_end") if role in columns.roles]
    flags = {role: _flags(columns, role, sheet) for role in roles}
    labels = [column[:] for column in _named(STREAMS, sheet, stepless).values()]
    if "episode" in columns.roles:
        episode = columns.roles["episode"]
        require_cells(label(columns, "episode"), episode, np.ones_like(stepless), sheet)
        labels.append(episode[:].reshape(-1))
    pieces = np.searchsorted(sheet.seams, np.arange(sheet.rows), "right")
    counters = _named(COUNTERS, sheet, stepless).items()
    whole = [(name, values) for name, own in counters if (values := _whole(own)) is not None]
    # A count within the episode says more than one over the whole run.
    name, counter = min(whole, key=lambda pair: pair[1].max(), default=("", None))
    groups = _groups(labels, sheet.rows)
    return Clues(stepless, flags, groups, pieces, "episode" in columns.roles, counter, name)


def _flags(columns: Columns, role: str, sheet: Sheet) -> np.ndarray:
    values = columns.roles[role][:].reshape(-1)
    for row in np.flatnonzero((values != 0) & (values != 1))[:1].tolist():
        raise FormatError(
            f"{label(columns, role)} has {values[row]} in {sheet.place(row)}, but a flag must be "
            "0 or 1, or true or false; correct it"
        )
    flags: np.ndarray = (values != 0) & ~blank_rows(columns.roles[role])
    return flags


def _named(names: tuple[str, ...], sheet: Sheet, stepless: np.ndarray) -> dict[str, Column]:
    """The columns of these names that have one value for each step."""
    return {
        key[0]: column
        for key, column in sheet.columns.items()
        if len(key) == 1
        and plain(key[0]) in names
        and not sheet.names.is_ignored(key[0])
        and (column.fault, column.cell_shape) == (None, ())
        and not (column.blank & ~stepless).any()
    }


def _whole(column: Column) -> np.ndarray | None:
    """None for a time in seconds, or for a constant."""
    values = column[:].astype(np.float64)
    if not (abs(values) < 2**53).all() or (values % 1).any() or values.min() == values.max():
        return None
    # A lone observation with no count sorts last, or first if the table begins with one.
    blank = column.blank
    values[blank] = values.min() - 1 if blank[0] else values.max() + 1
    return values.astype(np.int64)


def _groups(labels: list[np.ndarray], rows: int) -> np.ndarray:
    groups = np.zeros(rows, np.int64)
    for values in labels:
        codes = np.unique(values, return_inverse=True)[1]
        groups = np.unique(groups * rows + codes, return_inverse=True)[1] if groups.any() else codes
    return groups
