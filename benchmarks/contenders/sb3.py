"""Stable-Baselines3. It has neither priorities nor a mix."""

from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from benchmarks.steps import BATCH, GAMMA, HELD, SPACES, Steps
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
    return [Draws(lambda: buffer.sample(BATCH), feed, tensors=True)]


def uniform(steps: Steps) -> list[Draws]:
    return _draws(filled(steps), steps)


def three_step(steps: Steps) -> list[Draws]:
    return _draws(filled(steps, NStepReplayBuffer, n_steps=3, gamma=GAMMA), steps)
