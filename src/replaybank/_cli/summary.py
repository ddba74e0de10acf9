"""What `inspect` and `check` say, as plain values and as rows of text."""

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
                "shape": list(own.shape),
                "dtype": own.dtype.name,
                **{"min": own.low, "mean": own.mean, "max": own.high},
            }
            for name, own in survey.ranges.fields.items()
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
            str(tuple(own["shape"])),
            own["dtype"],
            *(_number(own[k]) for k in FIELD_HEADINGS[3:]),
        )
        for name, own in summary["fields"].items()
    ]


def finding_as_values(finding: Finding) -> dict[str, Any]:
    cure = finding.cure and {
        name: f"{value.start or ''}:{value.stop}" if isinstance(value, slice) else value
        for name, value in finding.cure.items()
    }
    return {**vars(finding), "cure": cure}


def counts_of(findings: list[Finding]) -> dict[str, int]:
    return {own: sum(finding.severity == own for finding in findings) for own in SEVERITIES}


def verdict(findings: list[Finding]) -> str:
    return ", ".join(counted(count, severity) for severity, count in counts_of(findings).items())


def _spread(values: np.ndarray) -> dict[str, float] | None:
    """Of the finite ones."""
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
