"""What forks and signals ask of the rest of the package."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from replaybank._native import set_python_handler
from replaybank._system import call_in_forks


class _Forkable(Protocol):
    def after_fork(self) -> None: ...


_FORKABLE: weakref.WeakSet[_Forkable] = weakref.WeakSet()


def mend_after_fork(owner: _Forkable) -> None:
    """Have `owner.after_fork()` called in each forked child, for as long as the owner lives."""
    _FORKABLE.add(owner)


def _after_fork() -> None:
    with ExitStack() as stack:  # so that one failure does not leave the others locked
        for owner in list(_FORKABLE):
            stack.callback(owner.after_fork)


call_in_forks(_after_fork)


class Lock:
    """A recursive lock that is free in a forked child, where its holder does not exist."""

    def __init__(self) -> None:
        self.after_fork()
        mend_after_fork(self)

    def after_fork(self) -> None:
        self.held = threading.RLock()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Runs the program's signal handlers after the block, and not in the middle of it.

    A handler may save, so it must not find a folder locked or a store half-changed by the very
    thread that it has interrupted. Python's own handler of Ctrl-C only raises, and is left alone.
    With the program's, a second Ctrl-C interrupts the block.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        number: handler
        for number in range(1, signal.NSIG)
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    deferring_in: int | None = os.getpid()
    arrived: dict[int, Any] = {}

    def note(number: int, frame: Any) -> None:
        if deferring_in == os.getpid():
            if number == signal.SIGINT and number in arrived:
                raise KeyboardInterrupt
            arrived[number] = frame
        else:  # in a forked child, or if an interrupt kept the handler from being put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            set_python_handler(number, note)
        yield
    finally:
        deferring_in = None
        with ExitStack() as stack:
            for number, frame in reversed(arrived.items()):
                stack.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                set_python_handler(number, handler)
