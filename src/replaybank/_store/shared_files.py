"""The files behind a shared buffer, and how another process comes to have them.

None has a name in any folder, so the system frees them when the last process that has them
exits, however it does.
"""

import contextlib
import multiprocessing.context
import multiprocessing.reduction
import os
import secrets
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from replaybank._errors import FileAccessError, InputError
from replaybank._native import Ring
from replaybank._store.backing import disk_errors

_IN_MEMORY = ("control", "log", "catalog0", "catalog1", "changes")
_IN_FOLDER = ("steps", "episodes", "frames", "annotations")  # if there is a folder
_ROLES = (*_IN_MEMORY, *_IN_FOLDER)


class Handle(NamedTuple):
    """What travels to another process in place of the steps."""

    token: str
    identities: list[tuple[int, int]]  # each file's device and inode
    holders: list[tuple[int, list[int]]]  # processes that had the files open, and as what
    inherited: list[Any] | None  # the descriptors given to a process as it is started


class SharedFiles:
    """This process's descriptors of a shared buffer's files, by role."""

    def __init__(self, token: str, holders: list[tuple[int, list[int]]]) -> None:
        self.token, self._earlier_holders = token, holders
        self._descriptors: list[int] = []
        self._lent: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        # At exit a daemon thread may still be using them.
        weakref.finalize(self, _close, self._descriptors).atexit = False

    @classmethod
    def create(cls, folder: Path | None, changes_bytes: int) -> "SharedFiles":
        if sys.platform != "linux":
            raise InputError("shared=True needs Linux, whose locks survive their holder's death")
        files = cls(secrets.token_hex(8), [])
        for role in _ROLES:
            name = f"replaybank-{files.token}-{role}"
            in_folder = folder if role in _IN_FOLDER else None
            files._descriptors.append(_on_disk(name, in_folder) if in_folder else _in_memory(name))
        os.ftruncate(files["changes"], changes_bytes)
        return files

    @classmethod
    def attach(cls, handle: Handle) -> "SharedFiles":
        holders = handle.holders
        if handle.inherited is not None:
            # They stay open, since one start can bring several handles, but reach no program run.
            given = [lent.detach() for lent in handle.inherited]
            for descriptor in given:
                os.set_inheritable(descriptor, False)
            holders = [(os.getpid(), given), *holders]
        causes = []
        for pid, numbers in holders:
            files = cls(handle.token, handle.holders[:1])
            try:
                files._open_from(pid, numbers, handle.identities)
            except OSError as error:
                causes.append(f"process {pid}: {error.strerror}")
            else:
                return files
        raise FileAccessError(
            f"cannot attach to the shared buffer ({'; '.join(causes)}). Its pickle holds no steps, "
            "and works only on this machine while its sender has the buffer; `save` keeps steps"
        )

    def __getitem__(self, role: str) -> int:
        return self._descriptors[_ROLES.index(role)]

    def handle(self) -> Handle:
        holders = [*self._earlier_holders, (os.getpid(), self._descriptors)]
        starting = multiprocessing.context.get_spawning_popen()
        if starting is not None and starting not in self._lent:  # each may be lent only once
            self._lent[starting] = list(map(multiprocessing.reduction.DupFd, self._descriptors))
        inherited = None if starting is None else self._lent[starting]
        return Handle(self.token, list(map(_identity, self._descriptors)), holders, inherited)

    def reserved_bytes(self, roles: Iterable[str]) -> int:
        return sum(os.fstat(self[role]).st_size for role in roles)

    def _open_from(self, pid: int, numbers: list[int], identities: list[tuple[int, int]]) -> None:
        """Open another process's files, checking each, since pids and descriptors are reused."""
        paths = [f"/proc/{pid}/fd/{number}" for number in numbers]
        gone = FileNotFoundError(0, "it no longer has the buffer")
        if not os.path.exists(paths[0]) or self.token not in os.readlink(paths[0]):
            raise gone
        for path, identity in zip(paths, identities, strict=True):
            if _identity(path) != identity:
                raise gone
            self._descriptors.append(os.open(path, os.O_RDWR))
            if _identity(self._descriptors[-1]) != identity:
                raise gone


def _in_memory(name: str) -> int:
    try:
        return Ring.memory_file(name)
    except OSError as error:
        raise FileAccessError(f"cannot create shared memory: {error.strerror}") from error


def _on_disk(name: str, folder: Path) -> int:
    with disk_errors(folder), tempfile.TemporaryFile(prefix=name, dir=folder) as file:
        return os.dup(file.fileno())


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptor)
