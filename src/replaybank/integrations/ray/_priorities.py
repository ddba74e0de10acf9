"""Refuses errors that no shard could take as priorities, before they are sent."""

from typing import Any

import numpy as np

from replaybank._casting import as_numbers, pick_rows
from replaybank._errors import InputError
from replaybank._native import check_errors
from replaybank._nested import Fields, children, find_path, get_at
from replaybank._sampling.selectors import Prioritized

_SURELY_USABLE = 1e6


class ErrorCheck:
    """Checks errors by the shards' own rule."""

    def __init__(self, select: Prioritized | None) -> None:
        self._formula = (select.alpha, select.epsilon) if select else (0, 0)
        self._field = select and select.initial
        self._small_is_usable = self._accepts(np.array([_SURELY_USABLE]))

    def require_usable(self, errors: np.ndarray) -> None:
        check_errors(errors, *self._formula)

    def require_initial(self, fields: Fields, rows: tuple[int, ...], where: Any = None) -> None:
        """One step without a usable initial priority would stop every draw from its shard."""
        name = self._field
        if not name:
            return
        value: Any = fields.get(name)
        is_float = isinstance(value, float | np.floating)
        if is_float and self._small_is_usable and abs(value) < _SURELY_USABLE:
            return
        path = find_path(fields, name)
        if path is None or children(value := get_at(fields, path)) is not None:
            raise InputError(f"Prioritized(initial={name!r}) needs that field with every step")
        errors = as_numbers(name, value)
        if errors.shape not in (rows, (*rows, 1)) or errors.dtype.kind == "c":
            raise InputError(f"initial={name!r} must name a field with one number for each step")
        if where is not None:
            errors = pick_rows(name, errors, as_numbers("where", where).astype(bool))
        if not self._accepts(errors.astype(np.float64).ravel()):
            worst = errors.flat[np.argmax(np.abs(errors))]
            raise InputError(f"{name} is {worst}, which cannot be a step's initial priority")

    def _accepts(self, errors: np.ndarray) -> bool:
        try:
            self.require_usable(errors)
        except InputError:
            return False
        return True
