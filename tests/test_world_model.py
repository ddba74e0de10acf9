"""The world model's example, trained briefly. It asserts its own result."""

import re
import subprocess
import sys

from helpers import ROOT


def test_the_model_learns_to_foresee_held_out_terminations():
    command = [sys.executable, ROOT / "examples" / "world_model.py", "--steps", "250"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r": (\d+\.\d+)", result.stdout))
    assert before < 0.3 and after > 0.85
