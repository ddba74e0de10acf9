"""Which array plays which role, and what becomes of the others."""

import numpy as np
import pytest
from formats.samples import ends, rows
from gymnasium import spaces

from replaybank import FormatError, ReplayWarning, load


def test_columns_maps_other_names_and_nests_them(saved):
    arrays = {
        "s": {"p": [1, 2], "v": [3, 4]},
        "u": [0, 1],
        "r": [[1], [2]],
        "end": [0, 1],
        "c": [8, 9],
    }
    columns = {
        "obs.pos": "s/p",
        "obs.vel": "s.v",
        "action": "u",
        "reward": "r",
        "terminated": "end",
        "cost": "c",
    }
    batch = load(saved(arrays), columns=columns).read()
    assert batch.obs["vel"].tolist() == [3, 4] and batch.next_obs["pos"][0] == 2
    assert (batch.reward.tolist(), batch.cost.tolist(), batch.terminated[1]) == ([1, 2], [8, 9], 1)
    assert "s" not in batch


def test_other_per_step_arrays_become_extra_fields(saved):
    arrays = rows(
        3, dones=[0, 0, 1], infos={"goal": np.eye(3)}, metadata={"net": np.ones(9)}, t=[4, 5, 6]
    )
    with pytest.warns(ReplayWarning, match="'t' is taken.*'file_t'"):
        batch = load(saved(arrays)).read()
    assert batch.infos["goal"].shape == (3, 3) and batch.file_t[0] == 4 and "metadata" not in batch
    assert "infos" not in load(saved(arrays), fields=[]).read()


@pytest.mark.parametrize(
    ("arrays", "options", "named"),
    [
        (rows(3, dones=[0, 1]), {}, "'dones' has 2 rows, but there are 3"),
        (rows(3, obs=[0, 1], dones=[0, 0, 1]), {}, "'obs' has 2 rows"),
        (rows(3, dones=[0, 0.5, 1]), {}, "only 0 and 1, but row 1"),
        (rows(3, dones=[0, 0, 1], rewards=[0, np.nan, 0]), {}, "reward must be finite"),
        (rows(3, rewards=np.ones((3, 2))), {}, "one number a step"),
        (rows(3, dones=np.zeros((3, 0))), {}, "one number a step"),
        (rows(0), {}, "0 steps"),
        (rows(3, obs=1.0), {}, "single value"),
        (rows(3, observations=[1, 2, 3]), {}, "could each be 'obs'"),
        ({"x": [1], "actions": [1]}, {}, "no array is named like 'obs'"),
        (rows(3), {"columns": {"obs": "pixels"}}, "names 'pixels'"),
        (rows(3, dones=[0, 0, 1]), {"like": (spaces.Box(0, 1, (4,)), spaces.Discrete(3))}, "shape"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(saved, arrays, options, named):
    with pytest.raises(FormatError, match=f"cannot load .*{named}"):
        load(saved(arrays), **options)


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ({"next_states": [1, 2, 12], "dones": [0, 1, 0]}, {"obs": "states"}),
        ({"next_state": [1, 2, 12], "not_done": [1.0, 0.0, 1.0]}, None),
        ({"obs2": [1, 2, 12], "masks": [1, 0, 1], "dones_float": [0, 1, 1]}, None),
        ({"n": [1, 2, 12], "e": [0, 1, 0]}, {"next_observations": "n", "terminals": "e"}),
    ],
)
def test_other_peoples_names_for_the_same_steps(saved, names, columns):
    arrays = {"states": [0, 1, 11], "actions": [0] * 3, "rewards": [1] * 3, **names}
    buffer = load(saved(arrays), columns=columns)
    assert buffer.read().next_obs.tolist() == [1, 2, 12]
    assert ends(buffer) == [(2, "terminated"), (1, "truncated")]
