"""Draws each batch from several samplers."""

import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import numpy as np

from replaybank._arguments import LARGEST_COUNT, real_number, seed_sequence, whole_number
from replaybank._batch import Batch, adopt
from replaybank._casting import Ids, as_ids, pick_rows
from replaybank._errors import InputError, InputTypeError, NothingToSampleError, UnknownIdError
from replaybank._native import MOST_SOURCES, choose, split_ids, spread, tag_ids
from replaybank._nested import Fields
from replaybank._sampling.generators import Drawing
from replaybank._sampling.merging import Merger, fill_relabeled, padded_alike, stand_in
from replaybank._sampling.priorities import ids_and_errors
from replaybank._sampling.sampler import row_ids
from replaybank._sampling.shares import Shares
from replaybank._sampling.source import Source
from replaybank._sampling.weighting import normalise_once, weight_scales

SharesArgument: TypeAlias = Mapping[str, float] | Literal["priority"] | None


class Mix(Drawing):
    """Draws each batch from several named samplers, seeding those that have no seed.

    With a dict of weights as `shares` (equal by default), every batch has exactly those shares,
    interleaved, and a rounding remainder is carried to the next. A source with nothing eligible
    yields its share. With `shares="priority"`, one distribution covers the steps of all sources.

    `batch.source` indexes `names`. `id` and `step_id` are opaque: pass them to the mix or `split`.
    """

    def __init__(
        self,
        samplers: Mapping[str, Source],
        shares: SharesArgument = None,
        *,
        seed: int | None = None,
    ) -> None:
        _check_samplers(samplers)
        self._names, self._sources = tuple(samplers), list(samplers.values())
        self._prioritized = any(source._prioritized for source in self._sources)
        self._ragged = all(source._ragged for source in self._sources)
        self._merger = Merger(self._names)
        self._lock = threading.Lock()  # guards the carried remainders
        self._shares: Shares | None = None
        own_seed, *source_seeds = seed_sequence(seed).spawn(len(samplers) + 1)
        self.shares = shares
        self._start_generator(own_seed, seed is not None)
        if seed is not None:
            for source, source_seed in zip(self._sources, source_seeds, strict=True):
                source._seed_if_unseeded(source_seed)

    @property
    def names(self) -> tuple[str, ...]:
        """The sources' names, in the order that `batch.source` indexes."""
        return self._names

    @property
    def samplers(self) -> Mapping[str, Any]:
        """The sources, by name."""
        return MappingProxyType(dict(zip(self._names, self._sources, strict=True)))

    @property
    def shares(self) -> SharesArgument:
        """The weights by name, or "priority". Assign a new value to change them."""
        if self._shares is None:
            return "priority"
        return MappingProxyType(dict(zip(self._names, self._shares.weights, strict=True)))

    @shares.setter
    def shares(self, shares: SharesArgument) -> None:
        if isinstance(shares, str) and shares == "priority":
            self._require_one_distribution()
            self._shares = None
            self._share_highest()
            return
        new = Shares(self._names, shares)
        with self._lock:
            # A schedule that assigns before every batch must not lose the remainders.
            new.owed = new.owed if self._shares is None else self._shares.owed
            self._shares = new

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw rows. `beta` overrides that of every prioritized source."""
        if type(batch_size) is not int or not 0 < batch_size <= LARGEST_COUNT:
            batch_size = whole_number("batch_size", batch_size)
        if beta is not None:
            beta = real_number("beta", beta, 0)
        while not (drawn := self._draw_parts(shares := self._shares, batch_size, beta)):
            self._await_steps()
        sources, parts, leasts = drawn
        if self._prioritized:
            normalise_once(parts, weight_scales(self._sources, shares, leasts, beta))
        fields = self._merged(parts, sources)
        if not self._prioritized:
            fields["weight"] = np.empty(batch_size, np.float32)
            fields["weight"].fill(1)
        return adopt(fields)

    def can_sample(self) -> bool:
        """Whether any source that has a share can be drawn from."""
        weights = self._shares.weights if self._shares else [1.0] * len(self._sources)
        pairs = zip(weights, self._sources, strict=True)
        return any(weight > 0 and source.can_sample() for weight, source in pairs)

    def read(self, ids: Any) -> Batch:
        """The rows for ids from this mix's batches, without importance weights."""
        sources, groups = self._split_real(row_ids(ids))
        parts = [
            source._rows_for(own_ids) if len(own_ids) else None
            for source, (_, own_ids) in zip(self._sources, groups, strict=True)
        ]
        return adopt(self._merged(parts, sources))

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As Sampler.update_priorities, for ids from this mix's batches."""
        tagged, values = ids_and_errors(ids, errors)
        groups = zip(self._sources, self._split_real(tagged)[1], strict=True)
        updates = [(source, own_ids, values.take(rows)) for source, (rows, own_ids) in groups]
        try:
            for source, part_ids, part_errors in updates:
                source._update(part_ids, part_errors, False)
        except InputError:
            _require_finite(values)  # to name the row by its place in the whole batch
            raise
        held = sum(source._update(part_ids, part, True) for source, part_ids, part in updates)
        if self._shares is None:
            self._share_highest()
        return held

    def update(self, ids: Any, **fields: Any) -> int:
        """As Buffer.update, for `id` or `step_id` from this mix's batches."""
        sources, groups = split_ids(as_ids(ids), len(self._sources))
        sources = sources.reshape(()) if np.isscalar(ids) else sources
        writes = [
            source._checked_write_back(own_ids, pick_rows("", fields, np.asarray(sources == index)))
            for index, (source, (_, own_ids)) in enumerate(zip(self._sources, groups, strict=True))
            if len(own_ids)
        ]
        return sum(write() for write in writes)

    def split(self, ids: Any) -> dict[str, Ids]:
        """Each source's own ids among these, in order, by its name. Padding is left out."""
        groups = split_ids(as_ids(ids), len(self._sources))[1]
        return {name: own_ids for name, (_, own_ids) in zip(self._names, groups, strict=True)}

    def __repr__(self) -> str:
        shares = self.shares
        return f"Mix({self._names}, {dict(shares) if isinstance(shares, Mapping) else shares!r})"

    def _reseed(self, seed: np.random.SeedSequence) -> None:
        self._start_generator(seed, True)
        for source, own_seed in zip(self._sources, seed.spawn(len(self._sources)), strict=True):
            source._reseed(own_seed)

    def _split_real(self, ids: Ids) -> tuple[Ids, list[tuple[Ids, Ids]]]:
        sources, groups = split_ids(ids, len(self._sources))
        if sum(len(rows) for rows, _ in groups) < ids.size:
            raise UnknownIdError("id -1 is padding, and not a step")
        return sources, groups

    def _draw_parts(
        self, shares: Shares | None, batch_size: int, beta: float | None
    ) -> tuple[Ids, list[Fields | None], dict[int, float]] | None:
        """Each row's source, each source's rows, and the mass whose weight is 1 in those."""
        if not (assigned := self._assign_rows(shares, batch_size)):
            return None
        sources, counts = assigned
        parts: list[Fields | None] = [None] * len(counts)
        leasts = {}
        try:
            for index, count in enumerate(counts):
                if count:
                    parts[index], leasts[index] = self._sources[index]._draw(count, beta)
        except NothingToSampleError:
            if self._sources[index]._total_mass() > 0:
                raise
            return None  # it was emptied meanwhile, and now yields its share
        return sources, parts, leasts

    def _assign_rows(self, shares: Shares | None, batch_size: int) -> tuple[Ids, list[int]] | None:
        """Each row's source, and each source's number of rows; None if there can be none."""
        masses = [source._total_mass() for source in self._sources]
        for source in () if all(masses) else self._sources:
            if source._pacer:
                source._pacer.require_open()
        if shares is None:
            self._share_highest()
            if any(masses):
                return choose(self._random, masses, batch_size)
        else:
            with self._lock:
                counts = shares.counts(batch_size, list(map(bool, masses)))
            if counts is not None:
                return spread(counts), counts
        return None

    def _await_steps(self) -> None:
        if self.can_sample():
            return
        pacers = (source._pacer for source in self._sources)
        limited = next((pacer for pacer in pacers if pacer and pacer.limit), None)
        if limited is None:
            raise NothingToSampleError(f"nothing to sample in any source. {self._why_empty()}")
        for _ in limited.attempts(lambda: f"to sample from any source. {self._why_empty()}"):
            if self.can_sample():
                return

    def _why_empty(self) -> str:
        return ". ".join(
            f"{name!r}: {'its share is 0' if source.can_sample() else source._why_empty()}"
            for name, source in zip(self._names, self._sources, strict=True)
        )

    def _merged(self, parts: list[Fields | None], sources: Ids) -> Fields:
        real = next(filter(None, parts), {})
        whole = []
        for index, part in enumerate(parts):
            if part is None:
                part = stand_in(self._sources[index]._template(), real)
            else:
                tag_ids(part["id"], index)
                if "step_id" in part:
                    tag_ids(part["step_id"], index)
            whole.append(part)
        if self._ragged:
            whole = padded_alike(whole)
        fill_relabeled(whole)
        fields = self._merger.merge(whole, sources)
        fields["source"] = sources
        return fields

    def _share_highest(self) -> None:
        highests = [source._raise_highest(0.0) for source in self._sources]
        top = max(highests)
        for source, highest in zip(self._sources, highests, strict=True):
            if highest < top:
                source._raise_highest(top)

    def _require_one_distribution(self) -> None:
        selects = dict(zip(self._names, (s._prioritized for s in self._sources), strict=True))
        for name, select in selects.items():
            if select is None:
                raise InputError(
                    f'shares="priority" needs Prioritized in every source, also {name!r}'
                )
        for setting in ("alpha", "beta", "weights"):
            values = {name: getattr(select, setting) for name, select in selects.items()}
            if len(set(values.values())) > 1:
                raise InputError(f'shares="priority" needs one {setting}, but they are {values}')


