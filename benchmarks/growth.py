"""What each call costs, and what a step takes, as buffers and files grow tenfold.

`python -m benchmarks.growth` runs the "costs" workload, which needs no peer.
"""

import copy
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import replaybank as rb
from benchmarks import limit, report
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
from benchmarks.timing import Draws, Timer, median_microseconds, median_seconds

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
    from benchmarks import memory

    make_steps(SIZES[0], 1)
    return memory.growth(lambda: _filled(size)) / size


def growth() -> bool:
    from benchmarks import memory  # it needs psutil, which "costs" does without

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


class _Cost(NamedTuple):
    """A call's seconds, and the most that it may take at this size."""

    seconds: float
    most: float = np.inf


def _episodes(count: int, length: int = 10) -> rb.Buffer:
    steps = make_steps(SIZES[0], 1).flat()
    ends = np.arange(SIZES[0]) % length == length - 1
    steps = steps._replace(next_obs=steps.next_obs + ends[:, None], truncated=ends)
    buffer = rb.Buffer(count * length)
    while (left := count * length - len(buffer)) > 0:
        buffer.extend(*(rows[:left] for rows in steps))
    return buffer


def _beside(call: Callable[[], object], reference: Callable[[], object], times: float) -> _Cost:
    seconds = median_seconds({"call": call, "reference": reference})
    return _Cost(seconds["call"], times * seconds["reference"])


def _alone(call: Callable[[], object], most: float = np.inf) -> _Cost:
    return _Cost(median_seconds({"call": call}, rounds=3)["call"], most)


def _after_an_add(buffer: rb.Buffer, call: Callable[[], object]) -> _Cost:
    step = [rows[0] for rows in make_steps(SIZES[0], 1).flat()[:4]]
    timer = Draws(call, lambda: buffer.add(*step, True, False)).timer(True)
    return _Cost(median_microseconds({"call": timer})["call"] / 1e6)


def _refusal(call: Callable[[], object], cause: str, most: float) -> _Cost:
    def refused() -> None:
        try:
            call()
        except rb.ReplayError as error:
            if cause in str(error):
                return
            raise
        raise AssertionError(f"it was not refused for {cause!r}")

    return _alone(refused, most)


def _subset(scale: int, folder: Path) -> _Cost:
    buffer = _episodes(10_000 * scale)
    return _beside(buffer.subset, lambda: copy.deepcopy(buffer), 3)


def _every_second_episode(scale: int, folder: Path) -> _Cost:
    steps, path = _episodes(10_000 * scale).read(), folder / "steps.hdf5"
    with h5py.File(path, "w") as file:
        file["observations"], file["next_observations"] = steps.obs, steps.next_obs
        file["actions"], file["rewards"] = steps.action, steps.reward
        file["terminals"], file["timeouts"] = steps.terminated, steps.truncated
    load = functools.partial(rb.load, path, progress=False)
    return _beside(lambda: load(episodes=range(0, 10_000 * scale, 2)), load, 5)


def _last_episode(scale: int, folder: Path) -> _Cost:
    buffer = _episodes(10_000 * scale)
    return _after_an_add(buffer, lambda: buffer.episodes[-1])


def _late_save(scale: int, folder: Path) -> _Cost:
    """The 300th, each after new steps and new priorities for a thousand rows."""
    buffer, steps = rb.Buffer(HELD), make_steps(SIZES[0], 1).flat()
    sampler, errors = rb.Sampler(buffer, rb.Prioritized(), seed=0), np.tile(ERRORS, 4)

    def save(name: str) -> None:
        buffer.extend(*(rows[: 100 * scale] for rows in steps))
        sampler.update_priorities(sampler.sample(len(errors)).id, errors)
        rb.save(sampler, folder / name)

    for _ in range(293):
        save("often")
    names = map(str, range(7))
    return _beside(lambda: save("often"), lambda: save(next(names)), 2)


def _draw_to_the_end(scale: int, folder: Path) -> _Cost:
    buffer = _episodes(10_000 * scale)
    sampler = rb.Sampler(buffer, view=rb.Transition(10**6, GAMMA))
    return _after_an_add(buffer, lambda: sampler.sample(BATCH))


def _wide_windows(scale: int, folder: Path, **options: object) -> _Cost:
    """Beside an n_step that takes the same steps."""
    buffer, views = _episodes(10_000), (rb.Transition(n, GAMMA, one_step=True) for n in (10**4, 10))
    wide, narrow = (rb.Sampler(buffer, view=view, **options).sample for view in views)
    return _beside(lambda: wide(100_000 * scale), lambda: narrow(100_000 * scale), 2)


def _stream_named_twice(scale: int, folder: Path) -> _Cost:
    zeros = np.zeros(10_000 * scale)
    streams = [*range(len(zeros) - 1), len(zeros) - 2]
    add = functools.partial(rb.Buffer(10).add_vector, *[zeros] * 6, streams=streams)
    return _refusal(add, "twice", 0.1 * scale)


def _too_many_columns(scale: int, folder: Path) -> _Cost:
    columns, path = 250_002 * scale, folder / "wide.csv"
    header = ",".join(["action", "reward", *(f"obs_{n}" for n in range(columns - 2))])
    path.write_text("\n".join([header, *[",".join("0" * columns)] * 2]))
    return _refusal(lambda: rb.load(path, progress=False), "the limit", 1.0 * scale)


_FLAT, _LINEAR = 3, 25  # the most growth for a tenfold size, which also outgrows caches
_COSTS: dict[str, tuple[Callable[[int, Path], _Cost], float]] = {
    "subset of 10,000 episodes": (_subset, _LINEAR),
    "loading every second of 10,000 episodes": (_every_second_episode, _LINEAR),
    "the last of 10,000 episodes, after an add": (_last_episode, _FLAT),
    "the 300th save of 100 steps, with priorities": (_late_save, _LINEAR),
    "a batch with n_step=1,000,000 from 10,000 episodes": (_draw_to_the_end, _FLAT),
    "100,000 rows with n_step=10,000 and one_step": (_wide_windows, _LINEAR),
    "the same with reward=": (functools.partial(_wide_windows, reward=1.0), _LINEAR),
    "refusing a stream named twice among 10,000": (_stream_named_twice, _LINEAR),
    "refusing a CSV of 250,002 columns": (_too_many_columns, _LINEAR),
}


def costs() -> bool:
    report.heading("Calls at their usual size and ten times it, milliseconds")
    reached = True
    for name, (measure, most_growth) in _COSTS.items():
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            usual, tenfold = both = measure(1, Path(first)), measure(10, Path(second))
        growth = tenfold.seconds / usual.seconds
        within = growth <= most_growth and all(cost.seconds <= cost.most for cost in both)
        times = (
            f"{1e3 * cost.seconds:,.3f}"
            + f" (at most {1e3 * cost.most:,.0f})" * (cost.most < np.inf)
            for cost in both
        )
        print(f"  {name}: {', '.join(times)}")
        print(
            f"      grew {growth:.1f} times (at most {most_growth}){'' if within else ': MISSED'}"
        )
        reached &= within
    return reached


WORKLOADS = {"growth": growth, "costs": costs}

if __name__ == "__main__":
    sys.exit(0 if costs() else 1)
