"""Labels, the episode table, copied episodes, open streams and `info`."""

import copy
import enum
import json
import multiprocessing
import pickle

import numpy as np
import pytest
from helpers import add_episode, buffer_of

import replaybank as rb
from replaybank import Buffer, InputError, Sampler


def labelled(**options):
    buffer = Buffer(20, **options)
    for start, length in ((0, 3), (10, 2), (20, 4)):
        add_episode(buffer, start, length)
    buffer.label([0, 3, 5], task=["lift", "push", "lift"], context=[[1, 2], [3, 4], [5, 6]])
    return buffer


def test_the_table_has_a_row_for_each_whole_episode_and_the_labels_that_all_have():
    buffer = Buffer(8)
    add_episode(buffer, 0, 3)  # which loses its first step
    add_episode(buffer, 10, 2, rewards=[1, 2.5])
    add_episode(buffer, 20, 3, end="truncated", rewards=[1, 1, -4])
    add_episode(buffer, 30, 1, end=None)
    buffer.label([4, 5], split=["train", "test"])
    buffer.label([1, 4, 8], partial=1)
    table = buffer.episodes.table()
    assert {name: column.tolist() for name, column in table.items()} == {
        "first_id": [3, 5],
        "length": [2, 3],
        "reward_sum": [3.5, -2],
        "terminated": [True, False],
        "split": ["train", "test"],
    }
    assert Buffer(4).episodes.table().size == 0


def test_a_mask_from_the_table_picks_a_subset_which_keeps_labels_and_info():
    buffer = labelled()
    buffer.info["names"] = ["x"]
    subset = buffer.subset(where=buffer.episodes.table().task == "lift")
    buffer.info["names"].append("y")
    assert subset.episodes.table().context.tolist() == [[1, 2], [5, 6]]
    assert subset.info == {"names": ["x"]}


def test_a_table_from_before_a_restore_is_refused(tmp_path):
    buffer = labelled()
    table = buffer.episodes.table()
    rb.save(buffer_of(1, 1, 1, 1, 1, 1, capacity=20), tmp_path)
    rb.restore(buffer, tmp_path)
    with pytest.raises(InputError, match="before the buffer was restored"):
        buffer.label(table.first_id, split="train")


@pytest.mark.parametrize("view", [rb.Transition(3, 0.9), rb.Sequence(2, burn_in=1), rb.Episode()])
def test_labels_come_only_when_named_with_one_entry_a_row(view):
    buffer = labelled()
    usual = Sampler(buffer, view=view).read([3, 5])
    batch = Sampler(buffer, view=view, fields=["*", "task", "context"]).read([3, 5])
    assert batch.task.tolist() == ["push", "lift"]
    assert batch.context.tolist() == [[3, 4], [5, 6]]
    assert {name: batch[name] for name in batch.keys() - {"task", "context"}} == usual
    assert buffer.read(fields=["*"]) == buffer.read()


def test_a_reward_function_sees_the_labels_that_are_named():
    reward = lambda steps: steps.context[:, 0]  # noqa: E731
    sampler = Sampler(
        labelled(), view=rb.Transition(2, 1.0), reward=reward, fields=["*", "context"]
    )
    assert sampler.read([0, 3, 8]).reward.tolist() == [2, 6, 5]


def test_text_stays_numpy_in_torch_and_jax():
    batch = Sampler(labelled(), fields=["obs", "task"]).read([0, 3])
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)
        converted = getattr(batch, f"to_{framework}")()
        assert type(converted.task) is np.ndarray and type(converted.obs) is not np.ndarray
        assert converted.task.tolist() == ["lift", "push"]


def test_a_mix_merges_text_of_any_lengths_and_pads_no_label():
    short, long = buffer_of(2), buffer_of(5)
    short.label(0, task="a", context=[1, 2])
    long.label(0, task="b" * 100, context=[3, 4])
    options = {"view": rb.Episode(), "fields": ["*", "task", "context"]}
    batch = rb.Mix({"short": Sampler(short, **options), "long": Sampler(long, **options)}).sample(4)
    assert batch.task.tolist() == [["a", "b" * 100][source] for source in batch.source]
    assert batch.context.tolist() == [[[1, 2], [3, 4]][source] for source in batch.source]