def sources_of(drawn_from: Source | Mix) -> list[Any]:
    return list(drawn_from._sources) if isinstance(drawn_from, Mix) else [drawn_from]


def _check_samplers(samplers: Any) -> None:
    if not isinstance(samplers, Mapping) or not all(isinstance(name, str) for name in samplers):
        raise InputTypeError('samplers must be a dict by name, as in {"demo": Sampler(demos)}')
    if not 1 <= len(samplers) <= MOST_SOURCES:
        raise InputError(f"a Mix takes 1 to {MOST_SOURCES} samplers, not {len(samplers)}")
    for name, sampler in samplers.items():
        if not isinstance(sampler, Source):
            raise InputTypeError(f"source {name!r} must be a Sampler, not {type(sampler).__name__}")
    burn_ins = {name: sampler._burn_in for name, sampler in samplers.items()}
    if len(set(burn_ins.values())) > 1:
        raise InputError(
            f"the sources differ in burn_in, {burn_ins}, so their rows would not line up"
        )


def _require_finite(errors: np.ndarray) -> None:
    for at in np.flatnonzero(~np.isfinite(errors))[:1]:
        raise InputError(
            f"errors[{at}] is {errors.flat[at]}, which is not usable as a priority; "
            "no priority was changed"
        ) from None
