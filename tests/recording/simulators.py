"""Stand-ins that follow Isaac Lab's, ManiSkill's and rsl_rl's conventions, on any device.

An observation is (member, episode, time), so a wrong join shows. All that they return is written
over in place at the next step, as their flags and rewards are, and some tasks' observations.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

MEMBERS, LIMIT = 4, 5


class Physics(gym.Env):
    """An action above 0 terminates, and the episode times out after LIMIT steps."""

    single_action_space = gym.spaces.Box(-1, 1, (1,))
    single_observation_space = gym.spaces.Box(0, np.inf, (3,))

    def __init__(self, device="cpu", num_envs=MEMBERS):
        self.device, self.num_envs, self.metadata = device, num_envs, {}
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.spaces.Box(0, np.inf, (num_envs, 3))
        self.state = torch.zeros(num_envs, 3, device=device)
        self.state[:, 0] = torch.arange(num_envs, device=device)
        self.shown = self.state.clone()
        self.reward = torch.zeros(num_envs, device=device)
        self.flags = torch.zeros(2, num_envs, dtype=torch.bool, device=device)

    def restart(self, mask):
        self.state[:, 1] += mask
        self.state[:, 2] *= ~mask

    def restart_at(self, index):
        mask = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        mask[index] = True
        self.restart(mask)

    def advance(self, action):
        action = torch.as_tensor(action, device=self.device).reshape(self.num_envs)
        self.state[:, 2] += 1
        self.reward.copy_(self.state[:, 2] * 10 + action)
        self.flags[0], self.flags[1] = action > 0, self.state[:, 2] >= LIMIT
        action.zero_()
        return self.reward, *self.flags


class IsaacLab(Physics):
    """Resets within the step. `extras` is one dict for ever, so `final_obs` stays in it."""

    is_vector_env = True

    def __init__(self, device="cpu", compute_final_obs=True, reuses=False):
        super().__init__(device)
        self.cfg, self.reuses = SimpleNamespace(compute_final_obs=compute_final_obs), reuses
        self.extras = {"log": {"mean": torch.tensor(0.5), "count": 3}}

    def observe(self, reused):
        policy = self.shown.copy_(self.state) if reused else self.state.clone()
        return {"policy": policy, "critic": -self.state}

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart_at(slice(None) if env_ids is None else env_ids)
        self.obs_buf = self.observe(True)
        return self.obs_buf, self.extras

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        ended = terminated | truncated
        self.extras["time"] = self.state[:, 2].clone()
        if self.cfg.compute_final_obs and (self.device != "cpu" or ended.any()):
            self.extras["final_obs"] = self.observe(self.reuses)
        self.restart(ended)
        self.obs_buf = self.observe(True)
        return self.obs_buf, reward, terminated, truncated, self.extras


class ManiSkill(Physics):
    """Never resets itself."""

    obs_mode = "state"

    @property
    def elapsed_steps(self):
        return self.state[:, 2].clone()

    def reset(self, seed=None, options=None):
        self.restart_at((options or {}).get("env_idx", slice(None)))
        return self.shown.copy_(self.state), {"time": self.elapsed_steps}

    def step(self, action):
        outcome = self.advance(action)
        return self.shown.copy_(self.state), *outcome, {"time": self.elapsed_steps}


class ManiSkillVector(gym.vector.VectorEnv):
    def __init__(self, env, auto_reset=True, ignore_terminations=False):
        self._env, self.num_envs, self.metadata = env, env.num_envs, env.metadata
        self.auto_reset, self.ignore_terminations = auto_reset, ignore_terminations
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        terminated &= not self.ignore_terminations
        ended = terminated | truncated
        if self.auto_reset and ended.any():
            final = {"final_observation": obs.clone(), "final_info": info}
            obs, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info.update(final, _final_observation=ended, _final_info=ended, _time=ended)
        return obs, reward, terminated, truncated, info


class RslRl:
    """Has one flag for both kinds of end, and is not a Gymnasium environment."""

    def __init__(self, env):
        self.env, self.num_envs, self.unwrapped = env, env.num_envs, env.unwrapped
        env.reset()

    def get_observations(self):
        return dict(self.unwrapped.obs_buf)

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        obs, reward, terminated, truncated, extras = self.env.step(actions)
        extras = {**extras, "time_outs": truncated & ~terminated}
        return dict(obs), reward, (terminated | truncated).long(), extras


def actions(count, device="cpu"):
    """About one in six terminates. The first never do, so that timeouts come before them."""
    values = torch.rand(count, MEMBERS, 1, generator=torch.Generator().manual_seed(0)) - 0.83
    values[:2] = -0.5
    return values.to(device)


def steps_in(target):
    buffer = target.to_buffer() if hasattr(target, "to_buffer") else target
    steps = buffer.read(fields=["*", "next_known", "t"])
    if isinstance(steps.obs, dict):
        assert (steps.obs["critic"] == -steps.obs["policy"]).all()
        assert (steps.next_obs["critic"] == -steps.next_obs["policy"]).all()
        steps.obs, steps.next_obs = steps.obs["policy"], steps.next_obs["policy"]
    return steps


def assert_true_steps(target, count, ignore_terminations=False):
    """Every step is one that was taken, and none is missing. Returns them."""
    steps = steps_in(target)
    time, action, known = steps.obs[:, 2], steps.action[:, 0], steps.next_known
    assert steps.size == count == len(np.unique(steps.obs, axis=0))
    assert (steps.next_obs[known] == steps.obs[known] + [0, 0, 1]).all()
    assert (steps.t == time).all() and (time < LIMIT).all()
    np.testing.assert_allclose(steps.reward, (time + 1) * 10 + action, rtol=1e-6)
    assert (steps.terminated == (action > 0) & (not ignore_terminations)).all()
    assert (steps.terminated | steps.truncated)[time == LIMIT - 1].all() and steps.truncated.any()
    return steps
