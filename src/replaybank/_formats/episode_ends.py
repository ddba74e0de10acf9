"""Decides where and how episodes end. The store is told, and the audit sees the same.

`find_ends` works from the small columns, before any step is read. `resolve_ends` then follows the
steps, for the two things that need them: jumps in the observations, and the episodes' lengths.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, chunk_slices, rows_equal, rows_of, shape_of, taken
from replaybank._formats.columns import BOUNDARIES, FLAGS, NEGATED, UNAMBIGUOUS_TERMINATED, Columns
from replaybank._formats.dataset import Ending, ReadOptions, StepChunk
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.row_orders import FINAL_ROW, REWARD_FIRST, RowOrder
from replaybank._nested import Fields, leaves

_SHORTEST_USUAL_LIMIT = 25
_FEWEST_TIMEOUTS, _FEWEST_TIMEOUTS_IF_EXPLICIT = 2, 8
_PLAIN_TIMEOUT_WEIGHT = 20  # one timeout that is not terminated outweighs this many that are


class Outline(NamedTuple):
    """The episodes that a format knows of itself. Flags then say only how each one ends."""

    lengths: np.ndarray
    finals: np.ndarray | bool  # whether an episode's observations have one more row, the final one
    may_hold_more: bool = False  # whether each is a file, inside which episodes can end too


class Ends(NamedTuple):
    """What the file's small columns say of each step."""

    ending: np.ndarray
    finals: np.ndarray  # whether the observations have a row of their own after it

    @property
    def last(self) -> np.ndarray:
        return np.asarray(self.ending != Ending.NONE)

    @property
    def firsts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(np.append(True, self.last[:-1]))

    def truncated_at(self, steps: np.ndarray) -> "Ends":
        """These ends, and truncations at those steps of a mask that end nothing yet."""
        ending = self.ending.copy()
        ending[steps & ~self.last] = Ending.TRUNCATED
        return Ends(ending, self.finals)


@dataclass
class ResolvedChunk(StepChunk):
    """A chunk with its ends settled."""

    first_row: int
    joined: np.ndarray  # whether each step's next_obs is the following step's obs
    last: np.ndarray  # whether it ends an episode, by a flag or by a jump
    terminated: np.ndarray
    lengths: np.ndarray  # of the episodes that end in this chunk


def find_ends(
    columns: Columns, outline: Outline | None, order: RowOrder, options: ReadOptions
) -> Ends:
    """The ends that an outline gives, or else columns of boundaries, or else the flags."""
    steps, diagnostics = columns.count_steps(), options.diagnostics
    ending = _flagged(columns, steps, diagnostics)
    has_masks = _settle_by_masks(ending, columns, options)
    if outline is not None or columns.roles.keys() & BOUNDARIES:
        last = last_steps(outline.lengths) if outline else _stated_boundaries(columns, diagnostics)
        if outline and outline.may_hold_more:
            last |= _ends_inside(ending, outline, columns, order, options)
        if order == FINAL_ROW:  # which may leave the flag to the last step
            before = np.flatnonzero(last[1:] & ~last[:-1])
            ending[before + 1], ending[before] = np.maximum(ending[before], ending[before + 1]), 0
        _keep_to_boundaries(ending, last, diagnostics)
    else:
        _report_runs_of_flags(ending, columns, diagnostics)
        if "next_obs" not in columns.roles:  # with it, every reset shows as a jump
            if options.time_limit is None:
                if not has_masks:
                    _report_unseen_resets(ending, columns, diagnostics)
            elif "truncated" not in columns.roles or not ending.any():
                _end_at_time_limit(ending, options.time_limit, order, diagnostics)
        ending[-1] = ending[-1] or Ending.TRUNCATED
    return Ends(ending, _final_rows(columns, ending != Ending.NONE, outline))


