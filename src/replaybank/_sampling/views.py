"""What each draw becomes. Views are immutable settings, and can be shared."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from replaybank._arguments import as_list, one_of, real_number, truth_value, whole_number
from replaybank._batch import NEXT
from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import UNLIMITED, End, Random, Walker, fold
from replaybank._nested import (
    Fields,
    find_path,
    get_at,
    leaves,
    map_leaves,
    take_rows,
    with_value_at,
)
from replaybank._sampling.rows import Copies, Read, RowOptions, Rows, require_free
from replaybank._sampling.selectors import Rule
from replaybank._store.placement import Placement, copy_with
from replaybank._store.reading import Reader
from replaybank._store.schema import is_reserved
from replaybank._store.store import Store

_TERMINATIONS = (End.TERMINATED, End.TERMINATED_NEXT_UNKNOWN)


class View(ABC):
    """The protocol of views: a frozen dataclass with these methods."""

    @property
    def _ragged(self) -> bool:
        """Whether the time axis varies in length from batch to batch."""
        return False

    def _layout(self) -> dict[str, Any]:
        """The settings in which the sources of a Mix must agree; a missing one counts as None."""
        return {}

    def _check(self, options: RowOptions) -> None:  # noqa: B027
        """Raise if it cannot combine with these options, or with the fields stored so far."""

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
        chunk: `action` is `(batch, n_step, ...)`, with zeros after the `k` steps taken, which
            `chunk_mask` marks.
        fold: extra fields or annotations to discount and sum like the reward.
        next_fields: extra fields or annotations to give as `batch.next.NAME`, of the step that
            starts at `next_obs`. Zeros and eligibility are as for `next_action`.
        timeouts: with "terminate", truncations count as terminations.
    """

    n_step: int = 1
    gamma: float | None = None
    next_action: bool = False
    one_step: bool = False
    require_next: bool = True
    chunk: bool = False
    fold: Collection[str] = ()
    next_fields: Collection[str] = ()
    timeouts: Literal["bootstrap", "terminate"] = "bootstrap"

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_step", whole_number("n_step", self.n_step))
        if self.gamma is not None:
            object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))
        elif self.n_step > 1:
            raise InputError(f"n_step={self.n_step} needs gamma, to discount the rewards it sums")
        for name in ("next_action", "one_step", "require_next", "chunk"):
            object.__setattr__(self, name, truth_value(name, getattr(self, name)))
        for name in ("fold", "next_fields"):
            object.__setattr__(self, name, _extra_names(name, getattr(self, name)))
        one_of("timeouts", self.timeouts, ("bootstrap", "terminate"))

    def _rule(self) -> Rule:
        waits = self.n_step if self.next_action or self.next_fields else 0
        if self.timeouts == "terminate":
            return Rule({End.OPEN: waits})
        if waits:
            return Rule({End.OPEN: waits, End.TRUNCATED: waits, End.TRUNCATED_NEXT_UNKNOWN: 1})
        return Rule({End.TRUNCATED_NEXT_UNKNOWN: int(self.require_next)})

    def _needs(self) -> str:
        if self.next_action or self.next_fields:
            wanted = "next action is" if self.next_action else "next fields are"
            return f"a step whose {wanted} known, or whose episode terminates in its window"
        return "a step whose next_obs is known (require_next=False draws the others too)"

    def _layout(self) -> dict[str, Any]:
        return {"chunk length": self.n_step if self.chunk else None, "fold": self.fold or None}

    def _check(self, options: RowOptions) -> None:
        if not (self.chunk or self.fold or self.next_fields):
            return
        store, options = options.store, self._with_folded(options)
        if self.chunk:
            require_free(options, "chunk_mask", by="chunk=True")
        if self.next_fields:
            require_free(options, "next", by="next_fields=")
        for name in (*self.fold, *self.next_fields):
            if name in store.labels:
                raise InputError(
                    f"{name!r} is a label, the same in every step of an episode, so fold= and "
                    "next_fields= do not take it; ask for it with fields="
                )
        for name in self.fold:
            if any(f"{camera}.".startswith(f"{name}.") for camera in store.cameras or ()):
                raise InputError(f"fold= cannot sum {name!r}, whose frames stay in their files")

    def _rows(self, options: RowOptions) -> Rows:
        if self.chunk or self.fold or self.next_fields or self.timeouts == "terminate":
            self._check(options)
            return _WindowRows(self, self._with_folded(options)).planned()
        return TransitionRows(self, options).planned()

    def _with_folded(self, options: RowOptions) -> RowOptions:
        fields = options.fields
        return options if fields is None else replace(options, fields=(*fields, *self.fold))


