"""The cache gives the decoded pixels or nothing, whatever happens to it or to its sources."""

import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, counting_packets, read
from frames.videos import number_of, write_video
from helpers import needs_fork

from replaybank import MissingFileError, ReplayWarning
from replaybank._frames import Cache, File, FrameReader, Request, VideoFile

KILLS = int(os.environ.get("REPLAYBANK_KILLS", 4))
ENTRY = 24 * 32 * 3 + 8


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "v.mp4", range(30), gop=10, b_frames=2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


def small(video):
    camera, refs = camera_of(clip_of(video, 30), size=(24, 32))
    return camera, refs, read(camera, refs)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_pass_keeps_its_whole_group_for_later_runs(video, folder):
    camera, refs, expected = small(video)
    assert np.array_equal(read(camera, refs[[14]], cache=Cache(folder)), expected[[14]])
    camera, refs, _ = small(video)
    with counting_packets() as packets:
        assert np.array_equal(read(camera, refs[10:20], cache=Cache(folder)), expected[10:20])
        assert not packets
        for row in np.random.default_rng(0).permutation(30):
            assert np.array_equal(read(camera, refs[row], cache=Cache(folder)), expected[row])
        assert len(packets) == 20
    assert bytes_in(folder) == camera.cache_bytes == 30 * ENTRY


def test_other_settings_have_other_entries(video, folder):
    spans = {0: (0.0, 0.5), 1: (0.5, 1.0)}
    for size in (None, (24, 32), (32, 24)):
        for episode in spans:
            for times in (np.arange(5) / 30, np.arange(5) / 15):
                clip = VideoFile(File(video), spans).clip(episode, times)
                camera, refs = camera_of(clip, size=size)
                assert np.array_equal(read(camera, refs, cache=Cache(folder)), read(camera, refs))


def test_a_source_that_changes_but_keeps_its_size_and_time_is_not_served_stale(video, folder):
    other = write_video(video.with_name("w.mp4"), range(100, 130)).read_bytes()
    contents = [data.ljust(50_000, b"\0") for data in (video.read_bytes(), other)]
    for data, first in zip(contents, (0, 100), strict=True):
        video.write_bytes(data)
        os.utime(video, (1, 1))
        frames = read(*camera_of(clip_of(video, 30)), cache=Cache(folder))
        assert number_of(frames).tolist() == list(range(first, first + 30))


def test_a_vanished_source_is_an_error_even_if_cached(video, folder):
    camera, refs, _ = small(video)
    read(camera, refs, cache=Cache(folder))
    video.unlink()
    with pytest.raises(MissingFileError, match="frame 3 of episode 7 in 'v.mp4'"):
        read(camera, refs[3:], cache=Cache(folder))


HARMS = {
    "emptied": lambda data: b"",
    "cut in a frame": lambda data: data[: 7 * ENTRY + 100],
    "cut in a checksum": lambda data: data[:83],
    "cut in the last frame": lambda data: data[:-3],
    "zeroed": lambda data: bytes(len(data)),
    "a page lost": lambda data: data[:5000] + bytes(512) + data[5512:],
    "a bit flipped": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "shifted by a row": lambda data: data[8:240] + bytes(8) + data[232 + ENTRY :],
}


@pytest.mark.parametrize("limit", [None, 10**6])
@pytest.mark.parametrize("harm", [*HARMS, "deleted", "folder deleted"])
def test_a_harmed_cache_is_mended(video, folder, harm, limit):
    camera, refs, expected = small(video)
    read(camera, refs, cache=(cache := Cache(folder, limit)))
    (path,) = folder.glob("*.frames")
    sound = path.read_bytes()
    if harm in HARMS:
        path.write_bytes(HARMS[harm](sound))
    else:
        path.unlink() if harm == "deleted" else shutil.rmtree(folder)
    assert np.array_equal(read(camera, refs, cache=cache), expected)
    assert path.read_bytes() == sound


@pytest.mark.parametrize("entries", [0, 12, 45])
def test_the_limit_holds_over_sources_and_writers(video, folder, entries):
    other = shutil.copy(video, video.with_name("w.mp4"))
    camera, refs = camera_of(clip_of(video, 30), clip_of(other, 30), size=(24, 32))
    expected, limit = read(camera, refs), entries * ENTRY + 100
    caches = [Cache(folder, limit), Cache(folder, limit)]
    for row in np.random.default_rng(0).permutation(60):
        assert np.array_equal(read(camera, refs[row], cache=caches[row % 2]), expected[row])
    assert limit - ENTRY - 30 * 8 < bytes_in(folder) <= limit
    read(camera, refs, cache=Cache(folder, 10**6))
    assert bytes_in(folder) == camera.cache_bytes + 8


