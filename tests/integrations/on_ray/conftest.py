"""These files are named check_*, so that only test_ray.py collects them, where Ray is isolated."""

import os
import runpy
import warnings

import pytest
from helpers import ROOT

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay


@pytest.fixture(scope="session", autouse=True)
def cluster():
    os.environ["PYTHONPATH"] = str(ROOT / "tests")  # actors import the helpers' functions
    os.environ.update(RAY_worker_niceness="0")  # or other tests' processes starve the shards
    with runpy.run_path(str(ROOT / "examples" / "local_ray.py"))["cluster"]():
        yield


@pytest.fixture(scope="session")
def _empty(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    with ShardedReplay(10_000, seed=0) as replay:
        replay.save(folder)
        yield replay, folder


@pytest.fixture
def uniform(_empty):
    """Two empty shards, which tests share because a shard's process takes a second to start."""
    _empty[0].restore(_empty[1])
    return _empty[0]


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rb.ReplayWarning)
        yield lambda text: [warning for warning in caught if text in str(warning.message)]
