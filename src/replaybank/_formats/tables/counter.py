"""Orders a table's rows by their episodes, and by a column that counts steps if there is one."""

from typing import NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.tables.clues import Clues
from replaybank._formats.tables.sheet import Sheet


class Ordering(NamedTuple):
    """The flags are for each row of `order` but the first, beside the one before it."""

    order: np.ndarray
    counts: bool  # whether the counter can be trusted; if not, no flag is set
    restarts: np.ndarray
    skips: np.ndarray


def order_rows(clues: Clues, sheet: Sheet, has_next_obs: bool) -> Ordering:
    order = np.argsort(clues.groups, kind="stable")
    none = np.zeros(len(order) - 1, bool)
    if clues.counter is None:
        return Ordering(order, False, none, none)
    if (_rises(clues, order)[1] < 0).any():
        by_count = np.lexsort((clues.counter, clues.groups))
        rises = _rises(clues, by_count)[1]
        if rises.all() and _mostly(rises == 1):
            order = by_count
    links, rises = _rises(clues, order)
    first = clues.counter[~clues.stepless].min()
    restarting = (rises <= 0) & (clues.counter[order[links + 1]] <= max(first, 0))
    backwards = links[(rises <= 0) & ~restarting]
    is_jumbled = 4 * len(backwards) > len(links)
    if _mostly(rises[~restarting] == 1) and not is_jumbled:
        restarts, skips = none.copy(), none.copy()
        restarts[links[restarting]] = skips[links[~restarting & (rises != 1)]] = True
        return Ordering(order, True, restarts, skips)
    if is_jumbled and not has_next_obs:
        row, name = int(order[backwards[0] + 1]), clues.counter_name
        raise FormatError(
            f"{name!r} goes from {clues.counter[order[backwards[0]]]} to {clues.counter[row]} in "
            f"{sheet.place(row)}, so the rows seem shuffled or interleaved; sort them or add an "
            f'episode column. If it counts no steps, pass columns={{"{name.lower()}": None}}'
        )
    return Ordering(order, False, none, none)


def _rises(clues: Clues, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The links between two steps of one group, and by how much the counter rises at each."""
    steps = ~clues.stepless[order]
    links = np.flatnonzero((np.diff(clues.groups[order]) == 0) & steps[:-1] & steps[1:])
    return links, np.diff(np.asarray(clues.counter)[order])[links]


def _mostly(flags: np.ndarray) -> bool:
    return bool(flags.size > 0 and 2 * np.count_nonzero(flags) >= flags.size)
