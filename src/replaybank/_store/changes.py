"""The log of changes to fields after their steps were written, which filters and weights follow."""

import itertools
import mmap
import zlib

import numpy as np

from replaybank._casting import Ids
from replaybank._native import ID_BITS

REPLACED = (1 << ID_BITS) - 1  # in place of an id: the field's earlier values are all gone

_KEYS = 256


class ChangeLog:
    """The newest changes, each an id tagged with a hash of its field's name. It needs the lock.

    It holds a sixteenth of the capacity. Whoever falls further behind, and follows a field that has
    changed, must read every step again: at most 16 reads a change. `file` has a shared store's log.
    """

    def __init__(self, capacity: int, file: int | None = None) -> None:
        size = log_bytes(capacity)
        memory = np.zeros(size, np.uint8) if file is None else mmap.mmap(file, size)
        self.count = memoryview(memory)[:8].cast("q")  # type: ignore[arg-type]
        # By hash, the count after its last change.
        self._latest, self._entries = np.split(np.frombuffer(memory, np.int64)[1:], [_KEYS])

    def note(self, name: str, ids: Ids) -> None:
        """Call it before the change, so that an interrupt leaves at worst a needless entry."""
        if len(ids) == 0:
            return
        entries, start, key = self._entries, self.count[0] % len(self._entries), _key(name)
        self._latest[key] = self.count[0] = self.count[0] + len(ids)
        if len(ids) <= len(entries):
            tagged, room = ids | key << ID_BITS, len(entries) - start
            entries[start : start + len(ids)] = tagged[:room]
            entries[: max(0, len(ids) - room)] = tagged[room:]

    def since(self, count: int, name: str) -> Ids | None:
        """The ids noted for a field, and perhaps others, from that count on; None if too many.

        For a dotted name they are those of any field that it could be part of.
        """
        prefixes = itertools.accumulate(name.split("."), "{}.{}".format)
        if not (keys := {key for key in map(_key, prefixes) if self._latest[key] > count}):
            return np.empty(0, np.int64)
        if self.count[0] - count > len(self._entries):
            return None
        entries = self._entries[np.arange(count, self.count[0]) % len(self._entries)]
        return np.concatenate([entries[entries >> ID_BITS == key] & REPLACED for key in keys])


def log_bytes(capacity: int) -> int:
    return 8 * (1 + _KEYS + max(8, capacity // 16))


def _key(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % _KEYS
