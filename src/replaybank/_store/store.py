"""A buffer's steps and fields, as the rest of the package sees them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import Ids, as_ids, pick_rows
from replaybank._errors import FileAccessError, InputError, OutOfMemoryError, memory_advice, warn
from replaybank._native import EpisodeIndex, Quantity, Ring
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._process import mend_after_fork
from replaybank._store.alignment import Alignment, Listing
from replaybank._store.annotations import Annotation, Slots
from replaybank._store.backing import ScratchFile, flag_for_forks
from replaybank._store.changes import REPLACED, ChangeLog
from replaybank._store.columns import Column, episode_gather, next_action_column, ring_columns
from replaybank._store.labels import Label
from replaybank._store.rate_limit import RateLimit, RateLimiter
from replaybank._store.reading import Reader
from replaybank._store.schema import STEP_FIELDS, Schema, Steps
from replaybank._store.storage import Storage, lz4_functions
from replaybank._store.streams import Stream, StreamNames

FILE_ROLES = ("steps", "episodes", "frames")
_NO_FILES, _NO_CODEC = (-1, -1, -1), (0, 0)
_CHUNK_BYTES, _CHUNK_ROWS = 32 << 20, 1 << 16
_MOST_READERS = 32


class EpisodeTable(NamedTuple):
    """Arrays with an entry for each episode that the ring remembers, in no order."""

    oldest_id: Ids
    last_id: Ids
    held: Ids  # how many of its steps
    length: Ids
    end: Ids  # of End
    stream: Ids  # its code in StreamNames
    serial: Ids  # the `episode` field
    record: Ids


class FieldVersion(NamedTuple):
    """Differs from any earlier one if the field's values may have changed since."""

    column: int  # its serial
    updates: int


