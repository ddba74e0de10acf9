"""HerReplayBuffer with goals changed when an episode is written."""

import pickle

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from replaybank import Buffer, Hindsight, InputError, add_hindsight, record
from replaybank.integrations.sb3 import HerReplayBuffer, PrioritizedDQN

COPIES = "hindsight copies"


def reward(achieved, desired, info):
    return (achieved == desired).all(-1) - 1.0


def replay_for(env, size=10_000, **options):
    spaces = env.observation_space, env.action_space
    return HerReplayBuffer(size, *spaces, env, "cpu", env.num_envs, seed=0, **options)


def play(env, replays, steps):
    obs, rng = env.reset(), np.random.default_rng(steps)
    for _ in range(steps):
        action = rng.integers(5, size=env.num_envs)
        following, earned, done, infos = env.step(action)
        finals = {key: values.copy() for key, values in following.items()}
        for row, key in ((row, key) for row in done.nonzero()[0] for key in finals):
            finals[key][row] = infos[row]["terminal_observation"][key]
        for replay in replays:
            replay.add(obs, finals, action, earned, done, infos)
        obs = following


def episodes_of(buffer, copies):
    """In an order that depends only on their values."""
    return sorted(
        (
            e.obs["desired_goal"].tolist(),
            e.action.tolist(),
            e.reward.tolist(),
            e.terminated.tolist(),
        )
        for e in buffer.episodes
        if (buffer.read(e.id[:1], ["stream"]).stream.tolist() == [COPIES]) == copies
    )


@pytest.fixture
def env():
    return make_vec_env(lambda: BitFlippingEnv(5), 3, seed=0)


def test_each_episode_is_copied_once_as_add_hindsight_would_however_it_ends(env):
    plain, written = (
        replay_for(env),
        replay_for(env, relabel="write", goal_selection_strategy="final"),
    )
    play(env, [plain, written], 13)
    play(env, [plain, written], 7)  # after a reset that the buffers are not told of
    written = pickle.loads(pickle.dumps(written))
    written.set_env(env)
    for replay in (plain, written, written):
        replay.truncate_last_trajectory()
    add_hindsight(plain.steps, expected := Buffer(1000), Hindsight(reward, strategy="final"))
    assert episodes_of(written.steps, True) == episodes_of(expected, True) and len(expected) == 60
    assert episodes_of(written.steps, False) == episodes_of(plain.steps, False)
    batch = written.draw(50)
    assert (batch.obs["desired_goal"] == written.steps.read(batch.id).obs["desired_goal"]).all()


def test_future_copies_end_at_their_goals_and_follow_the_seed(env):
    replays = [replay_for(env, relabel="write", n_sampled_goal=3) for _ in range(2)]
    play(env, replays, 12)
    copies, originals = (episodes_of(replays[0].steps, kind) for kind in (True, False))
    assert len(copies) == 3 * len(originals) > 0
    assert all(rewards[-1] == 0 for _, _, rewards, _ in copies)
    assert replays[0].steps.read() == replays[1].steps.read()


def test_an_episode_that_has_lost_its_start_is_copied_from_what_is_held(env):
    replay = replay_for(env, 6, relabel="write", goal_selection_strategy="final")
    play(env, [replay], 4)
    held = replay.steps.read()
    replay.truncate_last_trajectory()
    steps = replay.steps.read(fields=["action", "stream"])
    assert set(steps.stream) == {COPIES} and sorted(steps.action) == sorted(held.action)


def test_a_model_learns_and_is_saved_with_copies_and_demonstrations(env, tmp_path):
    shown = record(single := BitFlippingEnv(5), demos := Buffer(10, like=single))
    shown.reset(seed=0)
    shown.step(0)
    options = {"relabel": "write", "demos": demos}
    model = PrioritizedDQN(
        "MultiInputPolicy",
        env,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs=options,
        n_steps=3,
        learning_starts=30,
        buffer_size=1000,
    ).learn(48)
    batch = model.replay_buffer.draw(20_000)  # the one demonstration is drawn seldom
    assert set(batch.source[batch.relabeled]) == {0} and len(demos) == 1
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = PrioritizedDQN.load(tmp_path / "model", env=env)
    loaded.load_replay_buffer(tmp_path / "replay")
    before = len(loaded.replay_buffer.steps)
    assert len(loaded.learn(24).replay_buffer.steps) > before + 24


@pytest.mark.parametrize(
    "options", [{"relabel": True}, {"relabel": "write", "n_sampled_goal": 0.5}]
)
def test_bad_options_are_refused_when_it_is_built(env, options):
    with pytest.raises(InputError, match=list(options)[-1]):
        replay_for(env, **options)
