"""Batches of references, descriptions, and reading among threads, forks and interrupts."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, counting_packets, read
from frames.videos import decode_all, number_of, write_video
from helpers import needs_fork, needs_posix

from replaybank import FormatError, InputError
from replaybank._frames import Cache, FrameReader, Request, decoders, pixels


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return [
        write_video(folder / f"{codec}.mp4", range(20 * at, 20 * at + 20), codec, gop)
        for at, (codec, gop) in enumerate({"av1": 2, "h264": 250, "hevc": 5}.items())
    ]


@pytest.fixture
def top(paths):
    return camera_of(*(clip_of(path, 20) for path in paths))


def test_cameras_shapes_repeats_and_padding_in_one_call(paths, top):
    (camera, refs), (wrist, wrist_refs) = top, camera_of(clip_of(paths[2], 20), size=(16, 24))
    plain = np.concatenate([decode_all(path) for path in paths])
    rows, mask = np.array([[3, 2, 3], [19, 2, 2]]), np.array([[1, 1, 0], [1, 1, 1]])
    requests = [(camera, refs[rows] * mask), (wrist, wrist_refs[0]), (camera, refs[[2, 18]])]
    with counting_packets() as packets:
        obs, small, later = FrameReader().read([Request(*request) for request in requests])
    assert np.array_equal(obs, plain[rows] * mask[..., None, None, None])
    assert small.shape == (16, 24, 3) and number_of(small) == 40
    assert np.array_equal(later, plain[[2, 18]])
    assert len(packets) <= 4 + 5  # two groups of AV1, and one of HEVC
    assert read(camera, np.empty((0, 2), np.int64)).shape == (0, 2, 48, 64, 3)


def test_reading_on_continues_a_long_group_in_each_of_several_videos(paths, tmp_path):
    copies = [shutil.copy(paths[1], tmp_path / f"{n}.mp4") for n in range(3)]
    camera, refs = camera_of(*(clip_of(path, 20) for path in copies))
    with counting_packets() as packets:
        for start in range(0, 16, 4):  # each read begins with the last one's last frame
            frames = read(camera, refs.reshape(3, 20)[:, start : start + 5])
            assert (number_of(frames) == 20 + start + np.arange(5)).all()
    assert len(packets) <= 3 * 20


@pytest.mark.parametrize("order", ["C", "F"])
def test_reading_into_rows_of_an_array(top, tmp_path, order):
    camera, refs = top
    reader, wanted = FrameReader(cache=Cache(tmp_path)), np.array([[refs[5], 0], refs[[50, 5]]])
    for _ in ("decoded", "cached"):
        out = np.full((4, 2, *camera.shape), 255, np.uint8, order)
        assert reader.read([Request(camera, wanted, out, np.array([3, 1]))])[0] is out
        assert np.array_equal(out[[3, 1]], read(camera, wanted)) and (out[::2] == 255).all()
    for bad in (out, out[:2].astype(np.int8)):
        with pytest.raises(InputError, match=r"needs a uint8 array of shape \(2, 2, 48, 64, 3\)"):
            reader.read([Request(camera, wanted, bad)])


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    reader, shape, dtype = FrameReader(), (4, 1 << 18), np.dtype(np.float32)
    for keep in (lambda a: a, lambda a: a[1, 5:].view(np.uint8), lambda a: a.T.data):
        array = reader.empty(shape, dtype)
        address, kept = array.ctypes.data, keep(array)
        del array
        other = reader.empty(shape, dtype)
        assert other.ctypes.data != address and other.flags.writeable
        del kept
        assert len(pickle.dumps(reader)) < 1000
        assert reader.empty(shape, dtype).ctypes.data == address
    reader.empty((3, 1 << 18), dtype)
    assert [block.nbytes for block in reader._spare] == [3 << 20]


def test_a_reference_to_nothing(top):
    camera, refs = top
    for reference in (-1, 1, refs[19] + 1, refs[0] * 4):
        with pytest.raises(FormatError, match="has no frame numbered"):
            read(camera, reference)


@needs_posix
def test_many_files_are_opened_when_read_and_few_are_kept(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "_MOST_INDEX_BYTES", 20_000)
    opened, real = [], decoders.read_index
    monkeypatch.setattr(decoders, "read_index", lambda path: opened.append(path) or real(path))
    copies = [shutil.copy(paths[0], tmp_path / f"{n}.mp4") for n in range(60)]
    camera, refs = camera_of(*(clip_of(path, 20) for path in copies))
    assert len(opened) == 1
    before = len(os.listdir("/dev/fd")), threading.active_count()
    assert (number_of(read(camera, refs[3::20], threads=4, cache=Cache(tmp_path))) == 3).all()
    assert (len(os.listdir("/dev/fd")), threading.active_count()) <= before
    assert len(decoders.POOL._indexes) < 10 and len(decoders.POOL._idle) <= 16


def test_a_description_survives_a_move_but_no_change(paths, top, tmp_path):
    saved = json.loads(json.dumps(top[0].describe()))
    moved = [shutil.copy(path, tmp_path / f"{n}.mp4") for n, path in enumerate(paths)]

    def check(paths=moved, rows=20, size=None):
        camera_of(*(clip_of(path, rows) for path in paths), size=size)[0].require_same(saved)

    check()
    for change, message in [
        ({"size": (24, 32)}, "had the shape"),
        ({"rows": 19}, "episodes or their timestamps"),
        ({"paths": moved[::-1]}, "'av1.mp4' has changed"),
        ({"paths": [*moved, paths[0]]}, "'av1.mp4' is new"),
        ({"paths": moved[:2]}, "'hevc.mp4' is missing"),
    ]:
        with pytest.raises(FormatError, match=message):
            check(**change)
    moved[1].write_bytes(moved[1].read_bytes()[::-1])
    with pytest.raises(FormatError, match="'h264.mp4' has changed"):
        check()
    with pytest.raises(FormatError, match="its description is damaged"):
        top[0].require_same({"files": 3})


def test_callers_at_once(top, tmp_path):
    camera, refs = top
    expected, cache = read(camera, refs), Cache(tmp_path, limit=200_000)

    def is_right(seed):
        rows = np.random.default_rng(seed).integers(60, size=8)
        frames = read(camera, refs[rows], threads=3, cache=cache if seed % 2 else None)
        return np.array_equal(frames, expected[rows])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(40)))


@needs_posix
def test_ctrl_c_ends_the_threads_and_spoils_nothing(top, monkeypatch):
    camera, refs = top
    real, calls = pixels.Converter.pixels, []

    def interrupting(*arguments):
        calls.append(once := object())
        if calls[0] is once:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(pixels.Converter, "pixels", interrupting)
    with pytest.raises(KeyboardInterrupt):
        read(camera, refs, threads=3)
    assert not [thread for thread in threading.enumerate() if thread.name == "replaybank-frames"]
    assert number_of(read(camera, refs, threads=3)).tolist() == list(range(60))


FORKS_AND_EXITS = """
import atexit, os, pickle, signal, sys, threading
import numpy as np
from replaybank._frames import Request

camera, refs, expected, reader = pickle.load(sys.stdin.buffer)
is_right = lambda: np.array_equal(reader.read([Request(camera, refs)])[0], expected)

def keep_reading():
    while is_right():
        pass
    os._exit(1)

threading.Thread(target=keep_reading, daemon=True).start()
for _ in range(int(sys.argv[1])):
    if not (pid := os.fork()):
        signal.alarm(20)
        os._exit(0 if is_right() else 1)
    assert os.waitpid(pid, 0)[1] == 0
atexit.register(lambda: print(is_right()))
"""


@needs_fork
def test_a_spawned_process_forks_and_exits_while_it_decodes(top, tmp_path):
    camera, refs = top
    job = (camera, refs, read(camera, refs), FrameReader(3, Cache(tmp_path, limit=100_000)))
    rounds = os.environ.get("REPLAYBANK_ROUNDS", "8")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS_AND_EXITS, rounds]
    result = subprocess.run(command, input=pickle.dumps(job), capture_output=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"True\n", b"")
