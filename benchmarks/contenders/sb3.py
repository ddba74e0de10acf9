"""Stable-Baselines3. It has neither priorities nor a mix."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer, RolloutBuffer

from benchmarks import atari, goals
from benchmarks.steps import BATCH, GAMMA, HELD, LAMBDA, SPACES, Steps
from benchmarks.timing import Adds, Draws

NAME = "Stable-Baselines3"


def arguments(step: Steps) -> tuple[Any, ...]:
    infos = [{"TimeLimit.truncated": flag} for flag in step.truncated.tolist()]
    return step.obs, step.next_obs, step.action, step.reward, step.truncated, infos


def filled(steps: Steps, kind: type[ReplayBuffer] = ReplayBuffer, **options: Any) -> ReplayBuffer:
    buffer = kind(HELD, *SPACES, device="cpu", n_envs=steps.streams, **options)
    for step in steps.by_time():
        buffer.add(*arguments(step))
    return buffer


def add(steps: Steps) -> Adds:
    return Adds(filled(steps).add, map(arguments, steps.feed()))


def _draws(buffer: ReplayBuffer, steps: Steps) -> list[Draws]:
    feed = Adds(buffer.add, map(arguments, steps.feed()))
    return [Draws(lambda: buffer.sample(BATCH), feed, converts="to_torch")]


def uniform(steps: Steps) -> list[Draws]:
    return _draws(filled(steps), steps)


def three_step(steps: Steps) -> list[Draws]:
    return _draws(filled(steps, NStepReplayBuffer, n_steps=3, gamma=GAMMA), steps)


class _GoalEnv:
    """All that HerReplayBuffer asks of its environment."""

    def env_method(self, name: str, *values: Any, indices: Any) -> list[Any]:
        return [goals.compute_reward(*values)]


def hindsight(steps: Steps) -> list[Draws]:
    buffer = HerReplayBuffer(HELD, *goals.SPACES, _GoalEnv(), "cpu", steps.streams)
    for step in goals.goal_steps(steps.streams):
        buffer.add(*arguments(step))
    feed = Adds(buffer.add, map(arguments, goals.goal_steps(steps.streams, 1000)))
    return [Draws(lambda: buffer.sample(BATCH), feed, converts="to_torch")]


def block_advantages() -> Draws:
    """Its best case: 1,000 environments in step for 1,000 steps."""
    buffer = RolloutBuffer(1000, *SPACES, "cpu", LAMBDA, GAMMA, n_envs=1000)
    buffer.rewards[:], buffer.values[:] = np.random.default_rng(0).random((2, 1000, 1000))
    last_values, dones = torch.zeros(1000), np.zeros(1000, bool)
    return Draws(lambda: buffer.compute_returns_and_advantage(last_values, dones), lambda: None)


def pixels(game: str) -> list[Draws]:
    def one(step: Steps) -> tuple[Any, ...]:
        return arguments(Steps(*(np.asarray(value)[None] for value in step)))

    buffer = ReplayBuffer(atari.HELD, *atari.SPACES, device="cpu")
    for episode in atari.episodes(game, atari.HELD):
        for step in episode.by_time():
            buffer.add(*one(step))
    feed = Adds(buffer.add, map(one, atari.one_episode(game)))
    return [Draws(lambda: buffer.sample(atari.BATCH), feed, converts="to_torch")]
