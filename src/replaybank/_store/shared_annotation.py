"""An annotation that several processes map, as a stretch of the buffer's annotations file."""

import contextlib
import math
import mmap
import os

import numpy as np

from replaybank._casting import Ids
from replaybank._nested import Nested, leaves
from replaybank._store.annotations import STAMP, Annotation
from replaybank._store.schema import Spec

_ALIGNMENT = 64


def stretch_bytes(specs: Nested, capacity: int) -> int:
    columns = sum(_aligned(capacity * spec.nbytes, _ALIGNMENT) for spec in (*leaves(specs), STAMP))
    return _aligned(columns, mmap.ALLOCATIONGRANULARITY)


class SharedAnnotation(Annotation):
    """Stretches are never reused, so the offset tells one annotation from the next of its name."""

    def __init__(self, name: str, specs: Nested, capacity: int, file: int, offset: int) -> None:
        self.offset, self._used = offset, 0
        self._mapping = mmap.mmap(file, stretch_bytes(specs, capacity), offset=offset)
        super().__init__(name, specs, capacity, None)

    @classmethod
    def appended(cls, name: str, specs: Nested, capacity: int, file: int) -> "SharedAnnotation":
        """The caller holds the lock."""
        offset = _aligned(os.fstat(file).st_size, mmap.ALLOCATIONGRANULARITY)
        os.posix_fallocate(file, offset, stretch_bytes(specs, capacity))
        return cls(name, specs, capacity, file, offset)

    def write(self, ids: Ids, values: Nested) -> None:
        """If this process dies on the way, the steps lack the field and are not half-written."""
        self._stamps[ids % self._capacity] = 0
        super().write(ids, values)

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # some file systems cannot free part of a file
            self._mapping.madvise(mmap.MADV_REMOVE)

    def _column(self, spec: Spec) -> np.ndarray:
        shape = (self._capacity, *spec.shape)
        column = np.frombuffer(self._mapping, spec.dtype, math.prod(shape), self._used)
        self._used += _aligned(column.nbytes, _ALIGNMENT)
        return column.reshape(shape)


def _aligned(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
