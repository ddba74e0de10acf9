"""The commands on camera datasets, sound and damaged."""

import base64
import gc
import io
import re
import shutil
import tracemalloc

import gymnasium as gym
import h5py
import numpy as np
import pytest
from cli.test_report import Page
from formats import footage
from formats.footage import ALL, SIZE, counting_frames
from frames.cameras import counting_packets
from frames.videos import number_of, write_video
from helpers import public_data
from matplotlib.image import imread

import replaybank as rb
from replaybank._audit import source
from replaybank._audit.audit import audit
from replaybank._audit.source import AuditedData
from replaybank._audit.survey import survey_of
from replaybank._store import store

TOP = "obs.images.top"
SHOWN = {0: 1, 2: 3, 5: 101, 7: 103, 10: 203, 13: 206}  # by row


def lazy_checkpoint(folder):
    rb.save(rb.load(footage.lerobot(folder / "set"), lazy=True), folder / "saved")
    return folder / "saved"


LAYOUTS = {
    "video": footage.lerobot,
    "png": footage.lerobot_png,
    "jpeg": lambda folder: footage.minari(folder, "ragged"),
    "hdf5": lambda folder: footage.flat(folder, "gzip"),
    "zarr": footage.diffusion_policy,
    "checkpoint": lazy_checkpoint,
}


def errors(findings):
    return {kind for kind, finding in findings.items() if finding["severity"] == "error"}


