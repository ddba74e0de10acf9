"""Fixtures for the readers' tests."""

import h5py
import numpy as np
import pytest

from replaybank._nested import named_leaves


@pytest.fixture(params=["dict", "npz", "compressed npz", "hdf5", "dict in pieces", "npz in pieces"])
def saved(request, tmp_path, monkeypatch):
    """Puts arrays in one of the containers, under a name that gives nothing away."""
    if "pieces" in request.param:
        monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 70)

    def save(arrays):
        if "dict" in request.param:
            return arrays
        path = tmp_path / "data.bin"
        members = {name.replace(".", "/"): value for name, value in named_leaves(arrays)}
        with path.open("wb+") as file:
            if request.param == "hdf5":
                with h5py.File(file, "w") as hdf5:
                    hdf5.update(members)
            else:
                (np.savez_compressed if "compressed" in request.param else np.savez)(
                    file, **members
                )
        return path

    return save
