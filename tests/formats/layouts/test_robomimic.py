"""robomimic and its kin."""

import h5py
import numpy as np
import pytest
from formats.samples import write_hdf5

from replaybank import FormatError, ReplayWarning, load


def demo(number, length=3, **changed):
    t = np.arange(length)[:, None] + 100.0 * number
    arrays = {"obs/pos": t, "next_obs/pos": t + 1, "actions": t, "states": np.empty(0)}
    arrays |= {"obs/cam": np.ones((length, 2, 2, 3), "u1"), "rewards": np.full(length, number)}
    arrays |= {"next_obs/cam": arrays["obs/cam"], "dones": np.zeros(length, int), **changed}
    return {f"data/demo_{number}/{name}": rows for name, rows in arrays.items() if rows is not None}


def demos(count=12, **changed):
    return {name: rows for number in range(count) for name, rows in demo(number, **changed).items()}


def test_demos_come_in_the_order_of_their_numbers_with_their_final_observations(tmp_path):
    episodes = load(write_hdf5(tmp_path, demos())).episodes
    assert [episode.reward[0] for episode in episodes] == list(range(12))
    assert all(e.next_obs["pos"][-1] == e.obs["pos"][-1] + 1 and e.truncated[-1] for e in episodes)


def test_dones_are_no_boundary(tmp_path):
    with pytest.warns(ReplayWarning, match="flags lie inside"):
        episodes = load(write_hdf5(tmp_path, demos(2, dones=[0, 1, 1]) | demo(2, 5))).episodes
    assert [episode.terminated.tolist() for episode in episodes] == [[0, 0, 1]] * 2 + [[0] * 5]


def test_filter_keys_pick_demos(tmp_path):
    masks = {"mask/valid": np.array([b"demo_10", b"demo_2"]), "mask/stale": np.array([b"demo_99"])}
    path = write_hdf5(tmp_path, demos() | masks)
    assert [episode.reward[0] for episode in load(path, episodes="valid").episodes] == [2, 10]
    with pytest.raises(FormatError, match="it has 'stale', 'valid'"):
        load(path, episodes="train")
    with pytest.raises(FormatError, match="demo_99"):
        load(path, episodes="stale")


def test_fields_narrow_the_observations(tmp_path):
    path = write_hdf5(tmp_path, demos(2, force=np.ones(3), torque=np.ones(3)))
    steps = load(path, fields=["obs.pos", "force"]).read()
    assert set(steps.obs) == set(steps.next_obs) == {"pos"}
    assert "force" in steps and "torque" not in steps
    with pytest.raises(FormatError, match="obs.cam, obs.pos"):
        load(path, fields=["obs.speed"])


def test_libero_ends_on_success_with_no_final_observation(tmp_path):
    last = np.uint8([0, 0, 1])
    arrays = demos(1, dones=last, rewards=last, **{"next_obs/pos": None, "next_obs/cam": None})
    steps = load(write_hdf5(tmp_path, arrays)).read()
    assert steps.terminated.tolist() == steps.reward.tolist() == (~steps.next_known).tolist()
    assert steps.next_obs["pos"][:2].tolist() == steps.obs["pos"][1:].tolist()


@pytest.mark.filterwarnings("ignore:there (are no rewards|is no 'obs')")
def test_isaac_labs_states_are_moved_before_their_actions(tmp_path):
    arrays = {"initial_state/robot/q": [[0.0]], "states/robot/q": [[1.0], [2.0]], "actions": [5, 6]}
    arrays = {f"data/demo_0/{name}": rows for name, rows in arrays.items()}
    steps = load(write_hdf5(tmp_path, arrays, [("data/demo_0", "success", True)])).read()
    assert steps.obs["robot"]["q"].tolist() == [[0], [1]] and steps.success.all()
    assert steps.next_obs["robot"]["q"].tolist() == [[1], [2]] and steps.next_known.all()
    steps = load(write_hdf5(tmp_path, arrays | {"data/demo_0/obs/actions": [0, 5]})).read()
    assert steps.obs["actions"].tolist() == [0, 5]
    assert steps.states["robot"]["q"].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("other", "reason"), [(None, "is missing from"), (np.ones((3, 2)), "changes its shape in")]
)
def test_an_extra_that_differs_between_demos_is_skipped(tmp_path, other, reason):
    path = write_hdf5(tmp_path, demo(0, force=np.ones(3)) | demo(1, force=other))
    with pytest.warns(ReplayWarning, match=f"'force', which {reason} the episode 'demo_1'"):
        assert "force" not in load(path).read()


def test_unequal_lengths_name_the_demo_and_an_empty_demo_is_skipped(tmp_path):
    path = write_hdf5(tmp_path, demo(0) | demo(1, rewards=np.ones(2)) | demo(2, 0))
    with pytest.raises(FormatError, match="'rewards' has 2 rows in the episode 'demo_1'"):
        load(path)
    with pytest.warns(ReplayWarning, match="no steps"):
        assert len(load(path, episodes=[2, 0])) == 3


def test_a_demo_in_another_file_is_not_read(tmp_path):
    with pytest.raises(FormatError, match="'demo_1' is a link to another file"):
        load(write_hdf5(tmp_path, demo(0) | {"data/demo_1": h5py.ExternalLink("b.h5", "/")}))


def test_groups_that_are_not_numbered_are_not_passed_over_in_silence():
    demo = {"obs": [0, 1], "actions": [0, 1], "rewards": [1, 0]}
    with pytest.warns(ReplayWarning, match="skipped 1 groups .* 'demo_0_mirrored'"):
        assert len(load({"data": {"demo_0": demo, "demo_0_mirrored": demo}})) == 2
