"""Whether a new n and gamma at every update cost more in a larger buffer. If so it exits with 1.

python -m benchmarks.annealing
"""

import itertools
import sys
import time

import numpy as np

import replaybank as rb
from benchmarks.steps import BATCH, make_steps
from benchmarks.timing import Timer, median_microseconds

SMALL, LARGE = 100_000, 10_000_000
LIMIT = 1.5  # a pass over the buffer would make it about 100


def _sampler(size: int, where: str | None) -> rb.Sampler:
    buffer, steps = rb.Buffer(size), make_steps(SMALL, 1).flat()
    for _ in range(size // SMALL):
        buffer.extend(*steps)
    buffer.label(buffer.episodes.table().first_id, kept=True)
    return rb.Sampler(buffer, rb.Prioritized(), rb.Transition(10, 0.97), where=where)


def _timer(sampler: rb.Sampler, anneals: bool) -> Timer:
    """Times what a change can cost: it, and the first row after it. The update is not timed.

    A whole batch would hide that, since it waits longer for memory in a larger buffer.
    """
    progress = itertools.cycle(np.linspace(0, 1, 101).tolist())
    errors = np.random.default_rng(0).random(BATCH)

    def run(calls: int) -> float:
        total = 0.0
        for done in itertools.islice(progress, calls):
            start = time.perf_counter()
            if anneals:
                sampler.view = rb.Transition(round(10 * 0.3**done), 1 - 0.03 * 0.1**done)
            sampler.sample(1)
            total += time.perf_counter() - start
            sampler.update_priorities(sampler.sample(BATCH).id, errors)
        return total

    return run


def main() -> int:
    print("| Sampler | Steps | A change and a row, µs | A row alone, µs |")
    print("| --- | --- | --- | --- |")
    ratios = []
    for name, where in (("prioritized", None), ("prioritized and filtered", "kept")):
        samplers = {size: _sampler(size, where) for size in (SMALL, LARGE)}
        times = median_microseconds(
            {
                f"{size} {anneals}": _timer(sampler, anneals)
                for size, sampler in samplers.items()
                for anneals in (True, False)
            }
        )
        for size in samplers:
            changing, fixed = times[f"{size} True"], times[f"{size} False"]
            print(f"| {name} | {size:,} | {changing:.1f} | {fixed:.1f} |")
        ratios.append(times[f"{LARGE} True"] / times[f"{SMALL} True"])
        del samplers
    print(f"\nThe larger buffer takes up to {max(ratios):.2f} times as long; the limit is {LIMIT}.")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
