"""What each draw becomes. Views are immutable settings, and can be shared."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from replaybank._arguments import one_of, real_number, truth_value, whole_number
from replaybank._casting import Ids
from replaybank._errors import InputError
from replaybank._native import UNLIMITED, End, Random, fold
from replaybank._nested import Fields
from replaybank._sampling.rows import Copies, Read, RowOptions, Rows
from replaybank._sampling.selectors import Rule
from replaybank._store.placement import Placement, copy_with
from replaybank._store.reading import Reader


class View(ABC):
    """The protocol of views: a frozen dataclass with these methods."""

    _ragged: ClassVar[bool] = False  # whether the time axis varies in length from batch to batch

    @abstractmethod
    def _rule(self) -> Rule:
        """The steps that this view can serve."""

    @abstractmethod
    def _needs(self) -> str:
        """The same in words, to follow "it needs"."""

    @abstractmethod
    def _rows(self, options: RowOptions) -> Rows:
        """What makes its rows from the store's present fields."""


@dataclass(frozen=True)
class Transition(View):
    """The drawn step and up to `n_step - 1` successors, folded into one row.

    A window stops early at its episode's end or its stream's newest step. For the `k` steps taken,
    `reward` is their discounted sum, and `next_obs` and the flags are the last one's. With `gamma`,
    `discount` is `gamma ** k`, or 0 if terminated, so a target is always
    `batch.reward + batch.discount * value(batch.next_obs)`.

    Args:
        next_action: add the action taken at `next_obs` (zeros after termination), and draw only
            steps where it is known.
        one_step: add `batch.one_step`, with the 1-step reward, next_obs, terminated and discount.
        require_next: if false, also draw steps whose successor is unknown. Their `next_known` is
            false and their `discount` is 0.
    """

    n_step: int = 1
    gamma: float | None = None
    next_action: bool = False
    one_step: bool = False
    require_next: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_step", whole_number("n_step", self.n_step))
        if self.gamma is not None:
            object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))
        elif self.n_step > 1:
            raise InputError(f"n_step={self.n_step} needs gamma, to discount the rewards it sums")
        for name in ("next_action", "one_step", "require_next"):
            object.__setattr__(self, name, truth_value(name, getattr(self, name)))

    def _rule(self) -> Rule:
        if self.next_action:
            waits = {End.OPEN: self.n_step, End.TRUNCATED: self.n_step}
            return Rule({**waits, End.TRUNCATED_NEXT_UNKNOWN: 1})
        return Rule({End.TRUNCATED_NEXT_UNKNOWN: int(self.require_next)})

    def _needs(self) -> str:
        if self.next_action:
            return "a step whose next action is known, or whose episode terminates in its window"
        return "a step whose next_obs is known (require_next=False draws the others too)"

    def _rows(self, options: RowOptions) -> Rows:
        return TransitionRows(self, options)


class TransitionRows(Rows):
    """Folds each window into a row, and gathers only its first and last step."""

    def __init__(self, view: Transition, options: RowOptions, fuse: bool = True) -> None:
        store, self.view = options.store, view
        names = options.names if view.require_next else (*options.names, "next_known")
        self._folds = view.gamma is not None or view.one_step
        self._gamma = 1.0 if view.gamma is None else view.gamma
        # Stored rewards are folded as they are followed, if nothing else needs them.
        self._fused = fuse and options.reward is None and options.goals is None
        self._direct = self._fused and self._folds and not view.one_step and "reward" in names
        kept = [name for name in names if not (self._direct and name == "reward")]
        super().__init__(options, store.reader(kept, view.next_action))
        next_obs = [name for name in names if name.partition(".")[0] == "next_obs"]
        self._one_step = store.reader((*next_obs, "terminated", "reward"))

    def placing(self, into: Placement) -> Rows:
        one_step = self._one_step.placing(into.within("one_step"))
        return copy_with(self, reader=self.reader.placing(into), _one_step=one_step)

    def fetch(self, ids: Ids, random: Random) -> Any:
        if self._direct:
            lasts, reward, discount = self.store.fold(ids, self._gamma, self.view.n_step)
            fields = self.reader.fetch(ids, lasts)
            fields["reward"], fields["discount"] = reward, discount
            return fields
        if not self._folds:
            if self.copier:
                return self.copier.fetch(ids, ids, random)
            fields = self.reader.fetch(ids, ids)
            if self.override and "reward" in fields:
                self.override(fields["reward"], ids)
            return fields
        if self._fused:
            return self._folded(ids, functools.partial(self.store.fold, ids), _fetch)
        bounds, step_ids, rewards, stops = self.store.windows(ids, self.view.n_step, True)
        if self.copier:
            return self.copier.fetch(ids, step_ids, random, bounds)
        if self.override:
            self.override(rewards, step_ids)
        return self.fold_rows(bounds, step_ids, rewards, stops, _fetch)

    def steps_of(self, ids: Ids) -> Ids:
        return ids

    def assemble(self, step_ids: Ids, places: Ids, read: Read) -> Fields:
        return read(self.reader, places, places)

    def assemble_copies(self, copies: Copies) -> Fields:
        if copies.bounds is None:
            return super().assemble_copies(copies)
        steps = copies.steps
        rewards = np.ascontiguousarray(steps["reward"])
        stops = steps["terminated"] | ~steps["next_known"]
        return self.fold_rows(copies.bounds, copies.places, rewards, stops, copies.read)

    def fold_rows(
        self, bounds: Ids, places: Ids, rewards: np.ndarray, stops: np.ndarray, read: Read
    ) -> Fields:
        """The rows of windows that are laid end to end, as from `Store.windows`."""
        windows = functools.partial(fold, bounds, places, rewards, stops)
        return self._folded(places.take(bounds[:-1]), windows, read)

    def _folded(self, firsts: Ids, windows: Callable[[float, int], Any], read: Read) -> Fields:
        def rows(reader: Reader, most: int) -> Fields:
            lasts, reward, discount = windows(self._gamma, most)
            fields = read(reader, firsts, lasts)
            if "reward" in fields:
                fields["reward"] = reward
            if self.view.gamma is not None:
                fields["discount"] = discount
            return fields

        fields = rows(self.reader, self.view.n_step)
        if self.view.one_step:
            fields["one_step"] = rows(self._one_step, 1)
        return fields


