"""Small LeRobot datasets in which every value and every frame tells its episode and time."""

import io
import json
import os
import shutil
import sys

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import needs_posix
from PIL import Image

from replaybank import FormatError, ReplayWarning, Sampler, Sequence, load
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.registry import open_dataset

LENGTHS, FPS, CAMERA = (6, 4, 35, 3), 10, "observation.images.top"
PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
versions = pytest.mark.parametrize("version", PATHS)


def shades(episode):
    return 20 + 10 * episode + 5 * np.arange(LENGTHS[episode])


def image(shade):
    return np.full((16, 32, 3), shade, np.uint8)


def png(shade):
    Image.fromarray(image(shade)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def table(episode, camera):
    t = np.arange(LENGTHS[episode])
    columns = {
        "observation.state": [[episode, step] for step in t],
        "action": pa.array([[float(step)] for step in t], pa.list_(pa.float32(), 1)),
        "next.reward": t * 1.0,
        "next.done": (t == t[-1]) & (episode == 1),
        "timestamp": np.float32(t / FPS),
        "frame_index": t,
        "episode_index": t * 0 + episode,
        "task_index": t * 0 + episode % 2,
    }
    return pa.table(
        {**columns, CAMERA: list(map(png, shades(episode)))} if camera == "image" else columns
    )


def write_video(path, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, options={"g": "4", "crf": "5"})
        stream.height, stream.width = 16, 32
        for shade in np.concatenate(list(map(shades, episodes))):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image(shade))))
        file.mux(stream.encode())


