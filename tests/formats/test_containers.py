import io
import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from replaybank import FormatError, InputError, ReplayError, ReplayWarning, load

ARRAYS = {
    "obs": np.random.default_rng(0).random((50, 3)),
    "actions": np.arange(50),
    "rewards": np.ones(50),
    "timeouts": np.arange(50) == 49,
}


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def file_bytes(kind):
    file = io.BytesIO()
    if kind == "hdf5":
        with h5py.File(file, "w") as hdf5:
            hdf5.update(ARRAYS)
    else:
        getattr(np, kind)(file, **ARRAYS)
    return file.getvalue()


@pytest.mark.parametrize("save", ["pickle", "torch", "npz", "npy"])
def test_a_pickle_is_refused_and_never_run(tmp_path, save):
    mark, path = tmp_path / "mark", tmp_path / "demos.npz"
    payload = np.array([LeavesAMark(mark)] * 50)
    with path.open("wb") as file:
        {
            "pickle": lambda: pickle.dump(payload, file),
            "torch": lambda: torch.save(payload, file),
            "npz": lambda: np.savez(file, **{**ARRAYS, "obs": payload}),
            "npy": lambda: np.save(file, payload),
        }[save]()
    with pytest.raises(FormatError, match="demos.npz.*(pickle|single .npy)"):
        load(path)
    assert not mark.exists()


def test_a_pickled_extra_is_skipped(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS, infos=np.array([LeavesAMark(tmp_path / "mark")] * 50))
    with pytest.warns(ReplayWarning, match="skipped 'infos'"):
        assert len(load(tmp_path / "a.npz")) == 50
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("kind", ["savez", "savez_compressed", "hdf5"])
def test_a_file_cut_off_anywhere_is_refused(tmp_path, kind):
    whole, path = file_bytes(kind), tmp_path / "cut"
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(FormatError, match="cannot load"):
            load(path)


@pytest.mark.parametrize("kind", ["savez", "savez_compressed"])
def test_a_flipped_byte_in_an_npz_never_gives_wrong_steps(tmp_path, kind):
    whole, path = file_bytes(kind), tmp_path / "flipped"
    expected, refused = load(ARRAYS).read(), 0
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert load(path).read() == expected, at
        except ReplayError:
            refused += 1
    assert refused > len(whole) // 6


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"", "empty"), (b"<html>", "neither"), (b"version https://git-lfs.github.com", "Git LFS")],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, content, named):
    (tmp_path / "a.hdf5").write_bytes(content)
    with pytest.raises(FormatError, match=named):
        load(tmp_path / "a.hdf5")


def test_a_missing_file_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.npz") as caught:
        load(tmp_path / "absent.npz")
    assert isinstance(caught.value, ReplayError)


@pytest.mark.parametrize("through_soft_link", [False, True])
def test_links_to_other_files_are_not_followed(tmp_path, through_soft_link):
    (tmp_path / "other.h5").write_bytes(file_bytes("hdf5"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({name: array for name, array in ARRAYS.items() if name != "obs"})
        file["away"] = h5py.ExternalLink("other.h5", "/")
        link = h5py.ExternalLink("other.h5", "obs")
        file["obs"] = h5py.SoftLink("/away/obs") if through_soft_link else link
    with pytest.raises(FormatError, match="'obs' is a link to another file"):
        load(tmp_path / "a.h5")


def test_a_cycle_of_groups_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["loop"] = file["/"]
    with pytest.raises(FormatError, match="deep"):
        load(tmp_path / "a.h5")


@pytest.mark.parametrize(
    "options", [{"format": "csv2"}, {"capacity": 0}, {"columns": ["obs"]}, {"colums": {}}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load(ARRAYS, **options)


@pytest.mark.parametrize("path", ["~no-such-user/a.npz", "a" * 5000, "a\0b", "", 3])
def test_an_impossible_path_is_a_replay_error(path):
    with pytest.raises(ReplayError):
        load(path)


def test_empty_groups_and_doubled_columns_are_refused():
    with pytest.raises(FormatError, match="'rewards' holds no arrays"):
        load({**ARRAYS, "rewards": {}})
    with pytest.raises(InputError, match="twice"):
        load(ARRAYS, columns={"obs": "obs", "obs.x": "obs"})


def test_numpys_own_mapping_is_read_without_its_pickles(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS, infos=np.array([{}] * 50))
    with np.load(tmp_path / "a.npz") as file, pytest.warns(ReplayWarning, match="skipped 'infos'"):
        assert len(load(file)) == 50


def test_an_array_that_was_declared_and_never_written_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("observations", "actions", "terminals"):
            file.create_dataset(name, (2_000_000_000,), "f4", chunks=True)
    with pytest.raises(FormatError, match="declares 8,000,000,000 bytes"):
        load(tmp_path / "a.h5")


def test_links_that_multiply_groups_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        below = file.create_group("0")
        for level in range(1, 15):
            group = file.create_group(str(level))
            group.update(dict.fromkeys("abcdefgh", below))
            below = group
    with pytest.raises(FormatError, match="more than its size allows"):
        load(tmp_path / "a.h5")
