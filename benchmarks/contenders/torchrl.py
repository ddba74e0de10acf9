"""TorchRL. Its prioritized sampler needs an extension that does not load beside this torch."""

import logging

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, ReplayBufferEnsemble
from torchrl.objectives.value.functional import vec_generalized_advantage_estimate

from benchmarks.steps import BATCH, GAMMA, HELD, LAMBDA, Steps, make_values
from benchmarks.timing import Adds, Draws

NAME = "TorchRL"
logging.getLogger("torchrl").setLevel(logging.WARNING)


def tensordict(steps: Steps) -> TensorDict:
    return TensorDict(
        {name: torch.from_numpy(rows) for name, rows in steps._asdict().items()}, len(steps.reward)
    )


def filled(steps: Steps, capacity: int = HELD, **options: object) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), **options)
    buffer.extend(tensordict(steps.flat())[-capacity:])
    return buffer


def adds(buffer: ReplayBuffer, steps: Steps) -> Adds:
    if steps.streams == 1:
        return Adds(buffer.add, ((tensordict(step)[0],) for step in steps.feed()))
    return Adds(buffer.extend, ((tensordict(step),) for step in steps.feed()))


def add(steps: Steps) -> Adds:
    return adds(filled(steps), steps)


def uniform(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return [Draws(lambda: buffer.sample(BATCH), adds(buffer, steps), converts="to_torch")]


def mixed(steps: Steps, demos: Steps) -> list[Draws]:
    online = filled(steps)
    ensemble = ReplayBufferEnsemble(
        filled(demos, demos.reward.size), online, sample_from_all=True, batch_size=BATCH
    )
    return [Draws(ensemble.sample, adds(online, steps), converts="to_torch")]


def advantages(steps: Steps) -> list[Draws]:
    """It is given each stream's steps end to end, which it needs and replaybank does not."""
    arrays = (*make_values(steps), steps.reward, steps.truncated, steps.terminated)
    flat = [torch.from_numpy(array.T.reshape(-1, 1)[-HELD:].copy()) for array in arrays]
    return [Draws(lambda: vec_generalized_advantage_estimate(GAMMA, LAMBDA, *flat), lambda: None)]
