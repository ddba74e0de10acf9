"""What each buffer has already written to each folder.

It is kept in memory and tied to the buffer's history, so no file is ever trusted to hold these
steps merely because it holds steps with the same ids.
"""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from replaybank._checkpoint.folder import Stamp
from replaybank._store.store import FieldVersion, Store
from replaybank._system import call_in_forks

_MOST_FOLDERS = 8


class SavedColumn(NamedTuple):
    """A saved copy of something that can change after its step is written."""

    version: FieldVersion | None  # when the copy was made; None if it has none, as priorities
    part: str | None  # None: it is in the chunk's own part


@dataclass
class Chunk:
    """The files that hold the steps from id `first` up to `stop`."""

    first: int
    stop: int
    part: str
    columns: dict[str, SavedColumn]

    @property
    def parts(self) -> list[str]:
        return [self.part, *(column.part for column in self.columns.values() if column.part)]


@dataclass
class SavedChunks:
    """What one folder holds of one history of a store."""

    history: int
    chunks: list[Chunk] = field(default_factory=list)
    stamps: dict[str, Stamp] = field(default_factory=dict)


_SAVED: weakref.WeakKeyDictionary[Store, dict[Path, SavedChunks]] = weakref.WeakKeyDictionary()


def saved_chunks(store: Store, folder: Path) -> SavedChunks:
    saved = _SAVED.get(store, {}).get(folder.resolve())
    return saved if saved and saved.history == store.history else SavedChunks(store.history)


def note_saved(store: Store, folder: Path, saved: SavedChunks) -> None:
    others = [pair for pair in _SAVED.get(store, {}).items() if pair[0] != folder.resolve()]
    _SAVED[store] = dict([*others[1 - _MOST_FOLDERS :], (folder.resolve(), saved)])


def _forget_shared() -> None:
    """In a forked child, which has other names for a shared buffer's streams than were saved."""
    for store in [store for store in _SAVED if store.storage.shared]:
        del _SAVED[store]


call_in_forks(_forget_shared)
