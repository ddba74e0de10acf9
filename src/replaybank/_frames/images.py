"""Frames that are rows of an array: raw, or encoded as JPEG, PNG or TIFF."""

import functools
import io
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames.mp4 import pyav
from replaybank._frames.pixels import resized
from replaybank._frames.sources import MOST_PIXELS, File, Size, explained
from replaybank._optional import require

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PLUGINS = {_JPEG: "Jpeg", _PNG: "Png", b"II*\0": "Tiff", b"MM\0*": "Tiff"}
_DEEP_COLOUR = {b"\x10\x02": "rgb48le", b"\x10\x06": "rgba64le"}  # by a PNG's depth and type
_STRIP_OFFSETS, _STRIP_BYTES = 273, 279  # TIFF tags


class ImageRows:
    """One episode's rows `start` to `stop` of the array `member` in a file.

    `read` takes ascending rows of one chunk and gives their bytes, or their arrays unless
    `encoded`. `chunk` is the number of rows stored together, or each chunk's first row.
    """

    library = "pillow"

    def __init__(
        self,
        file: File,
        episode: int | str,
        read: Callable[[np.ndarray], Iterable[Any]],
        start: int,
        stop: int,
        *,
        member: str,
        chunk: int | np.ndarray = 1,
        encoded: bool = True,
        bgr: bool = False,
        depth: bool | None = None,
    ) -> None:
        self.file, self.episode, self.length = file, episode, int(stop - start)
        self._read, self._start, self._member, self._chunk = read, int(start), member, chunk
        self._encoded, self._bgr, self._depth = encoded, bgr, depth

    def settings(self) -> str:
        return repr((self._member, self._start, self.length, self._bgr, self._depth))

    def groups(self, rows: list[int]) -> list[list[int]]:
        """The rows by chunk. Reading part of a raw chunk unpacks it all, so it has all its rows."""
        return [
            list(wanted if self._encoded else chunk)
            for chunk, wanted in itertools.groupby(rows, self._chunk_of)
        ]

    def decode(self, rows: list[int], size: Size | None) -> Generator[np.ndarray, None, None]:
        for stored in self._read(np.array(rows) + self._start):
            image = _decode(stored) if self._encoded else np.asarray(stored)
            if self._bgr and image.shape[2:] == (3,):
                image = image[..., ::-1]
            yield resized(image, size, self._depth)

    def _chunk_of(self, row: int) -> range:
        row += self._start
        if isinstance(self._chunk, np.ndarray):
            at = int(self._chunk.searchsorted(row, "right"))
            first = self._chunk[at - 1] if at else 0
            stop = self._chunk[at] if at < len(self._chunk) else self._start + self.length
        else:
            first = row - row % self._chunk
            stop = first + self._chunk
        return range(max(first - self._start, 0), min(stop - self._start, self.length))


def is_encoded_image(data: Any) -> bool:
    return data is not None and bytes(data).startswith(tuple(_PLUGINS))


def decode_image(data: Any, name: str = "an image") -> np.ndarray:
    """The pixels of a JPEG, PNG or TIFF, with no axis of channels if it has one."""
    try:
        return _decode(data)
    except Exception as error:
        raise explained(name, error) from error


def _decode(stored: Any) -> np.ndarray:
    data = b"" if stored is None else bytes(stored)
    kind = next((name for start, name in _PLUGINS.items() if data.startswith(start)), None)
    if kind is None:
        raise FormatError("its bytes are not a JPEG, PNG or TIFF image")
    opened = _image_classes()[kind]
    # Pillow fills in what is missing of a padded image, and of any once a program sets its
    # LOAD_TRUNCATED_IMAGES, as LeRobot does.
    if kind == "Jpeg" and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise ValueError("a JPEG has no end")
    if kind == "Png":
        opened(io.BytesIO(data)).verify()
    with opened(io.BytesIO(data)) as image:
        if image.width * image.height > MOST_PIXELS:
            raise FormatError("it is over the limit of 64 megapixels")
        if kind == "Tiff" and _end_of_pixels(image.tag_v2) > len(data):
            raise ValueError("a TIFF lacks its last rows")
        if kind == "Png" and (deep := _DEEP_COLOUR.get(data[24:26])):  # Pillow would drop 8 bits
            (frame,) = pyav().CodecContext.create("png", "r").decode(pyav().Packet(data))
            return np.array(frame.to_ndarray(format=deep))
        pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


@functools.cache
def _image_classes() -> dict[str, Any]:
    require("PIL.Image", extra="images", purpose="decoding images")
    from PIL import JpegImagePlugin, PngImagePlugin, TiffImagePlugin

    return {
        "Jpeg": JpegImagePlugin.JpegImageFile,
        "Png": PngImagePlugin.PngImageFile,
        "Tiff": TiffImagePlugin.TiffImageFile,
    }


def _end_of_pixels(tags: Any) -> int:
    """Where a TIFF's last strip ends."""
    strips = zip(tags.get(_STRIP_OFFSETS, ()), tags.get(_STRIP_BYTES, ()), strict=False)
    return max((offset + count for offset, count in strips), default=0)
