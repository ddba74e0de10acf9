"""Draws timed between the updates of a network, which leave the caches cold, beside code by hand.

The steps have the shapes and the count of Push-T's. Their values make no difference.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

import replaybank as rb
from benchmarks import report
from benchmarks.report import Target

EPISODES, EPISODE, STATE, ACTION = 206, 125, 5, 2
CHUNK, BATCH, WIDTH = 8, 128, 256
ROUNDS, UPDATES = 21, 40
OURS, BY_HAND = "replaybank", "by hand"
Draw = Callable[[], tuple[torch.Tensor, torch.Tensor]]  # states, and their chunks of actions


def demonstrations() -> rb.Buffer:
    rng, buffer = np.random.default_rng(0), rb.Buffer(EPISODES * EPISODE)
    last = np.arange(EPISODE) == EPISODE - 1
    for number in range(EPISODES):
        obs = rng.uniform(0, 512, (EPISODE + 1, STATE)).astype(np.float32)
        actions = rng.uniform(0, 512, (EPISODE, ACTION)).astype(np.float32)
        ids = buffer.extend(obs[:-1], actions, np.zeros(EPISODE), obs[1:], last & False, last)
        buffer.label(ids[0], split="train" if number % 20 else "test")
    return buffer


def learner() -> Callable[[torch.Tensor, torch.Tensor], None]:
    """One update of a 3 x 256 network."""
    network = nn.Sequential(
        *(nn.Linear(STATE, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        *(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CHUNK * ACTION)),
    )
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def update(states: torch.Tensor, chunks: torch.Tensor) -> None:
        optimizer.zero_grad()
        (network(states.flatten(1)) - chunks.flatten(1)).square().mean().backward()
        optimizer.step()

    return update


def by_hand(buffer: rb.Buffer, sampler: rb.Sampler, in_epochs: bool) -> dict[str, Draw]:
    """Tensors that are normalised once, and indexed.

    The second way also cuts out every chunk beforehand, which holds each action eight times.
    It is shown, but the targets are set against the first.
    """
    steps = buffer.read(fields=["obs", "action"]).to_torch()
    states, actions = ((x - x.mean(0)) / x.std(0) for x in (steps.obs, steps.action))
    starts, offsets = torch.from_numpy(sampler.ids), torch.arange(CHUNK)
    cut_states, cut_chunks, count = states[starts], actions[starts[:, None] + offsets], len(starts)

    def shuffled() -> Iterator[torch.Tensor]:
        while True:
            order = torch.randperm(count)
            for at in range(0, count - BATCH + 1, BATCH):
                yield order[at : at + BATCH]

    orders = shuffled(), shuffled()

    def indexed() -> tuple[torch.Tensor, torch.Tensor]:
        rows = starts[next(orders[0]) if in_epochs else torch.randint(count, (BATCH,))]
        return states[rows], actions[rows[:, None] + offsets]

    def cut() -> tuple[torch.Tensor, torch.Tensor]:
        rows = next(orders[1]) if in_epochs else torch.randint(count, (BATCH,))
        return cut_states[rows], cut_chunks[rows]

    return {BY_HAND: indexed, "by hand, cut beforehand": cut}


def ours(sampler: rb.Sampler, in_epochs: bool) -> Draw:
    epochs = (sampler.epoch(BATCH, number=n, drop_last=True) for n in itertools.count())
    batches = itertools.chain.from_iterable(epochs)

    def draw() -> tuple[torch.Tensor, torch.Tensor]:
        batch = (next(batches) if in_epochs else sampler.sample(BATCH)).to_torch()
        return batch.obs, batch.action

    return draw


def between_updates(draws: dict[str, Draw], updates: int = UPDATES) -> dict[str, float]:
    """The microseconds of a draw: the median of the rounds' means. It frees the last batch too."""
    update, clock = learner(), time.perf_counter
    rounds: dict[str, list[float]] = {name: [] for name in draws}
    for _ in range(1 + ROUNDS):  # the first warms up
        for name, draw in draws.items():
            total, batch = 0.0, draw()
            for _ in range(updates):
                update(*batch)
                start = clock()
                batch = draw()
                total += clock() - start
            rounds[name].append(total / updates * 1e6)
    return {name: statistics.median(times[1:]) for name, times in rounds.items()}


def compare(title: str, target: Target, normalises: bool, **options: Any) -> bool:
    report.heading(f"Inside a training loop: {title}, microseconds")
    buffer, fields, in_epochs = demonstrations(), ["obs", "action"], "where" in options
    if normalises:
        options["transform"] = {name: buffer.stats(name).standardize for name in fields}
    sampler = rb.Sampler(buffer, view=rb.Sequence(CHUNK, obs_steps=1), fields=fields, **options)
    draws = {OURS: ours(sampler, in_epochs), **by_hand(buffer, sampler, in_epochs)}
    # A round is then a whole epoch, so that each pays for one shuffle.
    times = between_updates(draws, len(sampler.ids) // BATCH - 1 if in_epochs else UPDATES)
    report.timings(f"{BATCH} chunks of {CHUNK}", times)
    return report.ratio({BY_HAND: times[BY_HAND] / times[OURS]}, target)


WORKLOADS = {
    "loop": lambda: compare("as stored", Target(1.5, 3), False),
    "loop-normalised": lambda: compare("standardized", Target(1.3, 3), True),
    "loop-epoch": lambda: compare(
        "standardized, by filtered epochs", Target(1.2, 3), True, where={"split": "train"}
    ),
}
