"""What writers store is what a buffer would have."""

import os
import runpy
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import ray
from helpers import ROOT, add_episode

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay

FIELDS = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "t", "next_known"]
ALL_STEPS = {"view": rb.Sequence(1), "fields": FIELDS}


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    with ShardedReplay(10_000, **ALL_STEPS) as replay:
        replay.save(folder)
        yield replay, folder


@pytest.fixture
def replay(empty):
    empty[0].restore(empty[1])
    return empty[0]


def steps_of(source):
    """Every step, in an order that depends only on its values."""
    (batch,) = source.epoch(100_000)
    columns = [batch[name].reshape(batch.size, -1).astype(float) for name in FIELDS]
    return sorted(map(tuple, np.concatenate(columns, axis=1).tolist()))


def write_at_random(target, seed):
    """Every kind of write and of episode end, with some writes larger than a writer's batch."""
    random, streams = np.random.default_rng(seed), [0, "0", 1, "b", *range(2, 12)]
    now = 1e5 * np.arange(len(streams))
    for _ in range(200):
        kind, at = random.integers(6), random.integers(4)
        now[at] += random.random() < 0.1  # an unreported reset
        count = len(streams) if kind == 0 else random.integers(1, 25) if kind == 1 else 1
        obs = now.copy() if kind == 0 else now[at] + np.arange(count)
        flags = random.random((2, count)) < 0.1
        steps = [obs, obs.astype(int), random.random(count), obs + 1, *flags]
        if kind == 0:
            where = random.random(count) < 0.8
            target.add_vector(*steps, streams=streams, where=where)
            now += where * (1 + flags.any(axis=0))
        elif kind == 2:
            target.cut(streams[at] if random.random() < 0.9 else None)
            now[at] += 1
        else:
            if random.random() < 0.2:
                steps[3], flags[1, -1] = None, True
            if kind == 1:
                target.extend(*steps, stream=streams[at])
            else:
                target.add(*(None if v is None else v[0] for v in steps), stream=streams[at])
            now[at] += count + flags[:, -1].any()


@pytest.mark.filterwarnings("ignore:episodes keep starting")
@pytest.mark.parametrize("batch_steps", [1, 5, 1000])
def test_a_writer_stores_what_a_buffer_would(replay, batch_steps):
    writer, buffer = replay.writer(batch_steps=batch_steps), rb.Buffer(5000)
    write_at_random(writer, batch_steps)
    write_at_random(buffer, batch_steps)
    writer.flush()
    assert steps_of(replay) == steps_of(rb.Sampler(buffer, **ALL_STEPS))
    writer.close()
    buffer.cut()
    assert steps_of(replay) == steps_of(rb.Sampler(buffer, **ALL_STEPS))
    with pytest.raises(rb.ReplayError, match="closed"):
        add_episode(writer, 0, 1)


@pytest.mark.parametrize("batch_steps", [1, 1000])
def test_a_writer_takes_rollouts_and_unknown_rows_as_a_buffer_would(replay, batch_steps):
    writer, buffer = replay.writer(batch_steps=batch_steps), rb.Buffer(5000)
    obs = np.arange(9.0)[:, None] + [0, 100, 200]
    ends, where = obs[:-1] % 7 == 3, (obs[:-1] < 106) | (obs[:-1] > 200)
    steps = [obs[:-1], obs[:-1].astype(int), obs[1:], np.where(ends, np.nan, obs[1:]), ~where, ends]
    names, spoiled = ["a", 7, "c"], [*steps[:2], np.where(obs[1:] == 208, np.inf, 0), *steps[3:]]
    for target in (writer, buffer):
        with pytest.raises(rb.InputError, match="reward must be finite"):
            target.extend_vector(*spoiled, next_known=~ends)
        target.extend_vector(*steps, streams=names, where=where, next_known=~ends)
        for time in range(8):
            target.add_vector(
                *(v[time] for v in steps[:4]), ends[time], np.zeros(3, bool), next_known=~ends[time]
            )
        target.extend_vector(*steps[:3], None, ends, obs[1:] % 100 == 8, streams=[10, 11, 12])
    writer.flush()
    assert len(buffer) == 21 + 24 + 24
    assert steps_of(replay) == steps_of(rb.Sampler(buffer, **ALL_STEPS))
    writer.close()


