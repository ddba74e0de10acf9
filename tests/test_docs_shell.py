"""Runs the documentation's shell blocks."""

import re
import shlex
import subprocess

import gymnasium as gym
import pytest
from helpers import ROOT

from replaybank import Buffer, export, record
from replaybank._cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
# Blocks of `python` and `pycon` are run by test_docs.py; `text` is not code.
KINDS = {"python", "pycon", "sh", "text"}


def write_demonstrations(path):
    env = record(gym.make("Pendulum-v1"), buffer := Buffer(400))
    env.action_space.seed(0)
    for seed in range(2):
        env.reset(seed=seed)
        while not env.step(env.action_space.sample())[3]:
            pass
    export(buffer, path, overwrite=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(page.read_text())
    assert {kind for kind, _ in blocks} <= KINDS
    lines = [line for kind, block in blocks if kind == "sh" for line in block.splitlines()]
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "replaybank":
            write_demonstrations("demos.hdf5")
            assert main(arguments) == 0
        else:  # these build environments, or run these very tests, so only their plans are made
            assert program == "make", f"no test can run {program}"
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
