"""Limits on what a file may declare, so that a small one cannot ask for hours of work."""

import math
from typing import Any

import numpy as np

from replaybank._formats.arrays import Unreadable

MOST_MEMBERS = 5_000_000
MOST_METADATA_BYTES = 256 << 20
MOST_AXES = 16
_MOST_ROW_BYTES = 1 << 30
_MOST_EXPANSION = 10_000  # deflate reaches about 1,000 on constant data
_ALWAYS_PLAUSIBLE_BYTES = 64 << 20


def beyond_limits(
    shape: tuple[int, ...], dtype: np.dtype[Any], file_bytes: int
) -> Unreadable | None:
    """Why an array that lies in `file_bytes` bytes is not read, or None."""
    row_bytes = math.prod(max(length, 1) for length in shape[1:]) * dtype.itemsize
    declared = math.prod(shape[:1]) * row_bytes
    if len(shape) > MOST_AXES:
        return Unreadable(f"has {len(shape)} axes, and the limit is {MOST_AXES}")
    if declared > max(_ALWAYS_PLAUSIBLE_BYTES, _MOST_EXPANSION * file_bytes):
        return Unreadable(
            f"declares {declared:,} bytes, over the limit of {_MOST_EXPANSION:,} times the "
            f"{file_bytes:,} on disk, so it was probably never written"
        )
    if row_bytes > _MOST_ROW_BYTES:
        return Unreadable(f"declares {row_bytes:,} bytes a row, and the limit is 1 GiB")
    return None