def _extra_names(option: str, given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else as_list(given)
    if names is None or not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"{option} must be a list of field names, not {given!r}")
    for name in names:
        if name == "*" or is_reserved(name.partition(".")[0]):
            raise InputError(
                f"{option} takes extra fields and annotations by name, not {name!r}. The reward is "
                "always folded; for actions there are chunk=True and next_action=True"
            )
    return tuple(sorted(set(map(str, names))))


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
        actions = [name for name in names if view.chunk and name.partition(".")[0] == "action"]
        self._actions = store.reader(actions) if actions else None
        self._next = store.reader(view.next_fields)
        apart = [*actions, "reward"] if self._direct else actions
        reader = store.reader([name for name in names if name not in apart], view.next_action)
        super().__init__(options, reader, looks_ahead=bool(view.next_fields))
        next_obs = [name for name in names if name.partition(".")[0] == "next_obs"]
        self._one_step = store.reader((*next_obs, "terminated", "reward"))

    def placing(self, into: Placement) -> Rows:
        one_step = self._one_step.placing(into.within("one_step"))
        return copy_with(self, reader=self.reader.placing(into), _one_step=one_step).planned()

    def walker(self) -> Walker | None:
        if not self._direct:
            return None
        view, parts = self.view, [(self.reader.fetch, 0)]
        if self._actions:
            parts.append((self._actions.fetch, view.n_step))
        if view.next_fields:
            parts.append((functools.partial(_as_next, self.store, self._next), 0))
        mask = "chunk_mask" if view.chunk else None
        return self.store.walker(view.n_step, self._gamma, parts, mask, None)

    def fetch(self, ids: Ids, random: Random) -> Any:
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


