"""A checkpoint resumes on another platform. `make platforms` saves on all, then resumes."""

import json
import os
import sysconfig
from pathlib import Path

import pytest

from released import runs
from released.scenarios.core import SCENARIOS
from released.test_released import assert_same, in_tmp_path, pytestmark  # noqa: F401

FOLDER = Path(os.environ["REPLAYBANK_EXCHANGE"]).absolute()
HERE = FOLDER / sysconfig.get_platform()
OTHERS = sorted(path.name for path in FOLDER.iterdir() if path != HERE)
SAVED = [name for name, scenario in SCENARIOS.items() if scenario.target and "shared" not in name]


@pytest.mark.parametrize("name", SAVED)
def test_save(name):
    subject, _ = runs.start(SCENARIOS[name], HERE / name)
    (HERE / f"{name}.json").write_text(json.dumps(runs.go_on(SCENARIOS[name], subject)))
    assert (HERE / name / "manifest.json").exists()


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("platform", OTHERS or ["no other platform has saved"])
def test_resume(platform, name):
    uninterrupted = json.loads((FOLDER / platform / f"{name}.json").read_text())
    assert_same(runs.restored(SCENARIOS[name], FOLDER / platform / name), uninterrupted)
