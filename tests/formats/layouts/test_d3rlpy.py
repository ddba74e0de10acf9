"""d3rlpy's dumps."""

import numpy as np
import pytest
from formats.samples import write_hdf5

from replaybank import FormatError, load


def test_d3rlpy_2_keeps_tuples_and_tells_the_ends_apart(tmp_path):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for number in range(11):
        arrays[f"observations_{number}_0"] = np.full((2, 3), number)
        arrays[f"observations_{number}_1"] = np.float32([[0], [1]])
        arrays[f"actions_{number}"] = [[0], [1]]
        arrays[f"rewards_{number}"] = [[number], [number]]
        arrays[f"terminated_{number}"] = number == 10
    steps = load(write_hdf5(tmp_path, arrays | {"num_episodes": 11})).read()
    assert steps.obs[0][:, 0].tolist() == steps.reward.tolist() == np.repeat(range(11), 2).tolist()
    assert type(steps.obs) is tuple and steps.action.shape == (22,)
    assert (np.flatnonzero(steps.terminated).tolist(), steps.truncated.sum()) == ([21], 10)
    with pytest.raises(FormatError, match="'num_episodes' is 12"):
        load(write_hdf5(tmp_path, arrays | {"num_episodes": 12}))


def test_d3rlpy_0_takes_each_reward_from_the_following_row(tmp_path):
    arrays = {"observations": [0, 1, 2, 10, 11], "actions": [0, 1, 2, 10, 11], "create_mask": False}
    arrays |= {"rewards": [0, 1, 2, 0, 11], "terminals": [0, 0, 1, 0, 0]}
    steps = load(write_hdf5(tmp_path, arrays | {"episode_terminals": [0, 0, 1, 0, 1]})).read()
    assert steps.obs.tolist() == steps.action.tolist() == [0, 1, 10]
    assert steps.next_obs.tolist() == steps.reward.tolist() == [1, 2, 11]
    assert steps.terminated.tolist() == [False, True, False]
