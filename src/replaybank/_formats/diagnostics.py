"""What a reader assumed or found suspect: a warning for `load`, a finding for the audit."""

from typing import NamedTuple

from replaybank._errors import warn


class Diagnostic(NamedTuple):
    kind: str
    message: str
    advice: str | None = None
    field: str | None = None
    row: int | None = None


class Diagnostics:
    """Collects the diagnostics of one read, and warns of each at once unless `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        self.found: list[Diagnostic] = []
        self._quiet = quiet

    def report(
        self, kind: str, message: str, advice: str | None = None, row: int | None = None
    ) -> None:
        self.add(Diagnostic(kind, message, advice, row=row))

    def add(self, diagnostic: Diagnostic) -> None:
        self.found.append(diagnostic)
        if not self._quiet:
            warn("; ".join(filter(None, (diagnostic.message, diagnostic.advice))))
