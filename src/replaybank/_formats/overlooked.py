"""Warns of arrays that look like a part the file otherwise lacks, under a name we do not know."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._formats.arrays import shape_of
from replaybank._formats.columns import Columns
from replaybank._formats.findings import report
from replaybank._nested import leaves, named_leaves

# A name is taken for the first part that it suggests.
_LIKE_A_FLAG = {
    "truncated": re.compile(r"trunc|time_?out|time_?limit", re.I),
    "terminated": re.compile(r"termin|mask|(^|_)term$", re.I),
    "done": re.compile(r"done", re.I),
    "episode_start": re.compile(r"(^|_)(first|start)", re.I),
    "episode_end": re.compile(r"(^|_)(end|last)", re.I),
}
_LIKE_A_SUCCESSOR = re.compile(r"next|new|prime|post|tp1|2$|_$|^sp$", re.I)
_ROWS_TO_JUDGE = 10_000


def may_be_overlooked(name: str) -> bool:
    return _flag_like(name) is not None or _LIKE_A_SUCCESSOR.search(name) is not None


def warn_of_overlooked(
    columns: Columns, given: Mapping[str, str | None], steps: int, has_finals: bool
) -> None:
    """`given` is the caller's columns=, which may say that there is no such part."""
    unused, settled = dict(named_leaves(columns.others)), {*columns.roles, *given}
    if not has_finals and "next_obs" not in settled:
        _warn_of_successors(unused, [array.shape for array in leaves(columns.roles["obs"])])
    if settled & {"terminated", "done"}:
        settled |= _LIKE_A_FLAG.keys() - {"truncated"}
    for name, array in unused.items():
        role = _flag_like(name)
        if role and role not in settled and shape_of(array) in ((steps,), (steps, 1)):
            values = np.nan_to_num(array[:_ROWS_TO_JUDGE])
            if np.isin(values, (0, 1)).all():
                _warn_of_flag(name, role, values.mean() > 0.5)
                settled.add(role)


def _flag_like(name: str) -> str | None:
    return next((role for role, pattern in _LIKE_A_FLAG.items() if pattern.search(name)), None)


def _warn_of_flag(name: str, role: str, is_mostly_set: bool) -> None:
    advice = f'if it is one, pass columns={{"{role}": "{name}"}}'
    if role == "terminated" and is_mostly_set:
        advice = 'if it is 0 at terminations, rename it "not_done"'
    report(
        "overlooked-column",
        f"{name!r} was not recognised as an end flag, so it has no say in how episodes end",
        advice,
    )


def _warn_of_successors(unused: dict[str, Any], shapes: list[tuple[int, ...]]) -> None:
    alike = [name for name, array in unused.items() if shape_of(array) in shapes]
    for name in list(filter(_LIKE_A_SUCCESSOR.search, alike))[:1]:
        report(
            "overlooked-column",
            f"{name!r} may be the next observations, but each step was taken to lead to the "
            "following row",
            f'if it is, pass columns={{"next_obs": "{name}"}}',
        )
