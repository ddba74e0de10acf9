"""Sorts a table's rows into episodes, by its columns of episode names, step counts and flags.

Rows are joined only on evidence. A "link" is the place between a row and the next in that order.
"""

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Taken, chunk_slices
from replaybank._formats.columns import FLAGS, Columns
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import at_time_limit
from replaybank._formats.tables.blanks import blank_rows, require_cells
from replaybank._formats.tables.names import COUNTERS, STREAMS, plain
from replaybank._formats.tables.sheet import Sheet, SheetColumn
from replaybank._nested import Fields, leaves

_FEWEST_TO_JUDGE = 5


class EpisodeKeys:
    """The small columns that show which rows belong together. Each has a value for every row."""

    def __init__(self, columns: Columns, sheet: Sheet) -> None:
        roles = columns.roles
        # A row with neither an action nor a reward holds only an observation.
        self.stepless = blank_rows((roles["action"], roles.get("reward", ())))
        if self.stepless.all():
            raise FormatError(f"{columns.label('action')} is empty in every row; fill it in")
        marks = [role for role in (*FLAGS, "episode_start", "episode_end") if role in roles]
        self.flags = {role: _flags(columns, role, sheet) for role in marks}
        labels = [column[:] for column in self._named(STREAMS, sheet).values()]
        self.has_episodes = "episode" in roles
        if self.has_episodes:
            every_row = np.ones(sheet.rows, bool)
            require_cells(columns.label("episode"), roles["episode"], every_row, sheet)
            labels.append(roles["episode"][:].reshape(-1))
        self.groups = _groups(labels, sheet.rows)  # equal within an episode and environment
        self.pieces = np.searchsorted(sheet.seams, np.arange(sheet.rows), "right")  # within a file
        counters = [
            (name, _counts(values)) for name, values in self._named(COUNTERS, sheet).items()
        ]
        # A count within the episode says more than one over the whole run.
        self.counter: np.ndarray  # empty if there is none
        self.counter_name, self.counter = min(
            ((name, counts) for name, counts in counters if counts.size),
            key=lambda pair: pair[1].max(),
            default=("", np.empty(0, np.int64)),
        )

    def any_of(self, *roles: str) -> np.ndarray:
        """The rows in which any of these flags is set."""
        flags = [self.flags[role] for role in roles if role in self.flags]
        return np.asarray(np.any([np.zeros_like(self.stepless), *flags], axis=0))

    def _named(self, names: tuple[str, ...], sheet: Sheet) -> dict[str, SheetColumn]:
        """The columns of these names that have one value for each step."""
        return {
            key[0]: column
            for key, column in sheet.columns.items()
            if len(key) == 1
            and plain(key[0]) in names
            and not sheet.names.is_ignored(key[0])
            and (column.fault, column.cell_shape) == (None, ())
            and not (column.blank & ~self.stepless).any()
        }


