"""Runs the tests in on_ray/, which need a cluster, in a process that reaches only loopback."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import ray
from helpers import ROOT

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay, ShardError
from replaybank.integrations.ray._messages import MAX_GENERATIONS, IdLayout

isolated = runpy.run_path(str(ROOT / "examples" / "local_ray.py"))["isolated"]


def test_on_a_local_cluster():
    pattern = os.environ.get("RAY_CHECKS", "check_*.py")
    files = sorted((ROOT / "tests" / "integrations" / "on_ray").glob(pattern))
    assert files
    options = ["-p", "no:cacheprovider", "-rfE"]
    command = isolated([sys.executable, "-m", "pytest", *options, *map(str, files)])
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    if result.returncode != 0:
        failed = re.findall(r"^(?:FAILED|ERROR) \S*/on_ray/(\S+)", result.stdout, re.MULTILINE)
        pytest.fail(f"{', '.join(failed)}\n{result.stdout}{result.stderr}", pytrace=False)


def test_the_library_starts_no_cluster(monkeypatch):
    # Should the check ever fail, Ray must still not start here.
    monkeypatch.setattr(ray, "remote", None)
    with pytest.raises(ShardError, match="call ray.init first"):
        ShardedReplay(100)
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"select": rb.Recent(10)}, "one order of all the steps"),
        ({"select": rb.Earliest(10)}, "one order of all the steps"),
        ({"where": [rb.Initial(), rb.Recent(10)]}, "one order of all the steps"),
        ({"where": rb.Has("task")}, "annotations or labels, which shards do not have"),
        ({"select": rb.Uniform}, "must be an instance"),
        ({"capacity": 3, "shards": 4}, "capacity must be at least 4"),
        ({"capacity": [5, 5], "shards": 3}, "lists 2 shards"),
        ({"capacity": []}, "number of shards"),
        ({"capacity": 10**6, "shards": 1025}, "at most 1,024"),
        ({"prefetch": -1}, "prefetch"),
        ({"timeout": 0}, "timeout"),
        ({"resume": True}, "needs the checkpoints"),
        ({"actor_options": {"max_concurrency": 4}}, "cannot set 'max_concurrency'"),
    ],
)
def test_bad_settings_are_refused_before_any_actor_starts(arguments, message, monkeypatch):
    monkeypatch.setattr("ray.remote", None)
    with pytest.raises(rb.ReplayError, match=message):
        ShardedReplay(**{"capacity": 100, **arguments})


@pytest.mark.parametrize("shards", [1, 3, 100, 1024])
def test_the_largest_id_leaves_a_mix_its_bits(shards):
    layout = IdLayout(shards)
    ids = np.array([layout.max_steps - 1, -1]) | layout.prefix(shards - 1, MAX_GENERATIONS)
    assert 0 < ids[0] < 2**52 and ids[1] == -1
    assert [part[0] for part in layout.split(ids)] == [
        shards - 1,
        MAX_GENERATIONS,
        layout.max_steps - 1,
    ]
