import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replaybank import Buffer, Mix, Prioritized, Sampler, Transition

STEPS = 4000


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def write(buffer, stream):
    for k in range(stream * STEPS, (stream + 1) * STEPS):
        obs, next_obs = np.full(100, k), np.full(100, k + 1)
        buffer.add(obs, k, k, next_obs, False, False, stream=f"writer {stream}", counter=k)


@pytest.mark.parametrize("reward", [None, lambda steps: steps.counter])
def test_all_fields_of_a_row_agree_while_others_write(reward):
    buffer = Buffer(16)
    view = Transition(n_step=3, gamma=1.0)
    mix = Mix({"all": Sampler(buffer, Prioritized(), view, reward=reward)})
    checked = 0
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, buffer, stream) for stream in range(3)]
        while checked == 0 or not all(writer.done() for writer in writers):
            if not mix.can_sample():
                continue
            batch = mix.sample(16)
            k, taken = batch.counter, batch.next_obs[:, -1] - batch.counter
            assert (batch.obs == k[:, None]).all() and (batch.action == k).all()
            assert ((taken >= 1) & (taken <= 3)).all()
            assert (batch.reward == taken * k + taken * (taken - 1) / 2).all()
            mix.update_priorities(batch.id, taken)
            checked += 1
    assert [writer.result() for writer in writers] == [None] * 3
    assert buffer.ids[-1] == 3 * STEPS - 1


def test_a_callback_runs_outside_the_lock():
    buffer = Buffer(16)
    buffer.add(0, 0, 0, 1, False, False)

    def reward(steps):
        pool.submit(buffer.add, 1, 0, 0, 2, False, False).result(timeout=10)
        return steps.reward

    with ThreadPoolExecutor(1) as pool:
        Sampler(buffer, reward=reward).sample(1)
    assert len(buffer) == 2
