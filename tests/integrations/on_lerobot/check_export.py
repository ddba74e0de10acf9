"""Gives our exports to LeRobot itself. Only `make test-lerobot` runs it."""

import numpy as np
import pytest
import torch
from formats.robots import LENGTHS, arm, demos, frames, vectors, write_aloha, write_robomimic
from helpers import public_data
from lerobot.datasets import LeRobotDataset, StreamingLeRobotDataset
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors
from torch.utils.data import default_collate

import replaybank as rb
from replaybank._cli.main import main
from replaybank._formats.writers import lerobot_files
from replaybank.integrations.lerobot import LeRobotView, to_lerobot

TOP, STATE = "observation.images.top", "observation.state"
CODEC_ERROR = 3  # the mean in a frame; neighbours differ by 37 or more
both_backends = pytest.mark.parametrize("backend", ["torchcodec", "pyav"])


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    torch.set_num_threads(1)


def exported(buffer, root, lossless=False, fps=None, **options):
    rb.export(buffer, root, "lerobot", lossless=lossless, fps=fps)
    return LeRobotDataset("local/set", root, **options)


def error(theirs, ours):
    """The mean difference in the frame that has the greatest."""
    pixels = (theirs * 255).round().movedim(-3, -1).numpy()
    assert pixels.shape == ours.shape
    return np.abs(pixels - ours).mean((-3, -2, -1)).max()


@both_backends
@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize(("fps", "rolled"), [(10, True), (29.97, False), (50, False)])
def test_every_row_is_the_same(tmp_path, monkeypatch, backend, lossless, fps, rolled):
    if rolled:
        monkeypatch.setattr(lerobot_files, "DATA_MEGABYTES", 2e-3)
        monkeypatch.setattr(lerobot_files, "_MOST_SECONDS", 5)  # sizes lag with the encoder
        monkeypatch.setattr(lerobot_files, "FILES_A_CHUNK", 2)
    buffer, offsets = demos(lengths=(*LENGTHS, 61, 33, 2, 75, 9)), np.array([-3, 0, 1])
    deltas = dict.fromkeys((TOP, "action"), (offsets / fps).tolist())
    options = {"delta_timestamps": deltas, "video_backend": backend}
    dataset = exported(buffer, tmp_path / "set", lossless, fps, **options)
    for pattern in ("data/*/*", "meta/episodes/*/*", *["videos/*/*/*"] * (not lossless)):
        assert (len(list(dataset.root.glob(pattern))) > 2) == rolled, pattern
    assert (len(dataset), dataset.num_episodes, dataset.fps) == (len(buffer), 9, fps)
    items, tasks = iter(dataset), buffer.episodes.table().task
    for number, episode in enumerate(buffer.episodes):
        for t in range(len(episode.reward)):
            item, near = next(items), (t + offsets).clip(0, len(episode.reward) - 1)
            assert (item["episode_index"], item["frame_index"]) == (number, t)
            assert item["task"] == tasks[number]
            assert item["action_is_pad"].tolist() == (near != t + offsets).tolist()
            np.testing.assert_array_equal(item["action"], episode.action[near])
            np.testing.assert_array_equal(item[STATE], episode.obs["state"][t])
            after = [item[f"next.{key}"] for key in ("reward", "done", "truncated")]
            assert after == [episode[name][t] for name in ("reward", "terminated", "truncated")]
            off = error(item[TOP], episode.obs["images"]["top"][near])
            assert off <= (0 if lossless else CODEC_ERROR)


@both_backends
def test_every_kind_of_field_is_read(tmp_path, backend):
    shapes = {"odd": (65, 67, 3), "small": (32, 34, 3), "first": (3, 84, 84), "grey": (64, 64)}
    shapes |= {"stack": (4, 84, 84), "tiny": (8, 8, 3), "large": (480, 640, 3)}

    def obs(episode, count):
        depth = frames(episode, count, (32, 32)).astype(np.uint16) * 200
        cameras = {name: frames(episode, count, shape) for name, shape in shapes.items()}
        return {**cameras, "depth": depth, "side_depth": depth.astype(np.float32) / 1024}

    def extras(episode, count):
        grid = vectors(episode, count, 6, np.float16).reshape(count, 2, 3)
        flags = {"flag": grid[:, 0, 0] > 0, "flags": grid[:, 0] > 0}
        return {"grid": grid, "cube": grid[:, None].astype(np.int8), **flags}

    buffer = demos(obs, lambda episode, count: np.arange(count), extras, [5, 4])
    item = exported(buffer, tmp_path / "set", video_backend=backend)[7]
    seen = {name: rows[2] for name, rows in buffer.episodes[1].obs.items()}
    for name in ("grid", "cube", "flag", "flags", "action"):
        np.testing.assert_array_equal(item[name], buffer.episodes[1][name][2])
    pictures = {name: seen[name] for name in shapes}
    pictures["first"] = seen["first"].transpose(1, 2, 0)
    for name in ("grey", "stack"):
        pictures[name] = seen[name].reshape(-1, shapes[name][-1], 1).repeat(3, -1)
    for name, picture in pictures.items():
        assert error(item[f"observation.images.{name}"], picture) <= CODEC_ERROR, name
    np.testing.assert_array_equal(item["observation.images.depth"][0], seen["depth"])
    np.testing.assert_allclose(item["observation.images.side_depth"][0], seen["side_depth"] * 1000)


