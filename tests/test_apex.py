"""The Ape-X example runs briefly on each kind of replay. test_examples.py sees it learn."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize("replay", ["processes", "ray"])
def test_apex_trains_and_reports(replay, tmp_path):
    options = ["--replay", replay, "--steps", "50", "--curves", "curves.json"]
    command = [sys.executable, ROOT / "examples" / "apex.py", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "ReplayWarning" not in result.stderr
    curve = json.loads((tmp_path / "curves.json").read_text())[f"Ape-X on {replay}"]
    assert list(curve) == ["10", "20", "30", "40", "50"]
