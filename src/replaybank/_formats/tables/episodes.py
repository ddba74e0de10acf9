"""Works out which rows of a table make up each episode. Rows are joined only on evidence."""

from typing import NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Taken
from replaybank._formats.findings import report
from replaybank._formats.tables.clues import Clues
from replaybank._formats.tables.counter import Ordering, order_rows
from replaybank._formats.tables.names import FLAGS
from replaybank._formats.tables.sheet import Sheet
from replaybank._nested import Fields, leaves

_VALUES_AT_ONCE = 1 << 19
_FEWEST_TO_JUDGE = 5


class Episodes(NamedTuple):
    order: np.ndarray  # the file's rows, episode by episode
    lengths: np.ndarray  # in rows
    are_plain: bool  # whether only the flags end them, so that a flat file's rules apply


def find_episodes(clues: Clues, roles: Fields, sheet: Sheet, time_limit: int | None) -> Episodes:
    ordering = order_rows(clues, sheet, "next_obs" in roles)
    order = ordering.order
    before, after = order[:-1], order[1:]
    has_bounds = clues.has_episodes or bool(clues.flags.keys() - set(FLAGS))
    bounds = clues.any_of("episode_end")[before] | clues.any_of("episode_start")[after]
    flagged = clues.any_of(*FLAGS)[before]
    stated = bounds if has_bounds else flagged
    new_group = clues.groups[before] != clues.groups[after]
    apart, seam = after != before + 1, clues.pieces[before] != clues.pieces[after]

    cuts = (stated | (flagged & (apart | seam))) & ~clues.stepless[after]
    cuts |= new_group | ordering.restarts
    cuts |= _cuts_at_stepless_rows(clues, order, cuts | seam, sheet)
    _report_skips(ordering, cuts, clues, sheet)
    cuts |= ordering.skips
    if not ordering.counts:
        cuts |= _unproven(apart & ~cuts, new_group | apart, order, roles, clues, sheet)
        if "next_obs" not in roles and _pieces_are_episodes(clues):
            cuts |= _cut_at_seams(seam & ~cuts, order, sheet)

    if clues.stepless[order[0]] and "next_obs" not in roles:
        _require_first_observations(after[cuts & ~clues.stepless[after]], sheet)

    plain = not (has_bounds or apart.any() or clues.stepless.any() or (cuts != flagged).any())
    told = has_bounds or "next_obs" in roles or "truncated" in roles or ordering.restarts.any()
    if time_limit is not None and not (plain or told or clues.stepless.any()):
        cuts = _cut_at_time_limit(cuts, time_limit)
    return _in_order_of_appearance(order, cuts, bool(plain), sheet)


def _cuts_at_stepless_rows(
    clues: Clues, order: np.ndarray, known: np.ndarray, sheet: Sheet
) -> np.ndarray:
    """Such a row holds an episode's final observation, or its first if the table starts so."""
    stepless = clues.stepless[order]
    opening = bool(stepless[0])
    cuts: np.ndarray = stepless[1:] if opening else stepless[:-1]
    unexplained = cuts & ~known
    if not clues.has_episodes:  # a flag on the last step explains the row too
        flagged = clues.any_of(*FLAGS)[order]
        unexplained &= ~(flagged if opening else flagged | np.append(False, flagged[:-1]))[:-1]
    for link in np.flatnonzero(unexplained)[:1].tolist():
        found = f"{sheet.place(int(order[link + opening]))} has neither an action nor a reward"
        if clues.has_episodes:
            raise FormatError(
                f"{found}, which only an episode's {'first' if opening else 'last'} row may lack; "
                "fill them in, or delete the row"
            )
        report(
            "rows-without-steps",
            f"{found}; such rows were taken for episodes' {'first' if opening else 'final'} "
            "observations",
            "if values are missing instead, fill them in",
        )
    return cuts


def _require_first_observations(lacking: np.ndarray, sheet: Sheet) -> None:
    for row in lacking[:1].tolist():
        raise FormatError(
            f"the first episode begins with a row of no action, but the one in {sheet.place(row)} "
            "does not; give each episode such a row for its first observation, or none"
        )


