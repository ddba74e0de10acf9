"""Draws batches from one buffer."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replaybank._arguments import (
    LARGEST_COUNT,
    instance_of,
    real_number,
    seed_sequence,
    whole_number,
)
from replaybank._batch import Batch, adopt
from replaybank._casting import Ids, as_ids
from replaybank._errors import InputError, NothingToSampleError
from replaybank._native import Timeline
from replaybank._nested import Fields
from replaybank._sampling.generators import Drawing
from replaybank._sampling.goals import Goals
from replaybank._sampling.hindsight import Hindsight
from replaybank._sampling.priorities import InitialErrors, ids_and_errors
from replaybank._sampling.rewards import Reward, checked_reward
from replaybank._sampling.rows import Rows, RowSettings
from replaybank._sampling.selectors import SELECTORS, Initial, Prioritized, Selector, Uniform
from replaybank._sampling.sequence_rows import episode_rows, sequence_rows
from replaybank._sampling.source import Census, Source, Template
from replaybank._sampling.transforms import Transforms
from replaybank._sampling.transition_rows import transition_rows
from replaybank._sampling.views import VIEWS, Episode, Sequence, Transition, View
from replaybank._store.buffer import Buffer
from replaybank._store.rate_limit import Pacer
from replaybank._store.reading import field_names
from replaybank._store.revising import checked_update

_ROW_MAKERS: tuple[tuple[type, Callable[[Any, RowSettings], Rows]], ...] = (
    (Transition, transition_rows),
    (Sequence, sequence_rows),
    (Episode, episode_rows),
)


class Sampler(Source, Drawing):
    """Draws steps from `buffer` with `select`, and makes each a row with `view`.

    A buffer can have many samplers, and stored data never changes. The same seed and calls give
    the same batches.

    Args:
        reward: replaces the stored reward with a constant, the field of that name, or a function
            from a Batch of steps to an array.
        hindsight: relabels goals; `batch.relabeled` marks the rows.
        transform: functions for the finished rows, by field name. "obs" also covers `next_obs`,
            and "action" `next_action`.
        fields: the stored fields to gather, dotted when nested; all by default.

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
        transform: Mapping[str, Callable[[Any], Any]] | None = None,
        fields: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> None:
        view = Transition() if view is None else view
        if select is None:
            select = Initial() if isinstance(view, Episode) else Uniform()
        instance_of("buffer", buffer, Buffer)
        instance_of("select", select, *SELECTORS)
        instance_of("view", view, *VIEWS)
        if hindsight is not None:
            instance_of("hindsight", hindsight, Hindsight)
        self._buffer, self._select, self._view = buffer, select, view
        self._store, self._ring = buffer._store, buffer._store.ring
        self._pacer: Pacer = self._store.pacer
        timeline = Timeline(self._ring)
        goals = None if hindsight is None else Goals(hindsight, self._ring, timeline)
        names = field_names(fields)
        self._settings = RowSettings(self._store, names, checked_reward(reward), timeline, goals)
        self._rule = view._rule() if hindsight is None else hindsight._narrow(view._rule())
        self._ragged, self._burn_in = isinstance(view, Episode), getattr(view, "burn_in", 0)
        self._options = {
            "reward": reward,
            "hindsight": hindsight,
            "transform": transform,
            "fields": names,
        }
        self._transforms = None if transform is None else Transforms(transform)
        self._start_generator(seed_sequence(seed), seed is not None)
        self._prioritized = select if isinstance(select, Prioritized) else None
        self._start_selection()
        self._rows: Rows
        self._rows_version = self._template_version = -1

    @property
    def buffer(self) -> Buffer:
        """The buffer that it draws from."""
        return self._buffer

    @property
    def select(self) -> Selector:
        """Its selector."""
        return self._select

    @property
    def view(self) -> View:
        """Its view."""
        return self._view

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw rows independently, with replacement. `beta` overrides the selector's.

        With a rate limit it waits for steps, and otherwise raises if none is eligible.
        """
        if type(batch_size) is not int or not 0 < batch_size <= LARGEST_COUNT:
            batch_size = whole_number("batch_size", batch_size)
        if beta is not None:
            beta = real_number("beta", beta, 0)
        return adopt((self._draw_now(batch_size, beta) or self._draw_later(batch_size, beta))[0])

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Everything that the selector covers now, once and shuffled. The last batch may be short.

        Steps that are evicted on the way are left out.
        """
        batch_size = whole_number("batch_size", batch_size)
        if self._prioritized:
            raise InputError("epoch visits every step alike, so it cannot be Prioritized")
        with self._ring:
            ids = self._selection.list()
            if len(ids) == 0:
                raise NothingToSampleError(f"nothing to go through: {self._why_empty()}")
            self._random.shuffle(ids)
        return self._batches_of(ids, batch_size)

    def read(self, ids: Any) -> Batch:
        """The rows that drawing these ids would give, without importance weights."""
        return adopt(self._rows_for(row_ids(ids).copy()))

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Set priorities from errors, and return how many of the ids were still held.

        Evicted ids are skipped, and of repeated ids the last wins. An error that is not finite
        raises and changes nothing. Without `Prioritized` the call only checks and counts.
        """
        return self._update(*ids_and_errors(ids, errors), True)

    def __repr__(self) -> str:
        return f"Sampler({self._buffer}, {self._select}, {self._view})"

    def _start_selection(self) -> None:
        self._selection = self._select._narrow(self._rule).selection(self._ring)
        self._initial_errors = None
        if select := self._prioritized:
            self._selection.prioritize(select.alpha, select.epsilon, select.weights == "buffer")
            if select.initial is not None:
                self._initial_errors = InitialErrors(self._store, self._selection, select.initial)

    def _current_rows(self) -> Rows:
        if self._rows_version != self._store.version:
            make = next(make for kind, make in _ROW_MAKERS if isinstance(self._view, kind))
            self._rows = make(self._view, self._settings)
            self._rows_version = self._store.version
        return self._rows

    def _draw(self, count: int, beta: float | None) -> tuple[Fields, float]:
        return self._draw_now(count, beta) or self._draw_later(count, beta)

    def _draw_now(self, count: int, beta: float | None) -> tuple[Fields, float] | None:
        with self._ring:
            if self._initial_errors:
                self._initial_errors.admit_new_steps()
            ids = self._selection.draw_paced(self._ring, self._random, count)
            if ids is None:
                return None
            rows = self._rows if self._rows_version == self._store.version else self._current_rows()
            fetched = rows.fetch(ids, self._random)
            if select := self._prioritized:
                weight, least = self._selection.weigh(ids, select.beta if beta is None else beta)
        fields = self._finished(rows, fetched, ids)
        if not select:
            return fields, 1.0
        fields["weight"] = weight
        return fields, least

    def _draw_later(self, count: int, beta: float | None) -> tuple[Fields, float]:
        for _ in self._pacer.attempts(self._waiting_for):
            with self._ring:
                ready = self.can_sample()
                if not ready and self._pacer.limit is None:
                    raise NothingToSampleError(f"nothing to sample: {self._why_empty()}")
            if ready and (drawn := self._draw_now(count, beta)):
                break
        assert drawn is not None
        return drawn

    def _waiting_for(self) -> str:
        cause = "too few steps were added" if self.can_sample() else self._why_empty()
        return f"to sample, but {cause}"

    def _batches_of(self, ids: Ids, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(ids), batch_size):
            part = ids[start : start + batch_size]
            with self._ring:
                part = part[self._selection.serves(part)]
                if len(part) == 0:
                    continue
                rows = self._current_rows()
                fetched = rows.fetch(part, self._random)
            yield adopt(self._finished(rows, fetched, part))

    def _finished(self, rows: Rows, fetched: Any, ids: Ids) -> Fields:
        fields = rows.finish(fetched)
        fields["id"] = ids
        return self._transforms.apply(fields) if self._transforms else fields

    def _rows_for(self, ids: Ids) -> Fields:
        with self._ring:
            self._ring.require_held(ids)
            served = self._selection.serves(ids)
            if not served.all():
                raise InputError(f"step {ids[~served][0]} has no row: {self._needs()}")
            if self._store.schema is None:
                return {"id": ids}
            rows = self._current_rows()
            fetched = rows.fetch(ids, self._random)
        return self._finished(rows, fetched, ids)

    def _template(self) -> Template:
        with self._ring:
            if self._template_version != self._store.version:
                self._no_rows = self._fields_without_rows()
                self._template_version = self._store.version
            fields, started = self._no_rows, self._store.started
        changed = frozenset(filter(self._transforms.touches, fields) if self._transforms else ())
        known = {name: value for name, value in fields.items() if name not in changed}
        return Template(known, changed if started and fields else None)

    def _fields_without_rows(self) -> Fields:
        if self._store.schema is None:
            return {}
        ids = np.empty(0, np.int64)
        try:
            rows = self._current_rows()
            return {**rows.finish(rows.fetch(ids, self._random)), "id": ids}
        except InputError:  # a field that the settings name may be yet to come
            return {}

    def _why_empty(self) -> str:
        if self._pacer.cold():
            return self._pacer.why_cold()
        if len(self._buffer) == 0:
            return "the buffer is empty"
        if self._census().steps > 0:
            return "every eligible step has priority 0; give Prioritized an epsilon above 0"
        if self._rule.selection(self._ring).count() == 0:
            return f"{self._needs()}, and the buffer has none"
        return f"{self._select} covers none of the steps that {self._view} can serve"

    def _needs(self) -> str:
        waits = self._rule != self._view._rule()
        finished = ', in a finished episode for strategy="final"' if waits else ""
        return f"{self._view} needs {self._view._needs()}{finished}"

    def _total_mass(self) -> float:
        if self._pacer.limit is None:
            return (
                self._census().total_mass if self._initial_errors else self._selection.total_mass()
            )
        mass = 0.0 if self._pacer.cold() else self._census().total_mass
        if mass == 0:
            self._ring.note_nothing_eligible()
        return mass

    def _census(self) -> Census:
        selection = self._selection
        with self._ring:
            if self._initial_errors:
                self._initial_errors.admit_new_steps()
            tracks_least = (
                not self._pacer.cold()
                and self._prioritized
                and self._prioritized.weights == "buffer"
            )
            least = selection.least_mass() if tracks_least else math.inf
            return Census(selection.count(), selection.total_mass(), least)

    def _update(self, ids: Ids, errors: np.ndarray, apply: bool) -> int:
        if not self._initial_errors:
            return self._selection.update(ids, errors, apply)
        with self._ring:
            self._initial_errors.admit_new_steps()
            return self._selection.update(ids, errors, apply)

    def _checked_write_back(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        return checked_update(self._store, ids, fields)

    def _raise_highest(self, mass: float) -> float:
        with self._ring:
            if self._initial_errors:
                self._initial_errors.admit_new_steps()
            return self._selection.raise_highest(mass)

    def _seed_if_unseeded(self, seed: np.random.SeedSequence) -> None:
        if not self._seeded:
            self._reseed(seed)

    def _reseed(self, seed: np.random.SeedSequence) -> None:
        self._start_generator(seed, True)

    def _replace_reward(self, reward: Reward) -> None:
        self._settings = dataclasses.replace(self._settings, reward=reward)
        self._rows_version = -1


def row_ids(ids: Any) -> Ids:
    checked = as_ids(ids)
    if checked.ndim != 1:
        raise InputError(f"ids must be one-dimensional, one for each row, not {checked.shape}")
    return checked
