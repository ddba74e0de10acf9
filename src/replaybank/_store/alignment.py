"""Keeps an array that lines up with steps by position from being applied to other steps.

The rule: an array without `ids=` belongs to the listing that it came from, and is refused unless
the buffer still holds exactly those steps.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import InputError, warn
from replaybank._native import EpisodeIndex, Ring
from replaybank._nested import Nested, leaves

_MOST_LENGTHS = 16


@dataclass
class Listing:
    """What a ring held when a caller was shown all of its steps, or its episodes."""

    history: int
    first_id: int
    next_id: int
    last_start: int | None  # the first id of the last episode listed
    used: bool = False  # whether an array has been handed in for it
    refused: bool = False
    from_values: bool = False  # whether it is the result of a call that was given (v, next_v)


class Alignment:
    """The listings of one ring's steps, or of its episodes. It needs the lock.

    An array that a listing gave knows its listing. Any other is taken to come from the latest one
    of its length. But if others have replaced steps between two listings, the earlier one stands
    until it has been used, and after that the later one is only a guess, so it warns.
    """

    def __init__(self, ring: Ring, shared: bool, episodes: EpisodeIndex | None = None) -> None:
        self._ring, self._shared, self._episodes = ring, shared, episodes
        self._listings: dict[int, Listing] = {}  # by length
        self._of_array: dict[int, tuple[Any, Listing]] = {}  # by id, while the array lives
        self._guessing = self._has_told = False

    def note(self, length: int) -> Listing:
        """Record that a caller is being shown this many steps or episodes, all that are held."""
        ring, earlier = self._ring, self._listings.pop(length, None)
        now = latest = Listing(ring.history, ring.first_id, ring.next_id, self._last_start(length))
        if earlier and self._is_current(earlier):
            now.used = earlier.used and earlier.next_id == now.next_id
        elif earlier and earlier.history == ring.history and self._others_wrote_since(earlier):
            self._guessing = True
            latest = now if earlier.used else earlier
        self._listings[length] = latest
        if len(self._listings) > _MOST_LENGTHS:
            del self._listings[next(iter(self._listings))]
        return now

    def mark(self, arrays: Nested, listing: Listing) -> None:
        """Remember that these arrays, and any views of them, came from the listing."""
        for array in leaves(arrays):
            forget = functools.partial(self._of_array.pop, id(array))
            self._of_array[id(array)] = (weakref.ref(array, forget), listing)

    def require(
        self, name: str, values: Nested, length: int, cure: str, pair: bool = False
    ) -> None:
        """Raise if `values`, which should line up with all `length` held, are for others."""
        latest, guessed = self._listings.get(length), False
        if latest:
            latest.used = True
        for leaf in leaves(values):
            listing = self._listing_of(leaf)
            if listing is None and latest and self._may_come_from(latest, name, leaf, pair):
                listing, guessed = latest, self._guessing
            if listing and not self._is_current(listing):
                raise self._refusal(name, cure)
        if guessed and not self._has_told:
            self._has_told = True
            warn(
                f"{name} is taken to be for the steps as they were last listed, which cannot be "
                f"checked while another thread or process replaces them. To be sure, {cure}"
            )

    def require_same_history(self, ids: Any) -> None:
        """Raise if the ids came from a listing, and a restore has given them to other steps."""
        listing = self._listing_of(ids)
        if listing and listing.history != self._ring.history:
            raise InputError("these ids are from before the buffer was restored; list them again")

    def require_positions(self, name: str, cure: str) -> None:
        """Raise if other writers have moved what was last listed, to which positions refer."""
        length, listing = next(reversed(self._listings.items()), (0, None))
        if listing is None or (listing.used and not listing.refused):
            return
        listing.used = True
        # Beside evictions, an episode that began before those listed may have ended since.
        if self._others_wrote_since(listing) and (
            not self._is_current(listing) or listing.last_start != self._last_start(length)
        ):
            listing.refused = True
            raise self._refusal(name, cure)

    def _may_come_from(self, listing: Listing, name: str, values: Any, pair: bool) -> bool:
        """False for a constant, and for values that the only writer keeps beside its steps."""
        ring = self._ring
        if self._is_current(listing):
            if not self._guessing:
                return False  # there is nothing to check
        elif not (self._shared or self._others_wrote_since(listing)):
            all_new = ring.first_id >= listing.next_id or ring.history != listing.history
            if all_new or (pair and listing.from_values):
                return False
        rows = np.atleast_1d(as_numbers(name, values))
        return not (rows == rows[:1]).all()

    def _refusal(self, name: str, cure: str) -> InputError:
        self._has_told = True
        return InputError(
            f"{name} may not line up with the buffer, whose steps have changed since they were "
            f"listed; {cure}"
        )

    def _is_current(self, listing: Listing) -> bool:
        return (listing.history, listing.first_id) == (self._ring.history, self._ring.first_id)

    def _last_start(self, length: int) -> int | None:
        if self._episodes is None or length == 0:
            return None
        return int(self._episodes.starts(np.array([length - 1], np.int64))[0])

    def _listing_of(self, array: Any) -> Listing | None:
        while isinstance(array, np.ndarray) and id(array) not in self._of_array:
            array = array.base
        return self._of_array[id(array)][1] if isinstance(array, np.ndarray) else None

    def _others_wrote_since(self, listing: Listing) -> bool:
        """Whether any step since was added by another thread or process, or by a restore."""
        ring = self._ring
        since = listing.next_id if ring.history == listing.history else ring.first_id
        return ring.sole_writer_since > since