def shift_rows(
    columns: Columns, ends: Ends, order: RowOrder, states: Collection[str], options: ReadOptions
) -> tuple[Columns, Ends]:
    """The steps between the rows of a file whose rows are not steps themselves.

    Each two rows that follow each other make a step, so an episode's last row has its final
    observation. Other arrays go with the action, but for `states`, and `discount` with the reward.
    """
    ends = cut_at_jumps(columns, cut_at_unknown_successors(columns, ends)[0])
    first, last = np.append(True, ends.last[:-1]), ends.last
    # An episode with an observation more than actions has left out its padding already.
    only_pads = order.spare_row and (order != REWARD_FIRST or "reward" not in columns.roles)
    is_whole = ends.finals[last] & only_pads
    whole = is_whole[np.cumsum(first) - 1]
    earlier, later = np.flatnonzero(~last | whole), np.flatnonzero(~first | whole)
    if not earlier.size:
        raise FormatError("each episode has one row, and so no step between two states")
    if (lone := first & last & ~whole).any():
        message = f"skipped {lone.sum():,} episodes of one row, which have no steps"
        options.diagnostics.report("skipped-episodes", message)
    ending, last_rows = ends.ending.copy(), np.flatnonzero(last)
    if not order.spare_row:  # these come a step short of the limit, and would pass for terminations
        at_limit = last_rows[np.diff(last_rows, prepend=-1) == options.time_limit]
        ending[at_limit[ending[at_limit] == Ending.DONE]] = Ending.TRUNCATED
    places = np.arange(len(last)) + np.cumsum(ends.finals) - ends.finals
    obs_rows = np.sort(np.append(places[~lone], places[last & whole] + 1))
    shifted = columns.take(later if order.action_led_here else earlier, obs_rows)

    def moved(arrays: Fields, names: Collection[str], rows: np.ndarray) -> Fields:
        return {name: taken(arrays[name], rows, len(last)) for name in names if name in arrays}

    rewarded = later if order.reward_on_arriving else earlier
    roles = {**shifted.roles, **moved(columns.roles, ["reward"], rewarded)}
    roles = {role: roles[role] for role in roles if role not in ("next_obs", "next_known")}
    others = {**shifted.others, **moved(columns.others, states, earlier)}
    others |= moved(columns.others, ["discount", "file_discount"], rewarded)
    return replace(shifted, roles=roles, others=others), Ends(ending[later], last[later])


def cut_at_unknown_successors(columns: Columns, ends: Ends) -> tuple[Ends, np.ndarray]:
    """The ends with one at every step whose successor is unknown, and a mask of the known."""
    known = ~ends.last | ends.finals | ("next_obs" in columns.roles)
    if "next_known" not in columns.roles:
        return ends, known
    known &= read_flags("next_known", columns.roles["next_known"])
    return ends.truncated_at(~known), known


def cut_at_jumps(columns: Columns, ends: Ends) -> Ends:
    """The ends with those that only next_obs shows, for what must know them ahead of the read."""
    obs, next_obs = leaves(columns.roles["obs"]), leaves(columns.roles.get("next_obs", ()))
    if [a.shape for a in obs] != [a.shape for a in next_obs]:
        return ends
    jumps = np.zeros(len(ends.ending), bool)
    for rows in chunk_slices((*obs, *next_obs), 0, len(jumps) - 1):
        for starts, stops in zip(obs, next_obs, strict=True):
            following = np.ascontiguousarray(starts[rows.start + 1 : rows.stop + 1])
            jumps[rows] |= ~rows_equal(np.ascontiguousarray(stops[rows], starts.dtype), following)
    return ends.truncated_at(jumps)


