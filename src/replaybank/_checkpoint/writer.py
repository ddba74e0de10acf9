"""Writes one buffer's part of a checkpoint, while others may go on adding to it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._casting import Ids
from replaybank._checkpoint import layout
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.layout import Arrays
from replaybank._checkpoint.saved_chunks import (
    Chunk,
    SavedChunks,
    SavedColumn,
    note_saved,
    saved_chunks,
)
from replaybank._errors import InputError
from replaybank._store.storage import Stack, stacks_of
from replaybank._store.store import FieldVersion, Store

_MOST_BYTES, _MOST_ROWS = 12 << 20, 1 << 16
_MOST_ROUNDS = 8

Masses = Callable[[Ids], np.ndarray]


class BufferWriter:
    """Saves a store, and its samplers' priorities by column name.

    Call `catch_up` with no lock held, then `finish` with it held, and once that is published,
    `note_saved`.
    """

    def __init__(self, store: Store, folder: Folder, priorities: dict[str, Masses]) -> None:
        self._store, self._folder, self._priorities = store, folder, priorities
        saved, fields = saved_chunks(store, folder.path), store.field_versions
        folder.stamps.update(saved.stamps)
        self._history, self._frames = saved.history, store.cameras and store.cameras.describe()
        # Priorities have no version, so they are read afresh; only changed parts are written.
        self._chunks = [
            replace(chunk, columns={n: c for n, c in chunk.columns.items() if n in fields})
            for chunk in saved.chunks
        ]

    def catch_up(self) -> None:
        """Write nearly everything, taking the lock only to copy a chunk out."""
        self._drop_small_chunks()
        for position, chunk in enumerate(self._chunks):
            sound = self._folder.has(chunk.part)
            again = chunk if sound else self._write_chunk(chunk.first, chunk.stop)
            self._chunks[position] = again or chunk
            self._write_columns(again or chunk, only_missing=False)
        for round_number in range(_MOST_ROUNDS):
            # A writer that outruns the disk is held back, a chunk at a time.
            self._write_new_steps(holding=round_number >= 2)
            if self._store.next_id - self._saved_until() <= self._chunk_rows() // 8:
                return

    def finish(self) -> dict[str, Any]:
        """Write the little that is left, and describe the buffer as it now stands."""
        store = self._store
        if store.history != self._history:
            raise InputError("the buffer was restored while it was being saved")
        self._write_new_steps(holding=False)
        self._chunks = [chunk for chunk in self._chunks if chunk.stop > store.first_id]
        for chunk in self._chunks:
            self._write_columns(chunk, only_missing=True)
        schema = store.ring_schema
        self._open_part = self._put(self._open_episodes()) if schema else None
        stacks = self._stacks() if schema else []
        self._labels, info = self._label_entries(), layout.info_to_json(store.info)
        return {
            "capacity": store.capacity,
            "first_id": store.first_id,
            "next_id": store.next_id,
            "next_episode": store.next_serial,
            "fields": schema and layout.specs_to_json(schema.stored),
            "annotations": {
                name: layout.specs_to_json(column.specs)
                for name, column in store.annotations.items()
            },
            "frame_stacks": [list(stack) for stack in stacks],
            "compress": store.storage.compress,
            "open_episodes": self._open_part,
            "chunks": [self._entry(chunk) for chunk in self._chunks],
            **({"labels": self._labels} if self._labels else {}),
            **({"info": info} if info else {}),
            **({"frames": self._frames} if self._frames else {}),
        }

    def parts(self) -> set[str]:
        """The names of all the files that the entry from `finish` needs."""
        parts = {part for chunk in self._chunks for part in chunk.parts}
        parts.update(part for entry in self._labels.values() for part in entry["parts"])
        return parts | {self._open_part} if self._open_part else parts

    def note_saved(self) -> None:
        saved = SavedChunks(self._history, self._chunks, self._folder.stamps)
        note_saved(self._store, self._folder.path, saved)

    def _stacks(self) -> list[Stack]:
        assert self._store.schema is not None
        return stacks_of(self._store.storage.frame_stack, self._store.schema.obs)

    def _chunk_rows(self) -> int:
        return max(1, min(_MOST_ROWS, _MOST_BYTES // max(1, self._store.ring_step_bytes)))

    def _drop_small_chunks(self) -> None:
        """Leave the newest small chunks to be written again, as one with the new steps.

        One goes once twice its steps have followed it. So their number, and how often a step is
        written, grow only with the logarithm of a chunk's size.
        """
        chunks = [chunk for chunk in self._chunks if chunk.stop > self._store.first_id]
        kept, next_id, small = len(chunks), self._store.next_id, self._chunk_rows() // 2
        for position, chunk in reversed(list(enumerate(chunks))):
            if (rows := chunk.stop - chunk.first) >= small:
                break
            if 2 * rows <= next_id - chunk.stop:
                kept = position
        self._chunks = chunks[:kept]

    def _saved_until(self) -> int:
        return max(self._chunks[-1].stop if self._chunks else 0, self._store.first_id)

    def _held(self, first: int, stop: int) -> Ids:
        return np.arange(
            max(first, self._store.first_id), min(stop, self._store.next_id), dtype=np.int64
        )

    def _put(self, arrays: Arrays) -> str:
        return self._folder.put(arrays, self._store.storage.compress)

    def _write_new_steps(self, holding: bool) -> None:
        stop = self._store.next_id
        while (first := self._saved_until()) < min(stop, self._store.next_id):
            with self._store.lock if holding else nullcontext():
                if chunk := self._write_chunk(first, min(stop, first + self._chunk_rows())):
                    self._chunks.append(chunk)
                    self._write_columns(chunk, only_missing=True)

    def _write_chunk(self, first: int, stop: int) -> Chunk | None:
        store = self._store
        with store.lock:
            ids, schema = self._held(first, stop), store.schema
            if len(ids) == 0 or schema is None:
                return None
            written, versions = layout.written_specs(schema), store.field_versions
            steps = store.read(ids, ("obs", "action", *written, "episode"), references=True)
            episodes = steps["episode"][::-1]
            _, from_end, places = np.unique(episodes, return_index=True, return_inverse=True)
            of_lasts = ("next_obs", "episode", "t", "stream", *layout.END_FLAGS)
            lasts = store.read(ids[::-1][from_end], of_lasts, references=True)
        part = self._put(layout.encode_chunk(steps, lasts, places[::-1], schema, self._stacks()))
        columns = {name: SavedColumn(versions[name], None) for name in written if name in versions}
        return Chunk(int(ids[0]), stop, part, columns)

    def _write_columns(self, chunk: Chunk, only_missing: bool) -> None:
        """Write what has changed since the chunk was, or with `only_missing` was never saved.

        A column ends where its chunk does, and starts with the oldest step held at the time.
        """
        store = self._store
        wanted = [*store.field_versions, *self._priorities]
        chunk.columns = {name: saved for name, saved in chunk.columns.items() if name in wanted}
        for name in wanted:
            with store.lock:
                ids, version = self._held(chunk.first, chunk.stop), store.field_versions.get(name)
                if len(ids) == 0 or self._is_saved(chunk.columns.get(name), version, only_missing):
                    continue
                if name in self._priorities:
                    arrays = {"mass": self._priorities[name](ids)}
                elif version is None:  # it was removed meanwhile
                    continue
                else:
                    covered, values = store.columns[name].state(ids)
                    arrays = {} if covered is None else {"covered": covered}
                    arrays.update(layout.named_arrays(name, values))
            chunk.columns[name] = SavedColumn(version, self._put(arrays))

    def _is_saved(
        self, saved: SavedColumn | None, version: FieldVersion | None, only_missing: bool
    ) -> bool:
        if saved is None:
            return False
        if only_missing:  # updates made during this save are left to the next
            return not (saved.version and version) or saved.version.column == version.column
        return saved.version == version and (saved.part is None or self._folder.has(saved.part))

    def _label_entries(self) -> dict[str, Any]:
        """Each label's values by episode number. A part has a fixed range, so it seldom changes."""
        entries: dict[str, Any] = {}
        if not (labels := self._store.labels):
            return entries
        table = self._store.episode_table()
        records, serials = (
            column[table.serial.argsort()] for column in (table.record, table.serial)
        )
        for name, label in labels.items():
            has = np.flatnonzero(label.slots.have(records, serials))
            span = max(1, min(_MOST_ROWS, _MOST_BYTES // label.slots.slot_bytes))
            groups = np.split(has, np.flatnonzero(np.diff(serials[has] // span)) + 1)
            parts = [
                self._put(
                    {"episode_number": serials[rows], "value": label.slots.take(records[rows])}
                )
                for rows in groups
            ]
            entries[name] = {**layout.specs_to_json(label.specs), "parts": parts}
        return entries

    def _open_episodes(self) -> Arrays:
        """The open episodes, with the newest observation of those that have no step held."""
        store = self._store
        assert store.schema is not None
        table = store.episode_table(only_open=True)
        order = np.lexsort((table.last_id, table.held > 0))
        dormant = table.record[order[: np.count_nonzero(table.held == 0)]]
        tails = store.newest_observations(dormant)
        streams, places = layout.stream_table(store.streams.names(table.stream[order]).tolist())
        return {
            "episode_number": table.serial[order],
            "episode_stream": places,
            "streams": streams,
            "evicted_last_t": table.length[order[: len(dormant)]] - 1,
            **dict(zip(layout.array_names("obs", store.schema.obs), tails, strict=True)),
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
