"""The public face of a source of rows."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, SupportsIndex, TypeVar, cast

import numpy as np

from replaybank._arguments import (
    instance_of,
    real_number,
    seed_sequence,
    truth_value,
    whole_number,
)
from replaybank._batch import Batch
from replaybank._casting import Ids, as_errors, as_ids, as_row_ids
from replaybank._errors import (
    InputError,
    InputTypeError,
    NothingToSampleError,
    OutOfMemoryError,
    memory_advice,
    out_of_memory,
)
from replaybank._native import USUAL_ROWS, Pipeline, adopt, check_errors, sample_shortcut
from replaybank._nested import Fields, leaves
from replaybank._sampling.destination import NO_DESTINATION, destination
from replaybank._sampling.epochs import NO_LIST, Epoch, EpochPlan, Settings
from replaybank._sampling.filters import filters_of
from replaybank._sampling.hindsight import Hindsight
from replaybank._sampling.rewards import Reward
from replaybank._sampling.rng import Rng
from replaybank._sampling.selectors import Selector
from replaybank._sampling.source import FEWER_ROWS, RowSource, require_equal_masses, reset_highest
from replaybank._sampling.store_source import Options, StoreSource
from replaybank._sampling.transforms import Transform
from replaybank._sampling.views import Transition, View
from replaybank._store.backing import memory_limit
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.placement import Placement, Shared
from replaybank._store.reading import field_names

_Source = TypeVar("_Source", bound=RowSource)


class BaseSampler(Generic[_Source]):
    """The methods that Sampler and ShardedReplay share: they check arguments, and make batches."""

    _source: _Source
    _pipeline: Pipeline | None = None  # the source's, if it is in this process
    _read_slice: Any = None  # as for an epoch's Face

    @property
    def view(self) -> View:
        """Its view. Assign another to go on with that, with the same priorities and filters.

        That takes a pass over the buffer only if the new view can serve other steps.
        """
        return self._source.view

    @view.setter
    def view(self, view: View) -> None:
        self._source.prepare_view(checked_view(view))()

    @property
    def beta(self) -> float | None:
        """The exponent of importance weights, which can be assigned; None without `Prioritized`."""
        return self._source.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if not self._source.prioritized:
            raise InputError(f"beta needs Prioritized, but the selector is {self._source.select}")
        self._source.set_beta(real_number("beta", beta, 0))

    @property
    def ids(self) -> Ids:
        """The steps that it can draw now, oldest first."""
        return self._source.list_ids()

    @sample_shortcut("_pipeline")
    def sample(
        self,
        batch_size: int,
        *,
        beta: float | None = None,
        replace: bool = True,
        out: Batch | None = None,
    ) -> Batch:
        """Draw rows independently. `beta` overrides the selector's for this batch.

        With `replace=False` they are of different steps, which needs a selector without priorities
        or weights. If there are too few steps, it waits under a rate limit, and otherwise raises.

        `out` is an earlier batch, of NumPy arrays or CPU tensors, which is written over and
        returned. Only text and the rows of `Episode()` can change length, and then get new arrays.
        """
        if type(batch_size) is not int or not 0 < batch_size <= USUAL_ROWS:
            batch_size = checked_batch_size(batch_size, [self._source])
        if beta is not None:
            beta = real_number("beta", beta, 0)
        try:
            if replace is not True and not truth_value("replace", replace):
                require_equal_masses(self._source)
                return self._draw(batch_size, None, out, distinct=True)
            if out is None:
                return adopt(self._source.draw(batch_size, beta)[0])
            return self._draw(batch_size, beta, out)
        except MemoryError as error:
            raise out_of_memory(error, FEWER_ROWS) from None

    def can_sample(self) -> bool:
        """Whether any step can be drawn.

        Asking in vain counts as waiting, so a rate limit does not hold the writers back meanwhile.
        """
        return self._source.poll() > 0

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
        """An iterator, with a length, over everything that can be drawn now, once and shuffled.

        The last batch may be short. Steps that are evicted on the way, or whose shard goes down,
        are left out; others stand in where a rank would miss a batch, or with `drop_last` a row.

        Args:
            number: the order then depends only on it, the seed (0 if none) and the steps, and the
                generator is not touched. Without it, each call gives a new order.
            rank, world_size: this process's slice of the order. All ranks get as many batches, and
                must have the same seed and steps. A last round with fewer steps than ranks is
                filled up from the start.
            start: how many of this rank's batches to skip, without reading them.
            drop_last: leave out a last round that cannot give every rank a full batch.
        """
        settings = Settings(batch_size, number, rank, world_size, start, drop_last).checked()
        require_equal_masses(source := self._source, by="epoch")
        if len(ids := source.list_ids()) == 0:
            raise NothingToSampleError(f"nothing to go through: {source.why_empty()}")
        return Epoch(self, EpochPlan([source], [ids], [[0, settings.batch_size]], settings))

    @memory_advice(FEWER_ROWS)
    def read(self, ids: Any, *, view: View | None = None) -> Batch:
        """The rows that drawing these ids would give, without importance weights.

        `view` stands in for the sampler's own, as for a second horizon.
        """
        view = None if view is None else checked_view(view)
        return adopt(self._source.read(as_row_ids(ids), view))

    def priorities(self, ids: Any) -> np.ndarray:
        """The masses that these held steps are drawn in proportion to, and 0 for padding (-1).

        With `Prioritized`, a step keeps its mass while it is not eligible. With `Weighted` it has
        its weight, or 0 if it is not eligible. With other selectors it has 1.
        """
        return masses_of(as_ids(ids), self._source.priorities)

    def reset_highest(self) -> None:
        """Let new steps start at the highest priority now held, instead of the highest ever seen.

        It passes over the buffer. Without `Prioritized` it does nothing.
        """
        if self._source.prioritized:
            reset_highest([self._source])

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities from errors, and return how many of the ids were still held.

        Padding (-1) and evicted ids are skipped, and of repeated ids the last wins. A step's error
        that is not finite raises and changes nothing. Without `Prioritized` the call only checks
        and counts.
        """
        ids = as_ids(ids)
        errors = as_errors(errors, ids)
        try:
            return self._source.update_priorities(ids, errors, True)
        except InputError:  # nothing has changed, and ids without padding never pay for a search
            if (real := ids != -1).all():
                raise
        check_errors(np.where(real, errors, 0), 0, 0)  # names a row by its place among them all
        return self._source.update_priorities(ids[real], errors[real], True)

    def _draw(self, rows: int, beta: float | None, out: Any, distinct: bool = False) -> Batch:
        source, (arrays, finish) = self._source, self._destination(out, rows)
        into = Placement(arrays, rows, np.arange(rows, dtype=np.int64)) if arrays else None
        fields = source.draw_distinct(rows, into) if distinct else source.draw(rows, beta, into)[0]
        arrays.read_frames()
        return finish(fields)

    def _destination(self, out: Any, rows: int) -> tuple[Shared, Callable[[Fields], Batch]]:
        added = ["weight"] if self._source.prioritized else []
        return NO_DESTINATION if out is None else destination(out, rows, [self._source], *added)

    def _epoch_rows(self, plan: EpochPlan, batch: int) -> Fields | None:
        return plan.read(self._source, 0, batch, plan.ids(0, batch))


