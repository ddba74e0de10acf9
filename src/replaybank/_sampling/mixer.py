"""Decides which of a Mix's sources gives each row: by exact shares, or by priority."""

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from replaybank._arguments import real_number
from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import choose, spread
from replaybank._process import Lock
from replaybank._sampling.epochs import Cycle
from replaybank._sampling.rng import Rng
from replaybank._sampling.source import RowSource

SharesArgument: TypeAlias = Mapping[str, float] | Literal["priority"] | None

_SLACK = 1e-9  # a quota this close to a whole number is one, whatever floating point made of it
_LONGEST_CYCLE = 1 << 16  # batches; an epoch that is longer forgets a fraction of a row so often


class Shares:
    """Splits each batch between the sources in exact shares."""

    def __init__(self, names: tuple[str, ...], weights: Any) -> None:
        if weights is None:
            weights = dict.fromkeys(names, 1.0)
        if not isinstance(weights, Mapping):
            raise InputTypeError(f'shares must be a dict of weights or "priority", not {weights!r}')
        if weights.keys() != set(names):
            raise InputError(f"shares names {list(weights)}, but the sources are {list(names)}")
        self._names = names
        self.weights = [real_number(f"the share of {name!r}", weights[name], 0) for name in names]
        if not 0 < sum(self.weights) < math.inf:
            raise InputError("at least one share must be above 0, and their sum finite")
        self.owed = [0.0] * len(names)  # fractions of a row, carried from batch to batch
        self._whole_split: tuple[Any, list[int]] = (None, [])

    def counts(self, batch_size: int, available: list[bool]) -> list[int] | None:
        """Each source's rows: its quota, rounded down or up. None if no source can give any."""
        if self._whole_split[0] == (batch_size, available):
            return self._whole_split[1]
        weights = [weight * ready for weight, ready in zip(self.weights, available, strict=True)]
        total = sum(weights)
        if total == 0:
            return None
        quotas = [weight / total * batch_size for weight in weights]
        counts = [int(quota + _SLACK) for quota in quotas]
        uneven = [source for source, count in enumerate(counts) if quotas[source] - count > _SLACK]
        if not uneven:
            self._whole_split = ((batch_size, available), counts)
        for source in uneven:
            self.owed[source] += quotas[source] - counts[source]
        uneven.sort(key=self.owed.__getitem__, reverse=True)
        for source in uneven[: batch_size - sum(counts)]:
            counts[source] += 1
            self.owed[source] -= 1
        return counts

    def cycle(self, batch_size: int, needed: list[int]) -> Cycle:
        """Each source's rows in the first 0, 1, 2... batches from nothing owed, until they repeat.

        It stops sooner once each source has had the rows `needed`. One that needs none gets none.
        """
        fresh = Shares(self._names, dict(zip(self._names, self.weights, strict=True)))
        available, totals = list(map(bool, needed)), [array("q", [0]) for _ in needed]
        for _ in range(_LONGEST_CYCLE):
            for rows, count in zip(totals, fresh.counts(batch_size, available) or (), strict=True):
                rows.append(rows[-1] + count)
            has_enough = all(rows[-1] >= n for rows, n in zip(totals, needed, strict=True))
            if has_enough or max(map(abs, fresh.owed)) < _SLACK:
                break
        for name, rows, wanted in zip(self._names, totals, needed, strict=True):
            if wanted and rows[-1] == 0:
                raise InputError(
                    f"the share of {name!r} is so small that an epoch would hardly end; give it "
                    "a larger one, or 0"
                )
        return totals


class MixState(NamedTuple):
    """A Mixer's state. With shares="priority" there are no weights, and nothing is owed."""

    generator: list[int]
    weights: list[float] | None
    owed: list[float] | None


class Mixer:
    """Decides which source gives each row: by `shares`, or if they are None by priority."""

    def __init__(self, names: tuple[str, ...], sources: list[RowSource], rng: Rng) -> None:
        self._names, self._sources, self.rng = names, sources, rng
        self.shares: Shares | None = None
        self._lock = Lock()  # guards the carried remainders

    def set_shares(self, shares: SharesArgument) -> None:
        if isinstance(shares, str) and shares == "priority":
            self.require_one_distribution()
            self.shares = None
            self.share_highest()
            return
        new = Shares(self._names, shares)
        with self._lock.held:
            # A schedule that assigns before every batch must not lose the remainders.
            new.owed = new.owed if self.shares is None else self.shares.owed
            self.shares = new

    def assign_rows(self, shares: Shares | None, batch_size: int) -> tuple[Ids, list[int]] | None:
        """Each row's source, and each source's number of rows; None if there can be none."""
        masses = [source.poll() for source in self._sources]
        if not all(masses):
            self.require_open()
            for source in self._sources if any(masses) else ():
                source.warn_if_misnamed()
        if shares is None:
            self.share_highest()
            return choose(self.rng.random, masses, batch_size) if any(masses) else None
        with self._lock.held:
            counts = shares.counts(batch_size, list(map(bool, masses)))
        return None if counts is None else (spread(counts), counts)

    def require_open(self) -> None:
        """Raise if any source has been shut down."""
        for source in self._sources:
            if source.limiter:
                source.limiter.require_open()

    def share_highest(self) -> None:
        """Let every source's new steps start at the highest priority of all."""
        highests = [source.highest_mass() for source in self._sources]
        top = max(highests)
        for source, highest in zip(self._sources, highests, strict=True):
            if highest < top:
                source.raise_highest(top)

    def reseed(self, seed: np.random.SeedSequence) -> None:
        """Seed the mix and all its sources anew."""
        self.rng.reseed(seed)
        for source, source_seed in zip(self._sources, seed.spawn(len(self._sources)), strict=True):
            source.reseed(source_seed)

    def state(self) -> MixState:
        if (shares := self.shares) is None:
            return MixState(self.rng.random.state, None, None)
        return MixState(self.rng.random.state, list(shares.weights), list(shares.owed))

    def prepare_state(self, state: MixState) -> Callable[[], None]:
        """Check a saved state, and return the function that loads it."""
        shares = None
        if state.weights is None or state.owed is None:
            self.require_one_distribution()
        else:
            shares = Shares(self._names, dict(zip(self._names, state.weights, strict=True)))
            shares.owed = [owed for owed, _ in zip(state.owed, self._names, strict=True)]

        def load() -> None:
            self.rng.restore(state.generator)
            self.shares = shares

        return load

    def require_one_distribution(self) -> None:
        selects = dict(zip(self._names, (s.prioritized for s in self._sources), strict=True))
        for name, select in selects.items():
            if select is None:
                raise InputError(
                    f'shares="priority" needs Prioritized in every source, also {name!r}'
                )
        for setting in ("alpha", "beta", "weights"):
            values = {name: getattr(select, setting) for name, select in selects.items()}
            if len(set(values.values())) > 1:
                raise InputError(f'shares="priority" needs one {setting}, but they are {values}')
