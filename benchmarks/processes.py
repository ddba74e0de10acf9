"""One process adds single steps while another draws prioritized batches and updates them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

from cpprb import MPPrioritizedReplayBuffer

import replaybank as rb
from benchmarks import report
from benchmarks.contenders import cpprb, ours
from benchmarks.memory import in_fresh_process
from benchmarks.report import Target
from benchmarks.steps import BATCH, ERRORS, HELD, make_steps
from benchmarks.timing import Adds

_ROUNDS, _SECONDS, _ADDS_A_CHECK = 7, 1.0, 100


def _write(adds: Adds, count: Any, stop: Any) -> None:
    while not stop.value:
        adds.timer(_ADDS_A_CHECK)
        count.value += _ADDS_A_CHECK


def _rates(adds: Adds, learn: Callable[[], object]) -> tuple[float, float]:
    """Steps and batches a second, over the same stretch of time."""
    context = multiprocessing.get_context("fork")
    count, stop = context.RawValue("q", 0), context.RawValue("b", 0)
    writer = context.Process(target=_write, args=(adds, count, stop))
    writer.start()
    while count.value == 0:
        learn()
    first, batches, start = count.value, 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        learn()
        batches += 1
    steps, stop.value = count.value - first, 1
    writer.join()
    return steps / seconds, batches / seconds


def _measure() -> dict[str, list[float]]:
    steps = make_steps(HELD, 1)
    buffer, peer = ours.filled(steps, shared=True), cpprb.filled(steps, MPPrioritizedReplayBuffer)
    sampler = rb.Sampler(buffer, rb.Prioritized())
    contenders = {
        ours.NAME: (
            ours.adds(buffer, steps),
            lambda: sampler.update_priorities(sampler.sample(BATCH).id, ERRORS),
        ),
        cpprb.NAME: (
            cpprb.adds(peer, steps),
            lambda: peer.update_priorities(peer.sample(BATCH)["indexes"], ERRORS),
        ),
    }
    rounds = [{name: _rates(*own) for name, own in contenders.items()} for _ in range(_ROUNDS)]
    return {
        name: [statistics.median(own[name][side] for own in rounds) for side in (0, 1)]
        for name in contenders
    }


def processes() -> bool:
    report.heading("A writer process and a prioritized reader, a second")
    rates, reached = in_fresh_process(_measure), True  # a process with JAX in it must not fork
    for side, what in enumerate(("steps", "batches")):
        report.timings(what, {name: own[side] for name, own in rates.items()})
        ratio = rates[ours.NAME][side] / rates[cpprb.NAME][side]
        reached &= report.ratio({cpprb.NAME: ratio}, Target(3, 3))
    return reached


WORKLOADS = {"processes": processes}
