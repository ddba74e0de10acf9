"""A damaged, changed or vanished video gives an error that places it, and never a wrong frame."""

import os
import shutil

import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, read
from frames.videos import decode_all, number_of, write_video

from replaybank import FormatError, MissingFileError, ReplayError
from replaybank._frames import Cache, Camera, File, mp4

COUNT = 24
HARMS = {
    "zeroed": lambda packet: bytes(len(packet)),
    "overwritten": lambda packet: np.random.default_rng(0).bytes(len(packet)),
}


def harmed(path, packet, harm):
    """A copy of the video with one packet changed."""
    index, data = mp4.read_index(path), bytearray(path.read_bytes())
    place = slice(index.offsets[packet], index.offsets[packet] + index.sizes[packet])
    data[place] = harm(data[place])
    (copy := path.with_name(f"{packet}.mp4")).write_bytes(data)
    return copy


def unreadable_rows(camera, refs, plain, **options):
    rows = []
    for row, reference in enumerate(refs):
        try:
            assert np.array_equal(read(camera, reference, **options), plain[row]), row
        except FormatError as error:
            message = str(error)
            rows.append(row)
            assert f"frame {row} of episode 7 in '" in message
    return rows


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "mpeg4"])
def test_a_lost_packet_spoils_only_its_group(tmp_path, codec, harm):
    path = write_video(tmp_path / "v.mp4", range(COUNT), codec, gop=8, b_frames=2)
    plain, index = decode_all(path), mp4.read_index(path)
    camera = Camera("top", clip_of(path, COUNT))
    for packet in (index.keys[1], index.keys[1] + 1, index.keys[2] - 1):
        refs = camera.add(clip_of(harmed(path, packet, HARMS[harm]), COUNT))
        for options in ({}, {"cache": Cache(tmp_path / "cache")}):
            rows = unreadable_rows(camera, refs, plain, **options)
            assert index.numbers[packet] in rows
            assert set(rows) <= set(range(*index.firsts[1:3]))


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "mpeg4"])
def test_holes_as_a_broken_download_leaves_them(tmp_path, codec):
    path = write_video(tmp_path / "v.mp4", range(6), codec, gop=3, size=(96, 128))
    camera, plain = Camera("top", clip_of(path, 6)), decode_all(path)
    index, sound = mp4.read_index(path), path.read_bytes()
    for length in (20, 1000):  # in the packet, and past its end
        start = index.offsets[3] + index.sizes[3] * 3 // 4
        stop = min(start + length, index.offsets[-1] + index.sizes[-1])
        (path := tmp_path / f"{length}.mp4").write_bytes(
            sound[:start] + bytes(stop - start) + sound[stop:]
        )
        assert unreadable_rows(camera, camera.add(clip_of(path, 6)), plain)[-3:] == [3, 4, 5]


@pytest.mark.parametrize("muxer", ["faststart", "frag_keyframe+empty_moov", "0"])
def test_a_video_that_is_cut_off(tmp_path, muxer):
    path = write_video(tmp_path / "v.mp4", range(COUNT), gop=8, muxer={"movflags": muxer})
    camera, plain = Camera("top", clip_of(path, COUNT)), decode_all(path)
    os.truncate(path, mp4.read_index(path).offsets[19] + 5)
    rows = unreadable_rows(camera, camera.add(clip := clip_of(path, COUNT)), plain)
    assert 23 in rows and (muxer != "faststart" or rows[0] >= 16)
    assert "cut off" in clip.fault()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x1a\x45\xdf\xa3" + bytes(40), "only MP4 and MOV"),
        (b"RIFF\0\0\0\0AVI LIST", "only MP4 and MOV"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"ffconcat version 1.0\nfile sound.mp4\n", "damaged"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsound.mp4\n#EXT-X-ENDLIST\n", "damaged"),
    ],
    ids=["empty", "mkv", "avi", "pointer", "list", "playlist"],
)
def test_a_file_that_is_no_video(tmp_path, content, cause):
    write_video(tmp_path / "sound.mp4", range(3))
    (path := tmp_path / "v.mp4").write_bytes(content)
    with pytest.raises(FormatError, match=f"frame 0 of episode 7 in 'v.mp4' .*{cause}"):
        Camera("top", clip_of(path, 3))


def test_what_is_no_file(tmp_path):
    with pytest.raises(MissingFileError, match="'videos/v.mp4'"):
        File(tmp_path / "v.mp4", "videos/v.mp4")
    os.mkfifo(tmp_path / "v.mp4")
    with pytest.raises(FormatError, match="not a regular file"):
        File(tmp_path / "v.mp4")


