"""Writes the parts of a LeRobot v3 dataset, for made-up footage. It does not need LeRobot."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
DEFAULT_ENCODING = {"g": "2", "crf": "30", "preset": "12"}  # LeRobot's, for AV1


class Episode(NamedTuple):
    """An episode's rows. Its frames follow those of the earlier episodes in the same video."""

    task: str
    columns: Mapping[str, np.ndarray]
    video: int = 0


def video_path(root: Path, camera: str, number: int = 0) -> Path:
    path = root / VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=number)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path: Path, frames: Iterable[np.ndarray], fps: int) -> None:
    os.environ.setdefault("SVT_LOG", "1")  # errors only
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libsvtav1", fps, options=DEFAULT_ENCODING)
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def write_tables(
    root: Path, episodes: Sequence[Episode], cameras: Mapping[str, Sequence[int]], fps: int
) -> None:
    """All but the videos, whose frames have the shapes in `cameras`. info.json comes last."""
    lengths = np.array([len(episode.columns["action"]) for episode in episodes])
    ends, tasks = lengths.cumsum(), list(dict.fromkeys(episode.task for episode in episodes))
    times = np.concatenate([np.arange(length) for length in lengths])
    rows = {
        **{key: np.concatenate([e.columns[key] for e in episodes]) for key in episodes[0].columns},
        "timestamp": (times / fps).astype(np.float32),
        "frame_index": times,
        "episode_index": np.arange(len(episodes)).repeat(lengths),
        "index": np.arange(ends[-1]),
        "task_index": np.repeat([tasks.index(episode.task) for episode in episodes], lengths),
    }
    _write(root / DATA_PATH.format(chunk_index=0, file_index=0), rows)

    videos, zeros = np.array([episode.video for episode in episodes]), np.zeros_like(lengths)
    starts = ends - lengths
    in_video = starts - starts[np.searchsorted(videos, videos)]
    listed = {
        "episode_index": np.arange(len(episodes)),
        "tasks": [[episode.task] for episode in episodes],
        "length": lengths,
        "data/chunk_index": zeros,
        "data/file_index": zeros,
        "dataset_from_index": starts,
        "dataset_to_index": ends,
    }
    for camera in cameras:
        listed[f"videos/{camera}/chunk_index"] = zeros
        listed[f"videos/{camera}/file_index"] = videos
        listed[f"videos/{camera}/from_timestamp"] = in_video / fps
        listed[f"videos/{camera}/to_timestamp"] = (in_video + lengths) / fps
    _write(root / "meta/episodes/chunk-000/file-000.parquet", listed)
    # LeRobot reads the tasks with pandas, and takes their text from the index.
    text = {"name": "task", "pandas_type": "unicode", "numpy_type": "object"}
    indexed = {"pandas": json.dumps({"index_columns": ["task"], "columns": [text]})}
    _write(root / "meta/tasks.parquet", {"task_index": range(len(tasks)), "task": tasks}, indexed)

    features = {
        key: {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": None}
        for key, values in rows.items()
    }
    for camera, shape in cameras.items():
        names = ["height", "width", "channels"]
        features[camera] = {"dtype": "video", "shape": shape, "names": names}
    info = {
        "codebase_version": "v3.0",
        "robot_type": "scripted",
        "fps": fps,
        "total_episodes": len(episodes),
        "total_frames": int(ends[-1]),
        "total_tasks": len(tasks),
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH,
        "features": features,
    }
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))


def _write(path: Path, columns: Mapping[str, Any], metadata: Any = None) -> None:
    arrays = {
        name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        if isinstance(values, np.ndarray) and values.ndim == 2
        else pa.array(values)
        for name, values in columns.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(arrays, metadata=metadata), path)
