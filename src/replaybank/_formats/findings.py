"""What a reader had to assume or found doubtful: a warning for `load`, a finding for the audit."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from replaybank._errors import warn


class Doubt(NamedTuple):
    kind: str
    message: str
    advice: str | None = None
    field: str | None = None
    row: int | None = None


_collected: ContextVar[list[Doubt] | None] = ContextVar("doubts", default=None)


def report(kind: str, message: str, advice: str | None = None, row: int | None = None) -> None:
    doubts = _collected.get()
    if doubts is None:
        warn(message if advice is None else f"{message}; {advice}")
    else:
        doubts.append(Doubt(kind, message, advice, row=row))


@contextmanager
def collecting() -> Iterator[list[Doubt]]:
    doubts: list[Doubt] = []
    token = _collected.set(doubts)
    try:
        yield doubts
    finally:
        _collected.reset(token)
