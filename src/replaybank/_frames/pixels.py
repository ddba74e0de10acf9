"""From decoded frames and arrays to the pixels that are served: colour, depth and size."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank._errors import FormatError, InputError
from replaybank._frames.mp4 import pyav
from replaybank._frames.sources import Size
from replaybank._native import resize_image

_HIGHEST_CODE = 4095


@dataclass(frozen=True)
class Depth:
    """How LeRobot turned depths into a video's 12-bit codes. Lengths are in metres."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    def __post_init__(self) -> None:
        lengths = (self.depth_min, self.depth_max, self.shift)
        if (
            not all(isinstance(length, int | float) and abs(length) < 1e9 for length in lengths)
            or self.depth_min >= self.depth_max
            or (self.use_log and self.depth_min + self.shift <= 0)
        ):
            raise InputError(f"no depths follow from {self}")


@functools.lru_cache(maxsize=16)
def _millimetres(depth: Depth) -> np.ndarray:
    """Each code's depth: in whole millimetres like LeRobot's, unless codes would then merge."""
    shift = depth.shift if depth.use_log else 0.0
    low, high = depth.depth_min + shift, depth.depth_max + shift
    if depth.use_log:
        low, high = math.log(low), math.log(high)
    # In single precision, as LeRobot computes, so that halves round the same way.
    values = np.arange(_HIGHEST_CODE + 1, dtype=np.float32) * ((high - low) / _HIGHEST_CODE) + low
    metres = np.exp(values) - shift if depth.use_log else values
    exact: np.ndarray = metres.clip(depth.depth_min, depth.depth_max) * np.float32(1000)
    return exact.round() if np.diff(exact.round()).all() else exact


class Converter:
    """Turns a video's frames into arrays. It keeps FFmpeg's filters, so it is one thread's."""

    def __init__(self) -> None:
        self._colours: tuple[int, int] | None = None
        # From version 17, PyAV converts on threads of its own unless it is told not to.
        self._options = {"threads": 1} if int(pyav().__version__.split(".")[0]) >= 17 else {}

    def pixels(
        self, frame: Any, size: Size | None, depth: Depth | bool, blends: bool
    ) -> np.ndarray:
        """`depth` is what the codes stand for, or else only whether they are depths."""
        if isinstance(depth, Depth):
            return _depths(frame, size, depth)
        if frame.format.name.startswith("gray1" if depth else "gray12"):
            return _depths(frame, size, None)
        if (colours := (frame.colorspace, frame.color_range)) != self._colours:
            # In older versions, a reformatter keeps the last unusual colours that it was given.
            self._reformatter, self._colours = pyav().video.reformatter.VideoReformatter(), colours
        rgb = self._reformatter.reformat(frame, format="rgb24", **self._options)
        return resized(_plane(rgb, "u1", 3), size, is_depth=depth or not blends)


def _plane(frame: Any, dtype: str, channels: int) -> np.ndarray:
    """A view of the frame's first plane, without the padding of its rows."""
    rows = np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)
    return rows[:, : frame.width * channels].reshape(frame.height, frame.width, channels)


def _depths(frame: Any, size: Size | None, depth: Depth | None) -> np.ndarray:
    """The first plane as it is stored, since converting it would rescale the codes."""
    if depth is not None and not frame.format.name.endswith("12le"):
        raise FormatError(f"a depth video should have 12 bits, but this is {frame.format.name}")
    codes = _plane(frame, ">u2" if frame.format.is_big_endian else "<u2", 1)
    codes = codes if size is None else _nearest(codes, size)
    return codes.astype(np.uint16) if depth is None else _millimetres(depth).take(codes)


def resized(image: np.ndarray, size: Size | None, is_depth: bool | None) -> np.ndarray:
    """An image at that size, with its channels where they were."""
    if size is None:
        return image
    if image.ndim == 2:
        return resized(image[..., None], size, is_depth)[..., 0]
    if image.ndim == 4 and image.size:
        return np.stack([resized(one, size, is_depth) for one in image])
    if image.ndim != 3 or not image.size or image.dtype.kind not in "buif":
        raise FormatError(f"image_size= cannot resize {image.dtype} rows of shape {image.shape}")
    if image.shape[0] < min(image.shape[1:]) and image.shape[2] > 4:
        return _resized(image.transpose(1, 2, 0), size, is_depth).transpose(2, 0, 1)
    return _resized(image, size, is_depth)


def _resized(image: np.ndarray, size: Size, is_depth: bool | None) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    if is_depth or (is_depth is None and image.shape[2] == 1 and image.dtype != np.uint8):
        return _nearest(image, size)
    plain = image if image.dtype == np.uint8 else image.astype(np.float32, order="C")
    if not plain[0].flags.c_contiguous or plain.strides[0] < 0:
        plain = np.ascontiguousarray(plain)
    blended = resize_image(plain, *size)
    is_rounded = image.dtype.kind == "f" or image.dtype == np.uint8
    return (blended if is_rounded else blended.round()).astype(image.dtype, copy=False)


def _nearest(image: np.ndarray, size: Size) -> np.ndarray:
    """The pixels under the new ones' centres."""
    for axis, length in enumerate(size):
        image = image.take((2 * np.arange(length) + 1) * image.shape[axis] // (2 * length), axis)
    return image
