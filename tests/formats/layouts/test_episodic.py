"""A file, folder or group for each episode. Step t of episode e is at 100 e + t."""

import itertools
import json
import os
import pickle
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import zarr
from formats.footage import encoded
from formats.samples import ends

from replaybank import FormatError, ReplayWarning, load, save
from replaybank._nested import named_leaves

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")
KINDS = (".npz", ".z.npz", ".hdf5", "/data.npz", "/data.h5", "/", ".zarr")
RGB = np.uint8([200, 40, 10])


def at(number):
    return 100.0 * number + np.arange(2 + number % 3)


def episode(number, **changed):
    t = at(number)
    pixels = np.full((len(t), 16, 16, 3), number, np.uint8) + np.uint8(t % 100)[:, None, None, None]
    arrays = {"obs": {"pos": t, "rgb": pixels}, "action": t + 0.5, "reward": -t, "force": 2 * t}
    return {name: rows for name, rows in (arrays | changed).items() if rows is not None}


def write(path, arrays, **attributes):
    members = {name.replace(".", "/"): rows for name, rows in named_leaves(arrays)}
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npz":
        (np.savez_compressed if ".z" in path.suffixes else np.savez)(path, **members)
    elif path.suffix == ".zarr":
        root = zarr.open_group(path, mode="w")
        for name, rows in members.items():
            root.create_array(name, data=rows, config={"write_empty_chunks": True})
    elif path.suffix:
        with h5py.File(path, "w") as file:
            file.update(members)
            file.attrs.update(attributes)
    else:  # an .npy for each array, and an .npz for each group
        write(path / "obs.npz", {"obs": arrays["obs"]})
        for name in arrays.keys() - {"obs"}:
            np.save(path / name, arrays[name])
    return path


def folder_of(folder, kind, numbers=(10, 2, 1)):
    for number in numbers:
        write(folder / f"episode_{number}{kind}", episode(number))
    return folder


