"""Times a training loop on a CUDA device, for each way of bringing batches to it.

It needs only PyTorch: `python -m benchmarks.cuda`.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import replaybank as rb
from replaybank._native import converted
from replaybank.integrations.torch import Prefetcher, ReplayDataset

HELD, UPDATES, ROUNDS = 50_000, 100, 5


def atari_shaped() -> rb.Buffer:
    frames = np.random.default_rng(0).integers(0, 256, (HELD + 4, 84, 84), np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    buffer, no = rb.Buffer(HELD, frame_stack=4), np.zeros(1000, bool)
    for at in range(0, HELD, 1000):
        obs = stacks[at : at + 1001]
        buffer.extend(obs[:-1], np.zeros(1000, int), np.ones(1000), obs[1:], no, no)
    return buffer


def learner() -> Callable[[rb.Batch], None]:
    """One update of DQN's convolutional network."""
    network = nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        nn.Linear(512, 6),
    ).cuda()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def update(batch: rb.Batch) -> None:
        with torch.no_grad():
            target = batch.reward + 0.99 * network(batch.next_obs / 255).amax(1)
        values = network(batch.obs / 255).gather(1, batch.action[:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(values, target).backward()
        optimizer.step()

    return update


def compare(sampler: rb.Sampler, rows: int) -> dict[str, float]:
    """The median milliseconds of an update with its batch."""
    update, resident = learner(), sampler.sample(rows).to_torch("cuda")
    pinned = converted(sampler.sample(rows), lambda array: torch.from_numpy(array).pin_memory())
    with Prefetcher(sampler, rows, device="cuda") as prefetcher:
        ways = {
            "already on the device": lambda: resident,
            "to_torch": lambda: sampler.sample(rows).to_torch("cuda"),
            "pinned out=": lambda: sampler.sample(rows, out=pinned).to_torch("cuda"),
            "ReplayDataset": iter(ReplayDataset(sampler, rows, device="cuda")).__next__,
            "Prefetcher": prefetcher.__next__,
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(1 + ROUNDS):  # the first warms up
            for name, next_batch in ways.items():
                start = time.perf_counter()
                for _ in range(UPDATES):
                    update(next_batch())
                torch.cuda.synchronize()
                times[name].append((time.perf_counter() - start) / UPDATES * 1e3)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds an update")
    sampler = rb.Sampler(atari_shaped(), seed=0)
    for rows in (32, 512):
        found = compare(sampler, rows)
        print(f"{rows} rows:", "; ".join(f"{name} {ms:.2f}" for name, ms in found.items()))


if __name__ == "__main__":
    main()
