"""Cameras in every layout: the right frame for each row, the same with and without `lazy`."""

import os
import pickle
from functools import partial

import h5py
import numpy as np
import pytest
import zarr
from formats import footage
from formats.footage import ALL, LAST, counting_frames, encoded, images, lerobot
from formats.samples import write_hdf5
from frames.videos import decode_all, number_of, write_depth_video, write_lossless, write_video
from helpers import needs_posix, public_set

from replaybank import (
    FormatError,
    InputError,
    OutOfMemoryError,
    ReplayError,
    ReplayWarning,
    Sampler,
    load,
)

LAYOUTS = {
    "lerobot video": lerobot,
    "lerobot png": footage.lerobot_png,
    **{
        f"robomimic {how}": partial(footage.robomimic, how=how)
        for how in ("plain", "gzip", "padded")
    },
    **{f"minari {how}": partial(footage.minari, how=how) for how in ("chunked", "ragged")},
    **{f"flat {how}": partial(footage.flat, how=how) for how in ("plain", "ragged", "strings")},
    "zarr 2": footage.diffusion_policy,
    "zarr 3 zipped": partial(footage.diffusion_policy, version=3, zipped=True),
    "table": footage.table,
}
lazily = pytest.mark.parametrize("lazy", [False, True])


def shown(buffer):
    return number_of(buffer.read().obs["images"]["top"]).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_way_of_loading_gives_each_rows_own_pixels(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path)
    for options in ({}, {"image_size": (16, 20), "episodes": [2, 0]}):
        eager = load(path, **options).read()
        assert eager.obs["images"]["top"].shape[1:] == (*options.get("image_size", (32, 48)), 3)
        assert number_of(eager.obs["images"]["top"]).tolist() == eager.action.tolist()
        following = number_of(eager.next_obs["images"]["top"])[eager.next_known]
        assert following.tolist() == (eager.action[eager.next_known] + 1).tolist()
        with counting_frames() as decoded:
            lazy = load(path, cache=tmp_path / "cache", progress=False, **options)
        assert decoded == [] and lazy.nbytes < eager.obs["images"]["top"].nbytes + 2**16
        assert lazy.read() == eager == pickle.loads(pickle.dumps(lazy)).read()
        assert load(path, lazy=True, **options).read(eager.id[::-1]) == eager[::-1]


@pytest.mark.parametrize("layout", ["lerobot video", "lerobot png", "flat plain", "zarr 2"])
def test_a_vanished_file_is_named_and_the_sampler_goes_on(tmp_path, layout):
    (folder := tmp_path / "here").mkdir()
    sampler = Sampler(load(LAYOUTS[layout](folder), lazy=True))
    expected = sampler.read([6])
    folder.rename(tmp_path / "away")
    with pytest.raises(ReplayError, match="frame 1 of episode 1 in '.+' cannot be read"):
        sampler.read([6])
    (tmp_path / "away").rename(folder)
    assert sampler.read([6]) == expected


def test_a_zarr_chunk_that_goes_missing_is_never_black(tmp_path):
    path = footage.diffusion_policy(tmp_path)
    buffer = load(path, lazy=True)
    (path / "data/obs/images/top/2.0.1.0").unlink()
    with pytest.raises(ReplayError, match="frame 1 of episode 2 in 'data/obs/images/top'"):
        buffer.read([9], ["obs"])
    with pytest.warns(ReplayWarning, match="1 chunks .* are absent"):
        assert load(path, lazy=True).read() == load(path).read()


@pytest.mark.parametrize(
    "change",
    ["edited", pytest.param("replaced", marks=needs_posix), "chunk written", "folder swapped"],
)
def test_a_changed_source_is_an_error_and_leaves_nothing_in_the_cache(tmp_path, change):
    is_hdf5 = change in ("edited", "replaced")
    write = partial(footage.flat, how="chunked") if is_hdf5 else footage.diffusion_policy
    (tmp_path / "other").mkdir()
    other, path = write(tmp_path / "other"), write(tmp_path)
    os.utime(path, (1, 1))
    cached = partial(load, path, cache=tmp_path / "cache", progress=False)
    buffer = cached()
    buffer.read([0], ["obs"])
    target = path if change in ("edited", "chunk written") else other
    if is_hdf5:
        with h5py.File(target, "r+") as file:
            file["obs/images/top"][9] = images([999])[0]
    else:
        zarr.open_array(target / "data/obs/images/top")[9] = images([999])[0]
    if target == other:
        path.rename(tmp_path / "away"), other.rename(path)
    with pytest.raises(FormatError, match="frame 1 of episode 2 .* has changed"):
        buffer.read([9], ["obs"])
    assert shown(cached()) == [*ALL[:9], 999, *ALL[10:]]


