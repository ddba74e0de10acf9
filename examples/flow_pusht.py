"""A flow-matching policy with action chunks, trained on people's Push-T demonstrations.

The data is Diffusion Policy's `pusht_cchi_v7_replay.zarr`, which is in
https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip. The settings and the evaluation
are those of the first homework of Berkeley's CS285, in spring 2026.
"""

import argparse
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from common import descend

import replaybank as rb

CHUNK, WIDTH, BATCH, LEARNING_RATE, FLOW_STEPS = 8, 256, 128, 3e-4, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder pusht_cchi_v7_replay.zarr")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=400)
parser.add_argument("--episodes", type=int, default=100, help="how many to evaluate on")
options = parser.parse_args()
env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state")
torch.set_num_threads(1)
torch.manual_seed(options.seed)
warnings.filterwarnings("ignore", "there are no rewards")  # imitation needs none

# The data: every twentieth episode is held out, and does not count towards the statistics.
demos = rb.load(options.data, columns={"obs": "data/state"}, fields=[])
table = demos.episodes.table()
demos.label(table.first_id, split=np.where(np.arange(table.size) % 20, "train", "test"))
steps = demos.read(fields=["split"])
seen = steps.id[steps.split == "train"]
stats = {name: demos.stats(name, ids=seen) for name in ("obs", "action")}
chunks = {"view": rb.Sequence(CHUNK, obs_steps=1), "fields": list(stats), "seed": options.seed}
normalize = {name: own.standardize for name, own in stats.items()}
train = rb.Sampler(demos, where={"split": "train"}, transform=normalize, **chunks)
test = rb.Sampler(demos, where={"split": "test"}, **chunks)

network = torch.nn.Sequential(
    *(torch.nn.Linear(5 + 2 * CHUNK + 1, WIDTH), torch.nn.ReLU()),
    *(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()),
    *(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()),
    torch.nn.Linear(WIDTH, 2 * CHUNK),
)


def velocity(obs: torch.Tensor, chunk: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
    """The direction in which a chunk flows, from noise at time 0 to actions at time 1."""
    return network(torch.cat([obs, chunk.flatten(1), time.flatten(1)], 1)).view_as(chunk)


def flow_loss(batch: rb.Batch) -> torch.Tensor:
    noise, time = torch.randn_like(batch.action), torch.rand(batch.size, 1, 1)
    between = torch.lerp(noise, batch.action, time)
    return (velocity(batch.obs[:, 0], between, time) - (batch.action - noise)).square().mean()


@torch.no_grad()
def plan(states: np.ndarray) -> np.ndarray:
    """A chunk of actions for each state, in the environment's own units."""
    obs = torch.from_numpy(stats["obs"].standardize(states)).float()
    chunk = torch.randn(len(obs), CHUNK, 2)
    for step in range(FLOW_STEPS):
        chunk += velocity(obs, chunk, torch.full((len(obs), 1), step / FLOW_STEPS)) / FLOW_STEPS
    return stats["action"].unstandardize(chunk).clip(env.action_space.low, env.action_space.high)


def held_out_error() -> float:
    """The mean distance, in pixels, from the planned actions to the demonstrated ones."""
    misses = [plan(batch.obs[:, 0]) - batch.action for batch in test.epoch(1024, number=0)]
    return float(np.linalg.norm(np.concatenate(misses), axis=-1).mean())


def best_reward(seed: int) -> float:
    """The highest reward of one episode, in which each chunk is played to its end."""
    (obs, _), best = env.reset(seed=seed), 0.0
    while True:
        for action in plan(obs[None])[0]:
            obs, reward, terminated, truncated, _ = env.step(action)
            best = max(best, float(reward))
            if terminated or truncated:
                return best


optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
for number in range(options.epochs):
    if number % 50 == 0:
        print(f"Held-out error after {number} epochs: {held_out_error():.1f} pixels", flush=True)
    for batch in train.epoch(BATCH, number=number, drop_last=True):
        descend(optimizer, flow_loss(batch.to_torch()))
print(f"Held-out error after {options.epochs} epochs: {held_out_error():.1f} pixels")
print(f"Mean best reward: {np.mean([best_reward(seed) for seed in range(options.episodes)]):.3f}")