def resolve_ends(chunks: Iterable[StepChunk], time_limit: int | None) -> Iterator[ResolvedChunk]:
    """Ends episodes at jumps too, and takes "done" for a termination except at the time limit.

    It reads one chunk ahead. The observations must be contiguous, and of the dtypes to be stored.
    """
    first_row = open_steps = 0
    for chunk, following in pairwise(chain(chunks, [None])):
        assert chunk is not None
        joined = _joined(chunk, following)
        last = (chunk.ending != Ending.NONE) | ~joined
        bounds = np.append(-1 - open_steps, np.flatnonzero(last))
        last_rows, lengths = bounds[1:], np.diff(bounds)
        terminated = chunk.ending == Ending.TERMINATED
        done = (chunk.ending[last_rows] == Ending.DONE) & (lengths != (time_limit or 0))
        terminated[last_rows[done]] = True
        ends = {"joined": joined, "last": last, "terminated": terminated, "lengths": lengths}
        yield ResolvedChunk(**vars(chunk), first_row=first_row, **ends)
        first_row += len(chunk)
        open_steps = len(chunk) - 1 - int(bounds[-1])


def at_time_limit(last: np.ndarray, time_limit: int) -> np.ndarray:
    """A mask of the steps at which episodes reach the limit and run on, given their last steps."""
    stops = np.append(np.flatnonzero(last[:-1]) + 1, len(last))
    starts = np.append(0, stops[:-1])
    at_limit, too_long = np.zeros(len(last), bool), stops - starts > time_limit
    for start, stop in zip(starts[too_long], stops[too_long], strict=True):
        at_limit[start + time_limit - 1 : stop - 1 : time_limit] = True
    return at_limit


