"""Other people's files, against the counts in public_data.toml."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import public_set

from replaybank import Batch, ReplayWarning, Sampler, load

pytestmark = pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")


# Only where a file's names are its own invention, or it leaves the time limit unsaid.
OPTIONS = {
    "episode-arrays/mountaincar-human": {"columns": {"obs": "array[0:2]", "action": "array[2]"}},
    "csv/acrobot-coach": {"time_limit": 500},
}
SETS = [
    *("d4rl/maze2d-umaze", "d4rl/pushball-expert-5k", "minari/door-human-v2"),
    *("d3rlpy/cartpole-v1", "d3rlpy/pendulum-v1", "robomimic/robosuite-lift"),
    *("imitation/cartpole-npz", "imitation/pendulum-npz", "sb2-gail/cartpole", "sb2-gail/pendulum"),
    *("flat-npz/cartpole-imitation-2019", "lerobot/g1-v21", "zarr/pusht-cchi-v7"),
    *("episode-arrays/fetch-pickplace-td3fd", "episode-arrays/mountaincar-human"),
    *("rllib/cartpole-rows-jsonl", "rllib/cartpole-parquet", "csv/acrobot-coach"),
]


@pytest.mark.parametrize("name", SETS)
def test_the_counts_are_the_files_own(name):
    path, truth = public_set(name)
    buffer = load(path, **OPTIONS.get(name, {}))
    steps, lengths = buffer.read(), [episode.size for episode in buffer.episodes]
    assert (len(lengths), sum(lengths), len(buffer)) == (truth["episodes"], *[truth["steps"]] * 2)
    assert (lengths[0], min(lengths), max(lengths)) == tuple(
        truth[key] for key in ("first_episode_length", "min_length", "max_length")
    )
    assert steps.reward.sum(dtype=np.float64) == pytest.approx(truth.get("reward_sum", 0), rel=1e-7)
    assert truth.get("terminated") in (None, steps.terminated.sum())
    assert truth.get("truncated") in (None, steps.truncated.sum())
    picked = load(path, episodes=[-1, 0], **OPTIONS.get(name, {})).episodes
    for member, whole in zip(picked, (buffer.episodes[-1], buffer.episodes[0]), strict=True):
        assert Batch(member, id=0) == Batch(whole, id=0)


@pytest.mark.parametrize("name", ["sb2-gail/pendulum", "imitation/pendulum-npz"])
def test_pendulum_ends_are_truncations_and_rows_follow_its_dynamics(name):
    path, truth = public_set(name)
    env = gym.make("Pendulum-v1")
    buffer = load(path, like=env)
    assert (buffer.read().terminated.sum(), buffer.read().truncated.sum()) == (0, truth["episodes"])
    batch = Sampler(buffer, seed=0).sample(20_000)
    speed = batch.obs[:, 2] + (15 * batch.obs[:, 1] + 3 * batch.action[:, 0]) * 0.05
    np.testing.assert_allclose(batch.next_obs[:, 2], speed.clip(-8, 8), atol=1e-4)


def test_cartpole_episodes_at_the_cap_are_truncations_given_the_environment():
    path, truth = public_set("imitation/cartpole-npz")
    with pytest.warns(ReplayWarning, match="time_limit=500"):
        assert load(path).read().terminated.sum() == truth["episodes"]
    steps = load(path, like=gym.make("CartPole-v1")).read()
    assert steps.truncated.sum() == truth["episodes_at_max_length"]


def test_stable_baselines_returns_match_its_own_checksum():
    path, _ = public_set("sb2-gail/cartpole")
    buffer = load(path)
    assert buffer.read().action.ndim == 1
    assert [e.reward.sum() for e in buffer.episodes] == np.load(path)["episode_returns"].tolist()


def test_fetch_rewards_follow_from_the_goals_as_loaded():
    steps = load(public_set("episode-arrays/fetch-pickplace-td3fd")[0]).read()
    distance = np.linalg.norm(steps.next_obs["achieved_goal"] - steps.obs["desired_goal"], axis=1)
    assert steps.next_known.all()
    np.testing.assert_array_equal(steps.reward, -1.0 * (distance > 0.05))


def test_mountaincar_follows_its_dynamics_once_states_are_taken_to_follow_actions():
    path, _ = public_set("episode-arrays/mountaincar-human")

    def agreement(**columns):
        steps = load(path, columns={"action": "array[2]", **columns}).read()
        speed = steps.obs[:, 1] + (steps.action - 1) / 1000 - np.cos(3 * steps.obs[:, 0]) / 400
        free = steps.next_known & (steps.next_obs[:, 0] > -1.2)  # of the wall
        return np.isclose(steps.next_obs[:, 1], speed.clip(-0.07, 0.07), atol=1e-6)[free].mean()

    assert agreement(obs=None, next_obs="array[0:2]") > 0.99 > agreement(obs="array[0:2]")


def test_pusht_keeps_every_key_as_an_observation():
    path, truth = public_set("zarr/pusht-cchi-v7")
    steps = load(path).read()
    assert set(steps.obs) == {"state", "keypoint", "n_contacts"}
    assert steps.action.sum(dtype=np.float64) == truth["action_sum"]