@both_backends
def test_the_end_of_a_long_recording_is_within_lerobots_tolerance(tmp_path, backend):
    buffer = demos(lambda episode, count: frames(episode, count, (32, 32, 3)), lengths=[701] * 20)
    dataset = exported(buffer, tmp_path / "set", fps=3, video_backend=backend)
    for at in range(0, len(buffer), 97):
        ours = buffer.episodes[at // 701].obs[at % 701]
        assert error(dataset[at]["observation.image"], ours) <= CODEC_ERROR


def test_it_is_what_lerobot_would_have_recorded_and_its_tools_take_it(tmp_path):
    buffer = demos(arm, lengths=(9, 12))
    ours = exported(buffer, tmp_path / "ours")
    wanted = (STATE, TOP, "action", "next.reward", "next.done", "next.truncated")
    features = {
        key: {name: ours.features[key][name] for name in ("dtype", "shape", "names")}
        for key in wanted
    }

    def record(dataset):
        for episode, task in zip(buffer.episodes, buffer.episodes.table().task, strict=True):
            after = (episode[name][:, None] for name in ("reward", "terminated", "truncated"))
            columns = (episode.obs["state"], episode.obs["images"]["top"], episode.action, *after)
            for row in zip(*columns, strict=True):
                dataset.add_frame({**dict(zip(wanted, row, strict=True)), "task": str(task)})
            dataset.save_episode(parallel_encoding=False)
        dataset.finalize()
        return LeRobotDataset("local/set", dataset.root)

    theirs = record(LeRobotDataset.create("local/set", 10, features, root=tmp_path / "theirs"))
    assert ours.meta.tasks.equals(theirs.meta.tasks)
    assert ours.meta.stats.keys() == theirs.meta.stats.keys()
    for key, stats in theirs.meta.stats.items():
        shapes = [{name: v.shape for name, v in s.items()} for s in (stats, ours.meta.stats[key])]
        assert shapes[0] == shapes[1]
        for name in ("min", "max", "mean", "std", "count"):
            np.testing.assert_allclose(ours.meta.stats[key][name], stats[name], atol=5e-3)
    merged = merge_datasets([ours, theirs], "local/merged", tmp_path / "merged")
    fewer = delete_episodes(ours, [0], tmp_path / "fewer", "local/fewer")
    resumed = record(LeRobotDataset.resume("local/set", tmp_path / "ours"))
    for dataset, length in ((merged, 42), (fewer, 12), (resumed, 42)):
        assert len(dataset) == length
        assert error(dataset[length - 1][TOP], frames(1, 12)[11]) <= CODEC_ERROR
    with pytest.warns(rb.ReplayWarning, match="2 episodes lack their final observation"):
        assert len(rb.load(tmp_path / "ours").episodes) == 4


@pytest.mark.parametrize("lossless", [False, True])
def test_it_can_be_streamed(tmp_path, lossless):
    dataset = exported(demos(), tmp_path / "set", lossless)
    streamed = list(StreamingLeRobotDataset("local/set", dataset.root, buffer_size=2))
    assert sorted(int(item["index"]) for item in streamed) == list(range(sum(LENGTHS)))
    for item in streamed:
        assert item["task"] == dataset[int(item["index"])]["task"]
        assert item["action"].tolist() == dataset[int(item["index"])]["action"].tolist()


SOURCES = {
    "aloha": (lambda at: [write_aloha(at / "aloha"), "--fps", "50", "--task", "insert"], 14, 2),
    "robomimic": (lambda at: [write_robomimic(at / "image.hdf5")], 9, 1),
    "robomimic-low-dim": (lambda at: [write_robomimic(at / "low.hdf5", cameras=False)], 9, 0),
    "rlds": (lambda at: [public_data("rlds/bridge-octo"), "--episodes", "0:3", "--fps", "5"], 7, 4),
}


@pytest.mark.parametrize("name", SOURCES)
def test_act_trains_from_what_convert_writes(tmp_path, name):
    arguments, width, cameras = SOURCES[name]
    source, *options = map(str, arguments(tmp_path))
    assert main(["convert", source, str(tmp_path / "set"), "--to", "lerobot", *options]) == 0
    sizes = {"dim_model": 32, "dim_feedforward": 32, "n_heads": 2, "n_encoder_layers": 1}
    config = ACTConfig(
        device="cpu", chunk_size=4, n_action_steps=4, pretrained_backbone_weights=None, **sizes
    )
    meta = LeRobotDataset("local/set", tmp_path / "set").meta
    deltas = resolve_delta_timestamps(config, meta)
    dataset = LeRobotDataset("local/set", meta.root, delta_timestamps=deltas)
    torch.manual_seed(0)
    policy = make_policy(config, ds_meta=meta)
    assert (config.robot_state_feature.shape, len(config.image_features)) == ((width,), cameras)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=meta.stats)
    ids = [0, 6, 7, len(dataset) - 1]
    batch = default_collate([dataset[at] for at in ids])
    optimizer, losses = torch.optim.Adam(policy.get_optim_params(), 1e-4), []
    for _ in range(8):
        loss, _ = policy.forward(preprocess(dict(batch)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]

    back = rb.load(meta.root, lazy=True)
    ours = to_lerobot(rb.Sampler(back, view=LeRobotView(deltas, fps=meta.fps)).read(ids))
    for key in (*config.input_features, "action", "action_is_pad"):
        torch.testing.assert_close(ours[key], batch[key], rtol=0, atol=0, msg=key)