def assert_holds(buffer, numbers):
    steps, t = buffer.read(), np.concatenate([at(number) for number in numbers])
    assert [episode.size for episode in buffer.episodes] == [len(at(n)) for n in numbers]
    assert steps.obs["pos"].tolist() == (steps.action - 0.5).tolist() == t.tolist()
    assert (-steps.reward).tolist() == (steps.force / 2).tolist() == t.tolist()
    assert steps.obs["rgb"][:, 0, 0, 0].tolist() == (t // 100 + t % 100).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_come_in_natural_order_past_stray_files(tmp_path, kind):
    folder_of(tmp_path, kind)
    strays = (".DS_Store", "._episode_1.npz", "README.md", "episode_1.mp4", "episode_11.npz.part")
    for name in (
        *strays,
        "log.csv",
        "a.json",
        "b.json",
        "c.txt",
        "stats.npz",
        "Thumbs.db",
        "videos/1.mp4",
        "__MACOSX/1.npz",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert_holds(load(tmp_path), (1, 2, 10))
    picked = load(tmp_path, episodes=[2, 0])
    assert_holds(picked, (10, 1))
    assert picked.episodes.table().source_episode.tolist() == [2, 0]
    assert_holds(load(tmp_path / f"episode_2{kind}"[: None if kind[0] == "." else 9]), [2])


@pytest.mark.parametrize("kind", KINDS)
def test_frames_can_stay_in_their_files(tmp_path, kind):
    (tmp_path / "data").mkdir()
    folder = folder_of(tmp_path / "data", kind)
    eager = load(folder, image_size=(8, 8), fields=["obs.rgb"]).read()
    assert (eager.obs["rgb"].shape[1:], list(eager.obs)) == ((8, 8, 3), ["rgb"])
    for options in ({"lazy": True}, {"cache": tmp_path / "cache", "progress": False}):
        assert load(folder, image_size=(8, 8), fields=["obs.rgb"], **options).read() == eager
    assert_holds(lazy := load(folder, lazy=True), (1, 2, 10))
    assert_holds(pickle.loads(pickle.dumps(lazy)), (1, 2, 10))
    save(lazy, tmp_path / "saved")
    assert_holds(load(tmp_path / "saved"), (1, 2, 10))


@pytest.mark.parametrize("parent", ["", "data/"])
@pytest.mark.parametrize("prefix", ["episode_", "traj", "rollout_", ""])
def test_groups_are_episodes(tmp_path, parent, prefix):
    groups = {f"{parent}{prefix}{number}": episode(number) for number in (10, 2, 1)}
    buffer = load(write(tmp_path / "a.h5", groups, instruction="wipe", fps=20))
    assert_holds(buffer, (1, 2, 10))
    assert (buffer.episodes.table().task.tolist(), buffer.info) == (["wipe"] * 3, {"fps": 20})
    with pytest.warns(ReplayWarning, match="skipped 1 groups .* 'best'"):
        load(write(tmp_path / "a.h5", groups | {f"{parent}best": episode(3)}))


def test_a_folder_of_files_of_groups_is_one_dataset(tmp_path):
    for name, numbers in (("open_it", (1, 2)), ("SCENE2_shut_it", (10,))):
        demos = {f"demo_{number}": episode(number) for number in numbers}
        with h5py.File(write(tmp_path / f"{name}.hdf5", {"data": demos}), "r+") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": name})
            file["data"].attrs["bddl_file_name"] = name
    with pytest.warns(ReplayWarning, match="LIBERO") as said:
        buffer = load(tmp_path, lazy=True)
    assert_holds(buffer, (1, 2, 10))
    assert (len(said), buffer.info) == (1, {})
    assert buffer.episodes.table().task.tolist() == ["open_it", "open_it", "SCENE2_shut_it"]
    (tmp_path / "wipe.hdf5").write_bytes((tmp_path / "open_it.hdf5").read_bytes()[:900])
    with pytest.raises(FormatError, match=r"'wipe.hdf5' \(position 3\).*cut off.*episodes="):
        load(tmp_path, rows="action-reward-obs")
    steps = load(tmp_path, rows="action-reward-obs", episodes=[1]).read()
    assert (steps.obs["pos"] + 1.5).tolist() == steps.action.tolist() == [201.5, 202.5, 203.5]


@pytest.mark.parametrize("kind", [".npz", ".hdf5", "/data.npz"])
@pytest.mark.parametrize("kept", [0, 3, 600])
@pytest.mark.parametrize("position", [0, 2])
def test_a_cut_off_file_is_named_and_the_others_can_be_reached(tmp_path, kind, kept, position):
    numbers = [1, 2, 10]
    path = folder_of(tmp_path, kind) / f"episode_{numbers.pop(position)}{kind}"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(
        FormatError, match=rf"{path.name}.*position {position}.*episodes=$"
    ) as error:
        load(tmp_path)
    assert "\n" not in str(error.value)
    assert_holds(load(tmp_path, episodes={0, 1, 2} - {position}), numbers)


def test_an_episodes_folder_that_was_never_filled_is_missed(tmp_path):
    (folder_of(tmp_path, "/data.npz") / "episode_11").mkdir()
    with pytest.raises(FormatError, match="'episode_11'.*no .npz"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"force": None}, "'force' is missing in the episode 'episode_1.npz'"),
        ({"reward": None}, "'reward' is missing in the episode 'episode_1.npz'"),
        ({"speed": at(1)}, r"'speed' has rows of shape \(\) in the episode 'episode_1.npz'"),
        ({"action": np.ones((3, 2))}, r"'action' has rows of shape \(2,\) in .* 'episode_1.npz'"),
        ({"obs": {"pos": at(1)}}, "'obs.rgb' is missing in the episode 'episode_1.npz'"),
        ({"reward": np.ones(9)}, "'reward' has 9 rows in the episode 'episode_1.npz'"),
        ({"force": np.ones(2)}, "'force' has 2 rows in the episode 'episode_1.npz'"),
    ],
)
def test_episodes_that_disagree_are_refused_with_the_cure(tmp_path, changed, said):
    write(folder_of(tmp_path, ".npz") / "episode_1.npz", episode(1, **changed))
    with pytest.raises(FormatError, match=f"{said}.*episodes="):
        load(tmp_path)
    assert_holds(load(tmp_path, episodes=slice(1, None)), (2, 10))


