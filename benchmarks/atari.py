"""Real frames from ale-py, under random play, preprocessed and stacked by Gymnasium."""

import functools
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.steps import Steps

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest")
PLAYED, HELD, BATCH = 10_000, 100_000, 32
SPACES = (spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18))


@functools.cache
def played(game: str) -> list[np.ndarray]:
    """Whole episodes of at least PLAYED steps in all, each as its T + 1 stacks."""
    gym.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    frames = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env = gym.wrappers.FrameStackObservation(frames, 4)
    env.action_space.seed(0)
    episodes: list[np.ndarray] = []
    while sum(len(episode) - 1 for episode in episodes) < PLAYED:
        stacks, ended = [env.reset(seed=len(episodes))[0]], False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            stacks.append(obs)
            ended = terminated or truncated
        episodes.append(np.array(stacks))
    return episodes


def episodes(game: str, count: int) -> Iterator[Steps]:
    """The played episodes, over and over until there are `count` steps. No buffer can gain from
    the repeats, as none compares one episode with another."""
    while True:
        for stacks in played(game):
            length = len(stacks) - 1
            last, zeros = np.arange(length) == length - 1, np.zeros(length, np.float32)
            yield Steps(stacks[:-1], zeros.astype(np.int64), zeros, stacks[1:], last, last & False)
            if (count := count - length) <= 0:
                return


def one_episode(game: str) -> list[Any]:
    return list(next(episodes(game, 1)).by_time())
