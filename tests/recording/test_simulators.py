"""Simulators that step as tensors, recorded to a Buffer or a DeviceReplay."""

import copy
import re
import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import ROOT
from recording.simulators import (
    LIMIT,
    MEMBERS,
    IsaacLab,
    ManiSkill,
    ManiSkillVector,
    Physics,
    RslRl,
    actions,
    assert_true_steps,
    steps_in,
)
from recording.test_gymnasium import assert_follows_cartpole, cartpole, play

import replaybank as rb
from replaybank import Buffer, InputError, ReplayWarning, record
from replaybank.integrations.torch import DeviceReplay

STEPS = 30


def replay(device="cpu", num_envs=MEMBERS):
    return DeviceReplay(4000, num_envs, device=device, gamma=0.9)


@pytest.fixture(params=["Buffer", "DeviceReplay"])
def target(request):
    return Buffer(4000) if request.param == "Buffer" else replay()


def run(env, count=STEPS, device="cpu"):
    env.reset()
    for action in actions(count, device):
        env.step(action)


@pytest.mark.parametrize(
    "make",
    [
        IsaacLab,
        lambda: gym.wrappers.OrderEnforcing(IsaacLab()),
        lambda: ManiSkillVector(ManiSkill()),
        lambda: gym.vector.VectorWrapper(ManiSkillVector(ManiSkill())),
        lambda: RslRl(IsaacLab()),
    ],
    ids=["isaac", "made", "maniskill", "wrapped", "rsl_rl"],
)
def test_same_step_resets_keep_their_final_observations(make, target):
    run(env := record(make(), target))
    assert assert_true_steps(target, STEPS * MEMBERS).next_known.all()
    assert (env.num_envs, env.device) == (MEMBERS, "cpu")


def test_the_manuals_lines_for_isaac_lab_keep_the_final_observations():
    def make(name, cfg):
        return gym.wrappers.OrderEnforcing(IsaacLab(compute_final_obs=cfg.compute_final_obs))

    page = (ROOT / "docs/gpu.md").read_text("utf-8")
    (block,) = re.findall(r"```text\n(cfg\..*?)```", page, re.DOTALL)
    cfg, gymnasium = SimpleNamespace(compute_final_obs=False), SimpleNamespace(make=make)
    names = {"cfg": cfg, "gymnasium": gymnasium, "rb": rb, "DeviceReplay": DeviceReplay}
    exec(block.replace("4096", str(MEMBERS)), names)
    for action in actions(STEPS, "cpu"):
        names["env"].step(action)
    assert assert_true_steps(names["replay"], STEPS * MEMBERS).next_known.all()


class Cloned(gym.ObservationWrapper):
    def observation(self, obs):
        return {key: value.clone() for key, value in obs.items()}


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: IsaacLab(compute_final_obs=False), "compute_final_obs = True"),
        (lambda: RslRl(IsaacLab(compute_final_obs=False)), "compute_final_obs = True"),
        (lambda: IsaacLab(reuses=True), "clone"),
        (lambda: Cloned(IsaacLab()), "Cloned changes the observations but not the final"),
    ],
)
def test_final_observations_that_cannot_be_had_are_unknown_and_said_so_once(make, cure, target):
    with pytest.warns(ReplayWarning, match=cure) as caught:
        run(record(make(), target))
    steps = assert_true_steps(target, STEPS * MEMBERS)
    assert len(caught) == 1 and (steps.next_known != steps.terminated | steps.truncated).all()


def test_ignored_terminations_end_no_episode(target):
    run(record(ManiSkillVector(ManiSkill(), ignore_terminations=True), target))
    steps = assert_true_steps(target, STEPS * MEMBERS, ignore_terminations=True)
    assert steps.truncated.sum() == STEPS * MEMBERS / LIMIT


