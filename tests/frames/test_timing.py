"""Which frame each row shows."""

import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, frames_of, read
from frames.videos import decode_all, number_of, write_video
from helpers import public_data

from replaybank import FormatError
from replaybank._frames import File, VideoFile


def shown(*clips):
    return number_of(frames_of(*clips)).tolist()


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("timing") / "v.mp4", range(60), gop=7, fps=20)


@pytest.mark.parametrize(
    "times",
    [np.arange(60) * 0.046, np.arange(60) * 0.054, np.arange(1, 61) / 20, np.full(60, np.nan)],
    ids=["fast", "slow", "late", "unknown"],
)
def test_frames_go_by_row_where_the_counts_agree(sixty, times):
    assert shown(clip_of(sixty, times)) == list(range(60))


@pytest.mark.parametrize("start", [0, 50])
@pytest.mark.parametrize("clock", [0, 1.7e9])
def test_rows_at_another_rate_show_the_nearest_frame(tmp_path, start, clock):
    path = write_video(tmp_path / "v.mp4", range(103), fps=25, ticks=range(start, start + 103))
    times = np.float32(np.arange(41) / 10) + np.float64(clock)
    assert shown(clip_of(path, times)) == [row * 5 // 2 for row in range(41)]  # ties go back


def test_rows_that_come_faster_than_frames_share_them(sixty):
    assert shown(clip_of(sixty, 180, fps=60)) == [min((row + 1) // 3, 59) for row in range(180)]


def test_times_need_not_ascend(sixty):
    assert shown(clip_of(sixty, [0.5, 2.0, 0.0, 0.5])) == [10, 40, 0, 10]


@pytest.mark.parametrize("has_stops", [True, False])
@pytest.mark.parametrize("rate", [18.5, 20, 21.6])
def test_each_episode_of_a_file_goes_by_its_own_count(sixty, has_stops, rate):
    spans = {e: (np.float32(e * 0.75), (e + 1) * 0.75 if has_stops else None) for e in range(4)}
    video = VideoFile(File(sixty), spans)
    clips = [video.clip(episode, np.arange(15) / rate) for episode in (3, 1)]
    assert shown(*clips) == [*range(45, 60), *range(15, 30)]
    assert video.overlaps() == [] and clips[0].fault() is None


@pytest.mark.parametrize("starts", [(0.0, 0.5), (2.0, 2.5)], ids=["relative", "absolute"])
def test_spans_of_a_video_that_starts_late(tmp_path, starts):
    path = write_video(tmp_path / "v.mp4", range(20), fps=20, ticks=range(40, 60))
    video = VideoFile(File(path), {e: (start, start + 0.5) for e, start in enumerate(starts)})
    assert shown(*(video.clip(e, np.arange(10) / 20) for e in (0, 1))) == list(range(20))


def test_a_row_never_shows_another_episodes_frame(sixty):
    video = VideoFile(File(sixty), {0: (0.0, None), 1: (1.0, 2.0), 2: (2.0, None), 3: (9.0, None)})
    assert shown(video.clip(1, [-0.04, 0.5, 0.99])) == [20, 30, 39]
    assert shown(video.clip(1, [1.0, 1.5])) == [20, 30]  # on the file's clock
    camera, refs = camera_of(clip := video.clip(1, np.arange(22) / 20))
    assert number_of(read(camera, refs[:20])).tolist() == [*range(20, 40)]
    message = "frame 20 of episode 1 in 'v.mp4' .* no frame at 1.000 s, and 20 frames .* 22 rows"
    with pytest.raises(FormatError, match=message):
        read(camera, refs)
    assert "no frame at 1.000 s" in clip.fault()
    assert "0 frames for the episode's 2 rows" in video.clip(3, [0, 0.05]).fault()
    assert "frame 1 of" in video.clip(1, [0, np.nan]).fault()


def test_a_span_may_end_at_its_last_frame_unless_that_is_the_next_episodes(sixty):
    video = VideoFile(File(sixty), {0: (0, 0.45), 1: (0.5, 0.95), 2: (0.95, 1.4)})
    first, short, last = (video.clip(episode, np.arange(10) / 20) for episode in range(3))
    assert shown(first, last) == [*range(10), *range(19, 29)] and first.fault() is None
    with pytest.raises(FormatError, match="frame 9 of episode 1 .* 9 frames") as raised:
        shown(short)
    assert short.fault() == str(raised.value)


@pytest.mark.parametrize("times", [np.zeros(20), np.float32(1.7e9 + np.arange(20) / 20)])
def test_times_that_stand_still_choose_no_frame(sixty, times):
    with pytest.raises(FormatError, match="do not advance, and there are 60 frames"):
        shown(clip_of(sixty, times))


def test_the_last_frame_of_a_file_lasts_for_its_period_or_half_a_row(sixty):
    assert "frame 60 of episode 7" in clip_of(sixty, 61, fps=20).fault()
    with pytest.raises(FormatError, match="no frame at 3.000 s"):
        shown(clip_of(sixty, 61, fps=20))
    assert shown(clip_of(sixty, 16, fps=5))[-2:] == [56, 59]


def test_a_dropped_frame_is_bridged_and_a_long_gap_is_not(tmp_path):
    ticks = [*range(5), *range(6, 12), *range(20, 30)]
    path = write_video(tmp_path / "v.mp4", ticks, ticks=ticks)
    assert shown(clip_of(path, 12)) == [0, 1, 2, 3, 4, 4, 6, 7, 8, 9, 10, 11]
    assert "frame 13 of episode 7" in clip_of(path, 30).fault()


@pytest.mark.parametrize(
    ("spans", "pairs"),
    [
        ([(None, None), (None, None)], [(0, 1)]),
        ([(0, 1), (1, 2), (1, 2)], [(1, 2)]),
        ([(0, 3), (1, 2), (2, 3)], [(0, 1), (0, 2)]),
        ([(1, None), (0, 1.00001), (2, None)], []),
    ],
)
def test_episodes_that_claim_the_same_frames(sixty, spans, pairs):
    assert VideoFile(File(sixty), dict(enumerate(spans))).overlaps() == pairs


def test_a_real_recording_whose_timestamps_start_late():
    (path,) = public_data("lerobot/gr00t-picknplace").rglob("episode_000004.mp4")
    camera, refs = camera_of(clip_of(path, np.arange(1, 329) / 20))
    rows = [327, 0, 249, 250, 100]
    np.testing.assert_array_equal(read(camera, refs[rows]), decode_all(path)[rows])
