"""PPO with one shared policy, on whole trajectories of agents that die at different times."""

import common
import numpy as np
import torch
from common import descend, network
from ledge import Ledge

import replaybank as rb

GAMMA, LAMBDA, CLIP, TRAJECTORIES, EPOCHS = 0.97, 0.9, 0.2, 60, 4

options = common.parse_options(__doc__, steps=15, takes_demos=False)
rollouts = rb.Buffer(100_000, like=Ledge())
env = rb.record(Ledge(), rollouts)
trajectories = rb.Sampler(rollouts, view=rb.Episode(), seed=options.seed)
actor, critic = network(3, 2), network(3, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-3)


def policy(obs: object) -> torch.distributions.Categorical:
    return torch.distributions.Categorical(logits=actor(torch.as_tensor(obs)))


def value(obs: object) -> torch.Tensor:
    return 10 * critic(torch.as_tensor(obs))[..., 0]


def collect(at_random: bool = False) -> float:
    """Play until enough trajectories have finished, and return their mean return."""
    rollouts.clear()
    while len(rollouts.episodes) < TRAJECTORIES:
        observations, _ = env.reset()
        while env.agents:
            choices = policy(np.stack([observations[agent] for agent in env.agents])).sample()
            choices = torch.randint_like(choices, 2) if at_random else choices
            observations, *_ = env.step(dict(zip(env.agents, choices.tolist(), strict=True)))
    return float(np.mean([episode.reward.sum() for episode in rollouts.episodes]))


env.reset(seed=options.seed)
chance, curve = collect(at_random=True), {}
for iteration in range(options.steps):
    curve[iteration] = collect()
    rollouts.annotate("advantage", rb.advantages(rollouts, value, GAMMA, LAMBDA))
    rollouts.annotate("target", lambda steps: value(steps.obs).detach().numpy() + steps.advantage)
    rollouts.annotate(
        "log_prob", lambda steps: policy(steps.obs).log_prob(torch.tensor(steps.action))
    )
    for batch in (rows.to_torch() for _ in range(EPOCHS) for rows in trajectories.epoch(15)):
        ratio = (policy(batch.obs).log_prob(batch.action) - batch.log_prob).exp()[batch.mask]
        advantage = batch.advantage[batch.mask]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        error = (value(batch.obs) - batch.target)[batch.mask]
        descend(optimizer, error.square().mean() / 100 - gain.mean())
curve[options.steps] = collect()
common.report({"PPO": curve, "random policy": dict.fromkeys(curve, chance)}, options)