def _fetch(reader: Reader, firsts: Ids, lasts: Ids) -> Fields:
    return reader.fetch(firsts, lasts)


@dataclass(frozen=True)
class Sequence(View):
    """`burn_in` steps before the drawn one, then `length` steps starting with it.

    Fields are `(batch, time, ...)`. `mask` is true for real steps, burn-in included, and `step_id`
    is -1 for padding.

    Args:
        pad: None draws only steps with `length` steps available; "zeros" and "edge" draw all and
            pad. Missing burn-in is always padded, with zeros unless `pad` is "edge".
        stride: only every `stride`-th step of an episode starts a window.
        obs_steps: gather `obs` and `next_obs` for only this many leading time steps.
    """

    length: int
    burn_in: int = 0
    pad: Literal["zeros", "edge"] | None = None
    stride: int = 1
    obs_steps: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("burn_in", 0), ("stride", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        one_of("pad", self.pad, (None, "zeros", "edge"))
        if self.obs_steps is not None:
            width = self.burn_in + self.length
            object.__setattr__(
                self, "obs_steps", whole_number("obs_steps", self.obs_steps, 1, width)
            )

    def _rule(self) -> Rule:
        short = self.length - 1 if self.pad is None else 0
        return Rule(dict.fromkeys(End, short), stride=self.stride)

    def _needs(self) -> str:
        if self.pad is not None:
            return f"a step whose time is a multiple of {self.stride}"
        return f"an episode long enough for {self.length} steps in a row (or pass pad=)"

    def _rows(self, options: RowOptions) -> Rows:
        def steps_of(ids: Ids) -> Ids:
            ahead = options.store.follow(ids, self.length)
            if self.burn_in == 0:
                return ahead
            return np.concatenate([options.timeline.preceding(ids, self.burn_in), ahead], axis=1)

        return SequenceRows(options, steps_of, self.burn_in, self.pad == "edge", self.obs_steps)


@dataclass(frozen=True)
class Episode(View):
    """The drawn step's whole episode, which must be finished, padded with zeros to the longest.

    Fields are as for Sequence. The default selector is `Initial()`, which draws episodes alike.
    """

    _ragged = True

    def _rule(self) -> Rule:
        return Rule({End.OPEN: UNLIMITED}, needs_whole=True)

    def _needs(self) -> str:
        return "a finished episode whose first step is still held"

    def _rows(self, options: RowOptions) -> Rows:
        def steps_of(ids: Ids) -> Ids:
            starts, lengths = options.store.episode_extents(ids)
            return options.store.follow(starts, int(lengths.max(initial=1)))

        return SequenceRows(options, steps_of)


class SequenceRows(Rows):
    """Lays the steps that `steps_of` gives along a time axis, with a mask."""

    def __init__(
        self,
        options: RowOptions,
        steps_of: Callable[[Ids], Ids],
        drawn: int = 0,
        repeats_edges: bool = False,
        obs_steps: int | None = None,
    ) -> None:
        store = options.store
        names = options.step_names("next_known")
        super().__init__(options, store.reader(names), drawn)
        self._steps_of, self._repeats_edges, self._obs_steps = steps_of, repeats_edges, obs_steps
        short = [name for name in names if obs_steps and name.split(".")[0] in ("obs", "next_obs")]
        self._short = store.reader(short) if short else None
        self._full = store.reader(name for name in names if name not in short)
        self._plain = not (self.copier or self.override or short or repeats_edges)

    def placing(self, into: Placement) -> Rows:
        full, short = self._full.placing(into), self._short and self._short.placing(into)
        return copy_with(self, reader=self.reader.placing(into), _full=full, _short=short)

    def fetch(self, ids: Ids, random: Random) -> Any:
        if not self._plain:
            return super().fetch(ids, random)
        step_ids = self._steps_of(ids)
        fields = self._full.fetch(step_ids, step_ids)
        fields["mask"], fields["step_id"] = step_ids >= 0, step_ids
        return fields

    def steps_of(self, ids: Ids) -> Ids:
        return self._steps_of(ids)

    def assemble(self, step_ids: Ids, places: Ids, read: Read) -> Fields:
        if self._repeats_edges:
            places = _with_edges(places)
        fields = read(self._full, places, places)
        if self._short:
            leading = places[:, : self._obs_steps].copy()
            fields = {**read(self._short, leading, leading), **fields}
        fields["mask"], fields["step_id"] = step_ids >= 0, step_ids
        return fields


def _with_edges(places: Ids) -> Ids:
    """Padding replaced by the nearest real step. Along a row, real entries only increase."""
    places = np.maximum.accumulate(places, axis=1)
    first = np.where(places < 0, places[:, -1:], places).min(axis=1, keepdims=True)
    filled: Ids = np.maximum(places, first)
    return filled
