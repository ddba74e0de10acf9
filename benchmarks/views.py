"""What the richer views cost beside the plain ones. It exits with 1 if a limit is passed.

python -m benchmarks.views
"""

import functools
import sys

import replaybank as rb
from benchmarks.steps import BATCH, HELD, SEQUENCE, SEQUENCES, make_steps
from benchmarks.timing import Draws, median_microseconds

# A view, the plain one beside it, the rows of a batch, and the limit on their ratio.
PAIRS = [
    *((rb.Transition(n, 0.99, chunk=True), rb.Transition(n, 0.99), BATCH, 1.5) for n in (3, 5, 10)),
    (rb.Timesteps(SEQUENCE), rb.Sequence(SEQUENCE), SEQUENCES, 1.2),
    (rb.Timesteps(SEQUENCE, across_episodes=True), rb.Sequence(SEQUENCE), SEQUENCES, 1.2),
    (rb.Timesteps(4), rb.Sequence(4), BATCH, 1.2),
]


def main() -> int:
    buffer, steps = rb.Buffer(HELD), make_steps(HELD // 10, 1).flat()
    for _ in range(10):
        buffer.extend(*steps)
    missed = False
    for view, plain, rows, limit in PAIRS:
        timers = {}
        for name, each in (("view", view), ("plain", plain)):
            draw = functools.partial(rb.Sampler(buffer, view=each, seed=len(timers)).sample, rows)
            timers[name] = Draws(draw, draw).timer(adding=False)
        time, baseline = median_microseconds(timers).values()
        missed |= (over := time / baseline > limit)
        print(
            f"{rows:3} rows of {_short(view):48}{time:8.1f} us{baseline:8.1f} us"
            f"{time / baseline:6.2f}x  limit {limit:g}{' MISSED' * over}"
        )
    return int(missed)


def _short(view: object) -> str:
    """The view, without the options that have their defaults."""
    kind = type(view)
    given = (f"{k}={v}" for k, v in vars(view).items() if v != getattr(kind, k, None))
    return f"{kind.__name__}({', '.join(given)})"


if __name__ == "__main__":
    sys.exit(main())