@pytest.mark.parametrize("index", [torch.Tensor.nonzero, torch.Tensor.bool, np.flatnonzero])
@pytest.mark.parametrize("wrapped", [False, True])
def test_maniskill_that_is_reset_by_hand(wrapped, index, target):
    vector = ManiSkillVector(plain := ManiSkill(), auto_reset=False)  # marks both as same-step
    (env := record(vector if wrapped else plain, target)).reset()
    for t, action in enumerate(actions(STEPS)):
        _, _, terminated, truncated, _ = env.step(action)
        chosen = terminated | truncated | (torch.arange(MEMBERS) == t % 7)
        env.reset(options={"env_idx": index(chosen).reshape(-1)})
    assert assert_true_steps(target, STEPS * MEMBERS).next_known.all()


def test_maniskill_steps_past_the_end_are_left_out(target):
    (env := record(ManiSkill(), target)).reset()
    with pytest.warns(ReplayWarning, match="call reset"):
        list(map(env.step, np.full((LIMIT + 3, MEMBERS, 1), -0.5, np.float32)))
    assert_true_steps(target, LIMIT * MEMBERS)


def test_a_recorder_inside_maniskills_or_rsl_rls_wrapper(target):
    run(ManiSkillVector(record(ManiSkill(), target)))
    assert_true_steps(target, STEPS * MEMBERS)
    run(RslRl(record(IsaacLab(), target := replay())))
    assert_true_steps(target, STEPS * MEMBERS)


@pytest.mark.parametrize("ids", [torch.tensor([1, 3], dtype=torch.int32), slice(1, 4, 2)])
@pytest.mark.parametrize("past_the_recorder", [False, True])
def test_a_partial_reset_of_isaac_lab_cuts_only_those_episodes(ids, past_the_recorder, target):
    run(env := record(gym.wrappers.OrderEnforcing(IsaacLab()), target), 2)
    (env.unwrapped if past_the_recorder else env).reset(env_ids=ids)
    env.step(actions(1)[0])
    steps = assert_true_steps(target, 3 * MEMBERS)
    assert steps.obs[steps.truncated].tolist() == [[1, 1, 1], [3, 1, 1]]


def test_closing_cuts_the_open_episodes(target):
    run(env := record(IsaacLab(), target), 2)
    env.close()
    assert steps_in(target).truncated.sum() == MEMBERS


def test_an_rsl_rl_runner_needs_no_reset_and_can_assign_attributes(target):
    env = record(inner := RslRl(IsaacLab()), target)
    env.episode_length_buf = 7
    for action in actions(STEPS):
        env.step(action)
        env.get_observations()
    assert inner.episode_length_buf == 7
    assert_true_steps(target, STEPS * MEMBERS)


def test_one_maniskill_environment_takes_actions_of_either_width_without_a_batch_axis():
    (env := record(ManiSkill(num_envs=1), target := replay(num_envs=1))).reset()
    env.step(torch.tensor([[-0.5]]))
    env.step(np.array([-0.25]))
    assert steps_in(target).action.tolist() == [[-0.5], [-0.25]]


