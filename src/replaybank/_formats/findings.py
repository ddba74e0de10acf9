"""What a reader had to assume or found doubtful: a warning for `load`, a finding for the audit."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from replaybank._errors import warn


class Finding(NamedTuple):
    kind: str
    message: str


_collected: ContextVar[list[Finding] | None] = ContextVar("findings", default=None)


def report(kind: str, message: str) -> None:
    findings = _collected.get()
    if findings is None:
        warn(message)
    else:
        findings.append(Finding(kind, message))


@contextmanager
def collecting() -> Iterator[list[Finding]]:
    findings: list[Finding] = []
    token = _collected.set(findings)
    try:
        yield findings
    finally:
        _collected.reset(token)
