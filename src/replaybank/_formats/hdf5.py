"""HDF5 files, through h5py. Nothing that lies in another file is read."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._casting import NUMERIC_KINDS
from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable, reporting_damage
from replaybank._nested import Fields, Nested
from replaybank._optional import require
from replaybank._store.schema import MOST_NESTING

_ELSEWHERE = Unreadable("is a link to another file, which is not followed")
_MOST_MEMBERS = 5_000_000
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)
_reading = functools.partial(reporting_damage, _DAMAGE)


class _Dataset:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype[Any] = dataset.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _reading(f"the dataset {self._dataset.name!r}"):
            return np.asarray(self._dataset[rows])


@contextmanager
def open_hdf5(path: Path) -> Iterator[Fields]:
    h5py = require("h5py", extra="hdf5", purpose="reading HDF5")
    with _reading("the HDF5 file"):
        file = h5py.File(path, "r")
    with file:
        with _reading("the HDF5 file"):
            members = _Walk(h5py, file).group(file, 0)
        yield members


class _Walk:
    def __init__(self, h5py: Any, file: Any) -> None:
        self._h5py, self._file = h5py, file
        self._seen = 0

    def group(self, group: Any, depth: int) -> Fields:
        # Hard links can form cycles, so both limits are needed.
        self._seen += len(group)
        if depth > MOST_NESTING or self._seen > _MOST_MEMBERS:
            raise FormatError(
                f"its groups go over {MOST_NESTING} deep or hold over {_MOST_MEMBERS:,} members"
            )
        return {str(name): self._member(self._resolve(group, name, 0), depth) for name in group}

    def _resolve(self, group: Any, name: str, hops: int) -> Any:
        """Follows soft links a part at a time, since one could pass through an external link."""
        link = group.get(name, getlink=True)
        if isinstance(link, self._h5py.HardLink):
            return group[name]
        if not isinstance(link, self._h5py.SoftLink) or hops > MOST_NESTING:
            return _ELSEWHERE if isinstance(link, self._h5py.ExternalLink) else None
        node = self._file if link.path.startswith("/") else group
        for part in (part for part in link.path.split("/") if part not in ("", ".")):
            if not isinstance(node, self._h5py.Group):
                return node if node is _ELSEWHERE else None
            node = self._resolve(node, part, hops + 1)
        return node

    def _member(self, node: Any, depth: int) -> Nested:
        if isinstance(node, self._h5py.Group):
            return self.group(node, depth + 1)
        if not isinstance(node, self._h5py.Dataset):
            return node if node is _ELSEWHERE else Unreadable("is not an array")
        if node.is_virtual or node.external:
            return _ELSEWHERE
        if not node.shape:
            return np.empty(())  # a lone value is never a step's
        if node.dtype.kind not in NUMERIC_KINDS:
            return Unreadable("holds text or ragged values, not numbers")
        return _Dataset(node)
