"""Sound RLDS datasets, to be damaged. Most damage is done before the checksums are taken."""

import functools

import numpy as np
from formats.records import Stored, episode, files_of

from fuzz import datasets


def prepare(rng, folder):
    return datasets.prepare(rng, folder, seeds())


@functools.cache
def seeds():
    pixels, depths = np.ones((3, 8, 8, 3), np.uint8), np.ones((3, 8, 8, 1), np.float32)
    cameras = {"a": Stored(pixels, "jpeg"), "depth": Stored(depths, "png"), "b": depths}
    tensors = {"a": Stored(pixels, "zlib"), "b": Stored(np.ones((3, 2)), "bytes")}
    numbers = {"a": np.arange(-9, 21).reshape(3, 10), "instruction": np.int32([[104, 105, 0]] * 3)}
    kinds = (
        {},
        {"observation": cameras, "language_instruction": ["lift"] * 3, "discount": np.ones(3)},
        {"observation": tensors, "action": {"move": np.ones((3, 4)), "grip": np.ones(3, bool)}},
        {"observation": numbers, "seen": Stored(np.ones((3, 2, 2)), "sequence")},
    )
    metadata = {"episode_metadata": {"file_path": "a.npy", "episode_id": 7, "pose": np.eye(3)}}
    found = []
    for steps in kinds:
        for spelling, flagged in (("new", True), ("new", False), ("proto", True), ("old", True)):
            first, second = (
                {**episode(1, 3, True, f, **steps), **metadata} for f in (True, flagged)
            )
            files = files_of({"train": [[first, second]], "val": [[second]]}, spelling)
            found.append((files if flagged else datasets.without(files, "dataset_info.json"), {}))
    return found
