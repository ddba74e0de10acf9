"""How a Buffer, a Sampler and a Mix are pickled, and checkpoints as dicts of bytes.

A private buffer travels as a checkpoint in memory, and a shared one as a handle. Users' pickles
name the functions here that rebuild them, so those keep their names and arguments for ever.
"""

import pickle
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from replaybank._casting import Ids
from replaybank._checkpoint import sampling_state
from replaybank._checkpoint.checkpoint import Target, read_from, write_to
from replaybank._checkpoint.folder import MemoryFolder
from replaybank._errors import FileAccessError
from replaybank._sampling.mix import Mix, mixer_of
from replaybank._sampling.rng import Rng
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._sampling.views import View
from replaybank._store.buffer import Buffer, buffer_over, store_of
from replaybank._store.cameras import Lazy

_Reduced = tuple[Any, tuple[Any, ...]]


def to_files(target: Target) -> dict[str, bytes]:
    """A checkpoint, for frameworks that insist on pickling what they are given."""
    folder = MemoryFolder({})
    write_to(target, folder)
    return folder.files


def from_files(target: Target, files: dict[str, bytes]) -> None:
    read_from(target, MemoryFolder(files))


def options_of(buffer: Buffer) -> dict[str, Any]:
    """The arguments for an empty buffer that can take this one's checkpoint."""
    store = store_of(buffer)
    lazy = {"like": Lazy(store.cameras, None)} if store.cameras else {}
    return {"capacity": buffer.capacity, **store.storage.options, **lazy}


def reduce_buffer(buffer: Buffer) -> _Reduced:
    store, is_for_child = store_of(buffer), get_spawning_popen() is not None
    if not store.storage.shared:
        return receive_buffer if is_for_child else unpickle_buffer, _contents(buffer)
    if store.is_saved_in_pickles and not is_for_child:
        return attach_or_unpickle, (pickle.dumps(store), _contents(buffer))
    return buffer_over, (store,)


def _contents(buffer: Buffer) -> tuple[dict[str, Any], dict[str, bytes], bool]:
    return options_of(buffer), to_files(buffer), store_of(buffer).sealed


def attach_or_unpickle(handle: bytes, contents: tuple[Any, ...]) -> Buffer:
    """A shared buffer if it still lives, and otherwise a private one with the steps it had."""
    try:
        return buffer_over(pickle.loads(handle))
    except FileAccessError:
        return unpickle_buffer(*contents)


def copy_buffer(buffer: Buffer) -> Buffer:
    return unpickle_buffer(*_contents(buffer))


def unpickle_buffer(options: dict[str, Any], files: dict[str, bytes], sealed: bool) -> Buffer:
    buffer = Buffer(**options)
    from_files(buffer, files)
    store = store_of(buffer)
    store.sealed, store.like = sealed, store.schema
    return buffer


def receive_buffer(*contents: Any) -> Buffer:
    """A starting process's copy of its parent's buffer."""
    buffer = unpickle_buffer(*contents)
    store_of(buffer).is_copy = True
    return buffer


attach_buffer = buffer_over  # its name in the first release's pickles


def reduce_sampler(sampler: Sampler) -> _Reduced:
    """A sampler's pickle. It has no generator unless it was seeded, so that copies differ."""
    source, priorities = source_of(sampler), None
    with source.store.lock:
        generator, highest = source.state()
        if source.prioritized:
            ids = source.store.held_ids()
            priorities = (source.store.history, ids, source.masses(ids), highest)
    arguments, options = (sampler.buffer, *source.built_with), source.options._asdict()
    options["seed"] = source.rng.seed or None  # of numbered epochs
    return unpickle_sampler, (
        arguments,
        options,
        generator if source.rng.seeded else None,
        priorities,
        (source.view, source.beta),
    )


def unpickle_sampler(
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    generator: list[int] | None,
    priorities: tuple[int, Ids, np.ndarray, float] | None,
    assigned: tuple[View, float | None] | None = None,
) -> Sampler:
    sampler = Sampler(*arguments, **options)
    source = source_of(sampler)
    if assigned is not None:
        source.take_on(*assigned)
    if generator is not None:
        source.rng.restore(generator)
    if priorities is not None:
        (history, ids, masses, highest), store = priorities, source.store
        with store.lock:
            held = (ids >= store.first_id) & (ids < store.next_id)
            # After a restore, a shared buffer's ids stand for other steps.
            if store.history == history or not store.storage.shared:
                source.set_masses(ids[held], masses[held], score_others=True)
            source.set_highest(highest)
    return sampler


def reduce_mix(mix: Mix) -> _Reduced:
    mixer = mixer_of(mix)
    state = sampling_state.mix_entry(mixer) | sampling_state.seed_entry(mixer.rng)
    return unpickle_mix, (dict(mix.samplers), state, mixer.rng.seeded)


def unpickle_mix(samplers: dict[str, Any], state: dict[str, Any], seeded: bool) -> Mix:
    mix = Mix(samplers)
    mixer = mixer_of(mix)
    sampling_state.prepare_mix(mixer, state)()
    if not seeded:
        mixer.rng = Rng(np.random.SeedSequence(), seeded=False)
    return mix
