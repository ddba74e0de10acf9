"""The source of rows behind a Sampler: a selection of one store's steps, and a view's rows."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError, NothingToSampleError, warn
from replaybank._native import UNLIMITED, Random, Selection
from replaybank._nested import Fields
from replaybank._sampling.filters import Among, Filter, Present, absence, follow, rule_of
from replaybank._sampling.hindsight import Goals, Hindsight
from replaybank._sampling.rewards import checked_reward
from replaybank._sampling.rng import Key, Rng, keyed_random
from replaybank._sampling.rows import RowOptions, Rows
from replaybank._sampling.selectors import Initial, Rule, Selector, Uniform
from replaybank._sampling.source import VIEWS, PriorityStats, RowSource, Template, too_few
from replaybank._sampling.transforms import Plan, Transforms
from replaybank._sampling.views import View
from replaybank._store.placement import Placement
from replaybank._store.rate_limit import RateLimiter
from replaybank._store.store import Store

_Stage: TypeAlias = Callable[..., Any]
# Fetching the rows and their labels, finishing them, and transforming them.
Stages: TypeAlias = tuple[_Stage, _Stage | None, _Stage | None, Plan | None]


class Options(NamedTuple):
    """The keyword arguments of Sampler that shape its rows."""

    reward: Any
    hindsight: Hindsight | None
    transform: Any
    fields: tuple[str, ...] | None
    where: tuple[Filter, ...] = ()


class StoreSource(RowSource):
    """It catches up with the store when it is asked, so writers never pay for it.

    Without `select` it has the default for its view, whichever that is at the time.
    """

    limiter: RateLimiter
    view_is_fixed: str | None = None  # why it cannot be assigned

    def __init__(
        self, store: Store, select: Selector | None, view: View, options: Options, rng: Rng
    ) -> None:
        self.built_with = (select, view)
        super().__init__(select or default_selector(view), view, rng)
        self.store, self.options, self.limiter = store, options, store.limiter
        self._lock = store.lock
        self.is_lazy = bool(store.cameras)
        hindsight, timeline = options.hindsight, store.timeline()
        goals = None if hindsight is None else Goals(hindsight, store, timeline)
        reward = checked_reward(options.reward)
        filtered = tuple(part.name for part in options.where if isinstance(part, Present))
        self._row_options = RowOptions(store, options.fields, reward, goals, timeline, filtered)
        self._transforms = None if options.transform is None else Transforms(options.transform)
        self._rows: Rows
        self._plan: Plan | None = None
        self._no_rows: Fields
        self._partial: dict[Any, Selection] = {}  # by the filter that each applies, once asked
        self._rows_version = self._template_version = self._checked_version = -1

        view._check(self._row_options)
        self._rule = self._drawn_rule(view)
        self._unscored = self._rule.selection(store)
        self._tracks_least = bool(self.prioritized and self.prioritized.weights == "buffer")
        if (masses := self.select._masses()) is not None:
            self._unscored.prioritize(
                masses.alpha, masses.epsilon, masses.floor, self._tracks_least
            )
        self._selection = follow(store, self._unscored, options.where, masses)
        self._draw_ids = self._selection.draw_limited
        weigh = self._unscored.weigh if self.prioritized else None
        picks = self._draw_ids, self._unscored.served
        self.pipeline = store.pipeline(weakref.proxy(self), rng, *picks, weigh)
        self._make_rows = self.pipeline.rows
        self._other: tuple[Rule, Selection] | None = None  # for the last `read` with other steps
        self._warn_of_long_episodes(self._rule)

    def prepare_view(self, view: View) -> Callable[[], None]:
        if self.view_is_fixed:
            raise InputError(f"this sampler's view cannot be changed: {self.view_is_fixed}")
        with self._lock:
            view._check(self._row_options)
            if self.store.started:
                try:
                    view._rows(self._row_options)
                except InputError:
                    if self._without_rows():  # or the fault is not this view's
                        raise
                if self._transforms and (fields := self._without_rows(view)):
                    self._transforms.require_names(fields)
        if not self._rule.needs_whole:
            self._warn_of_long_episodes(self._drawn_rule(view))
        return lambda: self.set_view(view)

    def set_view(self, view: View) -> None:
        """Go on with a view that has been checked."""
        with self._lock:
            if not (rule := self._drawn_rule(view)).is_like(self._rule):
                # Scores that are asked only once must be in before the new steps count as seen.
                scores_once = (masses := self.select._masses()) and not masses.follows
                selection = self._selection if scores_once else self._unscored
                selection.take_rule(rule.selection(self.store))
            self.select, self.view, self._rule = self._selector_for(view), view, rule
            self._rows_version = self._template_version = -1
            self.pipeline.forget()
            self._partial, self.places_rows = {}, True
            VIEWS.edition = object()

    def take_on(self, view: View, beta: float | None) -> None:
        """Go on with the view and beta of a sampler that was built like this one."""
        if view != self.view:
            self.set_view(view)
        if beta is not None and beta != self.beta:
            self.set_beta(beta)

    def poll(self) -> float:
        if self.limiter.limit is None:
            return self._selection.total_mass()
        mass = 0.0 if self.limiter.below_min_size else self._selection.total_mass()
        if mass == 0:
            self.limiter.note_nothing_eligible()
        return mass

    def why_empty(self) -> str:
        if self.limiter.limit and self.limiter.below_min_size:
            least = self.limiter.limit.min_size
            return f"it holds {self.store.size:,} steps, below min_size={least:,}"
        if self.store.size == 0:
            return "the buffer is empty"
        if self._selection.count() > 0:
            if not self.prioritized:
                return f"every eligible step has the weight 0 in {self.select}"
            return "every eligible step has priority 0; give Prioritized an epsilon above 0"
        if self._count_passing() == 0:
            return f"{self._needs()}, and the buffer has none"
        served = f"the steps that {self.view} can serve"
        masses, where = self.select._masses(), self.options.where
        weighed = Present(masses.follows) if masses and masses.follows else None
        if weighed and self._count_passing(weighed) == 0:
            return f"{self.select} covers none of {served}{absence(self.store, weighed)}"
        for part in where:
            if self._count_passing(part) == 0:
                return f"where={part} excludes all {served}{absence(self.store, part)}"
        covers = f"{self.select} with where={list(where)}" if where else self.select
        return f"{covers} covers none of {served}"

    def draw(
        self, count: int, beta: float | None, into: Placement | None = None
    ) -> tuple[Fields, float]:
        if beta is None or self.beta is None:
            beta = self.beta
        return self._make_rows(self._draw_ids, count, beta, into) or self._draw_later(count, beta)

    def draw_distinct(self, count: int, into: Placement | None = None) -> Fields:
        made = self._make_rows(self._selection.draw_distinct, count, None, into)
        return (made or self._draw_later(count, None, distinct=True))[0]

    def read(self, ids: Ids, view: View | None = None) -> Fields:
        made = self._make_rows(self._all_served, (ids.copy(), view), None, None, None, view)
        return {"id": ids.copy()} if made is None else made[0]

    def read_served(
        self, ids: Ids, key: Key | None = None, into: Placement | None = None
    ) -> Fields | None:
        random = keyed_random(key) if key and self.options.hindsight else None
        made = self._make_rows(self._unscored.served, ids, None, into, random)
        return made and made[0]

    def list_ids(self) -> Ids:
        with self._lock:
            ids = self._selection.list()
            return ids if self.select._masses() is None else ids[self.masses(ids) > 0]

    def template(self, view: View | None = None) -> Template:
        with self._lock:
            if view is None and self._template_version != self.store.version:
                self._no_rows, self._template_version = self._without_rows(), self.store.version
            fields = self._no_rows if view is None else self._without_rows(view)
            started = self.store.started
        changed = frozenset(filter(self._transforms.touches, fields) if self._transforms else ())
        known = {name: value for name, value in fields.items() if name not in changed}
        is_open = not (started and fields) or (self._transforms and self._transforms.may_add_fields)
        return Template(known, None if is_open else changed)

    def warn_if_misnamed(self) -> None:
        if self._checked_version != self.store.version and self.store.size:
            self._checked_version = self.store.version
            for part in self.options.where:
                if isinstance(part, Among) and (cause := absence(self.store, part)):
                    warn(f"a source of this Mix gives no rows, since it has where={part}{cause}")

    def label_names(self) -> tuple[str, ...]:
        return self._row_options.labels

    def priority_stats(self) -> PriorityStats:
        selection = self._selection
        with self._lock:
            has_least = self._tracks_least and not self.limiter.below_min_size
            least = selection.least_mass() if has_least else math.inf
            return PriorityStats(selection.count(), selection.total_mass(), least)

    def update_priorities(self, ids: Ids, errors: np.ndarray, apply: bool = True) -> int:
        return self._selection.update(ids, errors, apply and self.prioritized is not None)

    def priorities(self, ids: Ids) -> np.ndarray:
        if (masses := self.select._masses()) is None:
            self.store.require_held(ids)
            return np.ones(ids.shape, np.float32)
        with self._lock:
            found = self.masses(ids)
            # A followed field is read only for the steps that pass.
            return found * self._selection.eligible(ids) if masses.follows else found

    def highest_held(self) -> float:
        return self._selection.highest_held()

    def set_highest(self, mass: float) -> None:
        self._selection.set_highest(mass)

    def highest_mass(self) -> float:
        return self._selection.highest_mass()

    def raise_highest(self, mass: float) -> None:
        self._selection.raise_highest(mass)

    def masses(self, ids: Ids) -> np.ndarray:
        """The masses of held steps, eligible or not. The selector must have masses."""
        return self._selection.masses(ids)

    def set_masses(self, ids: Ids, masses: np.ndarray, score_others: bool = False) -> None:
        """Put back saved masses. With `score_others`, other new steps first get their own."""
        (self._selection if score_others else self._unscored).set_masses(ids, masses)

    def prepare_update(self, ids: Ids, fields: Fields) -> Callable[[], int]:
        return self.store.prepare_update(ids, fields)

    def stages(self, into: Placement | None, view: View | None) -> Stages:
        """What the pipeline is to do with the ids that it has picked. It holds the lock."""
        rows, transforms = self._current_rows(view), self._transforms
        plan = Plan(transforms) if transforms and view else self._plan
        if into is not None:
            rows = rows.placing(into._replace(apart=transforms.sees) if transforms else into)
        labels = rows.labels.fetch if rows.labels else None
        return rows.fetch, labels, rows.finish if rows.unfinished else None, plan

    def _current_rows(self, view: View | None = None) -> Rows:
        if view is not None:
            view._check(self._row_options)
            return view._rows(self._row_options)
        if self._rows_version != self.store.version:
            self._rows, self._rows_version = self.view._rows(self._row_options), self.store.version
            self._plan = Plan(self._transforms) if self._transforms else None
            self.places_rows = self._rows.reader.large and not self.view._ragged
        return self._rows

    def _draw_later(
        self, count: int, beta: float | None, distinct: bool = False
    ) -> tuple[Fields, float]:
        pick = self._selection.draw_distinct if distinct else self._draw_ids
        most = min(self.store.capacity, self._rule.newest, self._rule.earliest)
        waits = self.limiter.limit is not None and not (distinct and count > most)

        def lack() -> str | None:
            if not self.poll() > 0:
                return self.why_empty()
            if distinct and (eligible := self._selection.count()) < count:
                self.limiter.note_nothing_eligible()
                return too_few(count, eligible)
            return None

        def attempt() -> tuple[Fields, float] | None:
            with self._lock:
                if (reason := lack()) and not waits:
                    raise NothingToSampleError(f"nothing to sample: {reason}")
            return None if reason else self._make_rows(pick, count, beta)

        def goal() -> str:
            return f"to sample, but {lack() or 'too few steps were added'}"

        return self.limiter.wait_for(attempt, goal)

    def _all_served(self, random: Random, wanted: tuple[Ids, View | None]) -> Ids | None:
        (ids, view), selection = wanted, self._unscored
        if view is not None and not (rule := self._drawn_rule(view)).is_like(self._rule):
            if self._other is None or self._other[0] != rule:
                self._other = (rule, rule.selection(self.store))
            selection = self._other[1]
        self.store.require_held(ids)
        served = selection.served(random, ids)
        if len(ids) > (0 if served is None else len(served)):
            lacking = ids if served is None else ids[~np.isin(ids, served)]
            raise InputError(f"step {lacking[0]} has no row: {self._needs(view)}")
        return None if self.store.schema is None else ids

    def _without_rows(self, view: View | None = None) -> Fields:
        if self.store.schema is None:
            return {}
        ids = np.empty(0, np.int64)
        try:
            rows = self._current_rows(view)
            labels = rows.labels.fetch(ids, ids) if rows.labels else {}
            return {**rows.finish(rows.fetch(ids, self.rng.random)), **labels, "id": ids}
        except InputError:  # a field that the options name may be yet to come
            return {}

    def _count_passing(self, *where: Filter) -> int:
        """How many of the steps that the view can serve pass just these filters."""
        if where not in self._partial:
            selection = rule_of(self._served_rule(self.view), where).selection(self.store)
            self._partial[where] = follow(self.store, selection, where, None)
        return self._partial[where].count()

    def _selector_for(self, view: View) -> Selector:
        return self.select if self.built_with[0] else default_selector(view)

    def _served_rule(self, view: View) -> Rule:
        """The steps that have a row."""
        hindsight = self.options.hindsight
        return view._rule() if hindsight is None else hindsight._filter(view._rule())

    def _drawn_rule(self, view: View) -> Rule:
        served = self._served_rule(view)
        return rule_of(self._selector_for(view)._filter(served), self.options.where)

    def _warn_of_long_episodes(self, rule: Rule) -> None:
        if rule.needs_whole and rule.within == UNLIMITED and self.select._masses() is not None:
            warn(
                f"with {type(self.select).__name__}, every step of an episode has a mass of its "
                "own and draws the same row, so long episodes come more often; pass "
                "where=Initial() for one mass an episode"
            )

    def _needs(self, view: View | None = None) -> str:
        view = view or self.view
        waits = self._served_rule(view) != view._rule()
        finished = ', in a finished episode for strategy="final"' if waits else ""
        return f"{view} needs {view._needs()}{finished}"


def default_selector(view: View) -> Selector:
    return Initial() if view._rule().needs_whole else Uniform()
