"""Where and how episodes end, in every container."""

import numpy as np
import pytest
from formats.samples import ends, rows

from replaybank import ReplayWarning, Sampler, load


def test_a_stored_next_obs_is_kept_at_episode_ends(saved):
    arrays = rows(
        4,
        obs=[0, 1, 10, 11],
        next_obs=[1, 2, 11, 12],
        terminals=[0, 1, 0, 0],
        timeouts=[0, 0, 0, 1],
    )
    buffer = load(saved(arrays))
    assert buffer.read().next_obs.tolist() == [1, 2, 11, 12]
    assert ends(buffer) == [(2, "terminated"), (2, "truncated")]


def test_without_next_obs_the_last_steps_are_kept_with_unknown_successors(saved):
    buffer = load(saved(rows(7, terminals=[0, 0, 1, 0, 0, 0, 0], timeouts=[0, 0, 0, 0, 1, 0, 0])))
    assert buffer.read().next_obs.tolist() == [1, 2, 2, 4, 4, 6, 6]
    assert set(Sampler(buffer, seed=0).sample(200).id) == {0, 1, 2, 3, 5}


def test_a_run_of_flags_is_reported_with_the_rule_applied(saved):
    with pytest.warns(ReplayWarning, match="run of terminal flags at row 2.*Each flag was taken"):
        buffer = load(saved(rows(6, terminals=[0, 0, 1, 1, 1, 0], timeouts=[0, 0, 0, 0, 0, 1])))
    assert [size for size, _ in ends(buffer)] == [3, 1, 1, 1]


def test_a_files_own_timeouts_leave_nothing_to_the_time_limit(saved):
    buffer = load(saved(rows(6, terminals=[0] * 6, timeouts=[0, 0, 1, 1, 0, 0])), time_limit=2)
    assert ends(buffer) == [(3, "truncated"), (1, "truncated"), (2, "truncated")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"dones": [0, 0, 1, 0, 1]}, ["truncated", "terminated"]),
        ({"terminals": [0, 0, 1, 0, 1]}, ["truncated", "terminated"]),
        ({"terminals": [0, 0, 1, 0, 1], "dones": [0, 0, 1, 0, 1]}, ["truncated", "terminated"]),
        ({"terminated": [0, 0, 1, 0, 1]}, ["terminated", "terminated"]),
        ({"terminals": [0, 0, 1, 0, 1], "timeouts": [0, 0, 1, 0, 0]}, ["terminated"] * 2),
        ({"dones": [0, 0, 1, 0, 1], "timeouts": [0, 0, 0, 0, 1]}, ["terminated", "truncated"]),
        ({"dones": [0, 0, 1, 0, 1], "terminals": [0, 0, 1, 0, 0]}, ["terminated", "truncated"]),
        ({"episode_starts": [1, 0, 0, 1, 0]}, ["truncated", "truncated"]),
        ({"episode_id": [7, 7, 7, 4, 4], "done": [0, 0, 1, 0, 1]}, ["truncated", "terminated"]),
    ],
)
def test_only_an_ambiguous_flag_at_the_time_limit_becomes_a_truncation(saved, flags, expected):
    assert ends(load(saved(rows(5, **flags)), time_limit=3)) == list(
        zip([3, 2], expected, strict=True)
    )


def test_the_time_limit_counts_from_an_unflagged_jump(saved):
    obs = np.array([0, 1, 10, 11, 12, 20, 21, 22, 23])
    buffer = load(
        saved(rows(9, obs=obs, next_obs=obs + 1, dones=[0, 0, 0, 0, 1, 0, 0, 0, 1])), time_limit=3
    )
    assert ends(buffer) == [(2, "truncated"), (3, "truncated"), (4, "terminated")]


def test_unflagged_resets_are_found_by_counting_to_the_time_limit(saved):
    with pytest.warns(ReplayWarning, match="ended at the limit"):
        buffer = load(saved(rows(9, terminals=[0, 1, 0, 0, 0, 0, 0, 0, 0])), time_limit=3)
    assert ends(buffer) == [(2, "terminated"), (3, "truncated"), (3, "truncated"), (1, "truncated")]


