"""Ctrl-C at any line of a long call leaves a buffer that is whole, unlocked and usable."""

import itertools
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import actors
import numpy as np
import pytest

import replaybank as rb

PACKAGE = str(Path(rb.__file__).parent)
MOST_MOMENTS = 40


def interrupted(call, moment):
    """Raises before that line of the package's is run, and returns how many lines there were."""
    lines = itertools.count()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE):
            return None
        # Python handles no signal between the end of a `with` block and its exit, nor at `try:`.
        line = linecache.getline(file, frame.f_lineno)
        real = event == "line" and "with " not in line and line.strip() != "try:"
        if real and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        assert moment >= 0
    finally:
        sys.settrace(before)
    return next(lines)


def as_lists(steps):
    return {name: values.tolist() for name, values in steps.items()}


CALLS = {
    "first write": lambda own: own.buffer.extend(**actors.steps(1, 0, 40)),
    "extend": lambda own: own.buffer.extend(**as_lists(actors.steps(1, 0, 40)), stream="new"),
    "annotate": lambda own: own.buffer.annotate("note", lambda steps: steps.error),
    "update": lambda own: own.buffer.update([1, 2], error=[1, 1], note=[1, 1]),
    "clear": lambda own: own.buffer.clear(),
    "sample": lambda own: own.mix.update_priorities(own.mix.sample(8).id, np.ones(8)),
    "subset": lambda own: own.buffer.subset(),
    "returns": lambda own: rb.returns(own.buffer, 0.9, value=lambda obs: obs[:, 0, 0]),
    "save": lambda own: rb.save(own.mix, own.folder),
    "restore": lambda own: rb.restore(own.mix, own.folder),
}


class Program:
    def __init__(self, name, folder, shared):
        self.folder = folder
        self.buffer = rb.Buffer(60, frame_stack=actors.STACK, shared=shared)
        select, fields = rb.Prioritized(initial="error"), list(actors.steps(0, 0, 0))
        self.mix = rb.Mix({"only": rb.Sampler(self.buffer, select, rb.Sequence(3), fields=fields)})
        if name != "first write":
            self.buffer.extend(**actors.steps(0, 0, 50))
            self.buffer.annotate("note", np.ones(50))
        if name in ("save", "restore"):
            rb.save(self.mix, folder)
            self.buffer.extend(**actors.steps(0, 50, 5))

    def go_on(self):
        if len(self.buffer):
            actors.check_whole(self.buffer)
        self.buffer.extend(**actors.steps(2, 0, 20), stream="newer")
        actors.check_windows(self.mix.sample(16))
        self.buffer.annotate("note", self.buffer.ids)
        assert (self.buffer.read().note == self.buffer.ids).all()
        actors.check_whole(self.buffer)


@pytest.mark.parametrize("shared", [False, *[True] * (sys.platform == "linux")])
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c(name, shared, tmp_path):
    def attempt(moment):
        program = Program(name, tmp_path / str(moment), shared)
        lines = interrupted(lambda: CALLS[name](program), moment)
        if name == "save":
            rb.restore(program.mix, program.folder)
            assert len(program.buffer) in (50, 55)
        other_thread.submit(program.go_on).result(60)
        return lines

    other_thread = ThreadPoolExecutor(1)
    lines = attempt(-1)
    assert lines > 0
    for moment in np.unique(np.linspace(0, lines - 1, MOST_MOMENTS, dtype=int)):
        attempt(moment)
    other_thread.shutdown()
