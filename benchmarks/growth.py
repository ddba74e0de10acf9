"""What each call costs, and what a step takes, from 100k steps to 10M."""

import functools
from collections.abc import Callable

import replaybank as rb
from benchmarks import limit, memory, report
from benchmarks.contenders import ours
from benchmarks.limit import Limit
from benchmarks.steps import (
    ACTIONS,
    BATCH,
    DEMONSTRATIONS,
    ERRORS,
    GAMMA,
    HELD,
    OBS,
    SEQUENCE,
    SEQUENCES,
    make_steps,
)
from benchmarks.timing import Draws, Timer, median_microseconds

SIZES = (HELD // 10, HELD, 10 * HELD)
_MOST_GROWTH = 2


def _filled(size: int) -> rb.Buffer:
    buffer, steps = rb.Buffer(size), make_steps(SIZES[0], 1).flat()
    for _ in range(size // SIZES[0]):
        buffer.extend(*steps)
    return buffer


def _timers(size: int) -> dict[str, Timer]:
    buffer, steps = _filled(size), make_steps(SIZES[0], 1)
    add = ours.adds(buffer, steps)
    prioritized = rb.Sampler(buffer, rb.Prioritized())
    mix = rb.Mix({"demo": rb.Sampler(_filled(DEMONSTRATIONS)), "online": rb.Sampler(buffer)})

    def draws(size: int = BATCH, **options: object) -> Callable[[], object]:
        return functools.partial(rb.Sampler(buffer, **options).sample, size)

    calls = {
        "uniform batch": draws(),
        "3-step batch": draws(view=rb.Transition(3, GAMMA)),
        "prioritized batch and update": lambda: prioritized.update_priorities(
            prioritized.sample(BATCH).id, ERRORS
        ),
        "half demonstrations": lambda: mix.sample(BATCH),
        "16 sequences of 64": draws(SEQUENCES, view=rb.Sequence(SEQUENCE)),
    }
    return {
        **{name: Draws(call, add).timer(True) for name, call in calls.items()},
        limit.NAME: Limit.of_steps(size, 4 * OBS, 4 * ACTIONS, BATCH).timer,
        "add one step": add.timer,
    }


def _bytes_a_step(size: int) -> float:
    make_steps(SIZES[0], 1)
    return memory.growth(lambda: _filled(size)) / size


def growth() -> bool:
    report.heading("Growth from 100k steps to 1M and 10M, adding between draws, microseconds")
    timers, reached = {size: _timers(size) for size in SIZES}, True
    for call in timers[HELD]:
        times = median_microseconds({f"{size:,}": own[call] for size, own in timers.items()})
        report.timings(call, times)
        *_, middle, largest = times.values()
        within = call == limit.NAME or largest <= _MOST_GROWTH * middle
        print(f"      {largest / middle:.2f} times from 1M to 10M{'' if within else ': MISSED'}")
        reached &= within
    sizes = {f"{size:,}": memory.in_fresh_process(_bytes_a_step, size) for size in SIZES}
    report.timings("resident bytes a step", sizes)
    return reached


WORKLOADS = {"growth": growth}
