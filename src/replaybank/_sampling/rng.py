"""The random generators of samplers and mixes."""

import numpy as np

from replaybank._native import Random
from replaybank._process import mend_after_fork


class Rng:
    """A random generator. Unless it was seeded, a forked child gets a new one."""

    def __init__(self, seed: np.random.SeedSequence, seeded: bool = True) -> None:
        self.random, self.seeded = random_from(seed), seeded
        if not seeded:
            mend_after_fork(self)

    def after_fork(self) -> None:
        if not self.seeded:
            self.random = random_from(np.random.SeedSequence())

    def reseed(self, seed: np.random.SeedSequence) -> None:
        self.random, self.seeded = random_from(seed), True

    def restore(self, state: list[int]) -> None:
        self.random, self.seeded = Random(state), True


def random_from(seed: np.random.SeedSequence) -> Random:
    return Random(seed.generate_state(4, np.uint64).tolist())
