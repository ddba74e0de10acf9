"""OGBench beside the flat files whose names it shares."""

import numpy as np
import pytest
from formats.samples import write_npz

from replaybank import ReplayWarning, load

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")
OGBENCH = {"observations": np.arange(6.0), "actions": np.arange(6), "terminals": [0, 0, 1] * 2}


def test_ogbenchs_flagged_row_is_a_final_observation(tmp_path):
    steps = load(write_npz(tmp_path, **OGBENCH, qpos=np.arange(6))).read()
    assert steps.obs.tolist() == steps.action.tolist() == steps.qpos.tolist() == [0, 1, 3, 4]
    assert steps.next_obs.tolist() == [1, 2, 4, 5] and steps.next_known.all()
    assert not steps.terminated.any()


def test_three_names_alone_are_a_guess_that_is_reported(tmp_path):
    with pytest.warns(ReplayWarning, match='format="flat"'):
        assert len(load(write_npz(tmp_path, **OGBENCH))) == 4
    uneven = write_npz(tmp_path, **OGBENCH | {"terminals": [0, 1, 0, 0, 0, 1]})
    with pytest.warns(ReplayWarning, match='format="ogbench"'):
        assert len(load(uneven)) == 6
    assert (len(load(uneven, format="ogbench")), len(load(uneven, format="flat"))) == (4, 6)


def test_naming_other_observations_does_not_make_ogbench_a_flat_file(tmp_path):
    steps = load(write_npz(tmp_path, **OGBENCH, qpos=-np.arange(6)), columns={"obs": "qpos"}).read()
    assert steps.obs.tolist() == [0, -1, -3, -4] and not steps.terminated.any()
