"""cpprb. Its n-step returns are folded when written, for one stream, so they are not compared."""

from typing import Any

import numpy as np
from cpprb import PrioritizedReplayBuffer, ReplayBuffer

from benchmarks import atari
from benchmarks.steps import ACTIONS, BATCH, ERRORS, HELD, OBS, Steps
from benchmarks.timing import Adds, Draws

NAME = "cpprb"
_FIELDS = {
    "obs": {"shape": OBS},
    "action": {"shape": ACTIONS},
    "reward": {},
    "next_obs": {"shape": OBS},
    "terminated": {"dtype": np.bool_},
}


def keywords(steps: Steps) -> dict[str, np.ndarray]:
    return {name: getattr(steps, name) for name in _FIELDS}


def filled(steps: Steps, kind: Any = ReplayBuffer, capacity: int = HELD) -> Any:
    buffer = kind(capacity, _FIELDS)
    buffer.add(**{name: rows[-capacity:] for name, rows in keywords(steps.flat()).items()})
    return buffer


def adds(buffer: Any, steps: Steps) -> Adds:
    return Adds(buffer.add, map(keywords, steps.feed()))


def add(steps: Steps) -> Adds:
    return adds(filled(steps), steps)


def uniform(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return [Draws(lambda: buffer.sample(BATCH), adds(buffer, steps))]


def prioritized(steps: Steps) -> list[Draws]:
    buffer = filled(steps, PrioritizedReplayBuffer)

    def draw() -> None:
        buffer.update_priorities(buffer.sample(BATCH)["indexes"], ERRORS)

    return [Draws(draw, adds(buffer, steps))]


def pixels(game: str) -> list[Draws]:
    """It can only share frames that are stacked on the last axis."""
    fields = {
        "obs": {"shape": (84, 84, 4), "dtype": np.uint8},
        "action": {"dtype": np.int64},
        "reward": {},
        "terminated": {"dtype": np.bool_},
    }
    buffer = ReplayBuffer(atari.HELD, fields, next_of="obs", stack_compress="obs")

    def add(*values: np.ndarray) -> None:
        step = Steps(*values)
        stacks = {name: np.moveaxis(getattr(step, name), -3, -1) for name in ("obs", "next_obs")}
        buffer.add(**{**keywords(step), **stacks})
        if np.any(step.terminated):
            buffer.on_episode_end()

    for episode in atari.episodes(game, atari.HELD):
        add(*episode)
    return [Draws(lambda: buffer.sample(atari.BATCH), Adds(add, atari.one_episode(game)))]
