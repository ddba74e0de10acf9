"""Other people's files, against the counts in their manifest."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import public_data

from replaybank import ReplayWarning, Sampler, load

pytestmark = pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")


def entry(name):
    datasets = json.loads(public_data("MANIFEST.json").read_text())["datasets"]
    found = next(dataset for dataset in datasets if dataset["name"] == name)
    return public_data(found["path"]), found["ground_truth"]


@pytest.mark.parametrize(
    "name",
    [
        *("d4rl/maze2d-umaze", "d4rl/pushball-expert-5k"),
        *("sb2-gail/cartpole", "sb2-gail/pendulum"),
        *("imitation/cartpole-npz", "imitation/pendulum-npz"),
        *("d3rlpy/cartpole-v1", "d3rlpy/pendulum-v1"),
        "flat-npz/cartpole-imitation-2019",
    ],
)
def test_the_counts_equal_the_manifests(name):
    path, truth = entry(name)
    buffer = load(path)
    steps, lengths = buffer.read(), [episode.size for episode in buffer.episodes]
    assert (len(lengths), sum(lengths), len(buffer)) == (truth["episodes"], *[truth["steps"]] * 2)
    assert (lengths[0], min(lengths), max(lengths)) == tuple(
        truth[key] for key in ("first_episode_length", "min_length", "max_length")
    )
    assert steps.reward.sum(dtype=np.float64) == pytest.approx(truth["reward_sum"], rel=1e-7)
    assert truth["terminated"] in (None, steps.terminated.sum())


@pytest.mark.parametrize("name", ["sb2-gail/pendulum", "imitation/pendulum-npz"])
def test_pendulum_ends_are_truncations_and_rows_follow_its_dynamics(name):
    path, truth = entry(name)
    env = gym.make("Pendulum-v1")
    buffer = load(path, like=env)
    assert (buffer.read().terminated.sum(), buffer.read().truncated.sum()) == (0, truth["episodes"])
    batch = Sampler(buffer, seed=0).sample(20_000)
    speed = batch.obs[:, 2] + (15 * batch.obs[:, 1] + 3 * batch.action[:, 0]) * 0.05
    np.testing.assert_allclose(batch.next_obs[:, 2], speed.clip(-8, 8), atol=1e-4)


def test_cartpole_episodes_at_the_cap_are_truncations_given_the_environment():
    path, truth = entry("imitation/cartpole-npz")
    with pytest.warns(ReplayWarning, match="time_limit=500"):
        assert load(path).read().terminated.sum() == truth["episodes"]
    steps = load(path, like=gym.make("CartPole-v1")).read()
    assert steps.truncated.sum() == truth["episodes_at_max_length"]


def test_stable_baselines_returns_match_its_own_checksum():
    path, _ = entry("sb2-gail/cartpole")
    buffer = load(path)
    assert buffer.read().action.ndim == 1
    assert [e.reward.sum() for e in buffer.episodes] == np.load(path)["episode_returns"].tolist()
