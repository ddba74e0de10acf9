"""robomimic and its kin, and d3rlpy."""

import h5py
import numpy as np
import pytest

from replaybank import FormatError, ReplayWarning, load


def write(path, arrays, attributes=()):
    with h5py.File(path / "a.h5", "w") as file:
        file.update(arrays)
        for group, name, value in attributes:
            file[group].attrs[name] = value
    return path / "a.h5"


def demo(number, length=3, **changed):
    t = np.arange(length)[:, None] + 100.0 * number
    arrays = {"obs/pos": t, "next_obs/pos": t + 1, "actions": t, "states": np.empty(0)}
    arrays |= {"obs/cam": np.ones((length, 2, 2, 3), "u1"), "rewards": np.full(length, number)}
    arrays |= {"next_obs/cam": arrays["obs/cam"], "dones": np.zeros(length, int), **changed}
    return {f"data/demo_{number}/{name}": own for name, own in arrays.items() if own is not None}


def demos(count=12, **changed):
    return {name: own for number in range(count) for name, own in demo(number, **changed).items()}


def test_demos_come_in_the_order_of_their_numbers_with_their_final_observations(tmp_path):
    episodes = load(write(tmp_path, demos())).episodes
    assert [episode.reward[0] for episode in episodes] == list(range(12))
    assert all(e.next_obs["pos"][-1] == e.obs["pos"][-1] + 1 and e.truncated[-1] for e in episodes)


def test_dones_are_no_boundary(tmp_path):
    with pytest.warns(ReplayWarning, match="flags lie inside"):
        episodes = load(write(tmp_path, demos(2, dones=[0, 1, 1]) | demo(2, 5))).episodes
    assert [episode.terminated.tolist() for episode in episodes] == [[0, 0, 1]] * 2 + [[0] * 5]


def test_filter_keys_pick_demos(tmp_path):
    masks = {"mask/valid": np.array([b"demo_10", b"demo_2"]), "mask/stale": np.array([b"demo_99"])}
    path = write(tmp_path, demos() | masks)
    assert [episode.reward[0] for episode in load(path, episodes="valid").episodes] == [2, 10]
    with pytest.raises(FormatError, match="it has 'stale', 'valid'"):
        load(path, episodes="train")
    with pytest.raises(FormatError, match="demo_99"):
        load(path, episodes="stale")


def test_fields_narrow_the_observations(tmp_path):
    path = write(tmp_path, demos(2, force=np.ones(3), torque=np.ones(3)))
    steps = load(path, fields=["obs.pos", "force"]).read()
    assert set(steps.obs) == set(steps.next_obs) == {"pos"}
    assert "force" in steps and "torque" not in steps
    with pytest.raises(FormatError, match="obs.cam, obs.pos"):
        load(path, fields=["obs.speed"])


def test_libero_ends_on_success_with_no_final_observation(tmp_path):
    last = np.uint8([0, 0, 1])
    arrays = demos(1, dones=last, rewards=last, **{"next_obs/pos": None, "next_obs/cam": None})
    steps = load(write(tmp_path, arrays)).read()
    assert steps.terminated.tolist() == steps.reward.tolist() == (~steps.next_known).tolist()
    assert steps.next_obs["pos"][:2].tolist() == steps.obs["pos"][1:].tolist()


@pytest.mark.filterwarnings("ignore:there (are no rewards|is no 'obs')")
def test_isaac_labs_states_are_moved_before_their_actions(tmp_path):
    arrays = {"initial_state/robot/q": [[0.0]], "states/robot/q": [[1.0], [2.0]], "actions": [5, 6]}
    arrays = {f"data/demo_0/{name}": own for name, own in arrays.items()}
    steps = load(write(tmp_path, arrays, [("data/demo_0", "success", True)])).read()
    assert steps.obs["robot"]["q"].tolist() == [[0], [1]] and steps.success.all()
    assert steps.next_obs["robot"]["q"].tolist() == [[1], [2]] and steps.next_known.all()
    steps = load(write(tmp_path, arrays | {"data/demo_0/obs/actions": [0, 5]})).read()
    assert steps.obs["actions"].tolist() == [0, 5]
    assert steps.states["robot"]["q"].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("other", "reason"), [(None, "is missing from"), (np.ones((3, 2)), "changes its shape in")]
)
def test_an_extra_that_differs_between_demos_is_skipped(tmp_path, other, reason):
    path = write(tmp_path, demo(0, force=np.ones(3)) | demo(1, force=other))
    with pytest.warns(ReplayWarning, match=f"'force', which {reason} the episode 'demo_1'"):
        assert "force" not in load(path).read()


