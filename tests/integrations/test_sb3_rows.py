"""The adapter's rows against those of Stable-Baselines3's own buffers, given the same steps."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common import buffers

from replaybank import ReplayError, ReplayWarning, load, restore, save
from replaybank._nested import leaves
from replaybank.integrations.sb3 import ReplayBuffer, SQILReplayBuffer

ENVS, TIMES = 3, 60
VECTOR = spaces.Box(-9, 9, (2,))
OBSERVATIONS = [
    VECTOR,
    spaces.Box(0, 255, (2, 5, 5), np.uint8),
    spaces.Discrete(10**9),
    spaces.Dict(a=VECTOR, b=spaces.Discrete(4), c=spaces.MultiBinary(3)),
]
ACTIONS = [spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3), spaces.MultiDiscrete([2, 3])]


class Normalizer:
    """Like VecNormalize, with clipping, so that the order of normalising and summing shows."""

    norm_reward = True

    def normalize_obs(self, obs):
        return obs * 2

    def normalize_reward(self, reward):
        return np.clip(reward * 3, 0, 1)


def fill(targets, observation_space, action_space):
    observations, actions = batch_space(observation_space, ENVS), batch_space(action_space, ENVS)
    observations.seed(0), actions.seed(0)
    rng, obs = np.random.default_rng(0), observations.sample()
    for _ in range(TIMES):
        next_obs, ending = observations.sample(), rng.integers(8, size=ENVS)
        infos = [{"TimeLimit.truncated": end == 1} for end in ending]
        step = (obs, next_obs, actions.sample(), rng.random(ENVS, np.float32), ending < 2, infos)
        for target in targets:
            target.add(*pickle.loads(pickle.dumps(step)))
        obs = next_obs


def assert_same_rows(ours, theirs, normalizer=None):
    def by_observation(samples):
        columns = [leaf.reshape(len(leaf), -1).double() for leaf in leaves(samples.observations)]
        keys, first = np.unique(torch.cat(columns, 1).numpy(), axis=0, return_index=True)
        return len(keys), [None if leaf is None else leaf[first] for leaf in leaves(tuple(samples))]

    own, expected = ours.sample(4000, normalizer), theirs.sample(4000, normalizer)
    (count, own_rows), (_, expected_rows) = by_observation(own), by_observation(expected)
    assert type(own) is type(expected) and ours.size() == theirs.size() and count == 40 * ENVS
    for found, wanted in zip(own_rows, expected_rows, strict=True):
        torch.testing.assert_close(found, wanted)


pytestmark = pytest.mark.filterwarnings("ignore:episodes keep starting")


@pytest.mark.parametrize("action_space", ACTIONS)
@pytest.mark.parametrize("observation_space", OBSERVATIONS)
def test_rows_equal_those_of_the_plain_buffers(observation_space, action_space):
    kind = (
        buffers.DictReplayBuffer
        if isinstance(observation_space, spaces.Dict)
        else buffers.ReplayBuffer
    )
    pair = [
        own(40 * ENVS, observation_space, action_space, "cpu", ENVS) for own in (ReplayBuffer, kind)
    ]
    fill(pair, observation_space, action_space)
    assert_same_rows(*pair)


@pytest.mark.parametrize("normalizer", [None, Normalizer()])
@pytest.mark.parametrize("n_steps", [1, 4])
def test_rows_equal_those_of_the_n_step_buffer_also_after_pickling(n_steps, normalizer):
    arguments = (40 * ENVS, VECTOR, VECTOR, "cpu", ENVS)
    ours = ReplayBuffer(*arguments, n_steps=n_steps, gamma=0.9)
    theirs = (
        buffers.NStepReplayBuffer(*arguments, n_steps=4, gamma=0.9)
        if n_steps > 1
        else buffers.ReplayBuffer(*arguments)
    )
    fill([ours, theirs], VECTOR, spaces.Box(-1, 1, (2,)))
    assert_same_rows(ours, theirs, normalizer)
    copy = pickle.loads(pickle.dumps(ours))
    torch.testing.assert_close(tuple(copy.sample(9, normalizer)), tuple(ours.sample(9, normalizer)))


def demo(**changes):
    return {"obs": [[0.0, 0.0]], "acts": [[7.5]], "next_obs": [[1.0, 1.0]], "dones": [1], **changes}


def test_demonstration_actions_are_rescaled_and_sqil_rewards_are_one_and_zero():
    buffer = SQILReplayBuffer(9, VECTOR, spaces.Box(0, 10, (1,)), "cpu", expert_data=demo())
    buffer.add(np.ones((1, 2)), np.zeros((1, 2)), np.array([[0.5]]), np.array([5.0]), [False], [{}])
    samples = buffer.sample(4, Normalizer())
    assert (samples.actions == 0.5).all() and samples.rewards[:, 0].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("as_buffer", [False, True])
def test_demonstrations_that_do_not_fit_are_refused_with_both_shapes(as_buffer):
    demos = demo(acts=[[1.0, 2.0, 3.0]], rews=[0])
    with pytest.raises(ReplayError, match=r"action.*\(3,\).*\(1,\)"):
        ReplayBuffer(9, VECTOR, spaces.Box(0, 10, (1,)), demos=load(demos) if as_buffer else demos)


def test_n_steps_without_gamma_is_refused():
    with pytest.raises(ReplayError, match="gamma"):
        ReplayBuffer(9, VECTOR, VECTOR, n_steps=3)


@pytest.mark.parametrize("as_buffer", [False, True])
def test_demonstrated_images_are_transposed_as_the_environments_are(as_buffer):
    images = np.random.default_rng(0).integers(0, 256, (2, 1, 6, 5, 3), np.uint8)
    demos = demo(obs=images[0], next_obs=images[1], rews=[0])
    as_stored, actions = spaces.Box(0, 255, (3, 6, 5), np.uint8), spaces.Box(0, 10, (1,))
    buffer = ReplayBuffer(9, as_stored, actions, demos=load(demos) if as_buffer else demos)
    samples = pickle.loads(pickle.dumps(buffer)).sample(1)
    assert np.array_equal(samples.next_observations, images[1].transpose(0, 3, 1, 2))


def test_demonstrated_actions_outside_the_space_are_refused_or_clipped():
    with pytest.raises(ReplayError, match="outside Discrete"):
        ReplayBuffer(9, VECTOR, spaces.Discrete(2), demos=load(demo(acts=[5], rews=[0])))
    with pytest.warns(ReplayWarning, match="clipped"):
        buffer = ReplayBuffer(9, VECTOR, spaces.Box(-2, 2, (1,)), demos=load(demo(rews=[0])))
    assert buffer.sample(1).actions == 1


def test_the_size_follows_a_restored_source(tmp_path):
    filled, resumed = (ReplayBuffer(100 * ENVS, VECTOR, VECTOR, "cpu", ENVS) for _ in range(2))
    fill([filled], VECTOR, VECTOR)
    save(filled.source, tmp_path)
    restore(resumed.source, tmp_path)
    assert resumed.size() == TIMES


def test_one_distribution_without_priorities_is_refused():
    with pytest.raises(ReplayError, match="demo_share=None.*priorities"):
        ReplayBuffer(9, VECTOR, spaces.Box(0, 10, (1,)), demos=demo(rews=[0]), demo_share=None)


def test_the_view_cannot_be_changed_under_the_discounts():
    source = ReplayBuffer(9, VECTOR, VECTOR, n_steps=3, gamma=0.9).source
    with pytest.raises(ReplayError, match="its own n_steps and gamma"):
        source.view = source.view
