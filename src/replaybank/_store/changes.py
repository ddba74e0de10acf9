"""The log of changes to fields after their steps were written, which filters and weights follow."""

import itertools
import mmap
import zlib

import numpy as np

from replaybank._casting import Ids
from replaybank._native import ID_BITS

REPLACED = (1 << ID_BITS) - 1  # in place of an id: the field's earlier values are all gone

_KEYS = 1 << (63 - ID_BITS)


class ChangeLog:
    """The newest changes, each an id tagged with a hash of its field's name. It needs the lock.

    It holds a sixteenth of the capacity. Whoever falls further behind must read every step again,
    which then costs at most 16 reads a change. `file` has a shared store's log.
    """

    def __init__(self, capacity: int, file: int | None = None) -> None:
        size = log_bytes(capacity)
        memory = np.zeros(size, np.uint8) if file is None else mmap.mmap(file, size)
        self.count = memoryview(memory)[:8].cast("q")  # type: ignore[arg-type]
        self._entries = np.frombuffer(memory, np.int64, offset=8)

    def note(self, name: str, ids: Ids) -> None:
        """Call it before the change, so that an interrupt leaves at worst a needless entry."""
        entries, start = self._entries, self.count[0] % len(self._entries)
        self.count[0] += len(ids)
        if len(ids) <= len(entries):
            tagged, room = ids | _key(name) << ID_BITS, len(entries) - start
            entries[start : start + len(ids)] = tagged[:room]
            entries[: max(0, len(ids) - room)] = tagged[room:]

    def since(self, count: int, name: str) -> Ids | None:
        """The ids noted for a field, and perhaps others, from that count on; None if too many.

        For a dotted name they are those of any field that it could be part of.
        """
        if self.count[0] - count > len(self._entries):
            return None
        entries = self._entries[np.arange(count, self.count[0]) % len(self._entries)]
        keys = {_key(prefix) for prefix in itertools.accumulate(name.split("."), "{}.{}".format)}
        return np.concatenate([entries[entries >> ID_BITS == key] & REPLACED for key in keys])


def log_bytes(capacity: int) -> int:
    return 8 * (1 + max(8, capacity // 16))


def _key(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % _KEYS
