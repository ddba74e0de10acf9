"""Paths that callers give."""

import os
from pathlib import Path
from typing import Any

from replaybank._errors import InputError, InputTypeError


def as_path(name: str, value: Any) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InputTypeError(f"{name} must be a path, not {type(value).__name__}")
    if not text or "\0" in text:
        raise InputError(f"{name} is {text!r}, which is not a valid path")
    return Path(os.path.expanduser(text))
