"""Camera frames as lazy arrays: JPEG and PNG bytes through Pillow, and MP4 through PyAV."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Unreadable, View, release, shapes_agree
from replaybank._formats.containers.files import reporting_damage
from replaybank._optional import require

_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_MOST_PIXELS = 1 << 26
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, MemoryError)
_SECONDS_WORTH_A_SEEK = 2.0


def starts_with_image(encoded: Array) -> bool:
    first = encoded[:1]
    release(encoded)
    return len(first) > 0 and first[0] is not None and bytes(first[0]).startswith(_STARTS)


def decoded(name: str, encoded: Array, like: np.ndarray | None = None) -> Array | Unreadable:
    """Rows of bytes as images of the shape and dtype of `like`, or else of the first of them."""
    if like is None:
        if not starts_with_image(encoded):
            return Unreadable("holds bytes that are not JPEG or PNG images")
        like = _decode(name, encoded[:1][0])
        release(encoded)
    shape, dtype = like.shape, like.dtype

    def decode_rows(rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *shape), dtype)
        for index, row in enumerate(rows):
            image = _decode(name, row)
            if not shapes_agree(image.shape, shape) or image.dtype != dtype:
                raise FormatError(
                    f"{name!r} should have {dtype} images of shape {shape}, but one is "
                    f"{image.dtype} of shape {image.shape}; leave it out with fields="
                )
            images[index] = image.reshape(shape)
        return images

    return View(encoded, 0, encoded.shape[0], decode_rows)


def _decode(name: str, data: Any) -> np.ndarray:
    pillow = require("PIL.Image", extra="images", purpose="decoding images")
    damage = (*_DAMAGE, pillow.DecompressionBombError)
    with reporting_damage(damage, f"an image in {name!r}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
        with pillow.open(io.BytesIO(bytes(data)), formats=("JPEG", "PNG")) as image:
            if math.prod(image.size) > _MOST_PIXELS:
                raise FormatError(f"an image in {name!r} is over the limit of 64 megapixels")
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def frame_shape(path: Path) -> tuple[int, int, int]:
    with closing(_frames(path, 0.0)) as frames:
        frame = next(frames, None)
    if frame is None:
        raise FormatError(f"the video {path.name!r} has no frames; fetch it again")
    return frame.height, frame.width, 3


class Frames:
    """A video's RGB frames: row i is the one within half a period of `offset + times[i]` s."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self, path: Path, shape: tuple[int, ...], times: Array, offset: float, period: float
    ) -> None:
        self.shape = (times.shape[0], *shape)
        self._path, self._times, self._offset, self._slack = path, times, offset, period / 2
        self._frames: Any = None
        self._frame: Any = None

    def release(self) -> None:
        self._frames = self._frame = None
        release(self._times)

    def __getitem__(self, rows: slice) -> np.ndarray:
        times = self._times[rows].reshape(-1).astype(np.float64) + self._offset
        images = np.empty((len(times), *self.shape[1:]), np.uint8)
        for index, time in enumerate(times.tolist()):
            with _reading(self._path):
                image = self._frame_at(time).to_ndarray(format="rgb24")
            if image.shape != self.shape[1:]:
                raise FormatError(
                    f"the video {self._path.name!r} has frames of shape {image.shape}, and others "
                    f"of {self.shape[1:]}; leave that camera out with fields="
                )
            images[index] = image
        return images

    def _frame_at(self, time: float) -> Any:
        ahead = math.inf if self._frame is None else time - self._frame.time
        if math.isfinite(time) and not -self._slack <= ahead <= _SECONDS_WORTH_A_SEEK:
            self._frames = _frames(self._path, time)
            self._frame = next(self._frames, None)
        while self._frame is not None and self._frame.time < time - self._slack:
            self._frame = next(self._frames, None)
        if self._frame is None or not abs(self._frame.time - time) <= self._slack:
            raise FormatError(
                f"the video {self._path.name!r} has no frame at {time:.3f} s; fetch it again, or "
                "leave that camera out with fields="
            )
        return self._frame


def _av() -> Any:
    return require("av", extra="video", purpose="decoding videos")


def _reading(path: Path) -> AbstractContextManager[None]:
    signs = (_av().FFmpegError, IndexError, ValueError, TypeError, OverflowError)
    return reporting_damage(signs, f"the video {path.name!r}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
    with path.open("rb") as file, _av().open(file, format="mp4") as container:
        yield container


def _frames(path: Path, seconds: float) -> Any:
    """The decoded frames from the last key frame at or before that time."""
    with _reading(path), _opened(path) as container:
        stream = container.streams.video[0]
        if seconds > 0:
            container.seek(int(seconds / stream.time_base), stream=stream)
        yield from container.decode(stream)
