"""The imitation package's .npz files and folders."""

import json

import numpy as np
import pyarrow as pa
import pytest
from formats.samples import ends

from replaybank import FormatError, ReplayWarning, load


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


def test_imitations_folder_has_a_row_for_each_trajectory(tmp_path):
    def trajectory(start, length):
        steps = np.arange(start, start + length + 1.0)
        row = {"obs": steps[:, None].tolist(), "acts": steps[:-1], "rews": steps[1:]}
        return row | {"terminal": True, "infos": ['{"py/reduce": []}'] * length}

    shards = {"b.arrow": [trajectory(0, 2), trajectory(10, 3)], "a.arrow": [trajectory(20, 1)]}
    for name, rows in shards.items():
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(tmp_path / name, table.schema) as stream:
            stream.write_table(table)
    state = {"_data_files": [{"filename": name} for name in shards]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    with pytest.warns(ReplayWarning, match="skipped 'infos'"):
        steps = load(tmp_path, time_limit=3).read()
    assert steps.next_obs[:, 0].tolist() == steps.reward.tolist() == [1, 2, 11, 12, 13, 21]
    assert (steps.terminated.tolist(), steps.truncated[4]) == ([0, 1, 0, 0, 0, 1], True)
