"""Fields derived after their steps were written. Each slot records which step its value is for."""

from pathlib import Path

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError, OutOfMemoryError
from replaybank._nested import Nested, leaves, map_leaves
from replaybank._store.schema import Spec
from replaybank._store.scratch import ScratchFile

STAMP = Spec((), np.dtype(np.int64))  # the step's id plus one


class Annotation:
    """Used under the ring's lock, with ids that are held."""

    def __init__(self, name: str, specs: Nested, capacity: int, folder: Path | None) -> None:
        self.name, self.specs, self._capacity, self._folder = name, specs, capacity, folder
        self.first_revision = 0
        self._files: list[ScratchFile] = []
        try:
            self._values = map_leaves(self._column, specs)
        except MemoryError as error:
            size = capacity * sum(spec.nbytes for spec in leaves(specs))
            raise OutOfMemoryError(f"the annotation {name!r} needs {size:,} bytes") from error
        self._stamps = self._column(STAMP)

    @property
    def step_bytes(self) -> int:
        return sum(spec.nbytes for spec in leaves(self.specs)) + self._stamps.itemsize

    def covers(self, ids: Ids) -> np.ndarray:
        covered: np.ndarray = self._stamps.take(ids % self._capacity) == ids + 1
        return covered

    def write(self, ids: Ids, values: Nested) -> None:
        slots = ids % self._capacity
        map_leaves(lambda column, rows: column.__setitem__(slots, rows), self._values, values)
        self._stamps[slots] = ids + 1

    def read(self, ids: Ids) -> Nested:
        """Zeros for padding."""
        padding = ids < 0
        present = self.covers(ids) | padding
        if not present.all():
            raise InputError(
                f"step {ids[~present][0]} has no {self.name!r}: it is newer than that annotation, "
                "or an update was cut short. Annotate again, or leave it out with fields="
            )
        slots = ids % self._capacity

        def take(column: np.ndarray) -> np.ndarray:
            rows: np.ndarray = column.take(slots, axis=0)
            rows[padding] = 0
            return rows

        return map_leaves(take, self._values)

    def discard(self) -> None:
        """Give back whatever space would outlive this object."""

    def _column(self, spec: Spec) -> np.ndarray:
        shape = (self._capacity, *spec.shape)
        if self._folder is None or spec.nbytes == 0:
            return np.zeros(shape, spec.dtype)
        self._files.append(ScratchFile(self._folder, "annotation"))
        return self._files[-1].array(shape, spec.dtype)
