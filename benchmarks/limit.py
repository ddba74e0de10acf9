"""A bare native gather of the bytes that a workload moves, compiled when first used."""

import ctypes
import functools
import os
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np

NAME = "bare gather"
SCALARS = 6  # the bytes of a reward and two flags


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), Path(folder, "limit.so")
        options = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.make_table.argtypes, library.make_table.restype = [size], pointer
    library.free_table.argtypes = [pointer, size]
    library.seconds_for.argtypes = [pointer, size, size, size, size, pointer, size]
    library.seconds_for.restype = ctypes.c_double
    return library


class Limit:
    """`runs` times, it reads `read` bytes from anywhere in a table, and writes `written`."""

    def __init__(self, table_bytes: int, runs: int, read: int, written: int) -> None:
        table, self._out = _library().make_table(table_bytes), np.ones(runs * written, np.uint8)
        self._arguments = (table, table_bytes, runs, read, written, self._out.ctypes.data)
        weakref.finalize(self, _library().free_table, table, table_bytes)

    @classmethod
    def of_steps(cls, held: int, obs: int, action: int, rows: int, length: int = 1) -> "Limit":
        """Rows of `length` consecutive steps, whose obs and action have so many bytes."""
        step = obs + action + SCALARS
        return cls(held * step, rows, length * step + obs, length * (step + obs))

    def timer(self, calls: int) -> float:
        return _library().seconds_for(*self._arguments, calls)
