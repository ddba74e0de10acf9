"""Checkpoints as dicts of bytes, for frameworks that insist on pickling what they are given.

The steps inside such a pickle are in the checkpoint format, so they open in later releases too.
"""

from pathlib import Path
from typing import Any

from replaybank._checkpoint.checkpoint import Target, read_from, write_to
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.manifest import MANIFEST, decode_manifest, encode_manifest
from replaybank._checkpoint.parts import Arrays, decode
from replaybank._errors import FormatError
from replaybank._store.buffer import Buffer
from replaybank._store.store import Store


class _MemoryFolder(Folder):
    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(Path("<in memory>"))
        self.files = files

    def manifest(self) -> dict[str, Any]:
        return decode_manifest(self._file(MANIFEST))

    def get(self, name: Any) -> Arrays:
        return decode(name, self._file(name))

    def has(self, name: str) -> bool:
        return name in self.files

    def publish(self, content: dict[str, Any], parts: set[str]) -> None:
        self.files = {
            MANIFEST: encode_manifest(content),
            **{n: self.files[n] for n in sorted(parts)},
        }

    def _write(self, name: str, data: bytes | memoryview) -> None:
        self.files[name] = bytes(data)

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise FormatError(f"the saved state has no {name}")
        return self.files[name]


def to_files(target: Target) -> dict[str, bytes]:
    folder = _MemoryFolder({})
    write_to(target, folder)
    return folder.files


def from_files(target: Target, files: dict[str, bytes]) -> None:
    read_from(target, _MemoryFolder(files))


def options_of(buffer: Buffer) -> dict[str, Any]:
    """What builds an empty buffer that can take this one's checkpoint."""
    storage = buffer._store.storage
    return {
        "capacity": buffer.capacity,
        "frame_stack": storage.frame_stack,
        "compress": storage.compress,
        "directory": storage.folder and str(storage.folder),
    }


# Users' pickles name this function and its module, so neither may ever move.
def unpickle_buffer(options: dict[str, Any], files: dict[str, bytes], sealed: bool) -> Buffer:
    buffer = Buffer(**options)
    from_files(buffer, files)
    store: Store = buffer._store
    store.ring.sealed, store.like = sealed, store.schema
    return buffer
