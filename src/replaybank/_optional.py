"""Imports of optional packages."""

import importlib
import sys
from typing import Any

from replaybank._errors import MissingExtraError


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say how to install it."""
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {module} package: pip install 'replaybank[{extra}]'"
        ) from error
