"""Minari exports, with the minari package as the oracle."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import add_episode, buffer_of

import replaybank as rb
from replaybank._nested import map_leaves

SPACES = spaces.Dict(
    image=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    pair=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Box(-1, 2, (), np.float64))),
    many=spaces.MultiDiscrete([2, 5], start=[1, 0]),
    bits=spaces.MultiBinary(3),
    flags=spaces.Box(0, 1, (2,), bool),
    wide=spaces.Box(0, 9, (2,), np.uint64),
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def test_a_recording_opens_by_id_and_recovers_its_environment(root):
    env = gym.make("CartPole-v1", max_episode_steps=12)
    buffer = rb.Buffer(500, like=env)
    recorder = rb.record(env, buffer)
    for seed in range(12):
        recorder.reset(seed=seed)
        while not any(recorder.step(int(seed % 2 or len(buffer) % 2))[2:4]):
            pass
    rb.export(buffer, root / "mine" / "cartpole-v2", like=env)
    assert list(minari.list_local_datasets()) == ["mine/cartpole-v2"]
    dataset = minari.load_dataset("mine/cartpole-v2")
    assert (dataset.total_steps, dataset.spec.version) == (len(buffer), 2)
    assert dataset.observation_space == env.observation_space
    assert dataset.recover_environment().spec.max_episode_steps == 12
    facts = dataset.storage.get_episode_metadata(range(12))
    for theirs, ours, fact in zip(dataset, buffer.episodes, facts, strict=True):
        np.testing.assert_array_equal(theirs.observations[:-1], ours.obs, strict=True)
        np.testing.assert_array_equal(theirs.observations[1:], ours.next_obs)
        np.testing.assert_array_equal(theirs.actions, ours.action, strict=True)
        np.testing.assert_array_equal(theirs.terminations, ours.terminated, strict=True)
        np.testing.assert_array_equal(theirs.truncations, ours.truncated, strict=True)
        assert fact["rewards_sum"] == theirs.rewards.sum() == fact["total_steps"] == ours.size
        assert repr(theirs)
    assert {bool(episode.truncations[-1]) for episode in dataset} == {False, True}


@pytest.mark.parametrize("given", [True, False])
def test_values_lie_in_the_spaces_and_images_are_lossless(tmp_path, given):
    SPACES.seed(0)
    like, seen = (SPACES, spaces.Discrete(9)), [SPACES.sample() for _ in range(5)]
    buffer = rb.Buffer(4, like=like)
    for t in range(4):
        buffer.add(seen[t], t, 0, seen[t + 1], False, t == 3, cost=t + 1, infos={"lives": 7})
    rb.export(buffer, tmp_path / "no version", "minari", like=like if given else None)
    dataset = minari.MinariDataset(tmp_path / "no version" / "data")
    assert dataset.spec.dataset_id == "no_version-v0"
    assert dataset.action_space == spaces.Discrete(9 if given else 4)
    assert (dataset.observation_space == SPACES) == given
    (episode,) = dataset
    for t, obs in enumerate(seen):
        row = map_leaves(lambda leaf, t=t: np.asarray(leaf[t]), episode.observations)
        assert dataset.observation_space.contains(row)
        map_leaves(np.testing.assert_array_equal, row, obs)
    assert episode.infos["cost"].tolist() == [0, 1, 2, 3, 4]
    assert episode.infos["lives"].tolist() == [0, 7, 7, 7, 7]


def test_a_derived_discrete_space_covers_final_observations(tmp_path):
    buffer = rb.Buffer(1)
    buffer.add(-2, 2**62, 0, 5, True, False)
    rb.export(buffer, tmp_path / "a-v0")
    dataset = minari.MinariDataset(tmp_path / "a-v0" / "data")
    assert dataset.observation_space == spaces.Discrete(8, start=-2)
    assert dataset.action_space.contains(np.asarray(dataset[0].actions[0]))


def test_unknown_finals_never_pass_for_a_state_to_bootstrap_from(tmp_path):
    buffer = buffer_of(2, capacity=5, end="unknown")
    buffer.add(50.0, 0, 1, None, True, False)
    add_episode(buffer, 100, 2, "truncated")
    with pytest.warns(rb.ReplayWarning, match="1 t.*ated episodes have no final") as caught:
        rb.export(buffer, tmp_path / "a-v0")
    assert len(caught) == 2
    dataset = minari.MinariDataset(tmp_path / "a-v0" / "data")
    for episode, obs in zip(dataset, ([0, 1, np.nan], [50, 50], [100, 101, 102]), strict=True):
        np.testing.assert_array_equal(episode.observations, obs)


def test_integer_observations_lose_the_step_instead(tmp_path):
    buffer = rb.Buffer(4)
    buffer.extend([1, 2, 3, 10], [0] * 4, [1] * 4, None, [0] * 4, [0, 0, 1, 1])
    with pytest.warns(rb.ReplayWarning, match="2 truncated episodes.*last steps were left out"):
        rb.export(buffer, tmp_path / "a-v0")
    (episode,) = minari.MinariDataset(tmp_path / "a-v0" / "data")
    assert episode.observations.tolist() == [1, 2, 3]
    assert episode.truncations.tolist() == [False, True]


def test_like_must_fit(tmp_path):
    with pytest.raises(rb.InputError, match="like has the shapes"):
        rb.export(buffer_of(2), tmp_path / "a-v0", like=gym.make("CartPole-v1"))
    with pytest.warns(
        rb.ReplayWarning, match="obs was written as float64, but its space is float32"
    ):
        rb.export(buffer_of(2), tmp_path / "a-v0", like=(spaces.Box(0, 9, ()), spaces.Discrete(2)))


def test_a_vector_environment_gives_one_member(tmp_path):
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    buffer = rb.Buffer(1, like=envs)
    buffer.add(np.zeros(4), 0, 1, np.ones(4), True, False)
    rb.export(buffer, tmp_path / "a-v0", like=envs)
    recovered = minari.MinariDataset(tmp_path / "a-v0" / "data").recover_environment()
    assert recovered.observation_space == envs.single_observation_space


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.filterwarnings("ignore:`.*` is set to None", "ignore:`eval_env`", "ignore:env_spec")
def test_overwrite_replaces_what_minari_wrote(root, data_format):
    episode = minari.data_collector.EpisodeBuffer(
        observations=[0, 1], actions=[0], rewards=[0.0], terminations=[True], truncations=[False]
    )
    both = dict.fromkeys(("observation_space", "action_space"), spaces.Discrete(2))
    minari.create_dataset_from_buffers("a-v0", [episode], data_format=data_format, **both)
    rb.export(buffer_of(2, 3), root / "a-v0", overwrite=True)
    assert [len(episode) for episode in minari.load_dataset("a-v0")] == [2, 3]
