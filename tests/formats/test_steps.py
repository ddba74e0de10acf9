"""`episodes=`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank import Batch, FormatError, InputError, load

ARRAYS = {"obs": [0, 1, 2], "actions": [0, 1, 2], "rewards": [0, 0, 0], "timeouts": [0, 1, 1]}


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@settings(max_examples=100)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=5),
    layout=st.sampled_from(["flags", "finals", "next_obs", "jumps"]),
    bytes_at_once=st.sampled_from([1, 70, 1000]),
    data=st.data(),
)
def test_picked_episodes_equal_those_of_a_whole_load(lengths, layout, bytes_at_once, data):
    def rows(more):
        return np.concatenate([100 * at + np.arange(n + more) for at, n in enumerate(lengths)])

    arrays = {"obs": rows(layout == "finals"), "actions": rows(0), "rewards": rows(0)}
    if layout != "jumps":
        arrays["timeouts"] = np.diff(rows(0), append=-1) != 1
    if layout in ("next_obs", "jumps"):
        arrays["next_obs"] = rows(0) + 1
    pick = data.draw(st.lists(st.integers(-len(lengths), len(lengths) - 1), min_size=1))
    whole = load(arrays).episodes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replaybank._formats.arrays._CHUNK_BYTES", bytes_at_once)
        picked = load(arrays, episodes=pick).episodes
    assert [Batch(episode, id=0) for episode in picked] == [Batch(whole[at], id=0) for at in pick]
    assert [episode.size for episode in whole] == lengths


@pytest.mark.parametrize("pick", [[2], range(10**12), slice(5, None), [], "train"])
def test_episodes_that_are_not_there_are_refused(pick):
    with pytest.raises(FormatError, match="episodes="):
        load(ARRAYS, episodes=pick)


@pytest.mark.parametrize("pick", [1, [0.5], [True], slice(0, 1, 0), slice("a")])
def test_other_kinds_of_pick_are_refused(pick):
    with pytest.raises(InputError, match="episodes"):
        load(ARRAYS, episodes=pick)
