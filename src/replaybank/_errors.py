"""The errors and the warning. Each error also derives from the built-in that fits."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ReplayError(Exception):
    """The base of every error that replaybank raises."""


class InputError(ReplayError, ValueError):
    """An argument or a written value does not fit. Nothing was changed."""


class InputTypeError(InputError, TypeError):
    """An argument is the wrong kind of object."""


class UnknownIdError(InputError, LookupError):
    """A step id was never given out, or its step is no longer held."""


class NothingToSampleError(ReplayError, ValueError):
    """No step is eligible for the draw."""


class ShutdownError(ReplayError, RuntimeError):
    """The buffer has been shut down, and takes no more steps or draws."""


class RateLimitTimeoutError(ReplayError, TimeoutError):
    """A call waited for the other side of a rate limit in vain. Nothing was changed."""


class FormatError(ReplayError, ValueError):
    """A file or a dict of arrays is damaged, foreign or ambiguous."""


class FileAccessError(ReplayError, OSError):
    """A file could not be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A path does not exist."""


class MissingExtraError(ReplayError, ImportError):
    """An optional package is not installed."""


class OutOfMemoryError(ReplayError, MemoryError):
    """The steps, or a batch of them, do not fit in the machine."""


class ReplayWarning(UserWarning):
    """The data was taken, but something about it looks wrong or had to be assumed."""


def out_of_memory(error: MemoryError, advice: str) -> MemoryError:
    """NumPy's or Python's error as ours."""
    if isinstance(error, OutOfMemoryError):
        return error
    return OutOfMemoryError(f"there is not enough memory ({str(error) or 'refused'}); {advice}")


def memory_advice(advice: str) -> Callable[[_Function], _Function]:
    """A decorator that turns any MemoryError into an OutOfMemoryError with this advice."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except MemoryError as error:
                raise out_of_memory(error, advice) from None

        return cast(_Function, call)

    return decorate


_NOT_THE_CALLER = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line however deep in the package this is."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ReplayWarning, stacklevel=level)
