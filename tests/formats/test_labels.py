"""What `load` keeps of what files say about their episodes."""

import csv
import json
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from formats.samples import rows, write_hdf5, write_npz
from helpers import public_data

from replaybank import Buffer, InputError, ReplayWarning, Sampler, load, restore, save
from replaybank._formats.containers.npz import as_comment

DONES = np.array([0, 1, 0, 0, 1, 0, 1])
TASKS = ["lift the cup", "öffne (die) Tür, bitte", "=1+1"]
BY_STEP = np.repeat(TASKS, [2, 3, 2]).tolist()


def labelled(buffer, name):
    return buffer.episodes.table()[name].tolist()


def label_names(buffer):
    return set(buffer.episodes.table().keys()) - {"first_id", "length", "reward_sum", "terminated"}


@pytest.fixture(params=["dict", "npz", "hdf5", "parquet", "csv", "jsonl"])
def with_columns(request, tmp_path):
    """Saves seven steps in three episodes, with more columns."""

    def save(**more):
        columns = {
            name: np.asarray(v).tolist() for name, v in rows(7, terminated=DONES, **more).items()
        }
        steps = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        path = tmp_path / "data"
        if request.param == "dict":
            return columns
        if request.param == "npz":
            return write_npz(tmp_path, **columns)
        if request.param == "hdf5":
            return write_hdf5(tmp_path, columns)
        if request.param == "parquet":
            pq.write_table(pa.table(columns), path, row_group_size=3)
        elif request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, steps)))
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([columns, *(step.values() for step in steps)])
        return path

    return save


@pytest.mark.parametrize("pick", [None, [2, 0], [1, 1]])
def test_text_that_is_constant_in_each_episode_becomes_a_label(with_columns, pick):
    buffer = load(with_columns(task=BY_STEP, operator=list("aabbbaa")), episodes=pick)
    positions = pick or [0, 1, 2]
    assert labelled(buffer, "source_episode") == positions
    assert labelled(buffer, "task") == [TASKS[at] for at in positions]
    assert labelled(buffer, "operator") == ["aba"[at] for at in positions]
    assert "task" not in buffer.read()


def test_text_that_changes_within_an_episode_is_skipped(with_columns):
    with pytest.warns(ReplayWarning, match="skipped 'event'"):
        buffer = load(with_columns(event=["", "", "", "bump", "", "", ""]))
    assert label_names(buffer) == {"source_episode"}


def test_an_instruction_is_the_task_whatever_fields_keeps(with_columns):
    path = with_columns(language_instruction=["", "", *BY_STEP[2:]], operator=list("aabbbaa"))
    for fields in ([], ["task"]):
        buffer = load(path, fields=fields)
        assert labelled(buffer, "task") == ["", *TASKS[1:]]
        assert "operator" not in label_names(buffer)


def test_columns_can_say_which_text_is_the_task(with_columns):
    path = with_columns(goal=BY_STEP, instruction=list("aabbbaa"))
    assert labelled(load(path, columns={"task": "goal"}), "task") == TASKS


def test_every_layout_of_arrays_keeps_its_text(tmp_path):
    cube = {"obs": np.ones((3, 4, 2)), "actions": np.ones((3, 4, 2)), "rewards": np.ones((3, 4))}
    assert labelled(load({**cube, "task": TASKS}, episodes=[2, 1]), "task") == TASKS[:0:-1]
    flat = {"observations": np.ones(7), "actions": np.ones(7), "rewards": np.ones(7)}
    ogbench = load({**flat, "terminals": DONES, "task": BY_STEP}, format="ogbench")
    assert labelled(ogbench, "task") == TASKS
    root = zarr.open_group(tmp_path, mode="w")
    for name, values in rows(7).items():
        root.create_array(f"data/{name}", data=values)
    root.create_array("meta/episode_ends", data=np.array([2, 5, 7]))
    root.create_array("data/task", shape=(7,), dtype=str)[:] = np.array(BY_STEP)
    assert labelled(load(tmp_path), "task") == TASKS


