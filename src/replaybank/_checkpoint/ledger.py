"""What each buffer has already written to each folder.

It is kept in memory and tied to the buffer's history, so no file is ever trusted to hold these
steps merely because it holds steps with the same ids.
"""

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from replaybank._checkpoint.folder import Stamp
from replaybank._store.store import Store

_MOST_FOLDERS = 8


class Column(NamedTuple):
    """A saved copy of something that can change after its step is written."""

    revision: int  # the store's, when the copy was made
    part: str | None  # None: it is in the chunk's own part


@dataclass
class Chunk:
    first: int
    stop: int
    part: str
    columns: dict[str, Column]

    @property
    def parts(self) -> list[str]:
        return [self.part, *(column.part for column in self.columns.values() if column.part)]


@dataclass
class Ledger:
    history: int
    chunks: list[Chunk] = field(default_factory=list)
    stamps: dict[str, Stamp] = field(default_factory=dict)


_LEDGERS: weakref.WeakKeyDictionary[Store, dict[Path, Ledger]] = weakref.WeakKeyDictionary()


def recall(store: Store, folder: Path) -> Ledger:
    ledger = _LEDGERS.get(store, {}).get(folder.resolve())
    return ledger if ledger and ledger.history == store.ring.history else Ledger(store.ring.history)


def remember(store: Store, folder: Path, ledger: Ledger) -> None:
    others = [pair for pair in _LEDGERS.get(store, {}).items() if pair[0] != folder.resolve()]
    _LEDGERS[store] = dict([*others[1 - _MOST_FOLDERS :], (folder.resolve(), ledger)])


def _forget_shared() -> None:
    """A child knows its parent's streams by other names than those that the parent saved."""
    for store in [store for store in _LEDGERS if store.storage.shared]:
        del _LEDGERS[store]


os.register_at_fork(after_in_child=_forget_shared)
