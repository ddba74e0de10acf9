import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import actors
import numpy as np
import pytest
from helpers import add_episode, buffer_of, needs_fork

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


DAEMON = """
import threading, replaybank as rb
buffer = rb.Buffer(1000)
def act():
    while True:
        buffer.add(0, 0, 0, 0, False, False)
buffer.add(0, 0, 0, 0, False, False)
threading.Thread(target=act, daemon=True).start()
sampler = rb.Sampler(buffer)
for _ in range(300):
    sampler.sample(64)
"""


def test_a_process_exits_cleanly_with_a_daemon_writer_waiting_for_the_lock():
    for _ in range(4):
        assert subprocess.run([sys.executable, "-c", DAEMON], check=False).returncode == 0


def test_a_subset_leaves_out_episodes_evicted_while_it_is_chosen():
    buffer = buffer_of(2, 2, 2)

    def where(episode):
        add_episode(buffer, 900, 1)
        return True

    assert buffer.subset(where=where).read().obs.tolist() == [200, 201]


FORK = """
import os, threading, replaybank as rb
buffer, held, done = rb.Buffer(10), threading.Event(), threading.Event()
def hold():
    with buffer._ring:
        held.set()
        done.wait()
threading.Thread(target=hold).start()
held.wait()
if os.fork() == 0:
    os._exit(buffer.add(0, 0, 0, 1, False, False))
done.set()
raise SystemExit(os.wait()[1])
"""


@needs_fork
def test_a_child_forked_while_another_thread_holds_the_lock_can_go_on():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=60).returncode == 0


def test_a_source_that_is_emptied_during_a_draw_yields_its_share():
    demos, online = buffer_of(5), buffer_of(5)

    def reward(steps):
        online.clear()
        return steps.reward

    batch = Mix({"demo": Sampler(demos, reward=reward), "online": Sampler(online)}).sample(8)
    assert batch.source.tolist() == [0] * 8


@pytest.mark.parametrize("frame_stack", [None, actors.STACK])
def test_batches_large_enough_for_two_threads(frame_stack, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    buffer = Buffer(300, frame_stack=frame_stack)
    buffer.extend(**actors.steps(0, 0, 100, width=1000))
    with ThreadPoolExecutor(1) as pool:
        blocks = (actors.steps(writer, 0, 74, width=1000) for writer in range(1, 9))
        writer = pool.submit(lambda: [buffer.extend(**own, stream=1) for own in blocks])
        for _ in range(8):
            actors.check_rows(Sampler(buffer).sample(101))
        writer.result()
