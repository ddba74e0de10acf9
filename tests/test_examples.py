"""Each example runs briefly, on scripted demonstrations, and with REPLAYBANK_LEARN=1 whole."""

import json
import math
import os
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
# What the first curve of a whole run must end above. At random, CartPole gives about 22, Pendulum
# -1,200, bit flipping 0 and the ledge 26. fast_td3.py asserts its own result.
LEARNED = {
    "sqil_sb3": 200,
    "dqfd_sb3": 400,
    "offline_bppo": -300,
    "inverse_rl": 400,
    "hindsight_sb3": 0.8,
    "multi_agent_ppo": 80,
    "dqn_torchrl": 80,
    "apex": 200,
}


def curves_of(name, folder, *arguments):
    script = ROOT / "examples" / f"{name}.py"
    command = [sys.executable, script, "--curves", "curves.json", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    curves = json.loads((folder / "curves.json").read_text())
    assert curves and all(label in result.stdout for label in curves)
    return [list(curve.values()) for curve in curves.values()]


@pytest.mark.parametrize("name", STEPS)
def test_an_example_trains_and_reports(name, tmp_path):
    for curve in curves_of(name, tmp_path, "--steps", str(STEPS[name])):
        assert len(curve) >= 2 and all(map(math.isfinite, curve))


@pytest.mark.skipif(not os.environ.get("REPLAYBANK_LEARN"), reason="each takes about a minute")
@pytest.mark.parametrize("name", LEARNED)
def test_an_example_learns(name, tmp_path):
    assert curves_of(name, tmp_path)[0][-1] > LEARNED[name]


def test_the_flow_policy_learns_to_predict_held_out_push_t_episodes():
    data = public_data("zarr/pusht-cchi-v7/pusht_cchi_v7_replay.zarr")
    script = ROOT / "examples" / "flow_pusht.py"
    command = [sys.executable, script, data, "--epochs", "5", "--episodes", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    before, after, reward = map(float, re.findall(r": (\d+\.\d+)", result.stdout))
    # No policy that ignores the state comes within 120 pixels.
    assert before > 120 and after < 80 and 0 <= reward <= 1
