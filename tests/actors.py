"""What the processes of the shared-buffer tests run. Spawned ones import it by name.

Every value of a step says who wrote it and when, so a torn row or a wrong join shows at once.
"""

import itertools
import os
import signal

import numpy as np

import replaybank as rb
from replaybank._store.store import Store

EPISODE, STACK = 37, 3


def label(writer, time):
    """Each episode has one more observation than steps."""
    return (writer << 32) + time + time // EPISODE


def observation(number, width):
    """A stack of the last frames, each filled with its number."""
    frames = np.asarray(number)[..., None] - np.arange(STACK)[::-1]
    return np.repeat(frames[..., None], width, axis=-1)


def steps(writer, first, count, width=4):
    time = np.arange(first, first + count)
    number = label(writer, time)
    return {
        "obs": observation(number, width),
        "action": np.repeat(number[:, None], width, axis=1),
        "reward": (number % 1000).astype(np.float32),
        "next_obs": observation(number + 1, width),
        "terminated": np.zeros(count, bool),
        "truncated": time % EPISODE == EPISODE - 1,
        "error": np.full(count, writer + 1.0),
    }


def rows(writer, first, count, width=4):
    block = steps(writer, first, count, width)
    return [dict(zip(block, row, strict=True)) for row in zip(*block.values(), strict=True)]


def write(buffer, writer, count, stream=0, first=0):
    """Step by step."""
    for start in range(first, first + count, 1000):
        for row in rows(writer, start, min(1000, first + count - start)):
            buffer.add(**row, stream=stream)


def write_until_killed(buffer, writer, width, started):
    """Nearly all of its time is spent holding the lock, in the middle of a write."""
    block = steps(writer, 0, 10 * EPISODE, width)
    for stream in itertools.count():
        ids = buffer.extend(**block, stream=stream % 2000)
        if stream == 0:
            started.send(None)
        buffer.update(ids[-20:], error=block["error"][-20:])


def write_until_shut_down(buffer, writer):
    try:
        write(buffer, writer, 10**9)
    except rb.ShutdownError:
        return
    raise AssertionError("it was never stopped")


def record_cartpole(buffer, count):
    import gymnasium

    env = rb.record(gymnasium.make("CartPole-v1"), buffer)
    env.reset(seed=count)
    for _ in range(count):
        if any(env.step(0)[2:4]):
            env.reset()


def call(target, method, *arguments, **keywords):
    getattr(target, method)(*arguments, **keywords)


def send_draw(source, results):
    batch = source.sample(64)
    results.put((batch.id, batch.get("weight")))


def length(buffer):
    return len(buffer)


def check_rows(batch, taken=1):
    """Of any shape. `taken` is the number of steps from each row's obs to its next_obs."""
    number, width = batch.action[..., 0], batch.action.shape[-1]
    assert (batch.action == number[..., None]).all()
    assert (batch.obs == observation(number, width)).all()
    assert (batch.next_obs == observation(number + taken, width)).all()
    assert (batch.error == (number >> 32) + 1).all()
    assert not batch.terminated.any()
    assert (batch.truncated == (((number + taken) & 0xFFFFFFFF) % (EPISODE + 1) == EPISODE)).all()
    if np.ndim(taken) == 0:
        assert (batch.reward == number % 1000).all()


def check_windows(batch):
    check_rows(batch)
    assert (np.diff(batch.action[..., 0], axis=1) == 1).all()


def check_whole(buffer):
    """Every step held, and what the buffer knows of their episodes."""
    with buffer._ring:
        held = buffer.read(fields=[*steps(0, 0, 0), "t", "episode"])
        starts = buffer._store.episode_starts(np.arange(len(buffer.episodes)))
        table = buffer._store.episode_table()
    whole = (table.end != 0) & (table.held == table.length)
    assert starts.tolist() == sorted(table.oldest_id[whole])
    check_rows(held)
    assert (held.t == (held.action[:, 0] & 0xFFFFFFFF) % (EPISODE + 1)).all()
    assert set(table.length[whole]) <= {EPISODE}
    serials, counts = np.unique(held.episode, return_counts=True)
    known = dict(zip(table.serial[table.held > 0], table.held[table.held > 0], strict=True))
    assert known == dict(zip(serials, counts, strict=True))


def save_and_subset(buffer, folder):
    rb.save(buffer, folder)
    return buffer.subset().read(fields="stream").stream[0]


def record_beside(recorder, buffer):
    recorders = [recorder, rb.record(type(recorder.unwrapped)(), buffer)]
    for env in recorders:
        env.reset()
    for env in recorders * 4:
        env.step(0)


def die_restoring(buffer, folder):
    Store.update = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    rb.restore(buffer, folder)