def long_video(folder, monkeypatch, size=SIZE):
    monkeypatch.setattr(footage, "LENGTHS", (99,) * 4)
    monkeypatch.setattr(footage, "SIZE", size)
    shown = np.concatenate([footage.numbers(episode) for episode in range(4)])
    monkeypatch.setattr(footage, "ALL", shown)
    return footage.lerobot(folder, shown=shown), shown


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("no_plots")
def test_only_the_frames_shown_are_decoded(as_json, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(source, "_MOST_PLAIN_BYTES", 1000)
    path = LAYOUTS[layout](tmp_path)
    for arguments, count in (
        ("inspect", 0),
        (f"inspect --report {tmp_path}/p.html", 6),
        ("check", 6),
    ):
        with counting_frames() as decoded:
            status, summary = as_json(*arguments.split(), path)
        (note,) = (f for f in summary["findings"] if f["kind"] == "frames-not-decoded")
        assert (status, len(decoded)) == (0, count) and f"{count} of the 14" in note["message"]
    field = as_json("inspect", path)[1]["fields"][TOP]
    assert field == {"shape": [*SIZE, 3], "dtype": "uint8", "min": None, "mean": None, "max": None}
    images = Page(tmp_path / "p.html").images
    for row, number in SHOWN.items():
        data = base64.b64decode(images[f"episode {number // 100}, row {row}"].partition(",")[2])
        assert number_of(255 * imread(io.BytesIO(data))) == number
    pixels = rb.load(path).read().obs["images"]["top"]
    summary = as_json("inspect", path, "--all-frames")[1]
    field = summary["fields"][TOP]
    assert [field["min"], field["max"]] == [pixels.min(), pixels.max()]
    assert field["mean"] == pytest.approx(pixels.mean())
    assert "frames-not-decoded" not in {finding["kind"] for finding in summary["findings"]}


def test_the_decoder_does_no_more_for_a_long_video(command, tmp_path, monkeypatch):
    path, _ = long_video(tmp_path, monkeypatch)
    for name, most in (("inspect", 8), ("check", 40)):  # a key frame comes every 4
        with counting_packets() as packets:
            assert command(name, path)[0] == 0
        assert 0 < len(packets) <= most


def test_small_plain_images_are_read_whole(as_json, tmp_path):
    summary = as_json("inspect", footage.flat(tmp_path, "plain"))[1]
    assert summary["fields"][TOP]["max"] == 220


def cut(video):
    write_video(video, ALL, gop=4, fps=10, size=SIZE, muxer={"movflags": "faststart"})
    video.write_bytes(video.read_bytes()[:-300])


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
DAMAGE = {
    "no videos": ("missing-video", "0, 1, 2", lambda video: shutil.rmtree(video.parent)),
    "pointer": ("missing-video", "0, 1, 2", lambda video: video.write_text(POINTER)),
    "no index": ("damaged-video", "0, 1, 2", lambda v: v.write_bytes(v.read_bytes()[:900])),
    "cut off": ("damaged-video", "2", cut),
    "short": ("short-video", "2", lambda video: write_video(video, ALL[:-2], fps=10, size=SIZE)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.usefixtures("no_plots")
def test_flaws_in_videos_are_errors_that_list_the_episodes(check, command, tmp_path, damage):
    kind, episodes, spoil = DAMAGE[damage]
    path = footage.lerobot(tmp_path / "set")
    spoil(path / "videos/top.mp4")
    for options in ((), ("--all-frames",)):
        findings = check(path, *options)
        assert errors(findings) == {kind}
        assert re.search(rf"episodes? \(?{episodes}\b", findings[kind]["message"])
    assert not errors(check(path, "--fields", "obs.state"))
    assert bool(errors(check(path, "--episodes", "0,1"))) == (episodes != "2")
    assert command("inspect", path, "--report", tmp_path / "page.html")[0] == 0
    assert f"error: {kind}" in Page(tmp_path / "page.html").text


def test_a_checkpoints_videos_are_checked_too(check, command, tmp_path):
    path = footage.lerobot(tmp_path / "set", shown=ALL[:-2])
    rb.save(rb.load(path, lazy=True), tmp_path / "saved")
    assert check(tmp_path / "saved")["short-video"]["episode"] == 2
    (path / "videos/top.mp4").unlink()
    assert command("check", tmp_path / "saved")[0] == 2


def test_episodes_that_claim_the_same_frames(check, tmp_path):
    path = footage.lerobot(tmp_path, entries=[(0, 0.5), (0.5, 0.8), (0.5, 1.1)])
    assert "episodes 1, 2" in check(path)["overlapping-videos"]["message"]
    assert "overlapping-videos" in errors(check(path))
    assert not errors(check(path, "--episodes", "0"))


def test_all_frames_finds_what_the_sample_misses(check, following, tmp_path):
    files = list(map(footage.encoded, footage.images(ALL)))
    for row in (1, 12):
        files[row] = files[row][:100]
    path = footage.lerobot(tmp_path, files)
    assert not errors(check(path))
    finding = check(path, "--all-frames")["damaged-frame"]
    assert "2 episodes (0, 2)" in finding["message"] and "frame 1" in finding["message"]
    assert (finding["field"], finding["episode"]) == (TOP, 0)
    assert not errors(check(path, "--all-frames", *following(finding)))


def test_damage_in_a_sampled_or_a_final_frame(check, tmp_path):
    path = footage.minari(tmp_path, "ragged")
    with h5py.File(path, "r+") as file:
        for episode, row in ((0, 5), (1, 2)):
            frames = file[f"episode_{episode}/observations/images/top"]
            frames[row] = frames[row][:200]
    assert "1 episode (1)" in check(path)["damaged-frame"]["message"]
    assert "2 episodes (0, 1)" in check(path, "--all-frames")["damaged-frame"]["message"]


def test_a_frozen_camera(check, tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank._audit.value_checks._FEWEST_STEPS", 10)
    path = footage.lerobot(tmp_path, [footage.encoded(footage.images([1])[0])] * len(ALL))
    finding = check(path)["constant-dimension"]
    assert finding["message"] == f"{TOP} is the same in the 6 frames decoded"


def test_cameras_are_held_to_the_environments_spaces(tmp_path):
    def kinds(high, size, **options):
        camera = gym.spaces.Dict(top=gym.spaces.Box(0, high, (*size, 3), np.uint8))
        number = gym.spaces.Box(0, 999, ())
        like = gym.spaces.Dict(state=number, images=camera), number
        findings = audit(survey_of(AuditedData(path, {"like": like, **options})))
        return {finding.kind for finding in findings if finding.severity == "error"}

    path = footage.lerobot(tmp_path)
    assert kinds(255, SIZE) == kinds(255, (8, 12), image_size=(8, 12)) == set()
    assert kinds(255, (8, 12)) == {"space-mismatch"}
    assert kinds(1, SIZE) == {"outside-space"}


@pytest.mark.parametrize(
    ("layout", "name", "size"),
    [
        ("video", "out.h5", "16x24"),
        ("png", "out.npz", "top=16x24"),
        ("jpeg", "out-v0", "obs.images.top=16,24"),
        ("hdf5", "out.parquet", "16X24"),
    ],
)
def test_convert_resizes_as_load_does(command, tmp_path, layout, name, size):
    path = LAYOUTS[layout](tmp_path)
    assert command("convert", path, tmp_path / name, "--image-size", size)[0] == 0
    ours, theirs = rb.load(tmp_path / name), rb.load(path, image_size=(16, 24))
    for part in ("obs", "next_obs"):
        np.testing.assert_equal(ours.read()[part], theirs.read()[part])
    np.testing.assert_equal(dict(ours.episodes.table()), dict(theirs.episodes.table()))


@pytest.mark.parametrize("size", ["224", "0x5", "2x3x4", "side=8x8", "8x8 top=8x8", "8x8 9x9"])
def test_bad_image_sizes(command, tmp_path, size):
    path = footage.lerobot_png(tmp_path / "set")
    status, _, err = command("convert", path, tmp_path / "out.npz", "--image-size", *size.split())
    assert (status, err.count("\n")) == (2, 1) and "image" in err and "unexpected" not in err


@pytest.mark.parametrize("name", ["out.h5", "out.npz", "out-v0"])
def test_convert_streams_frames_and_decodes_each_about_once_an_array(
    command, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 1 << 20)
    path, shown = long_video(tmp_path / "set", monkeypatch, size=(96, 128))
    tracemalloc.start()
    try:
        with counting_packets() as packets:
            assert command("convert", path, tmp_path / name, "--drop-unknown")[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    frames = rb.load(tmp_path / name).read().obs["images"]["top"]
    assert number_of(frames).tolist() == shown[shown % 100 != 99].tolist()
    assert peak < frames.nbytes / 2 and len(packets) < len(shown) * (2.6 if "npz" in name else 1.3)


def test_a_damaged_frame_stops_convert_and_leaves_nothing(command, tmp_path):
    path = footage.lerobot(tmp_path / "set", shown=ALL[:-2])
    status, _, err = command("convert", path, tmp_path / "out.h5")
    assert status == 2 and "top.mp4" in err and "episode 2" in err
    gc.collect()  # Windows removes a buffer's files only with the buffer
    assert list(tmp_path.iterdir()) == [path]


def test_public_sets(as_json, check):
    gr00t = public_data("lerobot/gr00t-picknplace")
    assert "'images.egoview'" in check(gr00t)["missing-video"]["message"]  # it is only declared
    assert not errors(check(gr00t, "--fields", "obs.state", "obs.images.ego_view"))
    studio = as_json("inspect", public_data("lerobot/studio-v30"), "--all-frames")[1]
    assert studio["tasks"] == [{"task": "pick cube", "episodes": 2, "steps": 6}]
    assert studio["fields"]["obs.images.cam"]["max"] == 254
