"""Calls to the user's functions. None may be made while a store's lock is held."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._casting import as_rewards, one_per_row


def call_back(role: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's own exception passes through, with a note of where it ran."""
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(f"raised by the {role} function given to replaybank")
        raise


def finite_numbers(
    role: str, function: Callable[..., Any], rows: int, *arguments: Any
) -> np.ndarray:
    """One finite float32 for each row, in an array of our own."""
    name = f"the {role} function's result"
    result = as_rewards(name, call_back(role, function, *arguments))
    return one_per_row(name, result, (rows,)).copy()
