"""Draws each batch from several samplers."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from replaybank._arguments import real_number, seed_sequence, truth_value
from replaybank._batch import Batch
from replaybank._casting import Ids, as_errors, as_ids, as_row_ids
from replaybank._errors import (
    InputError,
    InputTypeError,
    NothingToSampleError,
    UnknownIdError,
    memory_advice,
    out_of_memory,
)
from replaybank._native import (
    MOST_SOURCES,
    USUAL_ROWS,
    adopt,
    check_errors,
    split_ids,
    spread,
    tag_ids,
)
from replaybank._nested import Fields
from replaybank._process import Lock
from replaybank._sampling.destination import NO_DESTINATION, destination
from replaybank._sampling.epochs import NO_LIST, Epoch, EpochPlan, Settings
from replaybank._sampling.merging import (
    Merger,
    fill_relabeled,
    padded_alike,
    require_same_layout,
    stand_in,
)
from replaybank._sampling.mixer import Mixer, Shares, SharesArgument
from replaybank._sampling.rng import Rng
from replaybank._sampling.sampler import (
    BaseSampler,
    checked_batch_size,
    checked_view,
    source_of,
)
from replaybank._sampling.source import (
    FEWER_ROWS,
    VIEWS,
    RowSource,
    require_equal_masses,
    reset_highest,
)
from replaybank._sampling.views import View
from replaybank._store.placement import Placement, Shared

_Value = TypeVar("_Value")


class Mix:
    """Draws each batch from several named samplers, seeding those that have no seed.

    With a dict of weights as `shares` (equal by default), every batch has exactly those shares,
    interleaved, and a rounding remainder is carried to the next. A source with nothing eligible
    yields its share. With `shares="priority"`, one distribution covers the steps of all sources.

    `batch.source` indexes `names`. `id` and `step_id` are opaque: pass them to the mix or `split`.
    """

    _read_slice: Any = None  # as for an epoch's Face

    def __init__(
        self,
        samplers: Mapping[str, BaseSampler[Any]],
        shares: SharesArgument = None,
        *,
        seed: int | None = None,
    ) -> None:
        _check_samplers(samplers)
        self._samplers, self._names = dict(samplers), tuple(samplers)
        self._sources: list[RowSource] = [source_of(sampler) for sampler in samplers.values()]
        self._prioritized = any(source.prioritized for source in self._sources)
        self._assigning = Lock()  # hides from other threads that only some have a new view yet
        self._checked: tuple[object, list[View]] = (None, [])
        self._views()
        self._merger = Merger(self._names, any(source.is_lazy for source in self._sources))
        mix_seed, *source_seeds = seed_sequence(seed).spawn(len(samplers) + 1)
        self._mixer = Mixer(self._names, self._sources, Rng(mix_seed, seeded=seed is not None))
        self._mixer.set_shares(shares)
        for source, source_seed in zip(self._sources, source_seeds, strict=True):
            if seed is not None and not source.rng.seeded:
                source.reseed(source_seed)

    @property
    def names(self) -> tuple[str, ...]:
        """The sources' names, in the order that `batch.source` indexes."""
        return self._names

    @property
    def samplers(self) -> Mapping[str, Any]:
        """The sources, by name."""
        return MappingProxyType(self._samplers)

    @property
    def shares(self) -> SharesArgument:
        """The weights by name, or "priority". Assign a new value to change them."""
        if (shares := self._mixer.shares) is None:
            return "priority"
        return MappingProxyType(dict(zip(self._names, shares.weights, strict=True)))

    @shares.setter
    def shares(self, shares: SharesArgument) -> None:
        self._mixer.set_shares(shares)

    @property
    def view(self) -> View | None:
        """The view of its sources; None if they differ. Assign one to give it to them all."""
        return _common([source.view for source in self._sources])

    @view.setter
    def view(self, view: View) -> None:
        changes = [source.prepare_view(checked_view(view)) for source in self._sources]
        with self._assigning.held:
            for change in changes:
                change()

    @property
    def beta(self) -> float | None:
        """The beta of its prioritized sources; None if they differ. Assigning sets them all."""
        return _common([source.beta for source in self._sources if source.prioritized])

    @beta.setter
    def beta(self, beta: float) -> None:
        if not self._prioritized:
            raise InputError("beta needs Prioritized, which no source of this Mix has")
        beta = real_number("beta", beta, 0)
        for source in self._sources:
            if source.prioritized:
                source.set_beta(beta)

    @property
    def ids(self) -> Ids:
        """The steps that it can draw now, source by source, and oldest first in each."""
        parts = []
        for index, source in self._with_shares():
            parts.append(source.list_ids())
            tag_ids(parts[-1], index)
        return np.concatenate(parts)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | None = None,
        replace: bool = True,
        out: Batch | None = None,
    ) -> Batch:
        """Draw rows. `beta` overrides that of every prioritized source.

        With `replace=False`, each source fills its share with different steps. `out` is as in
        Sampler.sample.
        """
        if type(batch_size) is not int or not 0 < batch_size <= USUAL_ROWS:
            batch_size = checked_batch_size(batch_size, self._sources)
        if beta is not None:
            beta = real_number("beta", beta, 0)
        if replace is not True and not (replace := truth_value("replace", replace)):
            for index, source in self._with_shares():
                require_equal_masses(source, f"the source {self._names[index]!r}")
        offered, finish = NO_DESTINATION
        if out is not None:
            offered, finish = destination(out, batch_size, self._sources, "weight", "source")
        try:
            while True:
                shares, views = self._mixer.shares, self._views()
                if not (drawn := self._draw_parts(shares, batch_size, beta, replace, offered)):
                    self._await_steps()
                elif self._views() is views:  # or another thread assigned one between two sources
                    break
            sources, parts, leasts = drawn
            if self._prioritized:
                if shares is None and beta is None and self.beta is None:
                    self._mixer.require_one_distribution()
                _normalise_weights(parts, _weight_scales(self._sources, shares, leasts, beta))
            fields = self._merged(parts, sources, views)
        except MemoryError as error:
            raise out_of_memory(error, FEWER_ROWS) from None
        if not self._prioritized:
            fields["weight"] = np.empty(batch_size, np.float32)
            fields["weight"].fill(1)
        return finish(fields)

    def can_sample(self) -> bool:
        """Whether any source that has a share can be drawn from."""
        return any(source.poll() > 0 for _, source in self._with_shares())

    @memory_advice(NO_LIST)
    def epoch(
        self,
        batch_size: int,
        *,
        number: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        drop_last: bool = False,
    ) -> Epoch:
        """As Sampler.epoch, with the present shares in every batch.

        It ends when the source that takes longest has been seen once. The others start again,
        reshuffled. The order depends on the mix's seed and on its samplers' own.
        """
        settings = Settings(batch_size, number, rank, world_size, start, drop_last).checked()
        if (shares := self._mixer.shares) is None:
            raise InputError('epoch draws every step alike, so it cannot have shares="priority"')
        listed = []
        for name, source, weight in zip(self._names, self._sources, shares.weights, strict=True):
            if weight:
                require_equal_masses(source, f"the source {name!r}", "epoch")
            listed.append(source.list_ids() if weight else np.empty(0, np.int64))
        if not any(sizes := [len(ids) for ids in listed]):
            raise NothingToSampleError(f"nothing to go through in any source. {self._why_empty()}")
        for source in self._sources:
            source.warn_if_misnamed()
        cycle = shares.cycle(settings.batch_size, [-(-n // settings.world_size) for n in sizes])
        return Epoch(self, EpochPlan(self._sources, listed, cycle, settings, self._mixer.rng))

    @memory_advice(FEWER_ROWS)
    def read(self, ids: Any, *, view: View | None = None) -> Batch:
        """As Sampler.read, for ids from this mix's batches."""
        view = None if view is None else checked_view(view)
        sources, groups = split_ids(as_row_ids(ids), len(self._sources))
        if (sources < 0).any():
            raise UnknownIdError("id -1 is padding, and not a step")
        parts = [
            source.read(local_ids, view) if len(local_ids) else None
            for source, (_, local_ids) in zip(self._sources, groups, strict=True)
        ]
        return adopt(self._merged(parts, sources, [view] if view else self._views(), view))

    def priorities(self, ids: Any) -> np.ndarray:
        """As Sampler.priorities, for ids from this mix's batches."""
        ids = as_ids(ids)
        masses, groups = np.zeros(ids.shape, np.float32), split_ids(ids, len(self._sources))[1]
        for source, (rows, local_ids) in zip(self._sources, groups, strict=True):
            masses.flat[rows] = source.priorities(local_ids)
        return masses

    def reset_highest(self) -> None:
        """As Sampler.reset_highest for each source, or with shares="priority" over them all."""
        if self._mixer.shares is None:
            self._mixer.share_highest()
            reset_highest(self._sources)
        else:
            for sampler in self._samplers.values():
                sampler.reset_highest()

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As Sampler.update_priorities, for ids from this mix's batches."""
        ids = as_ids(ids)
        errors = as_errors(errors, ids)
        groups = zip(self._sources, split_ids(ids, len(self._sources))[1], strict=True)
        updates = [(source, local_ids, errors.take(rows)) for source, (rows, local_ids) in groups]
        if sum(len(local_ids) for _, local_ids, _ in updates) < ids.size:
            errors[ids == -1] = 0
        check_errors(errors, 0, 0)  # here the error names a row by its place in the whole batch
        for source, local_ids, local_errors in updates:
            source.update_priorities(local_ids, local_errors, False)
        held = sum(source.update_priorities(local, part) for source, local, part in updates)
        if self._mixer.shares is None:
            self._mixer.share_highest()
        return held

    def update(self, ids: Any, **fields: Any) -> int:
        """As Buffer.update, for `id` or `step_id` from this mix's batches."""
        sources, groups = split_ids(as_ids(ids), len(self._sources))
        writes = []
        for source, (rows, local_ids) in zip(self._sources, groups, strict=True):
            if len(rows):  # to each source, the others' rows are padding
                padded = np.full_like(sources, -1)
                padded.flat[rows] = local_ids
                own_ids = padded[0] if np.isscalar(ids) else padded
                writes.append(source.prepare_update(own_ids, fields))
        return sum(write() for write in writes)

    def split(self, ids: Any) -> dict[str, Ids]:
        """Each source's own ids among these, in order, by its name. Padding is left out."""
        groups = split_ids(as_ids(ids), len(self._sources))[1]
        return {name: local_ids for name, (_, local_ids) in zip(self._names, groups, strict=True)}

    def __repr__(self) -> str:
        shares = self.shares
        return f"Mix({self._names}, {dict(shares) if isinstance(shares, Mapping) else shares!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        from replaybank._checkpoint.pickling import reduce_mix

        return reduce_mix(self) if type(self) is Mix else super().__reduce_ex__(protocol)

    def _epoch_rows(self, plan: EpochPlan, batch: int) -> Fields | None:
        wanted = [plan.ids(index, batch) for index in range(len(self._sources))]
        sources = spread([len(ids) for ids in wanted])
        arrays = Shared()
        parts: list[Fields | None] = [None] * len(wanted)
        for index, (source, ids) in enumerate(zip(self._sources, wanted, strict=True)):
            if len(ids):
                into = _placement(arrays, sources, index) if source.places_rows else None
                parts[index] = plan.read(source, index, batch, ids, into)
        arrays.read_frames()
        fields = self._merged(parts, sources, self._views())
        return {**fields, "weight": np.ones(len(sources), np.float32)}

    def _with_shares(self) -> list[tuple[int, RowSource]]:
        shares = self._mixer.shares
        return [(n, s) for n, s in enumerate(self._sources) if not shares or shares.weights[n] > 0]

    def _draw_parts(
        self,
        shares: Shares | None,
        batch_size: int,
        beta: float | None,
        replace: bool,
        offered: Shared,
    ) -> tuple[Ids, list[Fields | None], dict[int, float]] | None:
        """Each row's source, each source's rows, and the mass whose weight is 1 in those."""
        if not (assigned := self._mixer.assign_rows(shares, batch_size)):
            return None
        sources, counts = assigned
        parts: list[Fields | None] = [None] * len(counts)
        arrays = Shared(offered)
        leasts = {}
        try:
            for index, count in enumerate(counts):
                if count:
                    source = self._sources[index]
                    into = _placement(arrays, sources, index) if source.places_rows else None
                    if replace:
                        parts[index], leasts[index] = source.draw(count, beta, into)
                    else:
                        parts[index], leasts[index] = source.draw_distinct(count, into), 1.0
        except NothingToSampleError as error:
            if self._sources[index].poll() > 0:
                raise NothingToSampleError(f"the source {self._names[index]!r}: {error}") from None
            return None  # it was emptied meanwhile, and now yields its share
        if arrays:
            arrays.read_frames()
        return sources, parts, leasts

    def _await_steps(self) -> None:
        if self.can_sample():
            return
        limiters = (source.limiter for source in self._sources)
        limiter = next((found for found in limiters if found and found.limit), None)
        if limiter is None:
            raise NothingToSampleError(f"nothing to sample in any source. {self._why_empty()}")

        def ready() -> bool | None:
            self._mixer.require_open()
            return self.can_sample() or None

        limiter.wait_for(ready, lambda: f"to sample from any source. {self._why_empty()}")

    def _why_empty(self) -> str:
        return ". ".join(
            f"{name!r}: {'its share is 0' if source.poll() else source.why_empty()}"
            for name, source in zip(self._names, self._sources, strict=True)
        )

    def _merged(
        self, parts: list[Fields | None], sources: Ids, views: list[View], given: View | None = None
    ) -> Fields:
        """One batch of the sources' rows. `given` is a view that stood in for theirs."""
        real = next(filter(None, parts), {})
        whole = []
        for index, part in enumerate(parts):
            if part is None:
                part = stand_in(self._sources[index].template(given), real)
            else:
                tag_ids(part["id"], index)
                if "step_id" in part:
                    tag_ids(part["step_id"], index)
            whole.append(part)
        if "mask" in real and all(view._ragged for view in views):
            whole = padded_alike(whole, [n for s in self._sources for n in s.label_names()])
        fill_relabeled(whole)
        fields = self._merger.merge(whole, sources)
        fields["source"] = sources
        return fields

    def _views(self) -> list[View]:
        """The sources' views, checked against each other. It is the same list until one changes."""
        edition, views = self._checked
        if edition is not VIEWS.edition:
            with self._assigning.held:
                edition, present = VIEWS.edition, [source.view for source in self._sources]
            if present != views:
                _check_views(dict(zip(self._names, views := present, strict=True)))
            self._checked = (edition, views)
        return views


def mixer_of(mix: Mix) -> Mixer:
    """What a mix's draws depend on beside its sources. This is the other packages' one way in."""
    return mix._mixer


def samplers_of(drawn_from: BaseSampler[Any] | Mix) -> list[Any]:
    """A mix's samplers, or the sampler itself."""
    return list(drawn_from.samplers.values()) if isinstance(drawn_from, Mix) else [drawn_from]


def _common(values: list[_Value]) -> _Value | None:
    return values[0] if values and values.count(values[0]) == len(values) else None


def _placement(arrays: Shared, sources: Ids, index: int) -> Placement:
    return Placement(arrays, len(sources), (sources == index).nonzero()[0])


def _weight_scales(
    sources: list[RowSource], shares: Shares | None, leasts: dict[int, float], beta: float | None
) -> list[float]:
    """The factors that turn weights normalised within each source into ones normalised once.

    `leasts` has the mass whose weight is 1, for the sources that gave rows.
    """
    largest = []  # the logarithm of each source's largest (N * P) ** -beta
    for index, source in enumerate(sources):
        stats = source.priority_stats()
        least = leasts.get(index, stats.least_mass)
        if least == math.inf or (shares and shares.weights[index] == 0):
            largest.append(-math.inf)
        elif (select := source.prioritized) is None:
            largest.append(0.0)
        else:
            # Over one distribution, N and the total mass are common to all and cancel.
            mean = stats.total_mass / stats.steps if shares and stats.total_mass else 1.0
            largest.append(-(select.beta if beta is None else beta) * math.log(least / mean))
    top = max(largest)
    return [math.exp(logarithm - top) for logarithm in largest]


def _normalise_weights(parts: list[Fields | None], scales: list[float]) -> None:
    for part, scale in zip(parts, scales, strict=True):
        if part and "weight" not in part:
            part["weight"] = np.full(len(part["id"]), scale, np.float32)
        elif part and scale != 1:
            part["weight"] *= scale


def _check_samplers(samplers: Any) -> None:
    if not isinstance(samplers, Mapping) or not all(isinstance(name, str) for name in samplers):
        raise InputTypeError('samplers must be a dict by name, as in {"demo": Sampler(demos)}')
    if not 1 <= len(samplers) <= MOST_SOURCES:
        raise InputError(f"a Mix takes 1 to {MOST_SOURCES} samplers, not {len(samplers)}")
    for name, sampler in samplers.items():
        if not isinstance(sampler, BaseSampler):
            raise InputTypeError(f"source {name!r} must be a Sampler, not {type(sampler).__name__}")


def _check_views(views: dict[str, View]) -> None:
    burn_ins = {name: getattr(view, "burn_in", 0) for name, view in views.items()}
    if len(set(burn_ins.values())) > 1:
        raise InputError(
            f"the sources differ in burn_in, {burn_ins}, so their rows would not line up"
        )
    require_same_layout(views)
