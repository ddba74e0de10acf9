"""Sound Tianshou buffers, to be damaged."""

import functools

import numpy as np
from formats.rings import ring

from fuzz import datasets


def prepare(rng, folder):
    return datasets.prepare(rng, folder, seeds())


@functools.cache
def seeds():
    old = ring(10, 13, cursor="_index", without=["terminated", "truncated"])
    old["_meta"]["info"]["TimeLimit.truncated"] = np.arange(10) == 7
    filmed = ring(5, 7, 3, without=["obs_next"]) | {"@stack_num": 4}
    filmed["_meta"]["obs"] = {"a": np.ones((10, 8, 8, 3), np.uint8), "b": np.ones((10, 2))}
    return [({"a.hdf5": own}, {}) for own in (ring(10, 6), ring(5, 2, 0, 7), old, filmed)]
