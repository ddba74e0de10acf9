"""Returns and advantages for every step of a buffer."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from replaybank._arguments import instance_of, real_number
from replaybank._batch import Batch
from replaybank._callbacks import finite_numbers
from replaybank._casting import FLOAT32, Ids, as_numbers, as_rewards, cast, one_per_row
from replaybank._errors import InputError, InputTypeError, UnknownIdError
from replaybank._native import End
from replaybank._sampling.rewards import Reward, checked_reward, reward_override
from replaybank._store.buffer import Buffer, store_of

Value: TypeAlias = Callable[[Any], Any] | tuple[Any, Any]


def returns(
    buffer: Buffer, gamma: float, *, value: Value | None = None, reward: Reward | None = None
) -> np.ndarray:
    """Each step's discounted return, as float32 aligned with `buffer.ids`.

    Args:
        value: a function of a batch of observations, or a pair of arrays `(v, next_v)` aligned with
            `buffer.ids`. It bootstraps truncated and open episodes, and is itself the return of a
            truncated step whose successor is unknown. Without it, returns sum what was seen.
        reward: replaces the stored reward, as in Sampler.

    >>> buffer = Buffer(10)
    >>> _ = buffer.extend([0, 1], [0, 0], [1, 2], [1, 2], [False, False], [False, True])
    >>> returns(buffer, 0.5), returns(buffer, 0.5, value=lambda obs: 4.0 * obs)
    (array([2., 2.], dtype=float32), array([4., 6.], dtype=float32))
    """
    return _Targets(buffer).scan(gamma, None, value, reward)


def advantages(
    buffer: Buffer, value: Value, gamma: float, lam: float, *, reward: Reward | None = None
) -> np.ndarray:
    """Generalised advantage estimates, as float32 aligned with `buffer.ids`.

    `value` and `reward` are as for `returns`. A truncated step whose successor is unknown gets 0.
    """
    if value is None:
        raise InputTypeError("advantages need a value: a function, or a pair of arrays (v, next_v)")
    return _Targets(buffer).scan(gamma, real_number("lam", lam, 0, 1), value, reward)


class _Targets:
    """Returns or advantages of the steps held when it is made. Others may be added meanwhile."""

    def __init__(self, buffer: Buffer) -> None:
        instance_of("buffer", buffer, Buffer)
        self._store = store_of(buffer)
        with self._store.lock:
            self._first, self._count = self._store.list_from(), self._store.size
            self._episodes = self._store.episode_table()

    def scan(self, gamma: float, lam: float | None, value: Value | None, reward: Any) -> np.ndarray:
        gamma = real_number("gamma", gamma, 0, 1)
        rewards = self._rewards(checked_reward(reward))
        values, next_values = self._values(value, every_step=lam is not None)
        first, count, chained = self._first, self._count, callable(value)
        try:
            out = self._store.scan(first, count, gamma, rewards, values, next_values, lam, chained)
        except UnknownIdError:
            raise InputError("steps were evicted meanwhile; pause the writers first") from None
        if not np.isfinite(out).all():
            last = self._first + np.flatnonzero(~np.isfinite(out))[-1]
            raise InputError(f"the target of step {last} is not finite; check its value and reward")
        return out

    def _ids(self) -> Ids:
        return np.arange(self._first, self._first + self._count, dtype=np.int64)

    def _rewards(self, reward: Reward | None) -> np.ndarray | None:
        if reward is None or self._count == 0:
            return None
        rewards = np.zeros(self._count, np.float32)
        if override := reward_override(self._store, reward):
            with self._store.lock:
                override(rewards, self._ids())
        elif callable(reward):
            for chunk in self._store.chunks(self._ids()):
                rows = chunk["id"] - self._first
                rewards[rows] = finite_numbers("reward", reward, len(rows), Batch(chunk))
        return rewards

    def _values(self, value: Value | None, every_step: bool) -> tuple[Any, Any]:
        if value is None:
            return None, None
        if callable(value):
            # Inside an episode a step's next value is its successor's, so few need their own.
            table = self._episodes
            goes_on = ~np.isin(table.end, (End.TERMINATED, End.TERMINATED_NEXT_UNKNOWN)) & (
                table.held > 0
            )
            at_ends = self._evaluated(value, "next_obs", np.sort(table.last_id[goes_on]))
            return self._evaluated(value, "obs", self._ids()) if every_step else at_ends, at_ends
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise InputTypeError("value must be a function, or a pair of arrays (v, next_v)")
        return self._aligned("v", value[0]), self._aligned("next_v", value[1])

    def _evaluated(self, value: Callable[[Any], Any], field: str, ids: Ids) -> np.ndarray:
        values = np.zeros(self._count, np.float32)
        for chunk in self._store.chunks(ids, [field]):
            rows = chunk["id"] - self._first
            values[rows] = finite_numbers("value", value, len(rows), chunk[field])
        return values

    def _aligned(self, name: str, values: Any) -> np.ndarray:
        array = as_numbers(name, values)
        array = cast(name, array, FLOAT32) if array.dtype.kind == "f" else as_rewards(name, array)
        return one_per_row(f"{name}, aligned with buffer.ids,", array, (self._count,))
