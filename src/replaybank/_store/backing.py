"""What backs a buffer: its scratch files, and how much memory and disk there is."""

import contextlib
import mmap
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FileAccessError
from replaybank._paths import as_path
from replaybank._system import BINARY, DELETED_ON_CLOSE, physical_memory

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CONTAINER_USE = "/sys/fs/cgroup/memory.stat"


class ScratchFile:
    """A new, empty file, which is removed with this object."""

    def __init__(self, folder: Path, role: str) -> None:
        self.path = folder / f"replaybank-{os.urandom(8).hex()}.{role}"
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY | DELETED_ON_CLOSE
        with disk_errors(folder):
            self.descriptor = os.open(self.path, flags, 0o600)
        weakref.finalize(self, _remove, self.descriptor, self.path, os.getpid())

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Zeros, mapped from this file, with the disk space reserved."""
        with disk_errors(self.path.parent), open(self.descriptor, "r+b", closefd=False) as file:
            mapped = np.memmap(file, dtype, "w+", shape=shape)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, 0, mapped.nbytes)
        return np.asarray(mapped)


def _remove(descriptor: int, path: Path, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # and not a forked child that is exiting
        with contextlib.suppress(OSError):
            os.unlink(path)


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileAccessError(f"cannot keep steps in {folder}: {error.strerror}") from error


def flag_for_forks() -> np.ndarray:
    """One boolean, which this process shares with those that it forks from now on."""
    return np.frombuffer(mmap.mmap(-1, 1), bool)


def prepared_folder(directory: str | os.PathLike[str]) -> Path:
    folder = as_path("directory", directory).absolute()
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def free_bytes(folder: Path) -> int:
    with disk_errors(folder):
        return shutil.disk_usage(folder).free


def memory_limit() -> int:
    """The machine's memory, or its container's if that is less."""
    limits = [physical_memory()]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def available_memory() -> int:
    """On Linux: what can be had now, without swapping or passing the container's limit."""
    machine = _figures("/proc/meminfo").get("MemAvailable:", sys.maxsize) * 1024
    container = _figures(_CONTAINER_USE)
    return max(
        0, min(machine, memory_limit() - container.get("anon", 0) - container.get("shmem", 0))
    )


def _figures(path: str) -> dict[str, int]:
    try:
        lines = Path(path).read_text().splitlines()
        return {name: int(figure) for name, figure, *_ in map(str.split, lines)}
    except (OSError, ValueError):
        return {}
