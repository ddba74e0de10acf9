"""Uses an installed replaybank from end to end, with none of its extras."""

import gc
import importlib.metadata
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import replaybank as rb

LENGTH = 20


def stacked_episodes(folder: Path) -> rb.Buffer:
    """A step's pixels and action are its time."""
    buffer = rb.Buffer(50, frame_stack=2, compress=True, directory=folder)
    frames = (
        np.ones((LENGTH + 2, 32, 32), np.uint8) * np.arange(LENGTH + 2, dtype="u1")[:, None, None]
    )
    for t in [*range(LENGTH)] * 3:
        buffer.add(frames[t : t + 2], t, 1.0, frames[t + 1 : t + 3], t == LENGTH - 1, False)
    return buffer


def check_the_package() -> None:
    package = Path(rb.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    assert all((package / name).exists() for name in ("py.typed", "_native.pyi"))
    assert rb.__version__ == importlib.metadata.version("replaybank")


def check_drawing_and_resuming(folder: Path) -> None:
    mix, resumed = (
        rb.dqfd(stacked_episodes(folder), stacked_episodes(folder), gamma=0.5, n_step=3, seed=seed)
        for seed in (0, 1)
    )
    batch = mix.sample(64)
    taken = np.minimum(3, LENGTH - batch.action)
    assert (batch.next_obs[:, 0, 0, 0] == batch.action + taken).all()
    assert (batch.reward == 2 - 2 * 0.5**taken).all()
    assert mix.update_priorities(batch.id, batch.action) == 64
    rb.save(mix, folder / "saved")
    rb.restore(resumed, folder / "saved")
    assert resumed.sample(64) == mix.sample(64)


def check_files_and_the_command(folder: Path) -> None:
    table, arrays = folder / "steps.csv", folder / "steps.npz"
    table.write_text("obs,action,reward,next_obs,terminated\n0,1,0.5,1,0\n1,0,2,2,1\n")
    (folder / "steps.jsonl").write_text('{"obs": [0.5], "action": 1, "reward": 2, "terminated": 1}')
    assert rb.load(folder / "steps.jsonl").read().obs.tolist() == [[0.5]]
    rb.export(rb.load(table), arrays)
    assert rb.returns(rb.load(arrays), 0.5).tolist() == [1.5, 2]
    command = Path(sysconfig.get_path("scripts"), "replaybank")
    assert json.loads(subprocess.check_output([command, "inspect", arrays, "--json"]))["steps"] == 2


if __name__ == "__main__":
    check_the_package()
    with tempfile.TemporaryDirectory() as scratch:
        check_drawing_and_resuming(Path(scratch))
        check_files_and_the_command(Path(scratch))
        gc.collect()  # Windows cannot remove a file that a buffer still has open
    print(f"replaybank {rb.__version__} works with NumPy {np.__version__}")
