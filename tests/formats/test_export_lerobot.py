"""Exports to LeRobot. check_export.py gives the same to LeRobot itself."""

import json
import os
import pickle
import sys
from contextlib import closing
from fractions import Fraction

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.robots import LENGTHS, arm, demos, frames, vectors
from helpers import public_data

import replaybank as rb
from replaybank._formats.writers import lerobot_files, lerobot_stats
from replaybank._nested import named_leaves
from replaybank._store import store
from replaybank.integrations.lerobot import LeRobotView, Metadata

STATE, ENVIRONMENT, TOP = (f"observation.{k}" for k in ("state", "environment_state", "images.top"))
INDICES = {"timestamp", "frame_index", "index", "task_index"}
CODEC_ERROR = 3  # the mean in a frame; neighbours differ by 37 or more


@pytest.fixture
def written(tmp_path):
    def write(buffer, name="set", **options):
        rb.export(buffer, tmp_path / name, "lerobot", **{"lossless": False, **options})
        return tmp_path / name

    return write


def meta(root, name="info"):
    return json.loads((root / f"meta/{name}.json").read_text())


def table(root, folder="data"):
    return pq.read_table(sorted((root / folder).rglob("*.parquet")), partitioning=None).to_pydict()


def assert_same(buffer, back, error=0):
    assert len(back.episodes) == len(buffer.episodes)
    for ours, theirs in zip(buffer.episodes, back.episodes, strict=True):
        assert type(theirs.obs) is type(ours.obs)
        ours, theirs = dict(named_leaves(dict(ours))), dict(named_leaves(dict(theirs)))
        assert theirs.keys() == ours.keys() | INDICES
        for name, values in ours.items():
            assert (theirs[name].dtype, theirs[name].shape) == (values.dtype, values.shape), name
            if error and values.dtype == np.uint8:
                off = np.abs(theirs[name].astype(int) - values).reshape(len(values), -1)
                assert off.mean(1).max() < error, name
            else:
                np.testing.assert_array_equal(theirs[name], values, name)


@pytest.mark.parametrize("lossless", [False, True])
def test_it_loads_back_with_its_ends_labels_and_info(written, lossless):
    buffer = demos(extras=lambda episode, count: {"success": np.arange(count) > 5})
    buffer.label(buffer.episodes.table().first_id, operator=["ann", "bo", "ann", "cy"])
    buffer.info.update(robot_type="so100", names={"action": ["x", "y"]}, site={"room": 2})
    root = written(buffer, lossless=lossless)
    for options in ({}, {"lazy": True}):
        back = rb.load(root, **options)
        assert_same(buffer, back, 0 if lossless else CODEC_ERROR)
        for label in ("task", "operator"):
            assert back.episodes.table()[label].tolist() == buffer.episodes.table()[label].tolist()
        assert back.info.items() >= buffer.info.items()
    info = meta(root)
    assert (info["fps"], info["robot_type"], info["total_tasks"]) == (10, "so100", 2)
    assert info["features"]["action"]["names"] == ["x", "y"]
    assert info["features"][TOP]["dtype"] == ("image" if lossless else "video")
    assert sum(table(root)["next.success"]) == 7
    some = rb.load(root, episodes=[2], fields=["obs.images"], image_size={TOP: (8, 12)})
    assert some.episodes[0].next_obs["images"]["top"].shape == (12, 8, 12, 3)
    assert "obs.state" not in some.info["lerobot_keys"] and "success" not in some.episodes[0]


