"""A shared buffer that another process is writing to is exported, and gives demonstrations."""

import time

import actors
import numpy as np
import pytest

import replaybank as rb


def wait_for_steps_after(buffer, step_id):
    deadline = time.monotonic() + 120
    while not len(buffer) or buffer.ids[-1] <= step_id:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return buffer.ids[-1]


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@pytest.mark.parametrize("name", ["steps.npz", "steps.hdf5", "steps.parquet", "steps-v0"])
def test_an_export_is_of_one_moment_while_other_processes_write(start, tmp_path, name):
    buffer = rb.Buffer(300, frame_stack=actors.STACK, shared=True)
    writers = [start(actors.write_until_shut_down, buffer, writer) for writer in (1, 2)]
    newest = 0
    for _ in range(3):
        newest = wait_for_steps_after(buffer, newest + 300)
        rb.export(buffer, tmp_path / name, overwrite=True)
        steps = rb.load(tmp_path / name).read()
        assert steps.size == 300
        # Episodes that were still open are exported as truncated.
        labels, ends = steps.action[:, 0], steps.truncated.copy()
        steps.truncated = (labels & 0xFFFFFFFF) % (actors.EPISODE + 1) == actors.EPISODE - 1
        assert (ends >= steps.truncated).all() and (ends > steps.truncated).sum() <= len(writers)
        actors.check_rows(steps)
        for writer in np.unique(labels >> 32):
            own = np.sort(labels[labels >> 32 == writer]) & 0xFFFFFFFF
            assert (np.diff(own - own // (actors.EPISODE + 1)) == 1).all()
    buffer.shutdown()
    for writer in writers:
        writer.join(120)
        assert writer.exitcode == 0


@pytest.mark.parametrize("prioritized", [False, True])
def test_demonstrations_added_by_another_process_reach_the_learner(run, prioritized):
    import gymnasium
    from stable_baselines3 import DQN

    from replaybank.integrations.sb3 import PrioritizedDQN, ReplayBuffer

    def demonstrate(reward):
        obs, ones = np.full((50, 4), reward / 100, np.float32), np.ones(50, int)
        run(actors.call, demos, "extend", obs, ones, reward * ones, -obs, ones > 0, ones < 0)

    def learn_and_draw():
        model.learn(40, reset_num_timesteps=False)
        rows = model.replay_buffer.sample(1024)
        shown = rows.rewards[:, 0] > 1  # CartPole's own reward is 1
        assert np.allclose(rows.observations[shown], rows.rewards[shown] / 100)
        return set(rows.rewards[shown, 0].tolist())

    env = gymnasium.make("CartPole-v1")
    demos = rb.Buffer(100, like=env, shared=True)
    options = {"buffer_size": 500, "learning_starts": 10, "batch_size": 8, "seed": 0}
    options["replay_buffer_kwargs"] = {"demos": demos}
    if prioritized:
        model = PrioritizedDQN("MlpPolicy", env, **options)
    else:
        model = DQN("MlpPolicy", env, replay_buffer_class=ReplayBuffer, **options)
    assert learn_and_draw() == set()
    for reward, held in [(2, {2}), (3, {2, 3}), (4, {3, 4})]:
        demonstrate(reward)
        assert learn_and_draw() == held
