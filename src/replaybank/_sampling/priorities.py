"""The arguments of update_priorities, and the priorities that new steps bring with them."""

from typing import Any

import numpy as np

from replaybank._casting import Ids, as_ids, as_numbers, one_per_row
from replaybank._errors import InputError
from replaybank._native import Selection
from replaybank._sampling.rewards import scalar_field
from replaybank._store.store import Store


def ids_and_errors(ids: Any, errors: Any) -> tuple[Ids, np.ndarray]:
    checked_ids = as_ids(ids)
    values = as_numbers("errors", errors)
    if values.shape != checked_ids.shape:
        values = one_per_row("errors, one for each id,", values, checked_ids.shape)
    if values.dtype.kind == "c":
        raise InputError("errors must be real numbers")
    return checked_ids, values.astype(np.float64, order="C")


class InitialErrors:
    """Gives the steps that a selection has not yet seen the error stored with them."""

    def __init__(self, store: Store, selection: Selection, field: str) -> None:
        self._store, self._selection, self._field = store, selection, field
        self._version = -1

    def admit_new_steps(self) -> None:
        """The caller holds the lock, and calls this before anything else of the selection's."""
        ids = np.arange(self._selection.first_unseen(), self._store.ring.next_id, dtype=np.int64)
        if len(ids) == 0:
            return
        if self._version != self._store.version:
            self._read = scalar_field(self._store, self._field, "initial")
            self._version = self._store.version
        _, errors = ids_and_errors(ids, self._read(ids))
        try:
            self._selection.update(ids, errors, True)
        except InputError:
            worst = np.argmax(np.abs(errors))
            raise InputError(
                f"step {ids[worst]} has {self._field}={errors[worst]}, which cannot be its initial "
                "priority; correct it with buffer.update"
            ) from None