def test_a_mix_refuses_text_beside_numbers():
    buffers = {"a": buffer_of(2), "b": buffer_of(2)}
    buffers["a"].label(0, task="1")
    buffers["b"].label(0, task=1)
    with pytest.raises(InputError, match="'task' has dtype"):
        rb.Mix({name: Sampler(b, fields=["task"]) for name, b in buffers.items()}).sample(2)


class Task(str, enum.Enum):  # noqa: UP042, whose str() is not its value
    LIFT = "lift the cube"


@pytest.mark.parametrize(
    "texts",
    [
        ["lift the cube", "ünï ✓\n"],
        ("lift the cube", "ünï ✓\n"),
        [Task.LIFT, np.str_("ünï ✓\n")],
        np.array(["lift the cube", "ünï ✓\n"], object),
        np.array(["lift the cube", "ünï ✓\n"], ">U20"),
    ],
)
def test_text_is_taken_in_any_form(texts):
    buffer = buffer_of(1, 1)
    buffer.label([0, 1], task=texts)
    assert buffer.episodes.table().task.tolist() == ["lift the cube", "ünï ✓\n"]


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([0, 3], {"new": [1, 2, 3]}, "a value for each id"),
        ([0, 3], {"context": [7, 8]}, r"has shape \(2,\), not \(\)"),
        (0, {"context": [1, 2, 3]}, r"has shape \(2,\), not \(3,\)"),
        (0, {"context": [0.5, 1]}, "cannot hold its value 0.5"),
        (0, {"context": ["a", "b"]}, "holds numbers, not text"),
        (0, {"task": 3}, "holds text, not numbers"),
        (0, {"task": b"lift"}, "holds bytes; decode"),
        (0, {"task": "lift\0"}, "null character"),
        ([0, 3], {"task": ["lift", 3]}, "both text and 3"),
        ([0, 3], {"task": ["lift", None]}, "both text and None"),
        ([0, 3], {"new": [[1], [2, 3]]}, "cannot be read as an array"),
        (0, {"new": None}, "must be a number"),
        (0, {"new": {"a": 1}}, "must be a number"),
        (0, {"reward": 1}, "reserved"),
        (0, {"length": 1}, "episode table has already"),
        (0, {"note": 1}, "a value for each step"),
        (99, {"new": 1}, "never given out"),
        (0.5, {"new": 1}, "must be integers"),
    ],
)
def test_a_bad_label_changes_nothing(ids, labels, message):
    buffer = labelled()
    buffer.annotate("note", np.arange(9))
    before = buffer.episodes.table()
    with pytest.raises(InputError, match=message):
        buffer.label(ids, **{"task": "changed", "first": 1, **labels})
    assert buffer.episodes.table() == before
    with pytest.raises(InputError, match="no field 'first'"):
        buffer.read(fields=["first"])


def test_an_array_for_an_episodes_ids_warns_that_it_was_taken_for_a_value_each():
    buffer = buffer_of(3)
    with pytest.warns(rb.ReplayWarning, match="pass one id"):
        buffer.label([0, 1, 2], context=[4.0, 5.0, 6.0])
    assert buffer.episodes.table().context.tolist() == [6]


def test_reading_a_label_that_an_episode_lacks_raises():
    buffer = labelled()
    add_episode(buffer, 30, 2)
    with pytest.raises(InputError, match="episode of step 9 has no 'task'.*Has"):
        buffer.read([0, 9], ["task"])
    with pytest.raises(InputError, match="is a label; change it with label"):
        buffer.update([0], context=[[0, 0]])


