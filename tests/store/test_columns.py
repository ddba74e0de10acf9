"""A new kind of column is read by every call, and finishes its values with the lock free."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import buffer_of

import replaybank as rb
from replaybank._store.buffer import store_of
from replaybank._store.columns import Column
from replaybank._store.schema import Spec


class Decoded(Column):
    """Fetches references, and looks them up in `finish`, as a column of video frames would."""

    def __init__(self, buffer):
        super().__init__("frame", Spec((2,), np.dtype(np.int64)))
        self._buffer, self._other_thread = buffer, ThreadPoolExecutor(1)

    def fetch(self, ids):
        return ids + 1

    def finish(self, fetched, into):
        assert self._other_thread.submit(len, self._buffer).result(timeout=20) == 5
        return fetched[..., None] * [10, 20]


@pytest.fixture
def buffer():
    buffer = buffer_of(5)
    store_of(buffer).set_annotation("frame", Decoded(buffer))
    return buffer


def test_reads_and_statistics_get_the_finished_values(buffer):
    assert buffer.read([2]).frame.tolist() == [[30, 60]]
    assert buffer.stats("frame").max.tolist() == [50, 100]


@pytest.mark.parametrize("reward", [None, lambda steps: steps.frame[:, 0]])
def test_every_view_gets_the_finished_values(buffer, reward):
    row = rb.Sampler(buffer, view=rb.Transition(2, 1.0), reward=reward).read([0])
    assert row.frame.tolist() == [[10, 20]] and row.reward == (30 if reward else 2)
    window = rb.Sampler(buffer, view=rb.Sequence(2, pad="zeros"), reward=reward).read([4])
    assert window.frame.tolist() == [[[50, 100], [0, 0]]]


def test_a_column_that_is_not_updatable_is_refused(buffer):
    with pytest.raises(rb.InputError, match="'frame' cannot be updated; only reward can"):
        buffer.update([0], frame=[[1, 2]])
