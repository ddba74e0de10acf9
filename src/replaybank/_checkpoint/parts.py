"""A checkpoint's parts: sets of named arrays, each a file that is named after its own checksum."""

import hashlib
import io
import re
import zipfile
from typing import TypeAlias

import numpy as np

from replaybank._errors import FormatError

Arrays: TypeAlias = dict[str, np.ndarray]

PART_NAME = re.compile(r"[0-9a-f]{64}\.npz(\.lz4)?")
_LARGEST_UNPACKED = 1 << 32


def encode(arrays: Arrays, compress: bool) -> tuple[str, bytes | memoryview]:
    """The file's name and contents. Equal arrays give equal names."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    data: bytes | memoryview = file.getbuffer()
    if compress:
        import lz4.frame

        data = lz4.frame.compress(data)
    return f"{hashlib.sha256(data).hexdigest()}.npz{'.lz4' * compress}", data


def decode(name: str, data: bytes) -> Arrays:
    if hashlib.sha256(data).hexdigest() != name.partition(".")[0]:
        raise FormatError(f"parts/{name} is damaged or cut off: it does not match its checksum")
    try:
        if name.endswith(".lz4"):
            import lz4.frame

            size = lz4.frame.get_frame_info(data)["content_size"]
            data = lz4.frame.LZ4FrameDecompressor().decompress(data, min(size, _LARGEST_UNPACKED))
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("a member is compressed")
            return {
                entry.removesuffix(".npy"): np.lib.format.read_array(archive.open(entry))
                for entry in archive.namelist()
            }
    except Exception as error:  # whatever a forged part makes these libraries raise
        raise FormatError(f"parts/{name} is not a set of arrays ({error})") from error
