"""Arrays shaped (episode, time, ...)."""

import numpy as np
import pytest
from formats.samples import write_npz

from replaybank import FormatError, ReplayWarning, load

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")
TIMES = 100 * np.arange(3)[:, None] + np.arange(5)
EPISODES = {"obs": TIMES[..., None], "actions": TIMES[:, :4], "rewards": TIMES[:, :4]}


@pytest.mark.parametrize("in_file", [False, True])
def test_episode_arrays_keep_each_final_observation(tmp_path, in_file):
    arrays = EPISODES | {"cost": TIMES, "seed": np.arange(3)}
    steps = load(write_npz(tmp_path, **arrays) if in_file else arrays, episodes=[2, 0]).read()
    assert steps.action.tolist() == steps.cost.tolist() == [200, 201, 202, 203, 0, 1, 2, 3]
    assert (steps.next_obs[:, 0] == steps.action + 1).all() and "seed" not in steps


@pytest.mark.parametrize("marker", ["lengths", "mask"])
def test_padding_is_left_out(marker):
    lengths = np.array([2, 4, 1])
    padding = lengths if marker == "lengths" else np.arange(4) < lengths[:, None]
    dones = np.arange(4) >= lengths[:, None] - 1
    steps = load(EPISODES | {marker: padding, "dones": dones}).read()
    assert steps.next_obs[:, 0].tolist() == [1, 2, 101, 102, 103, 104, 201]
    assert steps.terminated.sum() == 3


@pytest.mark.parametrize(
    "arrays",
    [
        {"obs": np.ones((3, 4, 2)), "actions": np.ones((3, 4, 1))},
        EPISODES | {"dones": TIMES[:, :4] == 101},
    ],
)
def test_axes_that_can_be_read_two_ways_are_refused(arrays):
    with pytest.raises(FormatError, match='format="episode-arrays"'):
        load(arrays)


def test_a_part_with_no_final_row_has_one_only_if_it_never_changes():
    arrays = {"o": TIMES[..., None], "u": TIMES[:, :4, None], "g": np.ones((3, 4, 1))}
    assert load(arrays).read().next_known.all()
    arrays["g"][1, 3] = 2
    with pytest.warns(ReplayWarning, match="lack their final observation"):
        assert np.flatnonzero(~load(arrays).read().next_known).tolist() == [7]


def test_a_lone_array_needs_its_columns_named(tmp_path):
    np.save(path := tmp_path / "a.npy", np.stack([TIMES, TIMES + 0.5, -TIMES], axis=-1))
    with pytest.raises(FormatError, match="columns="):
        load(path)
    steps = load(path, columns={"obs": None, "next_obs": "array[:2]", "action": "array[-1]"}).read()
    assert steps.size == 12 and (steps.next_obs[:, 0] == -steps.action).all()
    assert (steps.obs[:, 0] == -steps.action - 1).all() and steps.next_known.all()
    for beyond in ("array[3]", "array[1:4]", "array[2:2]", "array[]"):
        with pytest.raises(FormatError, match="has 3 columns"):
            load(path, columns={"obs": "array[0]", "action": beyond})


def test_a_flag_for_each_episode_tells_how_it_ends():
    episodes = load({**EPISODES, "terminated": [1, 0, 1]}).episodes
    assert [episode.terminated.tolist() for episode in episodes] == [
        [0, 0, 0, end] for end in (1, 0, 1)
    ]


def test_flags_for_each_episode_alone_leave_the_axes_ambiguous():
    arrays = {"obs": TIMES[..., None], "actions": TIMES[:, :4, None], "terminated": [1, 0, 1]}
    with pytest.warns(ReplayWarning, match="two ways, and each row was taken as a step"):
        assert len(load(arrays, time_limit=9)) == 3
    assert len(load(arrays, format="episode-arrays")) == 12


@pytest.mark.parametrize(("shift", "lengths"), [(1, [5] * 3), (100, [3])])
def test_next_obs_shows_which_axis_is_time(shift, lengths):
    obs = TIMES[..., None]
    buffer = load({"obs": obs, "actions": obs, "next_obs": obs + shift})
    assert [episode.size for episode in buffer.episodes] == lengths


def test_images_with_as_many_channels_as_action_dimensions_are_flat():
    arrays = {"obs": np.zeros((5, 3, 8, 8)), "actions": np.zeros((5, 3))}
    assert len(load(arrays, time_limit=9)) == 5


def test_shuffled_stacks_of_frames_are_not_taken_for_episodes():
    stacks = {"obs": TIMES[:, :4, None], "next_obs": TIMES[:, 1:, None], "actions": np.ones((3, 4))}
    assert len(load({**stacks, "rewards": [0, 1, 0]})) == 3
