"""OGBench, (episode, time) arrays, zarr and imitation's folders."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import zarr

from replaybank import FormatError, ReplayWarning, load

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")

OGBENCH = {"observations": np.arange(6.0), "actions": np.arange(6), "terminals": [0, 0, 1] * 2}
TIMES = 100 * np.arange(3)[:, None] + np.arange(5)
EPISODES = {"obs": TIMES[..., None], "actions": TIMES[:, :4], "rewards": TIMES[:, :4]}


def saved(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def test_ogbenchs_flagged_row_is_a_final_observation(tmp_path):
    steps = load(saved(tmp_path, **OGBENCH, qpos=np.arange(6))).read()
    assert steps.obs.tolist() == steps.action.tolist() == steps.qpos.tolist() == [0, 1, 3, 4]
    assert steps.next_obs.tolist() == [1, 2, 4, 5] and steps.next_known.all()
    assert not steps.terminated.any()


def test_three_names_alone_are_a_guess_that_is_reported(tmp_path):
    with pytest.warns(ReplayWarning, match='format="flat"'):
        assert len(load(saved(tmp_path, **OGBENCH))) == 4
    uneven = saved(tmp_path, **OGBENCH | {"terminals": [0, 1, 0, 0, 0, 1]})
    with pytest.warns(ReplayWarning, match='format="ogbench"'):
        assert len(load(uneven)) == 6
    assert (len(load(uneven, format="ogbench")), len(load(uneven, format="flat"))) == (4, 6)


@pytest.mark.parametrize("in_file", [False, True])
def test_episode_arrays_keep_each_final_observation(tmp_path, in_file):
    arrays = EPISODES | {"cost": TIMES, "seed": np.arange(3)}
    steps = load(saved(tmp_path, **arrays) if in_file else arrays, episodes=[2, 0]).read()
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


def write_zarr(path, version=2, ends=(3, 4, 10), **options):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    rows = np.arange(1, 11)
    for name, values in {
        "img": rows[:, None, None] * np.ones((2, 2), "u1"),
        "action": rows,
    }.items():
        root.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]), **options)
    root.create_array("meta/episode_ends", data=np.array(ends), chunks=(8,))
    return path


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_ends_are_cumulative(tmp_path, monkeypatch, version, zipped):
    monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 120)
    path = write_zarr(tmp_path / "a", version)
    path = shutil.make_archive(path, "zip", path) if zipped else path
    episodes = load(path, episodes=[2, 0, 1]).episodes
    assert [e.action.tolist() for e in episodes] == [[5, 6, 7, 8, 9, 10], [1, 2, 3], [4]]
    assert all((e.obs["img"][:, 0, 0] == e.action).all() and e.truncated[-1] for e in episodes)


def test_an_incomplete_zarr_is_never_read_silently(tmp_path):
    with pytest.raises(FormatError, match="rise to 10"):
        load(write_zarr(tmp_path, ends=(3, 9)))
    (write_zarr(tmp_path) / "data/action/1").unlink()
    with pytest.warns(ReplayWarning, match="1 chunks of 'data/action' are absent"):
        load(tmp_path)
    (tmp_path / "data/action/1").write_bytes(b"junk")
    with pytest.raises(FormatError, match="damaged"):
        load(tmp_path)
    for hidden in list(tmp_path.rglob(".z*")):
        hidden.unlink()
    with pytest.raises(FormatError, match="hidden files"):
        load(tmp_path)


@pytest.mark.parametrize(
    "place", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}]
)
def test_a_zarr_codec_never_unpickles(tmp_path, place):
    description = write_zarr(tmp_path) / "data/action/.zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | place))
    with pytest.raises(FormatError, match="'pickle', which is never run"):
        load(tmp_path)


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


def test_naming_other_observations_does_not_make_ogbench_a_flat_file(tmp_path):
    steps = load(saved(tmp_path, **OGBENCH, qpos=-np.arange(6)), columns={"obs": "qpos"}).read()
    assert steps.obs.tolist() == [0, -1, -3, -4] and not steps.terminated.any()


def test_a_flag_for_each_episode_tells_how_it_ends():
    episodes = load({**EPISODES, "terminated": [1, 0, 1]}).episodes
    assert [own.terminated.tolist() for own in episodes] == [[0, 0, 0, end] for end in (1, 0, 1)]


def test_flags_for_each_episode_alone_leave_the_axes_in_doubt():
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


def test_what_tells_the_future_is_no_part_of_a_zarrs_observations():
    t = np.arange(4)
    data = {"state": t, "next_state": t + 1, "action": t, "abs_action": t, "success": t == 3}
    steps = load({"data": data, "meta": {"episode_ends": [4]}}).read()
    assert list(steps.obs) == ["state"] and steps.next_obs["state"].tolist() == [1, 2, 3, 4]
    assert steps.abs_action.tolist() == t.tolist() and steps.success[-1]
