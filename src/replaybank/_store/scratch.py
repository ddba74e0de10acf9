"""Files that hold a buffer's steps for as long as it lives."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FileAccessError
from replaybank._paths import as_path


class ScratchFile:
    """A new, empty file, which is removed with this object."""

    def __init__(self, folder: Path, role: str) -> None:
        with disk_errors(folder):
            self.descriptor, name = tempfile.mkstemp(f".{role}", "replaybank-", folder)
        self.path = Path(name)
        weakref.finalize(self, _remove, self.descriptor, name, os.getpid())

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Zeros, mapped from this file, with the disk space reserved."""
        with disk_errors(self.path.parent):
            mapped = np.memmap(self.path, dtype, "w+", shape=shape)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, 0, mapped.nbytes)
        return np.asarray(mapped)


def _remove(descriptor: int, name: str, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # and not a forked child that is exiting
        with contextlib.suppress(OSError):
            os.unlink(name)


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileAccessError(f"cannot keep steps in {folder}: {error.strerror}") from error


def prepared_folder(directory: str | os.PathLike[str]) -> Path:
    folder = as_path("directory", directory).absolute()
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def free_bytes(folder: Path) -> int:
    with disk_errors(folder):
        return shutil.disk_usage(folder).free
