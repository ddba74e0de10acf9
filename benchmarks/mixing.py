"""Times a Mix of two sources against one sampler: `python -m benchmarks.mixing`.

The camera rows have two 224 x 224 x 3 cameras, two frames of history and 16 actions.
"""

import functools
import time
from collections.abc import Callable

import numpy as np

import replaybank as rb
from benchmarks.timing import median_microseconds

EPISODE = 100
CHUNKS = rb.Sequence(16, burn_in=1, pad="edge", obs_steps=2)
View = rb.Sequence | rb.Transition


def recorded(episodes: int, side: int | None) -> rb.Buffer:
    """A robot's steps, with two cameras of that height and width unless it is None."""
    random, buffer = np.random.default_rng(0), rb.Buffer(episodes * EPISODE)
    obs = {"state": random.random((EPISODE + 1, 14), np.float32)}
    for camera in ("top", "wrist") if side else ():
        obs[camera] = random.integers(0, 256, (EPISODE + 1, side or 0, side or 0, 3), np.uint8)
    now, after = ({key: rows[at:][:EPISODE] for key, rows in obs.items()} for at in (0, 1))
    actions, ends = random.random((EPISODE, 7), np.float32), np.arange(EPISODE) == EPISODE - 1
    for _ in range(episodes):
        buffer.extend(now, actions, np.zeros(EPISODE), after, ends, np.zeros(EPISODE, bool))
    return buffer


def mix_against_sampler(side: int | None, batch_size: int, view: View) -> dict[str, float]:
    """The median microseconds of a batch from 1,200 steps, in one buffer and in a Mix of two."""
    fields = ["obs", "action"] if view is CHUNKS else None
    whole, a, b = (rb.Sampler(recorded(n, side), view=view, fields=fields) for n in (12, 6, 6))
    sources = {"sampler": whole, "mix": rb.Mix({"a": a, "b": b})}

    def timer(sample: Callable[[int], rb.Batch], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            sample(batch_size)
        return time.perf_counter() - start

    return median_microseconds({n: functools.partial(timer, s.sample) for n, s in sources.items()})


def main() -> None:
    for name, side, batch_size, view in (
        ("cameras, chunks of actions", 224, 32, CHUNKS),
        ("cameras, chunks of actions", 224, 64, CHUNKS),
        ("cameras, transitions", 224, 64, rb.Transition(3, 0.99)),
        ("states, transitions", None, 256, rb.Transition()),
    ):
        one, mixed = mix_against_sampler(side, batch_size, view).values()
        print(
            f"{name}, {batch_size} rows: {one:,.1f} us, mixed {mixed:,.1f} us, {mixed / one:.2f}x"
        )


if __name__ == "__main__":
    main()
