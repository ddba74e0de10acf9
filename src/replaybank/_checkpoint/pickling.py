"""How a Buffer, a Sampler and a Mix reach another process.

A private buffer travels as a checkpoint in memory, and a shared one as a handle. Users' pickles
name the functions here that rebuild them, so none may ever move.
"""

import copyreg
from typing import Any

import numpy as np

from replaybank._casting import Ids
from replaybank._checkpoint import sampling_state
from replaybank._checkpoint.in_memory import options_of, to_files, unpickle_buffer
from replaybank._native import Random, set_masses
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._store.buffer import Buffer
from replaybank._store.store import Store

_Reduced = tuple[Any, tuple[Any, ...]]


def attach_buffer(store: Store) -> Buffer:
    buffer = Buffer.__new__(Buffer)
    buffer._wrap(store)
    return buffer


def unpickle_sampler(
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    generator: list[int] | None,
    priorities: tuple[int, Ids, np.ndarray, float] | None,
) -> Sampler:
    sampler = Sampler(*arguments, **options)
    if generator is not None:
        sampler._random, sampler._seeded = Random(generator), True
    if priorities is not None:
        history, ids, masses, highest = priorities
        with sampler._ring:
            ring = sampler._ring
            held = (ids >= ring.first_id) & (ids < ring.next_id)
            # After a restore, a shared buffer's ids stand for other steps.
            if ring.history == history or not sampler._store.storage.shared:
                sampler._raise_highest(0.0)  # steps that it had not seen come by their own errors
                set_masses(sampler._selection, ids[held], masses[held])
            sampler._raise_highest(highest)
    return sampler


def unpickle_mix(samplers: dict[str, Any], state: dict[str, Any], seeded: bool) -> Mix:
    mix = Mix(samplers)
    sampling_state.mix_change(mix, state)()
    if not seeded:
        mix._start_generator(np.random.SeedSequence(), False)
    return mix


def _copied(buffer: Buffer) -> _Reduced:
    return unpickle_buffer, (options_of(buffer), to_files(buffer), buffer._ring.sealed)


def _reduce_buffer(buffer: Buffer) -> _Reduced:
    return (attach_buffer, (buffer._store,)) if buffer._store.storage.shared else _copied(buffer)


def _deep_copy(buffer: Buffer, _: Any) -> Buffer:
    """Even of a shared buffer, a copy has steps of its own."""
    return unpickle_buffer(*_copied(buffer)[1])


def _reduce_sampler(sampler: Sampler) -> _Reduced:
    """Copies of a sampler with no seed draw differently."""
    priorities = None
    with sampler._ring:
        generator = list(sampler._random.state) if sampler._seeded else None
        if sampler._prioritized:
            ids = sampler._store.ids()
            masses = sampling_state.read_priorities(sampler, ids)["mass"]
            priorities = (sampler._ring.history, ids, masses, sampler._raise_highest(0.0))
    arguments = (sampler.buffer, sampler.select, sampler.view)
    return unpickle_sampler, (arguments, sampler._options, generator, priorities)


def _reduce_mix(mix: Mix) -> _Reduced:
    return unpickle_mix, (dict(mix.samplers), sampling_state.describe_mix(mix), mix._seeded)


copyreg.pickle(Buffer, _reduce_buffer)
copyreg.pickle(Sampler, _reduce_sampler)
copyreg.pickle(Mix, _reduce_mix)
Buffer.__deepcopy__ = _deep_copy  # type: ignore[attr-defined]