@pytest.mark.parametrize("with_state", [False, True])
def test_a_stored_next_obs_that_jumps_ends_the_episode(tmp_path, with_state):
    path = footage.robomimic(tmp_path, "plain", with_state)
    with h5py.File(path, "r+") as file:
        file["data/demo_2/next_obs/images/top"][2] = images([999])[0]
        if with_state:
            file["data/demo_2/next_obs/state"][2] = 999
    lazy = load(path, lazy=True)
    assert lazy.episodes.table().length.tolist() == [5, 3, 3, 3]
    assert lazy.read() == load(path).read()


@pytest.mark.filterwarnings("ignore:most rows do not start")
def test_a_next_obs_that_was_rendered_apart_keeps_its_own_pixels(tmp_path):
    path = footage.robomimic(tmp_path, "plain")
    with h5py.File(path, "r+") as file:
        for demo in file["data"].values():
            demo["next_obs/images/top"][:, 0, 0] = 7
    assert load(path, lazy=True).read() == load(path).read()


def test_images_among_the_extras_stay_in_the_file_too(tmp_path):
    path, columns = footage.flat(tmp_path, "plain"), {"obs": "obs/state", "view": "obs/images/top"}
    lazy = load(path, columns=columns, lazy=True)
    assert number_of(lazy.read().view).tolist() == ALL.tolist()
    with pytest.raises(InputError, match="cannot be updated"):
        lazy.update([0], view=images([1]))


@pytest.mark.parametrize("shape", [(9, 32, 40), (32, 40, 9), (2, 32, 40, 3)])
def test_stacks_of_images_stay_in_the_file_too(tmp_path, shape):
    obs = np.random.default_rng(0).integers(256, size=(len(ALL), *shape), dtype=np.uint8)
    path = write_hdf5(tmp_path, {**footage.steps(ALL), "timeouts": LAST, "obs": obs})
    with counting_frames() as decoded:
        np.testing.assert_array_equal(load(path, lazy=True).read([3, 1], ["obs"]).obs, obs[[3, 1]])
    assert len(decoded) == 2
    small = load(path, image_size={"obs": (8, 10)}).read().obs
    assert small.shape[1:] == tuple({32: 8, 40: 10}.get(length, length) for length in shape)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 48, 64, 3), "u1"), ((32, 32, 32), "u1"), ((16, 16), "u2")]
)
def test_one_size_for_all_leaves_what_may_be_no_image_and_says_so(shape, dtype):
    obs = {"top": images(ALL), "grid": np.ones((len(ALL), *shape), dtype)}
    with pytest.warns(ReplayWarning, match="leaves 'obs.grid' as stored.* a dict"):
        small = load({**footage.steps(ALL), "timeouts": LAST, "obs": obs}, image_size=(8, 12))
    assert [leaf.shape for leaf in small.read([0]).obs.values()] == [(1, 8, 12, 3), (1, *shape)]


@pytest.mark.parametrize("dtype", ["i2", "i4", "i8"])
def test_depth_and_segmentation_of_any_integers_are_resized(dtype):
    obs = {"depth": images(ALL)[..., 1].astype(dtype), "seg": images(ALL)[..., 1:2].astype(dtype)}
    steps = {**footage.steps(ALL), "timeouts": LAST, "obs": obs}
    for leaf in load(steps, image_size=(7, 9)).read().obs.values():
        assert (leaf.shape[1:3], leaf.dtype, set(leaf.flat)) == ((7, 9), dtype, {30, 220})


def test_jpegs_that_opencv_wrote_for_aloha_keep_their_colours(tmp_path):
    path = footage.flat(tmp_path, "padded")
    with h5py.File(path, "r+") as file:
        file["compress_len"] = np.zeros((1, len(ALL)))
    np.testing.assert_array_equal(load(path).read().obs["images"]["top"], images(ALL)[..., ::-1])


