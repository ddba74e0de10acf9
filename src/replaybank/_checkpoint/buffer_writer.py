"""Writes one buffer's part of a checkpoint, while others may go on adding to it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._casting import Ids
from replaybank._checkpoint import chunks
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.ledger import Chunk, Column, Ledger, recall, remember
from replaybank._checkpoint.manifest import specs_to_json
from replaybank._checkpoint.parts import Arrays
from replaybank._errors import InputError
from replaybank._native import read_tails
from replaybank._nested import leaves
from replaybank._store.reading import Reader
from replaybank._store.stacking import stacks_of
from replaybank._store.store import Store

_MOST_BYTES, _MOST_ROWS = 12 << 20, 1 << 16
_MOST_ROUNDS = 8

ColumnReader = Callable[[Ids], Arrays]


class BufferWriter:
    """First catch_up(), with no lock held; then finish(), with it held."""

    def __init__(self, store: Store, folder: Folder, priorities: dict[str, ColumnReader]) -> None:
        self._store, self._ring, self._folder = store, store.ring, folder
        self._priorities = priorities
        ledger = recall(store, folder.path)
        folder.stamps.update(ledger.stamps)
        self._history = ledger.history
        # Priorities keep no revision, so they are read afresh; only changed parts are written.
        self._chunks = [
            replace(chunk, columns={n: c for n, c in chunk.columns.items() if n in store.revisions})
            for chunk in ledger.chunks
        ]

    def catch_up(self) -> None:
        """Write nearly everything, taking the lock only to copy a chunk out."""
        for position, chunk in enumerate(self._chunks):
            sound = self._folder.has(chunk.part)
            again = chunk if sound else self._write_chunk(chunk.first, chunk.stop)
            self._chunks[position] = again or chunk
            self._write_columns(again or chunk, only_missing=False)
        for round_number in range(_MOST_ROUNDS):
            # A writer that outruns the disk is held back, a chunk at a time.
            self._write_new_steps(holding=round_number >= 2)
            if self._ring.next_id - self._saved_until() <= self._chunk_rows() // 8:
                return

    def finish(self) -> dict[str, Any]:
        """Write the little that is left, and describe the buffer as it now stands."""
        store, ring = self._store, self._ring
        if ring.history != self._history:
            raise InputError("the buffer was restored while it was being saved")
        self._write_new_steps(holding=False)
        self._chunks = [chunk for chunk in self._chunks if chunk.stop > ring.first_id]
        for chunk in self._chunks:
            self._write_columns(chunk, only_missing=True)
        schema = store.schema
        self._open_part = self._put(self._open_episodes()) if schema else None
        stacks = stacks_of(store.storage.frame_stack, schema.obs) if schema else []
        return {
            "capacity": store.capacity,
            "first_id": ring.first_id,
            "next_id": ring.next_id,
            "next_episode": ring.next_serial,
            "fields": schema and specs_to_json(schema.stored),
            "annotations": {
                name: specs_to_json(own.specs) for name, own in store.annotations.items()
            },
            "frame_stacks": [list(stack) for stack in stacks],
            "compress": store.storage.compress,
            "open_episodes": self._open_part,
            "chunks": [self._entry(chunk) for chunk in self._chunks],
        }

    def parts(self) -> set[str]:
        return {part for chunk in self._chunks for part in chunk.parts} | {
            *filter(None, [self._open_part])
        }

    def remember(self) -> None:
        ledger = Ledger(self._history, self._chunks, self._folder.stamps)
        remember(self._store, self._folder.path, ledger)

    def _chunk_rows(self) -> int:
        return max(1, min(_MOST_ROWS, _MOST_BYTES // max(1, self._store.step_bytes)))

    def _saved_until(self) -> int:
        return max(self._chunks[-1].stop if self._chunks else 0, self._ring.first_id)

    def _held(self, first: int, stop: int) -> Ids:
        return np.arange(
            max(first, self._ring.first_id), min(stop, self._ring.next_id), dtype=np.int64
        )

    def _put(self, arrays: Arrays) -> str:
        return self._folder.put(arrays, self._store.storage.compress)

    def _write_new_steps(self, holding: bool) -> None:
        stop = self._ring.next_id
        while (first := self._saved_until()) < min(stop, self._ring.next_id):
            with self._ring if holding else nullcontext():
                if chunk := self._write_chunk(first, min(stop, first + self._chunk_rows())):
                    self._chunks.append(chunk)
                    self._write_columns(chunk, only_missing=True)

    def _write_chunk(self, first: int, stop: int) -> Chunk | None:
        store = self._store
        with self._ring:
            ids, schema = self._held(first, stop), store.schema
            if len(ids) == 0 or schema is None:
                return None
            copied = chunks.copy_out(store, ids)
            columns = {
                name: Column(store.revisions[name], None) for name in chunks.written_specs(schema)
            }
        arrays = chunks.to_arrays(*copied, schema, stacks_of(store.storage.frame_stack, schema.obs))
        return Chunk(int(ids[0]), stop, self._put(arrays), columns)

    def _write_columns(self, chunk: Chunk, only_missing: bool) -> None:
        store = self._store
        wanted = [*store.revisions, *self._priorities]
        chunk.columns = {name: own for name, own in chunk.columns.items() if name in wanted}
        for name in wanted:
            with self._ring:
                ids = self._held(chunk.first, chunk.stop)
                removed = name not in store.revisions and name not in self._priorities
                if removed or len(ids) == 0 or self._is_saved(chunk, name, only_missing):
                    continue
                revision, arrays = store.revisions.get(name, 0), self._read_column(name, ids)
            chunk.columns[name] = Column(revision, self._put(arrays))

    def _is_saved(self, chunk: Chunk, name: str, only_missing: bool) -> bool:
        """With `only_missing`, updates made during this save are left to the next."""
        saved, annotation = chunk.columns.get(name), self._store.annotations.get(name)
        if saved is None or (annotation and saved.revision < annotation.first_revision):
            return False
        sound = only_missing or saved.part is None or self._folder.has(saved.part)
        return sound and (only_missing or saved.revision == self._store.revisions[name])

    def _read_column(self, name: str, ids: Ids) -> Arrays:
        """Columns end where their chunk does, and start with the oldest step held at the time."""
        if name in self._priorities:
            return self._priorities[name](ids)
        annotation = self._store.annotations.get(name)
        if annotation is None:
            return chunks.named_arrays(name, Reader(self._store, [name]).read(ids, ids)[name])
        covered = annotation.covers(ids)
        return {"covered": covered, **chunks.named_arrays(name, annotation.read(ids[covered]))}

    def _open_episodes(self) -> Arrays:
        """Those that have no step held also need their newest observation."""
        store = self._store
        assert store.schema is not None
        table = store.episode_table(only_open=True)
        order = np.lexsort((table.last_id, table.held > 0))
        dormant = table.record[order[: np.count_nonzero(table.held == 0)]]
        tails = [
            np.empty((len(dormant), *spec.shape), spec.dtype) for spec in leaves(store.schema.obs)
        ]
        for number, tail in enumerate(tails):
            read_tails(self._ring, number, dormant, tail)
        streams, places = chunks.stream_table(store.streams.names(table.stream[order]).tolist())
        return {
            "episode_number": table.serial[order],
            "episode_stream": places,
            "streams": streams,
            "evicted_last_t": table.length[order[: len(dormant)]] - 1,
            **dict(zip(chunks.array_names("obs", store.schema.obs), tails, strict=True)),
        }

    @staticmethod
    def _entry(chunk: Chunk) -> dict[str, Any]:
        columns = {name: column.part for name, column in chunk.columns.items() if column.part}
        return {
            "first_id": chunk.first,
            "next_id": chunk.stop,
            "part": chunk.part,
            "columns": columns,
        }
