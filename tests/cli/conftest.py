"""Datasets recorded from Gymnasium, and ways to run the command on them."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest

from replaybank._cli.main import main


@functools.cache
def _rollout(name, episodes, seed, limit):
    env, steps = gym.make(name, max_episode_steps=limit), []
    env.action_space.seed(seed)
    for episode in range(episodes):
        obs, ended = env.reset(seed=None if episode else seed)[0], False
        while not ended:
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, float(reward), next_obs, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    names = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


@pytest.fixture
def rollout():
    def arrays(name, episodes=12, seed=0, limit=None, without=()):
        recorded = _rollout(name, episodes, seed, limit)
        return {key: value.copy() for key, value in recorded.items() if key not in without}

    return arrays


@pytest.fixture
def saved(tmp_path):
    def save(arrays, name="data.npz"):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Leaves the report's plots blank, since drawing them is slow."""
    for name in ("by_ending", "in_order", "distribution"):
        monkeypatch.setattr(f"replaybank._cli.plots.{name}", lambda *_: "")


@pytest.fixture
def as_json(command):
    def run(*arguments):
        status, out, err = command(*arguments, "--json")
        assert status in (0, 1), err
        return status, json.loads(out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def check(as_json):
    """The findings by kind, the gravest of each; it also holds the status to the errors."""

    def run(*arguments):
        status, result = as_json("check", *arguments)
        assert status == any(finding["severity"] == "error" for finding in result["findings"])
        return {finding["kind"]: finding for finding in reversed(result["findings"])}

    return run


@pytest.fixture
def following():
    def arguments(finding):
        """A finding's cure as arguments of the command."""
        for name, value in finding["cure"].items():
            yield f"--{name.replace('_', '-')}"
            if name == "columns":
                yield from (f"{ours}={theirs}" for ours, theirs in value.items())
            elif name == "fields":
                yield from value
            else:
                yield ",".join(map(str, value)) if isinstance(value, list) else value

    return arguments
