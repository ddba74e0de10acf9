"""Sound datasets in every layout but the tables', to be damaged."""

import functools
import io
import json
import zlib

import av
import numpy as np
from PIL import Image

from fuzz import datasets
from fuzz.datasets import steps, without

_FULL = steps()
_OBS, _ROW = _FULL["observations"], np.arange(12)


def prepare(rng, folder):
    return datasets.prepare(rng, folder, seeds())


@functools.cache
def seeds():
    plain = [*_flat(), *_minari(), *_robomimic(), *_d3rlpy(), *_imitation(), *_lerobot(), *_zarr()]
    cube = {"a.npy": np.ones((3, 4, 3))}, {"columns": {"obs": "array[0:2]", "action": "array[2]"}}
    return [*((files, {}) for files in plain), cube]


def _flat():
    nested = {"obs": {"a": _OBS, "b": {"_index_0": _ROW}}, "acts": _ROW, "dones": _ROW % 4 == 3}
    yield {"a.hdf5": {**_FULL, "infos": {"qpos": _OBS}, "metadata": {"name": "x"}}}
    yield {"a.hdf5": nested}
    cameras = {"raw": np.ones((12, 8, 8, 3), np.uint8), "jpeg": [image("JPEG")] * 12}
    labels = {"labels": {"z": {"dtype": "float32", "values": [[1], None, [2]]}}, "info": {"a": 1}}
    texts = {"task": np.array([b"a", b"b", b"a"]).repeat(4), "@replaybank": json.dumps(labels)}
    yield {"a.hdf5": {**nested, "obs": cameras, "next_obs": cameras, **texts}}
    yield {"a.npz": {**nested, "task": np.array(["a", "b", "a"]), "robot": np.array("arm")}}
    yield {"a.npz": {**nested, "episode": _ROW // 4}}
    yield {"a.npz": without(_FULL, "terminals", "timeouts")}
    yield {"a.npz": {"obs": _OBS, "actions": _ROW[:, None], "episode_starts": _ROW % 4 == 0}}
    yield {"a.npz": {"observations": _OBS, "actions": _OBS, "terminals": _ROW % 4 == 3}}
    padded = {"obs": np.ones((3, 5, 2)), "acs": np.ones((3, 4, 2)), "rews": np.ones((3, 4))}
    yield {"a.npz": {**padded, "lengths": np.array([4, 2, 3])}}
    yield {"a.npz": {**padded, "mask": np.tri(3, 4), "dones": np.eye(3, 4)}}
    yield {"a.npz": {"o": padded["obs"], "ag": padded["obs"], **dict.fromkeys("ug", padded["acs"])}}


def image(kind):
    Image.fromarray(np.zeros((32, 32, 3), np.uint8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def _minari():
    box, pixels = {"type": "Box", "shape": [2]}, {"type": "Box", "shape": [32, 32, 3]}
    pair = {"type": "Tuple", "subspaces": [{"type": "MultiDiscrete", "nvec": [3, 3]}]}
    space = {"type": "Dict", "subspaces": {"a": box, "b": pair, "c": pixels}}
    metadata = {
        "total_episodes": 2,
        "observation_space": json.dumps(space),
        "action_space": json.dumps({"type": "Discrete", "n": 2}),
        "env_spec": json.dumps({"id": "x", "max_episode_steps": 4}),
    }

    def episode(rows, member):
        return {
            "observations": {"a": _OBS[:5], "b": {member: _OBS[:5]}, "c": [image("JPEG")] * 5},
            **{name: _FULL[name][:rows] for name in ("actions", "rewards")},
            **{"terminations": _ROW[:rows] == 3, "truncations": _ROW[:rows] < 0},
            "infos": {"cost": _ROW[:5]},
        }

    groups = dict.fromkeys(("episode_0", "episode_1"), episode(4, "_index_0"))
    ours = {"replaybank": {"extras": ["cost"], "unknown_finals": [1]}}
    yield {"data/main_data.hdf5": groups, "data/metadata.json": {**metadata, **ours}}
    yield {"a.hdf5": {**groups, **{f"@{name}": item for name, item in metadata.items()}}}
    for kind in ("arrow", "parquet"):
        yield {
            "data/metadata.json": {**metadata, "data_format": kind},
            "data/0/metadata.json": {"total_steps": 4},
            **{f"data/{n}/part-0.{kind}": episode(5, "0") for n in range(2)},
        }


def _robomimic():
    obs = {"a": _OBS[:4], "b": _ROW[:4]}
    demo = {"obs": obs, "next_obs": obs, "actions": _OBS[:4], "dones": _ROW[:4] > 1}
    isaac = {"states": {"a": _OBS[1:5]}, "initial_state": {"a": _OBS[:1]}, "actions": _OBS[:4]}
    for member in (demo, {**isaac, "@success": True}):
        data = {"demo_0": member, "demo_1": member, "@env_args": json.dumps({"env_name": "x"})}
        yield {"a.hdf5": {"data": data, "mask": {"train": np.array([b"demo_1"])}}}


def _d3rlpy():
    flat = {**without(_FULL, "next_observations", "timeouts"), "episode_terminals": _ROW % 4 == 3}
    yield {"a.hdf5": {**flat, "discrete_action": True, "version": "1.0"}}
    yield {"a.hdf5": {**flat, "discrete_action": True, "mask_size": 1}}
    episode = {"observations_%d_0": _OBS, "actions_%d": _ROW[:, None], "terminated_%d": True}
    members = {name % n: member for name, member in episode.items() for n in range(2)}
    yield {"a.hdf5": {**members, "columns": np.array([b"actions"]), "num_episodes": 2}}


def _imitation():
    flat = {"obs": _OBS, "acts": _ROW[:10], "rews": _ROW[:10]}
    yield {"a.npz": {**flat, "indices": np.array([4]), "terminal": np.array([True, False])}}
    rows = {"obs": [_OBS[:3].tolist()] * 2, "acts": [[0, 1]] * 2, "terminal": [True, False]}
    yield {"state.json": {"_data_files": [{"filename": "0.arrow"}]}, "0.arrow": rows}


def _video():
    with av.open(file := io.BytesIO(), "w", format="mp4") as video:
        stream = video.add_stream("mpeg4", 10)
        stream.height = stream.width = 16
        for shade in range(12):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), shade, np.uint8))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return file.getvalue()


def _lerobot():
    frames = {
        **{"observation.state": _OBS, "action": _OBS.tolist(), "next.done": _ROW % 4 == 3},
        **{"timestamp": _ROW % 4 / 10, "frame_index": _ROW % 4, "episode_index": _ROW // 4},
        "task_index": _ROW // 8,
    }
    info = {
        "fps": 10,
        "total_episodes": 3,
        "splits": {"train": "0:2"},
        "data_path": "data/0.parquet",
    }
    yield {
        "meta/info.json": {
            **info,
            "codebase_version": "v2.1",
            "features": {"c": {"dtype": "image"}},
        },
        "meta/tasks.jsonl": [{"task_index": n, "task": "ab"[n]} for n in range(2)],
        "meta/episodes.jsonl": [{"episode_index": n, "length": 4} for n in range(3)],
        "data/0.parquet": {**frames, "c": {"bytes": [image("PNG")] * 12}},
    }
    video = {
        "features": {"c": {"dtype": "video", "names": ["h"], "info": {"is_depth_map": False}}},
        "video_path": "{video_key}/{file_index:02d}.mp4",
    }
    starts = {"videos/c/from_timestamp": _ROW[::4] / 10, "videos/c/file_index": [0] * 3}
    yield {
        "meta/info.json": {**info, "codebase_version": "v3.0", **video},
        "meta/episodes/0.parquet": {"episode_index": _ROW[:3], "length": [4] * 3, **starts},
        "data/0.parquet": frames,
        "meta/tasks.parquet": {"task_index": _ROW[:2], "task": ["a", "b"]},
        "c/00.mp4": _video(),
    }


def _zarr():
    arrays = {"data/state": _OBS, "data/action": _ROW, "meta/episode_ends": _ROW[1:4] * 4}
    old, new = {".zgroup": {"zarr_format": 2}}, {}
    for name, array in arrays.items():
        shape, chunk = list(array.shape), ".".join("0" * array.ndim)
        old[f"{name}/{chunk}"], new[f"{name}/c.{chunk}"] = zlib.compress(array), array.tobytes()
        old[f"{name}/.zarray"] = {
            **{"zarr_format": 2, "shape": shape, "chunks": shape, "dtype": array.dtype.str},
            **{"compressor": {"id": "zlib"}, "fill_value": 0, "filters": None, "order": "C"},
        }
        new[f"{name}/zarr.json"] = {
            **{"zarr_format": 3, "node_type": "array", "shape": shape, "fill_value": 0},
            "data_type": array.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
    yield from (old, new)
