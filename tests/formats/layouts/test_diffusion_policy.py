"""Diffusion Policy's zarr stores."""

import json
import shutil

import numpy as np
import pytest
import zarr

from replaybank import FormatError, ReplayWarning, load

pytestmark = pytest.mark.filterwarnings("ignore:there are no rewards")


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


def test_what_tells_the_future_is_no_part_of_a_zarrs_observations():
    t = np.arange(4)
    data = {"state": t, "next_state": t + 1, "action": t, "abs_action": t, "success": t == 3}
    steps = load({"data": data, "meta": {"episode_ends": [4]}}).read()
    assert list(steps.obs) == ["state"] and steps.next_obs["state"].tolist() == [1, 2, 3, 4]
    assert steps.abs_action.tolist() == t.tolist() and steps.success[-1]


def test_umis_clock_and_end_pose_are_warned_of_as_observations():
    names = ("robot0_eef_pos", "robot0_demo_start_pose", "robot0_demo_end_pose", "timestamp")
    umi = {"data": dict.fromkeys((*names, "action"), np.ones(4)), "meta": {"episode_ends": [4]}}
    with pytest.warns(ReplayWarning, match="'robot0_demo_end_pose', 'timestamp' became") as said:
        assert tuple(load(umi).read().obs) == names
    cure = [f"obs.{name}" for name in names[:2]]
    assert f"fields={cure}" in str(said[0].message)
    assert tuple(load(umi, fields=cure).read().obs) == names[:2]
