"""Tianshou's saved rings."""

import pickle
import random

import h5py
import numpy as np
import pytest
from formats.rings import ring
from fuzz.files import encoded

from replaybank import FormatError, ReplayWarning, load


@pytest.fixture
def saved(tmp_path):
    def save(members):
        (tmp_path / "a.hdf5").write_bytes(encoded(random.Random(0), "a.hdf5", members))
        return tmp_path / "a.hdf5"

    return save


def actions(buffer):
    return [episode.action.tolist() for episode in buffer.episodes]


@pytest.mark.parametrize("cursor", ["_insertion_idx", "_index"])
@pytest.mark.parametrize(
    ("written", "episodes"),
    [
        (6, [[0, 1, 2, 3], [4, 5]]),
        (10, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]),
        (13, [[3], [4, 5, 6, 7], [8, 9, 10, 11], [12]]),
    ],
)
def test_the_written_steps_come_oldest_first(saved, cursor, written, episodes):
    buffer = load(saved(ring(10, written, cursor=cursor)))
    steps = buffer.read()
    assert actions(buffer) == episodes and steps.next_known.all()
    assert steps.obs.tolist() == steps.info["t"].tolist() == (2 * steps.reward).tolist()
    assert steps.terminated.tolist() == (steps.action % 8 == 3).tolist()


def test_columns_may_give_the_whole_path(saved):
    columns = {"obs": "_meta/obs", "action": "_meta/act", "reward": "_meta.rew"}
    assert actions(load(saved(ring(10, 6)), columns=columns)) == [[0, 1, 2, 3], [4, 5]]


def test_a_vector_buffers_rings_are_kept_apart(saved):
    path = saved(ring(5, 2, 0, 7, without=["obs_next"]))
    buffer = load(path)
    assert actions(buffer) == [[0, 1], [202, 203], [204, 205, 206]]
    steps = buffer.read()
    assert steps.next_known.tolist() == [1, 0, 1, 0, 1, 1, 0]
    assert (steps.next_obs - steps.obs)[steps.next_known].tolist() == [1] * 4
    assert actions(load(path, episodes=[2, 0])) == [[204, 205, 206], [0, 1]]


def test_old_files_tell_their_ends_apart_by_info_or_the_time_limit(saved):
    members = ring(10, 8, without=["terminated", "truncated"])
    assert load(saved(members), time_limit=4).read().terminated.sum() == 0
    members["_meta"]["info"]["TimeLimit.truncated"] = np.arange(10) == 7
    assert load(saved(members)).episodes.table().terminated.tolist() == [True, False]


def test_pickles_are_not_taken_for_numbers(saved):
    data = np.frombuffer(pickle.dumps(None), np.int8)
    members = ring(len(data), 3, without=["obs_next"])
    members["_meta"]["obs"] = {"state": members["_meta"]["obs"], "agent_id": data}
    with h5py.File(path := saved(members), "a") as file:
        file["_meta/obs/agent_id"].attrs["__data_type__"] = "pickled_ndarray"
    with pytest.warns(ReplayWarning, match="'agent_id', which holds pickled objects"):
        assert list(load(path).read().obs) == ["state"]


@pytest.mark.parametrize("lazy", [False, True])
def test_frames_follow_the_ring_and_are_not_stacked(saved, lazy):
    members = ring(6, 8, without=["obs_next"]) | {"@stack_num": 4}
    members["_meta"]["obs"] = (
        np.ones((6, 32, 32), np.uint8) * np.uint8([6, 7, 2, 3, 4, 5])[:, None, None]
    )
    with pytest.warns(ReplayWarning, match="stacks 4 of these"):
        buffer = load(saved(members), lazy=lazy, image_size=(8, 8))
    assert buffer.read().obs[:, 7, 7].tolist() == [2, 3, 4, 5, 6, 7]
    assert buffer.info == {"stack_num": 4}


@pytest.mark.parametrize("change", [{"@_size": 11}, {"@_insertion_idx": 7}, {"@_size": "six"}])
def test_cursors_that_do_not_fit_are_refused(saved, change):
    with pytest.raises(FormatError, match="do not fit its 10 slots"):
        load(saved(ring(10, 6) | change))


@pytest.mark.parametrize("members", [ring(10, 0), {"_meta": {}, "@_size": 0}])
def test_an_empty_buffer_is_refused(saved, members):
    with pytest.raises(FormatError, match="holds no steps"):
        load(saved(members))
