"""Holds draws and writes near a ratio. The ring keeps the account, and calls wait here."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from replaybank._arguments import real_number, whole_number
from replaybank._errors import InputError, RateLimitTimeoutError, ShutdownError
from replaybank._native import Ring

# Polling needs no waker, which could die, and lets Ctrl-C through.
_FIRST_PAUSE, _LONGEST_PAUSE = 2e-5, 2e-3
_Result = TypeVar("_Result")

# A background thread sets this to the event that tells it to stop, which then ends its waits.
STOP_WAITING: ContextVar[threading.Event | None] = ContextVar("stop_waiting", default=None)


@dataclass(frozen=True)
class RateLimit:
    """Keeps the rows drawn for each step added near `samples_per_step`, by making one side wait.

    Args:
        min_size: `sample` waits until the buffer holds this many steps. They earn no samples.
        tolerance: how many steps the writers may be ahead of the ratio, or behind it. One more
            write or batch can go beyond that, so no size of batch can block both sides.
        timeout: the seconds after which a waiting call raises RateLimitTimeoutError.

    Examples:
        >>> from replaybank import Buffer
        >>> buffer = Buffer(100_000, rate_limit=RateLimit(8, min_size=1000, timeout=60))
    """

    samples_per_step: float
    min_size: int = 1
    tolerance: float = 100
    timeout: float | None = None

    def __post_init__(self) -> None:
        checked = {
            "samples_per_step": real_number("samples_per_step", self.samples_per_step, 0, 1e12),
            "min_size": whole_number("min_size", self.min_size),
            "tolerance": real_number("tolerance", self.tolerance, 0, 1e12),
            "timeout": None if self.timeout is None else real_number("timeout", self.timeout, 0),
        }
        if checked["samples_per_step"] == 0:
            raise InputError("samples_per_step must be above 0")
        vars(self).update(checked)


class RateLimiter:
    """Makes a store's calls wait for its RateLimit, if it has one, and ends them at shutdown."""

    def __init__(self, ring: Ring, capacity: int, limit: RateLimit | None) -> None:
        self._ring, self.limit = ring, limit
        if limit is None:
            return
        if limit.min_size > capacity:
            raise InputError(f"min_size {limit.min_size:,} is above the capacity, {capacity:,}")
        ring.limit(limit.samples_per_step, limit.min_size, limit.tolerance * limit.samples_per_step)

    def lift(self) -> None:
        self._ring.limit(0, 0, 0)
        self.limit = None

    @property
    def below_min_size(self) -> bool:
        return self.limit is not None and self._ring.size < self.limit.min_size

    def note_nothing_eligible(self) -> None:
        """Say that a sampler is waiting for steps, so that the writers do not wait for it."""
        self._ring.note_nothing_eligible()

    def require_open(self) -> None:
        if self._ring.closed:
            raise ShutdownError("the buffer has been shut down; it can still be read and saved")

    def wait_for(self, attempt: Callable[[], _Result | None], goal: Callable[[], str]) -> _Result:
        """The first result of `attempt` that is not None. No lock may be held while it waits.

        `goal` gives the words that follow "waited 5 s" in the error of a timeout.
        """
        timeout = self.limit.timeout if self.limit else None
        start, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            self.require_open()
            if (result := attempt()) is not None:
                return result
            if timeout is not None and time.monotonic() - start >= timeout:
                self.require_open()
                raise RateLimitTimeoutError(f"the rate limit waited {timeout:g} s {goal()}")
            if (stop := STOP_WAITING.get()) and stop.is_set():
                raise ShutdownError(f"the thread was stopped while it waited {goal()}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