class _WindowRows(TransitionRows):
    """Transitions with `chunk`, `fold`, `next_fields` or `timeouts`, which need the steps between.

    A place is a step's id, or its index among copies. A position is an index into the places.
    """

    def __init__(self, view: Transition, options: RowOptions) -> None:
        self._terminates = view.timeouts == "terminate"
        super().__init__(view, options, fuse=not (view.fold or self._terminates))
        store = options.store
        self._summed = store.reader(view.fold)
        self._paths = [find_path(self._summed.specs, name) or () for name in view.fold]
        self._ends = store.reader(("terminated", "truncated"))
        self.unfinished |= bool(self._next.unfinished or self._next.cameras)

    def fetch(self, ids: Ids, random: Random) -> Any:
        view = self.view
        bounds, places, rewards, stops = self.store.windows(ids, view.n_step, not self._terminates)
        if self.copier:
            copies = self.copier.fetch(ids, places, random, bounds)
            copies.following = self._stored_next(places) if view.next_fields else None
            return copies
        if self.override:
            self.override(rewards, places)
        return self._assembled(bounds, places, rewards, stops, _fetch, self._stored_next)

    def finish(self, fetched: Any) -> Fields:
        fields = super().finish(fetched)
        for rows in (fields, fields.get("one_step", {})):
            if NEXT in rows:
                rows[NEXT] = self._next.finish(rows[NEXT])
        return fields

    def assemble_copies(self, copies: Copies) -> Fields:
        steps = copies.steps

        def next_of(lasts: Ids) -> Fields:
            fields: Fields = take_rows(self._next.specs, copies.following, lasts)
            for leaf in leaves(fields):  # another goal may end the episode sooner
                leaf[steps["terminated"][lasts]] = 0
            return fields

        assert copies.bounds is not None
        rewards = np.ascontiguousarray(steps["reward"])
        stops = steps["terminated"] | ~steps["next_known"]
        return self._assembled(copies.bounds, copies.places, rewards, stops, copies.read, next_of)

    def _assembled(
        self,
        bounds: Ids,
        places: Ids,
        rewards: np.ndarray,
        stops: np.ndarray,
        read: Read,
        next_of: Callable[[Ids], Fields],
    ) -> Fields:
        view, starts = self.view, bounds[:-1]
        positions = np.where(places < 0, -1, np.arange(len(places)))

        def rows(reader: Reader, most: int) -> tuple[Fields, Ids]:
            ends, reward, discount = fold(bounds, positions, rewards, stops, self._gamma, most)
            lasts = places.take(ends)
            fields = read(reader, places.take(starts), lasts)
            if "reward" in fields:
                fields["reward"] = reward
            if view.gamma is not None:
                fields["discount"] = discount
            if self._terminates:
                flags = read(self._ends, lasts, lasts)
                ended = flags["terminated"] | flags["truncated"]
                discount[ended] = 0
                recast = {"terminated": ended, "truncated": np.zeros_like(ended)}
                fields.update({name: recast[name] for name in recast.keys() & fields.keys()})
            if view.fold:
                sums = self._sums(places, starts, ends - starts + 1, read)
                for path in self._paths:
                    fields = with_value_at(fields, path, get_at(sums, path))
            if view.next_fields:
                fields[NEXT] = next_of(lasts)
            return fields, ends

        fields, ends = rows(self.reader, view.n_step)
        if view.one_step:
            fields["one_step"] = rows(self._one_step, 1)[0]
        if view.chunk:
            window = starts[:, None] + np.arange(view.n_step)
            steps = np.where(window <= ends[:, None], places.take(window, mode="clip"), -1)
            if self._actions:
                fields.update(read(self._actions, steps, steps))
            fields["chunk_mask"] = steps >= 0
        return fields

    def _sums(self, places: Ids, starts: Ids, taken: Ids, read: Read) -> Fields:
        """The folded fields of the `taken` steps from each start, summed in double precision."""
        firsts = taken.cumsum() - taken
        times = np.arange(taken.sum()) - firsts.repeat(taken)
        steps = places.take(starts.repeat(taken) + times)
        discounts = (self._gamma ** np.arange(taken.max(initial=0))).take(times)

        def summed(values: np.ndarray) -> np.ndarray:
            terms = values * discounts.reshape(-1, *[1] * (values.ndim - 1))
            is_wide = values.dtype.kind == "c" or values.dtype == np.float64
            return np.add.reduceat(terms, firsts).astype(values.dtype if is_wide else np.float32)

        sums: Fields = map_leaves(summed, read(self._summed, steps, steps))
        return sums

    def _stored_next(self, ids: Ids) -> Fields:
        fields: Fields = _as_next(self.store, self._next, ids, ids)[NEXT]
        return fields


