"""What filters, labels and the episode table cost. It exits with 1 if a limit is passed.

python -m benchmarks.filtering
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator

import numpy as np

import replaybank as rb
from benchmarks.contenders import ours
from benchmarks.steps import BATCH, HELD, make_steps
from benchmarks.timing import Draws, Timer, median_microseconds

Row = tuple[str, float, float, float | None]  # a name, its time, the baseline's, and the limit


def _labelled(size: int, share: float) -> rb.Buffer:
    """Episodes of 1,000 steps, of which that share, evenly spread, has split="train"."""
    buffer, steps = rb.Buffer(size), make_steps(HELD // 10, 1).flat()
    for _ in range(10 * size // HELD):
        buffer.extend(*steps)
    firsts = buffer.episodes.table().first_id
    chosen = np.diff(np.floor(np.arange(len(firsts) + 1) * share)) > 0
    buffer.label(firsts, split=np.where(chosen, "train", "test"))
    return buffer


def _timer(call: Callable[[], object]) -> Timer:
    return Draws(call, call).timer(adding=False)


def _draws() -> Iterator[Row]:
    for share in (0.9, 0.3, 0.2, 0.01, 0.001):
        buffer = _labelled(HELD, share)
        buffer.annotate("kept", np.random.default_rng(0).random(HELD) < share)
        plain = rb.Sampler(_labelled(HELD, share))
        usual = list(plain.sample(1))
        samplers = {
            "episodes": rb.Sampler(buffer, where={"split": "train"}, fields=usual),
            "steps": rb.Sampler(buffer, where="kept", fields=usual),
            "plain": plain,
        }
        times = median_microseconds(
            {name: _timer(functools.partial(s.sample, BATCH)) for name, s in samplers.items()}
        )
        for unit in ("episodes", "steps"):
            yield f"a draw from {share:.1%} of the {unit}", times[unit], times["plain"], 1.5


def _draws_after_adds() -> Iterator[Row]:
    timers = {}
    for name, where in (("filtered", {"split": "train"}), ("plain", None)):
        buffer = _labelled(HELD, 0.9)
        draw = functools.partial(rb.Sampler(buffer, where=where).sample, BATCH)
        timers[name] = Draws(draw, ours.adds(buffer, make_steps(1000, 1))).timer(adding=True)
    times = median_microseconds(timers)
    yield "a filtered draw after each add", times["filtered"], times["plain"], None


def _relabelling() -> Iterator[Row]:
    def timer(size: int) -> Timer:
        buffer = _labelled(size, 0.9)
        sampler = rb.Sampler(buffer, where={"split": "train"})
        firsts = np.random.default_rng(0).permutation(buffer.episodes.table().first_id)[:500]
        changes = itertools.cycle(itertools.product(("test", "train"), firsts.tolist()))

        def relabel() -> None:
            split, first = next(changes)
            buffer.label(first, split=split)
            sampler.sample(BATCH)

        return _timer(relabel)

    times = median_microseconds({"large": timer(10 * HELD), "usual": timer(HELD)})
    yield "a relabelling and a draw, 10M steps against 1M", times["large"], times["usual"], 1.2


def _tables() -> Iterator[Row]:
    for length in (1, 10, 100):
        steps = np.arange(100_000 * length)
        buffer, ends = rb.Buffer(len(steps)), steps % length == length - 1
        buffer.extend(steps, steps, np.ones(len(steps)), None, ends, np.zeros_like(ends))
        buffer.label(steps[ends], task="stack the cups", score=1.0)
        calls = {"table": buffer.episodes.table, "read": lambda b=buffer: b.read(fields="reward")}
        times = median_microseconds({name: _timer(call) for name, call in calls.items()})
        yield f"the table of 100,000 episodes of {length}", times["table"], times["read"], 10


def main() -> int:
    missed = False
    for rows in (_draws, _draws_after_adds, _relabelling, _tables):
        for name, time, baseline, limit in rows():
            over = limit is not None and time / baseline > limit
            missed |= over
            verdict = "" if limit is None else f"  limit {limit:g}{' MISSED' * over}"
            print(f"{name:48}{time:10.1f} us{baseline:10.1f} us{time / baseline:6.2f}x{verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
