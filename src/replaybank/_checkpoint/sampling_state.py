"""The settings and state of samplers and mixes, as a manifest holds them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._casting import FLOAT32, Ids
from replaybank._checkpoint.buffer_reader import BufferReader, making_sense_of
from replaybank._checkpoint.chunks import checked
from replaybank._checkpoint.ledger import Chunk
from replaybank._checkpoint.manifest import MANIFEST, count
from replaybank._checkpoint.parts import Arrays
from replaybank._errors import InputError
from replaybank._native import Random, masses, set_masses
from replaybank._sampling.mix import Mix
from replaybank._sampling.rewards import checked_reward
from replaybank._sampling.sampler import Sampler
from replaybank._sampling.shares import Shares
from replaybank._sampling.views import Transition
from replaybank._store.schema import Spec

Change = Callable[[], None]
_LARGEST = float(np.finfo(FLOAT32).max)


def priority_column(sampler_number: int) -> str:
    return f"_priorities_{sampler_number}"  # no field's name starts with an underscore


def read_priorities(sampler: Sampler, ids: Ids) -> Arrays:
    sampler._census()  # admits the newest steps
    return {"mass": masses(sampler._selection, ids)}


def describe_sampler(sampler: Sampler) -> dict[str, Any]:
    return {
        "settings": _settings(sampler),
        "generator": _words(sampler._random),
        "highest_mass": sampler._raise_highest(0.0) if sampler._prioritized else None,
    }


def sampler_change(
    sampler: Sampler, entry: dict[str, Any], reader: BufferReader, column: str, whose: str
) -> Change:
    """Checks the entry and its priorities, and returns the function that restores them."""
    with making_sense_of(MANIFEST):
        saved, random = dict(entry["settings"]), _random_from(entry["generator"])
        highest = _number(entry["highest_mass"] or 0, least=0)
    own = _settings(sampler)
    for name in {**saved, **own}:
        if saved.get(name) != own.get(name):
            raise InputError(
                f"{name} is {saved.get(name)} in the checkpoint, but {own.get(name)} in {whose}"
            )
    weighted = reader.chunks if sampler._prioritized else []
    for chunk in weighted:
        _priorities(reader, chunk, column)

    def change() -> None:
        sampler._random, sampler._seeded = random, True
        for chunk in weighted:
            set_masses(sampler._selection, *_priorities(reader, chunk, column))
        if sampler._prioritized:
            sampler._selection.raise_highest(highest)

    return change


def describe_mix(mix: Mix) -> dict[str, Any]:
    shares = mix._shares
    return {
        "shares": shares and {"weights": list(shares.weights), "owed": list(shares.owed)},
        "generator": _words(mix._random),
    }


def mix_change(mix: Mix, entry: dict[str, Any]) -> Change:
    with making_sense_of(MANIFEST):
        random, shares = _random_from(entry["generator"]), None
        if entry["shares"] is None:
            mix._require_one_distribution()
        else:
            shares = Shares(
                mix.names, dict(zip(mix.names, entry["shares"]["weights"], strict=True))
            )
            shares.owed = [
                _number(owed) for owed, _ in zip(entry["shares"]["owed"], mix.names, strict=True)
            ]

    def change() -> None:
        mix._random, mix._seeded, mix._shares = random, True, shares

    return change


def _settings(sampler: Sampler) -> dict[str, Any]:
    """Functions cannot be saved, so the program must pass the same ones again."""
    goals = sampler._settings.goals
    reward, fields = checked_reward(sampler._options["reward"]), sampler._settings.fields
    settings: dict[str, Any] = {
        "reward": "a function" if callable(reward) else reward,
        "fields": None if fields is None else sorted(fields),
    }
    for role, own in (
        ("select", sampler.select),
        ("view", sampler.view),
        ("hindsight", goals and goals.hindsight),
    ):
        settings[role] = "Transition" if isinstance(own, Transition) else own and type(own).__name__
        for field in dataclasses.fields(own) if own else ():  # type: ignore[arg-type]
            value = getattr(own, field.name)
            value = value.item() if isinstance(value, np.generic) else value
            settings[f"{role}.{field.name}"] = "a function" if callable(value) else value
    return settings


def _priorities(reader: BufferReader, chunk: Chunk, column: str) -> tuple[Ids, np.ndarray]:
    file, arrays = reader.column_arrays(chunk, column)
    with making_sense_of(file):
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


def _words(random: Random) -> list[str]:
    """As text, since many JSON readers round large integers."""
    return [f"{word:016x}" for word in random.state]


def _random_from(words: list[str]) -> Random:
    return Random([count(int(word, 16), 2**64 - 1) for word in words])
