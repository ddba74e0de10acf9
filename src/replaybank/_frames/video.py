"""An episode's clip of a video, and which of its frames each row shows."""

import bisect
import copy
import os
import weakref
from collections.abc import Generator, Mapping
from typing import TypeAlias

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames.decoders import POOL
from replaybank._frames.mp4 import Index
from replaybank._frames.pixels import Depth
from replaybank._frames.sources import File, Size, digest, explained, frame_name
from replaybank._system import BINARY

Span: TypeAlias = tuple[float | None, float | None]  # seconds in the video; None is its own end

_ROUNDING = 1e-3  # seconds by which stored times may be off
_MOST_PERIODS_OFF = 1.5  # a recorder that drops a frame or two leaves rows this far from any
_MOST_SECONDS_OFF = 0.1  # however slowly the rows come
_TIMES: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


class VideoFile:
    """A video, and the span of it that the metadata gives to each episode."""

    __slots__ = ("_spans", "_starts", "depth", "file")

    def __init__(
        self, file: File, spans: Mapping[int | str, Span], depth: Depth | bool = False
    ) -> None:
        self.file, self.depth, self._spans = file, depth, dict(spans)
        self._starts = sorted(start or 0.0 for start, _ in spans.values())

    def clip(self, episode: int | str, times: np.ndarray) -> "Clip":
        """The episode's frames, for rows at these seconds from its start."""
        start, stop = self._spans[episode]
        start = start or 0.0
        later = bisect.bisect_right(self._starts, start + _ROUNDING)
        following = self._starts[later] if later < len(self._starts) else np.inf
        stop = min(stop, following) if stop and stop > start else following
        return Clip(self, episode, times, (self._starts[0], start, stop, following))

    def overlaps(self) -> list[tuple[int | str, int | str]]:
        """Pairs of episodes that claim the same frames."""
        pairs: list[tuple[int | str, int | str]] = []
        holder, held_until = None, -np.inf
        for episode, (start, stop) in sorted(self._spans.items(), key=lambda e: e[1][0] or 0.0):
            start = start or 0.0
            if holder is not None and start < held_until - _ROUNDING:
                pairs.append((holder, episode))
            if (until := max(stop or 0.0, start + 2 * _ROUNDING)) > held_until:
                holder, held_until = episode, until
        return pairs


class Clip:
    """One episode's frames in a video. The video is not opened until they are needed.

    If its span has as many frames as the episode has rows, frame i goes with row i. Otherwise a
    row shows the span's nearest frame in time, and has none if that is far.
    """

    __slots__ = ("_blends", "_depth", "_digest", "_span", "_times", "episode", "file", "length")
    library = "av"

    def __init__(
        self,
        video: VideoFile,
        episode: int | str,
        times: np.ndarray,
        span: tuple[float, ...],  # the first episode's start, its own span, and the next's start
    ) -> None:
        self.file, self.episode, self.length = video.file, episode, len(times)
        self._depth, self._span, self._blends = video.depth, tuple(map(float, span)), True
        times = np.array(times, np.float64).reshape(self.length)
        self._digest = digest(times.tobytes())
        self._times = _TIMES.setdefault(self._digest, times)  # most episodes' are the same

    def settings(self) -> str:
        return f"{self._span} {self._digest} {self._depth} {self._blends}"

    def unblended(self) -> "Clip":
        """The same frames, resized by the nearest pixel."""
        clip = copy.copy(self)
        clip._blends = False
        return clip

    def groups(self, rows: list[int]) -> list[list[int]]:
        """The rows of each group of pictures that these rows are in."""
        index = POOL.index_of(self.file)
        keys = index.key_of(self._frames(index))
        return [(keys == key).nonzero()[0].tolist() for key in dict.fromkeys(keys[rows].tolist())]

    def decode(self, rows: list[int], size: Size | None) -> Generator[np.ndarray, None, None]:
        index = POOL.index_of(self.file)
        numbers = self._frames(index)[rows].tolist()
        if numbers[0] < 0:
            raise FormatError(self._lack(index, rows[0]))
        decoder, last = POOL.take(index, numbers[0]), None
        descriptor = os.open(self.file.path, os.O_RDONLY | BINARY)
        try:
            for number in numbers:
                if number != last:
                    frame, last = decoder.frame(index, descriptor, number), number
                    pixels = decoder.converter.pixels(frame, size, self._depth, self._blends)
                yield pixels
        finally:
            os.close(descriptor)
        POOL.give_back(decoder)  # not after an error or an interrupt

    def fault(self) -> str | None:
        """Why some row has no frame, as far as the video's index shows, or None."""
        row = 0
        try:
            index = POOL.index_of(self.file)
            frames = self._frames(index)
            lost = index.numbers[index.offsets + index.sizes > index.file_bytes]
            if (lacking := np.flatnonzero((frames < 0) | np.isin(frames, lost))).size:
                row = int(lacking[0])
                cut_off = "the video is cut off there; fetch it again"
                raise FormatError(self._lack(index, row) if frames[row] < 0 else cut_off)
        except Exception as error:
            return str(explained(frame_name(self, row), error))
        return None

    def _frames(self, index: Index) -> np.ndarray:
        """Each row's frame number, or -1."""
        first, stop, origin = self._own_frames(index)
        if stop - first == self.length:
            return np.arange(first, stop)
        if stop == first or not self.length:
            return np.full(self.length, -1)
        seconds, times, period = index.seconds[first:stop] - origin, self._times, index.period
        counts_from_the_file = origin > period and abs(times[0] - origin) < _ROUNDING
        if counts_from_the_file or np.inf > times[0] > seconds[-1] + period:  # or from 1970
            times = times - times[0]
        middles = (seconds[1:] + seconds[:-1]) / 2 + min(_ROUNDING, period / 16)  # ties go back
        nearest = middles.searchsorted(times)
        steps = np.sort(np.diff(times[np.isfinite(times)]))
        if np.count_nonzero(steps) < steps.size / 2:
            raise FormatError(f"its timestamps do not advance, and there are {self._counts(index)}")
        half_a_row = min(steps[len(steps) // 2] / 2, _MOST_SECONDS_OFF) if steps.size else 0.0
        half_a_row = max(half_a_row, _ROUNDING)
        is_near = np.abs(seconds[nearest] - times) <= max(_MOST_PERIODS_OFF * period, half_a_row)
        is_near &= times <= seconds[-1] + max(period - _ROUNDING, half_a_row)
        return np.where(is_near, first + nearest, -1)

    def _own_frames(self, index: Index) -> tuple[int, int, float]:
        """The range of frames in the span, and the second in the video at which it starts."""
        earliest, start, stop, following = self._span
        slack = max(index.period / 2, _ROUNDING)
        # Spans count from the first frame, unless they all lie after it on the video's own clock.
        zero = index.seconds[0] if earliest == 0 or earliest < index.seconds[0] - slack else 0.0
        first, last = index.seconds.searchsorted([zero + start - slack, zero + stop - slack])
        if last - first == self.length - 1 and last < len(index.seconds):
            # Some writers end a span at its last frame's time, and not after it.
            last += index.seconds[last] < zero + min(stop + slack, following - slack)
        return int(first), int(last), zero + start

    def _lack(self, index: Index, row: int) -> str:
        return f"the video has no frame at {self._times[row]:.3f} s, and {self._counts(index)}"

    def _counts(self, index: Index) -> str:
        first, stop, _ = self._own_frames(index)
        return (
            f"{stop - first:,} frames for the episode's {self.length:,} rows; leave the episode "
            "out with episodes=, or the camera with fields="
        )
