"""What the makers of rows have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

from replaybank._casting import Ids
from replaybank._native import Random, Timeline
from replaybank._nested import Fields
from replaybank._sampling.goals import Goals
from replaybank._sampling.rewards import Reward
from replaybank._store.reading import all_names
from replaybank._store.store import Store


@dataclass(frozen=True)
class RowSettings:
    store: Store
    fields: tuple[str, ...] | None
    reward: Reward | None
    timeline: Timeline  # costs nothing until it is used
    goals: Goals | None

    @property
    def names(self) -> tuple[str, ...]:
        return all_names(self.store) if self.fields is None else self.fields

    @property
    def has_callbacks(self) -> bool:
        return callable(self.reward) or self.goals is not None


class Rows(Protocol):
    """Turns drawn ids into rows, in two parts so that callbacks never run under the lock.

    It is built for one version of the store's fields.
    """

    def fetch(self, ids: Ids, random: Random, /) -> Any:
        """Copy out all that the rows need. The caller holds the lock."""

    def finish(self, fetched: Any, /) -> Fields:
        """Make the rows, without touching the store."""
