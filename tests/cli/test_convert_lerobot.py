"""replaybank convert --to lerobot."""

import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.robots import LENGTHS, demos, frames, vectors, write_aloha, write_robomimic
from helpers import needs_posix, public_data

import replaybank as rb
from replaybank._frames import FrameReader
from replaybank._store import store

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")


@pytest.fixture
def convert(command, tmp_path):
    def run(*arguments, sources=1):
        paths = [*arguments[:sources], tmp_path / "set"]
        status, out, err = command("convert", *paths, "--to", "lerobot", *arguments[sources:])
        return status, " ".join(out.split()), err

    return run


def column(root, key):
    return np.array(pq.read_table(root / "data/chunk-000/file-000.parquet")[key].to_pylist())


def test_aloha(convert, tmp_path):
    source = write_aloha(tmp_path / "aloha")
    status, _, err = convert(source)
    assert status == 2 and "pass fps= (--fps)" in err and os.listdir(tmp_path) == ["aloha"]
    status, out, err = convert(source, "--fps", 50, "--task", "=insert", "--robot-type", "aloha")
    assert status == 0 and "video is lossy" in err and "no task" not in err
    assert "observation.state float32 (14,) obs.qpos" in out
    assert "observation.images.wrist video (64, 96, 3) obs.images.wrist" in out
    qpos = np.concatenate([vectors(at, count, 14) for at, count in enumerate(LENGTHS)])
    np.testing.assert_array_equal(column(tmp_path / "set", "observation.state"), qpos)
    back = rb.load(tmp_path / "set", lazy=True)
    assert (back.info["fps"], back.info["robot_type"]) == (50, "aloha")
    assert set(back.episodes.table().task) == {"=insert"}
    wrist = back.episodes[2].obs["images"]["wrist"]
    assert np.abs(wrist.astype(int) - frames(3, 12)).mean() < 3


def test_robomimic_is_read_a_few_frames_at_a_time(convert, tmp_path, monkeypatch):
    source, read, counts = write_robomimic(tmp_path / "lift.hdf5"), FrameReader.read, []

    def counting(reader, requests):
        counts.append(sum(request.refs.size for request in requests))
        return read(reader, requests)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_CHUNK_BYTES", 100_000)
        patch.setattr(FrameReader, "read", counting)
        status, out, _ = convert(source, "--lossless")
    assert status == 0 and max(counts) <= 4 and sum(counts) == sum(LENGTHS) + len(LENGTHS)
    assert "(9,) obs.robot0_eef_pos, obs.robot0_eef_quat, obs.robot0_gripper_qpos" in out
    ours, back = (rb.load(path) for path in (source, tmp_path / "set"))
    np.testing.assert_equal({name: back.read()[name] for name in ours.read()}, dict(ours.read()))
    assert back.info["fps"] == 20 and back.info["env_args"] == ours.info["env_args"]
    features = ["--features", "observation.state=obs.robot0_joint_pos,obs.object"]
    assert convert(source, "--force", "--fields", "obs.object", *features)[0] == 2
    assert convert(source, "--force", "--lossless", *features)[0] == 0
    assert column(tmp_path / "set", "observation.state").shape == (24, 17)


def test_rlds(convert, tmp_path):
    source = public_data("rlds/bridge-octo")
    status, out, _ = convert(source, "--episodes", "0:3", "--fps", 5, "--lossless", "--task", "x")
    assert status == 0 and "observation.images.image_0 image (64, 64, 3)" in out
    ours, back = rb.load(source, episodes=range(3)), rb.load(tmp_path / "set")
    np.testing.assert_equal({name: back.read()[name] for name in ours.read()}, dict(ours.read()))
    assert back.episodes.table().task.tolist() == ours.episodes.table().task.tolist()


def test_sources_are_merged_if_they_have_one_rate(convert, tmp_path):
    for fps, lengths in ((10, [3, 2]), (20, [4])):
        buffer = demos(lambda episode, count: vectors(episode, count, 3), lengths=lengths)
        buffer.label(0, task=f"at {fps}")
        rb.export(buffer, tmp_path / str(fps), "lerobot", fps=fps)
    status, _, err = convert(tmp_path / "10", tmp_path / "20", sources=2)
    assert status == 2 and "have 10 and 20 steps a second" in err
    assert convert(tmp_path / "10", tmp_path / "20", "--fps", 15, sources=2)[::2] == (0, "")
    back = rb.load(tmp_path / "set")
    assert back.episodes.table().task[::2].tolist() == ["at 10", "at 20"]
    assert back.read().index.tolist() == list(range(9)) and back.read().next_known.all()
    np.testing.assert_array_equal(back.episodes[2].next_obs, vectors(0, 5, 3)[1:])


@needs_posix
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("files.Videos.finish = lambda _: os.kill(os.getpid(), 9)", -9),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))", 2),
    ],
)
def test_a_kill_or_a_full_disk_leaves_the_old_dataset(tmp_path, fault, status):
    rb.export(demos(), tmp_path / "source", "lerobot", lossless=True)
    rb.export(demos(lengths=[2]), tmp_path / "set", "lerobot", lossless=True)
    program = f"""if True:
        import os, resource, sys
        from replaybank._cli.main import main
        from replaybank._formats.writers import lerobot_files as files
        def add(videos, pictures, add=files.Videos.add):
            {fault}
            add(videos, pictures)
        files.Videos.add = add
        sys.exit(main("convert source set --to lerobot --force".split()))"""
    run = subprocess.run(
        [sys.executable, "-Bc", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == status and len(rb.load(tmp_path / "set")) == 2
    if status == 2:
        assert run.stderr == "replaybank: error: cannot write set: File too large\n"
        assert sorted(os.listdir(tmp_path)) == ["set", "source"]
