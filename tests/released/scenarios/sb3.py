"""Stable-Baselines3's replay buffers, and models that name them."""

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

import replaybank as rb
from released.scenarios import SCRATCH, Scenario
from replaybank.integrations.sb3 import (
    HerReplayBuffer,
    PrioritizedDQN,
    ReplayBuffer,
    SQILReplayBuffer,
)

ENVS, EPISODE, TICKS = 2, 5, 3
VECTOR, IMAGE = spaces.Box(0, 255, (2,)), spaces.Box(0, 255, (3, 10, 10), np.uint8)
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)
DISCRETE, BOX = spaces.Discrete(3), spaces.Box(-2, 6, (2,))


class Env(gymnasium.Env):
    def __init__(self, observation_space=GOALS):
        self.observation_space, self.action_space = observation_space, DISCRETE

    def compute_reward(self, achieved, desired, infos):
        bonus = np.array([info.get("bonus", 0) for info in infos])
        return (achieved == desired).all(axis=-1) + bonus - 1.0


class Normalizer:
    norm_reward = True

    def normalize_obs(self, obs):
        return obs / 4

    def normalize_reward(self, reward):
        return np.clip(reward / 2, -0.5, 1)


def observations(space, at):
    if isinstance(space, spaces.Dict):
        return {key: observations(space[key], at * (key != "desired_goal")) for key in space}
    channels = at[:, None] + np.arange(space.shape[0])
    pixels = np.repeat(channels, np.prod(space.shape[1:], dtype=int), axis=1)
    return pixels.reshape(-1, *space.shape).astype(space.dtype)


def actions(space, at):
    return at % 3 if space == DISCRETE else np.float32([at % 5 / 4, at % 3 / -2]).T


def demos(observation_space, action_space):
    """Their images have channels last, as an environment gives them."""
    at = np.r_[200:205, 210:217]
    obs, next_obs = (observations(observation_space, at + shift) for shift in (0, 1))
    if observation_space == IMAGE:
        obs, next_obs = np.moveaxis(obs, 1, -1), np.moveaxis(next_obs, 1, -1)
    return {
        "obs": obs,
        "acts": actions(action_space, at),
        "rews": at % 4 / 2,
        "next_obs": next_obs,
        "dones": np.isin(at, (204, 216)),
    }


def public(batch):
    return {name: values for name, values in batch.items() if not name.startswith("_")}


def play(buffer, turn, normalizer=None):
    space = buffer.observation_space
    if isinstance(buffer, HerReplayBuffer) and buffer.env is None:
        buffer.set_env(DummyVecEnv([Env] * ENVS))
    for tick in range(TICKS * turn, TICKS * (turn + 1)) if turn else range(-7, TICKS):
        episode, t = np.divmod(tick + 7 + 2 * np.arange(buffer.n_envs), EPISODE)
        at, done = 100 * np.arange(buffer.n_envs) + 8 * episode + t, t == EPISODE - 1
        infos = [{"TimeLimit.truncated": bool(n % 2), "bonus": n / 8} for n in episode]
        obs, next_obs = observations(space, at), observations(space, at + 1)
        buffer.add(obs, next_obs, actions(buffer.action_space, at), at % 5 - 1.3, done, infos)
    samples, batch = buffer.sample(6, normalizer), buffer.draw(5, normalizer, beta=0.7)
    buffer.source.update_priorities(batch.id, (np.arange(5) * 3 + turn) % 7 / 2)
    return {
        "samples": samples._asdict(),
        "batch": public(batch),
        "state": (buffer.size(), buffer.pos, buffer.full, buffer.buffer_size, buffer.n_steps),
    }


def replay(kind, observed=VECTOR, acted=DISCRETE, with_demos=False, normalizer=None, **options):
    def build(seed):
        given = {"demos": demos(observed, acted)} if with_demos else {}
        if kind is HerReplayBuffer:
            given["env"] = DummyVecEnv([Env] * ENVS)
        return kind(40, observed, acted, device="cpu", n_envs=ENVS, seed=seed, **given, **options)

    return Scenario(build, lambda b, turn: play(b, turn, normalizer), lambda b: b.source)


