"""RLDS: TFRecords with features.json."""

import os
import pickle
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from formats.records import (
    Stored,
    checked,
    episode,
    example,
    files_of,
    flattened,
    record,
    write_files,
    write_rlds,
)
from helpers import needs_posix, public_set

from replaybank import FormatError, MissingExtraError, ReplayWarning, Sampler, load, save

FIRST, SECOND = (f"toy-train.tfrecord-0000{at}-of-00002" for at in range(2))


@pytest.fixture
def toy(tmp_path):
    return write_rlds(tmp_path / "toy", [episode(0), episode(1)], [episode(2), episode(3)])


def sources(path, **options):
    buffer = load(path, **options)
    return [int(own.action[0]) // 100 for own in buffer.episodes]


def noise(*shape, dtype=np.uint8, seed=0):
    values = np.random.default_rng(seed).integers(-300, 70_000, shape)
    return values % 2 == 0 if dtype is bool else (values / 64).astype(int).astype(dtype)


def test_a_flagged_last_row_is_the_final_observation(tmp_path):
    buffer = load(write_rlds(tmp_path, [episode(0, 3), episode(1, 4, terminal=False)]))
    steps = buffer.read()
    assert steps.action.tolist() == steps.obs["state"][:, 0].tolist() == [0, 1, 100, 101, 102]
    assert steps.next_obs["state"][:, 0].tolist() == [1, 2, 101, 102, 103]
    assert steps.reward.tolist() == [1, 2, 1, 2, 3] and steps.next_known.all()
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0, 0, 0], [0] * 4 + [1])


@pytest.mark.filterwarnings("ignore:1 episodes lack their final observation")
@pytest.mark.parametrize("flagged", [False, True])
def test_a_last_row_with_no_flag_is_a_step(tmp_path, flagged):
    said = {"language_instruction": ["lift"] * 3}
    both = [episode(0, 3, flagged=False, **said), episode(1, 3, flagged=flagged, **said)]
    buffer = load(write_rlds(tmp_path, both))
    first, second = buffer.episodes
    assert first.action.tolist() == [0, 1, 2] and first.next_known.tolist() == [1, 1, 0]
    assert first.truncated[-1] and second.action.tolist() == [100, 101, 102][: 3 - flagged]
    assert second.terminated[-1] == second.next_known[-1] == flagged
    assert buffer.episodes.table().task.tolist() == ["lift"] * 2


def test_a_reward_on_the_flagged_row_is_warned_of_and_can_be_kept(tmp_path):
    real = {"reward": np.float32([0, 0, 1]), "action": np.float32([5, 6, 7])}
    path = write_rlds(tmp_path, [episode(0, 3, **real)])
    with pytest.warns(ReplayWarning, match='on their last row.*pass rows="obs-action-reward" '):
        assert load(path).read().action.tolist() == [5, 6]
    assert len(load(path, rows="obs-action-reward+final")) == 2
    steps = load(path, rows="obs-action-reward").read()
    assert steps.action.tolist() == [5, 6, 7]
    assert steps.reward.tolist() == steps.terminated.tolist() == [0, 0, 1]


def test_flags_on_several_rows_do_not_split_a_record(tmp_path):
    two, three = np.arange(5) > 2, np.arange(5) > 1
    steps = load(write_rlds(tmp_path, [episode(0, 5, is_last=two, is_terminal=two)])).read()
    assert steps.terminated.tolist() == [0, 0, 0, 1]
    with pytest.warns(ReplayWarning, match="inside episodes"):
        steps = load(write_rlds(tmp_path, [episode(0, 5, terminal=False, is_last=three)])).read()
    assert steps.truncated.tolist() == [0, 0, 0, 1]


def test_episodes_with_no_steps_are_skipped(tmp_path):
    path = write_rlds(tmp_path, [episode(0), episode(1, 0), episode(2)])
    with pytest.warns(ReplayWarning, match="skipped 1 episodes"):
        assert load(path).episodes.table().source_episode.tolist() == [0, 2]


def every_kind(seed):
    dtypes = (bool, np.uint8, np.int16, np.int32, np.int64, np.uint64, np.float16, np.float64)
    return {
        **{
            f"{np.dtype(dtype)}_{way}": Stored(noise(4, 2, 5, dtype=dtype, seed=seed), way)
            for dtype in dtypes
            for way in ("none", "bytes", "zlib")
        },
        "present/xyz": Stored(noise(4, 3, dtype=np.float32, seed=seed), "none"),
        "exact": Stored(np.full(4, 0.1), "bytes"),
        "kind": Stored(np.arange(4) % 3, "label"),
        "joints": Stored(noise(4, 3, 2, dtype=np.float32, seed=seed), "sequence"),
        "image": Stored(noise(4, 8, 12, 3, seed=seed), "png"),
        "grey": Stored(noise(4, 8, 12, 1, seed=seed), "png"),
        "depth": Stored(noise(4, 8, 12, 1, dtype=np.uint16, seed=seed), "png"),
        "metres": Stored(noise(4, 8, 12, 1, dtype=np.float32, seed=seed) / 7, "png"),
        "plain": Stored(noise(4, 8, 12, 3, seed=seed), "none"),
        "zipped": Stored(noise(4, 8, 12, 3, seed=seed), "zlib"),
    }


