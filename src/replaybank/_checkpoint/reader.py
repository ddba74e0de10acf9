"""Reads one buffer's part of a checkpoint: first checking all of it, then filling a store."""

import sys
from typing import Any

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._casting import BOOL, Ids, as_rewards
from replaybank._checkpoint import layout
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.layout import (
    MANIFEST,
    Arrays,
    SavedSteps,
    count,
    specs_from_json,
    validating,
)
from replaybank._checkpoint.saved_chunks import Chunk, SavedChunks, SavedColumn, note_saved
from replaybank._errors import FormatError, InputError
from replaybank._nested import Fields, Nested, map_leaves, named_leaves
from replaybank._store.cameras import REFERENCE
from replaybank._store.labels import require_label_name, with_room
from replaybank._store.schema import Schema, Spec, Steps, require_free_name
from replaybank._store.storage import FrameStack
from replaybank._store.store import Store


class BufferReader:
    """A buffer's entry in a manifest, and the parts that it names."""

    def __init__(self, folder: Folder, entry: dict[str, Any]) -> None:
        self._folder = folder
        with validating(MANIFEST):
            self.capacity = count(entry["capacity"], LARGEST_COUNT)
            self.first_id, self.next_id = count(entry["first_id"]), count(entry["next_id"])
            self._next_episode = count(entry["next_episode"])
            self.schema = _schema_from(entry["fields"])
            self._annotations = {
                name: specs_from_json(specs) for name, specs in entry["annotations"].items()
            }
            self._labels = {
                name: (layout.label_spec_from_json(node), list(node["parts"]))
                for name, node in entry.get("labels", {}).items()
            }
            self._info = dict(entry.get("info", {}).items())
            frames = entry.get("frames", {"cameras": {}, "dataset": None})
            self.cameras, self.dataset = dict(frames["cameras"].items()), frames["dataset"]
            if "frames" in entry and not self.cameras:
                raise ValueError("it has references to frames, but no cameras")
            self.compress, self._open_part = bool(entry["compress"]), entry["open_episodes"]
            self.frame_stack = _frame_stack_from(entry["frame_stacks"], self.schema)
            self.chunks = [_chunk_from(chunk) for chunk in entry["chunks"]]
            self._check_consistent()

    def require_same_fields(self, store: Store, whose: str) -> None:
        """Raise if the fields differ. A store with no steps has only those of its `like`."""
        self._require_same_cameras(store, whose)
        own = store.ring_schema
        if self.schema is None or own is None or not (store.started or store.like):
            return
        saved, given = self.schema.stored, own.stored
        if not (store.started and self.next_id > 0):
            saved, given = (
                {name: side[name] for name in ("obs", "action")} for side in (saved, given)
            )
        saved_leaves, given_leaves = dict(named_leaves(saved)), dict(named_leaves(given))
        for name in {**saved_leaves, **given_leaves}:
            there, here = saved_leaves.get(name, "absent"), given_leaves.get(name, "absent")
            if there != here:
                raise InputError(f"{name} is {there} in the checkpoint, but {here} in {whose}")
        if saved != given:
            raise InputError(f"the fields are nested differently in the checkpoint and in {whose}")

    def _require_same_cameras(self, store: Store, whose: str) -> None:
        if store.cameras and self.cameras:
            store.cameras.require_same(self.cameras)
        elif self.cameras:
            raise InputError(
                f"it holds references to frames, and {whose} is not a lazy buffer; make that with "
                "load(dataset, lazy=True), wherever the dataset is now"
            )
        elif store.cameras:
            raise InputError(f"it holds no references to frames, and {whose} is a lazy buffer")

    def served_schema(self, store: Store) -> Schema | None:
        """The schema for a store that passed `require_same_fields`."""
        return (
            store.cameras.as_served(self.schema) if self.schema and store.cameras else self.schema
        )

    def check(self, first_id: int) -> None:
        """Read every part that holds steps from `first_id` on, keeping nothing."""
        if self.schema is not None:
            self._open_episodes()
        for chunk in self._chunks_from(first_id):
            self._steps(chunk, first_id)
            for name in self._field_columns(chunk):
                self._column(chunk, name, first_id)
        for spec, parts in self._labels.values():
            for part in parts:
                self._label_values(part, spec)

    def fill(self, store: Store, first_id: int) -> None:
        """Replace the store's contents with the steps from `first_id` on, while it is `restoring`.

        A bad part raises midway, so a store whose steps must survive that needs check() first.
        """
        store.start_over(self.served_schema(store))
        if self.schema is not None:
            self._fill_steps(store, first_id)
            self._fill_labels(store)
        store.info = self._info
        # The next save to this folder can leave out what was just read from it.
        for chunk in self.chunks:
            for name, version in store.field_versions.items():
                part = chunk.columns[name].part if name in chunk.columns else None
                chunk.columns[name] = SavedColumn(version, part)
        held = self._chunks_from(store.first_id)
        note_saved(store, self._folder.path, SavedChunks(store.history, held, self._folder.stamps))

    def column_arrays(self, chunk: Chunk, name: str) -> tuple[str, Arrays]:
        if name not in chunk.columns:
            raise FormatError(f"{MANIFEST} has no {name!r} for the steps from {chunk.first}")
        part = chunk.columns[name].part
        return f"parts/{part}", self._folder.get(part)

    def column_ids(self, chunk: Chunk, rows: int) -> Ids:
        """The ids of a column's rows. It ends where its chunk does, and covers the steps held."""
        if not chunk.stop - max(chunk.first, self.first_id) <= rows <= chunk.stop - chunk.first:
            raise ValueError(f"it has {rows} rows, which do not match its chunk")
        return np.arange(chunk.stop - rows, chunk.stop, dtype=np.int64)

    def _check_consistent(self) -> None:
        if not 0 <= self.next_id - self.first_id <= self.capacity or (
            self.next_id and not self.schema
        ):
            raise ValueError("its ids do not fit its capacity and fields")
        covered = self.first_id
        for position, chunk in enumerate(self.chunks):
            if (
                chunk.first > covered
                or (position and chunk.first < covered)
                or chunk.stop <= covered
            ):
                raise ValueError(f"its chunks do not join at step {covered}")
            covered = chunk.stop
            if not self._annotations.keys() <= chunk.columns.keys():
                raise ValueError(f"the steps from {chunk.first} lack an annotation")
        if covered != self.next_id:
            raise ValueError(f"its chunks end at step {covered}")
        extras = self.schema.extras if self.schema else {}
        stored = dict(named_leaves(self.schema.stored if self.schema else {}))
        if any(stored.get(name) != REFERENCE for name in self.cameras):
            raise ValueError("a camera has no references")
        for name in (*extras, *self._annotations):
            require_free_name(name)
        if extras.keys() & self._annotations.keys():
            raise ValueError("an annotation has an extra field's name")
        for name, (_, parts) in self._labels.items():
            require_label_name(name, {**extras, **self._annotations})
            if not parts:
                raise ValueError("a label has no part")

    def _chunks_from(self, first_id: int) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.stop > first_id]

    def _field_columns(self, chunk: Chunk) -> list[str]:
        assert self.schema is not None
        fields = {**layout.written_specs(self.schema), **self._annotations}
        return [name for name in chunk.columns if name in fields]

    def _steps(self, chunk: Chunk, first_id: int) -> SavedSteps:
        assert self.schema is not None
        arrays = self._folder.get(chunk.part)
        with validating(f"parts/{chunk.part}"):
            saved = layout.decode_chunk(arrays, self.schema, chunk.stop - chunk.first)
            if saved.serials.max() >= self._next_episode:
                raise ValueError("it has an episode that the manifest does not count")
        kept = slice(max(0, first_id - chunk.first), None)
        steps = saved.steps.rows(kept)
        known, serials, times = (rows[kept] for rows in saved[1:4])
        return SavedSteps(steps, known, serials, times, saved.streams, saved.stream_places[kept])

    def _column(self, chunk: Chunk, name: str, first_id: int) -> tuple[Ids, Nested]:
        assert self.schema is not None
        file, arrays = self.column_arrays(chunk, name)
        with validating(file):
            if name in self._annotations:
                specs, ids = self._annotations[name], self.column_ids(chunk, len(arrays["covered"]))
                ids = ids[layout.checked(arrays, "covered", Spec((), BOOL), len(ids))]
            else:
                specs = layout.written_specs(self.schema)[name]
                ids = self.column_ids(chunk, len(next(iter(arrays.values()), ())))
            values = layout.nested_arrays(name, specs, arrays, len(ids))
            values = as_rewards(name, values) if name == "reward" else values
        kept = ids >= first_id
        return ids[kept], map_leaves(lambda leaf: leaf[kept], values)

    def _label_values(self, part: str, spec: Spec) -> tuple[Ids, np.ndarray]:
        """Episode numbers, and those episodes' values."""
        arrays = self._folder.get(part)
        with validating(f"parts/{part}"):
            rows = len(arrays["episode_number"])
            serials = layout.counted(arrays, "episode_number", rows, most=self._next_episode - 1)
            values = layout.checked(arrays, "value", spec, rows)
            if spec.dtype.kind == "U" and values.view(np.uint32).max(initial=0) > sys.maxunicode:
                raise ValueError("its text is not Unicode")
        return serials, values

    def _fill_labels(self, store: Store) -> None:
        if not self._labels:
            return
        table = store.episode_table()
        for name, (spec, parts) in self._labels.items():
            label = with_room(store, name, spec.no_rows(), table.record)
            for serials, values in (self._label_values(part, spec) for part in parts):
                _, held, rows = np.intersect1d(table.serial, serials, return_indices=True)
                label.slots.put(table.record[held], serials[rows], values[rows])
            store.set_column(name, label)

    def _open_episodes(self) -> tuple[Ids, SavedSteps]:
        """The open episodes' numbers, and a stand-in last step for each with no step held."""
        assert self.schema is not None
        arrays = self._folder.get(self._open_part)
        with validating(f"parts/{self._open_part}"):
            total, rows = len(arrays["episode_number"]), len(arrays["evicted_last_t"])
            if rows > total:
                raise ValueError("it has more evicted episodes than open ones")
            serials = layout.counted(arrays, "episode_number", total, most=self._next_episode - 1)
            streams = layout.stream_names(arrays["streams"])
            places = layout.counted(arrays, "episode_stream", total, most=len(streams) - 1)
            times = layout.counted(arrays, "evicted_last_t", rows)
            obs = layout.nested_arrays("obs", self.schema.obs, arrays, rows)
        others = (self.schema.action, self.schema.extras)
        action, extras = map_leaves(lambda spec: np.zeros((rows, *spec.shape), spec.dtype), others)
        no = np.zeros(rows, bool)
        steps = Steps(obs, action, np.zeros(rows, np.float32), obs, no, no, extras)
        return serials, SavedSteps(steps, ~no, serials[:rows], times, streams, places[:rows])

    def _fill_steps(self, store: Store, first_id: int) -> None:
        open_serials, evicted = self._open_episodes()
        _replay(store, evicted)
        store.skip_to(first_id, self._next_episode)
        for name, specs in self._annotations.items():
            store.set_annotation(name, store.new_annotation(name, specs))
        for chunk in self._chunks_from(first_id):
            _replay(store, self._steps(chunk, first_id))
            for name in self._field_columns(chunk):
                ids, values = self._column(chunk, name, first_id)
                store.update(ids, {name: values})
        # A chunk cannot know of the cuts that came after it was written.
        table = store.episode_table(only_open=True)
        for stream in table.stream[~np.isin(table.serial, open_serials)].tolist():
            store.cut(stream)


def _replay(store: Store, saved: SavedSteps) -> None:
    store.name_streams(saved.streams)
    codes = np.array([store.streams.code(name) for name in saved.streams], np.int64)
    store.replay(
        saved.steps, saved.next_known, codes[saved.stream_places], saved.serials, saved.times
    )


def _schema_from(node: Any) -> Schema | None:
    if node is None:
        return None
    fields: Fields = specs_from_json(node)
    return Schema(fields.pop("obs"), fields.pop("action"), fields)


def _frame_stack_from(stacks: list[list[int]], schema: Schema | None) -> FrameStack:
    names = [name for name, _ in named_leaves(schema.obs)] if schema else []
    pairs = zip(names, stacks, strict=True)
    options = {name: (count(frames), count(axis)) for name, (frames, axis) in pairs if frames > 1}
    return options.get("", options or None)


def _chunk_from(entry: dict[str, Any]) -> Chunk:
    columns = {name: SavedColumn(None, str(part)) for name, part in entry["columns"].items()}
    return Chunk(count(entry["first_id"]), count(entry["next_id"]), str(entry["part"]), columns)
