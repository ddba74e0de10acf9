"""These files are named check_*, so that only test_ray.py collects them, where Ray is isolated."""

import os
import runpy

import pytest
from helpers import ROOT


@pytest.fixture(scope="session", autouse=True)
def cluster():
    os.environ["PYTHONPATH"] = str(ROOT / "tests")  # actors import the helpers' functions
    with runpy.run_path(str(ROOT / "examples" / "local_ray.py"))["cluster"]():
        yield
