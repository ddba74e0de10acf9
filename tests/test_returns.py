"""Returns and advantages, and Stable-Baselines3 as an oracle for them and for n-step rows."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import add_episode, buffer_of
from stable_baselines3.common.buffers import NStepReplayBuffer, RolloutBuffer

from replaybank import Buffer, InputError, Sampler, Transition, advantages, returns

SPACES = (spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
TIMES, STREAMS, GAMMA = 200, 4, 0.9


def vector_steps():
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((STREAMS, 2), np.float32)
    for _ in range(TIMES):
        next_obs, resets = rng.standard_normal((2, STREAMS, 2), np.float32)
        ending = rng.integers(12, size=STREAMS)
        action, reward = rng.random((STREAMS, 1), np.float32), rng.random(STREAMS, np.float32)
        yield obs, action, reward, next_obs, ending == 0, ending == 1
        obs = np.where(ending[:, None] < 2, resets, next_obs)


def value(obs):
    return obs[:, 0] * 3


@pytest.mark.parametrize("n_step", [1, 3, 7])
def test_n_step_rows_equal_stable_baselines(n_step):
    ours = Buffer(120 * STREAMS, like=SPACES)
    theirs = NStepReplayBuffer(120 * STREAMS, *SPACES, "cpu", STREAMS, n_steps=n_step, gamma=GAMMA)
    for step in vector_steps():
        obs, action, reward, next_obs, terminated, truncated = step
        ours.add_vector(*step)
        infos = [{"TimeLimit.truncated": flag} for flag in truncated]
        theirs.add(obs, next_obs, action, reward, terminated | truncated, infos)
    expected, held = theirs.sample(4000), ours.read()
    id_of = dict(zip(map(bytes, held.obs), held.id, strict=True))
    ids = [id_of[bytes(obs)] for obs in expected.observations.numpy()]
    rows = Sampler(ours, view=Transition(n_step, GAMMA)).read(ids)
    assert np.array_equal(rows.next_obs, expected.next_observations)
    assert np.array_equal(rows.terminated, expected.dones[:, 0])
    np.testing.assert_allclose(rows.reward, expected.rewards[:, 0], rtol=1e-5)
    np.testing.assert_allclose(
        rows.discount, (expected.discounts * (1 - expected.dones))[:, 0], rtol=1e-5
    )


@pytest.mark.parametrize("lam", [0.0, 0.95, 1.0])
def test_advantages_equal_stable_baselines(lam):
    ours = Buffer(TIMES * STREAMS, like=SPACES)
    theirs = RolloutBuffer(TIMES, *SPACES, "cpu", gae_lambda=lam, gamma=GAMMA, n_envs=STREAMS)
    ended = np.ones(STREAMS, bool)
    for step in vector_steps():
        obs, action, reward, next_obs, terminated, truncated = step
        ours.add_vector(*step)
        bootstrapped = reward + truncated * GAMMA * value(next_obs)  # as its rollout collector does
        theirs.add(obs, action, bootstrapped, ended, torch.tensor(value(obs)), torch.zeros(STREAMS))
        ended = terminated | truncated
    theirs.compute_returns_and_advantage(torch.tensor(value(next_obs)), ended)
    np.testing.assert_allclose(
        advantages(ours, value, GAMMA, lam), theirs.advantages.ravel(), atol=1e-5
    )
    if lam == 1:
        np.testing.assert_allclose(
            returns(ours, GAMMA, value=value), theirs.returns.ravel(), atol=1e-5
        )


def test_the_value_function_sees_each_observation_once_in_large_chunks():
    buffer, sizes = buffer_of(300, 300, end="truncated"), []
    advantages(buffer, lambda obs: sizes.append(len(obs)) or torch.zeros(len(obs), 1), 0.9, 0.9)
    assert sorted(sizes) == [2, 600]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [(2, [3, 2]), ("cost", [6, 4]), (lambda steps: steps.obs, [0.5, 1])],
)
def test_the_reward_can_be_replaced(reward, expected):
    buffer = Buffer(9)
    add_episode(buffer, 0, 2, cost=4)
    assert returns(buffer, 0.5, reward=reward).tolist() == expected


def test_error_does_not_build_up_over_a_long_episode():
    count = 1_000_000
    buffer, none = Buffer(count), np.zeros(count, bool)
    buffer.extend(np.arange(count), none, np.full(count, 0.1), np.arange(count) + 1, none, none)
    assert returns(buffer, 1.0)[0] == pytest.approx(count * 0.1, rel=1e-6)


def test_steps_added_during_the_value_call_are_left_out():
    buffer = buffer_of(2, capacity=9, end=None)

    def value_that_writes(obs):
        add_episode(buffer, 2, 1)
        return obs * 0 + 10

    assert returns(buffer, 1.0, value=value_that_writes).tolist() == [12, 11]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda obs: np.zeros(7), "value function's result must have shape"),
        (lambda obs: obs * np.nan, "must be finite"),
        ((np.zeros(2), np.zeros(3)), "aligned with buffer.ids"),
        ((np.zeros(3), [0, np.nan, 0]), "target of step 1 is not finite"),
        (np.zeros(3), "a pair of arrays"),
        (None, "need a value"),
    ],
)
def test_a_bad_value_is_refused(value, named):
    with pytest.raises(InputError, match=named):
        advantages(buffer_of(3), value, 0.9, 0.9)


def two_agents(end):
    """Interleaved episodes of four steps. Each step's `mood` is a tenth of its observation."""
    buffer = Buffer(20)
    for t in range(4):
        for agent in (1, 2):
            obs, last = 10.0 * agent + t, t == 3
            flags = (last and end == "terminated", last and end in ("truncated", "unknown"))
            next_obs = None if last and end == "unknown" else obs + 1
            buffer.add(obs, 0, t, next_obs, *flags, stream=agent, mood={"now": obs / 10})
    buffer.label([0, 1], context=[[1.0], [2.0]], task=["a", "bb"])
    return buffer