def write(folder, version, camera=None, stale=False):
    groups = [[0], [1], [2], [3]] if version == "v2.1" else [[0, 1], [2, 3]]
    data_path, video_path = PATHS[version]
    entries = []
    for number, group in enumerate(groups):
        place = {"episode_chunk": group[0] // 3, "episode_index": group[0], "video_key": CAMERA}
        place.update(chunk_index=0, file_index=number)
        (path := folder / data_path.format(**place)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.concat_tables([table(e, camera) for e in group]), path, row_group_size=7)
        if camera == "video":
            write_video(folder / video_path.format(**place), group)
        for episode in group:
            start = sum(LENGTHS[other] for other in group if other < episode) / FPS
            entries.append(
                {"episode_index": episode, "length": LENGTHS[episode], "tasks": ["push"]}
                | {"data/chunk_index": 0, "data/file_index": 0 if stale else number}
                | {f"videos/{CAMERA}/chunk_index": 0, f"videos/{CAMERA}/file_index": number}
                | {f"videos/{CAMERA}/from_timestamp": start}
            )
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    if version == "v2.1":
        (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
    else:
        pq.write_table(pa.Table.from_pylist(entries), folder / "meta/episodes/chunk-000/a.parquet")
    tasks = [{"task_index": 1, "task": "pull"}, {"task_index": 0, "task": "push"}]
    if version == "v2.1":
        (folder / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    else:
        by_text = pa.Table.from_pylist(tasks).rename_columns(["task_index", "__index_level_0__"])
        pq.write_table(by_text, folder / "meta/tasks.parquet")
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 3, "total_episodes": 4}
    info.update(data_path=data_path, video_path=video_path, splits={"test": "2:4"})
    info["features"] = {CAMERA: {"dtype": camera, "shape": [3, 16, 32]}} if camera else {}
    info["features"]["observation.state"] = {"names": {"motors": ["episode", "time"]}}
    (folder / "meta/info.json").write_text(json.dumps({**info, "robot_type": "arm"}))
    return folder


def change_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def change_table(path, change):
    pq.write_table(pa.Table.from_pylist(change(pq.read_table(path).to_pylist())), path)


def change_entries(folder, change):
    change_table(folder / "meta/episodes/chunk-000/a.parquet", change)
    return folder


def assert_episodes(buffer, numbers, camera=False):
    for episode, number in zip(buffer.episodes, numbers, strict=True):
        t = np.arange(LENGTHS[number])
        assert episode.obs["state"].tolist() == [[number, step] for step in t]
        assert episode.reward.tolist() == episode.action[:, 0].tolist() == t.tolist()
        assert (episode.terminated[-1], episode.next_known[-1]) == (number == 1, False)
        if camera:
            frames = episode.obs["images"]["top"]
            assert frames.shape[1:] == (16, 32, 3)
            np.testing.assert_allclose(frames.mean(axis=(1, 2, 3)), shades(number), atol=2.4)


@versions
@pytest.mark.parametrize("camera", [None, "video", "image"])
@pytest.mark.parametrize(
    ("pick", "numbers"), [(None, range(4)), ([3, 0, 1], [3, 0, 1]), ("test", [2, 3])]
)
def test_rows_and_frames_belong_to_their_episode(tmp_path, version, camera, pick, numbers):
    assert_episodes(load(write(tmp_path, version, camera), episodes=pick), numbers, camera)


def test_a_video_is_read_a_few_frames_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 5000)
    assert_episodes(load(write(tmp_path, "v3.0", "video")), range(4), camera=True)


@versions
@pytest.mark.parametrize("limit", ["_MOST_VALUES_IF_SMALL", "_MOST_BYTES_OF_SMALL"])
def test_tables_that_are_not_kept_whole_give_the_same_rows(tmp_path, monkeypatch, version, limit):
    monkeypatch.setattr(f"replaybank._formats.containers.arrow.{limit}", 0)
    assert_episodes(load(write(tmp_path, version), episodes=[3, 0, 2]), [3, 0, 2])


def test_stale_file_numbers_do_not_give_another_episodes_rows(tmp_path):
    assert_episodes(load(write(tmp_path, "v3.0", stale=True), episodes=[2]), [2])


def test_windows_of_one_picked_episode_stay_inside_it(tmp_path):
    buffer = load(write(tmp_path, "v3.0"), episodes=[1])
    batch = Sampler(buffer, view=Sequence(3, pad="zeros")).read([0, 2])
    assert batch.mask.tolist() == [[1, 1, 1], [1, 1, 0]]


@versions
def test_missing_videos_give_a_warning_and_the_rest(tmp_path, version):
    sorted(write(tmp_path, version, "video").rglob("*.mp4"))[-1].unlink()
    with pytest.warns(ReplayWarning, match="lacks its video"):
        buffer = load(tmp_path)
    assert_episodes(buffer, range(4))
    assert set(buffer.read().obs) == {"state"}


@versions
def test_a_camera_that_is_asked_for_lists_the_episodes_that_lack_it(tmp_path, version):
    for video in sorted(write(tmp_path, version, "video").rglob("*.mp4"))[-2:]:
        if version == "v2.1" or video.stem == "file-001":
            video.unlink()
    with pytest.raises(FormatError, match="lacks its video .* in the episodes 2, 3;"):
        load(tmp_path, fields=["obs.state", "obs.images.top"])
    assert_episodes(load(tmp_path, episodes=[0, 1]), [0, 1], camera=True)


@versions
def test_tasks_and_info_are_kept(tmp_path, version):
    buffer = load(write(tmp_path, version), episodes=[3, 2], fields=["task"])
    table = buffer.episodes.table()
    assert (table.task.tolist(), table.source_episode.tolist()) == (["pull", "push"], [3, 2])
    keys = buffer.info.pop("lerobot_keys")
    assert (keys["obs.state"], keys["reward"]) == ("observation.state", "next.reward")
    names = {"obs.state": ["episode", "time"]}
    assert buffer.info == {
        "fps": 10,
        "robot_type": "arm",
        "tasks": ["push", "pull"],
        "names": names,
    }


def test_a_task_that_changes_or_cannot_be_read_is_warned_of(tmp_path):
    first = write(tmp_path, "v3.0") / "data/chunk-000/file-000.parquet"
    change_table(first, lambda rows: [*rows[:-1], {**rows[-1], "task_index": 0}])
    with pytest.warns(ReplayWarning, match="task changes within the episode 1"):
        assert load(tmp_path).episodes.table().task.tolist() == ["push", "pull"] * 2
    (tmp_path / "meta/tasks.parquet").write_bytes(b"PAR1 and no more")
    with pytest.warns(ReplayWarning, match="skipped the list of tasks"):
        assert load(tmp_path, episodes=[3]).episodes.table().task.tolist() == ["push"]


def test_a_missing_from_timestamp_costs_only_the_camera(tmp_path):
    key = f"videos/{CAMERA}/from_timestamp"
    write(tmp_path, "v3.0", "video")
    change_entries(tmp_path, lambda rows: [*rows[:3], {**rows[3], key: None}])
    assert_episodes(load(tmp_path, fields=["obs.state"]), range(4))
    assert_episodes(load(tmp_path, episodes=[0, 1]), [0, 1], camera=True)
    with pytest.raises(FormatError, match="no from_timestamp .* in the episode 3"):
        load(tmp_path, fields=["obs.images.top"])


def test_a_later_shard_without_its_footer_costs_only_its_episodes(tmp_path):
    lists = write(tmp_path, "v3.0", "video") / "meta/episodes/chunk-000"
    (lists / "b.parquet").write_bytes((lists / "a.parquet").read_bytes()[:-20])
    change_entries(tmp_path, lambda rows: rows[:2])
    assert_episodes(load(tmp_path, episodes=[0, 1]), [0, 1], camera=True)
    with pytest.warns(ReplayWarning, match="from 2 on were found without their list"):
        assert_episodes(load(tmp_path, fields=["obs.state"]), range(4))
    shard = tmp_path / "data/chunk-000/file-001.parquet"
    shard.write_bytes(shard.read_bytes()[:-20])
    assert_episodes(load(change_info(tmp_path, data_path=None), episodes=[1]), [1], camera=True)
    with pytest.raises(FormatError, match="'file-001.parquet' is damaged"):
        load(tmp_path)


def test_whole_numbers_may_be_stored_as_floats(tmp_path):
    def as_floats(rows):
        return [{k: float(v) if type(v) is int else v for k, v in row.items()} for row in rows]

    for path in write(tmp_path, "v3.0", "video").rglob("*.parquet"):
        change_table(path, as_floats)
    buffer = load(change_info(tmp_path, total_episodes=4.0))
    assert_episodes(buffer, range(4), camera=True)
    assert buffer.episodes.table().task.tolist() == ["push", "pull"] * 2


def test_version_2_paths_may_name_the_chunk_as_version_3_does(tmp_path):
    data, video = (path.replace("episode_chunk", "chunk_index") for path in PATHS["v2.1"])
    change_info(write(tmp_path, "v2.1", "video"), data_path=data, video_path=video)
    assert_episodes(load(tmp_path), range(4), camera=True)


def test_without_the_video_extra_it_says_how_to_get_it(tmp_path, monkeypatch):
    write(tmp_path, "v2.1", "video")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.warns(ReplayWarning, match="pip install av"):
        assert_episodes(load(tmp_path), range(4))


def test_a_video_that_is_too_short_is_refused_unless_left_out(tmp_path):
    videos = sorted(write(tmp_path, "v2.1", "video").rglob("*.mp4"))
    shutil.copy(videos[1], videos[2])
    with pytest.raises(FormatError, match="no frame at 0.400 s"):
        load(tmp_path)
    videos[0].write_bytes(b"#EXTM3U\n" + b"not a video\n" * 40)
    with pytest.raises(FormatError, match="episode 0 .* damaged"):
        load(tmp_path)
    assert set(load(tmp_path, fields=["obs.state"]).read().obs) == {"state"}
    for video in videos[1:]:
        shutil.copy(videos[0], video)
    with pytest.warns(ReplayWarning, match="damaged"):
        assert_episodes(load(tmp_path), range(4))


@versions
def test_a_missing_table_is_refused(tmp_path, version):
    sorted((write(tmp_path, version) / "data").rglob("*.parquet"))[-1].unlink()
    with pytest.raises(FormatError, match="0 were found"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"codebase_version": "v1.6"}, "only v2 and v3"),
        ({"data_path": "../{episode_index}.parquet"}, "outside"),
        ({"fps": "fast"}, "fps"),
    ],
)
def test_odd_metadata_is_refused(tmp_path, change, named):
    change_info(write(tmp_path, "v2.1"), **change)
    with pytest.raises(FormatError, match=named):
        load(tmp_path)


@needs_posix
def test_no_file_stays_open_behind_the_episode_being_read(tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", 5000)
    with open_dataset(write(tmp_path, "v2.1", "video"), ReadOptions(fields=())) as dataset:
        counts = [len(os.listdir("/dev/fd")) for _ in dataset.chunks]
    assert counts[-1] <= counts[0]
