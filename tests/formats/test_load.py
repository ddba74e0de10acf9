"""`like=`, `capacity=` and `progress=`."""

import gymnasium as gym
import numpy as np
import pytest
from formats.samples import ends, rows
from gymnasium import spaces

from replaybank import InputError, Sampler, load

ARRAYS = {"obs": [0, 1, 2], "actions": [0, 1, 2], "rewards": [0, 0, 0], "timeouts": [0, 1, 1]}


def test_like_casts_and_drops_axes_of_one(saved):
    like = (spaces.Box(0, 9, (1,)), spaces.Discrete(3))
    batch = load(saved(rows(3, actions=[[0.0], [1.0], [2.0]], dones=[0, 0, 1])), like=like).read()
    assert (batch.obs.shape, batch.obs.dtype, batch.action.tolist()) == (
        (3, 1),
        np.float32,
        [0, 1, 2],
    )


def test_a_loaded_buffer_takes_additions_only_if_given_a_capacity():
    arrays = rows(100, timeouts=np.arange(100) == 99)
    buffer = load(arrays)
    assert len(buffer) == 100 and Sampler(buffer).can_sample()
    with pytest.raises(InputError, match="capacity="):
        buffer.add(0.0, 0, 0.0, 1.0, False, False)
    assert load(arrays, capacity=101).add(0.0, 0, 0.0, 1.0, False, False) == 100


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_vector_environment_supplies_its_own_time_limit(mode):
    envs = gym.make_vec("CartPole-v1", 2, mode, max_episode_steps=2)
    buffer = load(rows(2, obs=np.zeros((2, 4)), dones=[0, 1]), like=envs)
    envs.close()
    assert ends(buffer) == [(2, "truncated")]


def test_only_a_long_read_shows_progress(capsys, monkeypatch):
    load(ARRAYS)
    monkeypatch.setattr("replaybank._formats.load._QUIET_SECONDS", 0)
    load(ARRAYS, progress=False)
    assert capsys.readouterr() == ("", "")
    load(ARRAYS)
    printed = capsys.readouterr()
    assert "reading" in printed.err and not printed.out


def test_steps_reach_the_store_with_nothing_left_to_convert(monkeypatch):
    monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 100)
    monkeypatch.setattr("replaybank._store.writing._converted", None)
    arrays = rows(9, dones=np.arange(9) == 8, cost=np.arange(18, dtype=">i4")[::2])
    steps = load(arrays, like=(spaces.Box(0, 9, (1,)), spaces.Discrete(9))).read()
    assert steps.obs.dtype == np.float32 and steps.cost.tolist() == list(range(0, 18, 2))