def test_numbers_called_task_or_source_episode_stay_fields(with_columns):
    buffer = load(with_columns(task=np.arange(7), source_episode=np.arange(7) + 5, prompt=BY_STEP))
    steps = buffer.read()
    assert (steps.task.tolist(), steps.source_episode.tolist()) == ([*range(7)], [*range(5, 12)])
    assert label_names(buffer) == {"prompt"}


def test_text_under_a_name_that_a_label_cannot_have_is_renamed():
    with pytest.warns(ReplayWarning, match="loaded as 'file_source'"):
        buffer = load(rows(7, terminated=DONES, source=BY_STEP))
    assert labelled(buffer, "file_source") == TASKS


def test_one_string_serves_all_episodes_and_one_each_serves_each(tmp_path):
    buffer = load(
        write_npz(tmp_path, **rows(7, terminated=DONES, robot="arm", task=TASKS)), episodes=[2]
    )
    assert (labelled(buffer, "robot"), labelled(buffer, "task")) == (["arm"], TASKS[2:])


def test_episodes_that_only_jumps_end_are_numbered_as_episodes_picks_them():
    steps = rows(5, next_obs=[1, 9, 3, 4, 9], task=list("aabbb"))
    assert labelled(load(steps), "source_episode") == [0, 1]
    picked = load(steps, episodes=[1])
    assert (labelled(picked, "source_episode"), labelled(picked, "task")) == ([1], ["b"])


def test_an_episode_that_lost_its_start_keeps_its_labels():
    with pytest.warns(ReplayWarning, match="capacity"):
        buffer = load(rows(7, terminated=DONES, task=BY_STEP), capacity=4)
    steps = buffer.read(fields=["task", "source_episode"])
    assert (steps.task.tolist(), steps.source_episode.tolist()) == (BY_STEP[3:], [1, 1, 2, 2])


def test_rows_that_a_table_sorts_keep_their_text(tmp_path):
    lines = ["episode,t,obs,action,reward,task", "1,0,5,0,0,b", "0,1,1,0,0,a", "0,0,0,0,0,a"]
    (tmp_path / "log.csv").write_text("\n".join([*lines, "1,1,6,0,0,b"]))
    with pytest.warns(ReplayWarning, match="sorted"):
        steps = load(tmp_path / "log.csv", fields=[]).read(fields=["obs", "task"])
    assert dict(zip(steps.obs.tolist(), steps.task, strict=True)) == {
        0: "a",
        1: "a",
        5: "b",
        6: "b",
    }


def robomimic(path):
    with h5py.File(path, "w") as file:
        for number, length in ((0, 2), (2, 0), (5, 3), (10, 2)):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(rows(length))
            demo["scene"] = np.array([b"kitchen %d" % number] * length, "S10")
            demo.attrs.update(model_file="<mujoco/>", operator=f"person {number}")
        file["data/demo_5"].attrs["ep_meta"] = json.dumps({"lang": "wipe"})
        file["data"].attrs["env_args"] = '{"env_name": "Lift", "env_kwargs": {"control_freq": 20}}'
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": '"lift it"'})
        file["mask/train"] = np.array(["demo_0", "demo_10", "demo_99"], "S")
        file["mask/better"] = np.array(["demo_10", "demo_5"], "S")
    return path