def test_copies_of_a_writer_spread_out_and_keep_their_streams_apart(replay):
    @ray.remote
    def act(writer, number):
        with writer:  # equal observations, so only the stream can tell the writers apart
            for _ in range(50):
                writer.add(0.0, number, 0.0, 0.0, False, False)
                writer.flush()

    writer = replay.writer()
    ray.get([act.remote(writer, number) for number in range(4)])
    assert [shard.steps for shard in replay.status()] == [100, 100]
    (batch,) = replay.epoch(1000)
    for number in range(4):
        assert sorted(batch.t[batch.action == number]) == list(range(50))
    with pytest.raises(TypeError, match=r"give actors replay\.writer"):
        act.remote(replay, 0)


def test_a_writer_records_an_environment(replay):
    buffer = rb.Buffer(1000)
    with replay.writer(batch_steps=16) as writer:
        for wrap in (writer.record, lambda env: rb.record(env, buffer)):
            env = wrap(gym.make_vec("CartPole-v1", 3))
            env.reset(seed=0)
            for step in range(100):
                env.step(np.array([0, 1, step % 2]))
            env.close()
    assert steps_of(replay) == steps_of(rb.Sampler(buffer, **ALL_STEPS))


def test_interventions_reach_a_shard_and_its_function_of_a_batch():
    class Helped(gym.Wrapper):
        def step(self, action):
            return *self.env.step(0)[:4], {"human": 0} if action else {}

    def marked(batch):
        return {"reward": batch.reward - batch.intervened, "helped": batch.intervened}

    with ShardedReplay(100, shards=1, transform=marked) as replay:
        with replay.writer() as writer:
            env = writer.record(Helped(gym.make("CartPole-v1")), action_key="human")
            env.reset(seed=0)
            for action in (0, 1, 1, 0, 1):
                env.step(action)
        (batch,) = replay.epoch(10)
    batch = batch[batch.id.argsort()]
    assert batch.helped.tolist() == [0, 1, 1, 0, 1] == (1 - batch.reward).tolist()
    assert not batch.action.any()


def test_a_writer_records_many_agents(replay):
    ledge = runpy.run_path(str(ROOT / "examples" / "ledge.py"))
    buffer = rb.Buffer(1000)
    with replay.writer(batch_steps=16) as writer:
        for wrap in (writer.record, lambda env: rb.record(env, buffer)):
            env = wrap(ledge["Ledge"]())
            env.reset(seed=0)
            while env.agents:
                env.step(dict.fromkeys(env.agents, 0))
    assert steps_of(replay) == steps_of(rb.Sampler(buffer, **ALL_STEPS))


def test_bad_steps_are_refused_by_the_writer_or_else_by_its_shard(replay):
    with replay.writer(shard=0, batch_steps=2) as writer:
        add_episode(writer, 0, 3, end=None)
        with pytest.raises(rb.ReplayError, match="reward must be finite"):
            writer.add(3.0, 3, np.nan, 4.0, False, False)
        obs, no = np.arange(20.0), np.zeros(20, bool)
        with pytest.raises(rb.ReplayError, match="action is stored as int64"):
            writer.extend(obs, np.where(obs == 19, 0.5, 0), obs, obs + 1, no, no)
    with replay.writer(shard=0) as other:
        add_episode(other, 100, 4, surprise=1.0)
        with pytest.raises(rb.ReplayError, match="shard 0 refused 4 steps.*field 'surprise'"):
            other.flush()
    assert len(replay) == 3

    # A batch is refused whole, and the steps on either side of it stay apart.
    with replay.writer(shard=0) as writer:
        for action in (7.0, 0.5, 7.0):
            writer.add(5.0, 7.0, 0.0, 5.0, False, False, stream="a")
            writer.add(5.0, action, 0.0, 5.0, False, False, stream="b")
            if action == 7:
                writer.flush()
            else:
                with pytest.raises(rb.ReplayError, match="refused 2 steps"):
                    writer.flush()
    (batch,) = replay.epoch(100)
    assert batch.t[batch.action == 7].tolist() == [0] * 4

    with replay.writer(shard=1) as writer:
        writer.add([0.0, 0.0], 0, 0.0, [1.0, 1.0], True, False)
    with pytest.raises(rb.ReplayError, match="shards differ in the field '(next_)?obs'"):
        replay.sample(1000)


