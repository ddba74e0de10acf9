"""Saves and restores a Buffer, a Sampler or a Mix, with everything beneath it."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from replaybank._arguments import instance_of
from replaybank._checkpoint import folder as folders
from replaybank._checkpoint import sampling_state
from replaybank._checkpoint.buffer_reader import BufferReader, making_sense_of
from replaybank._checkpoint.buffer_writer import BufferWriter
from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.manifest import MANIFEST
from replaybank._checkpoint.sampling_state import Change, priority_column
from replaybank._errors import InputError, InputTypeError
from replaybank._paths import as_path
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._store.buffer import Buffer
from replaybank._store.store import Store

Target: TypeAlias = Buffer | Sampler | Mix


def save(target: Target, path: str | os.PathLike[str]) -> None:
    """Save steps, open episodes, annotations, priorities and generators to the folder `path`.

    The save is atomic: whatever happens, the folder holds the previous checkpoint or this one.
    Steps that this buffer already saved there, or restored from there, are not written again.
    Other threads can go on adding steps meanwhile.
    """
    instance_of("target", target, Buffer, Sampler, Mix)
    with folders.writing(as_path("path", path)) as folder:
        write_to(target, folder)


def restore(target: Target, path: str | os.PathLike[str]) -> None:
    """Replace the contents of `target`, built as it was when saved, with the checkpoint's.

    The next batches then equal those of an uninterrupted run. Every file is checked first, and if
    any is damaged or the target does not match, the target is unchanged.
    """
    instance_of("target", target, Buffer, Sampler, Mix)
    with folders.reading(as_path("path", path)) as folder:
        read_from(target, folder)


def write_to(target: Target, folder: Folder) -> None:
    graph = _Graph(target)
    writers = [BufferWriter(store, folder, graph.priorities(store)) for store in graph.stores]
    for writer in writers:
        writer.catch_up()
    with folder.postponing(), graph.locked():
        content = {
            "structure": graph.structure,
            "buffers": [writer.finish() for writer in writers],
            "samplers": [sampling_state.describe_sampler(own) for own in graph.samplers],
            "mix": sampling_state.describe_mix(target) if isinstance(target, Mix) else None,
        }
    folder.publish(content, {part for writer in writers for part in writer.parts()})
    for writer in writers:
        writer.remember()


def read_from(target: Target, folder: Folder) -> None:
    graph = _Graph(target)
    content = folder.manifest()
    try:
        readers = _matching_readers(graph, folder, content)
        changes = _sampling_changes(graph, readers, content)
    except InputError as error:
        raise InputError(f"cannot restore from {folder.path}: {error}") from None
    for reader in readers:
        reader.check(reader.first_id)
    with graph.locked(), _emptied_on_failure(graph.stores):
        for store, reader in zip(graph.stores, readers, strict=True):
            reader.fill(store, reader.first_id)
            reader.remember(store)
        for change in changes:
            change()


class _Graph:
    """The distinct samplers and stores beneath a target, and how they are joined."""

    def __init__(self, target: Target) -> None:
        sources = dict(target.samplers) if isinstance(target, Mix) else {"": target}
        for name, source in sources.items():
            if not isinstance(source, Buffer | Sampler):
                raise InputTypeError(
                    f"the source {name!r} is a {type(source).__name__}, which has a save and a "
                    "restore of its own; save this Mix's sources one by one"
                )
        self.samplers: list[Any] = list(
            {own: None for own in sources.values() if isinstance(own, Sampler)}
        )
        self.stores: list[Store] = list({own._store: None for own in sources.values()})
        self._names = {source: name for name, source in sources.items()}
        self.mix = target if isinstance(target, Mix) else None
        self.structure = {
            "kind": next(
                kind.__name__ for kind in (Buffer, Sampler, Mix) if isinstance(target, kind)
            ),
            "sources": list(sources) if isinstance(target, Mix) else None,
            "sampler_of_source": [
                self.samplers.index(own) for own in sources.values() if self.samplers
            ],
            "buffer_of_sampler": [self.stores.index(own._store) for own in self.samplers],
        }

    def priorities(self, store: Store) -> dict[str, Any]:
        return {
            priority_column(number): functools.partial(sampling_state.read_priorities, sampler)
            for number, sampler in enumerate(self.samplers)
            if sampler._store is store and sampler._prioritized
        }

    def whose(self, store: Store) -> str:
        return self.name(next(source for source in self._names if source._store is store))

    def name(self, source: Any) -> str:
        return f"the source {self._names[source]!r}" if self._names[source] else "the target"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for store in sorted(self.stores, key=lambda own: own.lock_order):
                stack.enter_context(store.ring)
            yield


def _matching_readers(graph: _Graph, folder: Folder, content: dict[str, Any]) -> list[BufferReader]:
    with making_sense_of(MANIFEST):
        saved = {name: content["structure"][name] for name in graph.structure}
    for name, own in graph.structure.items():
        if saved[name] != own:
            raise InputError(f"{name} is {saved[name]} in the checkpoint, but {own} in the target")
    with making_sense_of(MANIFEST):
        pairs = list(zip(graph.stores, content["buffers"], strict=True))
    readers = [BufferReader(folder, entry) for _, entry in pairs]
    for store, reader in zip(graph.stores, readers, strict=True):
        if reader.capacity != store.capacity:
            raise InputError(
                f"capacity is {reader.capacity:,} in the checkpoint, but {store.capacity:,} in "
                f"{graph.whose(store)}; load(path, capacity=...) opens a buffer at any size"
            )
        reader.require_same_fields(store, graph.whose(store))
        if reader.schema is not None and not store.started:
            store.require_room(store.storage.plan(reader.schema))
    return readers


def _sampling_changes(
    graph: _Graph, readers: list[BufferReader], content: dict[str, Any]
) -> list[Change]:
    with making_sense_of(MANIFEST):
        pairs, mix = list(zip(graph.samplers, content["samplers"], strict=True)), content["mix"]
    changes = [
        sampling_state.sampler_change(
            sampler,
            entry,
            readers[graph.stores.index(sampler._store)],
            priority_column(number),
            graph.name(sampler),
        )
        for number, (sampler, entry) in enumerate(pairs)
    ]
    return changes if graph.mix is None else [*changes, sampling_state.mix_change(graph.mix, mix)]


@contextmanager
def _emptied_on_failure(stores: list[Store]) -> Iterator[None]:
    """After an interrupt or a lack of memory, no steps are better than some of them."""
    try:
        yield
    except BaseException:
        for store in stores:
            store.clear()
        raise
