"""The Q-chunking example runs briefly, and with REPLAYBANK_LEARN=1 whole, over three seeds."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT


def success_rates(folder, *arguments):
    script = ROOT / "examples" / "q_chunking.py"
    command = [sys.executable, script, "--curves", "curves.json", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "curves.json").read_text())["Q-chunking"]


def test_it_goes_from_demonstrations_to_online_steps(tmp_path):
    rates = success_rates(tmp_path, "--steps", "105")
    assert list(rates) == ["0", "35", "105"] and rates["0"] <= 0.1


@pytest.mark.skipif(not os.environ.get("REPLAYBANK_LEARN"), reason="it takes two minutes")
@pytest.mark.parametrize("seed", "012")
def test_it_learns_to_reach_the_goal(tmp_path, seed):
    untrained, _, trained = success_rates(tmp_path, "--seed", seed).values()
    assert untrained <= 0.1 and trained >= 0.8