class Store:
    """The ring of steps and the columns beside it. Only this package touches `ring`.

    Each method is atomic. Whatever spans several calls does so `with store.lock:`, which is
    recursive. `selection`, `timeline`, `pipeline`, `follow`, `windows`, `walker`, `fold`, `scan`
    and `read_tails` are the ring's own methods, which _native.pyi describes.
    """

    is_saved_in_pickles = False  # whether a shared store's pickle needs steps beside its handle
    is_copy = False  # whether it is a child process's copy of a store that is not shared

    def __init__(
        self,
        capacity: int,
        like: Schema | None,
        storage: Storage,
        limit: RateLimit | None,
        streams: StreamNames | None = None,
    ) -> None:
        self.capacity, self.like, self.storage = capacity, like, storage
        self.cameras = storage.cameras
        self.streams = streams or StreamNames()
        self.ring = ring = Ring(capacity, self.streams.codes, warn)
        self.lock: AbstractContextManager[None, None] = ring
        self.lock_order = f"~{id(self)}"  # several are locked in this order, against deadlock
        self._episode_index = index = EpisodeIndex(ring)
        self.alignment = Alignment(ring, storage.shared)
        self.episode_alignment = Alignment(ring, storage.shared, index)
        self.limiter = RateLimiter(ring, capacity, limit)
        self.selection, self.timeline, self.pipeline = ring.selection, ring.timeline, ring.pipeline
        self.follow, self.windows, self.walker = ring.follow, ring.windows, ring.walker
        self.fold, self.scan, self.read_tails = ring.fold, ring.scan, ring.read_tails
        self.version = 0  # changes whenever the set of fields does; read it with the lock
        self.info: dict[str, Any] = {}
        self.changes = ChangeLog(capacity)
        self._files: list[ScratchFile] = []
        self._laid_out: Schema | None = None
        self._restoring = self._inherited = False
        # Each is raised for the children forked so far, and then replaced.
        self._moved, self._updated = (
            flag_for_forks() if storage.folder else np.zeros(1, bool) for _ in range(2)
        )
        self._extents = episode_gather(ring, Quantity.EPISODE_START, Quantity.EPISODE_LENGTH)
        self._keys = episode_gather(ring, Quantity.RECORD, Quantity.EPISODE, Quantity.EPISODE_LAST)
        self._set_derived({})
        self._set_schema(None)
        _STORES[id(self)] = self
        mend_after_fork(self)

    # The steps held.

    @property
    def first_id(self) -> int:
        return self.ring.first_id

    @property
    def next_id(self) -> int:
        return self.ring.next_id

    @property
    def size(self) -> int:
        return self.ring.size

    @property
    def history(self) -> int:
        """A number that changes when a restore lets the same ids stand for other steps."""
        return self.ring.history

    @property
    def next_serial(self) -> int:
        """The number that the next episode will get."""
        return self.ring.next_serial

    @property
    def started(self) -> bool:
        """Whether a step has been written, which fixes the schema."""
        return self.ring.next_id > 0

    @property
    def sealed(self) -> bool:
        """Whether it refuses further steps."""
        return self.ring.sealed

    @sealed.setter
    def sealed(self, sealed: bool) -> None:
        self.ring.sealed = sealed

    @property
    def updated_by_parent(self) -> bool:
        """Whether this is a forked copy whose files have changed, with no entry in `changes`."""
        return self._inherited and bool(self._updated[0])

    @property
    def locked_here(self) -> bool:
        """Whether this thread holds the lock."""
        return self.ring.held_here

    @property
    def step_bytes(self) -> int:
        """About the size of one step when read."""
        return self._annotation_bytes() + (2 * self.schema.step_bytes if self.schema else 0)

    @property
    def ring_step_bytes(self) -> int:
        """The same, if frames that stay in their files are read as references."""
        schema = self.ring_schema
        return self._annotation_bytes() + (2 * schema.step_bytes if schema else 0)

    @property
    def nbytes(self) -> int:
        labels = sum(label.slots.count * label.slots.slot_bytes for label in self.labels.values())
        annotations = self._annotation_bytes() * min(self.next_id, self.capacity)
        return self.ring.nbytes + annotations + labels

    def progress(self) -> tuple[int, int, int]:
        """The history, the next id and the count of logged changes. It needs the lock."""
        return self.ring.history, self.ring.next_id, self.changes.count[0]

    def held_ids(self) -> Ids:
        with self.lock:
            return np.arange(self.first_id, self.next_id, dtype=np.int64)

    def note_listing(self) -> Listing:
        """Record that a caller is being shown all the steps. It needs the lock."""
        self.episode_alignment.note(self.ring.whole_episodes)
        return self.alignment.note(self.size)

    def are_all_held(self, ids: Ids) -> bool:
        """Whether these are exactly the ids held, in order, and so as good as a listing."""
        return len(ids) == self.size and np.array_equal(ids, self.held_ids())

    def require_history(self, history: int) -> None:
        """Raise if the store has been restored since a call that is under way began."""
        if self.history != history:
            raise InputError("the buffer was restored during this call; make the call again")

    def require_held(self, ids: Ids) -> None:
        self.ring.require_held(ids)

    # Episodes.

    def episode_table(self, only_open: bool = False) -> EpisodeTable:
        return EpisodeTable(**self.ring.episode_table(only_open))

    def episode_starts(self, positions: Ids) -> Ids:
        """The first ids of the episodes at these positions among those finished and held whole."""
        return self._episode_index.starts(positions)

    def episode_extents(self, ids: Ids) -> tuple[Ids, ...]:
        """The oldest held id and the length of each of these steps' episodes."""
        return self._extents(ids)

    def episode_keys(self, ids: Ids) -> tuple[Ids, ...]:
        """The record, the number and the newest id of each of these steps' episodes."""
        return self._keys(ids)

    def episode_ids(self, starts: Any) -> Ids:
        """The ids of each of these steps and all its successors, laid end to end."""
        return self.windows(np.array(starts, np.int64, ndmin=1), self.capacity, False)[1]

    def newest_observations(self, records: Ids) -> list[np.ndarray]:
        """By leaf, the latest next_obs of these open episodes, which may have no step held."""
        schema = self.ring_schema
        assert schema is not None
        found = [np.empty((len(records), *s.shape), s.dtype) for s in leaves(schema.obs)]
        for number, rows in enumerate(found):
            self.ring.read_tails(number, records, rows, np.arange(len(rows), dtype=np.int64))
        return found

    def open_streams(self) -> list[Stream]:
        """This process's streams that have an open episode, oldest first."""
        with self.lock:
            names: list[Stream] = self.streams.names(self.ring.open_streams()).tolist()
        return names

    def cut(self, stream: Stream | None = None) -> None:
        """End the open episode of a stream, named or given by its code, or those of all."""
        with self.lock:
            code = None if stream is None else self.streams.code(stream)
            if stream is None or code is not None:
                self.ring.cut(code)

    def name_streams(self, streams: Iterable[Stream]) -> None:
        """Give each a code, first forgetting unused names if there are many."""
        if self.streams.crowded:
            self.streams.keep_only(self.episode_table().stream)
        self.streams.register(streams)

    # Fields. Taking the lock is what brings a shared store's up to date.

    @property
    def schema(self) -> Schema | None:
        with self.lock:
            return self._schema

    @property
    def ring_schema(self) -> Schema | None:
        """The schema, with a reference in place of each frame that stays in its file."""
        return (schema := self.schema) and self.storage.in_ring(schema)

    @property
    def annotations(self) -> Mapping[str, Column]:
        with self.lock:
            return self._annotations

    @property
    def labels(self) -> Mapping[str, Label]:
        with self.lock:
            return self._labels

    @property
    def columns(self) -> Mapping[str, Column]:
        with self.lock:
            return {**self._ring_columns, **self._derived}

    @property
    def written_names(self) -> tuple[str, ...]:
        """The fields that a write gives."""
        schema = self.schema
        return (*STEP_FIELDS, *schema.extras) if schema else ("reward", "terminated", "truncated")

    @property
    def usual_names(self) -> tuple[str, ...]:
        """The fields that are read unless others are asked for."""
        return (*self.written_names, *self.annotations)

    def expanded(self, names: Iterable[str], *more: str) -> tuple[str, ...]:
        """The names, with the usual ones and `more` in place of "*"."""
        usual = self.usual_names
        groups = ((*usual, *more) if n == "*" and n not in usual else (n,) for n in names)
        return tuple(name for group in groups for name in group)

    @property
    def field_versions(self) -> dict[str, FieldVersion]:
        """By field that can be updated."""
        with self.lock:
            unknown = self._updates_elsewhere()
            return {
                name: FieldVersion(column.serial, column.updates + unknown)
                for name, column in self.columns.items()
                if column.updatable
            }

    def define(self, schema: Schema) -> None:
        """Fix the fields, which can be done again until the first step is written."""
        if self.cameras:
            self.cameras.require_fit(schema)
        if not schema.is_laid_out_as(self._laid_out):
            self._lay_out(schema)
        self._set_schema(schema)
        self._laid_out = schema

    def require_room(self, schema: Schema) -> None:
        self.storage.require_room(self.capacity, schema)

    def new_slots(self, name: str, specs: Nested, count: int, folder: Path | None = None) -> Slots:
        """Empty ones for an annotation or a label."""
        try:
            return Slots(specs, count, folder)
        except MemoryError as error:
            size = count * sum(spec.nbytes for spec in leaves(specs))
            raise OutOfMemoryError(f"{name!r} needs {size:,} bytes") from error

    def new_annotation(self, name: str, specs: Nested) -> Annotation:
        """An empty one, stored as the steps are, for `set_annotation`."""
        return Annotation(name, self.new_slots(name, specs, self.capacity, self.storage.folder))

    def set_annotation(self, name: str, column: Column | None, ids: Ids | None = None) -> None:
        """Replace any annotation or label of that name. `ids` are the steps that have a value."""
        with self.lock:
            self.changes.note(name, np.array([REPLACED], np.int64))
            if ids is not None:
                self.changes.note(name, ids)
            self.set_column(name, column)

    def set_column(self, name: str, column: Column | None) -> None:
        """As `set_annotation`, for a caller that has noted the changes itself."""
        with self.lock:
            others = {key: kept for key, kept in self._derived.items() if key != name}
            self._set_derived(others if column is None else {**others, name: column})

    # Reading.

    def reader(self, names: Iterable[str], next_action: bool = False) -> Reader:
        key = (tuple(names), next_action)
        with self.lock:
            if key not in self._readers:
                if len(self._readers) >= _MOST_READERS:
                    self._readers.clear()
                columns, names = dict(self.columns), self.expanded(key[0], "next_known")
                if next_action and self._schema:
                    columns["next_action"] = next_action_column(self.ring, self._schema)
                    names += ("next_action",)
                self._readers[key] = Reader(self.ring, columns, names, self.cameras)
            return self._readers[key]

    @memory_advice("read fewer steps at a time, or fewer fields, with buffer.read(ids, fields)")
    def read(
        self,
        ids: Ids | None,
        names: Iterable[str] | None = None,
        for_caller: bool = False,
        references: bool = False,
    ) -> Fields:
        """These steps, or all, with their `id`; by default, their usual fields and `next_known`.

        If they are all the steps and `for_caller`, they count as a listing. With `references`, a
        lazy buffer's frames are not decoded.
        """
        with self.lock:
            is_listing = for_caller and (ids is None or self.are_all_held(ids))
            ids = self.held_ids() if ids is None else ids
            self.ring.require_held(ids)
            reader = self.reader((*self.usual_names, "next_known") if names is None else names)
            fetched = reader.fetch(ids, ids)
            listing = self.note_listing() if is_listing else None
        fields = {**reader.finish(fetched, references), "id": ids}
        if listing:
            self.alignment.mark(fields, listing)
        return fields

    def decoded(self, fields: Fields) -> Fields:
        """Fields that were read with `references`, with their frames. It needs no lock."""
        return self.cameras.decode(fields) if self.cameras else fields

    def chunks(
        self, ids: Ids, history: int, names: Sequence[str] | None = None, references: bool = False
    ) -> Iterator[Fields]:
        """The steps in pieces that fit in memory, with their `id`, less any evicted on the way.

        `history` is the one that the ids are from. Without `names`, a chunk has the written fields
        and the annotations that cover all of it.
        """
        labels = (label for name, label in self.labels.items() if name in (names or ()))
        decodes = self.cameras and not references and (not names or self.reader(names).cameras)
        row_bytes = self.step_bytes if decodes else self.ring_step_bytes
        row_bytes += sum(label.specs.nbytes for label in labels)
        rows = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, row_bytes)))
        for start in range(0, len(ids), rows):
            with self.lock:
                self.require_history(history)
                part = ids[start : start + rows]
                part = part[part >= self.first_id]
                if len(part) == 0:
                    continue
                reader = self.reader(
                    names or (*self.written_names, "next_known", *self.annotations_of(part))
                )
                fetched = reader.fetch(part, part)
            yield {**reader.finish(fetched, references), "id": part}

    def annotations_of(self, ids: Ids) -> list[str]:
        """The names of the annotations that all these steps have."""
        covered = {name: column.covers(ids) for name, column in self.annotations.items()}
        return [name for name, mask in covered.items() if mask is None or mask.all()]

    # Changes to what is held. New steps come through writing.py.

    def prepare_update(self, ids: Any, fields: Mapping[str, Any]) -> Callable[[], int]:
        """Check a Buffer.update, and return the function that makes it."""
        if not fields:
            raise InputError("update needs a field to write, as in update(ids, reward=...)")
        history = self.history
        self.alignment.require_same_history(ids)
        given = as_ids(ids).reshape(()) if np.isscalar(ids) else as_ids(ids)
        real = given != -1
        wanted, columns, rows = given[real], self.columns, {}
        self.ring.require_issued(wanted)
        for name, values in fields.items():
            if isinstance(columns.get(name), Label):
                raise InputError(f"{name!r} is a label; change it with label(ids, {name}=...)")
            if name not in columns or not columns[name].updatable:
                raise InputError(
                    f"{name!r} cannot be updated; only {', '.join(self.field_versions)} can. "
                    "annotate adds a new field"
                )
            picked = pick_rows(name, values, real, columns[name].specs)
            rows[name] = columns[name].conform(picked, wanted.shape)

        def write() -> int:
            with self.lock:
                self.require_history(history)
                return self.update(wanted, rows)

        return write

    def update(self, ids: Ids, rows: Fields) -> int:
        """Write conformed values to the steps that are still held, and return their number."""
        with self.lock:
            held, columns = ids >= self.first_id, self.columns
            if not held.all():
                ids, rows = ids[held], map_leaves(lambda leaf: leaf[held], rows)
            if len(ids) == 0:
                return 0
            for name, values in rows.items():
                self._before_update(columns[name])
                self.changes.note(name, ids)
                # Before in case of an interrupt, and after in case a signal handler has saved.
                columns[name].updates += 1
                columns[name].write(ids, values)
                columns[name].updates += 1
        return len(ids)

    def clear(self) -> None:
        with self.lock:
            self.ring.clear()
            for name in self._derived:
                self.set_column(name, None)

    @contextmanager
    def warnings_muted(self) -> Iterator[None]:
        """Holds the lock for writes that are no environment's loop, and so get no advice on one."""
        with self.lock:
            before = self.ring.mute_warnings(True)
            try:
                yield
            finally:
                self.ring.mute_warnings(before)

    # Restoring.

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Holds the lock for a block that calls `start_over`, and then `skip_to` and `replay`.

        No steps are better than some of them. So the store is left empty if the block fails, for
        others if this process dies in it, and for a child that is forked during it.
        """
        with self.warnings_muted():
            try:
                self._restoring = True
                self.ring.set_refilling(True)
                yield
            except BaseException:
                self.clear()
                raise
            finally:
                self._restoring = False
                self.ring.set_refilling(False)

    def start_over(self, schema: Schema | None) -> None:
        """Drop everything, and begin a new history from id 0."""
        self.clear()
        self.ring.reset()
        self.is_copy = False
        if self._files:
            self._laid_out = None  # new files, since a forked process may be reading these
        if (schema := schema or self._schema) is not None:
            self.define(schema)

    def skip_to(self, first_id: int, next_serial: int) -> None:
        """Evict every step, and set the numbers of the next step and episode."""
        self.ring.skip_to(first_id, next_serial)

    def replay(
        self, steps: Steps, next_known: np.ndarray, stream_codes: Ids, serials: Ids, times: Ids
    ) -> None:
        """Add saved steps, each with its own episode and time, even if the store is sealed."""
        self.ring.replay(*steps, next_known, stream_codes, serials, times)

    def after_fork(self) -> None:
        """Make a child's copy usable: no thread of the parent's can release it or its limit."""
        self.ring.after_fork()
        self.limiter.lift()
        self.is_copy = True
        if self._restoring:
            self._restoring = False
            self.clear()
        if self.storage.folder is not None:
            # It maps its parent's files but has its own counters, so cannot follow their changes.
            self._inherited = True
            self.ring.disown_if(self._moved if self.sealed else np.ones(1, bool))

    def _annotation_bytes(self) -> int:
        return sum(column.step_bytes for column in self.annotations.values())

    def _before_update(self, column: Column) -> None:
        if self._inherited:
            raise InputError(
                "a buffer with directory= cannot be updated in a forked process, since its files "
                "are its parent's; give it shared=True"
            )
        if self._files:
            self._updated[0], self._updated = True, flag_for_forks()
        if self._files and self.storage.moves_on_update(column.specs):
            self._moved[0], self._moved = True, flag_for_forks()

    def _updates_elsewhere(self) -> int:
        return 0

    def _set_schema(self, schema: Schema | None) -> None:
        self._schema = schema
        self._ring_columns = ring_columns(self.ring, schema, self.streams, self.cameras)
        self._set_derived(self._derived)

    def _set_derived(self, columns: dict[str, Column]) -> None:
        """Set the columns outside the ring: the annotations and the labels."""
        self._derived: dict[str, Column] = columns
        self._labels = {name: c for name, c in columns.items() if isinstance(c, Label)}
        self._annotations = {name: c for name, c in columns.items() if name not in self._labels}
        self._readers: dict[tuple[tuple[str, ...], bool], Reader] = {}
        self.ring.version = self.version = self.version + 1

    def _undefine(self) -> None:
        self.ring.define([], 0, (), (), {"": ()}, _NO_CODEC, _NO_FILES)  # declines every write
        self._files, self._laid_out = [], None
        self._set_schema(None)

    def _ring_files(self) -> Sequence[int]:
        folder = self.storage.folder
        if self._inherited:  # its parent's updates no longer reach it
            self._inherited, self._updated = False, flag_for_forks()
        self._files = [ScratchFile(folder, role) for role in FILE_ROLES] if folder else []
        return [file.descriptor for file in self._files] or _NO_FILES

    def _lay_out(self, schema: Schema) -> None:
        plan, numbers = self.storage.plan(schema), schema.numbers
        if self._files:  # the old files' space may be needed for the new ones
            self._undefine()
        self.require_room(schema)
        self._laid_out = None  # until the ring and the schema agree again
        try:
            self.ring.define(
                [leaf.description() for leaf in plan],
                len(leaves(schema.obs)),
                numbers.pop("obs"),
                numbers.pop("action"),
                numbers,
                lz4_functions() if self.storage.compress else _NO_CODEC,
                self._ring_files(),
            )
        except (OutOfMemoryError, FileAccessError) as error:
            self._undefine()
            raise self.storage.no_room(self.capacity, schema, str(error)) from None


_STORES: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()


@contextmanager
def locks_released() -> Iterator[None]:
    """Lets go of every store that this thread has locked, as it may have in a signal handler."""
    with ExitStack() as stack:
        for reference in _STORES.valuerefs():
            while (store := reference()) and store.locked_here:
                store.ring.__exit__(None, None, None)
                stack.callback(store.ring.__enter__)
        yield
