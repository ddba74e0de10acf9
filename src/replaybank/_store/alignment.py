"""Keeps an array that lines up with steps by position from being applied to other steps.

The rule: an array without `ids=` belongs to the listing that it came from, and is refused unless
the buffer still holds exactly those steps.
"""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import InputError
from replaybank._native import Ring
from replaybank._nested import Nested, leaves

_MOST_LENGTHS = 16


class Listing(NamedTuple):
    """What a ring held when a caller was shown all of its steps, or its episodes."""

    history: int
    first_id: int
    next_id: int


class Alignment:
    """The listings of one ring's steps, or of its episodes. It needs the lock.

    An array that a listing gave knows its listing. Any other is taken to come from the latest one
    of its length; or, if others have been writing, from the earliest steps that no array has
    been handed in for.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._listings: dict[int, Listing] = {}  # by length
        self._unused: set[int] = set()
        self._of_array: dict[int, tuple[Any, Listing]] = {}  # by id, while the array lives

    def note(self, length: int) -> Listing:
        """Record that a caller is being shown this many steps or episodes, all that are held."""
        now, earlier = self._now(), self._listings.pop(length, None)
        stays = earlier and length in self._unused and self._others_wrote_since(earlier)
        self._listings[length] = earlier if earlier and stays else now
        if now != earlier:
            self._unused.add(length)
        if len(self._listings) > _MOST_LENGTHS:
            del self._listings[oldest := next(iter(self._listings))]
            self._unused.discard(oldest)
        return now

    def mark(self, arrays: Nested, listing: Listing) -> None:
        """Remember that these arrays, and any views of them, came from the listing."""
        for array in leaves(arrays):
            forget = functools.partial(self._of_array.pop, id(array))
            self._of_array[id(array)] = (weakref.ref(array, forget), listing)

    def require(self, name: str, values: Nested, length: int, cure: str) -> None:
        """Raise if `values`, which should line up with all `length` held, are for others."""
        self._unused.discard(length)
        for leaf in leaves(values):
            listing = self._listing_of(leaf) or self._likely_listing(name, leaf, length)
            self._require_current(name, listing, cure)

    def require_same_history(self, ids: Any) -> None:
        """Raise if the ids came from a listing, and a restore has given them to other steps."""
        listing = self._listing_of(ids)
        if listing and listing.history != self._ring.history:
            raise InputError("these ids are from before the buffer was restored; list them again")

    def require_positions(self, name: str, cure: str) -> None:
        """Raise if other writers have moved what was last listed, to which positions refer."""
        length = next(reversed(self._listings), None)
        if length in self._unused and self._others_wrote_since(self._listings[length]):
            self._unused.discard(length)
            self._require_current(name, self._listings[length], cure)

    def _require_current(self, name: str, listing: Listing | None, cure: str) -> None:
        if listing and listing[:2] != self._now()[:2]:
            raise InputError(
                f"{name} may not line up with the buffer, whose steps have been evicted or "
                f"restored since they were listed; {cure}"
            )

    def _now(self) -> Listing:
        return Listing(self._ring.history, self._ring.first_id, self._ring.next_id)

    def _listing_of(self, array: Any) -> Listing | None:
        while isinstance(array, np.ndarray) and id(array) not in self._of_array:
            array = array.base
        return self._of_array[id(array)][1] if isinstance(array, np.ndarray) else None

    def _likely_listing(self, name: str, values: Any, length: int) -> Listing | None:
        """None for a constant, and after a whole rollout by this thread, which need no listing."""
        listing, ring = self._listings.get(length), self._ring
        if listing is None or listing[:2] == self._now()[:2]:
            return listing
        replaced = ring.first_id >= listing.next_id or ring.history != listing.history
        rows = np.atleast_1d(as_numbers(name, values))
        is_rollout = replaced and not self._others_wrote_since(listing)
        return None if is_rollout or (rows == rows[:1]).all() else listing

    def _others_wrote_since(self, listing: Listing) -> bool:
        """Whether any step since was added by another thread or process, or by a restore."""
        ring = self._ring
        since = listing.next_id if ring.history == listing.history else ring.first_id
        return ring.sole_writer_since > since
