"""Savers in other processes, whose checkpoints show by themselves whether they are whole."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import add_episode, buffer_of, needs_posix

from checkpoint.runs import files_of
from replaybank import Buffer, FileAccessError, Prioritized, Sampler, load, restore, save

KILLS = int(os.environ.get("REPLAYBANK_KILLS", 15))

# Each save follows one more episode of 300 steps, and stamps every step with the count so far.
SAVER = """
import itertools, os, sys, numpy as np, replaybank as rb
path, writer = sys.argv[1], int(sys.argv[2])
buffer = rb.Buffer(1000)
sampler = rb.Sampler(buffer, rb.Prioritized(1, epsilon=0))
if writer == 0 and os.path.exists(path + "/manifest.json"):
    rb.restore(sampler, path)
last = np.arange(300) == 299
for _ in range(int(sys.argv[3])):
    first = buffer.ids[-1] + 1 if len(buffer) else 0
    obs = np.arange(first, first + 300)[:, None] * np.ones(50)
    next_obs = obs + np.where(last, 0.5, 1)[:, None]
    buffer.extend(obs, np.full(300, writer), np.zeros(300), next_obs, last, last)
    buffer.update(buffer.ids, reward=np.full(len(buffer), first // 300 + 1))
    sampler.update_priorities(buffer.ids, buffer.read().reward)
    rb.save(sampler, path)
    os.write(1, b"%d\\n" % (first // 300 + 1))
"""


def saver(path, writer, saves):
    command = [sys.executable, "-c", SAVER, path, str(writer), str(saves)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def episodes_in_whole_checkpoint(path):
    sampler = Sampler(Buffer(1000), Prioritized(1, epsilon=0))
    restore(sampler, path)
    steps = sampler.buffer.read()
    count = int(steps.reward[0])
    assert steps.id.tolist() == list(range(300 * count))[-1000:]
    assert (steps.obs == steps.id[:, None]).all() and (steps.reward == count).all()
    assert len(set(steps.action)) == 1 and sampler._source.poll() == count * steps.size
    return count


def test_a_kill_at_any_moment_leaves_the_previous_checkpoint_or_the_new_one(tmp_path):
    rng = random.Random(0)
    for _ in range(KILLS):
        with saver(tmp_path, 0, 10_000) as process:
            reported = [process.stdout.readline()]
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            reported += process.stdout.readlines()
        assert process.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
        assert episodes_in_whole_checkpoint(tmp_path) - int(reported[-1]) in (0, 1)
    with saver(tmp_path, 0, 1) as process:
        process.wait()
    assert len(list(tmp_path.rglob("*"))) <= 2 + 1 + 4 * 3


def test_two_savers_on_one_path_cannot_corrupt_it_or_a_reader(tmp_path):
    with saver(tmp_path, 1, 25) as first, saver(tmp_path, 2, 25) as second:
        first.stdout.readline()
        while first.poll() is None or second.poll() is None:
            episodes_in_whole_checkpoint(tmp_path)
            time.sleep(0.01)
    assert (first.returncode, second.returncode) == (0, 0)
    assert episodes_in_whole_checkpoint(tmp_path) == 25


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_at_any_write_raises_and_leaves_a_whole_checkpoint(tmp_path, monkeypatch, call):
    buffer, real = buffer_of(3, capacity=9), getattr(os, call)
    save(buffer, tmp_path)
    old, old_files, kept_old = buffer.read(), files_of(tmp_path), 0
    add_episode(buffer, 100, 2)
    buffer.update([0], reward=[7])
    for failing in itertools.count():
        calls = itertools.count()

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        monkeypatch.setattr(os, call, fail_once)
        try:
            save(buffer, tmp_path)
            break
        except FileAccessError as error:
            assert error.errno == errno.ENOSPC and "No space" in str(error)  # noqa: PT017
        if load(tmp_path).read() == old:
            assert files_of(tmp_path) == old_files
            kept_old += 1
        else:  # only the last sync comes after publishing
            assert call == "fsync" and load(tmp_path).read() == buffer.read()
    assert kept_old >= 3 and load(tmp_path).read() == buffer.read()


LIMITED = """
import resource, signal, sys, numpy as np, replaybank as rb
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
rng, buffer = np.random.default_rng(0), rb.Buffer(1000, compress=True, directory=sys.argv[2])
try:
    while True:
        buffer.add(rng.random(1000), len(buffer), 0, rng.random(1000), True, False)
except rb.FileAccessError:
    assert len(buffer) > 5 and buffer.read().action.tolist() == list(range(len(buffer)))
try:
    rb.save(buffer, sys.argv[1])
except rb.FileAccessError as error:
    print(error)
"""


@needs_posix
def test_files_that_cannot_grow_raise_and_lose_nothing(tmp_path):
    save(buffer := buffer_of(3), tmp_path / "saved")
    command = [sys.executable, "-c", LIMITED, tmp_path / "saved", tmp_path / "scratch"]
    assert "File too large" in subprocess.check_output(command, text=True)
    assert np.array_equal(load(tmp_path / "saved").read().obs, buffer.read().obs)
