"""The vector steps that every contender is given."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

HELD, DEMONSTRATIONS, BATCH = 1_000_000, 100_000, 256
OBS, ACTIONS, EPISODE = 17, 6, 1000
SEQUENCES, SEQUENCE = 16, 64
GAMMA, LAMBDA = 0.99, 0.95
SPACES = (spaces.Box(-np.inf, np.inf, (OBS,)), spaces.Box(-1, 1, (ACTIONS,)))
ERRORS = np.random.default_rng(1).random(BATCH, np.float32) + 0.01


class Steps(NamedTuple):
    """Axes: time, stream, value."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @property
    def streams(self) -> int:
        return self.reward.shape[1]

    def flat(self) -> "Steps":
        """One row a step, in arrival order."""
        return Steps(*(array.reshape(-1, *array.shape[2:]) for array in self))

    def by_time(self) -> Iterator["Steps"]:
        return map(Steps, *self)

    def feed(self) -> list["Steps"]:
        """One more episode for each stream, a time step at a time."""
        return list(itertools.islice(self.by_time(), EPISODE))


@functools.cache
def make_steps(count: int, streams: int, width: int = OBS) -> Steps:
    """At least `count` steps, in whole episodes."""
    rng = np.random.default_rng(0)
    episodes = -(-count // (EPISODE * streams))
    times = episodes * EPISODE
    obs = rng.standard_normal((episodes, EPISODE + 1, streams, width), np.float32)
    truncated = np.zeros((times, streams), bool)
    truncated[EPISODE - 1 :: EPISODE] = True
    return Steps(
        obs[:, :-1].reshape(times, streams, width),
        rng.random((times, streams, ACTIONS), np.float32),
        rng.random((times, streams), np.float32),
        obs[:, 1:].reshape(times, streams, width),
        np.zeros((times, streams), bool),
        truncated,
    )


def jitted_sum() -> Callable[[Any], Any]:
    """Stands in for a JAX learner: a compiled function that reads every field of a step."""
    import jax

    return jax.jit(lambda batch: sum(batch[name].sum() for name in Steps._fields))


def make_values(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """The values of obs and of next_obs."""
    return steps.obs[..., 0].copy(), steps.next_obs[..., 0].copy()
