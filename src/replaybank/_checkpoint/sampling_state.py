"""The settings and state of samplers and mixes, as a manifest holds them."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np

from replaybank._casting import FLOAT32, Ids
from replaybank._checkpoint.layout import MANIFEST, checked, count, validating
from replaybank._checkpoint.reader import BufferReader
from replaybank._checkpoint.saved_chunks import Chunk
from replaybank._errors import InputError
from replaybank._sampling.filters import Among
from replaybank._sampling.mixer import Mixer, MixState
from replaybank._sampling.rewards import checked_reward
from replaybank._sampling.rng import Rng
from replaybank._sampling.selectors import Selector
from replaybank._sampling.source import SourceState
from replaybank._sampling.store_source import StoreSource, default_selector
from replaybank._sampling.views import Transition, View
from replaybank._store.schema import Spec

_Settings: TypeAlias = dict[str, tuple[Any, Any]]

_LARGEST = float(np.finfo(FLOAT32).max)
# The first release wants these even at their defaults, and refuses any other.
_FIRST_OPTIONS = {
    "Prioritized": ("alpha", "beta", "epsilon", "weights", "initial"),
    "Initial": ("within",),
    "Transition": ("n_step", "gamma", "next_action", "one_step", "require_next"),
    "Sequence": ("burn_in", "pad", "stride", "obs_steps"),
    "Hindsight": ("strategy", "goals", "terminated", "achieved", "desired"),
}


def priority_column(sampler_number: int) -> str:
    return f"_priorities_{sampler_number}"  # no field's name starts with an underscore


def sampler_entry(source: StoreSource) -> dict[str, Any]:
    generator, highest = source.state()
    settings, built = map(_to_save, _stages(source))
    entry = {"settings": settings, "generator": _as_text(generator), "highest_mass": highest}
    if built != settings:
        entry["built_with"] = built
    return entry | (seed_entry(source.rng) if source.rng.orders_epochs else {})


def prepare_sampler(
    source: StoreSource, entry: dict[str, Any], reader: BufferReader, column: str, whose: str
) -> Callable[[], None]:
    """Check a sampler's entry and priorities, and return the function that restores them."""
    with validating(MANIFEST):
        saved = dict(entry["settings"])
        built = dict(entry.get("built_with", saved))
        highest = _number(entry["highest_mass"] or 0, least=0)
        state = SourceState(_from_text(entry["generator"]), highest)
        load_seed = _prepare_seed(source.rng, entry)
    stages = _stages(source)
    differences = [_difference(there, here) for there in (saved, built) for here in stages]
    if all(differences):
        raise InputError(f"{differences[-1]} in {whose}")
    view, beta = source.view, source.beta
    if differences[0]:  # a view or beta has been assigned, here or there
        with validating(MANIFEST):
            view = _saved_view(saved, source)
            beta = None if beta is None else _number(saved["select.beta"], least=0)
    chunks = reader.chunks if source.prioritized else []
    for chunk in chunks:
        _priorities(reader, chunk, column)

    def restore() -> None:
        for chunk in chunks:
            source.set_masses(*_priorities(reader, chunk, column))
        source.load_state(state)
        source.take_on(view, beta)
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


def _stages(source: StoreSource) -> tuple[_Settings, _Settings]:
    """Its settings now, and as it was built."""
    select, view = source.built_with
    built = _settings(source, select or default_selector(view), view)
    return _settings(source, source.select, source.view), built


def _to_save(settings: _Settings) -> dict[str, Any]:
    saved = {}
    for name, (value, default) in settings.items():
        role, _, option = name.partition(".")
        if value != default or not option or option in _FIRST_OPTIONS.get(settings[role][0], ()):
            saved[name] = value
    return saved


def _difference(saved: dict[str, Any], settings: _Settings) -> str | None:
    for name in {**saved, **settings}:
        here, default = settings.get(name, (None, None))
        # An option that is newer than the checkpoint was in effect at its default.
        if (there := saved.get(name, default)) != here:
            return f"{name} is {there} in the checkpoint, but {here}"
    return None


def _saved_view(saved: dict[str, Any], source: StoreSource) -> View:
    """The view that a checkpoint describes. What JSON cannot hold is the source's own."""
    options = {
        name.removeprefix("view."): _frozen(value)
        for name, value in saved.items()
        if name.startswith("view.")
    }
    own: Any
    for own in (source.view, source.built_with[1]):
        if _kind(own) == saved["view"]:
            functions = {name: value for name, value in vars(own).items() if callable(value)}
            return cast(View, type(own)(**options | functions))
    kinds: dict[str, Any] = {kind.__name__: kind for kind in View.__subclasses__()}
    return cast(View, kinds[saved["view"]](**options))


def _kind(part: Any) -> str | None:
    return "Transition" if isinstance(part, Transition) else part and type(part).__name__


def _settings(source: StoreSource, select: Selector, view: View) -> _Settings:
    """Each setting's value and default, as JSON gives them back."""
    options = source.options
    settings: _Settings = {
        "reward": (checked_reward(options.reward), None),
        "fields": (None if options.fields is None else sorted(options.fields), None),
    }
    if options.where:
        described: list[Any] = [
            {part.name: list(part.values)} if isinstance(part, Among) else repr(part)
            for part in options.where
        ]
        settings["where"] = (sorted(described, key=repr), None)
    parts: dict[str, Any] = {"select": select, "view": view, "hindsight": options.hindsight}
    for role, part in parts.items():
        settings[role] = (_kind(part), None)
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


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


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
