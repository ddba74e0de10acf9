"""Works out where and how episodes end from a flat file's flag columns."""

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array
from replaybank._formats.columns import Columns
from replaybank._formats.dataset import Ending, Outline
from replaybank._formats.findings import report
from replaybank._nested import leaves

_BOUNDARY_ROLES = ("episode_start", "episode_end", "episode")
FLAG_ROLES = ("terminated", "truncated", "done", *_BOUNDARY_ROLES, "next_known")
_SHORTEST_USUAL_LIMIT = 25
_ROWS_AT_ONCE = 1 << 20


def read_endings(
    columns: Columns, steps: int, time_limit: int | None, outline: Outline | None
) -> np.ndarray:
    """An Ending for each step."""
    ending = _flagged(columns, steps)
    boundaries = _boundaries(columns, steps) if outline is None else last_steps(outline.lengths)
    if boundaries is not None:
        _report_inner_flags(ending, boundaries)
        ending[~boundaries] = Ending.NONE
        ending[boundaries & (ending == Ending.NONE)] = Ending.TRUNCATED
        return ending
    _report_runs(ending, columns)
    if "next_obs" not in columns.roles:  # with it, every reset shows as a jump
        if time_limit is not None and ("truncated" not in columns.roles or not ending.any()):
            _end_at_time_limit(ending, time_limit)
        elif time_limit is None:
            _report_unseen_resets(ending, columns)
    ending[-1] = ending[-1] or Ending.TRUNCATED
    return ending


