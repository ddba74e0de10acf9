"""The random generators of samplers and mixes."""

import os
import weakref

import numpy as np

from replaybank._native import Random

_UNSEEDED: "weakref.WeakSet[Drawing]" = weakref.WeakSet()


def random_from(seed: np.random.SeedSequence) -> Random:
    return Random(seed.generate_state(4, np.uint64).tolist())


class Drawing:
    """Without a seed, a forked child gets a new generator and does not repeat its parent."""

    def _start_generator(self, seed: np.random.SeedSequence, seeded: bool) -> None:
        self._random, self._seeded = random_from(seed), seeded
        if not seeded:
            _UNSEEDED.add(self)


def _renew_unseeded() -> None:
    for own in _UNSEEDED:
        if not own._seeded:
            own._random = random_from(np.random.SeedSequence())


os.register_at_fork(after_in_child=_renew_unseeded)
