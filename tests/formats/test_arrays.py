"""Lazy arrays."""

import numpy as np
from formats.samples import rows

from replaybank import load
from replaybank._formats.arrays import Forwards


def test_column_major_and_big_endian_arrays_are_read_by_value(saved):
    obs = np.asfortranarray(np.arange(12).reshape(4, 3).astype(">f4"))
    assert np.array_equal(load(saved(rows(4, obs=obs, dones=[0, 0, 0, 1]))).read().obs, obs)


def test_an_array_that_reads_only_forwards_is_not_started_again_for_every_episode():
    class Counting:
        shape, dtype, reads = (1000,), np.dtype(int), 0

        def __getitem__(self, rows):
            self.reads += 1
            return np.arange(1000)[rows]

    array = Forwards(source := Counting())
    for start in range(990, -1, -10):
        assert array[start : start + 10].tolist() == list(range(start, start + 10))
    assert source.reads < 10
