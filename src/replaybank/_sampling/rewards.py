"""A sampler's `reward=`: a constant, the name of a field, or a function of steps."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from replaybank._arguments import real_number
from replaybank._batch import Batch
from replaybank._casting import Ids, as_numbers, as_rewards
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import leaves
from replaybank._store.store import Store

Reward: TypeAlias = float | str | Callable[[Batch], Any]
Override: TypeAlias = Callable[[np.ndarray, Ids], None]

_LARGEST = float(np.finfo(np.float32).max)


def checked_reward(reward: Any) -> Reward | None:
    if reward is None or isinstance(reward, str) or callable(reward):
        checked: Reward | None = reward
        return checked
    try:
        return real_number("reward", reward, -_LARGEST, _LARGEST)
    except InputTypeError:
        raise InputTypeError(
            f"reward must be a number, a field's name or a function, not {type(reward).__name__}"
        ) from None


def scalar_field(store: Store, name: str, role: str) -> Callable[[Ids], np.ndarray]:
    """A function that reads a field with one number a step. It needs the lock."""
    reader = store.reader([name])

    def read(ids: Ids) -> np.ndarray:
        found = leaves(reader.finish(reader.fetch(ids, ids)))
        if len(found) != 1 or found[0].shape not in (ids.shape, (*ids.shape, 1)):
            raise InputError(f"{role}={name!r} must name a field with one number for each step")
        return as_numbers(name, found[0]).reshape(ids.shape)

    return read


def reward_override(store: Store, reward: Reward | None) -> Override | None:
    """A function that sets the rewards of ids in place, if `reward` is a constant or a field."""
    if reward is None or callable(reward):
        return None
    if not isinstance(reward, str):
        return lambda rewards, _: rewards.fill(reward)
    read = scalar_field(store, reward, "reward")

    def override(rewards: np.ndarray, ids: Ids) -> None:
        rewards[...] = as_rewards(f"the reward field {reward!r}", read(ids))

    return override
