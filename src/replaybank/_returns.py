"""Returns and advantages of a buffer's steps."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from replaybank._arguments import instance_of, real_number
from replaybank._batch import Batch
from replaybank._callbacks import finite_numbers
from replaybank._casting import FLOAT32, Ids, as_numbers, as_rewards, as_row_ids, cast, one_per_row
from replaybank._errors import InputError, InputTypeError, memory_advice
from replaybank._sampling.rewards import Reward, checked_reward, reward_override
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.reading import field_names
from replaybank._store.store import Store

Value: TypeAlias = Callable[..., Any] | tuple[Any, Any]

_KNOWN_AFTER_THE_END = ("episode", "stream", "t")  # beside the labels


@memory_advice("work on a subset of the episodes at a time")
def returns(
    buffer: Buffer,
    gamma: float,
    *,
    value: Value | None = None,
    reward: Reward | None = None,
    ids: Any = None,
    fields: Iterable[str] | None = None,
) -> np.ndarray:
    """Each step's discounted return, as float32 aligned with `ids`.

    Args:
        value: a function of a batch of observations, or a pair of arrays `(v, next_v)` aligned with
            `ids`. It bootstraps truncated and open episodes, and is itself the return of a
            truncated step whose successor is unknown. Without it, returns sum what was seen.
        reward: replaces the stored reward, as in Sampler.
        ids: held steps, in any order; by default `buffer.ids`. With a pair of arrays, a step whose
            successor is not among them bootstraps from its `next_v`.
        fields: labels or other fields that `value` gets as keyword arguments, and `reward` in its
            Batch. They are those of the step that starts at each observation. No step starts at
            an episode's last one, so only labels, `episode`, `stream` and `t` can bootstrap it.

    Examples:
        >>> buffer = Buffer(10)
        >>> _ = buffer.extend([0, 1], [0, 0], [1, 2], [1, 2], [False, False], [False, True])
        >>> returns(buffer, 0.5), returns(buffer, 0.5, value=lambda obs: 4.0 * obs)
        (array([2., 2.], dtype=float32), array([4., 6.], dtype=float32))
    """
    return _targets(buffer, gamma, None, value, reward, ids, fields)


@memory_advice("work on a subset of the episodes at a time")
def advantages(
    buffer: Buffer,
    value: Value,
    gamma: float,
    lam: float,
    *,
    reward: Reward | None = None,
    ids: Any = None,
    fields: Iterable[str] | None = None,
) -> np.ndarray:
    """Generalised advantage estimates, as float32 aligned with `ids`.

    `value`, `reward`, `ids` and `fields` are as for `returns`. A truncated step whose successor is
    unknown gets 0.
    """
    if value is None:
        raise InputTypeError("advantages need a value: a function, or a pair of arrays (v, next_v)")
    return _targets(buffer, gamma, real_number("lam", lam, 0, 1), value, reward, ids, fields)


def _targets(
    buffer: Buffer, gamma: float, lam: float | None, value: Any, reward: Any, ids: Any, fields: Any
) -> np.ndarray:
    """Returns, or with `lam` advantages. Steps that are added meanwhile are left out."""
    instance_of("buffer", buffer, Buffer)
    store, gamma, reward = (
        store_of(buffer),
        real_number("gamma", gamma, 0, 1),
        checked_reward(reward),
    )
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair or value is None or callable(value)):
        raise InputTypeError("value must be a function, or a pair of arrays (v, next_v)")
    names = field_names(fields) or ()
    if names and not (callable(value) or callable(reward)):
        raise InputError("fields= are for a value or reward function, but there is none")
    with store.lock:
        if ids is None:
            if is_pair:
                cure = "pass their steps' ids=, or give a function as value"
                store.alignment.require("(v, next_v)", tuple(value), store.size, cure, pair=True)
            scan = _Scan(store, names, store.first_id)
        else:
            store.alignment.require_same_history(ids)
            store.require_held(ids := as_row_ids(ids).copy())
            # Other episodes need not have the fields.
            only = ids if is_pair else _with_successors(store, ids) if names else None
            scan = _Scan(store, names, int(ids.min(initial=store.next_id)), only)
        listing = store.note_listing() if ids is None or store.are_all_held(ids) else None
        if listing:
            listing.from_values = is_pair
        lasts = scan.bootstrapped() if callable(value) else None
    values = next_values = None
    if is_pair:
        values, next_values = scan.placed("v", value[0], ids), scan.placed("next_v", value[1], ids)
    elif lasts is not None:
        # Inside an episode a step's next value is its successor's, so few need their own.
        values = next_values = scan.evaluated(value, "next_obs", lasts)
        if lam is not None:
            values = scan.evaluated(value, "obs", scan.ids())
    out = scan.run(gamma, scan.rewards(reward), (values, next_values), lam, not is_pair)
    out = out if ids is None else out[ids - scan.first]
    if not np.isfinite(out).all():
        last = (scan.ids() if ids is None else ids)[~np.isfinite(out)].max()
        raise InputError(f"the target of step {last} is not finite; check its value and reward")
    if listing:
        store.alignment.mark(out, listing)
    return out


def _with_successors(store: Store, ids: Ids) -> Ids:
    """These steps, and all the later ones of their episodes. It needs the lock."""
    ids = np.sort(ids)
    _, earliest = np.unique(store.episode_extents(ids)[0], return_index=True)
    return store.episode_ids(ids[earliest]) if len(ids) else ids


class _Scan:
    """The steps from `first` on that are held when it is made, or `only` those among them.

    `names` are the fields for the callbacks.
    """

    def __init__(
        self, store: Store, names: tuple[str, ...], first: int, only: Ids | None = None
    ) -> None:
        self._store, self._history, self.first = store, store.history, first
        self._names = tuple(store.reader(names).specs) if store.size else ()
        self._count, self._included = store.next_id - first, None
        if only is not None:
            self._included = np.zeros(self._count, bool)
            self._included[only - first] = True

    def ids(self) -> Ids:
        ids: Ids = np.arange(self.first, self.first + self._count, dtype=np.int64)
        return ids if self._included is None else ids[self._included]

    def bootstrapped(self) -> Ids:
        """The steps that have no successor, and are not terminated. It needs the lock."""
        ids = self.ids()
        lasts = ids[self._store.follow(ids, 2)[:, 1] < 0]
        going_on: Ids = lasts[~self._store.read(lasts, ["terminated"])["terminated"]]
        known = (*self._store.labels, *_KNOWN_AFTER_THE_END)
        if of_steps := [name for name in self._names if name not in known]:
            final = going_on[self._store.read(going_on, ["next_known"])["next_known"]]
            if len(final):
                raise InputError(
                    f"step {final[0]} bootstraps from its next_obs, but no step follows it to give "
                    f"that a {of_steps[0]!r}. Make it a label if it belongs to the whole episode, "
                    "or pass value=(v, next_v)"
                )
        return going_on

    def run(
        self, gamma: float, rewards: Any, values: Any, lam: float | None, chained: bool
    ) -> np.ndarray:
        """Store.scan. `values` is the pair for obs and next_obs."""
        store, (at_obs, at_next) = self._store, values
        with store.lock:
            self._require_held()
            return store.scan(
                self.first,
                self._count,
                gamma,
                rewards,
                at_obs,
                at_next,
                lam,
                chained,
                self._included,
            )

    def rewards(self, reward: Reward | None) -> np.ndarray | None:
        if reward is None or self._count == 0:
            return None
        rewards, ids = np.zeros(self._count, np.float32), self.ids()
        with self._store.lock:
            self._require_held()
            if override := reward_override(self._store, reward):
                override(found := rewards[: len(ids)].copy(), ids)
                rewards[ids - self.first] = found
        if callable(reward):
            for chunk in self._store.chunks(ids, self._history):
                rows = chunk["id"] - self.first
                if unread := [name for name in self._names if name not in chunk]:
                    with self._store.lock:
                        self._require_held()
                        chunk.update(self._store.read(chunk["id"], unread))
                rewards[rows] = finite_numbers("reward", reward, len(rows), Batch(chunk))
        return rewards

    def evaluated(self, value: Callable[..., Any], field: str, ids: Ids) -> np.ndarray:
        values = np.zeros(self._count, np.float32)
        for chunk in self._store.chunks(ids, self._history, [field, "next_known", *self._names]):
            rows = chunk["id"] - self.first
            keywords = {name: chunk[name] for name in self._names}
            if field == "next_obs" and "t" in keywords:  # an unknown next_obs repeats obs
                keywords["t"] = keywords["t"] + chunk["next_known"]
            function = functools.partial(value, **keywords)
            values[rows] = finite_numbers("value", function, len(rows), chunk[field])
        return values

    def placed(self, name: str, values: Any, ids: Ids | None) -> np.ndarray:
        """A caller's values of these ids, or of all, as an array with an entry for each step."""
        array = as_numbers(name, values)
        array = cast(name, array, FLOAT32) if array.dtype.kind == "f" else as_rewards(name, array)
        if ids is None:
            return one_per_row(f"{name}, aligned with buffer.ids,", array, (self._count,))
        every = np.zeros(self._count, np.float32)
        every[ids - self.first] = one_per_row(f"{name}, aligned with ids,", array, ids.shape)
        return every

    def _require_held(self) -> None:
        self._store.require_history(self._history)
        if self._count and self.first < self._store.first_id:
            raise InputError(
                "steps were evicted meanwhile; pause the writers, or pass ids= without the oldest"
            )