def source_of(scenario):
    """A buffer's `source` pickled by itself, which names its view and transforms."""

    def build(seed):
        buffer = scenario.build(seed)
        play(buffer, 0)
        return buffer.source

    return Scenario(build, lambda source, turn: public(source.sample(6)), before=1, after=2)


N_STEP = {"n_steps": 3, "gamma": 0.9}
JOINT = {"priorities": {"alpha": 0.5, "demo_epsilon": 0.7}, "demo_share": None}
SCENARIOS = {
    "plain": replay(ReplayBuffer),
    "dict": replay(ReplayBuffer, GOALS, BOX, handle_timeout_termination=False),
    "n_step": replay(ReplayBuffer, **N_STEP),
    "normalized": replay(ReplayBuffer, normalizer=Normalizer(), **N_STEP),
    "prioritized": replay(ReplayBuffer, priorities={}, **N_STEP),
    "images": replay(ReplayBuffer, IMAGE, frame_stack=3, compress=True),
    "directory": replay(ReplayBuffer, directory=SCRATCH),
    "demos": replay(ReplayBuffer, VECTOR, BOX, True, demo_share=0.3),
    "demos_transposed": replay(ReplayBuffer, IMAGE, BOX, True, **N_STEP),
    "demos_by_priority": replay(ReplayBuffer, with_demos=True, **JOINT, **N_STEP),
    "sqil": replay(SQILReplayBuffer, with_demos=True),
    "sqil_n_step": replay(SQILReplayBuffer, VECTOR, BOX, True, Normalizer(), **N_STEP),
    "her": replay(HerReplayBuffer, GOALS),
    "her_info": replay(
        HerReplayBuffer, GOALS, copy_info_dict=True, goal_selection_strategy="final", **N_STEP
    ),
    "her_demos": replay(HerReplayBuffer, GOALS, BOX, True, n_sampled_goal=2),
}
SCENARIOS["source"] = source_of(SCENARIOS["demos_transposed"])

# For each model: its class, its observation space, and its further arguments.
MODELS = {
    "dqfd": (
        PrioritizedDQN,
        VECTOR,
        lambda: {
            "replay_buffer_kwargs": {"demos": rb.load(demos(VECTOR, DISCRETE)), "seed": 1},
            "n_steps": 3,
            "alpha": 0.5,
            "demo_epsilon": 0.7,
        },
    ),
    "sqil": (
        DQN,
        VECTOR,
        lambda: {
            "replay_buffer_class": SQILReplayBuffer,
            "replay_buffer_kwargs": {"expert_data": demos(VECTOR, DISCRETE), "seed": 1},
        },
    ),
    "her": (
        DQN,
        GOALS,
        lambda: {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"seed": 1}},
    ),
}


def save_model(name, folder):
    kind, space, options = MODELS[name]
    policy = "MultiInputPolicy" if space == GOALS else "MlpPolicy"
    small = {"buffer_size": 20, "policy_kwargs": {"net_arch": []}, "device": "cpu"}
    model = kind(policy, DummyVecEnv([lambda: Env(space)]), **small, **options())
    for turn in range(6):
        play(model.replay_buffer, turn)
    model.save(folder / "model.zip")
    model.save_replay_buffer(folder / "replay.pkl")


def resume_model(name, folder):
    """What the loaded model's new buffer draws, and then what its saved one does."""
    kind, space, _ = MODELS[name]
    model = kind.load(folder / "model.zip", DummyVecEnv([lambda: Env(space)]), device="cpu")
    shown = [type(model.replay_buffer).__name__, play(model.replay_buffer, 0)]
    model.load_replay_buffer(folder / "replay.pkl")
    return [*shown, *(play(model.replay_buffer, turn) for turn in range(6, 9))]