def test_it_says_that_video_is_lossy_and_asks_for_what_it_lacks(tmp_path):
    with pytest.warns(rb.ReplayWarning, match="video is lossy.*lossless=True"):
        rb.export(demos(lengths=[2]), tmp_path / "a", "lerobot")
    bare = rb.load({"obs": [0.0, 1], "acts": [5, 6], "rews": [0, 1], "terminated": [0, 1]})
    with pytest.raises(rb.InputError, match="pass fps="):
        rb.export(bare, tmp_path / "b", "lerobot")
    with pytest.warns(rb.ReplayWarning, match="1 of 1 episodes have no task"):
        rb.export(bare, tmp_path / "c", "lerobot", fps=29.97)
    assert sorted(os.listdir(tmp_path)) == ["a", "c"]
    assert_same(bare, back := rb.load(tmp_path / "c"))
    assert back.info["fps"] == 29.97 and "task" not in back.episodes.table()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps"),
        ({"fps": "30"}, "fps"),
        ({"lossless": "yes"}, "lossless"),
        ({"features": ["obs"]}, "features must map"),
        ({"features": {STATE: []}}, "features must map"),
        ({"features": {STATE: "obs.qpos"}}, "the fields are obs.state, obs.images.top, action"),
        ({"features": {STATE: "obs"}}, "cannot be joined"),
        ({"features": {"index": "obs.state"}}, "cannot have the key"),
        ({"features": {"../up": "obs.images.top"}}, "cannot have the key"),
        ({"format": "npz", "fps": 10}, "only to the format 'lerobot'"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(rb.ReplayError, match=message):
        rb.export(demos(lengths=[2]), tmp_path / "set", **{"format": "lerobot", **options})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("shape", "picture", "kind"),
    [
        ((65, 67, 3), [65, 67, 3], "video"),
        ((3, 32, 48), [32, 48, 3], "video"),
        ((40, 32), [40, 32, 3], "video"),
        ((32, 32, 1), [32, 32, 3], "video"),
        ((4, 32, 36), [128, 36, 3], "video"),
        ((9, 32, 36), [96, 36, 3], "video"),
        ((2, 32, 36, 3), [64, 36, 3], "video"),
        ((16, 12, 3), [16, 12, 3], "image"),
    ],
)
def test_frames_of_any_axes_become_pictures_and_load_back(written, shape, picture, kind):
    buffer = demos(lambda episode, count: frames(episode, count, shape), lengths=[3, 2])
    for lossless in (False, True):
        root = written(buffer, str(lossless), lossless=lossless)
        feature = meta(root)["features"]["observation.image"]
        assert (feature["shape"], feature["dtype"]) == (picture, "image" if lossless else kind)
        for back in (rb.load(root), pickle.loads(pickle.dumps(rb.load(root, lazy=True)))):
            assert_same(buffer, back, CODEC_ERROR * (feature["dtype"] == "video"))
    size = {"image_size": {"obs": (8, 10)}}
    rb.export(buffer, root.parent / "plain.npz")
    small, expected = rb.load(root, lazy=True, **size), rb.load(root.parent / "plain.npz", **size)
    assert_same(expected, small)


def test_depth_and_masks_are_never_lossy(written):
    def obs(episode, count):
        grey = frames(episode, count, (32, 32))
        metres = (grey[:, None] / 7).astype(np.float32)
        wide = {"depth": grey.astype(np.uint16) * 200, "side_depth": metres}
        return {**wide, "far_depth": grey.astype(np.int16)[..., None] - 9, "segmentation": grey}

    root = written(buffer := demos(obs, lengths=[3, 2]))
    assert_same(buffer, rb.load(root))
    assert_same(buffer, back := rb.load(root, lazy=True))
    units = {"obs.depth": "mm", "obs.side_depth": "m", "obs.far_depth": "mm"}
    assert back.info["depth_units"] == units and not (root / "videos").exists()


def test_fields_of_any_nesting_shape_and_name_load_back(written):
    def obs(episode, count):
        grid = vectors(episode, count, 6, np.float16).reshape(count, 2, 3)
        return np.arange(count) + episode, {"a.b": grid, "flag": np.arange(count) % 2 == 0}

    def extras(episode, count):
        deep = vectors(episode, count, 4).reshape(count, 1, 1, 2, 1, 2, 1)
        own = {name: np.full((count, 1), 7, np.int8) for name in ("timestamp", "action_mask")}
        return {"infos": {"deep": deep, "has_image": np.ones(count, bool)}, **own}

    def action(episode, count):
        return {"move": vectors(episode, count, 2), "press": np.arange(count, dtype=np.int32)}

    root = written(buffer := demos(obs, action, extras))
    assert_same(buffer, back := rb.load(root))
    features = meta(root)["features"]
    assert [key for key in features if key.startswith("action")] == ["action"]
    assert features["action"]["names"] == ["move_0", "move_1", "press"]
    assert table(root)["timestamp"][:2] == [0, np.float32(0.1)]
    assert meta(written(back, "again"))["features"] == features


def keys_of(root):
    found = {}
    for part in json.loads((root / "replaybank/note.json").read_text())["fields"]:
        found.setdefault(part["key"], []).append(".".join(part["path"][1:]))
    return found


def named(*names):
    def rows(episode, count):
        return {
            name: frames(episode, count, (8, 8, 3))
            if "image" in name
            else vectors(episode, count, 1 + at)
            for at, name in enumerate(names)
        }

    return rows


ROBOT = [f"robot{n}_{part}" for n in "01" for part in ("eef_pos", "eef_quat", "gripper_qpos")]


