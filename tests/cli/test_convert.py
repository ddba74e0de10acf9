"""replaybank convert."""

import os

import minari
import numpy as np
import pytest
from helpers import buffer_of, needs_posix

import replaybank as rb
from replaybank._cli.main import main
from replaybank._store import storage


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return lambda line: (main(["convert", *line.split()]), "".join(capsys.readouterr()))


def save_steps(name, start=0, width=4, dtype="f4", **others):
    """Three steps with no end flag, from observation `start`."""
    obs = np.arange(start, start + 4, dtype=dtype)[:, None].repeat(width, 1)
    parts = {"obs": obs[:-1], "next_obs": obs[1:], "acts": [0, 1, 0], "rews": [1, 2, 3]}
    np.savez(name, **{**parts, **others})


def test_through_every_format_and_back(convert):
    save_steps("a.npz", logp=[0.1, 0.2, 0.3], terminated=[0, 1, 0])
    for line in ("a.npz b.h5", "b.h5 c --to minari", "c d.parquet", "d.parquet e.npz"):
        status, said = convert(line)
        assert status == 0 and said.startswith("wrote 3 steps in 2 episodes"), said
    np.testing.assert_equal(dict(rb.load("e.npz").read()), dict(rb.load("a.npz").read()))
    assert sorted(os.listdir()) == ["a.npz", "b.h5", "c", "d.parquet", "e.npz"]


def test_sources_are_not_joined_even_where_one_continues_another(convert):
    save_steps("a.npz", 0)
    save_steps("b.npz", 3)
    assert convert("b.npz a.npz out-v0")[0] == convert("a.npz b.npz out.npz")[0] == 0
    assert [episode.obs[:, 0].tolist() for episode in rb.load("out.npz").episodes] == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    assert [episode.observations[0, 0] for episode in minari.MinariDataset("out-v0/data")] == [3, 0]


def test_common_extras_are_kept_and_dtypes_widened(convert):
    save_steps("a.npz", mine=[1] * 3, **{"infos/x": [1] * 3, "infos/y": [2] * 3})
    save_steps("b.npz", 0.1, dtype="f8", yours=[1] * 3, **{"infos/x": [5] * 3})
    status, said = convert("a.npz b.npz out.npz")
    assert status == 0 and "obs is float32 and float64" in said
    for name, source in (("mine", "b"), ("infos.y", "b"), ("yours", "a")):
        assert f"skipped {name!r}, which {source}.npz does not have" in said
    steps = rb.load("out.npz").read()
    assert steps.infos.keys() == {"x"} and steps.infos["x"].tolist() == [1, 1, 1, 5, 5, 5]
    assert steps.obs[3, 0] == 0.1 and not steps.keys() & {"mine", "yours"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"width": 5}, "obs has shape (4,) in a.npz, but shape (5,) in b.npz"),
        ({"cost": np.zeros((3, 2))}, "cost has shape () in a.npz, but shape (2,) in b.npz"),
        ({"cost": [0.5] * 3}, "cannot hold its value 9007199254740993"),
    ],
)
def test_sources_that_cannot_be_merged(convert, second, message):
    save_steps("a.npz", cost=[2**53 + 1] * 3)
    save_steps("b.npz", **second)
    status, said = convert("a.npz b.npz new/out.npz")
    assert status == 2 and message in said and said.count("\n") == 1
    assert sorted(os.listdir()) == ["a.npz", "b.npz"]


def test_observations_never_lose_a_key(convert):
    rest = {"acts": [0], "rews": [0], "terminated": [1]}
    np.savez("a.npz", **{"obs/x": [0], "obs/y": [0]}, **rest)
    np.savez("b.npz", **{"obs/x": [0]}, **rest)
    status, said = convert("a.npz b.npz out.npz")
    assert status == 2 and "obs has the keys ['x', 'y'] in a.npz" in said


