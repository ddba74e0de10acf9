"""JPEG and PNG images that datasets keep as strings of bytes, through Pillow."""

import io
import math
import warnings
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Unreadable, View, release
from replaybank._formats.bounds import fits
from replaybank._formats.containers.files import reporting_damage
from replaybank._optional import require

_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_MOST_PIXELS = 1 << 26
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, MemoryError)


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
            if not fits(image.shape, shape) or image.dtype != dtype:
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
