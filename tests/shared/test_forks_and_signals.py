"""Forks, and signal handlers that save, at random moments of a program's calls.

Each scenario has a process of its own, where a round that hangs prints its stacks and is killed.
REPLAYBANK_ROUNDS=1000 is the long run, and REPLAYBANK_SEED gives other moments.
"""

import contextlib
import faulthandler
import itertools
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import actors
import numpy as np
import pytest
from actors import EPISODE, STACK

import replaybank as rb

ROUNDS = int(os.environ.get("REPLAYBANK_ROUNDS", 28))
SEED = int(os.environ.get("REPLAYBANK_SEED", 0))
DEADLINE = int(os.environ.get("REPLAYBANK_DEADLINE", 60))  # seconds for one round
PACKAGE = str(Path(rb.__file__).parent)
CAPACITY, FIELDS = 100, list(actors.steps(0, 0, 0))
CALLS = ["draw", "draw_mixed", "add", "update", "annotate", "save", "restore"]
# A handler that must wait for another save lets go of the buffer, and so lets writers in.
OVERTAKEN = "has been evicted|has no '"


def label_of(steps):
    return steps.action[:, 0]


class Program:
    """A mix of two buffers, and the calls that are disturbed."""

    def __init__(self, folder, storage="private"):
        options = {"directory": {"directory": folder / "scratch"}, "shared": {"shared": True}}
        self.folder, self.storage, self.numbers = folder, storage, itertools.count(1)
        self.buffers = [
            rb.Buffer(CAPACITY, frame_stack=STACK, **options.get(storage, {})) for _ in "ab"
        ]
        select, view = rb.Prioritized(initial="error"), rb.Sequence(3)
        self.samplers = [rb.Sampler(own, select, view, fields=FIELDS) for own in self.buffers]
        self.mix = rb.Mix(dict(zip("ab", self.samplers, strict=True)), seed=0)

    def begin(self):
        self.flood()
        self.annotate()
        self.save()

    def draw(self):
        for sampler in self.samplers:
            actors.check_windows(batch := sampler.sample(16))
            sampler.update_priorities(batch.id, np.ones(16))

    def draw_mixed(self):
        actors.check_windows(self.mix.sample(15))

    def add(self):
        """An episode for each buffer. Lists take the slow way in, which has lines to stop at."""
        for buffer in self.buffers:
            writer = next(self.numbers)
            first = {name: value.tolist() for name, value in actors.rows(writer, 0, 1)[0].items()}
            buffer.add(**first, stream=writer)
            buffer.extend(**actors.steps(writer, 1, EPISODE - 1), stream=writer)

    def flood(self):
        """Evicts every step."""
        for buffer in self.buffers:
            buffer.extend(**actors.steps(next(self.numbers), 0, 3 * EPISODE), stream="flood")

    def update(self):
        for buffer in self.buffers:
            steps = buffer.read(fields=["action", "error"])
            buffer.update(steps.id, error=steps.error, note=label_of(steps))

    def annotate(self, name="note"):
        for buffer in self.buffers:
            # Others may evict or restore its steps.
            with refusal("no steps to annotate|restored during|never given out"):
                buffer.annotate(name, label_of)

    def save(self):
        rb.save(self.mix, self.folder / "saved")

    def save_elsewhere(self):
        rb.save(self.mix, self.folder / "elsewhere")

    def pickle(self):
        pickle.dumps(self.mix)

    def restore(self):
        rb.restore(self.mix, self.folder / "saved")

    def check(self):
        for buffer in self.buffers:
            actors.check_whole(buffer)
            for name, step_id in itertools.product(("note", "other"), buffer.ids[::9]):
                with refusal("has no|evicted|no longer|never"):
                    step = buffer.read([step_id], ["action", name])
                    assert step[name] == label_of(step)
        self.draw_mixed()

    def check_saved(self):
        copy = Program(self.folder)
        copy.restore()
        assert [len(buffer) for buffer in copy.buffers] == [CAPACITY] * 2
        copy.check()
        return copy

    def save_in_handler(self):
        self.save()
        self.check_saved()

    def go_on_in_child(self):
        if self.storage == "directory":
            for call in (self.draw_mixed, self.flood, self.save):
                with pytest.raises(rb.InputError, match="give it shared=True"):
                    call()
        else:
            self.numbers = itertools.count(os.getpid() << 8)
            if all(map(len, self.buffers)):  # a fork during a restore leaves them empty
                self.check()
            self.flood()
            self.annotate()
            self.check()
            self.save()
        self.check_saved()


@contextlib.contextmanager
def refusal(causes):
    try:
        yield
    except rb.ReplayError as error:
        if not (causes and re.search(causes, str(error))):
            raise


def start_deadline():
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    signal.alarm(DEADLINE)


def fork(function):
    if pid := os.fork():
        return pid
    try:
        start_deadline()
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def require_success(pid):
    assert os.waitpid(pid, 0)[1] == 0, "a forked child failed or hung"


