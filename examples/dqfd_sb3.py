"""DQfD with Stable-Baselines3 on CartPole, beside the same agent without demonstrations."""

import common
import gymnasium as gym

import replaybank as rb
from replaybank.integrations.sb3 import PrioritizedDQN

options = common.parse_options(__doc__, steps=4000)


def train(demos: rb.Buffer | None) -> dict[int, float]:
    model = PrioritizedDQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_kwargs={"demos": demos},
        n_steps=5,
        pretrain_steps=options.steps // 3,
        margin_weight=10,
        learning_rate=1e-3,
        batch_size=128,
        train_freq=2,
        target_update_interval=250,
        seed=options.seed,
    )
    env = gym.make("CartPole-v1")
    return common.learn_with_curve(
        model, options.steps, lambda policy: common.evaluate(env, policy)
    )


expert = common.demonstrations("CartPole-v1", options.demos)
common.report({"with demonstrations": train(expert), "without": train(None)}, options)