@pytest.mark.parametrize(
    ("names", "state", "environment"),
    [
        (["qvel", "qpos", "image"], ["qpos"], None),
        (["qpos", "state", "image"], ["state"], None),
        (["object", *ROBOT[::-1], "robot0_joint_pos"], ROBOT, ["object"]),
        (["object", *ROBOT[:3], "image"], ROBOT[:3], None),
        (["gripper_states", "ee_pos", "ee_states", "image"], ["ee_states", "gripper_states"], None),
        (["pose", "natural_language_embedding", "grip", "image"], ["pose", "grip"], None),
        (["position", "velocity"], ["position", "velocity"], ["position", "velocity"]),
        (["image"], None, None),
    ],
)
def test_the_state_is_found(written, names, state, environment):
    keys = keys_of(root := written(buffer := demos(named(*names), lengths=[3])))
    assert (keys.get(STATE), keys.get(ENVIRONMENT)) == (state, environment)
    if state:
        joined = np.concatenate([buffer.episodes[0].obs[name] for name in state], 1)
        np.testing.assert_array_equal(table(root)[STATE], joined)
    assert_same(buffer, rb.load(root))


def test_actions_are_joined_in_the_usual_order_and_features_overrides_all(written):
    parts = ["world_vector", "rotation_delta", "open_gripper", "terminate_episode"]
    buffer = demos(named("qpos", "qvel", "image"), named(*parts[::-1]), lengths=[3])
    assert keys_of(written(buffer))["action"] == parts
    features = {STATE: ["obs.qvel", "obs.qpos"], TOP: "obs.image", "action": "action.world_vector"}
    keys = keys_of(root := written(buffer, "own", features=features))
    assert (keys[STATE], keys[TOP], keys["action"]) == (["qvel", "qpos"], ["image"], parts[:1])
    assert_same(buffer, rb.load(root))
    plain = rb.load(root, columns={"obs": STATE}).episodes[0]
    assert (plain.obs.shape, plain.action.shape) == ((3, 3), (3, 4))


def test_lerobots_view_of_what_loads_back_has_the_joined_features(written):
    root = written(demos(named("image", "qpos", "qvel"), named("grip", "world_vector")))
    back, rows = rb.load(root), table(root)
    batch = rb.Sampler(back, view=LeRobotView({"action": [0, 0.1]}, fps=10)).read([2, 9])
    np.testing.assert_array_equal(batch["action"], [rows["action"][2:4], rows["action"][9:11]])
    np.testing.assert_array_equal(batch[STATE], [rows[STATE][2], rows[STATE][9]])
    assert Metadata(back).features["action"]["shape"] == (3,)
    for name, value in Metadata(back).stats["action"].items():
        np.testing.assert_allclose(value, meta(root, "stats")["action"][name])


def test_statistics_are_those_of_the_rows(written, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 5)  # episodes come in pieces
    root = written(buffer := demos(lambda e, n: {**arm(e, n), "image": frames(e, n, (9, 8, 3))}))
    entries, episodes = table(root, "meta/episodes"), list(buffer.episodes)

    def expected(values, shape):
        values = values.reshape(-1, values.shape[-1]).astype(float)
        stats = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
        stats |= {f"q{q:02}": np.quantile(values, q / 100, 0) for q in (1, 10, 50, 90, 99)}
        return {name: own.reshape(shape) for name, own in stats.items()}

    for key, get, shape in [
        (STATE, lambda episode: episode.obs["state"], (3,)),
        ("next.reward", lambda episode: episode.reward[:, None], (1,)),
        ("observation.images.image", lambda episode: episode.obs["image"] / 255, (3, 1, 1)),
    ]:
        overall = meta(root, "stats")[key]
        assert (overall["count"], entries[f"stats/{key}/count"][2]) == ([24], [12])
        for name, value in expected(np.concatenate(list(map(get, episodes))), shape).items():
            assert np.shape(overall[name]) == np.shape(value)
            np.testing.assert_allclose(overall[name], value, atol=1e-12)
        for name, value in expected(get(episodes[2]), shape).items():
            np.testing.assert_allclose(entries[f"stats/{key}/{name}"][2], value, atol=1e-12)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has real-time threads to mend")
def test_the_encoder_makes_no_thread_real_time(tmp_path):
    with closing(lerobot_files.Videos(tmp_path, "a.mp4", (64, 64), Fraction(10))) as videos:
        videos.add(np.zeros((3, 64, 64, 3), np.uint8))
        threads = map(int, os.listdir("/proc/self/task"))
        assert os.SCHED_FIFO not in map(os.sched_getscheduler, threads)
        videos.finish()


def test_quantiles_of_many_rows_come_from_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(lerobot_stats, "_MOST_VECTORS", 4000)
    summary = lerobot_stats.Summary(100_000, False, np.random.default_rng(0))
    for rows in np.split(np.arange(100_000.0)[:, None], 500):
        summary.include(rows)
    stats = summary.result()
    assert len(summary._kept) < 4400 * 8 and stats["max"] == 99_999
    assert abs(stats["q50"] - 50_000) < 3000 and abs(stats["q99"] - 99_000) < 600


