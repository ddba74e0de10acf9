"""Warns of arrays that look like a part the file otherwise lacks, under a name we do not know."""

import re

from replaybank._formats.arrays import shape_of
from replaybank._formats.columns import Columns
from replaybank._formats.findings import report
from replaybank._nested import leaves, named_leaves

_LIKE_A_FLAG = re.compile(r"done|termin|trunc|timeout|mask|(^|_)(end|last|first|start)", re.I)
_LIKE_A_SUCCESSOR = re.compile(r"next|new|prime|post|tp1|2$|_$|^sp$", re.I)


def warn_of_overlooked(columns: Columns, steps: int, needs_next_obs: bool) -> None:
    unused = dict(named_leaves(columns.others))
    if not columns.roles.keys() & {"terminated", "done"}:
        flags = [
            name for name, array in unused.items() if shape_of(array) in ((steps,), (steps, 1))
        ]
        for name in list(filter(_LIKE_A_FLAG.search, flags))[:1]:
            report(
                "overlooked-column",
                f"no terminations were found, and {name!r} was not recognised as an end flag, so "
                "no step is terminal",
                f'if it is one, pass columns={{"terminated": "{name}"}}, or name it "done" or '
                '"truncated"',
            )
    if needs_next_obs:
        shapes = [array.shape for array in leaves(columns.roles["obs"])]
        alike = [name for name, array in unused.items() if shape_of(array) in shapes]
        for name in list(filter(_LIKE_A_SUCCESSOR.search, alike))[:1]:
            report(
                "overlooked-column",
                f"{name!r} may be the next observations, but each step was taken to lead to the "
                "following row",
                f'if it is, pass columns={{"next_obs": "{name}"}}',
            )
