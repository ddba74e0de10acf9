"""The real ManiSkill, where it is installed: one arm on the CPU, which needs no renderer."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from replaybank import Buffer, record
from replaybank.integrations.torch import DeviceReplay

pytest.importorskip("mani_skill")

LIMIT, STEPS = 7, 40


class Witness(gym.Wrapper):
    """Notes each real step from beneath every reset. A first action above 0.6 terminates."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = flat(obs)
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self.obs, action = self.obs, flat(obs), flat(action)
        self.steps.append(np.c_[before, action, flat(reward), self.obs])
        return obs, reward, terminated | bool(action[0, 0] > 0.6), truncated, info


def flat(value, rows=1):
    if isinstance(value, dict):
        parts = [flat(value[key], rows) for key in sorted(value)]
        return np.concatenate([np.empty((rows, 0), np.float32), *parts], axis=1)
    return np.asarray(value).astype(np.float32).reshape(rows, -1)


@pytest.mark.parametrize("obs_mode", ["state", "state_dict"])
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("way", ["auto_reset", "ignore_terminations", "by hand", "plain", "cpu"])
def test_the_steps_are_those_that_were_simulated(way, on_device, obs_mode):
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    options = {"obs_mode": obs_mode, "sim_backend": "physx_cpu", "render_backend": "none"}
    env = witness = Witness(gym.make("Empty-v1", max_episode_steps=LIMIT, **options))
    resets, ignores = way in ("auto_reset", "ignore_terminations"), way == "ignore_terminations"
    if way == "cpu":
        env = CPUGymWrapper(env)
        env = (
            gym.vector.SyncVectorEnv([lambda: env], autoreset_mode="Disabled") if on_device else env
        )
    elif way != "plain":
        env = ManiSkillVectorEnv(env, 1, resets, ignores, record_metrics=True)
    target = DeviceReplay(99, 1, device="cpu", gamma=0.9) if on_device else Buffer(99)
    (env := record(env, target)).reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (STEPS, 1, 8)).astype(np.float32):
        action = action[0] if way == "cpu" and not on_device else action
        _, _, terminated, truncated, _ = env.step(action if way == "cpu" else torch.tensor(action))
        if (terminated or truncated) and not resets:
            env.reset(options=None if way == "cpu" else {"env_idx": torch.tensor([0])})
    steps = (target.to_buffer() if on_device else target).read()
    env.close()
    fields = [flat(steps[name], STEPS) for name in ("obs", "action", "reward", "next_obs")]
    assert np.array_equal(np.concatenate(fields, axis=1), np.concatenate(witness.steps))
    assert (steps.terminated == (fields[1][:, 0] > 0.6) & (not ignores)).all()
    assert steps.truncated.any()
