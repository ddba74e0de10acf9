"""SQIL with Stable-Baselines3's DQN: CartPole from five episodes, and no reward at all."""

import common
import gymnasium as gym
from stable_baselines3 import DQN

from replaybank.integrations.sb3 import SQILReplayBuffer

options = common.parse_options(__doc__, steps=10_000)
expert = common.demonstrations("CartPole-v1", options.demos).subset(count=5, seed=options.seed)

model = DQN(
    "MlpPolicy",
    gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 0.0),
    replay_buffer_class=SQILReplayBuffer,
    replay_buffer_kwargs={"expert_data": expert},
    learning_rate=1e-3,
    batch_size=256,
    gamma=0.95,
    train_freq=2,
    target_update_interval=250,
    exploration_final_eps=0.1,
    seed=options.seed,
)
env = gym.make("CartPole-v1")
curve = common.learn_with_curve(model, options.steps, lambda policy: common.evaluate(env, policy))
common.report({"SQIL": curve}, options)
