"""The random generators of samplers and mixes."""

import hashlib
import struct
from typing import TypeAlias, cast

import numpy as np

from replaybank._native import Random
from replaybank._process import mend_after_fork

Key: TypeAlias = tuple[int | str, ...]


class Rng:
    """A random generator. Unless it was seeded, a forked child gets a new one.

    `seed` is the one that the user gave, or 0. It orders numbered epochs, so reseeding keeps it.
    """

    def __init__(self, seed: np.random.SeedSequence, seeded: bool = True) -> None:
        self.random, self.seeded = random_from(seed), seeded
        self.seed = cast(int, seed.entropy) if seeded else 0
        self.orders_epochs = False  # whether `seed` has been used so, and belongs in checkpoints
        if not seeded:
            mend_after_fork(self)

    def after_fork(self) -> None:
        if not self.seeded:
            self.random = random_from(np.random.SeedSequence())

    def epoch_seed(self) -> int:
        self.orders_epochs = True
        return self.seed

    def reseed(self, seed: np.random.SeedSequence) -> None:
        self.random, self.seeded = random_from(seed), True

    def restore(self, state: list[int]) -> None:
        self.random, self.seeded = Random(state), True


def random_from(seed: np.random.SeedSequence) -> Random:
    return Random(seed.generate_state(4, np.uint64).tolist())


def keyed_random(key: Key) -> Random:
    """The generator that a key stands for."""
    # A SeedSequence would take longer than a small batch does.
    digest = hashlib.blake2s(repr(key).encode()).digest()
    return Random(list(struct.unpack("<4Q", digest)))