def test_a_field_that_disagrees_can_be_left_out_and_one_without_steps_may_differ(tmp_path):
    write(folder_of(tmp_path, ".npz") / "episode_1.npz", episode(1, speed=at(1), gains=np.ones(9)))
    assert_holds(load(tmp_path, fields=["force"]), (1, 2, 10))
    write(tmp_path / "episode_1.npz", episode(1, gains=np.ones(9)))
    assert_holds(load(tmp_path), (1, 2, 10))


def test_a_camera_that_lacks_frames_is_not_left_out_in_silence(tmp_path):
    for number in (1, 4):
        write(tmp_path / f"{number}.npz", episode(number, wrist=np.ones((2, 8, 8, 3), np.uint8)))
    with pytest.warns(ReplayWarning, match="skipped 'wrist', which has 2 rows .* are 3 actions"):
        assert_holds(load(tmp_path), (1, 4))


def test_files_that_may_be_a_step_each_are_warned_of(tmp_path):
    for number in range(2):
        write(tmp_path / f"step_{number}.npz", {"state": np.ones(7), "action": np.ones(7)})
    with pytest.warns(ReplayWarning, match="if each is one step"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("format", "more"),
    [("ogbench", {"qpos": np.ones(4)}), ("d3rlpy", {"episode_terminals": [0, 1, 0, 1]})],
)
def test_whole_datasets_with_an_order_of_their_own_are_no_episodes(tmp_path, format, more):
    arrays = {"observations": np.arange(4), "actions": np.ones(4), "terminals": [0, 1, 0, 1]}
    write(tmp_path / "maze-v0.npz", arrays | more)
    with pytest.raises(FormatError, match=f"'maze-v0.npz' is a whole dataset.*'{format}'"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("train", "val"), ("run_1", "traj_2")])
def test_folders_of_episodes_are_loaded_one_at_a_time(tmp_path, names):
    for name, number in itertools.product(names, (1, 2)):
        write(tmp_path / name / f"{number}.npz", episode(number))
    with pytest.raises(FormatError, match=f"a folder in it, such as '{names[0]}'"):
        load(tmp_path)
    assert_holds(load(tmp_path / names[1]), (1, 2))


@pytest.mark.parametrize("names", [("lift", "push", "wipe2"), ("1-a", "2-aep3", "3-aep3")])
def test_chance_digits_in_some_names_leave_out_no_file(tmp_path, names):
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.npz", episode(number))
    assert_holds(load(tmp_path), range(3))


def test_pickled_episodes_are_never_opened(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"episode_{number}", np.array([{"action": 1}]))
    with pytest.raises(FormatError, match="episode_0.npy.*pickled"):
        load(tmp_path)


def test_a_merged_copy_among_the_episodes_is_not_read_again(tmp_path):
    write(folder_of(tmp_path, ".npz") / "all.npz", episode(5))
    write(tmp_path / "action_stats_v2.npz", {"mean": np.ones(3)})
    with pytest.warns(ReplayWarning, match="skipped 2 files.*'action_stats_v2.npz'"):
        assert_holds(load(tmp_path), (1, 2, 10))


@pytest.mark.parametrize("ending", [".h5", " (1).npz", " - Copy.npz"])
def test_a_copy_of_an_episode_is_warned_of(tmp_path, ending):
    with pytest.warns(ReplayWarning, match="'episode_1.*' and 'episode_1.npz' were taken for two"):
        load(folder_of(folder_of(tmp_path, ".npz"), ending))


