"""Checks the field that steps' masses come from, since a bad value would stop a shard's draws."""

from typing import Any

import numpy as np

from replaybank._casting import as_numbers, pick_rows
from replaybank._errors import InputError
from replaybank._native import check_errors
from replaybank._nested import Fields, children, find_path, get_at
from replaybank._sampling.selectors import Prioritized, Selector, Weighted, usable_weights

_SMALL = 1e6


class MassField:
    """The field that `Prioritized(initial=)` or `Weighted` names."""

    def __init__(self, select: Prioritized | Weighted) -> None:
        self._select = select
        if isinstance(select, Weighted):
            self._name, self._asker, self._role = select.name, repr(select), "weight"
        else:
            self._name, self._role = str(select.initial), "initial priority"
            self._asker = f"Prioritized(initial={select.initial!r})"
        self._small_is_usable = self._is_usable(np.array([_SMALL]))

    def check(self, step: Any, extras: Fields, rows: tuple[int, ...], where: Any = None) -> None:
        """Raise unless a write has a usable value for each step."""
        name, fields = self._name, {"obs": step[0], "action": step[1], "reward": step[2], **extras}
        value: Any = fields.get(name)
        if isinstance(value, float | np.floating) and self._small_is_usable and 0 <= value < _SMALL:
            return
        path = find_path(fields, name)
        if path is None or children(value := get_at(fields, path)) is not None:
            raise InputError(f"{self._asker} needs that field with every step")
        values = as_numbers(name, value)
        if values.shape not in (rows, (*rows, 1)) or values.dtype.kind == "c":
            raise InputError(f"{self._asker} must name a field with one number for each step")
        if where is not None:
            values = pick_rows(name, values, as_numbers("where", where).astype(bool))
        self._require_usable(values)

    def check_update(self, fields: Fields) -> None:
        """Raise if an update would make a weight unusable. Initial priorities are read once."""
        if isinstance(self._select, Weighted) and (path := find_path(fields, self._name)):
            self._require_usable(as_numbers(self._name, get_at(fields, path)))

    def _require_usable(self, values: np.ndarray) -> None:
        if not self._is_usable(values := values.real.astype(np.float64).ravel()):
            bad = next(value for value in values if not self._is_usable(np.array([value])))
            raise InputError(f"{self._name} is {bad}, which cannot be a step's {self._role}")

    def _is_usable(self, values: np.ndarray) -> bool:
        if isinstance(self._select, Weighted):
            return bool(usable_weights(values).all())
        try:
            check_errors(values, self._select.alpha, self._select.epsilon)
        except InputError:
            return False
        return True


def mass_field_of(select: Selector) -> MassField | None:
    if isinstance(select, Weighted) or (isinstance(select, Prioritized) and select.initial):
        return MassField(select)
    return None
