"""Every option and command, on each layout. At the observation x the action is x + 1."""

import io
import json

import h5py
import numpy as np
import pytest
from formats.records import Stored, write_rlds
from PIL import Image

from replaybank import load
from replaybank._cli.main import main
from replaybank._nested import map_leaves, named_leaves

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")
STARTS, STEPS, STAMP = (0, 40, 80), 3, "20240102T030405"


def rows(start, spare=0, led_here=False):
    x = start + 8 * np.arange(STEPS + spare, dtype=np.float32)
    obs = {
        "qpos": x[:, None],
        "rgb": np.zeros((1, 16, 16, 3), "B") + np.uint8(x)[:, None, None, None],
    }
    return obs, (x - 7) * (x > start) if led_here else x + 1


def write(path, arrays):
    members = {name.replace(".", "/"): array for name, array in named_leaves(arrays)}
    if path.suffix == ".npz":
        np.savez_compressed(path, **members)
    else:
        with h5py.File(path, "w") as file:
            file.update(members)
    return path


def steps(start, spare=0):
    obs, action = rows(start, spare)
    return {"obs": obs, "actions": action[:STEPS], "rewards": np.ones(STEPS)}


def flags(count=STEPS + 1):
    t = np.arange(count) % (STEPS + 1)
    return {"is_first": t == 0, "is_last": t == STEPS, "is_terminal": t == STEPS}


def joined(episodes):
    return map_leaves(lambda *parts: np.concatenate(parts), *episodes)


def files(folder):
    for start in STARTS:
        write(folder / f"episode_{start}.npz", steps(start))


def folders(folder):
    for start in STARTS:
        (folder / str(start)).mkdir()
        write(folder / f"{start}/data.h5", steps(start))


def groups(folder):
    return write(folder / "a.h5", {f"episode_{start}": steps(start) for start in STARTS})


def aloha(folder):
    def padded(frame):
        Image.fromarray(frame).save(data := io.BytesIO(), "jpeg", quality=100)
        return np.frombuffer(data.getvalue().ljust(900, b"\0"), np.uint8)

    for start in STARTS:
        obs, action = rows(start)
        obs["rgb"] = np.array(list(map(padded, obs["rgb"])))
        write(folder / f"episode_{start}.hdf5", {"observations": obs, "action": action})


def maniskill(folder):
    success = {"success": np.ones(STEPS, bool)}
    return write(folder / "a.h5", {f"traj_{start}": steps(start, 1) | success for start in STARTS})


def drq(folder):
    for start in STARTS:
        obs, action = rows(start, 1, led_here=True)
        arrays = {"observation": obs, "action": action, "reward": action, "discount": action > -1}
        write(folder / f"{STAMP}_{start}_{STEPS}.npz", arrays)


def dreamer_2(folder):
    for start in STARTS:
        obs, action = rows(start, 1, led_here=True)
        write(
            folder / f"{STAMP}-{start}-4.npz",
            {**obs, "action": action, "reward": action, **flags()},
        )


def dreamer_3(folder):
    obs, action = joined(rows(start, 1) for start in STARTS)
    stream = {**obs, "action": action, "reward": action, **flags(len(action))}
    for name, part in (("F1-a-b-6", slice(6)), ("F2-b-c-6", slice(6, None))):
        write(folder / f"{STAMP}{name}.npz", {key: stream[key][part] for key in stream})


def rlds(folder):
    def record(start):
        obs, action = rows(start, 1)
        obs["rgb"] = Stored(obs["rgb"], "png")
        return {
            "steps": {
                "observation": obs,
                "action": action,
                "reward": np.ones(4) - flags()["is_last"],
                **flags(),
            }
        }

    return write_rlds(folder / "toy", [record(STARTS[0])], list(map(record, STARTS[1:])))


def tianshou(folder):
    obs, action = joined(map(rows, STARTS))
    meta = {"obs": obs, "act": action, "rew": action, "terminated": np.arange(9) % 3 == 2}
    path = write(folder / "a.h5", {"_meta": map_leaves(lambda own: np.roll(own, 4, 0), meta)})
    with h5py.File(path, "r+") as file:
        file.attrs.update(_size=9, _insertion_idx=4)
    return path


FORMATS = {
    **dict.fromkeys((files, folders, groups), "episodes"),
    **dict.fromkeys((dreamer_2, dreamer_3), "dreamer"),
    **{make: make.__name__ for make in (aloha, maniskill, drq, rlds, tianshou)},
}


@pytest.fixture(params=FORMATS, ids=lambda make: make.__name__)
def source(request, tmp_path):
    (tmp_path / "source").mkdir()
    return request.param(tmp_path / "source") or tmp_path / "source", FORMATS[request.param]


def assert_steps(buffer, starts, side):
    read, x = buffer.read(), [start + 8 * t for start in starts for t in range(STEPS)]
    assert [episode.size for episode in buffer.episodes] == [STEPS] * len(starts)
    assert (read.action - 1).tolist() == read.obs["rgb"][:, 0, 0, 0].tolist() == x
    assert read.obs["rgb"].shape[1:] == (side, side, 3)
    assert (read.next_obs["rgb"] == read.obs["rgb"] + 8)[read.next_known].all()
    return read


def test_the_options_of_load(source, tmp_path):
    path, format = source
    assert "qpos" in assert_steps(load(path, format=format), STARTS, 16).obs
    picked = {"episodes": [2, 0], "fields": ["obs.rgb"], "image_size": (8, 8), "progress": False}
    for options in ({}, {"lazy": True}, *[{"cache": tmp_path / "cache"}] * 2):
        assert list(assert_steps(load(path, **picked, **options), (80, 0), 8).obs) == ["rgb"]
    assert any(file.is_file() for file in (tmp_path / "cache").rglob("*"))


def test_the_commands(source, tmp_path, capsys):
    path, format = source
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["format"], summary["episodes"], summary["steps"]) == (format, 3, 9)
    assert main(["check", str(path), "--all-frames"]) == 0
    options = ["--to", "lerobot", "--lossless", "--fps", "5", "--task", "lift", "--episodes", "1:"]
    assert main(["convert", str(path), str(tmp_path / "set"), *options]) == 0
    assert_steps(load(tmp_path / "set"), STARTS[1:], 16)
