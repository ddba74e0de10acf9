"""The index of an MP4 video: where each packet lies, when it is shown, and how it is decoded.

FFmpeg's demuxer gives a packet's time only by reading the packet, and a dataset has tens of
gigabytes of them. So the tables of a plain file are read here, and the demuxer indexes the others:
fragmented files, and those that edit lists trim.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames.sources import MOST_PIXELS
from replaybank._optional import require
from replaybank._system import pread

_MOST_TABLE_BYTES, _MOST_CODECS = 256 << 20, 256
_MOST_DELAY = 15
# Unless it is told to "explode", a decoder conceals damage with parts of other frames.
_CHECKS = {
    "h264": {},  # it flags such frames, and would explode at the sound key frames of open groups
    "libdav1d": {"strict": "strict"},  # checks each tile's end, as AV1's reference decoder does
}
_EXTRADATA_BOXES = (b"avcC", b"hvcC", b"av1C")
_DESCRIPTION_BYTES = 78  # of a video's sample description, before the boxes in it
_codecs: dict[bytes, "Codec"] = {}  # by sample description, which a dataset's files mostly share


def pyav() -> Any:
    return require("av", extra="video", purpose="decoding videos")


@dataclass(frozen=True)
class Codec:
    """The settings of a decoder."""

    name: str
    extradata: bytes | None
    size: tuple[int, int]
    pix_fmt: str | None
    colours: tuple[int, int]  # for frames that do not state their own
    bits: int  # of a stored pixel

    def open(self, delay: int) -> Any:
        """A decoder that holds back `delay` frames to put them in order."""
        context = pyav().CodecContext.create(self.name, "r")
        context.extradata, context.thread_count = self.extradata, 1
        (context.width, context.height), context.bits_per_coded_sample = self.size, self.bits
        if self.pix_fmt:
            context.pix_fmt = self.pix_fmt
        context.colorspace, context.color_range = self.colours
        context.options = {"has_b_frames": str(delay), "max_pixels": str(MOST_PIXELS)}
        context.options |= _CHECKS.get(self.name, {"err_detect": "crccheck+explode"})
        return context

    def restart(self, context: Any) -> None:
        context.flush_buffers()
        context.colorspace, context.color_range = self.colours


class Packets(NamedTuple):
    """A video's packets, in the order of decoding."""

    offsets: np.ndarray
    sizes: np.ndarray
    seconds: np.ndarray
    keys: np.ndarray  # the packets that are key frames
    shown: np.ndarray | None  # false for those that an edit list hides
    codecs: dict[int, Codec]  # by the first packet that each decodes