def test_unequal_lengths_name_the_demo_and_an_empty_demo_is_skipped(tmp_path):
    path = write(tmp_path, demo(0) | demo(1, rewards=np.ones(2)) | demo(2, 0))
    with pytest.raises(FormatError, match="'rewards' has 2 rows in the episode 'demo_1'"):
        load(path)
    with pytest.warns(ReplayWarning, match="no steps"):
        assert len(load(path, episodes=[2, 0])) == 3


def test_a_demo_in_another_file_is_not_read(tmp_path):
    with pytest.raises(FormatError, match="'demo_1' is a link to another file"):
        load(write(tmp_path, demo(0) | {"data/demo_1": h5py.ExternalLink("b.h5", "/")}))


def test_d3rlpy_2_keeps_tuples_and_tells_the_ends_apart(tmp_path):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for number in range(11):
        arrays[f"observations_{number}_0"] = np.full((2, 3), number)
        arrays[f"observations_{number}_1"] = np.float32([[0], [1]])
        arrays[f"actions_{number}"] = [[0], [1]]
        arrays[f"rewards_{number}"] = [[number], [number]]
        arrays[f"terminated_{number}"] = number == 10
    steps = load(write(tmp_path, arrays | {"num_episodes": 11})).read()
    assert steps.obs[0][:, 0].tolist() == steps.reward.tolist() == np.repeat(range(11), 2).tolist()
    assert type(steps.obs) is tuple and steps.action.shape == (22,)
    assert (np.flatnonzero(steps.terminated).tolist(), steps.truncated.sum()) == ([21], 10)
    with pytest.raises(FormatError, match="'num_episodes' is 12"):
        load(write(tmp_path, arrays | {"num_episodes": 12}))


def test_d3rlpy_0_takes_each_reward_from_the_following_row(tmp_path):
    arrays = {"observations": [0, 1, 2, 10, 11], "actions": [0, 1, 2, 10, 11], "create_mask": False}
    arrays |= {"rewards": [0, 1, 2, 0, 11], "terminals": [0, 0, 1, 0, 0]}
    steps = load(write(tmp_path, arrays | {"episode_terminals": [0, 0, 1, 0, 1]})).read()
    assert steps.obs.tolist() == steps.action.tolist() == [0, 1, 10]
    assert steps.next_obs.tolist() == steps.reward.tolist() == [1, 2, 11]
    assert steps.terminated.tolist() == [False, True, False]


def test_an_array_that_was_declared_and_never_written_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("observations", "actions", "terminals"):
            file.create_dataset(name, (2_000_000_000,), "f4", chunks=True)
    with pytest.raises(FormatError, match="declares 8,000,000,000 bytes"):
        load(tmp_path / "a.h5")


def test_links_that_multiply_groups_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        below = file.create_group("0")
        for level in range(1, 15):
            group = file.create_group(str(level))
            group.update(dict.fromkeys("abcdefgh", below))
            below = group
    with pytest.raises(FormatError, match="more than its size allows"):
        load(tmp_path / "a.h5")


def test_groups_that_are_not_numbered_are_not_passed_over_in_silence():
    demo = {"obs": [0, 1], "actions": [0, 1], "rewards": [1, 0]}
    with pytest.warns(ReplayWarning, match="skipped 1 groups .* 'demo_0_mirrored'"):
        assert len(load({"data": {"demo_0": demo, "demo_0_mirrored": demo}})) == 2
