"""Times contenders in turn, round after round, so that a machine's moods hit them all alike."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

ROUNDS, ROUND_SECONDS = 21, 0.03
Timer = Callable[[int], float]  # the seconds that so many calls take


@dataclass
class Draws:
    """A contender in a drawing workload."""

    draw: Callable[[], Any]
    add: Callable[[], Any]  # one time step
    converts: str | None = None  # how we come to what this contender returns: to_torch or jit

    def timer(self, adding: bool) -> Timer:
        """Adds are not timed, but whatever they leave for the draw to do is."""

        def run(calls: int) -> float:
            draw, clock, total = self.draw, time.perf_counter, 0.0
            for _ in range(calls):
                if adding:
                    self.add()
                start = clock()
                draw()
                total += clock() - start
            return total

        return run


class Adds:
    """A function with its arguments for each time step of an episode, already in its own form."""

    def __init__(self, function: Callable[..., Any], feed: Iterable[Any]) -> None:
        self.function, self._feed = function, itertools.cycle(list(feed))

    def __call__(self) -> None:
        self.timer(1)

    def take(self, calls: int) -> list[Any]:
        return list(itertools.islice(self._feed, calls))

    def timer(self, calls: int) -> float:
        function, feed = self.function, self.take(calls)
        start = time.perf_counter()
        if isinstance(feed[0], dict):
            for keywords in feed:
                function(**keywords)
        else:
            for arguments in feed:
                function(*arguments)
        return time.perf_counter() - start


def median_microseconds(timers: dict[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    calls = {}
    for name, timer in timers.items():
        timer(3)  # compiles and catches up
        start = time.perf_counter()
        timer(5)
        calls[name] = max(3, round(5 * ROUND_SECONDS / (time.perf_counter() - start)))
    samples: dict[str, list[float]] = {name: [] for name in timers}
    gc.collect()
    for _ in range(rounds):
        for name, timer in timers.items():
            samples[name].append(timer(calls[name]) / calls[name] * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def median_seconds(actions: dict[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """For actions that are long enough to time singly."""
    samples: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            gc.collect()
            start = time.perf_counter()
            result = action()
            samples[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(values) for name, values in samples.items()}
