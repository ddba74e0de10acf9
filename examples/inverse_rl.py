"""Inverse soft Q-learning on CartPole from three expert episodes.

The learned reward is Q(s, a) - gamma * V(s'). It is raised on the expert's steps and lowered on
the learner's own, whose total is estimated both from initial states and from recent steps.
"""

import common
import gymnasium as gym
import torch
from common import descend, network

import replaybank as rb

GAMMA, TEMPERATURE, BATCH = 0.99, 0.1, 64

options = common.parse_options(__doc__, steps=4000)
expert = common.demonstrations("CartPole-v1", options.demos).subset(count=3, seed=options.seed)
own = rb.Buffer(100_000, like=expert)
env = rb.record(gym.make("CartPole-v1"), own)
view, spread = rb.Transition(gamma=GAMMA), torch.from_numpy(expert.stats().std).float()
expert_steps = rb.Sampler(expert, view=view, seed=options.seed)
recent_steps = rb.Sampler(own, rb.Recent(2000), view, seed=options.seed)
initial_states = rb.Sampler(own, rb.Initial(), fields=["obs"], seed=options.seed)
body = network(4, 2)
optimizer = torch.optim.Adam(body.parameters(), 1e-3)


def q(obs: object) -> torch.Tensor:
    return body(torch.as_tensor(obs) / spread)


def value(obs: torch.Tensor) -> torch.Tensor:
    return TEMPERATURE * torch.logsumexp(q(obs) / TEMPERATURE, 1)


def learned_reward(steps: rb.Batch) -> torch.Tensor:
    steps = steps.to_torch()
    taken = q(steps.obs).gather(1, steps.action[:, None])[:, 0]
    return taken - GAMMA * ~steps.terminated * value(steps.next_obs)


curve, (obs, _) = {}, env.reset(seed=options.seed)
for step in range(1, options.steps + 1):
    action = torch.distributions.Categorical(logits=q(obs).detach() / TEMPERATURE).sample()
    obs, _, terminated, truncated, _ = env.step(int(action))
    obs = env.reset()[0] if terminated or truncated else obs

    shown, recent = expert_steps.sample(BATCH), recent_steps.sample(BATCH)
    both = [batch.to_torch() for batch in (shown, recent)]
    by_steps = sum((value(b.obs) - b.discount * value(b.next_obs)).mean() for b in both) / 2
    by_starts = (1 - GAMMA) * value(initial_states.sample(BATCH).obs).mean()
    rewards = torch.stack([learned_reward(shown), learned_reward(recent)])
    descend(
        optimizer,
        0.9 * by_steps + 0.1 * by_starts - rewards[0].mean() + rewards.square().mean() / 2,
    )
    if step % (options.steps // common.POINTS) == 0:
        curve[step] = common.evaluate(gym.make("CartPole-v1"), lambda obs: int(q(obs).argmax()))

for name, buffer in (("the expert's", expert), ("the learner's", own)):
    buffer.annotate("learned", learned_reward)
    print(f"Mean learned reward of {name} steps is {buffer.stats('learned').mean:.3f}")
env.action_space.seed(options.seed)
chance = common.evaluate(gym.make("CartPole-v1"), lambda _: env.action_space.sample())
shown_return = expert.read().reward.sum() / len(expert.episodes)
levels = {"random policy": chance, "expert": float(shown_return)}
common.report(
    {"learner": curve, **{k: dict.fromkeys(curve, v) for k, v in levels.items()}}, options
)
