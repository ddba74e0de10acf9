import re
import subprocess
import sys

from helpers import ROOT, public_data


def quickstart(folder, *arguments):
    command = [sys.executable, ROOT / "examples" / "quickstart.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def returns(result):
    assert result.returncode == 0, result.stderr
    return [float(value) for value in re.findall(r"Mean return .*: (\S+)", result.stdout)]


def test_it_learns_cartpole_from_someone_elses_expert(tmp_path):
    demos = public_data("sb2-gail/cartpole/expert_cartpole.npz")
    helped, alone = returns(quickstart(tmp_path, "--env", "CartPole-v1", "--demos", demos))
    assert helped >= 400 > alone


def test_without_a_file_it_records_scripted_demonstrations(tmp_path):
    helped, alone = returns(quickstart(tmp_path, "--steps", "300"))
    assert helped > -150 > alone
    assert (tmp_path / "quickstart-output" / "scripted_mountain_car.npz").exists()
    assert (tmp_path / "quickstart-output" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_file_is_one_line(tmp_path):
    result = quickstart(tmp_path, "--demos", "absent.npz")
    assert (result.returncode, result.stderr) == (1, "error: absent.npz does not exist\n")
