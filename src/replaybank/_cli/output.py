"""What the commands print: a dataset's summary as plain values and as text, and findings.

Names come from other people's files, so nothing is sent to the terminal raw.
"""

import json
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from replaybank._audit.finding import SEVERITIES, Finding, counted
from replaybank._audit.survey import Survey
from replaybank._store.labels import SOURCE_EPISODE

Summary = dict[str, Any]
FIELD_HEADINGS = ("field", "shape", "dtype", "min", "mean", "max")
TASK_HEADINGS = ("episodes", "steps", "share", "task")
_LONGEST_DETAIL, _MOST_INFO_ROWS = 200, 30
_AS_DETAILS = {"env_id": "env", "minari_version": "version"}  # their names among the details
_FOR_PROGRAMS = ("lerobot_keys", "env_spec", "data_format")  # of info; only --json has them
_JOINERS = "\u200c\u200d"  # they are part of words in Persian and Indic scripts, and of emoji


def summary_of(survey: Survey) -> Summary:
    episodes = survey.episodes
    terminated = int(episodes.terminated.sum())
    return {
        "path": str(survey.source.path),
        "format": survey.format,
        "details": survey.details,
        "info": survey.info,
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
                **(
                    dict.fromkeys(FIELD_HEADINGS[3:])
                    if name in survey.sampled_cameras
                    else {"min": field.low, "mean": field.mean, "max": field.high}
                ),
            }
            for name, field in survey.ranges.fields.items()
        },
        "labels": {
            name: {
                "shape": list(values.shape[1:]),
                "dtype": "str" if values.dtype.kind == "U" else values.dtype.name,
                "episodes": int(present.sum()),
            }
            for name, (values, present) in survey.labels.items()
        },
        "tasks": _tasks(survey),
    }


def _tasks(survey: Survey) -> list[dict[str, Any]]:
    """Each task's episodes and steps, the most steps first. Those with no task are under None."""
    label, lengths = survey.labels.get("task"), survey.episodes.lengths
    if label is None or label.values.ndim > 1 or label.values.dtype.kind == "c":
        return []
    tasks: dict[Any, dict[str, Any]] = {}
    for value, present, length in zip(*(part.tolist() for part in (*label, lengths)), strict=True):
        task = _strict(value) if present else None
        totals = tasks.setdefault(task, {"task": task, "episodes": 0, "steps": 0})
        totals["episodes"] += 1
        totals["steps"] += length
    return sorted(tasks.values(), key=lambda totals: -totals["steps"])


def overview_rows(summary: Summary, longest_info: int) -> list[tuple[str, str]]:
    ends = summary["ends"]
    how = [f"{ends['terminated']:,} terminated", f"{ends['truncated']:,} truncated"]
    if ends["at_unflagged_jump"]:
        how[1] += f" ({ends['at_unflagged_jump']:,} at a jump with no flag)"
    if ends["without_final_observation"]:
        how.append(f"{ends['without_final_observation']:,} without a final observation")
    return [
        ("format", summary["format"]),
        *((name.replace("_", " "), _detail(value)) for name, value in summary["details"].items()),
        ("steps", f"{summary['steps']:,}{_duration(summary)}"),
        ("episodes", f"{summary['episodes']:,}"),
        ("lengths", _spread_text(summary["lengths"])),
        ("returns", _spread_text(summary["returns"])),
        ("ends", ", ".join(how)),
        *_label_rows(summary),
        *_info_rows(summary, longest_info),
    ]


def _duration(summary: Summary) -> str:
    fps = summary["info"].get("fps")
    if not isinstance(fps, int | float) or not 1e-3 <= fps < 1e9:
        return ""
    return f" ({timedelta(seconds=round(summary['steps'] / fps))} at {fps:g} a second)"


def _label_rows(summary: Summary) -> list[tuple[str, str]]:
    names = [
        name
        + f" (in {counted(label['episodes'], 'episode')})"
        * (label["episodes"] < summary["episodes"])
        for name, label in summary["labels"].items()
        if name != SOURCE_EPISODE  # which every dataset has
    ]
    return [("labels", _detail(names))] if names else []


def _info_rows(summary: Summary, longest: int) -> list[tuple[str, str]]:
    """What `info` adds to the details and the tasks, with a row for each member of a dict."""
    rows = []
    for key, value in summary["info"].items():
        is_shown = summary["details"].get(_AS_DETAILS.get(key, key)) == value
        if not (is_shown or key in _FOR_PROGRAMS or (key == "tasks" and summary["tasks"])):
            members = value.items() if isinstance(value, dict) else [("", value)]
            rows += [(f"info.{key}{f'.{name}' * bool(name)}", part) for name, part in members]
    shown = [
        (shortened(name, 40), shortened(_listed(value), longest))
        for name, value in rows[:_MOST_INFO_ROWS]
    ]
    if len(rows) > len(shown):
        shown.append(("info", f"and {len(rows) - len(shown):,} more, in --json"))
    return shown


def task_rows(summary: Summary, most: int, longest: int) -> list[tuple[str, ...]]:
    """At most that many rows, of which the last may stand for all the smaller tasks."""
    tasks = summary["tasks"]
    shown = tasks if len(tasks) <= most else tasks[: most - 1]
    rows = [(task["episodes"], task["steps"], _task_text(task["task"], longest)) for task in shown]
    if rest := tasks[len(shown) :]:
        episodes, steps = (sum(task[key] for task in rest) for key in ("episodes", "steps"))
        rows.append((episodes, steps, f"({len(rest):,} more tasks; --json lists all)"))
    return [
        (f"{episodes:,}", f"{steps:,}", f"{steps / summary['steps']:.1%}", text)
        for episodes, steps, text in rows
    ]


def _task_text(task: Any, longest: int) -> str:
    return "(no task)" if task is None else shortened(str(task), longest).strip() or "(blank)"


def field_rows(summary: Summary) -> list[tuple[str, ...]]:
    return [
        (
            name,
            str(tuple(field["shape"])),
            field["dtype"],
            *("-" if field[k] is None else _number(field[k]) for k in FIELD_HEADINGS[3:]),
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
    text = _listed(value)
    return text[:_LONGEST_DETAIL] + "..." * (len(text) > _LONGEST_DETAIL) or "none"


def _listed(value: Any) -> str:
    return ", ".join(map(_listed, value)) if isinstance(value, list | tuple) else str(value)


def printable(text: str) -> str:
    """The text with control characters, line breaks and direction marks spelt out as escapes."""
    return "".join(c if _is_visible(c) else ascii(c)[1:-1] for c in text)


def _is_visible(c: str) -> bool:
    return c.isprintable() or c in _JOINERS or unicodedata.category(c) == "Zs"


def shortened(text: str, most: int) -> str:
    """The text in about `most` columns. It loses its middle, since tasks often begin alike."""
    text = printable(text)
    columns = len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    half = (most - 3) * len(text) // max(columns, 1) // 2
    return text if columns <= most else f"{text[:half]}...{text[-half:]}"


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