def _report_skips(ordering: Ordering, cuts: np.ndarray, clues: Clues, sheet: Sheet) -> None:
    links = np.flatnonzero(ordering.skips & ~cuts)
    if links.size:
        name, rows = clues.counter_name, ordering.order[links[0] : links[0] + 2]
        old, new = np.asarray(clues.counter)[rows]
        report(
            "missing-rows",
            f"{name!r} goes from {old} to {new} in {sheet.place(int(rows[1]))}, so rows seem "
            f"missing, repeated or out of order; episodes were cut at {links.size:,} such places",
            f'if it counts no steps, pass columns={{"{name.lower()}": None}}',
        )


def _unproven(
    returns: np.ndarray,
    stops: np.ndarray,
    order: np.ndarray,
    roles: Fields,
    clues: Clues,
    sheet: Sheet,
) -> np.ndarray:
    """Where an episode's name comes back after others, it may go on, or be another's."""
    links = np.flatnonzero(returns)
    unproven = np.zeros_like(returns)
    if links.size and "next_obs" in roles:
        unproven[links] = ~_follow(roles, order[links], order[links + 1])
        if np.count_nonzero(unproven) > max(len(unproven) // 4, _FEWEST_TO_JUDGE):
            report(
                "interleaved-episodes",
                "many rows do not follow their episode's previous row, as if shuffled. Each was "
                "cut off as an episode",
                "add a column 'step' by which they can be sorted",
            )
    elif links.size and 2 * np.count_nonzero(stops) <= len(stops):  # else rows take turns
        unproven[links] = True
        links = links[clues.pieces[order[links]] == clues.pieces[order[links + 1]]]
        for row in np.sort(order[links + 1])[:1].tolist():
            report(
                "interleaved-episodes",
                f"an episode's or environment's name comes back in {sheet.place(row)}; each "
                "stretch was taken as an episode",
                "if they go on, add a column 'step' to show it",
            )
    return unproven


def _follow(roles: Fields, rows: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Whether each row's next_obs is its successor's obs."""
    equal = np.ones(len(rows), bool)
    for obs, next_obs in zip(leaves(roles["obs"]), leaves(roles["next_obs"]), strict=False):
        ends, starts = Taken(next_obs, rows), Taken(obs, successors)
        at_once = 1 + _VALUES_AT_ONCE // max(int(np.prod(obs.shape[1:])), 1)
        for first in range(0, len(rows), at_once):
            some = slice(first, first + at_once)
            count = len(equal[some])
            end, start = ends[some].reshape(count, -1), starts[some].reshape(count, -1)
            equal[some] &= end.shape == start.shape and (end == start).all(axis=1)
    return equal


def _pieces_are_episodes(clues: Clues) -> bool:
    """They are mere shards if anything marks an episode's end or start inside one of them."""
    inside = np.diff(clues.pieces) == 0
    ends = clues.any_of(*FLAGS, "episode_end")[:-1] & ~clues.stepless[1:]
    marked = ends | clues.any_of("episode_start")[1:]
    return not (clues.has_episodes and clues.groups.any()) and not (marked & inside).any()


def _cut_at_seams(seams: np.ndarray, order: np.ndarray, sheet: Sheet) -> np.ndarray:
    for link in np.flatnonzero(seams)[:1].tolist():
        report(
            "no-episode-ends",
            f"nothing says whether an episode goes on in {sheet.place(int(order[link + 1]))}, so "
            "each file or list was taken to end one",
            "if episodes span them, add an episode or step column",
        )
    return seams


def _cut_at_time_limit(cuts: np.ndarray, time_limit: int) -> np.ndarray:
    rows = np.arange(1, len(cuts) + 1)
    starts = np.maximum.accumulate(np.where(cuts, rows, 0))
    at_limit: np.ndarray = (rows - starts) % time_limit == 0
    return at_limit


def _in_order_of_appearance(
    order: np.ndarray, cuts: np.ndarray, are_plain: bool, sheet: Sheet
) -> Episodes:
    starts = np.flatnonzero(np.append(True, cuts))
    lengths = np.diff(starts, append=len(order))
    firsts = np.minimum.reduceat(order, starts)
    order = order[np.argsort(np.repeat(firsts, lengths), kind="stable")]
    for place in np.flatnonzero(order != np.arange(len(order)))[:1].tolist():
        report(
            "interleaved-episodes",
            f"rows are interleaved or out of order from {sheet.place(place)}; they were sorted "
            "into their episodes",
        )
    return Episodes(order, lengths[np.argsort(firsts)], are_plain)
