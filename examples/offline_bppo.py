"""Behavior Proximal Policy Optimization on Pendulum, with no training step in the environment."""

import copy

import common
import gymnasium as gym
import torch
from common import descend, network

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

GAMMA, REWARD_SCALE, SPREAD, CLIP, BATCH = 0.95, 0.1, 0.3, 0.1, 256

options = common.parse_options(__doc__, steps=5000)
data = common.demonstrations("Pendulum-v1", options.demos)
data.annotate("returns", rb.returns(data, GAMMA))
stats = data.stats("obs")
sarsa = rb.Sampler(
    data,
    view=rb.Transition(gamma=GAMMA, next_action=True),
    transform={"obs": stats.standardize},
    seed=options.seed,
)
policy, value, critic = network(3, 1, 128), network(3, 1), network(4, 1)


def q(obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    return critic(torch.cat([obs, action], 1))[:, 0]


def score() -> float:
    def act(obs: object) -> object:
        return policy(torch.from_numpy(stats.standardize(obs))).clamp(-2, 2).numpy()

    return common.evaluate(gym.make("Pendulum-v1"), act, 50)


# First the behaviour policy and its values, all from the same SARSA rows.
optimizer = torch.optim.Adam(
    [*policy.parameters(), *value.parameters(), *critic.parameters()], 2e-3
)
for batch in ReplayDataset(sarsa, BATCH, batches=options.steps):
    target = REWARD_SCALE * batch.reward + batch.discount * q(batch.next_obs, batch.next_action)
    critic_loss = (q(batch.obs, batch.action) - target.detach()).square().mean()
    value_loss = (value(batch.obs)[:, 0] - REWARD_SCALE * batch.returns).square().mean()
    descend(optimizer, critic_loss + value_loss + (policy(batch.obs) - batch.action).abs().mean())
curve = {options.steps: score()}

# Then clipped improvement, on actions that the behaviour policy proposes.
behaviour, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters(), 1e-4)
for _ in range(4):
    for batch in ReplayDataset(sarsa, BATCH, batches=options.steps // 50):
        with torch.no_grad():
            old = torch.distributions.Normal(behaviour(batch.obs), SPREAD)
            action = old.sample()
            advantage = q(batch.obs, action.clamp(-2, 2)) - value(batch.obs)[:, 0]
            advantage = (advantage - advantage.mean()) / advantage.std()
        new = torch.distributions.Normal(policy(batch.obs), SPREAD)
        ratio = (new.log_prob(action) - old.log_prob(action))[:, 0].exp()
        clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
        descend(optimizer, -torch.minimum(ratio * advantage, clipped * advantage).mean())
    curve[max(curve) + options.steps // 50] = score()
common.report({"BPPO": curve}, options)
