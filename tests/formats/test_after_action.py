"""Rows that hold the state after their action. State 10 e + t follows action t of episode e."""

import h5py
import numpy as np
import pytest
import zarr

from replaybank import FormatError, ReplayWarning, load

LENGTHS = (4, 1, 5, 3)
EPISODE = np.repeat(range(4), LENGTHS)
T = np.concatenate([np.arange(length) for length in LENGTHS])
LAST = np.append(np.diff(EPISODE) > 0, True)
ROWS = {"s": 10 * EPISODE + T, "action": T, "reward": T / 2, "done": LAST, "cost": -T}
AFTER = {"obs": None, "next_obs": "s"}


def as_dict(folder):
    return ROWS


def as_csv(folder):
    lines = [ROWS, *zip(*ROWS.values(), strict=True)]
    (folder / "a.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    return folder / "a.csv"


def as_zarr(folder):
    root = zarr.open_group(folder, mode="w")
    root["meta/episode_ends"] = np.cumsum(LENGTHS)
    for name, array in ROWS.items():
        root.create_array(f"data/{name}", data=array, config={"write_empty_chunks": True})
    return folder


def as_demos(folder):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for name, array in ROWS.items():
            for number in range(4):
                file[f"data/demo_{number}/{name}"] = array[number == EPISODE]
    return folder / "a.hdf5"


@pytest.mark.filterwarnings("ignore:there is a run of terminal flags")
@pytest.mark.parametrize("write", [as_dict, as_csv, as_zarr, as_demos])
def test_each_action_lies_between_the_previous_rows_state_and_its_own(tmp_path, write):
    with pytest.warns(ReplayWarning, match="skipped 1 episodes of one row"):
        episodes = load(write(tmp_path), columns=AFTER, time_limit=5).episodes
    for episode, number in zip(episodes, (0, 2, 3), strict=True):
        t = np.arange(1, LENGTHS[number])
        assert episode.action.tolist() == (2 * episode.reward).tolist() == t.tolist()
        assert (-episode.cost).tolist() == t.tolist()
        assert episode.next_obs.tolist() == (episode.obs + 1).tolist() == (10 * number + t).tolist()
        assert episode.next_known.all()
        assert episode.terminated[-1] == (LENGTHS[number] != 5)


def test_episodes_of_one_row_alone_are_refused():
    with pytest.raises(FormatError, match="each episode has one row"):
        load({**ROWS, "done": T >= 0, "episode": np.arange(len(T))}, columns=AFTER)