def checked_view(view: Any) -> View:
    instance_of("view", view, View, wanted="Transition, Sequence or other view")
    return cast(View, view)


def masses_of(ids: Ids, of_steps: Callable[[Ids], np.ndarray]) -> np.ndarray:
    masses, real = np.zeros(ids.shape, np.float32), ids != -1
    masses[real] = of_steps(ids[real])
    return masses


def checked_batch_size(batch_size: Any, sources: list[RowSource]) -> int:
    """Refuses a batch that cannot fit, since the system may grant its arrays and then kill us."""
    rows = whole_number("batch_size", batch_size)
    if rows > USUAL_ROWS:
        templates = [leaves(source.template().fields) for source in sources]
        sizes = [sum(a.itemsize * math.prod(a.shape[1:]) for a in part) for part in templates]
        size = rows * min(filter(None, sizes), default=0)
        if size > memory_limit():
            raise OutOfMemoryError(
                f"a batch of {rows:,} rows needs {size / 1e9:,.1f} GB, but this machine has "
                f"{memory_limit() / 1e9:,.1f} GB; {FEWER_ROWS}"
            )
    return rows


def source_of(sampler: BaseSampler[_Source]) -> _Source:
    """The source of rows behind a sampler. This is the other packages' one way in."""
    return sampler._source


class Sampler(BaseSampler[StoreSource]):
    """Draws steps from `buffer` with `select`, and makes each a row with `view`.

    A buffer can have many samplers, and stored data never changes. The same seed and calls give
    the same batches.

    Args:
        reward: replaces the stored reward with a constant, the field of that name, or a function
            from a Batch of steps to an array.
        hindsight: relabels goals; `batch.relabeled` marks the rows.
        transform: functions for the finished rows, by field name. "obs" also covers `next_obs`,
            and "action" `next_action`. Or one function from a Batch to a dict of changed fields.
        fields: the stored fields to gather, dotted when nested, with "*" for the usual ones. Labels
            come only if they are named here, with one entry a row.
        where: draws only the steps that pass, and follows later changes. It is `{name: value}` or
            `{name: [values]}` for a scalar extra field, annotation or label; a name, for
            `{name: True}`; `Has`, `Initial`, `Recent` or `Earliest`; or a list that must all hold.

    Examples:
        >>> buffer = Buffer(100)
        >>> _ = buffer.extend([0, 1], [7, 7], [1.0, 2.0], [1, 2], [False, True], [False, False])
        >>> Sampler(buffer, view=Transition(n_step=2, gamma=0.5)).read([0]).reward
        array([2.], dtype=float32)
    """

    def __init__(
        self,
        buffer: Buffer,
        select: Selector | None = None,
        view: View | None = None,
        *,
        reward: Reward | None = None,
        hindsight: Hindsight | None = None,
        transform: Transform | None = None,
        fields: Iterable[str] | None = None,
        where: Any = None,
        seed: int | None = None,
    ) -> None:
        instance_of("buffer", buffer, Buffer)
        view = Transition() if view is None else checked_view(view)
        if isinstance(select, View):
            raise InputTypeError(f"{type(select).__name__} is a view, so pass it as view=")
        if select is not None:
            instance_of("select", select, Selector, wanted="Uniform, Prioritized or other selector")
        if hindsight is not None:
            instance_of("hindsight", hindsight, Hindsight)
        options = Options(reward, hindsight, transform, field_names(fields), filters_of(where))
        rng = Rng(seed_sequence(seed), seeded=seed is not None)
        self._buffer = buffer
        self._source = StoreSource(store_of(buffer), select, view, options, rng)
        self._pipeline = self._source.pipeline
        self._read_slice = None if hindsight else self._pipeline.slice

    @property
    def buffer(self) -> Buffer:
        """The buffer that it draws from."""
        return self._buffer

    @property
    def select(self) -> Selector:
        """Its selector."""
        return self._source.select

    def __repr__(self) -> str:
        filters = list(self._source.options.where)
        where = f", where={filters}" if filters else ""
        return f"Sampler({self._buffer}, {self.select}, {self.view}{where})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        from replaybank._checkpoint.pickling import reduce_sampler

        return reduce_sampler(self) if type(self) is Sampler else super().__reduce_ex__(protocol)