def test_maniskill_made_an_ordinary_environment_is_recorded_as_one():
    class Unbatched(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = env.single_observation_space

        def reset(self, **options):
            return self.env.reset()[0][0].numpy(), {}

        def step(self, action):
            return *(value[0].numpy() for value in self.env.step(action)[:4]), {}

    (env := record(Unbatched(ManiSkill(num_envs=1)), buffer := Buffer(9))).reset()
    env.step(np.float32([-0.5]))
    assert buffer.read().next_obs.tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("make", [IsaacLab, lambda: ManiSkillVector(ManiSkill())])
def test_info_keys_are_the_steps_own_and_not_the_resets(make):
    run(record(make(), buffer := Buffer(999), info_keys={"time": 0.0, "absent": 2}))
    steps = assert_true_steps(buffer, STEPS * MEMBERS)
    assert (steps.time == steps.t + 1).all() and (steps.absent == 2).all()


def test_an_ordinary_environment_that_a_script_gave_num_envs_stays_one():
    base = (inner := cartpole()).unwrapped
    base.num_envs, base.device, base.metadata = 1, "cpu", {"autoreset_mode": "NextStep"}
    (env := record(inner, buffer := Buffer(9))).reset()
    env.step(0)
    assert buffer.read().obs.shape == (1, 4)


def test_interventions_in_some_members():
    class Helped(gym.Wrapper):
        def step(self, action):
            helped = torch.arange(MEMBERS) == 2
            taken = action.masked_fill(helped[:, None], -0.125)
            *result, info = self.env.step(taken.clone())
            return *result, {**info, "taken": taken * helped[:, None], "_taken": helped}

    run(record(Helped(IsaacLab()), buffer := Buffer(999), action_key="taken"))
    steps = assert_true_steps(buffer, STEPS * MEMBERS)
    assert (steps.intervened == (steps.obs[:, 0] == 2)).all()


@pytest.mark.parametrize("way", ["final", "withheld", "rsl_rl", "by hand"])
def test_no_value_is_read_back_from_the_device(way):
    env = ManiSkill("meta") if way == "by hand" else IsaacLab("meta", way != "withheld")
    env = record(RslRl(env) if way == "rsl_rl" else env, target := replay("meta"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(env, 3, "meta")
    if way != "rsl_rl":
        ids = torch.tensor([1], device="meta")
        env.reset(**{"options": {"env_idx": ids}} if way == "by hand" else {"env_ids": ids})
    assert len(caught) == (way == "withheld") and target.sample(5).reward.is_meta


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_gymnasium_vector_environment_fills_a_device_replay_as_it_does_a_buffer(mode):
    buffer, target = Buffer(4000), replay(num_envs=3)
    for each in (buffer, target):
        vector = gym.vector.SyncVectorEnv([cartpole] * 3, autoreset_mode=mode, copy=False)
        play(record(vector, each), 100, mode)
    assert_follows_cartpole(found := target.to_buffer())

    def rows(steps):
        return sorted(np.c_[steps.obs, steps.next_obs, steps.terminated, steps.truncated].tolist())

    assert rows(found.read()) == rows(buffer.read())


class NextStep(gym.vector.VectorEnv):
    """A vector environment of tensors that resets in the step after an end."""

    num_envs, single_action_space = MEMBERS, Physics.single_action_space

    def __init__(self, device):
        self.physics = Physics(device)

    def reset(self, *, seed=None, options=None):
        return self.physics.state, {}

    def step(self, actions):
        physics, ended = self.physics, self.physics.flags.any(0)
        outcome = physics.advance(actions)
        physics.restart(ended)
        physics.flags &= ~ended
        return physics.state, *outcome, {}


def test_filler_steps_are_left_out_on_the_device(target):
    run(record(NextStep("cpu"), target))
    steps = steps_in(target)
    assert steps.size > 80 and assert_true_steps(target, steps.size).next_known.all()
    run(record(NextStep("meta"), replay("meta")), 3, "meta")


def test_a_copied_recorder_goes_on_with_its_own_buffer():
    run(env := record(IsaacLab(), buffer := Buffer(99)), 2)
    (other, copied), _ = copy.deepcopy((env, buffer)), env.step(actions(1)[0])
    other.step(actions(1)[0])
    assert copied.read() == buffer.read()


def test_what_cannot_be_recorded_names_the_cure():
    def refused(message, env, target=None, **options):
        with pytest.raises(InputError, match=message):
            run(record(env, replay() if target is None else target, **options))

    refused("no extra fields", IsaacLab(), info_keys=["time"])
    refused("no extra fields", IsaacLab(), action_key="taken")
    refused("num_envs=2, but there are 4", IsaacLab(), replay(num_envs=2))
    refused("many environments at once", cartpole())
    refused('set its metadata\\["autoreset_mode"\\]', Physics())
    refused("Buffer or DeviceReplay", IsaacLab(), [])
    (agents := IsaacLab()).possible_agents = ["left", "right"]
    refused("multi_agent_to_single_agent", agents)

    class PolicyOnly(gym.Wrapper):
        def reset(self, **options):
            return self.env.reset()[0]["policy"], {}

        def step(self, action):
            obs, *rest = self.env.step(action)
            return obs["policy"], *rest

    refused("must be batched like the observations", PolicyOnly(IsaacLab()))