def last_steps(lengths: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
    """A mask over the steps of episodes of these lengths."""
    last = np.zeros(int(lengths.sum()), bool)
    last[np.cumsum(lengths) - 1] = where
    return last


def episode_bounds(name: str, last_rows: Array) -> list[int]:
    """The first row of each episode, and then the number of rows."""
    if last_rows.shape[1:] not in ((), (1,)):
        raise FormatError(f"{name!r} must have one number a row, not shape {last_rows.shape}")
    ends = np.flatnonzero(read_flags(name, last_rows)[:-1]) + 1
    return [0, *ends.tolist(), last_rows.shape[0]]


def read_flags(name: str, array: Array) -> np.ndarray:
    flags = np.empty(array.shape[0], bool)
    for start in range(0, len(flags), _ROWS_AT_ONCE):
        values = array[start : start + _ROWS_AT_ONCE].reshape(-1)
        chunk = flags[start : start + len(values)] = values != 0
        if values.dtype != bool and (odd := np.flatnonzero(values != chunk)).size:
            raise FormatError(
                f"{name!r} must hold only 0 and 1, but row {start + odd[0]} is {values[odd[0]]}"
            )
    return flags


def _flags(columns: Columns, role: str, steps: int) -> np.ndarray:
    if role not in columns.roles:
        return np.zeros(steps, bool)
    return read_flags(columns.file_names[role], columns.roles[role])


def _flagged(columns: Columns, steps: int) -> np.ndarray:
    terminated, truncated, done = (_flags(columns, role, steps) for role in FLAG_ROLES[:3])
    ending = np.zeros(steps, np.int8)
    # Beside a column for one kind of end, `done` means the other kind.
    if "terminated" in columns.roles:
        ending[done] = Ending.TRUNCATED
    else:
        ending[done] = Ending.TERMINATED if "truncated" in columns.roles else Ending.DONE
    ending[truncated] = Ending.TRUNCATED
    certain = (
        columns.terminated_is_explicit
        or bool(columns.roles.keys() & {"truncated", "episode_end"})
        # A `terminals` that merely repeats `dones` knows no more than it does.
        or ("done" in columns.roles and (done != terminated).any())
    )
    if (
        np.count_nonzero(truncated) >= 2
        and terminated[truncated].all()
        and not columns.terminated_is_explicit
    ):
        name = columns.file_names["terminated"]
        report(
            "timeout-as-terminal",
            f"{name!r} is also set on every timeout, which looks like a time limit, yet those "
            "steps were loaded as terminations",
            f'to load them as truncations, pass columns={{"done": "{name}"}}',
        )
    ending[terminated] = Ending.TERMINATED if certain else Ending.DONE
    return ending


def _boundaries(columns: Columns, steps: int) -> np.ndarray | None:
    """Which steps are last in their episodes, if the file says so apart from its flags."""
    if not columns.roles.keys() & _BOUNDARY_ROLES:
        return None
    last = _flags(columns, "episode_end", steps)
    last[:-1] |= _flags(columns, "episode_start", steps)[1:]
    if "episode" in columns.roles:
        numbers = columns.roles["episode"][:].reshape(-1)
        changes = numbers[1:] != numbers[:-1]
        last[:-1] |= changes
        if changes.sum() >= len(np.unique(numbers)) and "next_obs" not in columns.roles:
            report(
                "interleaved-episodes",
                f"values of {columns.file_names['episode']!r} come back after others; each "
                "stretch was taken as an episode",
                "if episodes are interleaved, sort the rows first",
            )
    last[-1] = True
    return last


def _report_inner_flags(ending: np.ndarray, boundaries: np.ndarray) -> None:
    inner = np.flatnonzero((ending != Ending.NONE) & ~boundaries)
    if inner.size:
        report(
            "flags-inside-episodes",
            f"{inner.size:,} end flags lie inside episodes, the first at row {inner[0]}; "
            "the file's own episode boundaries were followed, and those flags ignored",
            row=int(inner[0]),
        )


def _report_runs(ending: np.ndarray, columns: Columns) -> None:
    terminal = ending >= Ending.TERMINATED
    repeats = np.flatnonzero(terminal[1:] & terminal[:-1])
    if repeats.size == 0 or not all(_may_go_on(columns, row) for row in repeats[:5].tolist()):
        return
    roles = [role for role in ("terminated", "done") if role in columns.roles]
    report(
        "run-of-flags",
        f"there is a run of terminal flags at row {repeats[0]} ({repeats.size:,} flags follow "
        "another directly). Each flag was taken to end an episode, which makes one-step episodes",
        f"if the flags mark success and not an end, pass columns={dict.fromkeys(roles)}",
        int(repeats[0]),
    )


def _may_go_on(columns: Columns, row: int) -> bool:
    """False if a stored next_obs shows that the following row starts somewhere else."""
    pairs = zip(
        leaves(columns.roles.get("next_obs", ())), leaves(columns.roles["obs"]), strict=False
    )
    return all(np.array_equal(after[row : row + 1], obs[row + 1 : row + 2]) for after, obs in pairs)


def _report_unseen_resets(ending: np.ndarray, columns: Columns) -> None:
    longest = np.diff(
        np.flatnonzero(ending != Ending.NONE), prepend=-1, append=len(ending) - 1
    ).max()
    if not ending.any():
        found = "nothing marks where episodes end, so all steps were taken as one episode"
    elif not columns.roles.keys() & {"truncated", "done"} and longest > _SHORTEST_USUAL_LIMIT:
        found = "there are no timeouts, so only terminal flags were taken to end episodes"
    else:
        return
    report("no-timeouts", found, "if any ended at a step limit, pass time_limit= or like=env")


def _end_at_time_limit(ending: np.ndarray, time_limit: int) -> None:
    """With no timeouts and no next_obs, only counting steps can find the resets."""
    stops = np.append(np.flatnonzero(ending[:-1]) + 1, len(ending))
    starts = np.append(0, stops[:-1])
    too_long = np.flatnonzero(stops - starts > time_limit)
    for start, stop in zip(starts[too_long], stops[too_long], strict=True):
        ending[start + time_limit - 1 : stop - 1 : time_limit] = Ending.TRUNCATED
    if too_long.size:
        row = int(starts[too_long[0]]) + time_limit - 1
        report(
            "ended-at-time-limit",
            f"the file has no timeouts, and runs past the time limit of {time_limit} steps with no "
            f"flag at row {row}; episodes were ended at the limit",
            row=row,
        )
