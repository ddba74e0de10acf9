"""One process adds steps while another draws prioritized batches and updates them."""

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
from benchmarks.steps import BATCH, EPISODE, ERRORS, HELD, Steps, make_steps
from benchmarks.timing import Adds

_ROUNDS, _SECONDS = 5, 0.6
# Steps held, and steps a call. cpprb's cost grows with the first, and its Ape-X example batches.
_CASES = ((HELD, 1), (HELD // 10, 1), (HELD, 100), (HELD // 10, 100))


def _write(adds: Adds, count: Any, stop: Any) -> None:
    while not stop.value:
        adds()
        count.value += 1


def _rates(adds: Adds, learn: Callable[[], object]) -> tuple[float, float]:
    """Writes and batches a second, over the same stretch of time."""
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


def _measure(held: int, per_call: int) -> dict[str, list[float]]:
    steps = make_steps(held, 1)
    buffer = ours.filled(steps, held, shared=True)
    peer = cpprb.filled(steps, MPPrioritizedReplayBuffer, held)
    sampler, flat = rb.Sampler(buffer, rb.Prioritized()), steps.flat()
    starts = range(0, EPISODE, per_call)
    runs = [Steps(*(rows[start : start + per_call] for rows in flat)) for start in starts]
    contenders = {
        ours.NAME: (
            ours.adds(buffer, steps) if per_call == 1 else Adds(buffer.extend, runs),
            lambda: sampler.update_priorities(sampler.sample(BATCH).id, ERRORS),
        ),
        cpprb.NAME: (
            Adds(peer.add, map(cpprb.keywords, runs)),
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
    reached = True
    for held, per_call in _CASES:
        rates = in_fresh_process(_measure, held, per_call)  # a process with JAX must not fork
        for side, (what, scale) in enumerate({"steps": per_call, "batches": 1}.items()):
            case = f"{held:,} held, {per_call} a call, {what}"
            report.timings(case, {name: scale * own[side] for name, own in rates.items()})
            ratio = rates[ours.NAME][side] / rates[cpprb.NAME][side]
            reached &= report.ratio({cpprb.NAME: ratio}, Target(3, 3))
    return reached


WORKLOADS = {"processes": processes}
