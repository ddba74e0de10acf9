"""`episodes=`, and the progress bar."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybank import Batch, FormatError, InputError, load
from replaybank._formats.arrays import Forwards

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
    assert [Batch(own, id=0) for own in picked] == [Batch(whole[at], id=0) for at in pick]
    assert [own.size for own in whole] == lengths


@pytest.mark.parametrize("pick", [[2], range(10**12), slice(5, None), [], "train"])
def test_episodes_that_are_not_there_are_refused(pick):
    with pytest.raises(FormatError, match="episodes="):
        load(ARRAYS, episodes=pick)


@pytest.mark.parametrize("pick", [1, [0.5], [True], slice(0, 1, 0), slice("a")])
def test_other_kinds_of_pick_are_refused(pick):
    with pytest.raises(InputError, match="episodes"):
        load(ARRAYS, episodes=pick)


def test_only_a_long_read_shows_progress(capsys, monkeypatch):
    load(ARRAYS)
    monkeypatch.setattr("replaybank._formats.load._QUIET_SECONDS", 0)
    load(ARRAYS, progress=False)
    assert capsys.readouterr() == ("", "")
    load(ARRAYS)
    printed = capsys.readouterr()
    assert "reading" in printed.err and not printed.out


def test_an_array_that_reads_only_forwards_is_not_started_again_for_every_episode():
    class Counting:
        shape, dtype, reads = (1000,), np.dtype(int), 0

        def __getitem__(self, rows):
            self.reads += 1
            return np.arange(1000)[rows]

    array = Forwards(source := Counting())
    for start in range(990, -1, -10):
        assert array[start : start + 10].tolist() == list(range(start, start + 10))
    assert source.reads < 10