def last_steps(lengths: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
    """A mask of the last steps of episodes of these lengths, or of those `where` picks."""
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
    """A column of zeros and ones, as booleans."""
    flags = np.empty(array.shape[0], bool)
    for rows in chunk_slices(array, 0, len(flags)):
        start, values = rows.start, array[rows].reshape(-1)
        chunk = flags[rows] = values != 0
        if values.dtype != bool and (odd := np.flatnonzero(values != chunk)).size:
            raise FormatError(
                f"{name!r} must hold only 0 and 1, but row {start + odd[0]} is {values[odd[0]]}"
            )
    return flags


def _flags(columns: Columns, role: str, steps: int) -> np.ndarray:
    if role not in columns.roles:
        return np.zeros(steps, bool)
    return read_flags(columns.file_names[role], columns.roles[role])


def _flagged(columns: Columns, steps: int, diagnostics: Diagnostics) -> np.ndarray:
    """The Ending that the flags give each step."""
    terminated, truncated, done = (_flags(columns, role, steps) for role in FLAGS)
    ending = np.zeros(steps, np.int8)
    # Beside a column for one kind of end, `done` means the other kind.
    if "terminated" in columns.roles:
        ending[done] = Ending.TRUNCATED
    else:
        ending[done] = Ending.TERMINATED if "truncated" in columns.roles else Ending.DONE
    ending[truncated] = Ending.TRUNCATED
    name = columns.file_names.get("terminated", "")
    is_explicit = name.lower() in UNAMBIGUOUS_TERMINATED
    both, plain = (np.count_nonzero(truncated & flags) for flags in (terminated, ~terminated))
    fewest = _FEWEST_TIMEOUTS_IF_EXPLICIT if is_explicit else _FEWEST_TIMEOUTS
    if both >= fewest + _PLAIN_TIMEOUT_WEIGHT * plain:
        diagnostics.report(
            "timeout-as-terminal",
            f"{name!r} is also set on {'nearly ' if plain else ''}every timeout, which looks like "
            "a time limit, yet those steps were loaded as terminations",
            'to load them as truncations, replace it with its opposite, named "dones"'
            if name.lower() in (*NEGATED, "masks")
            else f'to load them as truncations, pass columns={{"done": "{name}"}}',
        )
    is_certain = (
        is_explicit
        or bool(columns.roles.keys() & {"truncated", "episode_end"})
        # A `terminals` that merely repeats `dones` knows no more than it does.
        or ("done" in columns.roles and (done != terminated).any())
    )
    ending[terminated] = Ending.TERMINATED if is_certain else Ending.DONE
    return ending


def _settle_by_masks(ending: np.ndarray, columns: Columns, options: ReadOptions) -> bool:
    """Lets `masks`, which is 0 where nothing bootstraps, say how the flagged episodes end.

    The name can mean other things, so it must be 0 only at flags, unless the file is OGBench's.
    Returns whether it had a say.
    """
    done = ending == Ending.DONE
    masks = next((array for name, array in columns.others.items() if name.lower() == "masks"), None)
    if not done.any() or shape_of(masks) not in ((len(done),), (len(done), 1)):
        return False
    assert masks is not None
    values = masks[:].reshape(-1)
    zero = values == 0
    # One that merely repeats the flags knows no more than they do.
    if not (zero | (values == 1)).all() or np.array_equal(zero, done):
        return False
    if (inner := np.flatnonzero(zero & ~done)).size:
        if not {"observations", "terminals"} <= {*columns.file_names.values()}:
            return False
        options.diagnostics.report(
            "masks-inside-episodes",
            f"'masks' is 0 at {inner.size:,} steps inside episodes, the first at row {inner[0]}, "
            "as where OGBench's tasks succeed. Those steps end nothing, so they bootstrap",
            "to stop that, multiply a 1-step batch's discount by its masks",
            int(inner[0]),
        )
        zero[:] = False  # its trajectories run out, whether or not the task has succeeded
    ending[done] = np.where(zero[done], Ending.TERMINATED, Ending.TRUNCATED)
    return True


def _stated_boundaries(columns: Columns, diagnostics: Diagnostics) -> np.ndarray:
    """A mask of the last steps, by the columns of starts, ends and episode numbers."""
    steps = columns.count_steps()
    last = _flags(columns, "episode_end", steps)
    last[:-1] |= _flags(columns, "episode_start", steps)[1:]
    if "episode" in columns.roles:
        numbers = columns.roles["episode"][:].reshape(-1)
        changes = numbers[1:] != numbers[:-1]
        last[:-1] |= changes
        if changes.sum() >= len(np.unique(numbers)) and "next_obs" not in columns.roles:
            diagnostics.report(
                "interleaved-episodes",
                f"values of {columns.label('episode')} come back after others; each "
                "stretch was taken as an episode",
                "if episodes are interleaved, sort the rows first",
            )
    last[-1] = True
    return last


def _ends_inside(
    ending: np.ndarray, files: Outline, columns: Columns, order: RowOrder, options: ReadOptions
) -> np.ndarray:
    """A mask of the ends that files which should be an episode each have before their last row.

    Flags that stay set to a file's end mark success, as do any in a file with a final observation.
    """
    last, flagged = last_steps(files.lengths), ending != Ending.NONE
    inner = np.zeros_like(last)
    inner[:-1] = flagged[:-1] & ~flagged[1:] & ~(last[1:] & (order == FINAL_ROW))
    is_whole = np.repeat(np.broadcast_to(files.finals, files.lengths.shape), files.lengths)
    inner |= _stated_boundaries(columns, Diagnostics(quiet=True))
    if (inner := inner & ~last & ~is_whole).any():
        options.diagnostics.report(
            "episodes-inside-files",
            f"{inner.sum():,} episodes end inside files, the first at "
            f"{columns.place(int(np.argmax(inner)))}; episodes= counts the files",
            "if those flags mark success and not an end, ignore them with columns=",
        )
    if options.time_limit and not columns.roles.keys() & {"next_obs", "truncated"}:
        counted = (inner | last | is_whole).astype(np.int8)
        _end_at_time_limit(counted, options.time_limit, order, options.diagnostics)
        inner |= (counted != Ending.NONE) & ~is_whole
    return np.asarray(inner)


def _keep_to_boundaries(ending: np.ndarray, last: np.ndarray, diagnostics: Diagnostics) -> None:
    inner = np.flatnonzero((ending != Ending.NONE) & ~last)
    if inner.size:
        diagnostics.report(
            "flags-inside-episodes",
            f"{inner.size:,} end flags lie inside episodes, the first at row {inner[0]}; "
            "the file's own episode boundaries were followed, and those flags ignored",
            row=int(inner[0]),
        )
    ending[inner] = Ending.NONE
    ending[last & (ending == Ending.NONE)] = Ending.TRUNCATED


def _end_at_time_limit(
    ending: np.ndarray, time_limit: int, order: RowOrder, diagnostics: Diagnostics
) -> None:
    """Finds resets by counting steps, the only way with no timeouts and no next_obs."""
    at_limit = at_time_limit(ending != Ending.NONE, time_limit + order.spare_row)
    if at_limit.any():
        ending[at_limit], row = Ending.TRUNCATED, int(np.argmax(at_limit))
        diagnostics.report(
            "ended-at-time-limit",
            f"the file has no timeouts, and runs past the time limit of {time_limit} steps with no "
            f"flag at row {row}; episodes were ended at the limit",
            row=row,
        )


def _report_runs_of_flags(ending: np.ndarray, columns: Columns, diagnostics: Diagnostics) -> None:
    terminal = ending >= Ending.TERMINATED
    repeats = np.flatnonzero(terminal[1:] & terminal[:-1])
    if repeats.size == 0 or any(_jumps_after(columns, row) for row in repeats[:5].tolist()):
        return
    roles = [role for role in ("terminated", "done") if role in columns.roles]
    diagnostics.report(
        "run-of-flags",
        f"there is a run of terminal flags at row {repeats[0]} ({repeats.size:,} flags follow "
        "another directly). Each flag was taken to end an episode, which makes one-step episodes",
        f"if the flags mark success and not an end, pass columns={dict.fromkeys(roles)}",
        int(repeats[0]),
    )


def _jumps_after(columns: Columns, row: int) -> bool:
    """Whether a stored next_obs shows that the following row starts somewhere else."""
    next_obs, obs = leaves(columns.roles.get("next_obs", ())), leaves(columns.roles["obs"])
    pairs = zip(next_obs, obs, strict=False)
    return not all(np.array_equal(a[row : row + 1], b[row + 1 : row + 2]) for a, b in pairs)


def _report_unseen_resets(ending: np.ndarray, columns: Columns, diagnostics: Diagnostics) -> None:
    lengths = np.diff(np.flatnonzero(ending != Ending.NONE), prepend=-1, append=len(ending) - 1)
    if not ending.any():
        found = "nothing marks where episodes end, so all steps were taken as one episode"
    elif not columns.roles.keys() & {"truncated", "done"} and lengths.max() > _SHORTEST_USUAL_LIMIT:
        found = "there are no timeouts, so only terminal flags were taken to end episodes"
    else:
        return
    advice = "if any ended at a step limit, pass time_limit= or like=env"
    diagnostics.report("no-timeouts", found, advice)


def _final_rows(columns: Columns, last: np.ndarray, outline: Outline | None) -> np.ndarray:
    """A mask of the steps after which the observations have a row more, checked against them."""
    obs, steps = {"obs": columns.roles["obs"]}, len(last)
    because = f"there are {steps:,} actions"
    if outline is not None:
        finals = last_steps(outline.lengths, outline.finals)
        because += f" in {len(outline.lengths):,} episodes"
    else:
        spare = leaves(obs)[0].shape[0] - steps
        finals = last & ("next_obs" not in columns.roles and spare == np.count_nonzero(last))
    columns.require_rows(obs, steps + int(np.count_nonzero(finals)), because)
    return finals


def _joined(chunk: StepChunk, following: StepChunk | None) -> np.ndarray:
    next_obs = chunk.next_obs
    inner = rows_equal(rows_of(next_obs, slice(-1)), rows_of(chunk.obs, slice(1, None)))
    if following is None:
        return np.append(inner, False)
    outer = rows_equal(rows_of(next_obs, slice(-1, None)), rows_of(following.obs, slice(1)))
    return np.append(inner, outer)