def test_a_program_that_uses_a_labels_name_for_a_field_keeps_working():
    buffer = labelled()
    buffer.annotate("task", np.arange(9))
    assert buffer.read().task.tolist() == list(range(9))
    starred = Buffer(2)
    starred.add(0, 0, 0, 1, False, False, **{"*": 7})
    assert set(starred.read(fields=["*"])) == {"*", "id"}


@pytest.mark.parametrize("storage", ["memory", "directory", "shared"])
def test_labels_grow_with_the_episodes_and_go_with_them(storage, tmp_path):
    options = {"memory": {}, "directory": {"directory": tmp_path}, "shared": {"shared": True}}
    buffer, sizes = Buffer(100, **options[storage]), []
    for number in range(400):
        step = buffer.add(number, 0, 0, -1, True, False)
        buffer.label(step, name=f"{number}" * (1 + min(number, 99) // 9), goal=np.full(50, number))
        sizes.append(buffer.nbytes)
    table = buffer.episodes.table()
    assert table.name.tolist() == [f"{number}" * 12 for number in range(300, 400)]
    assert (table.goal == np.arange(300, 400)[:, None]).all()
    assert sizes[-1] == sizes[200] > sizes[0] * 4


def test_a_large_label_takes_room_for_the_episodes_and_not_for_the_capacity():
    buffer = buffer_of(3, capacity=10**7)
    buffer.label(0, goal_image=np.ones((224, 224, 3), np.uint8))
    assert 10**6 < buffer.nbytes < 10**7


def label_in_a_child(buffer):
    assert buffer.info == {"fps": 30} and buffer.open_streams == ()
    buffer.label(3, task="a far longer text than any before it", new=True)


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_filter_follows_another_processes_labels(method):
    buffer = labelled(shared=True)
    buffer.info["fps"] = 30
    add_episode(buffer, 30, 1, end=None)
    sampler = Sampler(buffer, where=["new", {"task": "a far longer text than any before it"}])
    assert not sampler.can_sample()
    child = multiprocessing.get_context(method).Process(target=label_in_a_child, args=(buffer,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert set(sampler.sample(50).id) == {3, 4}
    assert buffer.open_streams == (0,)


def version_of(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


def test_format_2_is_written_only_for_labels_and_info(tmp_path):
    buffer = buffer_of(2, 2)
    rb.save(Sampler(buffer, rb.Weighted("reward"), where=rb.Initial()), tmp_path)
    assert version_of(tmp_path) == 1
    buffer.label(0, task="lift")
    rb.save(buffer, tmp_path)
    assert version_of(tmp_path) == 2
    buffer.annotate("task", None)
    rb.save(buffer, tmp_path)
    assert version_of(tmp_path) == 1
    buffer.info["fps"] = 10
    rb.save(buffer, tmp_path)
    assert version_of(tmp_path) == 2


def test_labels_and_info_survive_every_kind_of_copy(tmp_path):
    buffer = labelled()
    buffer.info = {"fps": np.float32(30), "names": ("x", "y"), "std": np.ones(2)}
    rb.save(buffer, tmp_path)
    restored = buffer_of(1, capacity=20)
    restored.label(0, task=1, other=2)
    rb.restore(restored, tmp_path)
    for other in (
        restored,
        rb.load(tmp_path),
        pickle.loads(pickle.dumps(buffer)),
        copy.deepcopy(buffer),
    ):
        assert other.episodes.table() == buffer.episodes.table()
        assert other.info == {"fps": 30, "names": ["x", "y"], "std": [1, 1]}
    with pytest.warns(rb.ReplayWarning, match="the last were kept"):
        assert (
            rb.load(tmp_path, capacity=5).read(fields="task").task.tolist()
            == ["push"] + ["lift"] * 4
        )


def test_an_open_episode_keeps_its_label_while_no_step_of_it_is_held(tmp_path):
    buffer, restored = Buffer(2), Buffer(2)
    buffer.label(buffer.add(0, 0, 0, 1, False, False, stream="slow"), task="lift")
    add_episode(buffer, 10, 2)
    rb.save(buffer, tmp_path)
    rb.restore(restored, tmp_path)
    for each in (buffer, restored):
        assert each.open_streams == ("slow",)
        step = each.add(1, 0, 0, 2, False, False, stream="slow")
        assert each.read([step], "task").task.tolist() == ["lift"]


def test_info_that_is_not_json_is_refused_and_the_checkpoint_stands(tmp_path):
    buffer = labelled()
    rb.save(buffer, tmp_path)
    buffer.info["env"] = object()
    with pytest.raises(InputError, match="info must hold JSON values.*object"):
        rb.save(buffer, tmp_path)
    assert rb.load(tmp_path).info == {}
    with pytest.raises(InputError, match="info must be a dict"):
        buffer.info = [1]


def steps_with(buffer, count, first=0, **extras):
    for t in range(first, first + count):
        obs, next_obs = ({"state": float(n), "camera": [n, n]} for n in (t, t + 1))
        buffer.add(obs, t, 1.0, next_obs, False, False, **{k: v(t) for k, v in extras.items()})
    return buffer


def test_add_episode_takes_the_fields_that_the_buffer_has():
    online = steps_with(Buffer(9), 3, cost=float, log_prob=float)
    demos = Buffer(9)
    demos.add({"state": 9.0}, 0, 0, {"state": 10.0}, False, False, cost=0.0, pair=[0, 0], by=0)
    demos.annotate("log_prob", [7.0])
    ids = demos.add_episode(online.episode_of(1), pair=[1, 2], by=[4, 5, 6], cost=-1)
    episode = demos.episodes[0]
    assert ids.tolist() == episode.id.tolist() == [1, 2, 3]
    assert episode.truncated.tolist() == [False, False, True]
    assert episode.next_obs["state"].tolist() == [1, 2, 3]
    assert (episode.cost.tolist(), episode.log_prob.tolist()) == ([0, 1, 2], [0, 1, 2])
    assert (episode.pair.tolist(), episode.by.tolist()) == ([[1, 2]] * 3, [4, 5, 6])
    assert demos.open_streams == (0,)


def test_add_episode_cuts_where_rows_were_left_out():
    episode = steps_with(Buffer(9), 6, intervened=lambda t: t in (1, 2, 4)).episode_of(0)
    demos = Buffer(9)
    demos.add_episode(episode[episode.intervened])
    assert demos.add_episode(episode[:0]).size == 0
    assert [part.action.tolist() for part in demos.episodes] == [[1, 2], [4]]

    resting, demos = Buffer(9), Buffer(9)
    resting.extend([0] * 4, range(4), [0] * 4, [0] * 4, [0] * 4, [0] * 4)
    demos.add_episode(resting.read([0, 1, 3], ["*", "t"]))
    assert [part.action.tolist() for part in demos.episodes] == [[0, 1], [3]]


@pytest.mark.parametrize(
    ("change", "extras", "message"),
    [
        (lambda episode: episode, {}, "no 'cost'; fill it in"),
        (lambda episode: episode, {"cost": 0, "kost": 0}, "no extra field 'kost'"),
        (lambda episode: episode, {"cost": [0, 0]}, r"cost must have shape \(3,\)"),
        (lambda episode: episode, {"cost": 0, "task": "a"}, "'task' is a label"),
        (lambda episode: {**episode, "mask": [1, 1, 0]}, {"cost": 0}, "has padding"),
        (lambda episode: episode[0], {"cost": 0}, "one axis of time"),
        (lambda episode: {"obs": episode.obs}, {"cost": 0}, "has no 'action'"),
        (lambda episode: [episode], {"cost": 0}, "must be a Batch"),
    ],
)
def test_a_bad_episode_adds_nothing(change, extras, message):
    demos = steps_with(Buffer(9), 1, cost=float)
    with pytest.raises(InputError, match=message):
        demos.add_episode(change(steps_with(Buffer(9), 3).episode_of(0)), **extras)
    assert len(demos) == 1