def test_a_video_that_goes_and_comes_back(tmp_path):
    paths = [write_video(tmp_path / f"{n}.mp4", range(n, n + 5)) for n in (0, 5)]
    camera, refs = camera_of(*(clip_of(path, 5) for path in paths))
    read(camera, refs)
    sound, away = paths[1].read_bytes(), paths[1].rename(tmp_path / "away")
    for harm, message in [
        (lambda: None, "missing"),
        (lambda: paths[1].write_bytes(sound[:-1]), "changed since it was loaded"),
        (lambda: paths[1].write_bytes(sound[:900] + b"?!" + sound[902:]), "changed since"),
    ]:
        harm()
        with pytest.raises(ReplayError, match=f"frame 2 of episode 7 in '5.mp4' .*{message}"):
            read(camera, refs[[0, 7]])
        assert number_of(read(camera, refs[:5])).tolist() == list(range(5))
    away.replace(paths[1]).chmod(0o600)
    assert number_of(read(camera, refs)).tolist() == list(range(10))


def test_a_video_that_is_rewritten_before_its_first_read_must_be_loaded_again(tmp_path):
    paths = [write_video(tmp_path / f"{n}.mp4", range(n, n + 5)) for n in (10, 15)]
    os.utime(paths[1], (1, 1))
    camera, refs = camera_of(*(clip_of(path, 5) for path in paths))
    paths[1].write_bytes(paths[1].read_bytes())
    with pytest.raises(FormatError, match="has changed"):
        read(camera, refs)
    assert number_of(read(camera, camera.add(clip_of(paths[1], 5)))).tolist() == [*range(15, 20)]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_no_zeroed_block_gives_a_wrong_frame(tmp_path, codec):
    path = write_video(tmp_path / "v.mp4", range(6), codec, gop=3, size=(96, 128))
    camera, plain = Camera("top", clip_of(path, 6)), decode_all(path)
    index, sound = mp4.read_index(path), path.read_bytes()
    for start in range(index.offsets[3], index.offsets[-1] + index.sizes[-1] - 32, 32):
        (path := tmp_path / f"{start}.mp4").write_bytes(
            sound[:start] + bytes(32) + sound[start + 32 :]
        )
        assert unreadable_rows(camera, camera.add(clip_of(path, 6)), plain)


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "mpeg4"])
def test_frames_that_are_wrongly_marked_as_keys(tmp_path, codec):
    path = write_video(tmp_path / "v.mp4", range(COUNT), codec, gop=12, b_frames=2)
    plain = decode_all(path)
    path.write_bytes(path.read_bytes().replace(b"stss", b"free"))  # which makes each frame one
    camera, refs = camera_of(clip_of(path, COUNT))
    for row in reversed(range(COUNT)):
        assert np.array_equal(read(camera, refs[row]), plain[row])


def test_reordered_frames_with_no_times_of_their_own_are_refused(tmp_path):
    muxer = {"use_editlist": "0"}
    path = write_video(tmp_path / "v.mp4", range(COUNT), gop=12, b_frames=2, muxer=muxer)
    camera, plain = Camera("top", clip_of(path, COUNT)), decode_all(path)
    copy = shutil.copy(path, tmp_path / "w.mp4")
    copy.write_bytes(path.read_bytes().replace(b"ctts", b"free"))
    assert 1 in unreadable_rows(camera, camera.add(clip_of(copy, COUNT)), plain)


def test_a_damaged_index_gives_frames_or_an_error(tmp_path):
    path = write_video(tmp_path / "v.mp4", range(8), gop=4, b_frames=2)
    camera, sound = Camera("top", clip_of(path, 8)), path.read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for trial in range(int(os.environ.get("REPLAYBANK_EXAMPLES", 150))):
        data = bytearray(sound)
        data[rng.integers(sound.index(b"moov") - 4, len(sound))] = rng.choice([0, 1, 9, 128, 255])
        (path := tmp_path / f"{trial}.mp4").write_bytes(data)
        try:
            shown = number_of(read(camera, camera.add(clip_of(path, 8))))
            # Damage can make an edit list hide a frame, which then looks like one never recorded.
            assert shown.tolist() == list(range(8)) or len(decode_all(path)) < 8
            outcomes.add("frames")
        except FormatError:
            outcomes.add("error")
    assert outcomes == {"frames", "error"}
