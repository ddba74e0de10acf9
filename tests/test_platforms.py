"""What stands in on one platform for another's calls gives the same results."""

import ctypes
import os
import re
import sys
from pathlib import Path

import lz4.block
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from replaybank import Buffer, InputError, _system
from replaybank._frames import File
from replaybank._native import OWN_LZ4

CODEC = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
COMPRESS, DECOMPRESS = map(CODEC, OWN_LZ4)
NOISE = np.random.default_rng(0).bytes(70_000)
# Literals, matches and distances about the lengths at which the format changes how it counts.
LENGTHS = st.sampled_from([0, 1, 4, 12, 15, 19, 270, 274, 525, 65_530]).flatmap(
    lambda length: st.integers(max(length - 2, 0), length + 8)
)
PIECES = st.tuples(LENGTHS, st.integers(1, 9) | st.just(len(NOISE))).map(
    lambda pair: (NOISE[: pair[1]] * (pair[0] // pair[1] + 1))[: pair[0]]
)
DATA = st.lists(PIECES, max_size=5).map(b"".join)


def call(function, data, room):
    """What the function wrote, or None if it failed."""
    source, target = np.frombuffer(data, np.uint8).copy(), np.full(room + 16, 7, np.uint8)
    size = function(source.ctypes.data, target.ctypes.data, len(data), room)
    assert size <= room and (target[room:] == 7).all()
    return target[:size].tobytes() if size >= (function is COMPRESS) else None


@given(DATA)
def test_our_lz4_and_the_packages_read_each_other(data):
    ours = call(COMPRESS, data, 2 * len(data) + 16)
    theirs = lz4.block.compress(data, store_size=False)
    assert not data or lz4.block.decompress(ours, len(data)) == data
    assert call(DECOMPRESS, ours, len(data)) == call(DECOMPRESS, theirs, len(data)) == data
    assert call(COMPRESS, data, len(ours) - 1) is None
    assert not data or call(DECOMPRESS, ours, len(data) - 1) is None


@given(DATA, st.integers(0, 10**6), st.binary(max_size=3))
def test_our_lz4_stays_in_bounds_on_a_damaged_block(data, place, damage):
    block = lz4.block.compress(data, store_size=False)
    place %= len(block)
    call(DECOMPRESS, block[:place] + damage + block[place + 1 :], len(data))
    assert not data or call(DECOMPRESS, block[:place], len(data)) != data


def test_our_lz4_keeps_frames_as_small_as_the_packages(monkeypatch):
    frames = np.zeros((65, 84, 84), np.uint8)
    for t, frame in enumerate(frames):
        frame[t : t + 9, 20:50] = np.frombuffer(NOISE[t : t + 270], np.uint8).reshape(9, 30)
    ours = sum(len(call(COMPRESS, frame.tobytes(), frame.size)) for frame in frames)
    assert ours < 1.1 * sum(len(lz4.block.compress(frame)) for frame in frames)
    monkeypatch.setattr("replaybank._store.store.lz4_functions", lambda: OWN_LZ4)
    buffer, zeros = Buffer(64, compress=True), np.zeros(64, bool)
    buffer.extend(frames[:-1], zeros, zeros, frames[1:], zeros, zeros)
    assert np.array_equal(buffer.read().next_obs, frames[1:])


def test_reads_and_writes_at_an_offset_are_exact_and_leave_the_position(tmp_path):
    text = b"\r\n\x1a\n"  # which Windows changes, or stops at, unless told not to
    descriptor = _system.open_unless_link(tmp_path / "file", os.O_RDWR | os.O_CREAT)
    with open(descriptor, "rb") as file:
        assert _system.pwrite(descriptor, np.frombuffer(text, np.uint8).reshape(2, 2).data, 3) == 4
        assert _system.preadv(descriptor, [found := bytearray(5)], 3) == 4 and found[:4] == text
        assert _system.pread(descriptor, 9, 3) == text and file.read() == bytes(3) + text


def test_a_folders_lock_admits_readers_or_one_writer(tmp_path):
    one, two, elsewhere = map(_system.FolderLock, (tmp_path, tmp_path / ".." / tmp_path.name, ROOT))
    assert one.try_to_take(exclusive=False) and two.try_to_take(exclusive=False)
    two.release()
    assert not two.try_to_take(exclusive=True)
    one.release()
    assert two.try_to_take(exclusive=True) and not one.try_to_take(exclusive=False)
    assert elsewhere.try_to_take(exclusive=False)
    two.close()
    assert one.try_to_take(exclusive=True)
    one.close(), elsewhere.close()


def test_a_folder_of_frames_has_one_fingerprint_everywhere(tmp_path):
    for name in ("c/0/0", "c/1", "c0", "Z"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    assert File(tmp_path).fingerprint() == "1aa9a3ae72cd817e6227d8d7291ca715"


def test_the_machines_memory_is_plausible():
    assert 2**28 < _system.physical_memory() < 2**46


def test_sharing_is_refused_outside_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match="shared=True needs Linux"):
        Buffer(1, shared=True)


def test_only_one_module_makes_calls_that_windows_lacks():
    calls = r"\bos\.(pread|pwrite|register_at_fork|sysconf|O_NOFOLLOW|O_DIRECTORY|O_NONBLOCK)"
    pattern = re.compile(rf"{calls}|\bimport (fcntl|resource)\b|\.st_(blocks|ctime)")
    files = Path(_system.__file__).parent.rglob("*.py")
    assert [path.name for path in files if pattern.search(path.read_text("utf-8"))] == [
        "_system.py"
    ]