@pytest.mark.parametrize(
    ("spelling", "packed", "lazy"),
    [("new", True, True), ("proto", True, False), ("old", False, False)],
)
def test_every_kind_of_feature(tmp_path, spelling, packed, lazy):
    action = {"world_vector": noise(4, 3, dtype=np.float32), "open": noise(4, dtype=bool)}
    shard = [episode(n, observation=every_kind(n), action=action) for n in range(2)]
    path = write_files(tmp_path, files_of({"train": [shard]}, spelling), packed)
    for seed, steps in enumerate(load(path, lazy=lazy).episodes):
        assert steps.obs.keys() == every_kind(seed).keys()
        for name, (values, _) in every_kind(seed).items():
            np.testing.assert_array_equal(steps.obs[name], values[:-1], name, strict=True)
            np.testing.assert_array_equal(steps.next_obs[name], values[1:], name)
        for name, values in action.items():
            np.testing.assert_array_equal(steps.action[name], values[:-1], strict=True)


def with_open_axes(files, name, kind, dimensions):
    members = files["features.json"]["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    members["featuresDict"]["features"][name][kind]["shape"]["dimensions"] = dimensions


def test_axes_that_are_left_open_are_found_in_the_records(tmp_path):
    values = noise(4, 8, 12, 3)
    ways = {"a": Stored(values, "png"), "b": Stored(values, "zlib"), "c": Stored(values, "bytes")}
    files = files_of({"train": [[episode(0, **ways)]]})
    with_open_axes(files, "a", "image", ["-1", "-1", "3"])
    with_open_axes(files, "b", "tensor", ["8", "-1", "3"])
    with_open_axes(files, "c", "tensor", ["-1", "-1", "3"])
    (features,) = files["toy-train.tfrecord-00000-of-00001"]
    features |= {"steps/c/value": features.pop("steps/c"), "steps/c/shape": np.tile([8, 12, 3], 4)}
    steps = load(write_files(tmp_path, files)).read()
    assert all(np.array_equal(steps[name], values[:-1]) for name in ways)


def test_images_of_several_sizes_need_one(tmp_path):
    shard = [
        episode(n, top=Stored(noise(4, side, side, 3), "png")) for n, side in enumerate((8, 9))
    ]
    files = files_of({"train": [shard]})
    with_open_axes(files, "top", "image", ["-1", "-1", "3"])
    with pytest.raises(FormatError, match="give them one size with image_size="):
        load(write_files(tmp_path, files))
    assert load(tmp_path, image_size=(8, 8)).read().top.shape == (6, 8, 8, 3)


def test_invalid_episodes_are_warned_of(tmp_path):
    shard = [{**episode(n, episode_id=["x"] * 4), "invalid": n == 1} for n in range(2)]
    with pytest.warns(ReplayWarning, match="marks the episode 1 as invalid"):
        table = load(write_rlds(tmp_path, shard)).episodes.table()
    assert (table.invalid.tolist(), table.file_episode_id.tolist()) == ([0, 1], ["x", "x"])


def test_ragged_rows_are_skipped(tmp_path):
    files = files_of({"train": [[episode(0, found=Stored(np.ones((4, 2)), "sequence"))]]})
    files["toy-train.tfrecord-00000-of-00001"][0]["steps/found/ragged_row_lengths_0"][:2] = 1, 3
    with pytest.warns(ReplayWarning, match="skipped 'found', which has rows of different shapes"):
        assert "found" not in load(write_files(tmp_path, files)).read()


@pytest.mark.parametrize("place", ["steps", "observation", "metadata", "numbers", "padded"])
def test_the_instruction_is_the_task_wherever_it_is_kept(tmp_path, place):
    def told(number, text):
        own = episode(number)
        steps, codes = own["steps"], np.int32([*text.encode().ljust(32, b"\0")])
        where, member = {
            "steps": (steps, {"language_instruction": [text] * 4}),
            "padded": (steps, {"language_instruction": ["", text, text, ""]}),
            "observation": (steps["observation"], {"natural_language_instruction": [text] * 4}),
            "numbers": (steps["observation"], {"instruction": np.tile(codes, (4, 1))}),
            "metadata": (own, {"episode_metadata": {"task_name": "x", "instruction": text}}),
        }[place]
        where.update(member)
        return own

    buffer = load(
        write_rlds(tmp_path, [told(0, "räum auf"), told(1, "wipe")]), fields=["obs.state"]
    )
    assert buffer.episodes.table().task.tolist() == ["räum auf", "wipe"]


def test_an_instruction_that_changes_is_warned_of(tmp_path):
    path = write_rlds(tmp_path, [episode(0, language_instruction=list("aabb"))])
    with pytest.warns(ReplayWarning, match="changes within the episode 0"):
        assert load(path).episodes.table().task.tolist() == ["a"]


def test_metadata_becomes_labels(tmp_path):
    def described(n):
        said = {"file_path": f"{n}.npy", "episode_id": f"e{n}", "pose": np.eye(2) * n, "length": n}
        return {**episode(n), "episode_metadata": said, "aspects": {"success": n == 1}}

    with pytest.warns(ReplayWarning, match="'length' is taken"):
        buffer = load(write_rlds(tmp_path, [described(0), described(1)]), episodes=[1, 0])
    table = buffer.episodes.table()
    assert (table.file_path.tolist(), table.episode_id.tolist()) == (
        ["1.npy", "0.npy"],
        ["e1", "e0"],
    )
    assert table.aspects_success.tolist() == table.file_length.tolist() == [1, 0]
    assert table.pose[0].tolist() == [[1, 0], [0, 1]]


def test_splits(tmp_path):
    path = write_rlds(tmp_path, train=[[episode(0)], [episode(1)]], val=[[episode(2)]])
    buffer = load(path)
    assert buffer.episodes.table().split_val.tolist() == [False, False, True]
    assert buffer.info == {"name": "toy", "version": "1.0.0", "splits": ["train", "val"]}
    assert (sources(path, episodes="train"), sources(path, episodes="val")) == ([0, 1], [2])
    with pytest.raises(FormatError, match="it has 'train', 'val'"):
        load(path, episodes="test")
    (path / "toy-val.tfrecord-00000-of-00001").unlink()
    with pytest.warns(ReplayWarning, match="skipped the split 'val'"):
        assert sources(path) == sources(path, episodes="train") == [0, 1]
    with pytest.raises(FormatError, match="'toy-val.tfrecord-00000-of-00001' is absent"):
        load(path, episodes="val")


def test_the_path_is_a_folder_its_parent_or_a_shard(toy):
    assert sources(toy / SECOND) == [2, 3]
    assert sources(toy / "features.json") == [0, 1, 2, 3]
    for version, number in (("1.9.0", 5), ("1.10.0", 6)):
        write_rlds(toy.parent / "versions" / version, [episode(number)])
    assert sources(toy.parent / "versions") == [6]
    (toy / "dataset_info.json").unlink()
    assert sources(toy) == sources(toy, episodes="train") == [0, 1, 2, 3]
    (toy / FIRST).unlink()
    with pytest.raises(FormatError, match="one of 2 shards, but 1 are there"):
        load(toy)
    (toy / "features.json").unlink()
    with pytest.raises(FormatError, match="lacks 'features.json'"):
        load(toy / SECOND)


def test_shards_are_named_by_their_template(tmp_path):
    files = files_of({"train": [[episode(7)]]})
    files["dataset_info.json"]["splits"][0]["filepathTemplate"] = "{SPLIT}_{SHARD_INDEX}.bin"
    files["train_00000.bin"] = files.pop("toy-train.tfrecord-00000-of-00001")
    assert sources(write_files(tmp_path, files)) == [7]
    files["dataset_info.json"]["splits"][0]["filepathTemplate"] = "../{SPLIT}"
    with pytest.raises(FormatError, match="outside the dataset's folder"):
        load(write_files(tmp_path, files))
    files["dataset_info.json"]["fileFormat"] = "array_record"
    with pytest.raises(FormatError, match="'array_record'; prepare it again"):
        load(write_files(tmp_path, files))


def test_a_key_that_the_metadata_lacks_is_named(toy):
    (toy / "dataset_info.json").write_text('{"splits": [{"name": "train", "shardLengths": [2]}]}')
    with pytest.raises(FormatError, match="'dataset_info.json' lacks a key 'name'"):
        load(toy)


def changed(**features):
    own = flattened(episode(3)) | {f"steps/{key}": value for key, value in features.items()}
    return record(example({key: value for key, value in own.items() if value is not None}))


SOUND = record(example(flattened(episode(3))))
DAMAGE = {
    "the file is cut off": SOUND[:-9],
    "is cut off, from byte": SOUND[:5],
    "the file ends after 1 records": b"",
    "its checksum is wrong": SOUND[:40] + b"?" + SOUND[41:],
    "the checksum of a record's length is wrong": b"?" + SOUND[1:],
    "over the limit of 2 GiB": checked(struct.pack("<Q", 1 << 40)),
    "cut off, from": checked(struct.pack("<Q", (1 << 31) - 1)),
    "not a tf.Example": record(b"\x0a\x7f"),
    "'steps/action' has 3 values, but 4 are needed": changed(action=np.ones(3)),
    "'steps/observation/state' has 8 values": changed(**{"observation/state": np.ones(8)}),
    "'steps/reward' is missing": changed(reward=None),
    "'steps/action' does not hold float32": changed(action=np.arange(4)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_one_line_and_spares_the_other_episodes(toy, cause):
    (toy / SECOND).write_bytes(record(example(flattened(episode(2)))) + DAMAGE[cause])
    with pytest.raises(FormatError, match=f"episode 3 in '{SECOND}'.*{cause}.*episodes=$") as error:
        load(toy)
    assert "\n" not in str(error.value) and sources(toy, episodes=slice(3)) == [0, 1, 2]


def test_an_absent_shard_names_its_episodes(toy):
    (toy / FIRST).unlink()
    with pytest.raises(FormatError, match=f"'{FIRST}' is absent.*0 to 1, with episodes="):
        load(toy)
    assert sources(toy, episodes=[2, 3]) == [2, 3]


def test_records_beyond_those_listed_are_warned_of(toy):
    (toy / FIRST).write_bytes((toy / FIRST).read_bytes() + SOUND)
    with pytest.warns(ReplayWarning, match="after the 2 episodes listed"):
        assert sources(toy) == [0, 1, 2, 3]


def test_a_tensor_is_not_inflated_beyond_its_shape(tmp_path):
    files = files_of({"train": [[episode(0, grid=Stored(np.ones((4, 9)), "zlib"))]]})
    bomb = zlib.compress(bytes(50 << 20), 1)
    files["toy-train.tfrecord-00000-of-00001"][0]["steps/grid"][1] = bomb
    write_files(tmp_path, files)
    load(tmp_path, fields=[])
    tracemalloc.start()
    with pytest.raises(FormatError, match="'steps/grid' of 'toy-train.*not the 72 bytes"):
        load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20


@pytest.fixture
def filmed(tmp_path):
    def one(n):
        frames = np.arange(4, dtype=np.uint8).repeat(16 * 24 * 3).reshape(4, 16, 24, 3) * 8 + 50 * n
        views = {"image": Stored(frames, "jpeg"), "wrist": Stored(frames, "zlib")}
        return episode(n, observation={**views, "state": np.float32(range(4))})

    return write_rlds(tmp_path / "filmed", [one(0), one(1)], [one(2)])


def test_frames_are_the_same_however_they_are_read(filmed, tmp_path):
    options = {"image_size": (8, 12), "episodes": [2, 0, 1]}
    steps = load(filmed, **options).read()
    shades = [100, 108, 116, 0, 8, 16, 50, 58, 66]
    for frames in (steps.obs["image"], steps.obs["wrist"], steps.next_obs["image"] - 8):
        assert frames.shape == (9, 8, 12, 3) and frames[:, 0, 0, 0].tolist() == shades
    for _ in range(2):
        assert load(filmed, **options, cache=tmp_path / "cache").read() == steps
    lazy = load(filmed, **options, lazy=True)
    save(lazy, tmp_path / "saved")
    assert load(tmp_path / "saved").read() == pickle.loads(pickle.dumps(lazy)).read() == steps


@needs_posix
def test_lazy_frames_stay_in_their_closed_shards(filmed):
    before = len(os.listdir("/dev/fd"))
    sampler = Sampler(load(filmed, lazy=True, episodes=[2]), seed=0)
    assert sampler.sample(2).obs["image"].shape == (2, 16, 24, 3)
    assert len(os.listdir("/dev/fd")) <= before
    (filmed / SECOND).write_bytes(b"")
    with pytest.raises(FormatError, match=f"episode 2 in '{SECOND}'.*has changed"):
        sampler.sample(2)


def test_a_missing_library_is_named(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(MissingExtraError, match="pip install protobuf google-crc32c"):
        load(toy)


def test_octos_bridge_episodes():
    path, truth = public_set("rlds/bridge-octo")
    with pytest.warns(ReplayWarning, match="skipped the split 'val'"):
        buffer = load(path, lazy=True)
    table = buffer.episodes.table()
    assert table.length.tolist() == [truth["first_episode_length"]] * truth["episodes"]
    assert (len(buffer), table.reward_sum.sum()) == (truth["steps"], truth["reward_sum"])
    assert "put carrot on plate" in table.task
    assert buffer.episodes[0].obs["image_0"].shape == (10, 64, 64, 3)
