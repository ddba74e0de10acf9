"""Checks of scalar arguments."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from replaybank._errors import InputError, InputTypeError

LARGEST_COUNT = 2**31 - 1


def _scalar(value: Any) -> Any:
    """The Python number in any framework's array of no axes, or else the value itself."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def whole_number(name: str, value: Any, least: int = 1, most: int = LARGEST_COUNT) -> int:
    """`value` as an int. A float such as 1e6 is accepted if it is whole."""
    value = _scalar(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (isinstance(value, numbers.Integral) or float(value).is_integer()):
        raise InputTypeError(f"{name} must be a whole number, not {value!r}")
    number = int(value)
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    if number > most:
        raise InputError(f"{name} must be at most {most:,}, not {value}")
    return number


def real_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    value = _scalar(value)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise InputTypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InputError(f"{name} must be finite, not {value}")
    if not least <= number <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"between {least:g} and {most:g}"
        raise InputError(f"{name} must be {bounds}, not {value}")
    return number


def truth_value(name: str, value: Any) -> bool:
    if not isinstance(_scalar(value), bool):
        raise InputTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_list(value: Any) -> list[Any] | None:
    """The items of a collection; None for a string, and for what cannot be iterated."""
    try:
        items = None if isinstance(value, str) else iter(value)
    except TypeError:
        return None
    return None if items is None else list(items)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def instance_of(name: str, value: Any, *kinds: type, wanted: str = "") -> None:
    if isinstance(value, kinds):
        return
    if isinstance(value, type) and issubclass(value, kinds):
        raise InputTypeError(f"{name} must be an instance: write {value.__name__}(...)")
    wanted = wanted or " or ".join(kind.__name__ for kind in kinds)
    raise InputTypeError(f"{name} must be a {wanted}, not {type(value).__name__}")


def seed_sequence(seed: Any) -> np.random.SeedSequence:
    """The seed's sequence, or fresh entropy for None. No global generator is touched."""
    return np.random.SeedSequence(None if seed is None else whole_number("seed", seed, 0, 2**128))
