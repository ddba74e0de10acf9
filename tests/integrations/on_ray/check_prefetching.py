"""Batches that come through the relay: how stale they are, and faults on the way."""

import os
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, wait_until

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay, ShardError

PREFETCH, SELECT = 4, rb.Prioritized(alpha=1, beta=0.7, epsilon=0, weights="buffer")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Shard 0 holds the steps 0 to 4, and shard 1 holds 100 to 119."""
    folder = tmp_path_factory.mktemp("saved")
    with ShardedReplay(1000, SELECT, prefetch=PREFETCH, seed=0) as replay:
        for start, length in ((0, 5), (100, 20)):
            with replay.writer() as writer:
                add_episode(writer, start, length)
        replay.save(folder)
        yield replay, folder


@pytest.fixture
def replay(saved):
    saved[0].restore(saved[1])
    return saved[0]


def relay_pid(replay):
    peer = replay._client._relay._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", peer)[0]


def replay_actions(replay):
    return replay.read(replay.ids).action.tolist()


def test_the_distribution_and_the_weights_are_exact_at_any_batch_size(replay):
    masses = {step: (9 if step < 100 else 1) * (1 + step % 4) for step in replay_actions(replay)}
    replay.update_priorities(replay.ids, list(masses.values()))
    sizes = np.random.default_rng(0).integers(1, 500, 80).tolist()
    batches = [replay.sample(size) for size in sizes]
    assert [batch.size for batch in batches] == sizes
    actions = np.concatenate([batch.action for batch in batches])
    assert_drawn_as(actions, masses)
    weights = np.concatenate([batch.weight for batch in batches])
    assert weights == pytest.approx([masses[step] ** -0.7 for step in actions], rel=1e-5)


@pytest.mark.parametrize("earlier", [1, 2, 3])  # each place in a message
def test_rows_miss_k_updates_and_the_split_misses_2k(replay, earlier):
    top = replay.ids[replay_actions(replay).index(2)]
    for _ in range(PREFETCH + earlier):
        replay.sample(200)
    replay.update_priorities([top], [1e12])
    later = [replay.sample(200).action for _ in range(2 * PREFETCH + 2)]
    in_its_shard = [(actions[actions < 100] == 2).all() for actions in later]
    assert in_its_shard == [False] * PREFETCH + [True] * (PREFETCH + 2)
    assert [(actions == 2).all() for actions in later] == [False] * 2 * PREFETCH + [True] * 2


def test_a_threads_writes_and_draws_keep_their_order(replay):
    with replay.writer(shard=0, batch_steps=1) as writer:
        for number in range(20):
            add_episode(writer, 1000 + 10 * number, 1)
            newest = replay.sample(2000).action.max()
            assert newest == 1000 + 10 * max(0, number - PREFETCH)


def test_a_refused_call_leaves_the_prefetched_rows_as_they_were(saved):
    (replay, folder), drawn = saved, []
    for refusals in (0, PREFETCH + 1):
        replay.restore(folder)
        replay.sample(20)
        for _ in range(refusals):
            with pytest.raises(rb.ReplayError, match="batch_size"):
                replay.sample(0)
        drawn.append(replay.sample(20).action.tolist())
    assert drawn[0] == drawn[1]


def test_a_relay_that_dies_loses_no_update(replay):
    pid, last = relay_pid(replay), {}
    for number in range(12):
        if number == 7:
            os.kill(pid, signal.SIGKILL)
        batch = replay.sample(4)
        errors = 1 + (batch.action + number) % 7
        assert replay.update_priorities(batch.id, errors) == 4
        last.update(zip(batch.id.tolist(), errors.tolist(), strict=True))
    assert replay.priorities(list(last)).tolist() == list(last.values())
    assert relay_pid(replay) not in (pid, os.getpid())


def test_ctrl_c_in_a_wait_loses_no_update(replay):
    ids, pid = replay.ids, replay.status()[0].pid
    replay.update_priorities(ids, np.full(len(ids), 3.0))
    os.kill(pid, signal.SIGSTOP)
    try:
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            replay.sample(10)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert replay.sample(7).size == 7 and (replay.priorities(ids) == 3).all()


def test_a_signal_handler_can_use_the_replay_in_a_wait(replay):
    pid, lengths = replay.status()[0].pid, []

    def handle(*_):
        os.kill(pid, signal.SIGCONT)
        lengths.append(len(replay))

    before = signal.signal(signal.SIGUSR1, handle)
    os.kill(pid, signal.SIGSTOP)
    try:
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        assert replay.sample(10).size == 10 and lengths == [25]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_hung_shard_raises_and_is_left_out_until_it_answers():
    with ShardedReplay(1000, prefetch=1, timeout=4) as replay:
        with replay.writer(shard=1) as writer:
            add_episode(writer, 100, 5)
        writer = replay.writer(shard=0, batch_steps=2, max_pending=1)
        add_episode(writer, 0, 4)
        pid, obs, no = replay.status()[0].pid, np.arange(4.0, 20), np.zeros(16, bool)
        os.kill(pid, signal.SIGSTOP)
        try:
            with ThreadPoolExecutor() as pool:
                writing = pool.submit(writer.extend, obs, obs.astype(int), obs, obs + 1, no, no)
                with pytest.raises(ShardError, match=r"shard 0 is down \(no answer in 4 seconds"):
                    replay.sample(100)
                with pytest.raises(ShardError, match="shard 0 gave no answer in 4 seconds"):
                    writing.result()
            assert set(replay.sample(100).action) == set(range(100, 105))
            assert [shard.up for shard in replay.status()] == [False, True]
        finally:
            os.kill(pid, signal.SIGCONT)
        writer.close()
        wait_until(lambda: replay.status()[0].up)
        assert replay_actions(replay) == [*range(20), *range(100, 105)]
        assert replay.status()[0].restarts == 0
