"""Frames equal those of a plain sequential decode, in any order."""

import av
import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, counting_packets, read
from frames.videos import decode_all, number_of, write_video

from replaybank._frames import mp4

COUNT = 40
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
VIDEOS = {
    "av1 like LeRobot's": {"codec": "av1", "gop": 2},
    "av1 with hidden frames": {"codec": "av1", "gop": 17},
    "av1 open": {"codec": "av1", "gop": 16, "params": ["irefresh-type=1"]},
    "av1 10 bits": {"codec": "av1", "gop": 5, "pix_fmt": "yuv420p10le"},
    "h264 all keys": {"gop": 1},
    "h264 every 2": {"gop": 2},
    "h264 one key": {"gop": 250, "b_frames": 3},
    "h264 closed": {"gop": 10, "b_frames": 3},
    "h264 open": {"gop": 8, "b_frames": 3, "open_gop": True},
    "h264 refreshed by columns": {"gop": 8, "b_frames": 0, "params": ["intra-refresh=1"]},
    "h264 4:4:4 of odd size": {"gop": 6, "pix_fmt": "yuv444p", "size": (35, 51)},
    "h264 full range 709": {"gop": 6, "params": ["fullrange=on", "colormatrix=bt709"]},
    "h264 no edit list": {"gop": 10, "b_frames": 2, "muxer": {"use_editlist": "0"}},
    "h264 negative offsets": {"gop": 10, "muxer": {"movflags": "negative_cts_offsets"}},
    "h264 index first": {"gop": 10, "muxer": {"movflags": "faststart"}},
    "h264 fragmented": {"gop": 10, "b_frames": 2, "muxer": FRAGMENTED},
    "h264 late start": {"gop": 10, "b_frames": 2, "ticks": range(45, 45 + COUNT)},
    "h264 trimmed": {"gop": 10, "b_frames": 2, "ticks": range(-13, COUNT - 13)},
    "h264 open trimmed": {"gop": 8, "open_gop": True, "ticks": range(-14, COUNT - 14)},
    "h264 uneven": {"gop": 10, "ticks": [n + n // 3 for n in range(COUNT)]},
    "hevc every 2": {"codec": "hevc", "gop": 2, "open_gop": True},
    "hevc closed": {"codec": "hevc", "gop": 10},
    "hevc open": {"codec": "hevc", "gop": 8, "b_frames": 3, "open_gop": True},
    "hevc leading": {"codec": "hevc", "gop": 10, "params": ["radl=2", "min-keyint=10"]},
    "mpeg4": {"codec": "mpeg4", "gop": 12},
    "mpeg4 closed": {"codec": "mpeg4", "gop": 9, "b_frames": 2},
    "mpeg4 open": {"codec": "mpeg4", "gop": 9, "b_frames": 2, "open_gop": True},
}


def assert_like_a_sequential_decode(path):
    plain = decode_all(path)
    camera, refs = camera_of(clip_of(path, len(plain)))
    np.testing.assert_array_equal(read(camera, refs), plain)
    rng = np.random.default_rng(0)
    singles = [*range(len(plain))[::-1], *range(len(plain)), *rng.permutation(len(plain))]
    for rows in [*singles, *rng.integers(len(plain), size=(4, 3, 2))]:
        assert np.array_equal(read(camera, refs[rows], threads=2), plain[rows]), rows
    return number_of(plain).tolist()


@pytest.mark.parametrize("kind", VIDEOS)
def test_frames_equal_a_sequential_decode_in_any_order(tmp_path, kind):
    path = write_video(tmp_path / "v.mp4", range(COUNT), **VIDEOS[kind])
    hidden = max(0, -VIDEOS[kind].get("ticks", [0])[0])
    assert assert_like_a_sequential_decode(path) == list(range(hidden, COUNT))

    with path.open("rb") as file:
        demuxed = mp4.from_demuxer(file)
        if hidden or "fragmented" in kind:
            return
        tabled = mp4.from_tables(file)
    assert demuxed.shown.all() and tabled.codecs == demuxed.codecs
    for name in ("offsets", "sizes", "keys", "seconds"):
        np.testing.assert_allclose(getattr(tabled, name), getattr(demuxed, name), atol=1e-3)


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg4"])
def test_a_frame_of_an_open_group_costs_at_most_two_groups(tmp_path, codec):
    path = write_video(tmp_path / "v.mp4", range(60), codec, gop=6, b_frames=3, open_gop=True)
    camera, refs = camera_of(clip_of(path, 60))
    for reference in refs[::-1]:
        with counting_packets() as packets:
            read(camera, reference)
        assert len(packets) <= 14


def remuxed(path, parts, skip=0, sound=False):
    """The parts' packets end to end, from the packet `skip` on, optionally between others."""
    with av.open(str(path), "w") as out, av.open(str(parts[0])) as first:
        audio = out.add_stream("aac", 8000) if sound else None
        video, offset = out.add_stream_from_template(first.streams.video[0]), 0
        for part in parts:
            with av.open(str(part)) as file:
                for packet in list(file.demux(video=0))[skip:-1]:
                    if offset and packet.pts == 0:
                        extradata = packet.stream.codec_context.extradata
                        packet.set_sidedata(new_extradata(extradata))
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = video
                    out.mux(packet)
                    if sound:
                        silence = av.AudioFrame.from_ndarray(np.zeros((2, 267), "f4"), "fltp")
                        silence.sample_rate = 8000
                        out.mux(audio.encode(silence))
                offset += file.streams.video[0].duration
    return path


def new_extradata(data):
    kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
    sidedata = av.packet.PacketSideData(kind, len(data))
    sidedata.update(data)
    return sidedata


def test_a_video_with_sound_before_and_between_its_packets(tmp_path):
    part = write_video(tmp_path / "part.mp4", range(COUNT), gop=10)
    path = remuxed(tmp_path / "v.mp4", [part], sound=True)
    assert assert_like_a_sequential_decode(path) == list(range(COUNT))


def test_a_video_that_was_cut_at_an_open_group(tmp_path):
    part = write_video(tmp_path / "part.mp4", range(COUNT), gop=9, b_frames=3, open_gop=True)
    path = remuxed(tmp_path / "v.mp4", [part], skip=mp4.read_index(part).keys[1])
    assert assert_like_a_sequential_decode(path) == list(range(9, COUNT))


@pytest.mark.skipif(not hasattr(av.Packet, "set_sidedata"), reason="PyAV cannot write one")
def test_videos_of_different_settings_that_were_joined(tmp_path):
    parts = [
        write_video(tmp_path / f"{n}.mp4", range(12 * n, 12 * n + 12), gop=6, params=[f"cabac={n}"])
        for n in (0, 1)
    ]
    path = remuxed(tmp_path / "v.mp4", parts)
    assert assert_like_a_sequential_decode(path) == list(range(24))
    index = mp4.read_index(path)
    assert index.codec_at(11) != index.codec_at(12)


def test_tags_need_not_be_utf_8(tmp_path):
    path = write_video(tmp_path / "v.mp4", range(3))
    data = path.read_bytes()
    assert b"Lavf" in data and b"VideoHandler" in data
    path.write_bytes(data.replace(b"Lavf", b"Caf\xe9").replace(b"VideoH", b"Vid\xe9oH"))
    assert number_of(read(*camera_of(clip_of(path, 3)))).tolist() == [0, 1, 2]
