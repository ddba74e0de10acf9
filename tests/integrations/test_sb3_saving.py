"""What Stable-Baselines3 saves of shared demonstrations opens after they have gone."""

import gc
import sys

import gymnasium as gym
import pytest
from stable_baselines3 import DQN

import replaybank as rb
from replaybank.integrations.sb3 import ReplayBuffer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared=True needs Linux")


def demonstrate(demos):
    env = rb.record(gym.make("CartPole-v1"), demos)
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass


def model_with_shared_demos():
    demonstrate(demos := rb.Buffer(100, shared=True))
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"demos": demos}}
    return DQN("MlpPolicy", "CartPole-v1", buffer_size=100, **options), demos


def test_a_model_attaches_to_them_while_they_live_and_then_has_their_steps(tmp_path):
    model, demos = model_with_shared_demos()
    model.save(tmp_path / "model")
    saved = demos.read()
    demonstrate(demos)
    assert DQN.load(tmp_path / "model").replay_buffer.demos.read() == demos.read() != saved
    del model, demos
    gc.collect()
    assert DQN.load(tmp_path / "model").replay_buffer.demos.read() == saved


def test_loading_a_replay_buffer_says_that_they_are_no_longer_live(tmp_path):
    model, demos = model_with_shared_demos()
    model.save_replay_buffer(tmp_path / "replay.pkl")
    with pytest.warns(rb.ReplayWarning, match="were a shared buffer"):
        model.load_replay_buffer(tmp_path / "replay.pkl")
    assert model.replay_buffer.demos.read() == demos.read()