def with_disturbance(call, moment, disturb):
    """Disturbs the call before that line of the package's, and returns how many lines it ran."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == moment:
            print(f"{call.__name__}: {frame.f_code.co_filename}:{frame.f_lineno}", flush=True)
            disturb()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines)


def disturb_each_call(program, rng, disturb, finish, excuses=None):
    """Runs rounds until ROUNDS of them have been disturbed."""
    lengths = {name: with_disturbance(getattr(program, name), -1, None) for name in CALLS}
    names, disturbed = itertools.cycle(CALLS), 0
    while disturbed < ROUNDS:
        start_deadline()
        name = next(names)
        moment = rng.randrange(lengths[name])
        with refusal(excuses):
            lengths[name] = with_disturbance(getattr(program, name), moment, disturb)
        disturbed += moment < lengths[name]
        finish()
        program.check()
        program.add()


def forks_at_lines(program, rng, threads):
    """The child comes from another thread, so whatever the call has locked has no owner in it."""
    children = []

    def disturb():
        children.append(threads.submit(fork, program.go_on_in_child).result())

    def finish():
        while children:
            require_success(children.pop())

    disturb_each_call(program, rng, disturb, finish)


def signals_at_lines(program, rng, threads):
    """Other threads get as far as they can just before the signal comes."""
    rivals, sent, handled = [], [], []

    def disturb():
        saver = rng.choice([program.save, program.save, program.save_elsewhere, program.pickle])
        for rival in rng.choice([[], [saver], [saver, program.flood], [saver, program.annotate]]):
            rivals.append(threads.submit(rival))
            time.sleep(0.01)
        sent.append(signal.raise_signal(signal.SIGTERM))

    def finish():
        assert len(handled) == len(sent)
        while rivals:
            with refusal("restored while it was being saved"):
                rivals.pop().result()

    signal.signal(signal.SIGTERM, lambda *_: handled.append(program.save_in_handler()))
    disturb_each_call(program, rng, disturb, finish, OVERTAKEN)


def both_by_the_clock(program, rng, threads):
    """Threads draw, add and save all the while, and another one forks and sends the signals."""
    stop, handled = threading.Event(), threading.Semaphore(0)

    def repeat(call):
        while not stop.wait(0.002):
            call()

    def disturb():
        for _ in range(ROUNDS // 4):
            start_deadline()
            time.sleep(rng.random() / 50)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(rng.random() / 50)
            require_success(fork(program.go_on_in_child))
            while not (handled.acquire(timeout=0.1) or stop.is_set()):
                pass

    signal.signal(signal.SIGTERM, lambda *_: handled.release(program.save_in_handler() or 1))
    calls = (program.draw_mixed, program.flood, program.save)
    others = [threads.submit(repeat, call) for call in calls]
    disturber, names = threads.submit(disturb), itertools.cycle(CALLS)
    try:
        while not disturber.done():
            with refusal(OVERTAKEN):
                getattr(program, next(names))()
    finally:
        stop.set()
    for other in (disturber, *others):
        other.result()
    program.check()


def change_catalog(program, parent):
    while os.getppid() == parent:
        start_deadline()
        program.annotate("other")
        time.sleep(0.003)


def play(scenario, storage, folder):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    start_deadline()
    program, parent = Program(folder, storage), os.getpid()
    program.begin()
    neighbour = storage == "shared" and fork(lambda: change_catalog(program, parent))
    with ThreadPoolExecutor(4) as threads:
        scenario(program, random.Random(f"{SEED} {storage}"), threads)
    if neighbour:
        os.kill(neighbour, signal.SIGKILL)
        assert os.waitpid(neighbour, 0)[1] == signal.SIGKILL, "the other process failed or hung"
    program.check_saved()


def save_with_one_buffer_locked(folder):
    start_deadline()
    program, has_first = Program(folder), threading.Event()
    program.begin()
    first, second = sorted((own._store for own in program.buffers), key=lambda s: s.lock_order)

    def finish_another_save():
        with first.lock:
            has_first.set()
            with second.lock:
                pass

    with ThreadPoolExecutor(1) as threads, second.lock:  # as a draw has it when a handler runs
        threads.submit(finish_another_save)
        has_first.wait()
        program.save_in_handler()


def test_a_handler_saves_a_mix_whose_other_buffer_is_locked_by_a_thread(run, tmp_path):
    run(save_with_one_buffer_locked, tmp_path)


def annotate_beside_a_handler(folder):
    """At each line in turn, a handler waits for another thread's save and a third annotates."""
    program, rivals = Program(folder, "shared"), []
    program.begin()
    buffer, ids = program.buffers[0], program.buffers[0].ids
    signal.signal(signal.SIGTERM, lambda *_: rb.save(buffer, folder / "one"))

    def annotate():
        buffer.annotate("mine", ids, ids=ids)

    def disturb():
        if sys._getframe(2).f_code.co_name in ("new_annotation", "set_annotation"):
            rivals.append(threads.submit(rb.save, buffer, folder / "one"))
            rivals.append(threads.submit(buffer.annotate, "theirs", -ids, ids=ids))
            time.sleep(0.02)
            signal.raise_signal(signal.SIGTERM)

    with ThreadPoolExecutor(2) as threads:
        for moment in range(with_disturbance(annotate, -1, None)):
            start_deadline()
            with_disturbance(annotate, moment, disturb)
            if [rivals.pop().result() for _ in list(rivals)]:
                steps = buffer.read(fields=["mine", "theirs"])
                assert (steps.mine == ids).all() and (steps.theirs == -ids).all()
                buffer.annotate("theirs", None)


def test_a_handler_that_saves_loses_no_annotation_of_a_shared_buffer(run, tmp_path):
    run(annotate_beside_a_handler, tmp_path)


def test_an_update_that_a_restore_overtakes_is_refused(tmp_path):
    program = Program(tmp_path)
    program.begin()

    class Late:
        def __array__(self, *_, **__):
            program.restore()
            return np.zeros(CAPACITY)

    with pytest.raises(rb.InputError, match="restored during"):
        program.buffers[0].update(program.buffers[0].ids, error=Late())
    program.check()


@pytest.mark.parametrize("storage", ["private", "directory", "shared"])
@pytest.mark.parametrize("scenario", [forks_at_lines, signals_at_lines, both_by_the_clock])
def test_nothing_hangs_and_every_row_is_right(start, scenario, storage, tmp_path):
    process = start(play, scenario, storage, tmp_path)
    process.join()
    assert process.exitcode == 0
