"""Runs the documentation's code blocks and the docstrings' examples."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT

import replaybank

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


def run_blocks(page, namespace):
    """A page's blocks share their names, as they would for a reader who types them in order."""
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)
        if "__main__" in block:  # it starts processes, so it has to be a program
            Path("program.py").write_text(block)
            subprocess.run([sys.executable, "program.py"], check=True, timeout=200)
    return namespace


def write_camera_dataset(root):
    files = runpy.run_path(str(ROOT / "examples" / "lerobot_files.py"))
    camera, frames = "observation.images.top", np.zeros((40, 64, 96, 3), np.uint8)
    files["write_video"](files["video_path"](root, camera), frames, 30)
    columns = {key: np.ones((20, 6), np.float32) for key in ("observation.state", "action")}
    episode = files["Episode"]("pick it up", {**columns, "next.reward": np.zeros(20)})
    files["write_tables"](root, [episode] * 2, {camera: frames.shape[1:]}, 30)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "cameras.md":
        write_camera_dataset(tmp_path / "pick-cube")
    assert "rb" in run_blocks(page, {})


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obs = gym.make("CartPole-v1").reset(seed=0)[0]
    np.savez("expert.npz", obs=[obs, obs + 1], acts=[0], rews=[1], dones=[1])
    step = {"obs": obs, "action": 0, "reward": 1, "next_obs": obs - 1, "terminated": False}
    learner = {"value": lambda obs: obs[:, 0], "q": lambda obs, action: obs[:, 1]}
    names = run_blocks(ROOT / "README.md", {**step, "truncated": False, **learner})
    assert set(names["batch"].source) == {0, 1}


def test_docstring_examples_hold():
    found = pkgutil.walk_packages(replaybank.__path__, "replaybank.")
    modules = [importlib.import_module(module.name) for module in found]
    public = {name: getattr(replaybank, name) for name in replaybank.__all__}
    results = [doctest.testmod(module, extraglobs={**public, "np": np}) for module in modules]
    sources = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    written = len(re.findall("^ *>>> ", sources, re.MULTILINE))
    assert sum(result.attempted for result in results) == written > 0
    assert sum(result.failed for result in results) == 0
    assert not re.search("\n\n *>>> ", sources), "the manual shows an example only under Examples:"