@pytest.mark.parametrize("limit", [None, 10**6])
def test_a_folder_that_cannot_be_made_warns_once(video, limit):
    camera, refs, expected = small(video)
    cache = Cache(video / "cache", limit)
    cache.expect(camera.cache_bytes)
    with pytest.warns(ReplayWarning, match="cannot be written .(Not a directory|.*[Pp]ath)"):
        assert np.array_equal(read(camera, refs, cache=cache), expected)
    assert np.array_equal(read(camera, refs, cache=cache), expected)


def test_a_read_only_cache_serves_what_it_has(video, folder, monkeypatch):
    camera, refs, expected = small(video)
    read(camera, refs[:20], cache=Cache(folder))

    def open_to_read(path, flags, *mode, real=os.open):  # permissions do not bind root
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags)

    monkeypatch.setattr(os, "open", open_to_read)
    with counting_packets() as packets, pytest.warns(ReplayWarning, match="Read-only"):
        assert np.array_equal(read(camera, refs, cache=Cache(folder)), expected)
    assert len(packets) == 10


def test_a_disk_that_fills_in_the_middle_of_a_frame(video, folder):
    camera, refs, expected = small(video)
    resource = pytest.importorskip("resource", reason="needs POSIX")
    limits, cache = resource.getrlimit(resource.RLIMIT_FSIZE), Cache(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12 * ENTRY + 500, limits[1]))
    try:
        with pytest.warns(ReplayWarning, match="cannot be written"):
            reads = [read(camera, refs, cache=cache) for _ in range(2)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert bytes_in(folder) == 12 * ENTRY + 500
    assert (np.array([*reads, read(camera, refs, cache=cache)]) == expected).all()
    assert bytes_in(folder) == camera.cache_bytes


def test_a_cache_too_large_for_the_disk_says_so_before_it_fills(folder):
    Cache(folder, limit=10**6).expect(10**18)
    with pytest.warns(ReplayWarning, match="will grow to 1,000,000,000.0 GB"):
        Cache(folder).expect(10**18)


WRITERS = """
import os, pickle, sys
import numpy as np
from replaybank._frames import Request

camera, refs, reader = pickle.load(open(sys.argv[1], "rb"))
expected = np.load(sys.argv[2])
for _ in sys.stdin:
    if not (pid := os.fork()):
        rng = np.random.default_rng(os.getpid())
        while True:
            rows = rng.integers(len(refs), size=3)
            if not np.array_equal(reader.read([Request(camera, refs[rows])])[0], expected[rows]):
                os._exit(1)
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@needs_fork
def test_killing_two_writers_leaves_no_wrong_frame(tmp_path, folder):
    video = write_video(tmp_path / "v.mp4", range(40), gop=4)
    camera, refs = camera_of(clip_of(video, 40), size=(480, 640))  # so that writes take time
    np.save(tmp_path / "expected.npy", expected := read(camera, refs))
    reader = FrameReader(2, Cache(folder, limit=10**9))
    (tmp_path / "job").write_bytes(pickle.dumps((camera, refs, reader)))
    command = [sys.executable, "-c", WRITERS, tmp_path / "job", tmp_path / "expected.npy"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rng, kills = np.random.default_rng(0), 0
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        for _ in range(50 * KILLS):  # a kill counts only if the cache was not yet full
            shutil.rmtree(folder, ignore_errors=True)
            for parent in (one, other):
                print(file=parent.stdin, flush=True)
            writers = [int(parent.stdout.readline()) for parent in (one, other)]
            goal, deadline = rng.uniform(0.02, 0.6) * camera.cache_bytes, time.monotonic() + 30
            while time.monotonic() < deadline:
                if sum(path.stat().st_blocks * 512 for path in folder.glob("*.frames")) > goal:
                    break
                time.sleep(0.0005)
            for writer in writers:
                os.kill(writer, signal.SIGKILL)
            assert [int(parent.stdout.readline()) for parent in (one, other)] == [-9, -9]
            (path,) = folder.glob("*.frames")
            kills += not np.fromfile(path, np.uint64, len(refs)).all()  # the checksums
            out = np.zeros_like(expected)  # since a reader's spare memory may hold the frames
            assert np.array_equal(reader.read([Request(camera, refs, out)])[0], expected)
            if kills == KILLS:
                break
    assert kills == KILLS
