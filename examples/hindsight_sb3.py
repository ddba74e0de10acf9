"""Hindsight on bit flipping, beside Stable-Baselines3's own buffer and uniform replay."""

import common
import stable_baselines3
from stable_baselines3.common.envs import BitFlippingEnv

from replaybank.integrations.sb3 import HerReplayBuffer, ReplayBuffer

BITS, EPISODES = 10, 100

options = common.parse_options(__doc__, steps=8000, takes_demos=False)


def success_rate(policy: common.Policy) -> float:
    env, successes = BitFlippingEnv(BITS), 0
    for episode in range(EPISODES):
        (obs, _), ended = env.reset(seed=10_000 + episode), False
        while not ended:
            obs, _, terminated, truncated, info = env.step(policy(obs))
            ended = terminated or truncated
        successes += bool(info["is_success"])
    return successes / EPISODES


def train(buffer_class: type) -> dict[int, float]:
    model = stable_baselines3.DQN(
        "MultiInputPolicy",
        BitFlippingEnv(BITS),
        replay_buffer_class=buffer_class,
        buffer_size=50_000,
        learning_rate=2e-3,
        batch_size=256,
        gamma=0.9,
        target_update_interval=200,
        exploration_final_eps=0.2,
        policy_kwargs={"net_arch": [256]},
        seed=options.seed,
    )
    return common.learn_with_curve(model, options.steps, success_rate)


classes = {
    "replaybank's hindsight": HerReplayBuffer,
    "SB3's hindsight": stable_baselines3.HerReplayBuffer,
    "uniform replay": ReplayBuffer,
}
common.report({label: train(kind) for label, kind in classes.items()}, options)
