"""The time and peak memory of `replaybank convert --to lerobot`, at one and ten times a size.

`python -m benchmarks.converting` needs no peer. The cameras show a scripted scene.
"""

import io
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import psutil
from PIL import Image

from benchmarks import footage, report, rlds

_FRAMES, _MOST_GROWTH = 100, 1.25


def _aloha(path: Path, episodes: int) -> None:
    """A file for each episode, with two cameras of 640 x 480 as padded JPEG."""
    path.mkdir()
    with h5py.File(path / "episode_0.hdf5", "w") as file:
        file.attrs["compress"], lengths = True, []
        for name in ("action", "observations/qpos", "observations/qvel"):
            file[name] = np.random.default_rng(0).random((_FRAMES, 14), np.float32)
        for moving, camera in enumerate(("top", "wrist")):
            images = list(map(_jpeg, itertools.islice(footage.film(bool(moving)), _FRAMES)))
            file[f"observations/images/{camera}"] = np.array(images)[:, None].view(np.uint8)
            lengths.append(list(map(len, images)))
        file["compress_len"] = lengths
    for episode in range(1, episodes):
        (path / f"episode_{episode}.hdf5").hardlink_to(path / "episode_0.hdf5")


def _jpeg(frame: np.ndarray) -> bytes:
    Image.fromarray(frame).save(data := io.BytesIO(), "jpeg", quality=50)
    return data.getvalue()


def _robomimic(path: Path, episodes: int) -> None:
    """One file, with a camera of 84 x 84 as raw arrays, and next_obs."""
    film = np.stack([f[::5, ::7][:84, :84] for f in itertools.islice(footage.film(True), _FRAMES)])
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for episode in range(episodes):
            demo = file.create_group(f"data/demo_{episode}")
            for name, rows in {"agentview_image": film, "state": rng.random((_FRAMES, 9))}.items():
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = rows[:-1], rows[1:]
            demo["actions"], demo["rewards"] = rng.random((_FRAMES - 1, 7)), np.ones(_FRAMES - 1)


def _rlds(path: Path, episodes: int) -> None:
    """Short episodes, so that even the smaller set's final images fill the writer's pieces."""
    rlds.write_shards(path, episodes // 8, rows=4)


def _d4rl(path: Path, episodes: int) -> None:
    """Episodes of 1,000 steps with no camera."""
    rng, steps = np.random.default_rng(0), 1000 * episodes
    with h5py.File(path, "w") as file:
        for name, shape in {"observations": (17,), "actions": (6,), "rewards": ()}.items():
            file[name] = rng.random((steps, *shape), np.float32)
        file["timeouts"] = np.arange(steps) % 1000 == 999


_CASES: dict[str, tuple[Callable[[Path, int], object], int, str]] = {
    "ALOHA to video": (_aloha, 4, "--no-lossless"),
    "ALOHA to PNG": (_aloha, 2, "--lossless"),
    "robomimic to video": (_robomimic, 50, "--no-lossless"),
    "RLDS to video": (_rlds, 320, "--no-lossless"),
    "D4RL": (_d4rl, 300, "--lossless"),
}


def _measured(source: Path, option: str) -> tuple[float, float, float]:
    """The processor's seconds, the peak of private MB, and the MB written."""
    target = source.with_name("converted")
    command = [sys.executable, "-m", "replaybank", "convert", source, target, "--to", "lerobot"]
    options = [option, "--fps", "50", "--task", "pick it up"]
    with tempfile.TemporaryFile("w+") as log:
        before, peak = sum(psutil.Process().cpu_times()[2:4]), 0
        with psutil.Popen([*command, *options], stdout=log, stderr=subprocess.STDOUT) as process:
            while process.poll() is None:
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
                time.sleep(0.005)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read())
    size = sum(path.stat().st_size for path in target.rglob("*"))
    return sum(psutil.Process().cpu_times()[2:4]) - before, peak / 1e6, size / 1e6


def converting() -> bool:
    report.heading("Converting to LeRobot: processor seconds, peak private MB, MB written")
    reached = True
    for name, (write, few, option) in _CASES.items():
        peaks = []
        for episodes in (few, 10 * few):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder, "source"), episodes)
                seconds, peak, size = _measured(Path(folder, "source"), option)
            print(f"  {name:20}{episodes:6,} episodes{seconds:8.1f}{peak:8.0f}{size:8.1f}")
            peaks.append(peak)
        within = peaks[1] <= _MOST_GROWTH * peaks[0]
        print(f"      {peaks[1] / peaks[0]:.2f} times the memory{'' if within else ': MISSED'}")
        reached &= within
    return reached


if __name__ == "__main__":
    sys.exit(not converting())
