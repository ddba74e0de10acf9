"""The goal-conditioned steps of the hindsight workload."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.steps import HELD, Steps

EPISODE, ACTIONS = 50, 4
WIDTHS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
SPACES = (
    spaces.Dict({key: spaces.Box(-np.inf, np.inf, (width,)) for key, width in WIDTHS.items()}),
    spaces.Box(-1, 1, (ACTIONS,)),
)


def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goal_steps(streams: int, count: int = HELD) -> Iterator[Steps]:
    """A time step at a time, for whole episodes."""
    rng = np.random.default_rng(0)
    reward, no = -np.ones(streams, np.float32), np.zeros(streams, bool)
    for _ in range(-(-count // (EPISODE * streams))):
        seen = {key: rng.random((EPISODE + 1, streams, n), np.float32) for key, n in WIDTHS.items()}
        obs = [{key: values[t] for key, values in seen.items()} for t in range(EPISODE + 1)]
        for t, action in enumerate(rng.random((EPISODE, streams, ACTIONS), np.float32)):
            yield Steps(obs[t], action, reward, obs[t + 1], no, no | (t == EPISODE - 1))
