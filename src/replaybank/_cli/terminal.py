"""Writes to the terminal. Names come from other people's files, so nothing is sent raw."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """With control characters, line breaks and direction marks spelt out as escapes."""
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
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
