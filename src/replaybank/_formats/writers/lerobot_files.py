"""LeRobot's numbered Parquet files and videos, each of which takes episodes until it is full."""

import io
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._formats.writers.flat import require_pyarrow
from replaybank._nested import Fields
from replaybank._optional import require
from replaybank._system import keeping_priority

NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FILES_A_CHUNK, DATA_MEGABYTES, VIDEO_MEGABYTES = 1000, 100, 200
_ROW_GROUP_BYTES, _ARRAY_BYTES = 4 << 20, 200
_MOST_SECONDS = 1000  # later, LeRobot's float32 timestamps can miss a frame by more than it allows
_KEY_FRAME_INTERVAL = 2


class _NumberedFiles:
    """`template` has NUMBERED in it, unless there is to be only one file."""

    def __init__(self, folder: Path, template: str, megabytes: float) -> None:
        self._folder, self._template, self._most_bytes = folder, template, megabytes * 2**20
        self._number, self._rows = 0, 0
        self._open = ExitStack()

    def begin_episode(self, rows: int) -> dict[str, int]:
        """The indices of the file to which an episode of that many rows will go."""
        if self._rows and not self._has_room(rows):
            self.finish()
            self._number, self._rows = self._number + 1, 0
        return self._indices

    def finish(self) -> None:
        """Completes the current file."""
        self._flush()
        self._open.close()

    def close(self) -> None:
        self._open.close()

    @property
    def _indices(self) -> dict[str, int]:
        chunk, file = divmod(self._number, FILES_A_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _new_path(self) -> Path:
        path = self._folder / self._template.replace(NUMBERED, NUMBERED.format(**self._indices))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _has_room(self, rows: int) -> bool:
        raise NotImplementedError

    def _flush(self) -> None:
        raise NotImplementedError


class Tables(_NumberedFiles):
    """Parquet files. A column is an array of numbers, or of objects: images' bytes, or lists."""

    def __init__(
        self, folder: Path, template: str, megabytes: float, has_fixed_lists: bool = True
    ) -> None:
        super().__init__(folder, template, megabytes)
        self._has_fixed_lists = has_fixed_lists
        self._waiting: list[Mapping[str, np.ndarray]] = []
        self._waiting_bytes = self._written_rows = self._written_bytes = 0

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        if not self._rows:
            self._written_rows = self._written_bytes = 0
        self._waiting.append(columns)
        self._rows += len(columns["episode_index"])
        for rows in columns.values():
            self._waiting_bytes += sum(map(len, rows)) if rows.dtype.hasobject else rows.nbytes
        if (
            self._waiting_bytes + _ARRAY_BYTES * len(columns) * len(self._waiting)
            > _ROW_GROUP_BYTES
        ):
            self._flush()

    def _has_room(self, rows: int) -> bool:
        size = self._written_bytes + self._waiting_bytes
        return size / self._rows * (self._rows + rows) < self._most_bytes

    def _flush(self) -> None:
        if not self._waiting:
            return
        arrow, waiting, self._waiting = require_pyarrow(), self._waiting, []
        columns = {key: np.concatenate([part[key] for part in waiting]) for key in waiting[0]}
        table = arrow.table({key: self._as_arrow(arrow, rows) for key, rows in columns.items()})
        if not self._written_rows:
            images = {f.name: {"_type": "Image"} for f in table.schema if f.type == _image(arrow)}
            types = {"huggingface": json.dumps({"info": {"features": images}})}
            # Python opens the file, since Arrow takes some paths for addresses.
            self._file = self._open.enter_context(self._new_path().open("xb"))
            writer = require_pyarrow("pyarrow.parquet").ParquetWriter
            schema = table.schema.with_metadata(types if images else {})
            self._writer = self._open.enter_context(
                writer(self._file, schema, use_dictionary=False)
            )
        groups = max(1, self._waiting_bytes // _ROW_GROUP_BYTES)
        self._writer.write_table(table, -(-len(table) // groups))
        self._written_rows, self._written_bytes = self._rows, self._file.tell()
        self._waiting_bytes = 0

    def _as_arrow(self, arrow: Any, rows: np.ndarray) -> Any:
        if rows.dtype.hasobject and isinstance(rows[0], bytes):
            return arrow.array([{"bytes": image} for image in rows], _image(arrow))
        array = arrow.array(rows.reshape(-1))
        if self._has_fixed_lists and rows.ndim == 2:
            return arrow.FixedSizeListArray.from_arrays(array, rows.shape[1])
        for size in reversed(rows.shape[1:]):
            array = arrow.ListArray.from_arrays(np.arange(0, len(array) + 1, size), array)
        return array


def _image(arrow: Any) -> Any:
    return arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})


def require_pillow() -> Any:
    return require("PIL.Image", extra="images", purpose="writing images")


def encoded(picture: np.ndarray) -> bytes:
    """An RGB picture as PNG, or one channel of depths as TIFF."""
    data, is_depth = io.BytesIO(), picture.shape[-1] == 1
    image = require_pillow().fromarray(
        np.ascontiguousarray(picture[..., 0] if is_depth else picture)
    )
    if is_depth:
        image.save(data, "tiff", compression="tiff_adobe_deflate")
    else:
        image.save(data, "png", compress_level=1)  # as LeRobot; higher levels take far longer
    return data.getvalue()


class Videos(_NumberedFiles):
    """One camera's videos: in LeRobot's default encoding, or H.264 where that cannot be used."""

    def __init__(self, folder: Path, template: str, size: tuple[int, ...], fps: Fraction) -> None:
        super().__init__(folder, template, VIDEO_MEGABYTES)
        self._av = require("av", extra="video", purpose="writing videos")
        self._size, self._fps = size, fps
        self._options: Fields
        if all(side >= 64 and side % 2 == 0 for side in size) and 1 <= fps <= 240:
            os.environ.setdefault("SVT_LOG", "0")  # or it prints its settings for every file
            self._codec, self._encoder, self._pix_fmt = "av1", "libsvtav1", "yuv420p"
            self._options = {"g": _KEY_FRAME_INTERVAL, "crf": 30, "preset": 12}
        else:
            self._codec, self._encoder, self._pix_fmt = "h264", "libx264", "yuv444p"
            self._options = {"g": _KEY_FRAME_INTERVAL, "crf": 18, "preset": "veryfast"}

    @property
    def info(self) -> Fields:
        """How the videos are encoded, for info.json."""
        settings = {
            **{"height": self._size[0], "width": self._size[1], "channels": 3},
            **{"codec": self._codec, "pix_fmt": self._pix_fmt, "fps": round(self._fps)},
            **self._options,
        }
        named = {f"video.{name}": value for name, value in settings.items()}
        return {**named, "has_audio": False, "is_depth_map": False}

    def begin_episode(self, rows: int) -> Fields:
        indices = super().begin_episode(rows)
        start, stop = (float(frames / self._fps) for frames in (self._rows, self._rows + rows))
        return {**indices, "from_timestamp": start, "to_timestamp": stop}

    def add(self, pictures: np.ndarray) -> None:
        if not self._rows:
            self._begin_file()
        for picture in pictures:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, self._rows = self._rows, self._rows + 1
            self._mux(frame)

    def _begin_file(self) -> None:
        file = self._open.enter_context(self._new_path().open("xb"))
        self._container = self._open.enter_context(self._av.open(file, "w", format="mp4"))
        options = {name: str(value) for name, value in self._options.items()}
        if self._codec == "av1":  # with key frames so close, holding more frames only takes memory
            options["svtav1-params"] = "lookahead=0:hierarchical-levels=2"
        self._stream = self._container.add_stream(self._encoder, self._fps, options)
        self._stream.height, self._stream.width = self._size
        self._stream.pix_fmt = self._pix_fmt
        with keeping_priority():
            self._container.start_encoding()
        self._packets = self._bytes = 0

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            self._packets, self._bytes = self._packets + 1, self._bytes + packet.size
            self._container.mux(packet)

    def _has_room(self, rows: int) -> bool:
        frames = self._rows + rows
        size = self._bytes / max(1, self._packets) * frames  # the encoder is some frames behind
        return size < self._most_bytes and frames / self._fps <= _MOST_SECONDS

    def _flush(self) -> None:
        self._mux(None)
