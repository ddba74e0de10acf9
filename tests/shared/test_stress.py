"""Many writers at once, and writers that die. REPLAYBANK_SHARED_STEPS=10000000 is the long run."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import actors
import numpy as np
import pytest
from actors import STACK, check_rows, check_whole, check_windows

import replaybank as rb

STEPS = int(os.environ.get("REPLAYBANK_SHARED_STEPS", 200_000))
KILLS = int(os.environ.get("REPLAYBANK_KILLS", 100))


@pytest.mark.parametrize("frame_stack", [None, STACK])
def test_four_writers_and_a_reader(start, frame_stack):
    buffer = rb.Buffer(5000, shared=True, frame_stack=frame_stack)
    windows = rb.Sampler(buffer, rb.Prioritized(initial="error"), rb.Sequence(8), seed=0)
    folded = rb.Sampler(buffer, rb.Recent(50), rb.Transition(n_step=3, gamma=0.5), seed=0)
    writers = [start(actors.write, buffer, writer, STEPS // 4) for writer in range(4)]
    ends_seen = set()
    while any(writer.is_alive() for writer in writers):
        if windows.can_sample():
            batch = windows.sample(64)
            check_windows(batch)
            windows.update_priorities(batch.id, batch.reward[:, 0])
            batch = folded.sample(64)
            check_rows(batch, taken=np.log2(1 / batch.discount).astype(int))
            ends_seen.add(batch.id.max())
    assert [writer.exitcode for writer in writers] == [0] * 4
    assert len(ends_seen) > 20
    assert (len(buffer), buffer.ids[-1]) == (5000, STEPS - 1)
    check_whole(buffer)


@pytest.mark.parametrize(
    ("width", "options"), [(2, {}), (40, {"frame_stack": STACK, "compress": True})]
)
def test_killed_writers_neither_hang_the_others_nor_leave_a_bad_row(start, width, options):
    buffer, moments = rb.Buffer(300, shared=True, **options), random.Random(0)
    sampler = rb.Sampler(buffer, rb.Prioritized(), rb.Sequence(4), seed=0)
    heard, started = multiprocessing.Pipe(duplex=False)
    for writer in range(KILLS):
        process = start(actors.write_until_killed, buffer, writer, width, started)
        assert heard.poll(60), "the writer hangs"
        heard.recv()
        time.sleep(moments.uniform(0, 0.003))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        check_whole(buffer)
        check_windows(sampler.sample(64))
    assert len(buffer) >= 299


def test_a_writer_that_waits_for_a_killed_one_goes_on(start):
    buffer = rb.Buffer(300, shared=True)
    heard, started = multiprocessing.Pipe(duplex=False)
    start(actors.write_until_killed, buffer, 0, 2, started)
    heard.recv()
    for writer in range(1, 11):
        process = start(actors.write_until_killed, buffer, writer, 2, started)
        assert heard.poll(60)
        heard.recv()
        process.kill()
        process.join()
        newest = buffer._ring.next_id
        while buffer._ring.next_id == newest:
            time.sleep(0.001)
        check_whole(buffer)


def test_ctrl_c_ends_a_wait_for_the_lock():
    buffer, held, release = rb.Buffer(10, shared=True), threading.Event(), threading.Event()

    def hold():
        with buffer._ring:
            held.set()
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            release.wait(60)

    threading.Thread(target=hold).start()
    held.wait()
    with pytest.raises(KeyboardInterrupt):
        len(buffer)
    release.set()
    assert len(buffer) == 0


def mentions(token):
    """Whatever on this machine still names the buffer's files."""
    found = [path for path in Path("/dev/shm").iterdir() if token in path.name]
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] * (token in (process / "maps").read_text())
            found += [link for link in (process / "fd").iterdir() if token in os.readlink(link)]
        except OSError:
            continue
    return found


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_nothing_is_left_behind(ending):
    code = (
        "import sys, replaybank as rb; buffer = rb.Buffer(1000, shared=True);"
        "buffer.add(0, 0, 0, 1, False, False); buffer.annotate('note', [1]);"
        "print(buffer._store._shared.token, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        token = owner.stdout.readline().strip()
        assert mentions(token)
        if ending == "kill":
            owner.kill()
    assert not mentions(token)


def test_dropping_the_buffer_frees_it():
    buffer = rb.Buffer(1000, shared=True)
    actors.write(buffer, 0, 5)
    buffer.annotate("note", np.arange(5))
    token = buffer._store._shared.token
    assert mentions(token)
    del buffer
    assert not mentions(token)


def test_replaced_annotations_give_their_memory_back():
    buffer = rb.Buffer(100_000, shared=True)
    actors.write(buffer, 0, 5)
    for _ in range(20):
        buffer.annotate("note", np.arange(5))
    assert os.fstat(buffer._store._shared["annotations"]).st_blocks * 512 < 3 * 16 * 100_000


def test_too_little_shared_memory_is_an_error_at_the_start(monkeypatch):
    like = rb.Buffer(1)
    like.add(np.zeros(1000), 0, 0, np.ones(1000), False, False)
    monkeypatch.setattr("replaybank._store.storage.available_memory", lambda: 10**6)
    with pytest.raises(rb.OutOfMemoryError, match="8.0 MB of shared memory.*only 1.0 MB"):
        rb.Buffer(1000, like=like, shared=True)


def test_the_systems_refusal_is_an_error_too():
    code = (
        "import resource, replaybank as rb;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2);"
        "rb.Buffer(10**6, shared=True).add(0, 0, 0, 1, False, False)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    assert "OutOfMemoryError" in result.stderr and "shared memory cannot take" in result.stderr
