"""Decoding a video's frames by number, and this process's bounded pool of indexes and decoders."""

import os
from collections import OrderedDict, deque
from typing import Any

from replaybank._errors import FormatError
from replaybank._frames.mp4 import Codec, Index, pyav, read_index
from replaybank._frames.pixels import Converter
from replaybank._frames.sources import File, Stamp
from replaybank._process import Lock

_MOST_INDEX_BYTES = 32 << 20
_MOST_IDLE, _MOST_IDLE_PIXELS = 16, 8 * 640 * 480
_KEYS_TO_GO_BACK = (0, 1, 2, 8, 64, 512)
_DAMAGED = "the video is damaged there; fetch it again"


class Pass:
    """One run of a decoder from a key frame, which gives the frames in order and leaves none out.

    A frame is given only once every packet before its own has come out whole, since it may be
    predicted from any of them.
    """

    def __init__(self, index: Index, key: int, context: Any, may_end: bool) -> None:
        self.index, self._context, self._may_end = index, context, may_end
        self.next_number = self._first = self._expected = int(index.firsts[key])
        self._start = self._packet = int(index.keys[key])
        self._next_key, self._highest, self.is_drained = key + 1, -1, False
        self._inside: set[int] = set()
        self._held: deque[Any] = deque()

    def next_frame(self, descriptor: int) -> Any:
        """The frame numbered `next_number`, or None after the last of a closed group."""
        while not self._held or (self._inside and min(self._inside) < self._held[0].pts):
            if self.is_drained:
                if self._inside:
                    raise FormatError(_DAMAGED)
                return None
            for frame in self._feed(descriptor):
                self._receive(frame)
        self.next_number += 1
        return self._held.popleft()

    def _feed(self, descriptor: int) -> list[Any]:
        index, at = self.index, self._packet
        if self._may_end and self._next_key < len(index.keys) and at == index.keys[self._next_key]:
            # In an open group, some frames before a key frame are stored after it.
            fed_until = self._expected + len(self._inside)
            self.is_drained = self._highest + 1 == fed_until == index.firsts[self._next_key]
            self._next_key += 1
        if self.is_drained or at == len(index.sizes):
            self.is_drained = True
            return list(self._context.decode(None))

        offset, size = int(index.offsets[at]), int(index.sizes[at])
        if not 0 <= offset < offset + size <= index.file_bytes:
            raise FormatError("the video is cut off or damaged there; fetch it again")
        packet = pyav().Packet(size)
        if os.preadv(descriptor, [packet], offset) < size:
            raise FormatError("the video is cut off there; fetch it again")
        packet.pts = at  # comes out on its frame
        self._packet += 1
        if index.numbers[at] >= self._first:
            self._inside.add(at)
            self._highest = max(self._highest, int(index.numbers[at]))
        return list(self._context.decode(packet))

    def _receive(self, frame: Any) -> None:
        number = self.index.numbers[frame.pts]
        if 0 <= number < self._first:  # it needs frames from before the key frame
            return
        if frame.is_corrupt or (frame.pts == self._start and not _is_intra(frame)):
            raise FormatError(_DAMAGED)
        if number >= 0:
            if number != self._expected:
                raise FormatError(
                    "the video is damaged there, or its frames' times are out of order; fetch it "
                    "again, or encode it again"
                )
            self._expected += 1
            self._inside.discard(frame.pts)
            self._held.append(frame)


def _is_intra(frame: Any) -> bool:
    return bool(frame.key_frame or frame.pict_type == pyav().video.frame.PictureType.I)


class Decoder:
    """Gives any frame of any video, going on from the last one where it can. One thread's."""

    def __init__(self) -> None:
        self.converter = Converter()
        self.pixels = 0  # of its last frame
        self._pass: Pass | None = None
        self._context: Any = None
        self._opened_for: tuple[Index, Codec] | None = None

    def has_opened(self, index: Index) -> bool:
        return self._opened_for is not None and self._opened_for[0] is index

    def leads_to(self, index: Index, number: int) -> bool:
        """Whether going on reaches that frame as soon as starting from its key frame would."""
        last = self._pass
        if last is None or last.index is not index or last.next_number > number:
            return False
        return bool(index.firsts[index.key_of(number)] < last.next_number) or (
            last.next_number == number and not last.is_drained
        )

    def frame(self, index: Index, descriptor: int, number: int) -> Any:
        frame = self._advance(descriptor, number) if self.leads_to(index, number) else None
        frame = frame or self._from_a_key(index, descriptor, number)
        self.pixels = frame.width * frame.height
        return frame

    def _from_a_key(self, index: Index, descriptor: int, number: int) -> Any:
        """Some files mark frames as keys from which decoding cannot begin, so earlier are tried."""
        key, failure = int(index.key_of(number)), None
        for start in dict.fromkeys(max(key - back, 0) for back in _KEYS_TO_GO_BACK):
            started = self._begin(index, start, may_end=start == key)
            try:
                if frame := self._advance(descriptor, number):
                    return frame
            except (FormatError, pyav().FFmpegError) as error:
                failure = failure or error
                if started.next_number > index.firsts[start]:
                    break
        raise failure or FormatError(_DAMAGED)

    def _begin(self, index: Index, key: int, may_end: bool) -> Pass:
        wanted = index, index.codec_at(index.keys[key])
        if self._opened_for == wanted:
            self._context.flush_buffers()
        else:  # flushing would keep the parameters that another file's packets have set
            self._context, self._opened_for = wanted[1].open(index.delay), wanted
        self._pass = Pass(index, key, self._context, may_end)
        return self._pass

    def _advance(self, descriptor: int, number: int) -> Any:
        assert self._pass is not None
        while (frame := self._pass.next_frame(descriptor)) and self._pass.next_number <= number:
            pass
        return frame


class _Pool:
    """The most recently used indexes and decoders. It holds no file open, and no thread."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._indexes: OrderedDict[Stamp, Index] = OrderedDict()
        self._index_bytes = 0
        self._idle: list[Decoder] = []

    def index_of(self, file: File) -> Index:
        stamp = file.stamp()
        with self._lock.held:
            if (index := self._indexes.get(stamp)) is not None:
                self._indexes.move_to_end(stamp)
                return index
        index = read_index(file.path)
        with self._lock.held:
            if stamp in self._indexes:
                return self._indexes[stamp]
            self._indexes[stamp] = index
            self._index_bytes += index.nbytes
            while self._index_bytes > _MOST_INDEX_BYTES and len(self._indexes) > 1:
                self._index_bytes -= self._indexes.popitem(last=False)[1].nbytes
        return index

    def take(self, index: Index, number: int) -> Decoder:
        """The idle decoder that is best placed for that frame, or a new one."""
        with self._lock.held:
            opened = [decoder for decoder in reversed(self._idle) if decoder.has_opened(index)]
            best = [decoder for decoder in opened if decoder.leads_to(index, number)] or opened
            if not best and self._has_room():
                return Decoder()
            decoder = (best or self._idle)[0]
            self._idle.remove(decoder)
            return decoder

    def give_back(self, decoder: Decoder) -> None:
        with self._lock.held:
            if not self._has_room():
                del self._idle[0]
            self._idle.append(decoder)

    def _has_room(self) -> bool:
        pixels = sum(decoder.pixels for decoder in self._idle)
        return len(self._idle) < _MOST_IDLE and pixels < _MOST_IDLE_PIXELS


POOL = _Pool()