class Index:
    """A video's frames, numbered as a sequential decode gives them, and the packets behind them.

    Decoding from packet `keys[k]` gives the frames from `firsts[k]` on.
    """

    def __init__(self, packets: Packets, file_bytes: int) -> None:
        self.offsets, self.sizes = packets.offsets, packets.sizes.astype(np.uint32)
        self._codecs, self.file_bytes = packets.codecs, file_bytes
        order = np.argsort(packets.seconds, kind="stable")
        order = order if packets.shown is None else order[packets.shown[order]]
        if not len(order):
            raise FormatError("the video has no frames; fetch it again")
        self.seconds = packets.seconds[order]
        self.numbers = np.full(len(self.sizes), -1, np.int32)  # of each packet's frame
        self.numbers[order] = np.arange(len(order), dtype=np.int32)
        stored = np.flatnonzero(self.numbers >= 0)
        self.delay = min(int((order - stored).max()), _MOST_DELAY)

        later = packets.keys[packets.keys > 0]
        firsts = self.numbers[later]
        if packets.shown is not None:  # a hidden key frame has no number of its own
            firsts = np.maximum(
                np.searchsorted(self.seconds, packets.seconds[later]),
                np.maximum.accumulate(self.numbers)[later - 1] + 1,
            )
        self.keys = np.concatenate([[0], later])
        self.firsts = np.maximum.accumulate(np.concatenate([[0], firsts]))

        gaps = np.sort(np.diff(self.seconds[:256]))
        self.period = float(gaps[len(gaps) // 2]) if len(gaps) else 0.0
        arrays = (self.offsets, self.sizes, self.seconds, self.numbers, self.keys, self.firsts)
        self.nbytes = 2000 + sum(array.nbytes for array in arrays)

    def key_of(self, frames: Any) -> Any:
        """The last key from which each frame can be decoded."""
        return self.firsts.searchsorted(frames, "right") - 1

    def codec_at(self, packet: int) -> Codec:
        return self._codecs[max(first for first in self._codecs if first <= packet)]


def read_index(path: str) -> Index:
    with open(path, "rb") as file:
        if not (start := file.read(23)):
            raise FormatError("the file is empty; fetch it again")
        if start == b"version https://git-lfs":
            raise FormatError("it is a Git LFS pointer and not the video; run git lfs pull")
        if start.startswith((b"\x1a\x45\xdf\xa3", b"RIFF")):
            raise FormatError("it is MKV, WebM or AVI, but only MP4 and MOV are read; convert it")
        try:
            packets = from_tables(file)
        except FormatError:
            raise
        except (LookupError, ValueError, struct.error):
            packets = None
        return Index(packets or from_demuxer(file), os.fstat(file.fileno()).st_size)


def from_demuxer(file: BinaryIO) -> Packets:
    with _opened(file) as stream:
        rows: list[tuple[int, int, int, bool, bool]] = []
        codecs = {0: _codec_of(stream)}
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise FormatError("the video is cut off; fetch it again")
            if packet.pts is not None:
                rows.append(
                    (packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard)
                )
        offsets, sizes, times, keys, hidden = np.array(rows, np.int64).reshape(-1, 5).T
        seconds = times * float(stream.time_base)
    return Packets(offsets.copy(), sizes, seconds, np.flatnonzero(keys), hidden == 0, codecs)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    av = pyav()
    # Before 19, which dropped the option, PyAV refuses a title that is not UTF-8.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
    with av.open(file, format="mp4", **lenient) as container:
        streams = container.streams.video
        if not streams or streams[0].codec_context is None:
            raise FormatError("it has no video in a codec that FFmpeg can decode")
        yield streams[0]


def _codec_of(stream: Any) -> Codec:
    context = stream.codec_context
    size, colours = (context.width, context.height), (context.colorspace, context.color_range)
    bits = context.bits_per_coded_sample
    return Codec(context.name, context.extradata, size, context.pix_fmt, colours, bits)


def from_tables(file: BinaryIO) -> Packets | None:
    """The packets of a plain file (ISO 14496-12). For another it gives None, or raises."""
    movie = _boxes(_movie_box(file.fileno()))
    for track in (dict(_boxes(box)) for kind, box in movie if kind == b"trak"):
        if (media := dict(_boxes(track[b"mdia"])))[b"hdlr"][8:12].tobytes() == b"vide":
            break
    else:
        return None
    tables = dict(_boxes(dict(_boxes(media[b"minf"]))[b"stbl"]))
    descriptions = _boxes(tables[b"stsd"][8:])
    same_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if b"mvex" in dict(movie) or count > os.fstat(file.fileno()).st_size:
        return None

    sizes = np.full(count, same_size) if same_size else _table(tables[b"stsz"][4:])[:, 0]
    durations = _runs(_table(tables[b"stts"], 2), count)
    times = np.cumsum(durations) - durations
    if b"ctts" in tables:
        times += _runs(_table(tables[b"ctts"], 2, ">i4"), count)
    seconds = times / _timescale(media[b"mdhd"])
    if b"edts" in track:
        edits = dict(_boxes(track[b"edts"]))[b"elst"]
        if (delay := _delay(edits, seconds, dict(movie)[b"mvhd"], media[b"mdhd"])) is None:
            if len(descriptions) > 1:
                raise FormatError("the video is both trimmed and joined; encode it again")
            return None
        seconds += delay - seconds.min()
    keys = _table(tables[b"stss"])[:, 0] - 1 if b"stss" in tables else np.arange(count)
    if keys[0] < 0 or keys[-1] >= count or (keys[1:] <= keys[:-1]).any():
        return None
    offsets, described_by = _chunked(tables, sizes)
    codecs = [_described_codec(file, *descriptions[0])]
    for _, description in descriptions[1:]:  # of videos that were joined without encoding
        boxes = dict(_boxes(description[_DESCRIPTION_BYTES:]))
        (extradata,) = (bytes(boxes[name]) for name in _EXTRADATA_BOXES if name in boxes)
        codecs.append(replace(codecs[0], extradata=extradata))
    changes = {first: codecs[number - 1] for first, number in described_by.items()}
    return Packets(offsets, sizes, seconds, keys, None, changes)


def _movie_box(descriptor: int) -> memoryview:
    at = 0
    while True:
        kind, start, size = _header(pread(descriptor, 16, at), 0)
        if kind == b"moov" and size <= _MOST_TABLE_BYTES:
            return memoryview(pread(descriptor, size - start, at + start))
        at += size


def _header(data: bytes | memoryview, at: int) -> tuple[bytes, int, int]:
    """A box's kind, the size of its header, and its whole size."""
    (size, kind), start = struct.unpack_from(">I4s", data, at), 8
    if size == 1:
        (size,), start = struct.unpack_from(">Q", data, at + 8), 16
    if not start <= size < 1 << 60:
        raise ValueError("a box has an impossible size")
    return kind, start, size


def _boxes(data: memoryview) -> list[tuple[bytes, memoryview]]:
    boxes, at = [], 0
    while at + 8 <= len(data):
        kind, start, size = _header(data, at)
        boxes.append((kind, data[at + start : at + size]))
        at += size
    return boxes


def _table(box: memoryview, columns: int = 1, dtype: str = ">u4") -> np.ndarray:
    (rows,) = struct.unpack_from(">I", box, 4)
    return np.frombuffer(box, dtype, rows * columns, 8).astype(np.int64).reshape(rows, columns)


def _runs(table: np.ndarray, count: int) -> np.ndarray:
    return _expanded(table[:, 0], table[:, 1], count)


def _expanded(repeats: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    if repeats.sum() != count:
        raise ValueError("the tables disagree")
    return np.repeat(values, repeats)


def _timescale(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0]) or 1


def _delay(
    edits: memoryview, seconds: np.ndarray, movie: memoryview, media: memoryview
) -> float | None:
    """When an edit list shows the first frame, or None unless it shows each frame once."""
    *pauses, (duration, start, _) = struct.iter_unpack(">Qqi" if edits[0] else ">Iii", edits[8:])
    start, duration = start / _timescale(media), duration / _timescale(movie)
    if any(pause[1] != -1 for pause in pauses) or not 0 <= start <= seconds.min():
        return None
    if seconds.max() >= start + duration - 1 / _timescale(media):
        return None
    return float(sum(pause[0] for pause in pauses) / _timescale(movie))


def _chunked(
    tables: dict[bytes, memoryview], sizes: np.ndarray
) -> tuple[np.ndarray, dict[int, int]]:
    """Each packet's offset, and the packets from which each sample description holds.

    Packets lie end to end in chunks. The chunks of a run have as many each, and one description.
    """
    chunks = _table(tables[b"co64"], 1, ">u8") if b"co64" in tables else _table(tables[b"stco"])
    run_starts, run_packets, descriptions = _table(tables[b"stsc"], 3).T
    run_lengths = np.concatenate([run_starts[1:], [len(chunks) + 1]]) - run_starts
    packets = _expanded(run_lengths, run_packets, len(chunks))
    before = np.cumsum(sizes) - sizes
    firsts = np.cumsum(packets) - packets
    offsets = before + _expanded(packets, chunks[:, 0] - before[firsts], len(sizes))
    changes = [0, *np.flatnonzero(descriptions[1:] != descriptions[:-1]) + 1]
    return offsets, {int(firsts[run_starts[run] - 1]): int(descriptions[run]) for run in changes}


def _described_codec(file: BinaryIO, kind: bytes, description: memoryview) -> Codec:
    """FFmpeg's reading of a sample description. It decodes frames for that, so it is asked once."""
    boxes = _boxes(description[_DESCRIPTION_BYTES:])
    settings = (box for name, box in boxes if name != b"btrt")  # the bit rate is each file's own
    key = b"".join([kind, description[:_DESCRIPTION_BYTES], *settings])
    if (codec := _codecs.get(key)) is None:
        with _opened(file) as stream:
            codec = _codec_of(stream)
        if len(_codecs) >= _MOST_CODECS:
            _codecs.clear()
        _codecs[key] = codec
    return codec
