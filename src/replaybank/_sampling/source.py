"""What a Mix asks of each of its sources."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaybank._batch import Batch
from replaybank._casting import Ids
from replaybank._nested import Fields
from replaybank._sampling.selectors import Prioritized
from replaybank._store.rate_limit import Pacer


class Census(NamedTuple):
    """A source's eligible steps. A mass is priority ** alpha, and 1 without priorities."""

    steps: int
    total_mass: float
    least_mass: float  # infinite unless weights are normalised over the buffer


class Template(NamedTuple):
    """A source's fields with no rows, for the batches to which it gives none."""

    fields: Fields
    unknown: frozenset[str] | None  # fields whose form cannot be told yet; None for any others


class Source(ABC):
    _prioritized: Prioritized | None
    _burn_in: int
    _ragged: bool  # whether its batches' time axis varies in length
    _pacer: Pacer | None = None

    def can_sample(self) -> bool:
        """Whether any step can be drawn."""
        return self._total_mass() > 0

    @abstractmethod
    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch: ...

    @abstractmethod
    def _total_mass(self) -> float: ...

    @abstractmethod
    def _why_empty(self) -> str: ...

    @abstractmethod
    def _census(self) -> Census: ...

    @abstractmethod
    def _draw(self, count: int, beta: float | None) -> tuple[Fields, float]:
        """The rows, and the mass whose importance weight is 1 in them."""

    @abstractmethod
    def _rows_for(self, ids: Ids) -> Fields: ...

    @abstractmethod
    def _template(self) -> Template: ...

    @abstractmethod
    def _update(self, ids: Ids, errors: np.ndarray, apply: bool) -> int:
        """Set priorities, or without `apply` only raise what doing so would."""

    @abstractmethod
    def _checked_write_back(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        """Check a Buffer.update, and return the function that makes it."""

    @abstractmethod
    def _raise_highest(self, mass: float) -> float:
        """Let steps added from now on start at no less than `mass`; return where they start."""

    @abstractmethod
    def _reseed(self, seed: np.random.SeedSequence) -> None: ...

    @abstractmethod
    def _seed_if_unseeded(self, seed: np.random.SeedSequence) -> None: ...