@pytest.mark.parametrize("lossless", [False, True])
def test_files_roll_over_between_episodes(written, monkeypatch, lossless):
    for name, value in {
        "DATA_MEGABYTES": 5e-4,
        "VIDEO_MEGABYTES": 1e-3,
        "FILES_A_CHUNK": 2,
    }.items():
        monkeypatch.setattr(lerobot_files, name, value)
    monkeypatch.setattr(store, "_CHUNK_ROWS", 5)
    buffer = demos(lambda e, n: {**arm(e, n), "images": {"top": frames(e, n, (32, 32, 3))}})
    root = written(buffer, lossless=lossless)
    for folder in ("data", "meta/episodes", *[f"videos/{TOP}"] * (not lossless)):
        entries = table(root, "meta/episodes")
        places = set(zip(*(entries[f"{folder}/{k}_index"] for k in ("chunk", "file")), strict=True))
        names = {f"{path.parent.name}/{path.stem}" for path in (root / folder).glob("*/*")}
        assert names == {f"chunk-{c:03}/file-{f:03}" for c, f in places} and len(names) > 1
    assert_same(buffer, rb.load(root, lazy=True), 0 if lossless else CODEC_ERROR)


def test_a_video_ends_while_its_timestamps_are_still_exact_in_float32(written):
    root = written(demos(lambda e, n: frames(e, n, (32, 32, 3)), lengths=[4, 4, 4]), fps=0.01)
    assert table(root, "meta/episodes")["videos/observation.image/from_timestamp"] == [0, 400, 0]


@pytest.mark.filterwarnings("ignore:the task changes")
def test_a_lerobot_source_keeps_its_keys_and_changing_tasks(written, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 2)
    keys = {"obs.state": "state", "obs.images.top": "../../escaped", "task_index": "task_index"}
    buffer = demos(extras=lambda e, n: {"task_index": np.arange(n) // 2}, lengths=[5, 3])
    buffer.info.update(tasks=["reach", "grasp", "lift"], lerobot_keys=keys)
    buffer.label([0, 5], task=["reach", "relabelled"])
    root = written(buffer, lossless=True)
    assert {"state", TOP} <= meta(root)["features"].keys()
    assert table(root)["task_index"] == [0, 0, 1, 1, 2, 3, 3, 3]
    assert table(root, "meta/episodes")["tasks"] == [["reach", "grasp", "lift"], ["relabelled"]]


@pytest.mark.filterwarnings("ignore:there are no rewards", "ignore:.*lacks its video")
def test_a_public_set_is_written_as_it_was(written):
    source = public_data("lerobot/gr00t-picknplace")
    buffer = rb.load(source, episodes=[4], image_size=(16, 16), lazy=True)
    root = written(buffer)
    changed = meta(root)["features"].keys() ^ meta(source)["features"].keys()
    assert changed == {"frame_index", "next.truncated", "observation.images.egoview"}  # no videos
    ours, theirs = buffer.episodes[0], rb.load(root).episodes[0]
    for name, values in named_leaves(
        {k: v for k, v in ours.items() if k not in ("timestamp", "index")}
    ):
        np.testing.assert_array_equal(dict(named_leaves(dict(theirs)))[name], values, name)


@pytest.mark.parametrize(
    "change",
    [
        lambda parts: parts.clear() or parts.append(3),
        lambda parts: parts[0].update(key="removed"),
        lambda parts: parts[0].update(dtype="object"),
        lambda parts: parts[0].update(path=["obs"]),
        lambda parts: parts[0].update(form="picture"),
    ],
)
def test_a_damaged_note_leaves_lerobots_own_fields(written, change):
    root = written(demos(named("qpos", "image"), lengths=[3]))
    note = json.loads((root / "replaybank/note.json").read_text())
    change(note["fields"])
    (root / "replaybank/note.json").write_text(json.dumps(note))
    with pytest.warns(rb.ReplayWarning, match="the fields are LeRobot's own"):
        assert rb.load(root).episodes[0].obs.keys() == {"state", "images"}


def test_a_failure_leaves_the_old_dataset_and_only_datasets_are_replaced(written, monkeypatch):
    root = written(demos(lengths=[2]))
    with pytest.raises(FileExistsError):
        written(demos(lengths=[3]))
    with monkeypatch.context() as patch:
        patch.setattr(lerobot_files.Tables, "finish", lambda _: os.write(-1, b""))
        with pytest.raises(rb.FileAccessError, match="cannot write"):
            written(demos(lengths=[3]), overwrite=True)
    assert len(rb.load(root)) == 2 and os.listdir(root.parent) == ["set"]
    assert len(rb.load(written(demos(), overwrite=True, lossless=True))) == sum(LENGTHS)
    with pytest.raises(rb.FileAccessError, match="not part of a Minari dataset"):
        rb.export(demos(lengths=[3]), root, "minari", overwrite=True)
    (root / "README.md").touch()
    with pytest.raises(rb.FileAccessError, match="holds 'README.md'"):
        written(demos(lengths=[3]), overwrite=True)