def test_a_slow_writer_sends_before_its_batch_is_full(replay):
    with replay.writer(max_delay=0) as writer:
        add_episode(writer, 0, 3)
        assert len(replay) == 3
    writer = replay.writer(max_delay=1000)
    add_episode(writer, 0, 3)
    assert len(replay) == 3
    with pytest.warns(rb.ReplayWarning, match="3 steps unsent"):
        del writer


def test_a_writer_waits_for_a_shard_that_is_behind(replay):
    writer, added = replay.writer(shard=0, batch_steps=10, max_delay=1000, max_pending=3), []

    def write():
        for step in range(100):
            added.append(writer.add(float(step), 0, 0.0, step + 1.0, False, False))

    pid, thread = replay.status()[0].pid, threading.Thread(target=write)
    os.kill(pid, signal.SIGSTOP)
    try:
        thread.start()
        while len(added) < 39 and thread.is_alive():
            thread.join(0.01)
        thread.join(0.3)
        assert len(added) == 39
    finally:
        os.kill(pid, signal.SIGCONT)
    thread.join()
    writer.close()
    assert len(replay) == 100


def test_frames_initial_priorities_and_shutdown(tmp_path):
    like = (gym.spaces.Box(0, 255, (4, 20, 20), np.uint8), gym.spaces.Discrete(2))
    storage = {"like": like, "frame_stack": 4, "compress": True, "directory": tmp_path}
    select = rb.Prioritized(initial="error")
    stacks = np.arange(12)[:, None, None, None] + np.arange(4)[:, None, None] + np.zeros((20, 20))
    with ShardedReplay(100, select, shards=1, prefetch=1, **storage) as replay:
        writer, step = replay.writer(), (stacks[0], 0, 0.0, stacks[1], False, False)
        for extras in ({}, {"error": np.nan}, {"error": [1.0, 2.0]}, {"error": 1e300}):
            with pytest.raises(rb.ReplayError, match="initial"):
                writer.add(*step, **extras)
        for at in range(11):
            writer.add(stacks[at], 0, at, stacks[at + 1], False, False, error=1.0)
        writer.flush()
        batch = replay.sample(100)
        assert batch.obs.dtype == np.uint8
        assert (batch.next_obs == stacks[batch.reward.astype(int) + 1]).all()
    with pytest.raises(rb.ShutdownError, match="shut down"):
        replay.sample(1)

    def write_on():
        for _ in range(10_000):
            writer.add(*step[:4], True, False, error=1.0)
            writer.flush()

    with pytest.raises(rb.ShutdownError, match="shut down"):
        write_on()


@pytest.mark.parametrize("method", ["extend", "add_vector"])
@pytest.mark.parametrize("batch_steps", [4, 64])
def test_dones_given_as_terminated_warn_in_writes_of_any_size(replay, method, batch_steps):
    obs, done = 2.0 * np.arange(40), np.ones(40, bool)
    with (
        replay.writer(batch_steps=batch_steps) as writer,
        pytest.warns(rb.ReplayWarning, match="with terminated set"),
    ):
        getattr(writer, method)(obs, obs, obs, obs + 1, done, done)
