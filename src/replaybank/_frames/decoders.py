"""Decoding a video's frames by number, and this process's bounded pool of indexes and decoders."""

import math
from collections import OrderedDict, deque
from typing import Any

from replaybank._errors import FormatError
from replaybank._frames.mp4 import Codec, Index, pyav, read_index
from replaybank._frames.pixels import Converter
from replaybank._frames.sources import File, Stamp
from replaybank._process import Lock
from replaybank._system import pread, preadv

_MOST_INDEX_BYTES = 32 << 20
_LEAST_IDLE, _MOST_IDLE, _MOST_IDLE_PIXELS = 4, 16, 6 * 1280 * 720
_FRAMES_WORTH_KEEPING = 4  # that a pass has decoded, and would have to again
_KEYS_TO_GO_BACK = (0, 1, 2, 8, 64, 512)
_HIDE_HOLES = ("h264", "hevc")
_DAMAGED = "the video is damaged there; fetch it again"


class Pass:
    """One run of a decoder from a key frame, which gives the frames in order and leaves none out.

    A frame is given only once every packet before its own has come out whole, since it may be
    predicted from any of them.
    """

    def __init__(self, index: Index, key: int, context: Any, may_end: bool) -> None:
        self.index, self._context, self._may_end = index, context, may_end
        self._codec = context.name
        self.first = self._expected = int(index.firsts[key])
        self._start = self._packet = int(index.keys[key])
        self._next_key, self._highest, self._is_drained = key + 1, -1, False
        self._inside: set[int] = set()  # the packets whose frames have yet to come out
        self._held: deque[Any] = deque()
        self.frame: Any = None  # the last that was given
        self.number = self.first - 1

    def advance(self, descriptor: int, number: int) -> Any:
        """That frame, or None if the pass ends before it, as it may where a closed group does."""
        while self.number < number:
            if self._held and self._held[0].pts < min(self._inside, default=math.inf):
                self.frame, self.number = self._held.popleft(), self.number + 1
            elif not self._is_drained:
                for frame in self._feed(descriptor):
                    self._receive(frame)
            elif self._inside:
                raise FormatError(_DAMAGED)
            else:
                return None
        return self.frame

    def _feed(self, descriptor: int) -> list[Any]:
        index, at = self.index, self._packet
        is_key = self._next_key < len(index.keys) and at == index.keys[self._next_key]
        if is_key:
            # In an open group, some frames before a key frame are stored after it.
            fed_until = self._expected + len(self._inside)
            is_whole = self._highest + 1 == fed_until == index.firsts[self._next_key]
            self._is_drained = self._may_end and is_whole
            self._next_key += 1
        if self._is_drained or at == len(index.sizes):
            self._is_drained = True
            return list(self._context.decode(None))

        offset, size = int(index.offsets[at]), int(index.sizes[at])
        if not 0 <= offset < offset + size <= index.file_bytes:
            raise FormatError("the video is cut off or damaged there; fetch it again")
        packet = pyav().Packet(size)
        if preadv(descriptor, [packet], offset) < size:
            raise FormatError("the video is cut off there; fetch it again")
        if self._codec in _HIDE_HOLES and _has_hole(pread(descriptor, size + 4, offset), size):
            raise FormatError(_DAMAGED)
        packet.pts = at  # comes out on its frame
        if is_key or at == self._start:
            packet.is_keyframe = True  # or PNG's decoder adds the picture to the last
        self._packet += 1
        if index.numbers[at] >= self.first:
            self._inside.add(at)
            self._highest = max(self._highest, int(index.numbers[at]))
        return list(self._context.decode(packet))

    def _receive(self, frame: Any) -> None:
        number = self.index.numbers[frame.pts]
        if 0 <= number < self.first:  # it needs frames from before the key frame
            return
        if frame.is_corrupt or (frame.pts == self._start and not _is_intra(frame, self._codec)):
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


def _has_hole(data: bytes, size: int) -> bool:
    """Whether zeros, as a broken download leaves, lie in the packet of `size` that `data` begins.

    H.264 and HEVC have no such runs but as padding, and their decoders make pictures of them.
    """
    return bytes(16) in data[:size].rstrip(b"\0") or data[size - 1 :] == bytes(5)


def _is_intra(frame: Any, codec: str) -> bool:
    if codec == "qtrle":  # its decoder does not say
        return True
    return bool(frame.key_frame or frame.pict_type == pyav().video.frame.PictureType.I)


class Decoder:
    """Gives any frame of any video, going on from the last one where it can. One thread's."""

    def __init__(self) -> None:
        self.converter = Converter()
        self.pixels = 0  # of its last frame
        self._pass: Pass | None = None
        self._context: Any = None
        self._codec: Codec | None = None

    def has_opened(self, index: Index) -> bool:
        return self._pass is not None and self._pass.index is index

    def is_far_in(self) -> bool:
        assert self._pass is not None
        return self._pass.number + 1 - self._pass.first >= _FRAMES_WORTH_KEEPING

    def leads_to(self, number: int, first: int) -> bool:
        """Whether it is at that frame or on the way there from `first`, its key frame."""
        assert self._pass is not None
        return first - 1 <= self._pass.number <= number

    def frame(self, index: Index, descriptor: int, number: int) -> Any:
        key, frame = int(index.key_of(number)), None
        if self.has_opened(index) and self.leads_to(number, index.firsts[key]):
            assert self._pass is not None
            frame = self._pass.advance(descriptor, number)
        frame = frame or self._from_a_key(index, descriptor, number, key)
        self.pixels = frame.width * frame.height
        return frame

    def _from_a_key(self, index: Index, descriptor: int, number: int, key: int) -> Any:
        """Some files mark frames as keys from which decoding cannot begin, so earlier are tried."""
        failure = None
        for start in dict.fromkeys(max(key - back, 0) for back in _KEYS_TO_GO_BACK):
            codec = index.codec_at(index.keys[start])
            # Flushing keeps the parameters that another file's packets have set, except in AV1.
            if codec == self._codec and (codec.name == "libdav1d" or self.has_opened(index)):
                codec.restart(self._context)
            else:
                self._context, self._codec = codec.open(index.delay), codec
            self._pass = Pass(index, start, self._context, may_end=start == key)
            try:
                if frame := self._pass.advance(descriptor, number):
                    return frame
            except (FormatError, pyav().FFmpegError) as error:
                failure = failure or error
                if self._pass.frame:  # so the key was sound
                    break
        raise failure or FormatError(_DAMAGED)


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
        first = int(index.firsts[index.key_of(number)])
        with self._lock.held:
            opened = [decoder for decoder in reversed(self._idle) if decoder.has_opened(index)]
            best = [decoder for decoder in opened if decoder.leads_to(number, first)] or opened
            best = best or [decoder for decoder in self._idle if not decoder.is_far_in()]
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
        return len(self._idle) < (_MOST_IDLE if pixels < _MOST_IDLE_PIXELS else _LEAST_IDLE)


POOL = _Pool()
