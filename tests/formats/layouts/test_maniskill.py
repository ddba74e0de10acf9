"""ManiSkill's trajectories."""

import json

import h5py
import numpy as np
import pytest
from formats.samples import ends, write_hdf5
from helpers import public_set

from replaybank import ReplayWarning, load


def write(folder, **changed):
    t = np.arange(5.0)
    flags = {"terminated": t[1:] >= 3, "truncated": t[1:] >= 2, "success": t[1:] >= 3}
    arrays = {"obs/agent/qpos": t, "env_states/actors/cube": 10 * t, "actions": t[:-1] + 0.5}
    arrays |= {"rewards": t[1:], **flags, **changed}
    members = {f"traj_{n}/{k}": v for n in (0, 1) for k, v in arrays.items() if v is not None}
    episodes = [{"episode_id": n, "control_mode": mode} for n, mode in ((1, "ee"), (0, "joint"))]
    said = {"env_info": {"env_id": "Pick-v1", "max_episode_steps": 2}, "episodes": episodes}
    (folder / "a.json").write_text(json.dumps(said))
    return write_hdf5(folder, members)


def test_episodes_go_on_past_success_and_the_limit_and_stay_whole(tmp_path):
    write(tmp_path)
    with pytest.warns(ReplayWarning, match="2 end flags lie inside"):
        buffer = load(tmp_path, time_limit=2)
    first = buffer.episodes[0]
    assert ends(buffer) == [(4, "terminated")] * 2
    assert first.next_obs["agent"]["qpos"].tolist() == first.reward.tolist() == [1, 2, 3, 4]
    assert first.env_states["actors"]["cube"].tolist() == [0, 10, 20, 30]
    assert first.success.tolist() == [False, False, True, True]
    assert buffer.info == {"env_id": "Pick-v1", "max_episode_steps": 2}
    assert buffer.episodes.table().control_mode.tolist() == ["joint", "ee"]


def test_the_simulators_states_stand_in_for_absent_observations(tmp_path):
    path = write(tmp_path, rewards=None, terminated=np.zeros(4, bool), **{"obs/agent/qpos": None})
    with h5py.File(path, "r+") as file:
        file.create_group("traj_0/obs"), file.create_group("traj_1/obs")
    (tmp_path / "a.json").unlink()
    with pytest.warns(ReplayWarning, match="'env_states' were taken|no rewards") as said:
        first = load(path).episodes[0]
    assert len(said) == 2 and first.truncated[-1]
    assert first.next_obs["actors"]["cube"].tolist() == [10, 20, 30, 40]


def test_a_public_file_has_its_counts():
    path, truth = public_set("maniskill/rl-boilerplate")
    buffer = load(path)
    assert ends(buffer) == [(truth["first_episode_length"], "truncated")] * truth["episodes"]
    assert buffer.read().reward.sum() == pytest.approx(truth["reward_sum"])
    assert buffer.read().next_known.all() and buffer.info["env_id"] == "PickCube-v1"
