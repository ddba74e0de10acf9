"""New HDF5 files. The library crashes the process if a write fails, so room is reserved first."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaybank._formats.writers.layout import slashed_leaves
from replaybank._nested import Nested, leaves
from replaybank._optional import require

_FILE_BYTES, _MEMBER_BYTES = 16 << 10, 1200  # more than a file, and a group or dataset, take empty
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_h5py() -> Any:
    return require("h5py", extra="hdf5", purpose="writing HDF5")


def most_bytes(columns: Nested, rows: int, copies: int = 1) -> int:
    """A bound on the size of `copies` sets of these datasets, with `rows` rows among them."""
    return sum(
        rows * column.spec.nbytes + copies * (_MEMBER_BYTES * (1 + name.count("/")) + 8 * len(name))
        for name, column in slashed_leaves(columns)
    )


@contextmanager
def new_hdf5(path: Path, room: int) -> Iterator[Any]:
    path.touch()
    _reserve(path, _FILE_BYTES)
    with require_h5py().File(path, "w") as file:  # which empties it again
        _reserve(path, _FILE_BYTES + room)
        yield file
        file.flush()
        used = file.id.get_filesize()
    os.truncate(path, min(used, path.stat().st_size))


def create_datasets(group: Any, columns: Nested, rows: int) -> list[Any]:
    """Empty datasets, one for each leaf, in order."""
    return [
        group.create_dataset(name, (rows, *column.spec.shape), column.spec.dtype)
        for name, column in slashed_leaves(columns)
    ]


def put_rows(datasets: list[Any], first_row: int, values: Nested) -> None:
    for dataset, rows in zip(datasets, leaves(values), strict=True):
        if rows.size:
            dataset[first_row : first_row + len(rows)] = rows


def _reserve(path: Path, size: int) -> None:
    with path.open("r+b") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except (AttributeError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise
            if size > shutil.disk_usage(path).free:  # this system cannot reserve, only look
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
