"""Labels and info go through an export and come back, or the difference is warned of."""

import base64
import json
import zipfile
import zlib

import h5py
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.test_export import DTYPES, every_format, exported, one_episode
from helpers import buffer_of

import replaybank as rb
from replaybank._formats.writers import note

TEXTS = ["stack the cups", "", "把杯子叠起来 🥤", '"\\\n\0\ud800<b>', "1.5"]
INFO = {"fps": 29.97, "tasks": TEXTS, "names": {"action": ["x", "y"], "obs": None}, "seed": None}


def labels_by_episode(buffer, name):
    """Each episode's value, or None where it has none."""
    values = []
    for first in buffer.episodes.table().first_id:
        try:
            values.append(buffer.read([first], [name])[name][0].tolist())
        except rb.InputError:
            values.append(None)
    return values


def extremes(dtype):
    if dtype == "?":
        return np.array([True, False, True, True, False])
    if np.dtype(dtype).kind == "f":
        return np.array([np.nan, -np.inf, np.finfo(dtype).max, 0.1, -0.0], dtype)
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2], dtype)


@every_format
def test_every_kind_of_label_and_info_loads_back(tmp_path, format):
    buffer = buffer_of(3, 1, 2, 4, 2)
    firsts = buffer.episodes.table().first_id
    labels = {f"a/{dtype}": extremes(dtype) for dtype in DTYPES}
    labels |= {"task": TEXTS, "done": [[text, "b"] for text in TEXTS], "none": np.zeros((5, 2, 0))}
    buffer.label(firsts, z=np.random.default_rng(0).normal(size=(5, 2, 3)), **labels)
    buffer.info.update(INFO)
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert not warned and loaded.info == INFO
    ours, theirs = buffer.episodes.table(), loaded.episodes.table()
    assert theirs.keys() == {*ours, "source_episode"}
    for name, values in ours.items():
        assert (
            values.tolist() == theirs[name].tolist() or values.tobytes() == theirs[name].tobytes()
        )
        assert values.dtype == theirs[name].dtype or values.dtype.kind == "U"
    assert loaded.read().keys() == buffer.read().keys()


@every_format
def test_labels_stay_with_interleaved_evicted_and_dropped_episodes(tmp_path, format):
    buffer = rb.Buffer(12)
    for t in range(9):
        for stream, length in enumerate((2, 5)):
            number, last = 10 * stream + t // length, t % length == length - 1
            step = buffer.add(float(number), 0, 1, float(number), last, False, stream=stream)
            if t % length == 0 and number != 3:
                buffer.label(step, number=number)
    buffer.label(buffer.add(50.0, 0, 1, None, False, True, stream=2), number=50, gone=True)
    buffer.label(buffer.add(60.0, 0, 1, 60.0, True, False, stream=2), number=60)
    loaded, warned = exported(buffer, tmp_path / "out", format, drop_unknown=True)
    assert "label" not in warned
    assert [episode.obs[0] for episode in loaded.episodes] == [10, 2, 11, 3, 4, 60]
    assert labels_by_episode(loaded, "number") == [10, 2, 11, None, 4, 60]
    picked = rb.load(tmp_path / "out", episodes=[5, 3, 1])
    assert labels_by_episode(picked, "number") == [60, None, 2]


@every_format
def test_a_loaded_buffer_exports_without_a_warning_or_a_note(tmp_path, format):
    rb.export(buffer_of(2, 3, 4), tmp_path / "first.npz")
    loaded, warned = exported(
        rb.load(tmp_path / "first.npz", episodes=[2, 0]), tmp_path / "out", format
    )
    assert not warned and loaded.episodes.table().source_episode.tolist() == [0, 1]
    assert format != "npz" or not zipfile.ZipFile(tmp_path / "out").comment


def test_labelled_files_open_in_their_own_readers(tmp_path):
    buffer = buffer_of(2, 3)
    buffer.label([0, 2], task=["a" * 100_000, "b"])
    buffer.info["fps"] = 10
    for name in ("a.hdf5", "a.npz", "a.parquet", "a-v0"):
        rb.export(buffer, tmp_path / name)
    table, dataset = (
        pq.read_table(tmp_path / "a.parquet"),
        minari.MinariDataset(tmp_path / "a-v0/data"),
    )
    assert table.num_rows == 5 and [len(episode) for episode in dataset] == [2, 3]
    with h5py.File(tmp_path / "a.hdf5") as hdf5, np.load(tmp_path / "a.npz") as npz:
        assert sorted(npz) == sorted(hdf5) and len(hdf5) == 6  # only the arrays of steps
        assert all(len(hdf5[name][:]) == len(npz[name]) == 5 for name in hdf5)
        texts = [
            hdf5.attrs["replaybank"],
            zlib.decompress(base64.b85decode(npz.zip.comment.removeprefix(b"replaybank "))),
            table.schema.metadata[b"replaybank"],
        ]
    for kept in (*map(json.loads, texts), dataset.storage.metadata["replaybank"]):
        assert kept["info"] == {"fps": 10}
        assert kept["labels"] == {"task": {"dtype": "str", "values": ["a" * 100_000, "b"]}}


@every_format
def test_what_json_cannot_hold_is_converted_or_skipped_with_a_warning(
    tmp_path, format, monkeypatch
):
    monkeypatch.setattr(note, "_MOST_BYTES", 2000)
    buffer = one_episode(1.0, done=True)
    buffer.label(0, wide=np.zeros(1000), long="x" * 2000, void=np.zeros((0, 2)), small=1)
    buffer.label(0, wave=np.complex64(1 + 2j), fine=np.longdouble(0.5), extra_done="mine")
    buffer.info.update(fps=10, path=tmp_path)
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert all(f"skipped the label {name!r}" in warned for name in ("wide", "long", "void"))
    assert "cannot hold the label 'wave'" in warned
    assert ("cannot hold the label 'fine'" in warned) == (np.dtype(np.longdouble).itemsize > 8)
    assert "skipped info['path']" in warned and loaded.info == {"fps": 10}
    table = loaded.episodes.table()
    assert (table.wave.tolist(), table.fine, table.small) == ([[1, 2]], 0.5, 1)
    assert table.label_extra_done == "mine" and loaded.read().extra_done.all()
    buffer.info["history"] = "x" * 2000
    loaded, warned = exported(buffer, tmp_path / "again", format)
    assert "skipped info['history'], since" in warned and loaded.info == {"fps": 10}
    assert loaded.episodes.table().small == 1


def test_an_npz_keeps_what_fits_in_its_comment_and_survives_damage_there(tmp_path):
    buffer, path = one_episode(1.0), tmp_path / "out.npz"
    buffer.label(0, z=np.random.default_rng(0).normal(size=10_000), task="x" * 100_000)
    loaded, warned = exported(buffer, path, "npz")
    assert warned == "skipped the label 'z', for which this format has no room; HDF5 has"
    assert loaded.episodes.table().task == "x" * 100_000
    assert not exported(buffer, tmp_path / "out.h5", "d4rl")[1]
    path.write_bytes(path.read_bytes()[:-9] + b"0" * 9)
    with pytest.warns(rb.ReplayWarning, match="skipped the labels and info"):
        assert len(rb.load(path)) == 3