def test_image_size_goes_by_camera_and_leaves_other_matrices_alone(tmp_path):
    obs = {"top": images(ALL), "first": np.moveaxis(images(ALL), 3, 1), "map": np.ones((14, 9, 9))}
    obs["depth"] = np.float32(images(ALL)[..., 1])
    steps = {**footage.steps(ALL), "timeouts": LAST, "obs": obs}
    small = load(steps, image_size=(8, 12)).read().obs
    shapes = {name: leaf.shape[1:] for name, leaf in small.items()}
    assert shapes == {"top": (8, 12, 3), "first": (3, 8, 12), "map": (9, 9), "depth": (8, 12)}
    assert set(small["depth"].flat) == {30, 220}
    some = load(steps, image_size={"top": (8, 12)}).read().obs
    assert (some["top"].shape[1:], some["first"].shape[1:]) == ((8, 12, 3), (3, 32, 48))
    with pytest.raises(InputError, match="names 'side', but the cameras are 'obs.top'"):
        load(steps, image_size={"side": (8, 12)})
    with pytest.warns(ReplayWarning, match="'obs.top', .* cannot stay in the file"):
        assert load(steps, image_size=(8, 12), lazy=True).read().obs["top"].shape[1] == 8


@pytest.mark.parametrize(
    "options",
    [
        *({"image_size": size} for size in (224, (0, 8), (8, 8, 3), "ab", {"top": 8})),
        *({"lazy": "yes"}, {"threads": 0}, {"cache_limit": 5}, {"cache": __file__}),
        *({"lazy": True, "capacity": 99}, {"lazy": True, "frame_stack": {"images.top": 3}}),
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, options):
    with pytest.raises(ReplayError, match=list(options)[-1]):
        load(footage.flat(tmp_path, "plain"), **options)


def test_frames_that_will_not_fit_are_refused_before_any_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank._formats.camera_options.available_memory", lambda: 50_000)
    with counting_frames() as decoded, pytest.raises(OutOfMemoryError, match="lazy=True"):
        load(lerobot(tmp_path))
    assert decoded == []
    assert shown(load(tmp_path, image_size=(16, 16))) == ALL.tolist()


@lazily
@pytest.mark.parametrize("clock", [0.92, 1.08])
def test_rows_and_frames_that_agree_in_number_go_together(tmp_path, lazy, clock):
    lerobot(tmp_path, times=lambda t: 0.05 + t * clock**4 / 10)
    assert shown(load(tmp_path, lazy=lazy)) == ALL.tolist()


@lazily
def test_a_faster_video_gives_the_nearest_frame_of_the_episodes_own(tmp_path, lazy):
    lerobot(tmp_path, shown=range(42), fps=30)
    assert shown(load(tmp_path, lazy=lazy)) == list(range(0, 42, 3))


def test_episodes_that_claim_the_same_frames_are_warned_of(tmp_path):
    lerobot(tmp_path, entries=[(0, 0.5), (0.5, 0.8), (0.5, 1.1)])
    with pytest.warns(ReplayWarning, match="in the episodes 1, 2 are claimed by another"):
        load(tmp_path, lazy=True)
    assert len(load(tmp_path, episodes=[0])) + len(load(tmp_path, fields=["obs.state"])) == 19


def test_a_short_video_fails_only_its_rows(tmp_path):
    lerobot(tmp_path, shown=ALL[:-3])
    buffer = load(tmp_path, lazy=True)
    assert number_of(buffer.episodes[1].obs["images"]["top"]).tolist() == [101, 102, 103]
    with pytest.raises(FormatError, match="frame 3 of episode 2 in 'videos/top.mp4'"):
        buffer.episodes[2]


@pytest.mark.parametrize("camera", ["video", "png"])
def test_a_bad_first_frame_fails_only_its_own_rows(tmp_path, camera):
    if camera == "video":
        lerobot(tmp_path, None, entries=[(None, None)] * 3)
        info = tmp_path / "meta/info.json"
        info.write_text(info.read_text().replace("top.mp4", "{episode_index}.mp4"))
        for episode in range(3):
            write_video(tmp_path / f"videos/{episode}.mp4", footage.numbers(episode), fps=10)
        os.truncate(tmp_path / "videos/0.mp4", 900)
    else:
        lerobot(tmp_path, [None, *map(encoded, images(ALL[1:]))])
    assert shown(load(tmp_path, episodes=[1, 2])) == ALL[5:].tolist()
    buffer = load(tmp_path, lazy=True)
    assert number_of(buffer.episodes[1].obs["images"]["top"]).tolist() == [101, 102, 103]
    with pytest.raises(FormatError, match="frame 0 of episode 0"):
        buffer.episodes[0]


@lazily
def test_an_empty_cell_is_reported_at_its_own_frame(tmp_path, lazy):
    lerobot(tmp_path, [None if n == 103 else encoded(images([n])[0]) for n in ALL])
    with pytest.raises(FormatError, match="frame 2 of episode 1"):
        load(tmp_path, lazy=lazy).read()


@pytest.mark.parametrize("key", ["top", "obs.images.top", footage.CAMERA])
def test_a_size_for_a_camera_without_its_video_names_the_video(tmp_path, key):
    with pytest.raises(FormatError, match="lacks its video 'videos/top.mp4'"):
        load(lerobot(tmp_path, None), image_size={key: (8, 8)})


@pytest.mark.parametrize("encoder", ["png", "qtrle"])
def test_lossless_videos_give_their_pixels(tmp_path, encoder):
    write_lossless(tmp_path / "videos/top.mp4", images(ALL), encoder, "rgb24", fps=10)
    buffer = load(lerobot(tmp_path, None), lazy=True)
    for rows in (buffer.ids, [13], [5], [2, 9]):
        np.testing.assert_array_equal(buffer.read(rows).obs["images"]["top"], images(ALL[rows]))


@pytest.mark.parametrize("is_depth", [False, True])
def test_grey_video_of_10_bits_is_a_picture_unless_it_is_depth(tmp_path, is_depth):
    codes = images(ALL)[..., 1].astype(np.uint16) * 4
    video = write_lossless(tmp_path / "videos/top.mp4", codes, "libx265", "gray10le", fps=10)
    buffer = load(lerobot(tmp_path, None, is_depth_map=is_depth, pix_fmt="gray10le"))
    expected = codes[..., None] if is_depth else decode_all(video)
    np.testing.assert_array_equal(buffer.read().obs["images"]["top"], expected, strict=True)


@pytest.mark.parametrize("name", ["top", "seg"])
def test_codes_of_8_bits_are_not_blended_and_have_no_unit(tmp_path, name):
    write_lossless(tmp_path / "videos/top.mp4", images(ALL)[..., 1], "libx265", "gray", fps=10)
    lerobot(tmp_path, None, is_depth_map=name == "top", pix_fmt="gray")
    buffer = load(tmp_path, columns={f"obs.{name}": footage.CAMERA}, image_size=(7, 9))
    assert set(buffer.read().obs[name].flat) == {30, 220} and "depth_units" not in buffer.info


@lazily
def test_depth_keeps_its_precision(tmp_path, lazy):
    codes = np.broadcast_to((1000 + 5 * ALL)[:, None, None], (len(ALL), 32, 48))
    write_depth_video(tmp_path / "video/videos/top.mp4", codes, fps=10)
    linear = {"video.depth_min": 0.0, "video.depth_max": 4.095, "video.use_log": False}
    lerobot(tmp_path / "video", None, is_depth_map=True, **linear)
    tiffs = [encoded(frame.astype(np.uint16), "TIFF") for frame in codes]
    lerobot(tmp_path / "tiff", tiffs, is_depth_map=True, depth_unit="mm")
    for name in ("video", "tiff"):
        buffer = load(tmp_path / name, lazy=lazy, image_size=(4, 6))
        assert buffer.read().obs["images"]["top"].tolist() == codes[:, :4, :6, None].tolist()
        assert buffer.info["depth_units"] == {"obs.images.top": "mm"}


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@pytest.mark.parametrize("name", ["lerobot/gr00t-picknplace", "lerobot/studio-v30"])
def test_public_sets_have_their_counts_and_their_videos_frames(name):
    path, truth = public_set(name)
    buffer = load(path, lazy=True)
    table = buffer.episodes.table()
    counts = {"episodes": table.size, "steps": len(buffer), "first_episode_length": table.length[0]}
    assert {**counts, "reward_sum": table.reward_sum.sum()} == {"reward_sum": 0, **truth}
    assert all(task.startswith("pick") for task in table.task)
    (frames,) = buffer.read(buffer.ids[-3:], ["obs.images"]).obs["images"].values()
    np.testing.assert_array_equal(frames, decode_all(max(path.rglob("*.mp4")))[-3:])
