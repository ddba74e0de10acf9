"""Sound datasets with a file, folder or group for each episode, to be damaged."""

import functools

import numpy as np

from fuzz import datasets
from fuzz.layouts import image

_ROW = np.arange(4)
_VECTORS, _PIXELS = np.float32([[0, 0], [1, 2], [3, 4], [5, 6]]), np.ones((4, 8, 8, 3), np.uint8)
_STEPS = {"obs": {"a": _VECTORS, "rgb": _PIXELS}, "action": _VECTORS, "reward": _ROW / 2}
_STAMP = "20240102T030405"


def prepare(rng, folder):
    return datasets.prepare(rng, folder, seeds())


@functools.cache
def seeds():
    return [(files, {}) for files in (*_home_made(), *_aloha(), *_groups(), *_dreamer())]


def _home_made():
    note = {"instruction": "lift", "fps": 10, "meta": {"tasks": ["a", "b"]}}
    flagged = {**_STEPS, "done": _ROW % 2 == 1, "episode": _ROW // 2}
    loose = {"a": _VECTORS, "b": _ROW, "actions": _ROW[:3], "lang": np.array("wipe")}
    for steps in (_STEPS, flagged, loose):
        yield {"ep_1.npz": steps, "ep_2.npz": steps, "ep_2.json": note, "task.txt": b"lift"}
    yield {"episode_0.npz": _STEPS}
    yield {"0.hdf5": _STEPS, "1.hdf5": {**_STEPS, "@task": "a"}, "metadata.json": {"0": note}}
    parts = {"a.npz": {"obs": _VECTORS}, "action.npy": _ROW, "rgb.npy": _PIXELS, "m.json": note}
    yield {f"episode_{n}/{name}": part for n in range(2) for name, part in parts.items()}


def _aloha():
    padded = np.tile(np.frombuffer(image("JPEG") + bytes(9), np.uint8), (4, 1))
    for frames, more in (
        (_PIXELS, {}),
        (padded, {"compress_len": np.ones((1, 4)), "@compress": 1}),
    ):
        file = {"observations": {"qpos": _VECTORS, "images": {"a": frames}}, "action": _VECTORS}
        yield dict.fromkeys(("episode_0.hdf5", "episode_1.hdf5"), file | more)


def _groups():
    flags = dict.fromkeys(("terminated", "truncated", "success"), _ROW[:3] > 0)
    said = {"env_info": {"env_id": "x", "max_episode_steps": 3}, "episodes": [{"episode_id": 0}]}
    for obs in (_STEPS["obs"], {}):
        steps = {"obs": obs, "env_states": {"a": _VECTORS}, "actions": _VECTORS[:3], **flags}
        yield {"a.hdf5": {"traj_0": steps, "traj_1": steps}, "a.json": said}
    yield {"a.hdf5": {"data": {"episode_0": _STEPS, "episode_1": _STEPS, "@task": "a"}}}
    libero = {"data": {"demo_0": _STEPS, "demo_1": _STEPS, "@bddl_file_name": "a"}}
    yield {"a.hdf5": libero, "b.hdf5": libero}
    cubes = {"obs": np.ones((2, 5, 2)), "acs": np.ones((2, 4, 2)), "rews": np.ones((2, 4))}
    yield {"a.npz": cubes, "b.npz": cubes}


def _dreamer():
    drq = {"observation": _PIXELS, "action": _VECTORS, "reward": _ROW, "discount": _ROW < 3}
    yield {f"{_STAMP}_{number}_3.npz": drq for number in range(2)}
    flags = {"is_first": _ROW == 0, "is_last": _ROW == 3, "is_terminal": _ROW == 3}
    whole = {"image": _PIXELS, "a": _ROW, "action": _VECTORS, "reward": _ROW, **flags}
    yield {f"{_STAMP}-{name}-4.npz": whole for name in "ab"}
    chunk = {**whole, **{name: np.roll(flag, 2) for name, flag in flags.items()}}
    yield {f"{_STAMP}F1-{name}.npz": chunk for name in ("a-b-4", "b-0-2", "b-c-4", "x-0-3")}
    yield {"a.npz": {name: np.concatenate([rows, rows]) for name, rows in whole.items()}}