def test_own_boundaries_override_flags(saved):
    arrays = rows(5, terminals=[0, 1, 1, 0, 0], episode_terminals=[0, 0, 1, 0, 1])
    with pytest.warns(ReplayWarning, match="inside episodes"):
        assert ends(load(saved(arrays))) == [(3, "terminated"), (2, "truncated")]


def test_one_more_observation_than_actions_is_the_final_one(saved):
    batch = load(saved({"obs": [0, 1], "acts": [0], "rews": [5], "dones": [1]})).read()
    assert (batch.obs, batch.reward, batch.next_obs, batch.terminated) == (0, 5, 1, True)


@pytest.fixture(params=["arrays", "table", "table without extras"])
def load_saved(request, saved, tmp_path):
    def load_arrays(arrays):
        if request.param == "arrays":
            return load(saved(arrays))
        path, cells = tmp_path / "a.csv", np.transpose(list(arrays.values()))
        np.savetxt(path, cells, "%g", ",", header=",".join(arrays), comments="")
        return load(path, fields=[] if "without" in request.param else None)

    return load_arrays


@pytest.mark.parametrize("flag", ["dones", "terminals"])
@pytest.mark.parametrize(
    ("masks", "first"), [([1, 1, 0, 1, 1, 1, 1], "terminated"), ([1] * 7, "truncated")]
)
def test_masks_tell_the_two_ends_apart(load_saved, flag, masks, first):
    arrays = rows(7, masks=masks, **{flag: [0, 0, 1, 0, 0, 0, 1]})
    assert ends(load_saved(arrays)) == [(3, first), (4, "truncated")]


@pytest.mark.parametrize(
    "others",
    [
        {"masks": [1, 1, 0, 1, 0]},
        {"masks": [0, 1, 1, 0, 1]},
        {"masks": [1, 2, 0, 1, 1]},
        {"masks": np.ones((5, 3))},
        {"masks": [1] * 5, "timeouts": [0] * 5},
    ],
)
def test_masks_that_mean_something_else_or_add_nothing_have_no_say(saved, others):
    buffer = load(saved(rows(5, dones=[0, 0, 1, 0, 1], **others)))
    assert ends(buffer) == [(3, "terminated"), (2, "terminated")]
    assert np.array_equal(buffer.read().masks, others["masks"])


@pytest.mark.parametrize("compact", [False, True])
def test_the_trajectories_of_ogbenchs_loader_are_truncated(saved, compact):
    states, final = np.array([0.0, 1, 2, 3, 10, 11, 12, 13]), np.arange(8) % 4 == 3
    success = np.isin(states, (1, 11, 12))
    arrays = {"observations": states, "actions": states, "terminals": final | np.roll(final, -1)}
    arrays |= {"rewards": success - 1.0, "masks": 1.0 - success}
    if compact:
        arrays["valids"] = 1.0 - final
    else:
        arrays = {name: values[~final] for name, values in arrays.items()}
        arrays["next_observations"] = arrays["observations"] + 1
    with pytest.warns(ReplayWarning, match="'masks' is 0 at 2 steps inside episodes"):
        buffer = load(saved(arrays))
    assert ends(buffer) == [(3, "truncated"), (3, "truncated")]
    assert buffer.read().next_obs.tolist() == [1, 2, 3, 11, 12, 13]
    assert buffer.read().masks.tolist() == [1, 0, 1, 1, 0, 0]


def test_dones_saved_as_terminated_are_reported_with_a_cure(saved):
    source = saved(rows(30, terminated=[0, 1, 0, 0, 1] * 6, truncated=[0, 0, 0, 0, 1] * 6))
    assert len(load(source).episodes) == 12  # too few to judge by
    source = saved(rows(50, terminated=[0, 1, 0, 0, 1] * 10, truncated=[0, 0, 0, 0, 1] * 10))
    with pytest.warns(ReplayWarning, match='every timeout.*{"done": "terminated"}'):
        load(source)
    cured = load(source, columns={"done": "terminated"})
    assert ends(cured) == [(2, "terminated"), (3, "truncated")] * 10
