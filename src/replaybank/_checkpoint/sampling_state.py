"""The settings and state of samplers and mixes, as a manifest holds them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._casting import FLOAT32, Ids
from replaybank._checkpoint.layout import MANIFEST, checked, count, validating
from replaybank._checkpoint.reader import BufferReader
from replaybank._checkpoint.saved_chunks import Chunk
from replaybank._errors import InputError
from replaybank._sampling.filters import Among
from replaybank._sampling.mix import Mixer, MixState
from replaybank._sampling.rewards import checked_reward
from replaybank._sampling.rng import Rng
from replaybank._sampling.source import SourceState
from replaybank._sampling.store_source import StoreSource
from replaybank._sampling.views import Transition
from replaybank._store.schema import Spec

_LARGEST = float(np.finfo(FLOAT32).max)


def priority_column(sampler_number: int) -> str:
    return f"_priorities_{sampler_number}"  # no field's name starts with an underscore


def sampler_entry(source: StoreSource) -> dict[str, Any]:
    generator, highest = source.state()
    settings = {name: value for name, (value, _) in _settings(source).items()}
    entry = {"settings": settings, "generator": _as_text(generator), "highest_mass": highest}
    return entry | (seed_entry(source.rng) if source.rng.orders_epochs else {})


def prepare_sampler(
    source: StoreSource, entry: dict[str, Any], reader: BufferReader, column: str, whose: str
) -> Callable[[], None]:
    """Check a sampler's entry and priorities, and return the function that restores them."""
    with validating(MANIFEST):
        saved = dict(entry["settings"])
        highest = _number(entry["highest_mass"] or 0, least=0)
        state = SourceState(_from_text(entry["generator"]), highest)
        load_seed = _prepare_seed(source.rng, entry)
    settings = _settings(source)
    for name in {**saved, **settings}:
        here, default = settings.get(name, (None, None))
        # An option that is newer than the checkpoint was in effect at its default.
        if (there := saved.get(name, default)) != here:
            raise InputError(f"{name} is {there} in the checkpoint, but {here} in {whose}")
    chunks = reader.chunks if source.prioritized else []
    for chunk in chunks:
        _priorities(reader, chunk, column)

    def restore() -> None:
        for chunk in chunks:
            source.set_masses(*_priorities(reader, chunk, column))
        source.load_state(state)
        load_seed()

    return restore


def mix_entry(mixer: Mixer) -> dict[str, Any]:
    generator, weights, owed = mixer.state()
    shares = None if weights is None else {"weights": weights, "owed": owed}
    entry = {"shares": shares, "generator": _as_text(generator)}
    return entry | (seed_entry(mixer.rng) if mixer.rng.orders_epochs else {})


def prepare_mix(mixer: Mixer, entry: dict[str, Any]) -> Callable[[], None]:
    """Check a mix's entry, and return the function that restores it."""
    with validating(MANIFEST):
        generator, shares = _from_text(entry["generator"]), entry["shares"]
        if shares is None:
            state = MixState(generator, None, None)
        else:
            owed = [_number(fraction) for fraction in shares["owed"]]
            state = MixState(generator, list(shares["weights"]), owed)
        load_state, load_seed = mixer.prepare_state(state), _prepare_seed(mixer.rng, entry)

    def restore() -> None:
        load_state()
        load_seed()

    return restore


def seed_entry(rng: Rng) -> dict[str, str]:
    """The seed of numbered epochs, for a sampler's or a mix's entry."""
    return {"epoch_seed": f"{rng.seed:x}"}


def _prepare_seed(rng: Rng, entry: dict[str, Any]) -> Callable[[], None]:
    seed = count(int(entry["epoch_seed"], 16), 2**128) if "epoch_seed" in entry else None

    def restore() -> None:
        if seed is not None:
            rng.seed, rng.orders_epochs = seed, True

    return restore


def _settings(source: StoreSource) -> dict[str, tuple[Any, Any]]:
    """Each setting's value and default, as JSON gives them back."""
    options = source.options
    settings = {
        "reward": (checked_reward(options.reward), None),
        "fields": (None if options.fields is None else sorted(options.fields), None),
    }
    if options.where:
        described: list[Any] = [
            {part.name: list(part.values)} if isinstance(part, Among) else repr(part)
            for part in options.where
        ]
        settings["where"] = (sorted(described, key=repr), None)
    parts: dict[str, Any] = {
        "select": source.select,
        "view": source.view,
        "hindsight": options.hindsight,
    }
    for role, part in parts.items():
        kind = "Transition" if isinstance(part, Transition) else part and type(part).__name__
        settings[role] = (kind, None)
        for field in dataclasses.fields(part) if part else ():
            default = None if field.default is dataclasses.MISSING else field.default
            settings[f"{role}.{field.name}"] = (getattr(part, field.name), default)
    return {name: (_plain(value), _plain(default)) for name, (value, default) in settings.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if callable(value):
        return "a function"  # which cannot be saved, so the program must pass the same one again
    return value.item() if isinstance(value, np.generic) else value


def _priorities(reader: BufferReader, chunk: Chunk, column: str) -> tuple[Ids, np.ndarray]:
    file, arrays = reader.column_arrays(chunk, column)
    with validating(file):
        ids = reader.column_ids(chunk, len(arrays["mass"]))
        found = checked(arrays, "mass", Spec((), FLOAT32), len(ids))
        if not (np.isfinite(found) & (found >= 0)).all():
            raise ValueError("a priority is negative or not finite")
    held = ids >= reader.first_id
    return ids[held], found[held]


def _number(value: Any, least: float = -_LARGEST) -> float:
    if not least <= value <= _LARGEST:
        raise ValueError(f"{value} is out of range")
    return float(value)


def _as_text(generator: list[int]) -> list[str]:
    """A generator's words in hexadecimal, since many JSON readers round large integers."""
    return [f"{word:016x}" for word in generator]


def _from_text(words: list[str]) -> list[int]:
    generator = [count(int(word, 16), 2**64 - 1) for word in words]
    if len(generator) != 4 or not any(generator):
        raise ValueError("a generator's state must be four words, not all zero")
    return generator
