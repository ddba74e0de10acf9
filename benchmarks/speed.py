"""The timed workloads. Each returns whether every case reached its floor."""

from collections.abc import Iterable
from typing import Any

from benchmarks import atari, goals, limit, report
from benchmarks.contenders import cpprb, flashbax, numpy_ring, ours, sb3, tianshou, torchrl
from benchmarks.limit import SCALARS, Limit
from benchmarks.report import Target
from benchmarks.steps import (
    ACTIONS,
    BATCH,
    DEMONSTRATIONS,
    EPISODE,
    HELD,
    OBS,
    SEQUENCE,
    SEQUENCES,
    make_steps,
)
from benchmarks.timing import Draws, median_microseconds

CONTENDERS = (ours, sb3, cpprb, tianshou, torchrl, flashbax, numpy_ring)
_FRAME = 84 * 84


def entrants(workload: str, *data: Any) -> dict[str, Any]:
    return {c.NAME: getattr(c, workload)(*data) for c in CONTENDERS if hasattr(c, workload)}


def _limit_of(workload: str) -> Limit:
    if workload == "hindsight":
        return Limit.of_steps(HELD, 4 * sum(goals.WIDTHS.values()), 4 * goals.ACTIONS, BATCH)
    rows = (SEQUENCES, SEQUENCE) if workload == "sequences" else (BATCH, 1)
    return Limit.of_steps(HELD, 4 * OBS, 4 * ACTIONS, *rows)


def adding(title: str, streams: int, target: Target) -> bool:
    report.heading(f"{title}, microseconds")
    feeds, named = entrants("add", make_steps(HELD, streams)), f"{ours.NAME} named"
    if streams == 1:
        feeds[named] = ours.add_named(make_steps(HELD, 1))
    bare = Limit.of_steps(streams * EPISODE, 4 * OBS, 4 * ACTIONS, 1, streams)
    times = median_microseconds(
        {name: own.timer for name, own in {**feeds, limit.NAME: bare}.items()}
    )
    report.timings("full buffer", times)
    own = [times.pop(name) for name in (ours.NAME, named) if name in times]
    report.distance(own[0], times.pop(limit.NAME))
    ratios = [{name: time / each for name, time in times.items()} for each in own]
    return min(report.ratio(each, target) for each in ratios)


def _our_name(converts: str | None) -> str:
    return f"{ours.NAME} {converts}" if converts else ours.NAME


def compare_draws(case: str, entered: dict[str, list[Draws]], target: Target, bare: Limit) -> bool:
    """Each peer is compared with replaybank returning the same kind of array."""
    peers = {name: variants[0] for name, variants in entered.items() if name != ours.NAME}
    needed = {None, *(draw.converts for draw in peers.values())}
    own = {_our_name(draw.converts): draw for draw in entered[ours.NAME] if draw.converts in needed}
    reached = True
    for adds in (False, True):
        timers = {name: draws.timer(adds) for name, draws in (own | peers).items()}
        times = median_microseconds({**timers, limit.NAME: bare.timer})
        report.timings(f"{case}, {'adding' if adds else 'at rest'}", times)
        report.distance(times[ours.NAME], times[limit.NAME])
        ratios = {name: times[name] / times[_our_name(d.converts)] for name, d in peers.items()}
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
        reached &= compare_draws(case, entrants(workload, *data), target, _limit_of(workload))
    return reached


def advantages() -> bool:
    report.heading("Advantages of 1M steps, microseconds")
    reached, block = True, f"{sb3.NAME} on a 1000 x 1000 block"
    for streams in (1, 16):
        draws = {
            name: own[0] for name, own in entrants("advantages", make_steps(HELD, streams)).items()
        }
        draws[block] = sb3.block_advantages()
        timers = {name: draw.timer(False) for name, draw in draws.items()}
        bare = Limit(HELD * 4 * 3, 1, HELD * 4 * 3, HELD * 4 * 3)  # rewards and two values
        times = median_microseconds({**timers, limit.NAME: bare.timer})
        report.timings(f"{streams} stream{'s' * (streams > 1)}", times)
        report.distance(times[ours.NAME], times[limit.NAME])
        ratios = {torchrl.NAME: times[torchrl.NAME] / times[ours.NAME]}
        reached &= report.ratio(ratios, Target(5, 20))
    return reached


def pixels() -> bool:
    report.heading("32 Atari transitions of Pong, microseconds")
    entered = entrants("pixels", "Pong")
    bare = Limit(atari.HELD * _FRAME, atari.BATCH, 5 * _FRAME, 8 * _FRAME + SCALARS)
    reached = compare_draws("frame_stack", entered, Target(0.9, 1.5), bare)
    report.heading("The same of Ms. Pac-Man, compressed, beside uncompressed Stable-Baselines3")
    compressed = {ours.NAME: ours.pixels("MsPacman", compress=True), sb3.NAME: entered[sb3.NAME]}
    return compare_draws("compress", compressed, Target(0.2, 0.2), bare) and reached


WORKLOADS = {
    "add": lambda: adding("Add one step, and named: with stream= and an extra", 1, Target(5, 30)),
    "add-16": lambda: adding("Add 16 streams", 16, Target(3, 10)),
    "uniform": lambda: drawing("Uniform batch", "uniform", Target(5, 12)),
    "3-step": lambda: drawing("3-step batch", "three_step", Target(10, 20)),
    "prioritized": lambda: drawing("Prioritized batch and update", "prioritized", Target(4, 10)),
    "mix": lambda: drawing("Half demonstrations", "mixed", Target(15, 30), [DEMONSTRATIONS]),
    "sequences": lambda: drawing("16 sequences of 64, and a jitted sum", "sequences", Target(1, 3)),
    "hindsight": lambda: drawing("Hindsight, future", "hindsight", Target(12, 30)),
    "advantages": advantages,
    "atari": pixels,
}
