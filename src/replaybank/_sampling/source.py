"""The interface of a source of rows, which faces, Mix, checkpoints and integrations go through."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError
from replaybank._nested import Fields
from replaybank._sampling.rng import Key, Rng
from replaybank._sampling.selectors import Prioritized, Selector
from replaybank._sampling.views import View
from replaybank._store.placement import Placement
from replaybank._store.rate_limit import RateLimiter

FEWER_ROWS = "ask for fewer rows, or make the Sampler with a shorter view or fewer fields="

# `edition` is replaced whenever any source gets another view, so that a Mix need not ask each.
VIEWS = SimpleNamespace(edition=object())


class PriorityStats(NamedTuple):
    """A source's eligible steps. A mass is priority ** alpha, and 1 without priorities."""

    steps: int
    total_mass: float
    least_mass: float  # infinite unless weights are normalised over the buffer


class Template(NamedTuple):
    """A source's fields with no rows, for the batches to which it gives none."""

    fields: Fields
    unknown: frozenset[str] | None  # fields whose form cannot be told yet; None for any others


class SourceState(NamedTuple):
    """What a source's next draws depend on, beside the steps and their priorities."""

    generator: list[int]
    highest_mass: float | None  # None without priorities


class RowSource(ABC):
    """Draws rows from one store, or from several shards. Its arguments are already checked."""

    limiter: RateLimiter | None = None
    is_lazy = False  # whether it has frames that stay in their files
    places_rows = True  # whether `into` is worth giving; false once it is known to be of no use

    def __init__(self, select: Selector, view: View, rng: Rng) -> None:
        self.select, self.view, self.rng = select, view, rng
        self.prioritized = select if isinstance(select, Prioritized) else None
        self.beta = self.prioritized.beta if self.prioritized else None

    def is_ragged(self, view: View | None = None) -> bool:
        """Whether the rows' time axis varies in length, with this view or its own."""
        return (view or self.view)._ragged

    def set_beta(self, beta: float) -> None:
        assert self.prioritized
        self.select = self.prioritized = replace(self.prioritized, beta=beta)
        self.beta = beta

    @abstractmethod
    def prepare_view(self, view: View) -> Callable[[], None]:
        """Check another view, and return the function that goes on with it."""

    @abstractmethod
    def poll(self) -> float:
        """Say that a batch is wanted, and return the mass that can be drawn now; 0 for none."""

    @abstractmethod
    def why_empty(self) -> str:
        """The reason that nothing can be drawn."""

    @abstractmethod
    def draw(
        self, count: int, beta: float | None, into: Placement | None = None
    ) -> tuple[Fields, float]:
        """Rows, and the mass whose importance weight is 1 in them. Any leaf may be placed."""

    @abstractmethod
    def draw_distinct(self, count: int, into: Placement | None = None) -> Fields:
        """The rows of different steps. The source's steps must all be as likely."""

    @abstractmethod
    def read(self, ids: Ids, view: View | None = None) -> Fields:
        """The rows of these ids, without weights. It raises if one has no row."""

    @abstractmethod
    def read_served(
        self, ids: Ids, key: Key | None = None, into: Placement | None = None
    ) -> Fields | None:
        """The rows of those ids that still have one; None if none has.

        With a key, hindsight's choices follow from that, and the generator is not touched.
        """

    @abstractmethod
    def list_ids(self) -> Ids:
        """The ids that can be drawn, in a new array, oldest first within each store."""

    @abstractmethod
    def template(self, view: View | None = None) -> Template: ...

    @abstractmethod
    def priority_stats(self) -> PriorityStats: ...

    @abstractmethod
    def update_priorities(self, ids: Ids, errors: np.ndarray, apply: bool = True) -> int:
        """Set priorities and count the ids held, or without `apply` only raise what that would."""

    @abstractmethod
    def priorities(self, ids: Ids) -> np.ndarray:
        """The masses of these steps. It raises if one is not held."""

    @abstractmethod
    def highest_held(self) -> float:
        """The largest mass of a held step, or 0. The source must be prioritized."""

    @abstractmethod
    def set_highest(self, mass: float) -> None:
        """Let steps added from now on start at `mass`."""

    @abstractmethod
    def highest_mass(self) -> float:
        """The mass at which new steps start. The source must be prioritized."""

    @abstractmethod
    def raise_highest(self, mass: float) -> None:
        """Let steps added from now on start at no less than `mass`."""

    @abstractmethod
    def prepare_update(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        """Check a Buffer.update, and return the function that makes it."""

    def warn_if_misnamed(self) -> None:  # noqa: B027
        """Tell a Mix's user, who would get no error, of a filter on a field that is not there."""

    def label_names(self) -> tuple[str, ...]:
        """The labels that its rows have."""
        return ()

    def reseed(self, seed: np.random.SeedSequence) -> None:
        self.rng.reseed(seed)

    def state(self) -> SourceState:
        return SourceState(self.rng.random.state, self.highest_mass() if self.prioritized else None)

    def load_state(self, state: SourceState) -> None:
        self.rng.restore(state.generator)
        if self.prioritized and state.highest_mass:
            self.set_highest(state.highest_mass)


def reset_highest(sources: list[RowSource]) -> None:
    """Let these prioritized sources' new steps start at the largest mass that any of them holds."""
    mass = max(source.highest_held() for source in sources) or 1.0  # at 0 none would be drawn
    for source in sources:
        source.set_highest(mass)


def require_equal_masses(source: RowSource, whose: str = "it", by: str = "replace=False") -> None:
    """Refuse a draw without replacement from a source whose steps are not all as likely."""
    if source.select._masses() is not None:
        kind = "Prioritized" if source.prioritized else type(source.select).__name__
        raise InputError(
            f"{by} draws every step alike, so {whose} cannot be {kind}: a large mass could not "
            "get its share of the rows"
        )


def too_few(count: int, eligible: int) -> str:
    return f"replace=False needs {count:,} different steps, but only {eligible:,} can be drawn"
