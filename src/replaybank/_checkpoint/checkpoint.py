"""Saves and restores a Buffer, a Sampler, a Mix or a DeviceReplay, with all beneath it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from replaybank._arguments import instance_of
from replaybank._checkpoint import folder as folders
from replaybank._checkpoint import sampling_state
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.layout import DEVICE_REPLAY, MANIFEST, validating
from replaybank._checkpoint.reader import BufferReader
from replaybank._checkpoint.sampling_state import priority_column
from replaybank._checkpoint.writer import BufferWriter, Masses
from replaybank._device.face import OnDevice, device_store_of
from replaybank._errors import FormatError, InputError, InputTypeError
from replaybank._paths import as_path
from replaybank._process import signals_deferred
from replaybank._sampling.mix import Mix, mixer_of
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.cameras import Cameras, Lazy
from replaybank._store.store import Store, locks_released

Target: TypeAlias = Buffer | Sampler | Mix | OnDevice
_KINDS = "Buffer or Sampler or Mix or DeviceReplay"


def save(target: Target, path: str | os.PathLike[str]) -> None:
    """Save steps, open episodes, annotations, labels, priorities and generators to a folder.

    The save is atomic: whatever happens, the folder holds the previous checkpoint or this one.
    Steps that this buffer already saved there, or restored from there, are not written again,
    except to merge small parts. Other threads can go on adding steps meanwhile, and a signal
    handler can call it at any moment. A DeviceReplay is written whole, and its `add` waits.
    """
    instance_of("target", target, Buffer, Sampler, Mix, OnDevice, wanted=_KINDS)
    with folders.writing(as_path("path", path)) as folder:
        write_to(target, folder)


def restore(target: Target, path: str | os.PathLike[str]) -> None:
    """Replace the contents of `target`, built as it was when saved, with the checkpoint's.

    The next batches then equal those of an uninterrupted run. Every file is checked first, and if
    any is damaged or the target does not match, the target is unchanged.
    """
    instance_of("target", target, Buffer, Sampler, Mix, OnDevice, wanted=_KINDS)
    with folders.reading(as_path("path", path)) as folder:
        read_from(target, folder)


def open_saved(
    path: Path,
    like: Any,
    capacity: int | None,
    options: dict[str, Any],
    reopen: Callable[[Any, dict[str, Any]], Cameras],
) -> tuple[Buffer, int]:
    """A checkpoint's buffer at any capacity, with its episodes cut, and how many steps it had.

    Ids are kept, and so is how the steps were stored, unless `options` say otherwise. For a lazy
    buffer, `reopen` gives the cameras from what the checkpoint says of its dataset and of them.
    """
    with folders.reading(path) as folder:
        if DEVICE_REPLAY in (content := folder.manifest()):
            raise FormatError("it holds a DeviceReplay; build that, restore it, and use to_buffer")
        with validating(MANIFEST):
            entry, *others = content["buffers"]
        if others:
            raise FormatError("it holds a Mix of several buffers; build that Mix and restore it")
        reader = BufferReader(folder, entry)
        steps = reader.next_id - reader.first_id
        options = {"frame_stack": reader.frame_stack, "compress": reader.compress, **options}
        if reader.cameras:
            like = Lazy(reopen(reader.dataset, reader.cameras), like)
        buffer = Buffer(capacity or max(steps, 1), like=like, **options)
        store = store_of(buffer)
        reader.require_same_fields(store, "like")
        with store.restoring():
            reader.fill(store, max(reader.first_id, reader.next_id - store.capacity))
    buffer.cut()
    return buffer, steps


def write_to(target: Target, folder: Folder) -> None:
    if isinstance(target, OnDevice):
        from replaybank._checkpoint import device

        return device.write_to(device_store_of(target), folder)
    graph = _Graph(target)
    with ExitStack() as stack:
        if len(graph.stores) > 1 and any(store.locked_here for store in graph.stores):
            with locks_released():  # a signal handler has one, but they must be taken in order
                stack.enter_context(graph.locked())
        _write(graph, folder)


def _write(graph: "_Graph", folder: Folder) -> None:
    writers = [BufferWriter(store, folder, graph.priorities(store)) for store in graph.stores]
    for writer in writers:
        writer.catch_up()
    with folder.postponing(), graph.locked():
        content = {
            "structure": graph.structure,
            "buffers": [writer.finish() for writer in writers],
            "samplers": [sampling_state.sampler_entry(source) for source in graph.sources],
            "mix": graph.mixer and sampling_state.mix_entry(graph.mixer),
        }
    folder.publish(content, {part for writer in writers for part in writer.parts()})
    for writer in writers:
        writer.note_saved()


def read_from(target: Target, folder: Folder) -> None:
    if isinstance(target, OnDevice):
        from replaybank._checkpoint import device

        return device.read_from(device_store_of(target), folder)
    graph = _Graph(target)
    content = folder.manifest()
    try:
        readers = _matching_readers(graph, folder, content)
        restorers = _prepare_sampling(graph, readers, content)
    except InputError as error:
        raise InputError(f"cannot restore from {folder.path}: {error}") from None
    for reader in readers:
        reader.check(reader.first_id)
    with signals_deferred(), graph.locked(restoring=True):
        for store, reader in zip(graph.stores, readers, strict=True):
            reader.fill(store, reader.first_id)
        for restorer in restorers:
            restorer()


class _Graph:
    """The distinct sources of rows and stores beneath a target, and how they are joined."""

    def __init__(self, target: Buffer | Sampler | Mix) -> None:
        self.mixer = mixer_of(target) if isinstance(target, Mix) else None
        members = dict(target.samplers) if isinstance(target, Mix) else {"": target}
        for name, member in members.items():
            if not isinstance(member, Buffer | Sampler):
                raise InputTypeError(
                    f"the source {name!r} is a {type(member).__name__}, which has a save and a "
                    "restore of its own; save this Mix's sources one by one"
                )
        named = {name: source_of(m) for name, m in members.items() if isinstance(m, Sampler)}
        self.sources = list(dict.fromkeys(named.values()))
        stores = [store_of(target)] if isinstance(target, Buffer) else []
        self.stores = list(dict.fromkeys(stores or (source.store for source in self.sources)))
        self._names = {part: name for name, s in named.items() for part in (s, s.store) if name}
        kinds = (Buffer, Sampler, Mix)
        self.structure = {
            "kind": next(kind.__name__ for kind in kinds if isinstance(target, kind)),
            "sources": list(members) if self.mixer else None,
            "sampler_of_source": [self.sources.index(source) for source in named.values()],
            "buffer_of_sampler": [self.stores.index(source.store) for source in self.sources],
        }

    def priorities(self, store: Store) -> dict[str, Masses]:
        return {
            priority_column(number): source.masses
            for number, source in enumerate(self.sources)
            if source.store is store and source.prioritized
        }

    def name(self, part: Any) -> str:
        """What a message calls a source or a store."""
        return f"the source {self._names[part]!r}" if part in self._names else "the target"

    @contextmanager
    def locked(self, restoring: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for store in sorted(self.stores, key=lambda store: store.lock_order):
                stack.enter_context(store.restoring() if restoring else store.lock)
            yield


def _matching_readers(graph: _Graph, folder: Folder, content: dict[str, Any]) -> list[BufferReader]:
    with validating(MANIFEST):
        saved = {name: content["structure"][name] for name in graph.structure}
    for name, here in graph.structure.items():
        if saved[name] != here:
            raise InputError(f"{name} is {saved[name]} in the checkpoint, but {here} in the target")
    with validating(MANIFEST):
        pairs = list(zip(graph.stores, content["buffers"], strict=True))
    readers = [BufferReader(folder, entry) for _, entry in pairs]
    for store, reader in zip(graph.stores, readers, strict=True):
        if reader.capacity != store.capacity:
            raise InputError(
                f"capacity is {reader.capacity:,} in the checkpoint, but {store.capacity:,} in "
                f"{graph.name(store)}; load(path, capacity=...) opens a buffer at any size"
            )
        reader.require_same_fields(store, graph.name(store))
        if not store.started and (schema := reader.served_schema(store)):
            store.require_room(schema)
    return readers


def _prepare_sampling(
    graph: _Graph, readers: list[BufferReader], content: dict[str, Any]
) -> list[Callable[[], None]]:
    """Check the entries of the samplers and the mix, and return the functions that restore them."""
    with validating(MANIFEST):
        pairs, mix = list(zip(graph.sources, content["samplers"], strict=True)), content["mix"]
    restorers = []
    for number, (source, entry) in enumerate(pairs):
        reader, column = readers[graph.stores.index(source.store)], priority_column(number)
        restorers.append(
            sampling_state.prepare_sampler(source, entry, reader, column, graph.name(source))
        )
    return [*restorers, sampling_state.prepare_mix(graph.mixer, mix)] if graph.mixer else restorers
