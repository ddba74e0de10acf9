"""Steps whose values say where they come from, and checks that several test files share."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fetch_public_data import DATA, SETS
from scipy import stats

from replaybank import Buffer

ROOT = Path(__file__).parent.parent

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def public_data(relative):
    path = DATA / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"public test data {path} is absent")
    return path


def public_set(name):
    """The path to load, and the counts that were taken from the file's own arrays."""
    entry = SETS[name]
    return public_data(name) / entry.get("open", ""), entry["counts"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def add_episode(buffer, start, length, end="terminated", rewards=None, **options):
    """Observations start, start + 1...; each action equals its observation. `end` may be None."""
    rewards = np.ones(length) if rewards is None else rewards
    ids = []
    for t in range(length):
        last = t == length - 1
        next_obs = None if last and end == "unknown" else float(start + t + 1)
        flags = (last and end == "terminated", last and end in ("truncated", "unknown"))
        ids.append(
            buffer.add(float(start + t), int(start + t), rewards[t], next_obs, *flags, **options)
        )
    return ids


def buffer_of(*lengths, capacity=None, end="terminated", first=0):
    """Episode k starts at observation first + 100 * k."""
    buffer = Buffer(capacity or sum(lengths))
    for index, length in enumerate(lengths):
        add_episode(buffer, first + 100 * index, length, end)
    return buffer


def chi_square(drawn, probabilities):
    """The p-value of `drawn`, given a dict from each possible value to its relative weight."""
    values, counts = np.unique(drawn, return_counts=True)
    assert set(values.tolist()) <= set(probabilities)
    observed = dict(zip(values.tolist(), counts.tolist(), strict=True))
    weights = np.array(list(probabilities.values()), float)
    expected = weights / weights.sum() * len(drawn)
    assert expected.min() >= 5
    return stats.chisquare([observed.get(value, 0) for value in probabilities], expected).pvalue


def assert_drawn_as(drawn, probabilities):
    assert chi_square(drawn, probabilities) > 1e-3


def goal_obs(achieved, desired=-1):
    return {"achieved_goal": np.float32([achieved]), "desired_goal": np.float32([desired])}


def add_goal_episode(buffer, start, length, end="truncated", **options):
    """It achieves start, start + 1... while it desires -1, and is rewarded -1 throughout."""
    for t in range(length):
        last = t == length - 1
        next_obs = None if last and end == "unknown" else goal_obs(start + t + 1)
        flags = (last and end == "terminated", last and end is not None)
        buffer.add(goal_obs(start + t), start + t, -1, next_obs, *flags, **options)


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def sparse_reward(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0
