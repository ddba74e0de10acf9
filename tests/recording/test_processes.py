"""Recorders in child processes. Each child runs a function that is sent to it by value."""

import multiprocessing
import pickle
import warnings

import gymnasium as gym
import pytest

from replaybank import Buffer, ReplayWarning, record, restore, save


def warnings_in_workers(make_env, context, folder):
    def show(text, kind, *_):
        if kind is ReplayWarning and multiprocessing.parent_process():
            with log.open("a") as file:
                print(text, file=file)

    def loudly():
        warnings.simplefilter("always")
        warnings.showwarning = show
        return make_env()

    log = folder / "warnings"
    log.touch()
    with warnings.catch_warnings():
        envs = gym.vector.AsyncVectorEnv([loudly], context=context)
    envs.reset(seed=0)
    for _ in range(3):
        envs.step([0])
    envs.close()
    return log.read_text().splitlines()


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("made_in_parent", [False, True])
def test_recording_to_a_copy_of_the_parents_buffer_warns_once(context, made_in_parent, tmp_path):
    buffer = Buffer(10)
    env = record(gym.make("CartPole-v1"), buffer)
    (said,) = warnings_in_workers(
        lambda: env if made_in_parent else record(gym.make("CartPole-v1"), buffer),
        context,
        tmp_path,
    )
    assert "shared=True" in said


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_shared_buffer_and_a_childs_own_do_not_warn(context, tmp_path):
    shared, inherited, pickled = Buffer(10, shared=True), Buffer(10), pickle.dumps(Buffer(10))
    save(Buffer(10), tmp_path / "saved")

    def make_env():
        restore(inherited, tmp_path / "saved")
        env = gym.make("CartPole-v1")
        for buffer in (shared, Buffer(10), pickle.loads(pickled), inherited):
            env = record(env, buffer)
        return env

    assert warnings_in_workers(make_env, context, tmp_path) == []
    assert len(shared) == 3
