"""What the commands print: a dataset's summary as plain values and as text, and findings.

Names come from other people's files, so nothing is sent to the terminal raw.
"""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replaybank._audit.finding import SEVERITIES, Finding, counted
from replaybank._audit.survey import Survey

Summary = dict[str, Any]
FIELD_HEADINGS = ("field", "shape", "dtype", "min", "mean", "max")
_LONGEST_DETAIL = 200


def summary_of(survey: Survey) -> Summary:
    episodes = survey.episodes
    terminated = int(episodes.terminated.sum())
    return {
        "path": str(survey.source.path),
        "format": survey.format,
        "details": survey.details,
        "steps": int(episodes.lengths.sum()),
        "episodes": len(episodes),
        "lengths": _spread(episodes.lengths),
        "returns": _spread(episodes.returns) if "reward" in survey.ranges.fields else None,
        "ends": {
            "terminated": terminated,
            "truncated": len(episodes) - terminated,
            "at_unflagged_jump": int(episodes.jumped.sum()),
            "without_final_observation": int((~episodes.final_known).sum()),
        },
        "fields": {
            name: {
                "shape": list(field.shape),
                "dtype": field.dtype.name,
                **{"min": field.low, "mean": field.mean, "max": field.high},
            }
            for name, field in survey.ranges.fields.items()
        },
    }


def overview_rows(summary: Summary) -> list[tuple[str, str]]:
    ends = summary["ends"]
    how = [f"{ends['terminated']:,} terminated", f"{ends['truncated']:,} truncated"]
    if ends["at_unflagged_jump"]:
        how[1] += f" ({ends['at_unflagged_jump']:,} at a jump with no flag)"
    if ends["without_final_observation"]:
        how.append(f"{ends['without_final_observation']:,} without a final observation")
    return [
        ("format", summary["format"]),
        *((name.replace("_", " "), _detail(value)) for name, value in summary["details"].items()),
        ("steps", f"{summary['steps']:,}"),
        ("episodes", f"{summary['episodes']:,}"),
        ("lengths", _spread_text(summary["lengths"])),
        ("returns", _spread_text(summary["returns"])),
        ("ends", ", ".join(how)),
    ]


def field_rows(summary: Summary) -> list[tuple[str, ...]]:
    return [
        (
            name,
            str(tuple(field["shape"])),
            field["dtype"],
            *(_number(field[k]) for k in FIELD_HEADINGS[3:]),
        )
        for name, field in summary["fields"].items()
    ]


def finding_as_values(finding: Finding) -> dict[str, Any]:
    cure = finding.cure and {
        name: f"{value.start or ''}:{value.stop}" if isinstance(value, slice) else value
        for name, value in finding.cure.items()
    }
    return {**vars(finding), "cure": cure}


def counts_of(findings: list[Finding]) -> dict[str, int]:
    return {level: sum(finding.severity == level for finding in findings) for level in SEVERITIES}


def verdict(findings: list[Finding]) -> str:
    return ", ".join(counted(count, severity) for severity, count in counts_of(findings).items())


def _spread(values: np.ndarray) -> dict[str, float] | None:
    """The least, middle, mean and greatest of the finite values."""
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    measures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return {name: measure(values).item() for name, measure in measures.items()}


def _spread_text(spread: dict[str, float] | None) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in (spread or {}).items()) or "none"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _detail(value: Any) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text[:_LONGEST_DETAIL] + "..." * (len(text) > _LONGEST_DETAIL) or "none"


def printable(text: str) -> str:
    """The text with control characters, line breaks and direction marks spelt out as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def print_problem(severity: str, message: str) -> None:
    print(f"replaybank: {severity}: {printable(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(_strict(value), indent=2, allow_nan=False))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _strict(value: Any) -> Any:
    """The value with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
