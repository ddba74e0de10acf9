import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

from replaybank import FormatError, InputError, ReplayWarning, Sampler, load
from replaybank._nested import named_leaves


def rows(count, **arrays):
    return {
        "obs": np.arange(float(count)),
        "actions": np.arange(count),
        "rewards": np.ones(count),
        **arrays,
    }


def ends(buffer):
    return [(e.size, "terminated" if e.terminated[-1] else "truncated") for e in buffer.episodes]


@pytest.fixture(params=["dict", "npz", "compressed npz", "hdf5", "dict in pieces", "npz in pieces"])
def saved(request, tmp_path, monkeypatch):
    """Puts arrays in one of the containers, under a name that gives nothing away."""
    if "pieces" in request.param:
        monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 70)

    def save(arrays):
        if "dict" in request.param:
            return arrays
        path = tmp_path / "data.bin"
        members = {name.replace(".", "/"): value for name, value in named_leaves(arrays)}
        with path.open("wb+") as file:
            if request.param == "hdf5":
                with h5py.File(file, "w") as hdf5:
                    hdf5.update(members)
            else:
                (np.savez_compressed if "compressed" in request.param else np.savez)(
                    file, **members
                )
        return path

    return save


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


def test_without_next_obs_the_last_steps_are_kept_but_blind(saved):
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


def test_imitation_trajectories_keep_their_final_observations(saved):
    obs = [0, 1, 2, 10, 11, 20, 21, 22, 23]
    arrays = {
        "obs": obs,
        "acts": range(6),
        "rews": [1] * 6,
        "indices": [2, 3],
        "terminal": [1, 0, 1],
    }
    buffer = load(saved(arrays), time_limit=3)
    assert buffer.read().next_obs.tolist() == [1, 2, 11, 21, 22, 23]
    assert ends(buffer) == [(2, "terminated"), (1, "truncated"), (3, "truncated")]
    with pytest.raises(FormatError, match="'indices' must be increasing"):
        load(saved({**arrays, "indices": [3, 2]}))


def test_one_more_observation_than_actions_is_the_final_one(saved):
    batch = load(saved({"obs": [0, 1], "acts": [0], "rews": [5], "dones": [1]})).read()
    assert (batch.obs, batch.reward, batch.next_obs, batch.terminated) == (0, 5, 1, True)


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


def test_like_casts_and_drops_axes_of_one(saved):
    like = (spaces.Box(0, 9, (1,)), spaces.Discrete(3))
    batch = load(saved(rows(3, actions=[[0.0], [1.0], [2.0]], dones=[0, 0, 1])), like=like).read()
    assert (batch.obs.shape, batch.obs.dtype, batch.action.tolist()) == (
        (3, 1),
        np.float32,
        [0, 1, 2],
    )


def test_column_major_and_big_endian_arrays_are_read_by_value(saved):
    obs = np.asfortranarray(np.arange(12).reshape(4, 3).astype(">f4"))
    assert np.array_equal(load(saved(rows(4, obs=obs, dones=[0, 0, 0, 1]))).read().obs, obs)


def test_a_loaded_buffer_takes_additions_only_if_given_a_capacity():
    arrays = rows(100, timeouts=np.arange(100) == 99)
    buffer = load(arrays)
    assert len(buffer) == 100 and Sampler(buffer).can_sample()
    with pytest.raises(InputError, match="capacity="):
        buffer.add(0.0, 0, 0.0, 1.0, False, False)
    assert load(arrays, capacity=101).add(0.0, 0, 0.0, 1.0, False, False) == 100


@pytest.mark.parametrize(
    ("arrays", "options", "said"),
    [
        (rows(6, dones=[0, 1] * 3), {}, "looks like a time limit.*time_limit=2"),
        ({"obs": [0, 1], "acts": [0, 0], "dones": [0, 1]}, {}, "no rewards"),
        (rows(2, rewards=[0, 1], timeouts=[0, 1]), {}, "cannot draw"),
        (rows(3, dones=[0, 0, 1]), {"like": (spaces.Discrete(9), spaces.Discrete(2))}, "row 2"),
        (rows(3, dones=[0, 0, 1]), {"capacity": 2}, "capacity 2 is below the 3"),
        (rows(3), {}, "one episode"),
        (rows(3, timeouts=[0, 0, 0]), {"time_limit": 2}, "ended at the limit"),
        (rows(40, terminals=np.arange(40) == 5), {}, "no timeouts.*time_limit="),
        (rows(4, terminals=[0, 1] * 2, timeouts=[0, 1] * 2), {}, "also set on every timeout"),
        (rows(3, is_terminal=[0, 1, 0]), {"time_limit": 9}, "'is_terminal' was not recognised"),
        (rows(3, dones=[0, 0, 1], time_out=[0, 0, 1]), {}, '{"truncated": "time_out"}'),
        (rows(3, is_first=[1, 0, 0]), {"time_limit": 9}, '{"episode_start": "is_first"}'),
        (rows(3, masks=[1, 1, 0]), {"time_limit": 9}, 'rename it "not_done"'),
        (rows(3, dones=[0, 0, 1], s_prime=[1, 2, 3]), {}, "'s_prime' may be the next"),
        (rows(20, next_obs=np.arange(20.0) + 2), {}, "shuffled"),
        (rows(20, next_obs=np.arange(20.0) + 1, timeouts=[0, 1] * 10), {}, "after a reset"),
        (rows(2, dones=[0, 1], notes=["a", "b"]), {}, "skipped 'notes'"),
        (rows(6, episode=[0, 0, 1, 1, 0, 0]), {}, "interleaved"),
    ],
)
def test_load_warns_of_what_it_assumed(arrays, options, said):
    with pytest.warns(ReplayWarning, match=said):
        load(arrays, **options)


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


def test_sound_files_that_merely_look_odd_give_no_warning():
    one_step_games = rows(4, next_obs=[9] * 4, terminated=[1] * 4, truncated=[0] * 4)
    equally_fast_wins = rows(9, dones=[0, 0, 1] * 3)
    assert len(load(one_step_games).episodes) == 4
    assert load(equally_fast_wins, time_limit=200).read().terminated.sum() == 3


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_vector_environment_supplies_its_own_time_limit(mode):
    envs = gym.make_vec("CartPole-v1", 2, mode, max_episode_steps=2)
    buffer = load(rows(2, obs=np.zeros((2, 4)), dones=[0, 1]), like=envs)
    envs.close()
    assert ends(buffer) == [(2, "truncated")]
