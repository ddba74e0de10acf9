"""Epochs: passes over the steps of a sampler or a mix, in which any batch can be found by number.

An epoch goes in rounds. In each, every rank takes one batch: its slice of the next steps in each
source's order. A sampler is the case of one source.
"""

import bisect
import copy
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from replaybank._arguments import truth_value, whole_number
from replaybank._batch import Batch
from replaybank._casting import Ids
from replaybank._errors import InputError, NothingToSampleError, out_of_memory
from replaybank._native import adopt
from replaybank._nested import Fields
from replaybank._sampling.rng import Key, Rng, keyed_random
from replaybank._sampling.source import FEWER_ROWS, RowSource
from replaybank._store.placement import Placement

Cycle: TypeAlias = Sequence[Sequence[int]]

NO_LIST = "sample needs no list of all the steps"
_MOST = 2**62


class Settings(NamedTuple):
    """The arguments of `epoch`."""

    batch_size: int
    number: int | None
    rank: int
    world_size: int
    start: int
    drop_last: bool

    def checked(self) -> "Settings":
        world_size, rank = whole_number("world_size", self.world_size), self.rank
        if not 0 <= (rank := whole_number("rank", rank, -_MOST, _MOST)) < world_size:
            raise InputError(
                f"rank={rank} is outside world_size={world_size}, whose ranks are 0 to "
                f"{world_size - 1}"
            )
        if self.number is None and world_size > 1:
            raise InputError(
                f"world_size={world_size} needs number=, the epoch's number, so that all the ranks "
                "shuffle alike"
            )
        return Settings(
            whole_number("batch_size", self.batch_size),
            None if self.number is None else whole_number("number", self.number, 0, _MOST),
            rank,
            world_size,
            whole_number("start", self.start, 0, _MOST),
            truth_value("drop_last", self.drop_last),
        )


class Face(Protocol):
    """What an epoch needs of a sampler or a mix, which it holds so that it can be pickled."""

    _read_slice: Any  # its Pipeline's `slice`, if an epoch can read through that; or None

    def _epoch_rows(self, plan: "EpochPlan", batch: int) -> Fields | None:
        """The rows of one of the plan's batches; None if all its steps are gone."""


