"""Tianshou. Draws use its single-stream buffers, which are its fastest, whatever the filling."""

from typing import Any

import numpy as np
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer

from benchmarks.steps import BATCH, ERRORS, HELD, Steps
from benchmarks.timing import Adds, Draws

NAME = "Tianshou"


def _batch(steps: Steps) -> Batch:
    names = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
    return Batch(dict(zip(names, steps, strict=True)), done=steps.truncated)


def filled(steps: Steps, buffer: Any = None) -> Any:
    """Fills it in one call, as its own from_data does."""
    buffer = ReplayBuffer(HELD) if buffer is None else buffer
    buffer.set_batch(_batch(Steps(*(rows[-HELD:].copy() for rows in steps.flat()))))
    buffer._size = HELD
    return buffer


def _adds(buffer: Any, steps: Steps) -> Adds:
    return Adds(buffer.add, ((_batch(step)[0],) for step in steps.feed()))


def add(steps: Steps) -> Adds:
    if steps.streams == 1:
        return _adds(filled(steps), steps)
    buffer = VectorReplayBuffer(HELD, steps.streams)
    return Adds(buffer.add, ((_batch(step),) for step in steps.feed()))


def uniform(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return [Draws(lambda: buffer.sample(BATCH), _adds(buffer, steps))]


def prioritized(steps: Steps) -> list[Draws]:
    buffer = filled(steps, PrioritizedReplayBuffer(HELD, alpha=0.6, beta=0.4))
    buffer.init_weight(np.arange(HELD))
    return [
        Draws(lambda: buffer.update_weight(buffer.sample(BATCH)[1], ERRORS), _adds(buffer, steps))
    ]