class RowSorter:
    """Puts the rows in order, and finds the links at which one episode gives way to another."""

    def __init__(
        self, keys: EpisodeKeys, roles: Fields, sheet: Sheet, options: ReadOptions
    ) -> None:
        self._keys, self._roles, self._place = keys, roles, sheet.place
        self._report, self._time_limit = options.diagnostics.report, options.time_limit
        if self._time_limit and options.rows:
            self._time_limit += options.rows.spare_row
        self._has_next_obs = "next_obs" in roles
        self._order = np.argsort(keys.groups, kind="stable")

    def episodes(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """The rows episode by episode, each one's number of rows, and whether flags told all."""
        keys, counted = self._keys, self._follow_counter()
        before, after = self._order[:-1], self._order[1:]
        has_bounds = keys.has_episodes or bool(keys.flags.keys() - set(FLAGS))
        bounds = keys.any_of("episode_end")[before] | keys.any_of("episode_start")[after]
        flagged = keys.any_of(*FLAGS)[before]
        new_group = keys.groups[before] != keys.groups[after]
        apart, seam = after != before + 1, keys.pieces[before] != keys.pieces[after]
        restarts, skips = counted or np.zeros((2, len(after)), bool)

        stated = bounds if has_bounds else flagged
        cuts = (stated | (flagged & (apart | seam))) & ~keys.stepless[after]
        cuts |= new_group | restarts
        cuts |= self._cuts_at_stepless_rows(cuts | seam)
        cuts |= self._cuts_at_skips(skips & ~cuts)
        if counted is None:
            cuts |= self._cuts_at_returns(apart & ~cuts, new_group | apart)
            if not self._has_next_obs and self._pieces_are_episodes():
                cuts |= self._cuts_at_seams(seam & ~cuts)

        if keys.stepless[self._order[0]] and not self._has_next_obs:
            self._require_first_observations(after[cuts & ~keys.stepless[after]])
        shows_ends = has_bounds or keys.stepless.any()
        by_flags_alone = not (shows_ends or apart.any() or (cuts != flagged).any())
        shows_resets = self._has_next_obs or "truncated" in self._roles or restarts.any()
        if self._time_limit is not None and not (by_flags_alone or shows_ends or shows_resets):
            cuts |= at_time_limit(np.append(cuts, True), self._time_limit)[:-1]
        return *self._in_order_of_appearance(cuts), by_flags_alone

    def _follow_counter(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Sorts by the counter. If it can be trusted, the links where it restarts and skips."""
        counter, name = self._keys.counter, self._keys.counter_name
        if not counter.size:
            return None
        if (self._rises(self._order)[1] < 0).any():
            by_count = np.lexsort((counter, self._keys.groups))
            rises = self._rises(by_count)[1]
            if rises.all() and _mostly(rises == 1):
                self._order = by_count
        order = self._order
        links, rises = self._rises(order)
        first = counter[~self._keys.stepless].min()
        restarting = (rises <= 0) & (counter[order[links + 1]] <= max(first, 0))
        backwards = links[(rises <= 0) & ~restarting]
        is_jumbled = 4 * len(backwards) > len(links)
        if _mostly(rises[~restarting] == 1) and not is_jumbled:
            restarts, skips = np.zeros((2, len(order) - 1), bool)
            restarts[links[restarting]] = skips[links[~restarting & (rises != 1)]] = True
            return restarts, skips
        if is_jumbled and not self._has_next_obs:
            raise FormatError(
                f"{self._count_at(backwards[0])}, so the rows seem shuffled or interleaved; sort "
                "them or add an episode column. If it counts no steps, pass "
                f'columns={{"{name.lower()}": None}}'
            )
        return None

    def _rises(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The links between two steps of one group, and by how much the counter rises at each."""
        steps = ~self._keys.stepless[order]
        links = np.flatnonzero((np.diff(self._keys.groups[order]) == 0) & steps[:-1] & steps[1:])
        return links, np.diff(self._keys.counter[order])[links]

    def _count_at(self, link: int) -> str:
        rows = self._order[link : link + 2]
        old, new = self._keys.counter[rows]
        return (
            f"{self._keys.counter_name!r} goes from {old} to {new} in {self._place(int(rows[1]))}"
        )

    def _cuts_at_skips(self, skips: np.ndarray) -> np.ndarray:
        if skips.any():
            name = self._keys.counter_name
            self._report(
                "missing-rows",
                f"{self._count_at(int(np.argmax(skips)))}, so rows seem missing, repeated or out "
                f"of order; episodes were cut at {skips.sum():,} such places",
                f'if it counts no steps, pass columns={{"{name.lower()}": None}}',
            )
        return skips

    def _cuts_at_stepless_rows(self, known: np.ndarray) -> np.ndarray:
        """The links after rows of a final observation, or before them if the table starts so."""
        keys, order = self._keys, self._order
        stepless = keys.stepless[order]
        opening = bool(stepless[0])
        cuts: np.ndarray = stepless[1:] if opening else stepless[:-1]
        unexplained = cuts & ~known
        if not keys.has_episodes:  # a flag on the last step explains the row too
            flagged = keys.any_of(*FLAGS)[order]
            unexplained &= ~(flagged if opening else flagged | np.append(False, flagged[:-1]))[:-1]
        if unexplained.any():
            row = int(order[np.argmax(unexplained) + opening])
            found = f"{self._place(row)} has neither an action nor a reward"
            if keys.has_episodes:
                raise FormatError(
                    f"{found}, which only an episode's {'first' if opening else 'last'} row may "
                    "lack; fill them in, or delete the row"
                )
            self._report(
                "rows-without-steps",
                f"{found}; such rows were taken for episodes' {'first' if opening else 'final'} "
                "observations",
                "if values are missing instead, fill them in",
            )
        return cuts

    def _cuts_at_returns(self, returns: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The links where a name comes back after others, and nothing shows that it goes on."""
        links, order, pieces = np.flatnonzero(returns), self._order, self._keys.pieces
        cuts = np.zeros_like(returns)
        if links.size and self._has_next_obs:
            cuts[links] = ~_lead_to(self._roles, order[links], order[links + 1])
            if np.count_nonzero(cuts) > max(len(cuts) // 4, _FEWEST_TO_JUDGE):
                self._report(
                    "interleaved-episodes",
                    "many rows do not follow their episode's previous row, as if shuffled. Each "
                    "was cut off as an episode",
                    "add a column 'step' by which they can be sorted",
                )
        elif links.size and 2 * np.count_nonzero(stops) <= len(stops):  # else rows take turns
            cuts[links] = True
            links = links[pieces[order[links]] == pieces[order[links + 1]]]
            if links.size:
                self._report(
                    "interleaved-episodes",
                    "an episode's or environment's name comes back in "
                    f"{self._place(int(order[links + 1].min()))}; each stretch was taken as an "
                    "episode",
                    "if they go on, add a column 'step' to show it",
                )
        return cuts

    def _pieces_are_episodes(self) -> bool:
        """Whether nothing marks an episode inside any file, which would make them mere shards."""
        keys = self._keys
        ends = keys.any_of(*FLAGS, "episode_end")[:-1] & ~keys.stepless[1:]
        marked_inside = (ends | keys.any_of("episode_start")[1:]) & (np.diff(keys.pieces) == 0)
        return not (keys.has_episodes and keys.groups.any()) and not marked_inside.any()

    def _cuts_at_seams(self, seams: np.ndarray) -> np.ndarray:
        if seams.any():
            place = self._place(int(self._order[np.argmax(seams) + 1]))
            self._report(
                "no-episode-ends",
                f"nothing says whether an episode goes on in {place}, so each file or list was "
                "taken to end one",
                "if episodes span them, add an episode or step column",
            )
        return seams

    def _require_first_observations(self, lacking: np.ndarray) -> None:
        if lacking.size:
            raise FormatError(
                "the first episode begins with a row of no action, but the one in "
                f"{self._place(int(lacking[0]))} does not; give each episode such a row for its "
                "first observation, or none"
            )

    def _in_order_of_appearance(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.flatnonzero(np.append(True, cuts))
        lengths = np.diff(starts, append=len(self._order))
        firsts = np.minimum.reduceat(self._order, starts)
        order = self._order[np.argsort(np.repeat(firsts, lengths), kind="stable")]
        if (moved := order != np.arange(len(order))).any():
            self._report(
                "interleaved-episodes",
                f"rows are interleaved or out of order from {self._place(int(np.argmax(moved)))}; "
                "they were sorted into their episodes",
            )
        return order, lengths[np.argsort(firsts)]


def _flags(columns: Columns, role: str, sheet: Sheet) -> np.ndarray:
    values = columns.roles[role][:].reshape(-1)
    if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
        raise FormatError(
            f"{columns.label(role)} has {values[odd[0]]} in {sheet.place(int(odd[0]))}, but a flag "
            "must be 0 or 1, or true or false; correct it"
        )
    flags: np.ndarray = (values != 0) & ~blank_rows(columns.roles[role])
    return flags


def _counts(column: SheetColumn) -> np.ndarray:
    """A column as whole numbers; empty if it is a time in seconds, or a constant."""
    values = column[:].astype(np.float64)
    if not (abs(values) < 2**53).all() or (values % 1).any() or values.min() == values.max():
        return np.empty(0, np.int64)
    # A lone observation with no count sorts last, or first if the table begins with one.
    blank = column.blank
    values[blank] = values.min() - 1 if blank[0] else values.max() + 1
    return values.astype(np.int64)


def _groups(labels: list[np.ndarray], rows: int) -> np.ndarray:
    """A number for each row, equal for rows that have the same labels."""
    groups = np.zeros(rows, np.int64)
    for values in labels:
        codes = np.unique(values, return_inverse=True)[1]
        groups = np.unique(groups * rows + codes, return_inverse=True)[1] if groups.any() else codes
    return groups


def _lead_to(roles: Fields, rows: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Whether each row's next_obs is its successor's obs."""
    equal = np.ones(len(rows), bool)
    for obs, next_obs in zip(leaves(roles["obs"]), leaves(roles["next_obs"]), strict=False):
        pair = (Taken(next_obs, rows), Taken(obs, successors))
        for some in chunk_slices(pair, 0, len(rows)):
            end, start = (array[some].reshape(some.stop - some.start, -1) for array in pair)
            equal[some] &= end.shape == start.shape and (end == start).all(axis=1)
    return equal


def _mostly(flags: np.ndarray) -> bool:
    return bool(flags.size > 0 and 2 * np.count_nonzero(flags) >= flags.size)
