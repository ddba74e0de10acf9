"""Runs the manual's code blocks and the docstrings' examples. `make docs` checks the links."""

import doctest
import importlib
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from fetch_public_data import SETS
from helpers import ROOT

import replaybank
from replaybank._cli.main import main

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^ *```(\w*)(?: title="(.*?)")?\n(.*?)^ *```', re.DOTALL | re.MULTILINE)


def blocks(text, kind):
    return [code for found, _, code in BLOCK.findall(text) if found == kind]


def pages_with(kind):
    pages = [page for page in PAGES if page != TUTORIAL and blocks(page.read_text("utf-8"), kind)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    """What a line of the tutorial prints."""
    program, *arguments = shlex.split(command)
    start = {"python": [sys.executable], "replaybank": [sys.executable, "-m", "replaybank"]}[
        program
    ]
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, timeout=200)
    assert not done.stderr
    return done.stdout


def save_the_tutorials_programs():
    for _, name, code in BLOCK.findall(TUTORIAL.read_text("utf-8")):
        if name:
            Path(name).write_text(code)


def test_every_block_is_run_or_is_not_code():
    for page in PAGES:
        kinds = {kind for kind, _, _ in BLOCK.findall(page.read_text("utf-8"))}
        assert kinds <= {"python", "sh", "text", *["console"] * (page == TUTORIAL)}, page


def test_the_tutorial_prints_what_it_shows_and_ends_with_a_policy_that_has_learned():
    def words(text):  # the numbers can differ between versions of NumPy
        return re.sub(r"-?\d[\d,.]*", "0", text).split()

    save_the_tutorials_programs()
    transcript, printed = "".join(blocks(TUTORIAL.read_text("utf-8"), "console")), ""
    for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        printed += (output := run(command))
        assert words(output) == words(shown), command

    untrained, saved, resumed, final = map(int, re.findall(r"mean return (.*)", printed))
    demonstrated = replaybank.load("demos.npz").episodes.table().reward_sum.mean()
    assert untrained == -200 and saved == resumed and final > -160 > demonstrated

    table = dict(np.load("learner.npz"))["table"]
    Path("learner.npz").unlink()
    run(command)
    np.testing.assert_array_equal(dict(np.load("learner.npz"))["table"], table)


@pages_with("python")
def test_a_pages_blocks_run(page):
    """They share their names, as they would for a reader who types them in order."""
    if page.name == "offline.md":
        save_the_tutorials_programs()
        run("python record.py")
    names = {}
    for block in blocks(page.read_text("utf-8"), "python"):
        exec(compile(block, str(page), "exec"), names)
        if "__main__" in block or page == README:  # it has to work as a program
            Path("program.py").write_text(block)
            subprocess.run([sys.executable, "program.py"], check=True, timeout=200)
    assert "rb" in names


def test_each_recipe_needs_only_the_set_up():
    set_up, *recipes = (ROOT / "docs" / "recipes.md").read_text("utf-8").split("\n### ")
    assert recipes
    for recipe in recipes:
        exec("".join(blocks(set_up + recipe, "python")), {})


def write_demonstrations(path):
    env = replaybank.record(gym.make("Pendulum-v1"), buffer := replaybank.Buffer(400))
    env.action_space.seed(0)
    for seed in range(2):
        env.reset(seed=seed)
        while not env.step(env.action_space.sample())[3]:
            pass
    replaybank.export(buffer, path, overwrite=True)


@pages_with("sh")
def test_a_pages_commands_run(page):
    """Those that build environments, or run these very tests, are only checked."""
    lines = "".join(blocks(page.read_text("utf-8"), "sh")).splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "replaybank":
            write_demonstrations("demos.hdf5")
            assert main(arguments) == 0
        elif program == "pip":
            extras = re.fullmatch(r"install \.\[(.*)\]", " ".join(arguments))[1].split(",")
            assert set(extras) <= project["optional-dependencies"].keys()
        else:
            assert program == "make", f"no test can run {program}"
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)


def test_every_public_set_is_credited():
    page = (ROOT / "docs" / "test-data.md").read_text("utf-8")
    rows = re.findall(r"^\| `(.*)` .*github.com/(.*?)/tree/(\w+).* \| (.*) \|", page, re.MULTILINE)
    assert rows == [(n, s["repository"], s["commit"][:12], s["licence"]) for n, s in SETS.items()]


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