def _as_next(store: Store, reader: Reader, firsts: Ids, lasts: Ids) -> Fields:
    """`batch.next`: the reader's fields of the steps that follow the last ones."""
    successors = store.follow(lasts, 2)[:, 1].copy()
    return {NEXT: reader.fetch(successors, successors)}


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
        next_action: add the action after each step (zeros after termination). A step whose next
            action is unknown counts as not available.
    """

    length: int
    burn_in: int = 0
    pad: Literal["zeros", "edge"] | None = None
    stride: int = 1
    obs_steps: int | None = None
    next_action: bool = False

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("burn_in", 0), ("stride", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        one_of("pad", self.pad, (None, "zeros", "edge"))
        object.__setattr__(self, "next_action", truth_value("next_action", self.next_action))
        if self.obs_steps is not None:
            width = self.burn_in + self.length
            object.__setattr__(
                self, "obs_steps", whole_number("obs_steps", self.obs_steps, 1, width)
            )

    def _rule(self) -> Rule:
        short = self.length - 1 if self.pad is None else 0
        tail = {end: short + (self.next_action and end not in _TERMINATIONS) for end in End}
        return Rule(tail, stride=self.stride)

    def _needs(self) -> str:
        then = ", followed by an action or a termination" if self.next_action else ""
        if self.pad is not None:
            return f"a step whose time is a multiple of {self.stride}{then}"
        return f"an episode long enough for {self.length} steps in a row{then} (or pass pad=)"

    def _rows(self, options: RowOptions) -> Rows:
        store = options.store
        flags = store.reader(["terminated"]) if self.next_action and self.pad else None

        def with_next_actions(ids: Ids, flags: Reader) -> Ids:
            followed = store.follow(ids, self.length + 1)
            steps = followed[:, :-1].copy()
            steps[(followed[:, 1:] < 0) & ~flags.fetch(steps, steps)["terminated"]] = -1
            return steps

        def steps_of(ids: Ids) -> Ids:
            ahead = with_next_actions(ids, flags) if flags else store.follow(ids, self.length)
            if self.burn_in == 0:
                return ahead
            return np.concatenate([options.timeline.preceding(ids, self.burn_in), ahead], axis=1)

        rows = SequenceRows(
            options, steps_of, self.burn_in, self.pad == "edge", self.obs_steps, self.next_action
        )
        rows.follows = 0 if self.burn_in or flags else self.length
        return rows.planned()


@dataclass(frozen=True)
class Episode(View):
    """The drawn step's whole episode, which must be finished, padded with zeros to the longest.

    Fields are as for Sequence. The default selector is `Initial()`, which draws episodes alike.

    Args:
        length: pad to this length instead, so that shapes never change. Drawing a longer episode
            raises.
    """

    length: int | None = None

    def __post_init__(self) -> None:
        if self.length is not None:
            object.__setattr__(self, "length", whole_number("length", self.length))

    @property
    def _ragged(self) -> bool:
        return self.length is None

    def _rule(self) -> Rule:
        return Rule({End.OPEN: UNLIMITED}, needs_whole=True)

    def _needs(self) -> str:
        return "a finished episode whose first step is still held"

    def _rows(self, options: RowOptions) -> Rows:
        def steps_of(ids: Ids) -> Ids:
            starts, lengths = options.store.episode_extents(ids)
            longest = int(lengths.max(initial=1))
            if self.length is not None and longest > self.length:
                raise InputError(
                    f"the episode of step {ids[lengths.argmax()]} has {longest:,} steps, more than "
                    f"{self} holds; give it a greater length, or none"
                )
            return options.store.follow(starts, self.length or longest)

        return SequenceRows(options, steps_of)


class SequenceRows(Rows):
    """Lays the steps that `steps_of` gives along a time axis, with a mask."""

    follows = 0  # the length of the rows, if each is just its drawn step and the successors

    def __init__(
        self,
        options: RowOptions,
        steps_of: Callable[[Ids], Ids],
        drawn: int = 0,
        repeats_edges: bool = False,
        obs_steps: int | None = None,
        next_action: bool = False,
    ) -> None:
        store = options.store
        names = options.step_names("next_known")
        super().__init__(options, store.reader(names, next_action), drawn)
        self._steps_of, self._repeats_edges, self._obs_steps = steps_of, repeats_edges, obs_steps
        short = [name for name in names if obs_steps and name.split(".")[0] in ("obs", "next_obs")]
        self._short = store.reader(short) if short else None
        self._full = store.reader((name for name in names if name not in short), next_action)

    def placing(self, into: Placement) -> Rows:
        full, short = self._full.placing(into), self._short and self._short.placing(into)
        return copy_with(self, reader=self.reader.placing(into), _full=full, _short=short).planned()

    def walker(self) -> Walker | None:
        if not self.follows or self.copier or self.override or self._repeats_edges:
            return None
        parts = [(self._short.fetch, self._obs_steps or 0)] if self._short else []
        parts.append((self._full.fetch, self.follows))
        return self.store.walker(self.follows, None, parts, "mask", "step_id")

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
