"""Times our own workloads under this interpreter and under one with another commit installed.

Usage: `python -m benchmarks.regression OTHER_PYTHON [WORKLOAD...]`. Each side is a process of its
own, and the two take turns. A process's luck with memory lasts, so each row has several pairs.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import ours
from benchmarks.steps import DEMONSTRATIONS, HELD, make_steps
from benchmarks.timing import Timer

PAIRS, ROUNDS, ROUND_SECONDS = 5, 21, 0.02


def _draws(workload: str, *others: int) -> Timer:
    steps = (make_steps(count, 1) for count in (HELD, *others))
    return getattr(ours, workload)(*steps)[0].timer(adding=True)


WORKLOADS = {
    "add": lambda: ours.add(make_steps(HELD, 1)).timer,
    "add-named": lambda: ours.add_named(make_steps(HELD, 1)).timer,
    "add-16": lambda: ours.add(make_steps(HELD, 16)).timer,
    "uniform": functools.partial(_draws, "uniform"),
    "3-step": functools.partial(_draws, "three_step"),
    "prioritized": functools.partial(_draws, "prioritized"),
    "mix": functools.partial(_draws, "mixed", DEMONSTRATIONS),
    "sequences": functools.partial(_draws, "sequences"),
    "hindsight": functools.partial(_draws, "hindsight"),
    "advantages": functools.partial(_draws, "advantages"),
    "atari": lambda: ours.pixels("Pong")[0].timer(adding=True),
}


def serve(workload: str) -> None:
    """Answers each line of input with the microseconds of a call in one more round."""
    timer = WORKLOADS[workload]()
    timer(3)
    start = time.perf_counter()
    timer(20)
    calls = max(3, round(20 * ROUND_SECONDS / (time.perf_counter() - start)))
    for _ in sys.stdin:
        print(timer(calls) / calls * 1e6, flush=True)


def rounds(workload: str, pythons: list[str]) -> list[list[float]]:
    """For each round, each interpreter's time."""
    code = f"from benchmarks.regression import serve; serve({workload!r})"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options.update(cwd=Path(__file__).parent.parent, env={**os.environ, "OMP_NUM_THREADS": "1"})

    def ask(side: subprocess.Popen) -> float:
        print(file=side.stdin, flush=True)
        return float(side.stdout.readline())

    with ExitStack() as stack:
        sides = [stack.enter_context(subprocess.Popen([p, "-c", code], **options)) for p in pythons]
        return [[ask(side) for side in sides] for _ in range(1 + ROUNDS)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("other", help="the other interpreter")
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(WORKLOADS)}")
    arguments = parser.parse_args()
    print("microseconds here and there, and their ratio in each pair of processes")
    for name in arguments.names or WORKLOADS:
        pairs = [rounds(name, [sys.executable, arguments.other]) for _ in range(PAIRS)]
        here, there = (statistics.median(r[side] for p in pairs for r in p) for side in (0, 1))
        ratios = sorted(statistics.median(mine / other for mine, other in pair) for pair in pairs)
        print(f"{name:12} {here:9.2f} {there:9.2f}  ", *(f"{r:.3f}" for r in ratios), flush=True)


if __name__ == "__main__":
    main()
