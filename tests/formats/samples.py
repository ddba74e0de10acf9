"""Small datasets that several test files share."""

import h5py
import numpy as np


def rows(count, **arrays):
    return {
        "obs": np.arange(float(count)),
        "actions": np.arange(count),
        "rewards": np.ones(count),
        **arrays,
    }


def ends(buffer):
    return [(e.size, "terminated" if e.terminated[-1] else "truncated") for e in buffer.episodes]


def write_npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def write_hdf5(path, arrays, attributes=()):
    with h5py.File(path / "a.h5", "w") as file:
        file.update(arrays)
        for group, name, value in attributes:
            file[group].attrs[name] = value
    return path / "a.h5"