def test_a_folder_of_tables_stays_one_beside_some_arrays(tmp_path):
    (tmp_path / "steps.csv").write_text("obs,action,done\n7,8,1\n")
    write(tmp_path / "episode_1.npz", episode(1))
    assert load(tmp_path).read().obs.tolist() == [7]
    assert_holds(load(tmp_path, format="episodes"), [1])


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        (".npz", "episode_2.txt", "Rühre um\r\n".encode("utf-8-sig")),
        (".npz", "episode_2_instruction.txt", "Rühre um".encode("utf-16")),
        (".npz", "episode_2.json", {"task": "stir_v2", "language_instruction": "Rühre um"}),
        (".npz", "episode_2_meta.json", {"meta": {"instructions": ["Rühre um", "Stir"]}}),
        (".npz", "instruction_002.txt", "Rühre um".encode()),
        (".npz", "meta_2.json", {"lang": "Rühre um"}),
        (".npz", "instructions.json", {"episode_2": "Rühre um"}),
        (".npz", "metadata.json", {"episode_2.npz": {"prompt": "Rühre um"}}),
        (".npz", "metadata.json", {"episodes": {"episode_2": {"task": "Rühre um"}}}),
        (".npz", "episodes.json", [{"file": "data\\episode_2.npz", "instruction": "Rühre um"}]),
        ("/data.npz", "meta.json", {"demos": [{"name": "episode_2", "task": "Rühre um"}]}),
        ("/data.npz", "episode_2/lang.txt", "Rühre um".encode("cp1252")),
        ("/data.npz", "episode_2/meta.json", {"task": "Rühre um", "action": "joints"}),
        ("/data.npz", "episode_2/instruction.json", "Rühre um"),
    ],
)
def test_an_instruction_beside_an_episode_is_its_task(tmp_path, kind, name, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    (folder_of(tmp_path, kind) / name).write_bytes(data)
    assert load(tmp_path).episodes.table().task.tolist() == ["", "Rühre um", ""]
    (tmp_path / "task.txt").write_text("wipe")
    assert load(tmp_path, fields=[]).episodes.table().task.tolist() == ["wipe", "Rühre um", "wipe"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("instructions.json", '["lift", "wipe"]'),
        ("instructions.txt", "lift\nwipe\nstir\n"),
        ("metadata.json", '{"tasks": ["lift", "wipe"]}'),
    ],
)
def test_the_first_of_a_datasets_instructions_is_not_given_to_all(tmp_path, name, text):
    (folder_of(tmp_path, ".npz") / name).write_text(text)
    with pytest.warns(ReplayWarning, match="not whose each is.*instructions.json"):
        assert "task" not in load(tmp_path).episodes.table()


def test_a_rate_is_kept_only_if_the_episodes_agree_on_it(tmp_path):
    for number, fps in enumerate((30, 30, 10)):
        write(tmp_path / f"{number}.npz", episode(number, fps=fps))
    assert load(tmp_path, episodes=[0, 1]).info == {"fps": 30}
    with pytest.warns(ReplayWarning, match="10 to 30 steps a second"):
        assert load(tmp_path).info == {}


def test_attributes_and_strings_are_labels_and_a_damaged_note_is_warned_of(tmp_path):
    write(tmp_path / "episode_1.h5", episode(1), instruction="lift", fps=30)
    write(tmp_path / "episode_2.h5", episode(2, prompt=np.bytes_(b"wipe")), fps=30, operator="a")
    (tmp_path / "episode_2.json").write_text('{"task": "li')
    with pytest.warns(ReplayWarning, match="episode_2.json.*cannot be read"):
        buffer = load(tmp_path)
    table = buffer.episodes.table()
    assert (table.task.tolist(), table.operator.tolist()) == (["lift", "wipe"], ["", "a"])
    assert buffer.info == {"fps": 30}


def test_unnamed_arrays_make_up_the_observation_and_a_final_row_is_used(tmp_path):
    for number in range(2):
        arrays = {"joints": np.arange(4), "grip": np.ones(4), "actions": [1, 2, 3], "seed": 5}
        write(tmp_path / f"{number}.npz", arrays | {"gains": np.ones(9), "done": [0, 0, number]})
    buffer = load(tmp_path)
    assert buffer.episodes[1].next_obs["joints"].tolist() == [1, 2, 3]
    assert list(buffer.read().obs) == ["joints", "grip"]
    assert ends(buffer) == [(3, "truncated"), (3, "terminated")]


def test_flags_inside_a_file_end_episodes_unless_they_last_to_its_end(tmp_path):
    for name, done in (("a1", [0, 1, 0, 0]), ("a2", [0, 0, 1, 1])):
        write(tmp_path / f"{name}.npz", {"obs": np.arange(4), "action": np.ones(4), "done": done})
    with pytest.warns(ReplayWarning, match="1 episodes end inside files|flags lie inside"):
        buffer = load(tmp_path)
    assert ends(buffer) == [(2, "terminated"), (2, "truncated"), (4, "terminated")]
    assert buffer.episodes.table().source_episode.tolist() == [0, 0, 1]


