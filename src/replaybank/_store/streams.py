"""Stream names, and the integer codes under which the ring knows them."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import InputError, InputTypeError
from replaybank._native import LOWEST_INT_STREAM

Stream: TypeAlias = int | str

_FEWEST_TO_PRUNE = 1024


def as_stream(name: Any) -> Stream:
    """A caller's name for a stream, as a plain int or str."""
    if isinstance(name, str):
        return name if type(name) is str else "".join(name)  # plain, even from NumPy or an enum
    try:
        number = operator.index(name)
    except TypeError:
        raise InputTypeError(f"a stream is named by an int or a string, not {name!r}") from None
    if not LOWEST_INT_STREAM <= number < 2**63:
        raise InputError(f"stream {number} is out of range; name it with a string")
    return number


class StreamNames:
    """The code of each stream: an int is its own, and strings get lower ones. It needs the lock."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}  # the ring reads this very dict
        self._names: dict[int, str] = {}
        self._next_code = LOWEST_INT_STREAM - 1
        self._prune_at = _FEWEST_TO_PRUNE
        self.new_recorder_number = itertools.count().__next__

    def code(self, stream: Stream) -> int | None:
        return self.codes.get(stream) if isinstance(stream, str) else stream

    def register(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            if isinstance(stream, str) and stream not in self.codes:
                self._names[self._next_code] = stream
                self.codes[stream] = self._next_code
                self._next_code -= 1

    @property
    def crowded(self) -> bool:
        return len(self.codes) >= self._prune_at

    def keep_only(self, codes_in_use: Ids) -> None:
        for code in self._names.keys() - set(codes_in_use.tolist()):
            del self.codes[self._names.pop(code)]
        # Finding the codes in use reads every episode, so the next time must be as far off.
        self._prune_at = len(self.codes) + max(_FEWEST_TO_PRUNE, len(codes_in_use))

    def names(self, codes: Ids) -> np.ndarray:
        """The codes themselves if only ints were ever used, and otherwise an array of objects."""
        if self._next_code == LOWEST_INT_STREAM - 1:
            return codes
        names = [self._names.get(code, code) for code in codes.ravel().tolist()]
        return np.array(names, dtype=object).reshape(codes.shape)