class Schedule:
    """The places, in each source's order, of the rows of one rank's batches.

    Args:
        cycle: for each source, its rows in the first 0, 1, 2... full batches, up to where their
            shares repeat.
        sizes: each source's number of steps.
    """

    def __init__(self, cycle: Cycle, sizes: list[int], settings: Settings) -> None:
        self._cycle, self._rank, self._ranks = cycle, settings.rank, settings.world_size
        needed = [self._rounds_to_see(source, size) for source, size in enumerate(sizes)]
        self._last = max(needed) - 1
        self.ends_early = [rounds <= self._last for rounds in needed]

        # The last round shrinks in every source alike, until it just holds the steps still unseen.
        full = [self._round(source, self._last) for source in range(len(sizes))]
        unseen = [
            (size - first, count)
            for size, (first, count), early in zip(sizes, full, self.ends_early, strict=True)
            if not early
        ]
        filled = max(Fraction(max(left, self._ranks), count) for left, count in unseen)
        self._last_round = [(first, round(filled * count)) for first, count in full]
        is_short = all(left < count for left, count in unseen)
        self.batches = self._last if settings.drop_last and is_short else self._last + 1

    def span(self, source: int, batch: int) -> tuple[int, int]:
        """The first place that a batch takes of a source, and the one after its last."""
        is_last, rank, ranks = batch == self._last, self._rank, self._ranks
        first, count = self._last_round[source] if is_last else self._round(source, batch)
        return first + count * rank // ranks, first + count * (rank + 1) // ranks

    def _round(self, source: int, number: int) -> tuple[int, int]:
        """A source's rows before this round and in it, if it is full, for all the ranks."""
        rows, ranks = self._cycle[source], self._ranks
        cycles, at = divmod(number, len(rows) - 1)
        return (cycles * rows[-1] + rows[at]) * ranks, (rows[at + 1] - rows[at]) * ranks

    def _rounds_to_see(self, source: int, size: int) -> int:
        if size == 0:
            return 0
        rows = self._cycle[source]
        cycles, rest = divmod((size - 1) // self._ranks, rows[-1])
        return cycles * (len(rows) - 1) + bisect.bisect_right(rows, rest)


class Order:
    """One source's steps in the order that an epoch takes them, lap after lap."""

    def __init__(self, ids: Ids, key: Key, reshuffles: bool) -> None:
        self.ids, self.key, self._reshuffles = ids, key, reshuffles
        self._lap = (0, ids)  # the latest one asked for, with its number

    def take(self, first: int, stop: int) -> Ids:
        if stop <= len(self.ids):
            return self.ids[first:stop]
        parts = [self.ids[:0]]
        while first < stop:
            lap, at = divmod(first, len(self.ids))
            parts.append(self._ids_of(lap)[at : at + stop - first])
            first += len(parts[-1])
        return np.concatenate(parts)

    def _ids_of(self, lap: int) -> Ids:
        if lap == 0 or not self._reshuffles:
            return self.ids
        number, ids = self._lap
        if number != lap:
            ids = self.ids.copy()
            keyed_random((*self.key, "lap", lap)).shuffle(ids)
            self._lap = (lap, ids)
        return ids


class EpochPlan:
    """The steps of each of one rank's batches.

    Args:
        listed: each source's ids, which it shuffles in place.
        of_mix: the mix's generator, if the sources are a mix's.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        listed: list[Ids],
        cycle: Cycle,
        settings: Settings,
        of_mix: Rng | None = None,
    ) -> None:
        self.settings = settings
        self.schedule = Schedule(cycle, [len(ids) for ids in listed], settings)
        if settings.start > self.schedule.batches:
            raise InputError(
                f"start={settings.start} is beyond the end of this epoch, which has "
                f"{self.schedule.batches:,} batches for each rank"
            )
        self.orders = []
        for index, (source, ids) in enumerate(zip(sources, listed, strict=True)):
            if settings.number is None:
                key, random = tuple(source.rng.random.state), source.rng.random
            else:
                seeds = (of_mix.epoch_seed() if of_mix else 0, source.rng.epoch_seed())
                key = (*seeds, index, settings.number)
                random = keyed_random(key)
            random.shuffle(ids)
            self.orders.append(Order(ids, key, self.schedule.ends_early[index]))
        self._keeps_size = settings.drop_last or of_mix is not None
        self._stand_ins: dict[int, Ids] = {}  # by source; listed once a step is found to be gone

    def read(
        self, source: RowSource, index: int, batch: int, ids: Ids, into: Placement | None = None
    ) -> Fields | None:
        """The rows of one source's steps in a batch.

        Steps that are gone are left out, unless the batch must keep its size, or other ranks count
        on its coming. Then steps that the source has now stand in for them.
        """
        settings = self.settings
        key = (*self.orders[index].key, "batch", batch, settings.rank)
        rows_key = None if settings.number is None else key
        least = len(ids) if self._keeps_size else 1 if settings.world_size > 1 else 0
        fields, attempts = source.read_served(ids, rows_key, into), 0
        while least and len(held := fields["id"] if fields else ids[:0]) < least:
            if attempts or index not in self._stand_ins:
                self._stand_ins[index] = source.list_ids()
            if len(present := self._stand_ins[index]) == 0:
                raise NothingToSampleError(f"the epoch's steps are gone: {source.why_empty()}")
            random = np.random.default_rng(keyed_random((*key, "stand-ins")).state)
            ids = np.concatenate([held, random.choice(present, least - len(held))])
            fields, attempts = source.read_served(ids, rows_key, into), attempts + 1
        return fields

    def digest(self) -> str:
        """A short text that differs between orders of other steps, or from other seeds."""
        return " ".join(str(zlib.crc32(order.ids.data)) for order in self.orders)

    def ids(self, index: int, batch: int) -> Ids:
        """One source's steps in a batch."""
        return self.orders[index].take(*self.schedule.span(index, batch))


class Epoch(Iterator[Batch]):
    """An iterator over one rank's batches. Its length is their number, from `start` on."""

    def __init__(self, face: Face, plan: EpochPlan, numbers: range | None = None) -> None:
        self._face, self._plan = face, plan
        if numbers is None:
            numbers = range(plan.settings.start, plan.schedule.batches)
        self._numbers, self._coming = numbers, iter(numbers)
        # A sampler's batches, all but the last, are slices of its order at even distances.
        size, _, rank, ranks, _, drop_last = plan.settings
        self._sliced = plan.schedule.batches - 1 if face._read_slice else 0
        self._slicing = plan.orders[0].ids, rank * size, ranks * size, size, size * drop_last

    def __len__(self) -> int:
        return len(self._numbers)

    def __next__(self) -> Batch:
        try:
            for number in self._coming:
                if number < self._sliced:  # one native call, unless steps must stand in
                    ids, first, stride, size, least = self._slicing
                    batch = self._face._read_slice(ids, first + number * stride, size, least)
                    if batch is not None:
                        return batch  # type: ignore[no-any-return]
                if fields := self._face._epoch_rows(self._plan, number):
                    return adopt(fields)
        except MemoryError as error:
            raise out_of_memory(error, FEWER_ROWS) from None
        raise StopIteration

    def close(self) -> None:
        """Give no more batches, as a generator would."""
        self._coming = iter(range(0))

    def __repr__(self) -> str:
        return f"<epoch of {len(self):,} batches from {self._face}>"


def part_of(epoch: Epoch, batches: slice) -> Epoch:
    """A new iterator over some of the batches that an epoch has yet to give. It stays as it is."""
    numbers = epoch._numbers
    coming = range(next(copy.copy(epoch._coming), numbers.stop), numbers.stop, numbers.step)
    return Epoch(epoch._face, epoch._plan, coming[batches])


def parts_behind(epoch: Epoch) -> tuple[Any, EpochPlan]:
    """An epoch's sampler or mix, and its plan. This is the other packages' one way in."""
    return epoch._face, epoch._plan