def test_robomimic_gives_tasks_splits_and_its_environment(tmp_path):
    with pytest.warns(ReplayWarning, match="no steps"):
        buffer = load(robomimic(tmp_path / "a.h5"))
    assert {name: labelled(buffer, name) for name in label_names(buffer)} == {
        "source_episode": [0, 2, 3],
        "task": ["lift it", "wipe", "lift it"],
        "operator": ["person 0", "person 5", "person 10"],
        "scene": ["kitchen 0", "kitchen 5", "kitchen 10"],
        "split_train": [True, False, True],
        "split_better": [False, True, True],
    }
    both = Sampler(buffer, where=["split_train", "split_better"], fields=["source_episode"])
    assert set(both.sample(20).source_episode) == {3}
    assert (buffer.info["env_id"], buffer.info["fps"]) == ("Lift", 20)
    assert buffer.info["env_args"]["env_kwargs"] == {"control_freq": 20}
    assert labelled(load(tmp_path / "a.h5", episodes="better"), "source_episode") == [2, 3]


def test_minari_gives_its_metadata():
    info = load(public_data("minari/door-human-v2"), episodes=[3], fields=[]).info
    assert (info["env_id"], info["dataset_id"]) == ("AdroitHandDoor-v1", "D4RL/door/human-v2")
    assert info["ref_max_score"] == 2940.578369140625
    assert json.loads(json.dumps(info, allow_nan=False)) == info


def noted(folder, note):
    path = write_npz(folder, **rows(7, terminated=DONES))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = as_comment(note if isinstance(note, str) else json.dumps(note))
    return path


def test_an_exports_note_gives_labels_and_info(tmp_path):
    z = {"dtype": "float16", "values": [[1, 2], None, [5, 6]]}
    path = noted(tmp_path, {"info": {"fps": 5}, "labels": {"z": z}})
    buffer = load(path, episodes=[2, 1])
    assert buffer.info == {"fps": 5}
    z = buffer.read([0], ["z"]).z
    assert (z.tolist(), z.dtype) == ([[5, 6]], np.float16)
    with pytest.raises(InputError, match="z"):
        buffer.read([2], ["z"])


@pytest.mark.parametrize(
    "note",
    [
        "{",
        {"labels": {"z": {"dtype": "str", "values": ["of two", "episodes"]}}},
        {"labels": {"z": {"dtype": "object", "values": [1, 2, 3]}}},
        {"labels": {"z": {"dtype": "int8", "values": [1, [2], 300]}}},
    ],
)
def test_a_note_that_does_not_fit_is_skipped(tmp_path, note):
    with pytest.warns(ReplayWarning, match="skipped the label"):
        assert label_names(load(noted(tmp_path, note))) == {"source_episode"}


@pytest.mark.parametrize("pick", [None, [2, 0]])
def test_source_episode_is_saved(tmp_path, pick):
    buffer = load(rows(7, terminated=DONES), episodes=pick, capacity=7)
    buffer.add(0.0, 0, 0, 1.0, True, False)  # which evicts a step if the buffer is full
    save(buffer, tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1
    restore(fresh := Buffer(7), tmp_path)
    expected = buffer.read(buffer.ids[:-1], ["source_episode"])
    for restored in (fresh, load(tmp_path)):
        assert restored.read(expected.id, ["source_episode"]) == expected
        with pytest.raises(InputError, match="source_episode"):
            restored.read(buffer.ids[-1:], ["source_episode"])


def test_extras_adds_constant_fields_in_the_dtypes_of_like():
    online = Buffer(4)
    online.add(0.0, 0, 0, 1.0, False, False, intervened=True, gain=np.ones(2, np.float32))
    extras = {"intervened": False, "gain": [1, 2]}
    steps = load(rows(7, terminated=DONES), like=online, extras=extras).read()
    assert steps.intervened.tolist() == [False] * 7
    assert (steps.gain.tolist(), steps.gain.dtype) == ([[1, 2]] * 7, np.float32)


@pytest.mark.parametrize(
    ("extras", "named"),
    [({"cost": 0}, "file has too"), ({"mask": 1}, "reserved"), ({"a": "b"}, "a"), ([1], "map")],
)
def test_bad_extras_are_refused(extras, named):
    with pytest.raises(InputError, match=named):
        load(rows(7, terminated=DONES, cost=np.ones(7)), extras=extras)
