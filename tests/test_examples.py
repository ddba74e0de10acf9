"""Each example runs briefly, on scripted demonstrations. benchmarks/learning.py runs it whole."""

import json
import math
import re
import subprocess
import sys

import pytest
from helpers import ROOT, public_data

STEPS = {
    "sqil_sb3": 200,
    "dqfd_sb3": 150,
    "offline_bppo": 50,
    "inverse_rl": 50,
    "hindsight_sb3": 150,
    "multi_agent_ppo": 1,
    "dqn_torchrl": 500,
    "fast_td3": 8,
}


@pytest.mark.parametrize("name", STEPS)
def test_an_example_trains_and_reports(name, tmp_path):
    script = ROOT / "examples" / f"{name}.py"
    command = [sys.executable, script, "--steps", str(STEPS[name]), "--curves", "curves.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    curves = json.loads((tmp_path / "curves.json").read_text())
    assert curves
    for label, curve in curves.items():
        assert (
            label in result.stdout and len(curve) >= 2 and all(map(math.isfinite, curve.values()))
        )


def test_the_flow_policy_learns_to_predict_held_out_push_t_episodes():
    data = public_data("zarr/pusht-cchi-v7/pusht_cchi_v7_replay.zarr")
    script = ROOT / "examples" / "flow_pusht.py"
    command = [sys.executable, script, data, "--epochs", "5", "--episodes", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    before, after, reward = map(float, re.findall(r": (\d+\.\d+)", result.stdout))
    # No policy that ignores the state comes within 120 pixels.
    assert before > 120 and after < 80 and 0 <= reward <= 1
