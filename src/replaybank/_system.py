"""The calls that differ between operating systems. The POSIX versions say what each does."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def keeping_priority() -> Iterator[None]:
    """Undo it if the block makes this thread real-time, and the threads that it starts.

    The AV1 encoder does that for root on Linux, and they then starve every other program.
    """
    tasks = Path("/proc/self/task")
    if sys.platform != "linux" or not tasks.exists() or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    before = set(os.listdir(tasks))
    try:
        yield
    finally:
        for thread in (0, *map(int, set(os.listdir(tasks)) - before)):
            with contextlib.suppress(OSError):  # it has ended
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))


def is_closed_pipe(error: OSError) -> bool:
    is_windows_way = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (is_windows_way and type(error) is OSError)


if sys.platform != "win32":
    import fcntl
    import resource

    # On Windows these seek there and back, so threads must not share a descriptor.
    pread, preadv, pwrite = os.pread, os.preadv, os.pwrite
    BINARY = DELETED_ON_CLOSE = 0  # flags that only Windows has

    def open_unless_link(path: str | Path, flags: int) -> int:
        """A descriptor, without waiting for a pipe's writer. A link fails with ELOOP."""
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)

    def sync(path: Path) -> None:
        """Make a file's contents, or a folder's entries, survive a loss of power."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
                with contextlib.suppress(OSError):  # not every file system can
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)

    def time_of_change(path: str, status: os.stat_result) -> int:
        """When a file last changed, in nanoseconds. Tools that copy files cannot set it back."""
        return status.st_ctime_ns

    def bytes_on_disk(status: os.stat_result) -> int:
        return status.st_blocks * 512

    def physical_memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def allow_open_files(more: int) -> None:
        """Raise this process's limit on open files, as far as it may."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
        if soft != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    def call_in_forks(function: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=function)

    def lock_until_closed(descriptor: int) -> None:
        """Wait until no other process has this file locked, and lock it."""
        fcntl.lockf(descriptor, fcntl.LOCK_EX)

    class FolderLock:
        """A folder's lock, which the system frees if this process dies."""

        def __init__(self, path: Path) -> None:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

        def try_to_take(self, exclusive: bool) -> bool:
            mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            try:
                fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        def release(self) -> None:
            with contextlib.suppress(OSError):  # a child forked just now may have the descriptor
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

        def close(self) -> None:
            descriptor, self._descriptor = self._descriptor, -1
            if descriptor >= 0:
                os.close(descriptor)

        after_fork = close  # or the lock would last as long as the child, if this process died

else:
    import _winapi
    import msvcrt
    import tempfile

    BINARY, DELETED_ON_CLOSE = os.O_BINARY, os.O_TEMPORARY
    _KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    _FAIL_AT_ONCE, _EXCLUSIVE, _LOCK_VIOLATION = 1, 2, 33
    _READ_ATTRIBUTES, _SHARE_ALL, _EXISTING, _ANY_KIND = 0x80, 7, 3, 0x0200_0000
    _FILE_BASIC_INFO, _CHANGE_TIME = 0, 3

    def _call(function: str, handle: int, *arguments: Any) -> None:
        if not getattr(_KERNEL, function)(ctypes.c_void_p(handle), *arguments):
            raise ctypes.WinError(ctypes.get_last_error())

    def _call_on_byte(function: str, descriptor: int, byte: int, *flags: int) -> None:
        overlapped = (ctypes.c_uint64 * 4)(0, 0, byte, 0)
        _call(function, msvcrt.get_osfhandle(descriptor), *flags, 0, 1, 0, overlapped)

    @contextlib.contextmanager
    def _at(descriptor: int, offset: int) -> Iterator[None]:
        before = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, offset, os.SEEK_SET)
        try:
            yield
        finally:
            os.lseek(descriptor, before, os.SEEK_SET)

    def pread(descriptor: int, size: int, offset: int, /) -> bytes:
        with _at(descriptor, offset):
            return os.read(descriptor, size)

    def preadv(descriptor: int, buffers: list[Any], offset: int, /) -> int:
        with _at(descriptor, offset), open(descriptor, "rb", buffering=0, closefd=False) as file:
            return sum(map(file.readinto, buffers))

    def pwrite(descriptor: int, data: Any, offset: int, /) -> int:
        with _at(descriptor, offset):
            return os.write(descriptor, data)

    def open_unless_link(path: str | Path, flags: int) -> int:
        if os.path.islink(path):
            raise OSError(errno.ELOOP, "Is a link", str(path))
        return os.open(path, flags | BINARY, 0o666)

    def sync(path: Path) -> None:
        if not path.is_dir():  # NTFS journals a folder's entries, in order
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def time_of_change(path: str, status: os.stat_result) -> int:
        # Here st_ctime is the time of creation. FAT keeps no time of change.
        handle = _winapi.CreateFile(path, _READ_ATTRIBUTES, _SHARE_ALL, 0, _EXISTING, _ANY_KIND, 0)
        try:
            times = (ctypes.c_int64 * 5)()
            _call("GetFileInformationByHandleEx", handle, _FILE_BASIC_INFO, times, 40)
        finally:
            _winapi.CloseHandle(handle)
        return int(times[_CHANGE_TIME]) * 100 or status.st_mtime_ns

    def bytes_on_disk(status: os.stat_result) -> int:
        return status.st_size

    def physical_memory() -> int:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        _call("GlobalMemoryStatusEx", ctypes.addressof(status))
        return int(status[1])

    def allow_open_files(more: int) -> None:
        """The limit is 8,192, and fixed."""

    def call_in_forks(function: Callable[[], None]) -> None:
        """There are none."""

    def lock_until_closed(descriptor: int) -> None:
        _call_on_byte("LockFileEx", descriptor, 0, _EXCLUSIVE)

    class FolderLock:
        """A folder cannot be locked, so a byte of one empty file of the user's stands for it."""

        def __init__(self, path: Path) -> None:
            status = path.stat()
            self._byte = hash((status.st_dev, status.st_ino)) % (1 << 62)
            locks = Path(os.environ.get("LOCALAPPDATA") or tempfile.gettempdir(), "replaybank.lock")
            self._descriptor = os.open(locks, os.O_RDWR | os.O_CREAT)

        def try_to_take(self, exclusive: bool) -> bool:
            flags = _FAIL_AT_ONCE | _EXCLUSIVE * exclusive
            try:
                _call_on_byte("LockFileEx", self._descriptor, self._byte, flags)
            except OSError as error:
                if error.winerror != _LOCK_VIOLATION:
                    raise
                return False
            return True

        def release(self) -> None:
            with contextlib.suppress(OSError):  # it was not taken
                _call_on_byte("UnlockFileEx", self._descriptor, self._byte)

        def close(self) -> None:
            os.close(self._descriptor)

        after_fork = close