def test_the_destination_is_checked_before_reading_and_replaced_only_by_force(convert, tmp_path):
    save_steps("a.npz")
    (tmp_path / "out.npz").write_text("mine")
    assert "--force" in convert("missing.npz out.npz")[1]
    assert "--to" in convert("missing.npz out.bin")[1]
    assert "missing.npz" in convert("missing.npz out.npz --force")[1]
    assert (tmp_path / "out.npz").read_text() == "mine"
    assert convert("a.npz out.npz --force")[0] == 0 and len(rb.load("out.npz")) == 3


@needs_posix
@pytest.mark.parametrize(
    "line",
    [
        "a.npz ./a.npz",
        "link.npz a.npz",
        "root/d-v0/data root/d-v0",
        "d-v0 root/d-v0",
        "root/d-v0 root/d-v0/data/main_data.hdf5",
    ],
)
def test_a_source_is_never_replaced(convert, line):
    save_steps("a.npz")
    os.symlink("a.npz", "link.npz")
    assert convert("a.npz root/d-v0")[0] == 0
    status, said = convert(f"{line} --force")
    assert status == 2 and "would destroy the source" in said


def test_a_source_given_twice_is_refused(convert):
    save_steps("a.npz")
    assert "given twice" in convert("a.npz ./a.npz out.npz")[1]


def test_load_options_apply_and_env_gives_the_spaces(convert):
    steps = {"s": np.zeros((3, 4)), "acts": [0, 1, 0], "rews": [1] * 3, "dones": [0, 0, 1]}
    np.savez("a.npz", **steps)
    options = "--columns obs=s --env CartPole-v1 --time-limit 3 --drop-unknown"
    assert convert(f"a.npz out-v0 {options}")[0] == 0
    dataset = minari.MinariDataset("out-v0/data")
    assert dataset.env_spec.id == "CartPole-v1" and dataset[0].observations.dtype == np.float32
    assert dataset[0].truncations.tolist() == [False, True]


def test_data_larger_than_memory(convert, monkeypatch):
    save_steps("a.npz", width=1000)
    monkeypatch.setattr(storage, "memory_limit", lambda: 1000)
    with pytest.raises(rb.OutOfMemoryError):
        rb.load("a.npz")
    assert convert("a.npz out.npz")[0] == 0


def test_more_sources_than_files_may_be_open(convert):
    names = [f"{number}.npz" for number in range(40)]
    for number, name in enumerate(names):
        save_steps(name, 10 * number)
    resource = pytest.importorskip("resource", reason="needs POSIX")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        assert convert(f"{' '.join(names)} out.npz")[0] == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [episode.obs[0, 0] for episode in rb.load("out.npz").episodes] == list(range(0, 400, 10))


def test_labels_and_info_are_merged_where_the_sources_agree(convert):
    sources = {
        "a.npz": ({"task": "a", "z": np.float32(1), "odd": 1}, {"fps": 10, "tasks": ["a", "b"]}),
        "b.h5": ({"only": [1, 2]}, {"fps": 10, "tasks": ["b", "c"]}),
        "c-v0": ({"task": "longer", "z": np.int32(3), "odd": "one"}, {"fps": 30}),
    }
    for name, (labels, info) in sources.items():
        buffer = buffer_of(2, 3)
        buffer.label(2, **labels)
        buffer.info.update(info, robot_type="arm")
        rb.export(buffer, name)
    status, said = convert("a.npz b.h5 c-v0 out.parquet")
    assert status == 0 and said.count("warning") == 3
    assert "skipped 'fps' of info" in said and "skipped the label 'odd'" in said
    assert "the label 'z' is float32 and int32" in said
    merged = rb.load("out.parquet")
    assert merged.info == {"tasks": ["a", "b", "c"], "robot_type": "arm"}
    steps = merged.read([2, 12], ["task", "z"])
    assert (steps.task.tolist(), steps.z.tolist()) == (["a", "longer"], [1, 3])
    assert merged.read([7], ["only"]).only.tolist() == [[1, 2]]
    with pytest.raises(rb.InputError, match="has no 'task'"):
        merged.read([7], ["task"])
