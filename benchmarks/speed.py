"""The timed workloads. Each returns whether every case reached its floor."""

from collections.abc import Iterable
from typing import Any

from benchmarks import report
from benchmarks.contenders import cpprb, numpy_ring, ours, sb3, tianshou, torchrl
from benchmarks.report import Target
from benchmarks.steps import DEMONSTRATIONS, HELD, make_steps
from benchmarks.timing import Draws, median_microseconds

CONTENDERS = (ours, sb3, cpprb, tianshou, torchrl, numpy_ring)
OURS_AS_TENSORS = f"{ours.NAME} to_torch"


def entrants(workload: str, *data: Any) -> dict[str, Any]:
    return {c.NAME: getattr(c, workload)(*data) for c in CONTENDERS if hasattr(c, workload)}


def adding(title: str, streams: int, target: Target) -> bool:
    report.heading(f"{title}, microseconds")
    feeds = entrants("add", make_steps(HELD, streams))
    times = median_microseconds({name: feed.timer for name, feed in feeds.items()})
    report.timings("full buffer", times)
    own = times.pop(ours.NAME)
    return report.ratio({name: time / own for name, time in times.items()}, target)


def compare_draws(case: str, entered: dict[str, list[Draws]], target: Target) -> bool:
    draws = {name: variants[0] for name, variants in entered.items()}
    if any(draw.tensors for draw in draws.values()):
        draws[OURS_AS_TENSORS] = entered[ours.NAME][1]
    reached = True
    for adds in (False, True):
        times = median_microseconds({name: draw.timer(adds) for name, draw in draws.items()})
        report.timings(f"{case}, {'adding' if adds else 'at rest'}", times)
        ratios = {
            name: times[name] / times[OURS_AS_TENSORS if draw.tensors else ours.NAME]
            for name, draw in draws.items()
            if name not in (ours.NAME, OURS_AS_TENSORS)
        }
        if numpy_ring.NAME in ratios:
            reached &= report.ratio({numpy_ring.NAME: ratios.pop(numpy_ring.NAME)}, Target(1, 1))
        reached &= report.ratio(ratios, target)
    return reached


def drawing(title: str, workload: str, target: Target, others: Iterable[int] = ()) -> bool:
    """`others` are the sizes of the workload's further sets of steps."""
    report.heading(f"{title}, microseconds")
    reached = True
    for streams in (1, 16):
        data = (make_steps(HELD, streams), *(make_steps(count, 1) for count in others))
        case = f"{streams} stream{'s' * (streams > 1)}"
        reached &= compare_draws(case, entrants(workload, *data), target)
    return reached


WORKLOADS = {
    "add": lambda: adding("Add one step", 1, Target(5, 20)),
    "add-16": lambda: adding("Add 16 streams", 16, Target(3, 10)),
    "uniform": lambda: drawing("Uniform batch", "uniform", Target(5, 10)),
    "3-step": lambda: drawing("3-step batch", "three_step", Target(10, 20)),
    "prioritized": lambda: drawing("Prioritized batch and update", "prioritized", Target(4, 10)),
    "mix": lambda: drawing("Half demonstrations", "mixed", Target(15, 30), [DEMONSTRATIONS]),
}
