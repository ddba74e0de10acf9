"""The first few cases of each target. run.py goes on for as long as it is told."""

import random

import pytest

from fuzz import episodes, layouts, rlds, tables, tianshou
from fuzz.files import encoded
from fuzz.run import TARGETS, run_case
from replaybank import load


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_files_are_read_or_refused(target, tmp_path):
    outcomes = {run_case(target, number, tmp_path / "case") for number in range(80)}
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@pytest.mark.parametrize("target", [tables, layouts, episodes, rlds, tianshou])
def test_the_seeds_are_sound(target, tmp_path):
    for number, (files, options) in enumerate(target.seeds()):
        folder = tmp_path / str(number)
        for name, value in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(random.Random(1), name, value))
        assert len(load(path if len(files) == 1 else folder, **options)) >= 4
