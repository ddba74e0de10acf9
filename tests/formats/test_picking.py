"""Which steps `episodes=` gives, and how often a file is read for them."""

import h5py
import numpy as np
import pytest
import zarr
from formats.samples import rows, write_hdf5

from replaybank import load

COUNT = 300
ORDER = np.random.default_rng(0).permutation(COUNT)
every_pick = pytest.mark.parametrize(
    "pick",
    [slice(0, None, 2), slice(None, None, -1), ORDER, [7, 7, -1, 8, 0]],
    ids=["every second", "reversed", "shuffled", "repeated"],
)


def episodes(successors):
    lengths = 1 + np.arange(COUNT) % 4
    last = np.isin(np.arange(lengths.sum()), np.cumsum(lengths) - 1)
    arrays = rows(len(last), timeouts=last, terminals=np.zeros_like(last), note=-np.cumsum(last))
    if successors == "next_obs":
        arrays["obs"] += 10 * (np.cumsum(last) - last)
        arrays["next_obs"] = arrays["obs"] + 1
    elif successors == "final rows":
        arrays["obs"] = np.arange(float(len(last) + COUNT))
    return arrays


def calls_of(monkeypatch, kind):
    calls, read = [], kind.__getitem__
    monkeypatch.setattr(kind, "__getitem__", lambda *given: calls.append(0) or read(*given))
    return calls


@every_pick
@pytest.mark.parametrize("successors", ["next_obs", "final rows", "none"])
def test_picked_episodes_are_those_of_the_whole_file(saved, successors, pick):
    source = saved(episodes(successors))
    whole, picked = load(source).episodes, load(source, episodes=pick).read()
    wanted = [whole[int(at)] for at in np.arange(COUNT)[pick]]
    for name in ("obs", "action", "next_obs", "next_known", "truncated", "note"):
        assert np.array_equal(picked[name], np.concatenate([episode[name] for episode in wanted]))


@every_pick
def test_many_short_episodes_are_read_together(tmp_path, monkeypatch, pick):
    path, calls = write_hdf5(tmp_path, episodes("next_obs")), calls_of(monkeypatch, h5py.Dataset)
    load(path, episodes=pick)
    assert len(calls) < 15


def test_shuffled_episodes_do_not_each_unpack_a_zarr_chunk(tmp_path, monkeypatch):
    group, values = zarr.open_group(tmp_path / "a", mode="w"), np.arange(COUNT * 4.0)
    values = values.reshape(COUNT, 4)
    for name in ("obs", "actions", "rewards"):
        group.create_array(name, data=values, chunks=(COUNT // 2, 4))
    calls = calls_of(monkeypatch, zarr.Array)
    buffer = load(tmp_path / "a", episodes=ORDER)
    assert np.array_equal(buffer.read().reward, values[ORDER].ravel())
    assert len(calls) < 100
