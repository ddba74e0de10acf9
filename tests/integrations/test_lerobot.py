"""The LeRobot integration, without LeRobot. `make test-lerobot` compares it with the real one."""

import dataclasses
import json
import pickle
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from frames.videos import number_of, numbered
from helpers import ROOT, add_goal_episode, assert_drawn_as, public_data, reached, sparse_reward
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank._frames import FrameReader
from replaybank.integrations.lerobot import LeRobotView, Metadata, to_lerobot
from replaybank.integrations.torch import ReplayDataset

files = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "lerobot_files.py")))

FPS, LENGTHS, TASKS = 10, (7, 1, 12, 4), ("stack", "push", "push", "stack")
STARTS = np.cumsum([0, *LENGTHS])
TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
OFFSETS = {TOP: [-3, 0], WRIST: [2, -1, 2], STATE: [-20, 1], "action": [0, 1, 2, 5]}
INDEX_COLUMNS = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
AFTER_THE_STEP = {"next.reward", "next.done", "next.truncated"}


def view_of(offsets, **options):
    deltas = {key: [step / FPS for step in steps] for key, steps in offsets.items()}
    return LeRobotView(deltas, fps=FPS, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """In row i the state is (i, -i), the action (i + 100, 0), and the cameras show i and i + 50."""
    root = tmp_path_factory.mktemp("demos")
    for camera, first in ((TOP, 0), (WRIST, 50)):
        frames = (numbered(first + row, 64, 96) for row in range(STARTS[-1]))
        files.write_video(files.video_path(root, camera), frames, FPS)
    episodes = []
    for task, rows in zip(TASKS, np.split(np.arange(STARTS[-1]), STARTS[1:-1]), strict=True):
        columns = {
            STATE: np.float32([rows, -rows]).T,
            "action": np.float64([rows + 100, 0 * rows]).T,
            "next.reward": np.float32(rows / 2),
            "next.done": rows == rows[-1],
        }
        episodes.append(files.Episode(task, columns))
    files.write_tables(root, episodes, dict.fromkeys((TOP, WRIST), (64, 96, 3)), FPS)
    return root


@pytest.fixture
def demos(root):
    return rb.load(root, lazy=True)


def add_online(buffer, rows, ends=True, stream=0):
    """Steps like the dataset's, for the rows of these numbers."""

    def obs(row):
        images = {"top": numbered(row, 64, 96), "wrist": numbered(row + 50, 64, 96)}
        return {"state": np.float32([row, -row]), "images": images}

    for row in rows:
        step = (obs(row), [row + 100.0, 0.0], row / 2, obs(row + 1), ends and row == rows[-1])
        buffer.label(buffer.add(*step, False, stream=stream), task="online")
    return buffer


def rows_shown(batch, key):
    """The row that each of a key's values is from."""
    if key in (TOP, WRIST):
        return number_of(batch[key].movedim(-3, -1).numpy()) - 50 * (key == WRIST)
    return batch[key][..., 0].numpy() - 100 * (key == "action")


def assert_rows(batch, rows, firsts, lasts, offsets=OFFSETS):
    for key, steps in offsets.items():
        wanted = np.add.outer(rows, steps)
        nearest = wanted.clip(np.reshape(firsts, (-1, 1)), np.reshape(lasts, (-1, 1)))
        np.testing.assert_array_equal(rows_shown(batch, key), nearest, key)
        np.testing.assert_array_equal(batch[f"{key}_is_pad"], wanted != nearest, key)


def assert_dataset_rows(batch):
    rows = batch["index"].numpy()
    episodes = STARTS.searchsorted(rows, "right") - 1
    assert_rows(batch, rows, STARTS[episodes], STARTS[episodes + 1] - 1)
    assert batch["task"] == [TASKS[episode] for episode in episodes]
    assert batch["episode_index"].tolist() == episodes.tolist()
    assert batch["frame_index"].tolist() == (rows - STARTS[episodes]).tolist()


def as_uint8(batch):
    return to_lerobot(batch, return_uint8=True)


@pytest.mark.parametrize("mode", ["eager", "lazy", "cache"])
@pytest.mark.parametrize("episodes", [None, [2, 3]])
def test_each_key_is_read_at_its_own_offsets(root, tmp_path, mode, episodes):
    options = {"eager": {}, "lazy": {"lazy": True}, "cache": {"cache": tmp_path}}[mode]
    demos = rb.load(root, episodes=episodes, **options)
    assert_dataset_rows(as_uint8(rb.Sampler(demos, view=view_of(OFFSETS)).read(demos.ids[::-1])))


def test_keys_types_and_shapes_are_lerobots(demos):
    drawn = rb.Sampler(demos, view=view_of({"action": [0], WRIST: [0]})).read([6, 8])
    batch = to_lerobot(drawn)
    assert type(batch) is dict and batch.pop("task") == ["stack", "push"]
    assert type(batch.pop("id")) is np.ndarray
    assert {key: (*value.shape, value.dtype) for key, value in batch.items()} == {
        **dict.fromkeys((TOP, WRIST), (2, 3, 64, 96, torch.float32)),
        STATE: (2, 2, torch.float32),
        "action": (2, 1, 2, torch.float32),
        **dict.fromkeys(("action_is_pad", f"{WRIST}_is_pad"), (2, 1, torch.bool)),
        **dict.fromkeys(INDEX_COLUMNS, (2, torch.int64)),
        **dict.fromkeys(("timestamp", "next.reward"), (2, torch.float32)),
        **dict.fromkeys(("next.done", "next.truncated"), (2, torch.bool)),
    }
    assert batch["next.reward"].tolist() == [3, 4] and batch["next.done"].tolist() == [True, False]
    assert torch.equal(batch[TOP], as_uint8(drawn)[TOP] / 255)


def test_only_the_frames_asked_for_are_decoded(demos, monkeypatch):
    asked, read = [], FrameReader.read

    def counting(self, requests):
        asked.extend(np.size(request.refs) for request in requests)
        return read(self, requests)

    monkeypatch.setattr(FrameReader, "read", counting)
    view = view_of({TOP: [-3, 0], "action": range(10)})
    rb.Sampler(demos, view=view).read([12])
    assert sorted(asked) == [1, 2]
    asked.clear()
    batch = rb.Sampler(demos, view=view, fields=["obs.images.top", "action"]).read([12])
    assert asked == [2]
    assert set(batch) == {TOP, f"{TOP}_is_pad", "action", "action_is_pad", "task", "id"}.union(
        INDEX_COLUMNS
    )


def test_open_interleaved_and_evicted_episodes_are_never_joined_or_called_ended():
    online = rb.Buffer(14)
    for t in range(8):
        add_online(online, [200 + t], ends=t == 7, stream="finished")
        add_online(online, [300 + t], ends=False, stream="open")
    sampler = rb.Sampler(online, view=view_of(OFFSETS))
    batch = as_uint8(next(sampler.epoch(99)))
    rows = batch["next.reward"].numpy() * 2
    assert sorted(rows) == [*range(201, 208), 301, 302]  # five more actions must be there
    assert_rows(batch, rows, rows // 100 * 100 + 1, rows // 100 * 100 + 7)
    np.testing.assert_allclose(batch["timestamp"], rows % 100 / FPS)
    assert batch["index"].tolist() == batch["id"].tolist()


def test_the_last_frames_can_be_left_out(demos):
    sampler = rb.Sampler(demos, view=view_of({}, drop_n_last_frames=4), fields=["action"])
    assert sorted(next(sampler.epoch(99))["index"]) == [0, 1, 2, *range(8, 16)]


def test_filters_and_weights_choose_the_rows(demos):
    demos.label(STARTS[:-1], share=[1.0, 9.0, 9.0, 3.0])
    options = {"where": {"task": "stack"}, "fields": ["action"], "seed": 0}
    sampler = rb.Sampler(demos, rb.Weighted("share"), view_of({"action": [0, 1]}), **options)
    assert_drawn_as(sampler.sample(2000).episode_index, {0: 7 * 1, 3: 4 * 3})


def test_ranks_and_workers_cover_an_epoch_once(demos):
    sampler, seen = rb.Sampler(demos, view=view_of(OFFSETS), seed=0), []
    for rank in range(2):
        dataset = ReplayDataset(sampler.epoch(3, number=1, rank=rank, world_size=2))
        for batch in DataLoader(dataset, None, num_workers=2 * rank, collate_fn=as_uint8):
            assert_dataset_rows(batch)
            seen += batch["index"].tolist()
    assert sorted(seen) == list(range(STARTS[-1]))


def mix_of(demos, online):
    sources = {"demos": demos, "online": online}
    samplers = {k: rb.Sampler(b, rb.Prioritized(), view_of(OFFSETS)) for k, b in sources.items()}
    return rb.Mix(samplers, "priority", seed=0)


def test_rows_are_written_into_an_earlier_batch(demos):
    online = add_online(rb.Buffer(50), range(200, 206))
    plain, writing = mix_of(demos, online), mix_of(demos, online)
    for first, second in ((plain, writing), (plain.samplers["demos"], writing.samplers["demos"])):
        out, _ = second.sample(3).to_torch(), first.sample(3)
        assert all(second.sample(3, out=out) == first.sample(3) for _ in range(3))


def test_a_mix_with_online_steps_follows_priorities_and_resumes(root, demos, tmp_path):
    mix = mix_of(demos, online := rb.Buffer(50))
    assert_dataset_rows(as_uint8(mix.sample(4)))
    add_online(online, range(200, 206))
    batch = as_uint8(mix.sample(200))
    is_online = batch["source"].numpy() == 1
    assert set(np.array(batch["task"])[is_online]) == {"online"}
    tensors = {key: value[is_online] for key, value in batch.items() if key != "task"}
    assert_rows(tensors, tensors["next.reward"].numpy() * 2, 200, 205)
    mix.update_priorities(batch["id"], is_online * 1.0)
    assert mix.sample(20).source.all()

    rb.save(mix, tmp_path / "replay")
    resumed, copied = mix_of(rb.load(root, lazy=True), rb.Buffer(50)), pickle.dumps(mix)
    rb.restore(resumed, tmp_path / "replay")
    assert resumed.sample(8) == pickle.loads(copied).sample(8) == mix.sample(8)


@pytest.mark.parametrize("transform", [None, {TOP: np.flipud}])
def test_a_mixes_rows_are_its_sources_own(demos, transform):
    online, view = add_online(rb.Buffer(9), range(200, 206)), view_of(OFFSETS)
    samplers = {"demos": rb.Sampler(demos, view=view, transform=transform)}
    mix = rb.Mix({**samplers, "online": rb.Sampler(online, view=view)}, seed=0)
    for batch in (mix.sample(9), next(mix.epoch(9))):
        for source, (name, ids) in enumerate(mix.split(batch.id).items()):
            part, own = batch[batch.source == source], mix.samplers[name].read(ids)
            assert all(np.array_equal(part[key], own[key]) for key in own.keys() - {"id"})


def test_sources_with_different_cameras_are_refused(root, demos):
    def mix_with(**options):
        other = rb.Sampler(rb.load(root, lazy=True, **options), view=view_of({TOP: [-1, 0]}))
        return rb.Mix({"a": rb.Sampler(demos, view=other.view), "b": other})

    with pytest.raises(rb.InputError, match="image_size="):
        mix_with(image_size=(32, 32)).sample(2)
    with pytest.raises(rb.InputError, match="different cameras.*fields="):
        mix_with(fields=["obs.state", "obs.images.top"]).sample(2)


@pytest.mark.parametrize("reward", [-1.0, lambda steps: -steps.obs["state"][:, 0]])
def test_rewards_can_be_replaced_and_keys_transformed(demos, reward):
    view, transform = view_of({**OFFSETS, "next.reward": [0, 1]}), {"timestamp": np.negative}
    batch = as_uint8(rb.Sampler(demos, view=view, reward=reward, transform=transform).read([5, 6]))
    assert_dataset_rows(batch)
    expected = [[-5, -6], [-6, -6]] if callable(reward) else [[-1, -1], [-1, -1]]
    assert batch["next.reward"].tolist() == expected and (batch["timestamp"] < 0).all()


def test_a_relabelled_goal_that_ends_the_episode_pads_what_follows():
    add_goal_episode(buffer := rb.Buffer(9), 0, 6)
    view = view_of({"next.reward": range(6), "action": range(6)})
    hindsight = rb.Hindsight(sparse_reward, terminated=reached)
    batch = rb.Sampler(buffer, view=view, hindsight=hindsight, seed=0).sample(50)
    rows = batch[batch.relabeled]
    wanted, last = rows.id[:, None] + np.arange(6), rows["observation.desired_goal"] - 1
    assert (last < 5).any()
    np.testing.assert_array_equal(rows.action, np.minimum(wanted, last))
    np.testing.assert_array_equal(rows.action_is_pad, wanted > last)
    np.testing.assert_array_equal(rows["next.reward"], -1 * (wanted < last))


@pytest.mark.parametrize("storage", [{"shared": True}, {"compress": True}, {"frame_stack": 3}])
def test_storage_does_not_change_the_rows(storage):
    frames = np.arange(13, dtype=np.uint8)[:, None, None].repeat(40, 1).repeat(40, 2)
    view, rows = view_of({"observation.image": [-2, 0], "action": [0, 1]}), []
    for buffer in (rb.Buffer(8), rb.Buffer(8, **storage)):
        for t in range(10):
            buffer.add(frames[t : t + 3], t, 0, frames[t + 1 : t + 4], t == 9, False)
        rows.append(rb.Sampler(buffer, view=view).read(buffer.ids))
    assert rows[0] == rows[1]


def test_a_files_own_keys_and_changing_tasks_are_kept(root, tmp_path):
    keys = (STATE, f"{STATE}.gripper", "action", "annotation.human.validity")
    columns = {key: np.float32([[at, 0], [at, 1], [at, 2]]) for at, key in enumerate(keys)}
    files.write_tables(tmp_path, [files.Episode(task, columns) for task in "ab"], {}, FPS)
    table = pq.read_table(path := next(tmp_path.glob("data/*/*")))
    at = table.column_names.index("task_index")
    pq.write_table(table.set_column(at, "task_index", pa.array([0, 1, 0, 1, 1, 1])), path)
    with pytest.warns(rb.ReplayWarning):  # it has no rewards
        demos = rb.load(tmp_path)
    sampler = rb.Sampler(demos, view=view_of({}))
    batch = sampler.read(demos.ids)
    assert [batch[key][0, 0] for key in keys] == [0, 1, 2, 3]
    assert "".join(batch.task) == "ababbb"
    demos.label(3, task="c")
    assert "".join(sampler.read(demos.ids).task) == "abaccc"


@pytest.mark.parametrize(
    ("obs", "key", "shape", "value"),
    [
        (np.full(3, 51), STATE, (3,), 51),
        (np.full((6, 8, 3), 51, np.uint8), "observation.image", (3, 6, 8), 0.2),
        (np.full((3, 6, 8), 51, np.uint8), "observation.image", (3, 6, 8), 0.2),
        ({"depth": np.full((6, 8, 1), 510, np.uint16)}, "observation.depth", (1, 6, 8), 510),
        ((0.5, np.ones((2, 2))), "observation.1", (2, 2), 1),
    ],
)
def test_any_buffers_observations_get_lerobots_form(obs, key, shape, value):
    buffer = rb.Buffer(5)
    buffer.add(obs, 0, 0, obs, True, False)
    batch = to_lerobot(rb.Sampler(buffer, view=view_of({key: [-1, 0]})).sample(4))
    assert batch[key].shape == (4, 2, *shape) and "task" not in batch
    np.testing.assert_allclose(batch[key], value)
    mean = Metadata(buffer).stats[key]["mean"]
    np.testing.assert_allclose(batch[key].numpy() - mean, 0, atol=1e-6)


def test_depth_is_given_in_millimetres():
    buffers = {unit: rb.Buffer(5) for unit in ("m", "mm")}
    for unit, depth in (("m", 0.5), ("mm", 500)):
        obs = {"depth": np.full((40, 40, 1), depth, np.float32)}
        buffers[unit].add(obs, 0, 0, obs, True, False)
        buffers[unit].info["depth_units"] = {"obs.depth": unit}
        assert Metadata(buffers[unit]).stats["observation.depth"]["mean"] == 500
    mix = rb.Mix({unit: rb.Sampler(buffer, view=view_of({})) for unit, buffer in buffers.items()})
    assert (mix.sample(4)["observation.depth"] == 500).all()


@pytest.mark.filterwarnings("ignore:there are no rewards")
def test_indices_that_a_file_stores_as_floats_are_integers():
    demos = rb.load(public_data("lerobot/studio-v30"), lazy=True)
    batch = to_lerobot(rb.Sampler(demos, view=view_of({})).read([4]))
    found = [batch[key] for key in ("frame_index", "episode_index", "index", "task_index")]
    assert torch.cat(found).dtype == torch.int64 and torch.cat(found).tolist() == [1, 1, 4, 0]


def test_metadata_describes_the_batches(root):
    demos = rb.load(root, lazy=True, image_size=(32, 48))
    meta = Metadata(demos, ids=range(8, 20))
    assert meta.fps == FPS and sorted(meta.camera_keys) == [TOP, WRIST]
    assert meta.features[TOP]["shape"] == (32, 48, 3) and meta.features["action"]["shape"] == (2,)
    batch = to_lerobot(rb.Sampler(demos, view=view_of({})).read(range(8, 20)))
    for key, axes in ((TOP, (0, 2, 3)), (STATE, 0), ("action", 0), ("next.reward", 0)):
        values, stats = batch[key].double().numpy(), meta.stats[key]
        shape = (3, 1, 1) if key == TOP else meta.features[key]["shape"]
        assert stats["count"].tolist() == [12]
        for kind in ("mean", "std", "min", "max"):
            assert stats[kind].shape == shape
            np.testing.assert_allclose(stats[kind].ravel(), getattr(values, kind)(axes), atol=1e-5)
        for kind, q in (("q01", 0.01), ("q50", 0.5), ("q90", 0.9)):
            np.testing.assert_allclose(stats[kind].ravel(), np.quantile(values, q, axes), atol=0.05)
    copied = pickle.loads(saved := pickle.dumps(Metadata(rb.load(root))))
    assert len(saved) < 20_000 and copied.stats[TOP]["count"] == 24 and copied.fps == FPS
    meta.stats[TOP]["mean"] = "ImageNet's"
    assert meta.stats[TOP]["mean"] == "ImageNet's"


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        ({"action": [0.15]}, "0.15 s, which is no multiple of 1/10 s"),
        ({"action": [np.nan]}, "must be finite"),
        ({"action": [1e30]}, "must be between"),
        *[(bad, "dict of lists") for bad in ({"action": []}, {"action": 0}, [0, 1], {0: [0]})],
    ],
)
def test_bad_offsets_are_refused(deltas, message):
    with pytest.raises(rb.InputError, match=message):
        LeRobotView(deltas, fps=FPS)


