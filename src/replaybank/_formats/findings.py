"""Reports for the readers that are not yet given `ReadOptions.diagnostics`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from replaybank._formats.diagnostics import Diagnostics

_current: ContextVar[Diagnostics | None] = ContextVar("diagnostics", default=None)


def report(kind: str, message: str, advice: str | None = None, row: int | None = None) -> None:
    (_current.get() or Diagnostics()).report(kind, message, advice, row)


@contextmanager
def collecting(diagnostics: Diagnostics) -> Iterator[None]:
    token = _current.set(diagnostics)
    try:
        yield
    finally:
        _current.reset(token)