def aloha(folder, number, compress):
    t = at(number)[:, None] + np.zeros(14)
    frames = np.broadcast_to(RGB, (len(t), 16, 24, 3))
    arrays = {"action": t + 0.5, "base_action": t[:, :2]}
    if compress:  # by OpenCV, which takes RGB for BGR
        jpeg = np.frombuffer(encoded(np.ascontiguousarray(frames[0, ..., ::-1]), "JPEG"), np.uint8)
        frames = np.tile(np.pad(jpeg, (0, 10 + number)), (len(t), 1))
        arrays["compress_len"] = np.full((2, len(t)), len(jpeg), np.float32)
    arrays["observations"] = {"qpos": t, "images": {"top": frames, "wrist": frames}}
    return write(folder / f"episode_{number}.hdf5", arrays, sim=False, compress=compress)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("lazy", [False, True])
def test_alohas_frames_are_rgb_however_they_are_stored(tmp_path, compress, lazy):
    paths = [aloha(tmp_path, number, compress) for number in (0, 10, 2)]
    for path, numbers in ((tmp_path, (0, 2, 10)), (paths[0].rename(tmp_path / "._"), [0])):
        numbers = numbers[path == tmp_path :]
        steps = load(path, lazy=lazy).read()
        assert steps.obs["qpos"][:, 0].tolist() == np.concatenate(list(map(at, numbers))).tolist()
        assert (steps.action == steps.obs["qpos"] + 0.5).all() and "compress_len" not in steps
        assert steps.obs["images"]["top"].shape[1:] == (16, 24, 3)
        assert np.abs(steps.obs["images"]["wrist"] - RGB.astype(int)).max() <= 2


def test_aloha_episodes_that_are_stored_differently_are_told_apart(tmp_path):
    for number in range(3):
        aloha(tmp_path, number, number == 1)
    with pytest.raises(FormatError, match="is encoded in the episode 'episode_1.hdf5'"):
        load(tmp_path)


@contextmanager
def few_files(more):
    resource = pytest.importorskip("resource", reason="needs POSIX")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", ["z.npz", "hdf5", "groups"])
def test_a_folder_takes_few_open_files(tmp_path, kind):
    (folder := tmp_path / "data").mkdir()
    for number in range(45):
        arrays = episode(number)
        with_groups = {"traj_0": arrays} if kind == "groups" else arrays
        path = write(folder / f"{number}.{'h5' if kind == 'groups' else kind}", with_groups)
        if kind != "z.npz":  # chunks are read through HDF5, which needs the file open
            with h5py.File(path, "r+") as file:
                group = file.get("traj_0", file)["obs"]
                group.create_dataset("rgb", data=group.pop("rgb")[:], compression="gzip")
    with few_files(40):
        for options in ({}, {"cache": tmp_path / "cache", "progress": False}):
            assert_holds(load(folder, threads=2, **options), range(45))


@pytest.mark.parametrize("kind", [".npz", ".h5"])
def test_a_lone_flag_is_the_last_steps_and_a_lone_number_is_no_column(tmp_path, kind):
    for number in (1, 2):
        lone = {"episode_id": number, "terminated": number == 2, "truncated": [False]}
        path = write(tmp_path / f"episode_{number}{kind}", episode(number, **lone))
    assert ends(load(tmp_path)) == [(3, "truncated"), (4, "terminated")]
    assert ends(load(path)) == [(4, "terminated")]


def test_a_file_named_as_an_episode_is_flat_if_it_holds_several(tmp_path):
    path = write(tmp_path / "episode_2.npz", episode(2, done=[0, 1, 0, 1]))
    assert load(path, episodes=[1]).read().obs["pos"].tolist() == [202, 203]
    with pytest.warns(ReplayWarning, match="flags lie inside"):
        assert ends(load(write(path, episode(2, done=[0, 0, 1, 1])))) == [(4, "terminated")]
