"""Lends the native code the LZ4 functions inside the lz4 package.

Calling that package from Python for each frame would give up the GIL hundreds of times a batch,
and beside a busy thread each of those waits for milliseconds.
"""

import ctypes
import functools
import importlib

from replaybank._errors import MissingExtraError


@functools.cache
def lz4_functions() -> tuple[int, int]:
    """The addresses of the block compressor and decompressor."""
    try:
        library = ctypes.CDLL(importlib.import_module("lz4.block._block").__file__)
        functions = library.LZ4_compress_default, library.LZ4_decompress_safe
    except (ImportError, OSError, AttributeError) as error:
        raise MissingExtraError(
            f"compress=True cannot use the lz4 package ({error}): pip install 'lz4>=4,<5'"
        ) from error
    compress, decompress = (ctypes.cast(own, ctypes.c_void_p).value or 0 for own in functions)
    return compress, decompress
