"""One thing that the audit has to say."""

from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
NO_CURE = "no option of load changes this"
WITHOUT_FRAMES = "fetch the files again, or leave out those frames with episodes= or fields="


@dataclass(frozen=True)
class Finding:
    """An error would make training silently wrong, a warning might, and a note is for interest."""

    severity: Severity
    kind: str
    message: str
    advice: str = NO_CURE
    cure: dict[str, Any] | None = None  # options of load with which the finding goes away
    field: str | None = None
    row: int | None = None  # the first one concerned, counting the steps read
    episode: int | None = None

    @property
    def where(self) -> str:
        places = {"field": self.field, "episode": self.episode, "row": self.row}
        return ", ".join(f"{name} {place}" for name, place in places.items() if place is not None)


def as_code(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(numbers: list[int], most: int = 8) -> str:
    return ", ".join(map(str, numbers[:most])) + ", ..." * (len(numbers) > most)