def test_a_view_is_a_value():
    view = LeRobotView({"b": np.float32([0.1]), "a": [0]}, fps=FPS)
    assert {view, dataclasses.replace(view)} == {view_of({"a": [0], "b": [1]})}


def test_mistakes_name_their_cause(demos):
    with pytest.raises(rb.InputError, match=r"names 'obs.state', but the rows have .*" + STATE):
        rb.Sampler(demos, view=view_of({"obs.state": [0]})).sample(1)
    with pytest.raises(rb.InputError, match="fps=30, but its buffer's info has 10"):
        rb.Sampler(demos, view=LeRobotView(fps=30)).sample(1)
    demos.annotate("action_is_pad", np.zeros(len(demos)))
    with pytest.raises(rb.InputError, match="two fields would be called 'action_is_pad'"):
        rb.Sampler(demos, view=view_of({"action": [0]})).sample(1)
    with pytest.raises(rb.InputError, match="view=LeRobotView"):
        to_lerobot(rb.Sampler(demos, fields=["action", "frame_index"]).sample(1))
    with pytest.raises(rb.InputError, match='set info."fps"'):
        _ = Metadata(add_online(rb.Buffer(5), [1])).fps


def test_the_example_learns_and_resumes_with_the_same_batches(tmp_path):
    command = [sys.executable, ROOT / "examples" / "cameras.py", "--steps", "100", "--curves", "c"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "the next 50 batches were the same" in result.stdout
    (curve,) = json.loads((tmp_path / "c").read_text()).values()
    assert curve["100"] < curve["0"] / 2


def test_a_grey_camera_has_one_channel():
    pixels = np.arange(3 * 8 * 12, dtype=np.uint8).reshape(3, 8, 12)
    steps = {"obs": {"images": {"top": pixels}}, "acts": [5, 6, 7], "rews": [0, 0, 1]}
    buffer = rb.load({**steps, "dones": [0, 0, 1]})
    for offsets, expected in (({}, pixels[[1], None]), ({TOP: [-1, 0]}, pixels[None, :2, None])):
        batch = to_lerobot(rb.Sampler(buffer, view=view_of(offsets)).read([1]))
        np.testing.assert_array_equal(batch[TOP], np.float32(expected) / 255, strict=True)
    meta = Metadata(buffer)
    assert (meta.camera_keys, meta.features[TOP]["shape"]) == ([TOP], (8, 12, 1))
    np.testing.assert_allclose(meta.stats[TOP]["mean"], [[[pixels.mean() / 255]]], strict=True)


def test_a_mix_refuses_another_kind_of_view_whose_rows_would_share_only_the_action():
    demos = rb.load({"obs": [0, 1], "act": [5, 6], "rew": [0, 1], "terminated": [0, 1]})
    with pytest.raises(rb.InputError, match="differ in view.*LeRobotView"):
        rb.Mix({"a": rb.Sampler(demos, view=view_of({})), "b": rb.Sampler(demos)})
