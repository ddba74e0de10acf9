"""Compares with LeRobot itself. It is named check_*, so that only `make test-lerobot` runs it."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, public_data
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.dataset_tools import remove_feature
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.video_utils import decode_video_frames
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms.v2 import Resize

import replaybank as rb
from benchmarks import footage
from replaybank.integrations.lerobot import LeRobotView, Metadata, to_lerobot
from replaybank.integrations.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards", "ignore:the task changes")

ONLY_OURS = {"id", "next.reward", "next.done", "next.truncated"}
TOP, STATE = "observation.images.top", "observation.state"


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A dataset that LeRobot wrote, of a square that each action moves, with every kind of key."""
    root, rng = tmp_path_factory.mktemp("recorded") / "set", np.random.default_rng(0)
    picture = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    depth = {**picture, "shape": (64, 96, 1), "info": {"is_depth_map": True}}
    features = {
        TOP: {"dtype": "video", **picture},
        "observation.images.still": {"dtype": "image", **picture},
        "observation.images.depth": {"dtype": "video", **depth},
        "observation.images.metres": {"dtype": "image", **copy.deepcopy(depth)},
        STATE: {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        f"{STATE}.gripper": {"dtype": "float64", "shape": (1,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": ["dx", "dy"]},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("local/recorded", 10, features, root=root)
    for episode, length in enumerate((20, 31, 6, 25, 18, 24)):
        at = rng.uniform(-1, 1, 2).astype(np.float32)
        for t in range(length):
            pixels = np.full((64, 96, 3), (40, 90, 20 + 4 * t), np.uint8)
            y, x = (26 + 24 * at).astype(int)
            pixels[y : y + 12, x : x + 12] = (230, 60, 40)
            values = (
                *(pixels, pixels[::-1], 400 + 5 * pixels[..., :1].astype(np.uint16)),
                0.4 + pixels[..., :1].astype(np.float32) / 200,
                *(at, np.float64([t / 7]), -at / 8),
                *(np.float32([t / 3]), np.array([t == length - 1]), np.array([t > 20])),
            )
            task = "let go" if episode == 1 and t > 25 else f"push it {episode % 2}"
            dataset.add_frame({**dict(zip(features, values, strict=True)), "task": task})
            at = at - at / 8
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def assert_same_batches(root, deltas, return_uint8, episodes=None, **options):
    """At each episode's first two and last two rows, and at others."""
    theirs = LeRobotDataset(
        "local/set", root, episodes, delta_timestamps=deltas, return_uint8=return_uint8
    )
    if "image_size" in options:
        theirs.set_image_transforms(Resize(options["image_size"]))
    demos = rb.load(root, episodes=episodes, **options)
    assert len(demos) == len(theirs)
    edges = np.add.outer(demos.episodes.table().first_id, [-2, -1, 0, 1]).ravel()
    ids = np.append(edges, np.random.default_rng(0).integers(len(demos), size=16)) % len(demos)
    view = LeRobotView(deltas, fps=theirs.fps)
    ours = to_lerobot(rb.Sampler(demos, view=view).read(ids), return_uint8=return_uint8)
    expected = default_collate([theirs[int(at)] for at in ids])
    assert set(ours) == set(expected) | ONLY_OURS
    assert ours["task"] == expected.pop("task")
    for key, value in expected.items():
        if key.endswith("still") and return_uint8:  # which LeRobot applies only to videos
            value = (value * 255).round().byte()
        off = int("image_size" in options and key in theirs.meta.camera_keys)  # by rounding
        torch.testing.assert_close(ours[key], value, rtol=0, atol=off, msg=f"{key}: {{}}".format)


@pytest.mark.parametrize("return_uint8", [False, True])
@pytest.mark.parametrize("mode", ["eager", "lazy", "cache"])
@pytest.mark.parametrize(
    "deltas",
    [
        None,
        {TOP: [0], "action": [0], STATE: [0]},
        {
            TOP: [-0.3, 0],
            "observation.images.still": [0.2, -0.1, 0.2],
            "observation.images.depth": [-0.1, 0],
            STATE: [-5, -0.1],
            "action": [k / 10 for k in range(-1, 16)],
            "next.reward": [0, 0.1],
            "timestamp": [0.1],
        },
    ],
)
def test_batches_equal_those_of_a_set_that_lerobot_wrote(
    recorded, tmp_path, deltas, mode, return_uint8
):
    options = {"eager": {}, "lazy": {"lazy": True}, "cache": {"cache": tmp_path}}[mode]
    assert_same_batches(recorded, deltas, return_uint8, **options)


@pytest.mark.parametrize("options", [{}, {"image_size": (224, 224)}])
def test_batches_equal_those_of_the_benchmarks_footage(options):
    root = footage.footage(ROOT / "build/footage" / str(footage.EPISODES))
    deltas = {key: [-1 / 30, 0] for key in footage.CAMERAS}
    deltas["action"] = [k / 30 for k in range(16)]
    assert_same_batches(root, deltas, True, [0, 1, 17, 49], lazy=True, **options)


def test_batches_equal_those_of_a_public_set_that_lerobot_has_converted(tmp_path):
    """LeRobot opens only v3, and needs this set's absent videos taken off its list."""
    original = public_data("lerobot/g1-v21")
    root = shutil.copytree(original, tmp_path / "g1", copy_function=shutil.copyfile)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] = {k: own for k, own in info["features"].items() if own["dtype"] != "video"}
    (root / "meta/info.json").write_text(json.dumps(info))
    convert_dataset("local/g1", root=root, push_to_hub=False)
    deltas = {STATE: [-2 / info["fps"], 0], "action": [k / info["fps"] for k in range(50)]}
    assert_same_batches(root, deltas, True)


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")  # one of its cameras is absent
def test_frames_equal_those_that_lerobot_decodes_from_a_public_v2_set():
    root, key = public_data("lerobot/gr00t-picknplace"), "observation.images.ego_view"
    demos = rb.load(root, lazy=True)
    sampler = rb.Sampler(demos, view=LeRobotView({key: [-0.05, 0]}, fps=20))
    table, videos = demos.episodes.table(), sorted(root.rglob("*.mp4"))
    for first, length, video in zip(table.first_id, table.length, videos, strict=True):
        for t in (0, 1, 249, 250, int(length) - 1):
            theirs = decode_video_frames(video, [max(t - 1, 0) / 20, t / 20], 1e-4, "torchcodec")
            assert torch.equal(to_lerobot(sampler.read([first + t]))[key][0], theirs)


def test_statistics_and_features_are_lerobots(recorded):
    ours, theirs = Metadata(rb.load(recorded, lazy=True)), LeRobotDataset("a/b", recorded).meta
    assert ours.fps == theirs.fps and set(ours.camera_keys) == set(theirs.camera_keys)
    for key in (*theirs.camera_keys, STATE, f"{STATE}.gripper", "action", "next.reward"):
        for part in ("shape", "names"):
            assert ours.features[key][part] == theirs.features[key][part]
        shapes = [{k: v.shape for k, v in meta.stats[key].items()} for meta in (ours, theirs)]
        assert shapes[0] == shapes[1]
        # Its cameras' are from before the encoding, and its quantiles are means over episodes.
        kinds = ["mean"] if key in theirs.camera_keys else ["mean", "std", "min", "max"]
        rtol = 0.03 if key in theirs.camera_keys else 1e-4
        for kind in kinds:
            found = (meta.stats[key][kind] for meta in (ours, theirs))
            np.testing.assert_allclose(*found, rtol=rtol, err_msg=f"{kind} of {key}")


def small_act():
    sizes = {"dim_model": 64, "n_heads": 4, "dim_feedforward": 128, "latent_dim": 8}
    layers = {"n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    return ACTConfig(
        chunk_size=8,
        n_action_steps=8,
        pretrained_backbone_weights=None,
        device="cpu",
        **sizes,
        **layers,
    )


def losses(config, meta, batches, steps=120):
    torch.manual_seed(0)
    policy = make_policy(config, ds_meta=meta)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=meta.stats)
    optimizer, found = torch.optim.AdamW(policy.parameters(), 3e-4), []
    while len(found) < steps:
        for batch in batches():
            loss, parts = policy.forward(preprocess(batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(parts["l1_loss"])
    return np.array(found)


@pytest.fixture(scope="module")
def for_act(recorded):
    """ACT takes only colour cameras and one state."""
    unused = [f"observation.images.{name}" for name in ("still", "depth", "metres")]
    unused.append(f"{STATE}.gripper")
    folder = recorded.with_name("for_act")
    return Path(remove_feature(LeRobotDataset("a/b", recorded), unused, folder, "a/c").root)


def test_act_learns_as_it_does_with_lerobots_loader(for_act, tmp_path):
    demos = rb.load(for_act, cache=tmp_path)
    meta = Metadata(demos)
    deltas = resolve_delta_timestamps(small_act(), meta)
    sampler = rb.Sampler(demos, view=LeRobotView(deltas, fps=meta.fps), seed=0)
    ours = losses(small_act(), meta, lambda: map(to_lerobot, sampler.epoch(8)))
    dataset = LeRobotDataset("a/b", for_act, delta_timestamps=deltas)
    theirs = losses(small_act(), dataset.meta, lambda: DataLoader(dataset, 8, shuffle=True))
    ends = [(curve[:15].mean(), curve[-30:].mean()) for curve in (ours, theirs)]
    print(
        "\nACT's L1 loss: ours {:.3f} to {:.3f}, LeRobot's {:.3f} to {:.3f}".format(*np.ravel(ends))
    )
    assert all(last < 0.7 * first for first, last in ends)
    assert ends[0][1] == pytest.approx(ends[1][1], rel=0.2)


@pytest.mark.parametrize("left_out", "+-")
def test_the_pages_script_runs_before_and_after_its_change(for_act, tmp_path, left_out):
    (lines,) = re.findall(r"```text\n(.*?)```", (ROOT / "docs/cameras.md").read_text(), re.DOTALL)
    given = {"repo_id": "a/b", "root": for_act, "cache": tmp_path, "epoch": 0}
    given.update(config=small_act(), deltas={"action": [k / 10 for k in range(8)]})
    names = {**globals(), **given, "ReplayDataset": ReplayDataset}
    exec("\n".join(line[1:] for line in lines.splitlines() if line[0] != left_out), names)
    loss, _ = names["policy"].forward(names["preprocess"](next(iter(names["batches"]))))
    assert loss.isfinite()
    for part in (copy.deepcopy(names["policy"]), names["preprocess"], names["postprocess"]):
        part.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").is_file()


def test_diffusion_policy_takes_a_history_of_uint8_frames(for_act):
    config = DiffusionConfig(device="cpu", down_dims=(16, 32), pretrained_backbone_weights=None)
    meta = Metadata(demos := rb.load(for_act, lazy=True))
    deltas, dropped = resolve_delta_timestamps(config, meta), config.drop_n_last_frames
    sampler = rb.Sampler(demos, view=LeRobotView(deltas, fps=meta.fps, drop_n_last_frames=dropped))
    batch = to_lerobot(sampler.sample(2), return_uint8=True)
    batch[TOP] = batch[TOP].to(dtype=torch.float32) / 255  # as LeRobot's training script does
    policy = make_policy(config, ds_meta=meta)
    preprocess, _ = make_pre_post_processors(config, dataset_stats=meta.stats)
    assert policy.forward(preprocess(batch))[0].isfinite()
