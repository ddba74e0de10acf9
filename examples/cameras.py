"""DAgger from pixels: demonstrations in video and online steps in memory, under one priority.

Halfway it saves. At the end it resumes from there, and checks that the same batches come again.
The task is a stand-in, in which a script steers a square to the centre and corrects the learner.
It takes the cameras and dimensions of any LeRobot dataset that `--demos` names.
"""

import copy
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
from lerobot_files import Episode, video_path, write_tables, write_video

import replaybank as rb
from replaybank.integrations.lerobot import LeRobotView, Metadata, to_lerobot

SIZE, LENGTH, CHUNK, BATCH = 48, 12, 4, 32
UPDATES = 10  # for each online episode
TASK = "move the square to the centre"


def picture(position: np.ndarray, size: int) -> np.ndarray:
    near = np.abs(np.linspace(-1.2, 1.2, size) - position[:, None]) < 0.2
    return np.where((near[0][:, None] & near[1])[..., None], (230, 60, 40), 50).astype(np.uint8)


def play(seed: int, act: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The positions of one episode, its final one included."""
    positions = [np.random.default_rng(seed).uniform(-1, 1, 2).astype(np.float32)]
    for _ in range(LENGTH):
        positions.append((positions[-1] + 0.15 * act(positions[-1])).clip(-1, 1))
    return np.stack(positions)


def script(position: np.ndarray) -> np.ndarray:
    return (-2 * position).clip(-1, 1)


def record_demonstrations(root: Path, count: int = 12, fps: int = 10) -> Path:
    """Writes scripted episodes as a LeRobot dataset."""
    camera, paths = "observation.images.top", [play(seed, script)[:-1] for seed in range(count)]
    write_video(video_path(root, camera), (picture(at, 96) for at in np.concatenate(paths)), fps)
    clock = np.linspace((0, 1), (1, 0), LENGTH, dtype=np.float32)  # the position must be seen
    columns = {"observation.state": clock, "next.reward": np.zeros(LENGTH, np.float32)}
    episodes = [Episode(TASK, {**columns, "action": script(path)}) for path in paths]
    write_tables(root, episodes, {camera: (96, 96, 3)}, fps)
    print(f"Recorded {count} scripted episodes")
    return root


class Run:
    """A learner and its replay, built alike for a fresh start and for resuming."""

    def __init__(self, root: Path, cache: Path, seed: int) -> None:
        demos = rb.load(root, image_size=(SIZE, SIZE), cache=cache)
        meta = Metadata(demos)
        self.cameras = [key for key in meta.camera_keys if meta.features[key]["shape"][2] == 3]
        if not self.cameras:
            raise SystemExit(f"{root} has no colour camera")
        self.action = demos.read([0], ["action"]).action[0]  # for its shape
        self.online = rb.Buffer(10_000)
        self.online.info.update(demos.info)
        view = LeRobotView({"action": [k / meta.fps for k in range(CHUNK)]}, fps=meta.fps)
        self.names = [
            name for name, key in demos.info["lerobot_keys"].items() if key in self.cameras
        ]
        fields = [*self.names, "action"]
        self.mix = rb.Mix(
            {
                name: rb.Sampler(buffer, rb.Prioritized(), view, fields=fields)
                for name, buffer in (("demos", demos), ("online", self.online))
            },
            shares="priority",
            seed=seed,
        )
        self.policy = torch.nn.Sequential(
            torch.nn.Conv2d(3 * len(self.cameras), 8, 6, stride=4),
            torch.nn.ELU(),
            torch.nn.Flatten(),
            common.network(8 * 11 * 11, CHUNK * self.action.size),
            torch.nn.Unflatten(1, (CHUNK, self.action.size)),
        )
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 1e-3)

    def act(self, position: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(picture(position, SIZE)).movedim(-1, 0) / 255
        with torch.no_grad():
            actions = self.policy(pixels.repeat(1, len(self.cameras), 1, 1))
        return np.resize(actions[0, 0].numpy(), 2).clip(-1, 1)

    def add_episode(self, seed: int) -> None:
        """The learner acts, and what the script would have done is stored."""
        positions = play(seed, self.act)
        frames = np.stack([picture(at, SIZE) for at in positions])
        names = [name.removeprefix("obs.") for name in self.names]
        obs, next_obs = (dict.fromkeys(names, part) for part in (frames[:-1], frames[1:]))
        actions = np.stack([np.resize(script(at), self.action.shape) for at in positions[:-1]])
        last = np.arange(LENGTH) == LENGTH - 1
        ids = self.online.extend(
            obs, actions, np.zeros(LENGTH), next_obs, np.zeros_like(last), last
        )
        self.online.label(ids[0], task=TASK)

    def train(self, steps: range) -> Iterator[rb.Batch]:
        for step in steps:
            if step % UPDATES == 0:
                self.add_episode(1000 + step)
            batch = to_lerobot(drawn := self.mix.sample(BATCH))
            predicted = self.policy(torch.cat([batch[key] for key in self.cameras], 1))
            real = ~batch["action_is_pad"]
            misses = (predicted - batch["action"].view_as(predicted)).abs().mean(2)
            errors = (misses * real).sum(1) / real.sum(1)
            common.descend(self.optimizer, (batch["weight"] * errors).mean())
            self.mix.update_priorities(batch["id"], errors.detach())
            yield drawn

    def distance(self) -> float:
        """How far from the centre the policy ends up."""
        return float(np.mean([np.hypot(*play(10**6 + k, self.act)[-1]) for k in range(20)]))


def digest(batch: rb.Batch) -> bytes:
    return hashlib.sha256(b"".join(batch[key].tobytes() for key in sorted(batch))).digest()


def main(folder: Path, options: Any) -> None:
    root = options.demos or record_demonstrations(folder / "demos")
    run, half = Run(root, folder / "cache", options.seed), options.steps // 2
    curve = {0: run.distance()}
    sources = np.concatenate([batch.source for batch in run.train(range(half))])
    curve[half] = run.distance()
    rb.save(run.mix, folder / "replay")  # it refers to the videos, and holds none of their pixels
    learner = copy.deepcopy((run.policy, run.optimizer))
    expected = [digest(batch) for batch in run.train(range(half, options.steps))]
    curve[options.steps] = run.distance()

    resumed = Run(root, folder / "cache", options.seed)
    rb.restore(resumed.mix, folder / "replay")
    resumed.policy, resumed.optimizer = learner
    assert [digest(batch) for batch in resumed.train(range(half, options.steps))] == expected
    print(f"{sources.mean():.0%} of the first half's rows were online")
    print(f"Resumed at step {half}: the next {len(expected)} batches were the same")
    common.report({"distance from the centre": curve}, options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), common.parse_options(__doc__, steps=600))