def assert_same_targets(buffer, given, fields, plain, ids=None):
    for target, more in ((returns, {}), (advantages, {"lam": 0.7})):
        found = target(buffer, value=given, gamma=GAMMA, fields=fields, ids=ids, **more)
        expected = target(buffer, value=plain, gamma=GAMMA, ids=ids, **more)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("end", ["terminated", "truncated", "unknown", None])
@pytest.mark.parametrize("ids", [None, [5, 2, 2], []])
def test_labels_and_times_reach_the_value_with_their_observations(end, ids):
    def given(obs, *, context, task, t, stream):
        return obs * context[:, 0] + 100 * np.char.str_len(task) + t**2 + stream

    def plain(obs):
        return (obs + 101) * (obs // 10) + (obs % 10) ** 2

    assert_same_targets(two_agents(end), given, ["context", "task", "t", "stream"], plain, ids)


@pytest.mark.parametrize("end", ["terminated", "unknown"])
def test_a_next_observation_has_its_own_steps_fields(end):
    given, plain = (lambda obs, mood: obs * mood["now"]), (lambda obs: obs * obs / 10)
    assert_same_targets(two_agents(end), given, ["mood.now"], plain)


@pytest.mark.parametrize("end", ["truncated", None])
def test_a_final_observation_has_no_steps_fields(end):
    with pytest.raises(InputError, match="step 6 bootstraps .* 'mood'. Make it a label"):
        advantages(two_agents(end), lambda obs, mood: obs, GAMMA, 1, fields=["mood"])


def test_only_the_episodes_of_the_ids_need_the_fields():
    buffer = buffer_of(2, 2, end="truncated")
    buffer.label(0, context=3.0)
    options = {"value": lambda obs, context: context, "reward": lambda steps: steps.context}
    assert returns(buffer, 1, fields=["context"], ids=[1, 0], **options).tolist() == [6, 9]
    with pytest.raises(InputError, match="context"):
        returns(buffer, 1, fields=["context"], **options)


def test_fields_must_exist_and_have_a_function_to_go_to():
    with pytest.raises(InputError, match="no field 'contxt'"):
        returns(buffer_of(2), 1, value=lambda obs, contxt: obs, fields=["contxt"])
    with pytest.raises(InputError, match="there is none"):
        returns(buffer_of(2), 1, fields=["t"])
