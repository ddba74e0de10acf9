"""Lazy arrays that outlive their open file, so that a dataset can have thousands of files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Encoded, Text, runs_of, shape_of
from replaybank._formats.containers.npz import rows_in_place
from replaybank._frames import File, ImageRows, Source
from replaybank._nested import Nested

Keys: TypeAlias = tuple[str, ...]
_MOST_OPEN = 48


class Origin(NamedTuple):
    """Where some arrays came from."""

    name: str  # for messages
    reopen: Callable[[ExitStack, Keys], Any]  # gives the member at these keys again
    numpy_file: Path | None = None  # if they are the members of an .npz or .npy


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Says in which of a dataset's files an error arose, and how to do without it."""
    try:
        yield
    except FormatError as error:
        raise FormatError(
            f"in {name}, {error}, or leave it out with episodes="
        ) from error.__cause__


class Reopener:
    """Opens arrays again as they are read, a few at a time, and closes the last with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._open: dict[_Detached, tuple[ExitStack, Any]] = {}  # the oldest first
        stack.callback(lambda: list(map(self.close, list(self._open))))

    def detached(self, member: Nested, origin: Origin, keys: Keys = ()) -> Nested:
        """The same arrays, which can be read after their file is closed."""
        if isinstance(member, dict):
            return {key: self.detached(part, origin, (*keys, key)) for key, part in member.items()}
        if isinstance(member, Text) and member.rows.shape == (1,):
            return replace(member, rows=member.rows[:])
        if isinstance(member, Text | Encoded):
            return replace(member, rows=self.detached(member.rows, origin, keys))
        if not shape_of(member) or (isinstance(member, np.ndarray) and not origin.numpy_file):
            return member
        runs = list(runs_of(member, 0, member.shape[0]))
        has_frames = origin.numpy_file or (len(runs) == 1 and hasattr(runs[0].array, "frames"))
        return (_DetachedFrames if has_frames else _Detached)(self, origin, keys, member)

    def opened(self, array: "_Detached") -> Any:
        if array not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self.close(next(iter(self._open)))
            with ExitStack() as stack:
                member = array.origin.reopen(stack, array.keys)
                member = getattr(member, "rows", member)
                if shape_of(member) != array.shape or member.dtype != array.dtype:
                    raise FormatError("the file changed while it was being read; load it again")
                self._open[array] = stack.pop_all(), member
        return self._open[array][1]

    def close(self, array: "_Detached") -> None:
        if array in self._open:
            self._open.pop(array)[0].close()


class _Detached:
    __slots__ = ("_reopener", "dtype", "keys", "origin", "shape")

    def __init__(self, reopener: Reopener, origin: Origin, keys: Keys, like: Any) -> None:
        self._reopener, self.origin, self.keys = reopener, origin, keys
        self.shape: tuple[int, ...] = like.shape
        self.dtype: np.dtype[Any] = like.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        with blaming(self.origin.name):
            values: np.ndarray = self._reopener.opened(self)[rows]
        if rows.indices(self.shape[0])[1] == self.shape[0]:
            self.release()
        return values

    def release(self) -> None:
        self._reopener.close(self)


class _DetachedFrames(_Detached):
    __slots__ = ()

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        with blaming(self.origin.name):
            if path := self.origin.numpy_file:
                member = "/".join(self.keys)
                read, chunk = rows_in_place(path, member)
                style = {"member": member, "chunk": chunk, "encoded": False, "depth": depth}
                return ImageRows(File(path), episode, read, start, stop, **style), slice(None)
            (run,) = runs_of(self._reopener.opened(self), start, stop)
            found: tuple[Source, slice] = run.array.frames(episode, run.start, run.stop, depth)
        self.release()
        return found
