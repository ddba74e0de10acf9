"""The random generators of samplers and mixes."""

import os
import weakref

import numpy as np

from replaybank._native import Random


class Rng:
    """A random generator. Unless it was seeded, a forked child gets a new one."""

    def __init__(self, seed: np.random.SeedSequence, seeded: bool = True) -> None:
        self.random, self.seeded = random_from(seed), seeded
        if not seeded:
            _UNSEEDED.add(self)

    def reseed(self, seed: np.random.SeedSequence) -> None:
        self.random, self.seeded = random_from(seed), True

    def restore(self, state: list[int]) -> None:
        self.random, self.seeded = Random(state), True


def random_from(seed: np.random.SeedSequence) -> Random:
    return Random(seed.generate_state(4, np.uint64).tolist())


_UNSEEDED: weakref.WeakSet[Rng] = weakref.WeakSet()


def _renew_unseeded() -> None:
    for rng in _UNSEEDED:
        if not rng.seeded:
            rng.random = random_from(np.random.SeedSequence())


os.register_at_fork(after_in_child=_renew_unseeded)
