"""Lets several readers write their rows into one batch, so that large fields are copied once."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaybank._casting import Ids
from replaybank._frames import FrameReader, Request

_Any = TypeVar("_Any")

LARGE_BYTES = 4096  # of one step's leaf; a smaller one is copied sooner than it is placed


class Shared(dict[str, np.ndarray]):
    """The arrays that a batch's readers share, by dotted name, and the frames owed to them."""

    owed: tuple[tuple[FrameReader, Request], ...] = ()

    def read_frames(self) -> None:
        """Read those frames: in one call, and so on one set of threads, for readers that agree."""
        groups: dict[Any, tuple[FrameReader, list[Request]]] = {}
        for reader, request in self.owed:
            cache = reader.cache and (reader.cache.folder, reader.cache.limit)
            groups.setdefault((reader.threads, cache), (reader, []))[1].append(request)
        for reader, requests in groups.values():
            reader.read(requests)


class Placement(NamedTuple):
    """Where one reader's rows go in a batch of `size` rows.

    A leaf that is placed is the whole batch's array, in which the other rows are other readers'.
    So nothing may read it before the parts are merged, and `apart` says which leaves will be read.
    """

    arrays: Shared
    size: int
    rows: Ids
    apart: Callable[[str], bool] | None = None
    prefix: str = ""

    def array(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: Any,
        empty: Callable[..., np.ndarray] = np.empty,
    ) -> tuple[np.ndarray, Ids]:
        """An uninitialised array for a leaf of this shape, and the place in it of each row.

        It is a new array of that very shape if the leaf cannot share one. `empty` makes arrays.
        """
        name, whole = self.prefix + name, (self.size, *shape[1:])
        if 0 < shape[0] == len(self.rows) and not (self.apart and self.apart(name)):
            if name not in self.arrays:
                self.arrays[name] = empty(whole, dtype)
            if (shared := self.arrays[name]).shape == whole and shared.dtype == dtype:
                return shared, self.rows
        return empty(shape, dtype), np.arange(shape[0], dtype=np.int64)

    def within(self, field: str) -> "Placement":
        """The same, for leaves that the batch has under `field`."""
        return self._replace(prefix=f"{self.prefix}{field}.")


ALONE = Placement(Shared(), 0, np.empty(0, np.int64))  # gives every leaf a new array


def copy_with(original: _Any, **attributes: Any) -> _Any:
    """A shallow copy with other attributes. Just after a large gather, copy.copy is slow."""
    copied = object.__new__(type(original))
    copied.__dict__ = original.__dict__ | attributes
    return copied
