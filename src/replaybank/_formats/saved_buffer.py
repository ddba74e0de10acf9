"""Opens a checkpoint's buffer as data, at any capacity."""

from pathlib import Path
from typing import Any

from replaybank._checkpoint import folder as folders
from replaybank._checkpoint.buffer_reader import BufferReader, making_sense_of
from replaybank._checkpoint.manifest import MANIFEST
from replaybank._errors import FormatError
from replaybank._formats.loader import warn_of_evictions
from replaybank._store.buffer import Buffer


def load_saved(path: Path, like: Any, capacity: int | None, options: dict[str, Any]) -> Buffer:
    """Ids are kept, and so is how the steps were stored, unless `options` say otherwise."""
    with folders.reading(path) as folder:
        with making_sense_of(MANIFEST):
            entry, *others = folder.manifest()["buffers"]
        if others:
            raise FormatError("it holds a Mix of several buffers; build that Mix and restore it")
        reader = BufferReader(folder, entry)
        steps = reader.next_id - reader.first_id
        options = {"frame_stack": reader.frame_stack, "compress": reader.compress, **options}
        buffer = Buffer(capacity or max(steps, 1), like=like, **options)
        store = buffer._store
        reader.require_same_fields(store, "like")
        with store.ring:
            reader.fill(store, max(reader.first_id, reader.next_id - store.capacity))
            reader.remember(store)
    buffer.cut()
    warn_of_evictions(store.capacity, steps)
    return buffer
