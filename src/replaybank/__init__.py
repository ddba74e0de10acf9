"""Experience replay for agents that learn from demonstrations, offline data and experience.

Everything public is imported from here; modules with a leading underscore may change freely.
"""

from replaybank._batch import Batch
from replaybank._errors import (
    FileAccessError,
    FormatError,
    InputError,
    InputTypeError,
    MissingExtraError,
    MissingFileError,
    NothingToSampleError,
    OutOfMemoryError,
    ReplayError,
    ReplayWarning,
    UnknownIdError,
)
from replaybank._formats.load import load
from replaybank._recipes import dqfd, sqil
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._sampling.selectors import Prioritized, Uniform
from replaybank._sampling.views import Transition
from replaybank._store.buffer import Buffer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Buffer",
    "FileAccessError",
    "FormatError",
    "InputError",
    "InputTypeError",
    "MissingExtraError",
    "MissingFileError",
    "Mix",
    "NothingToSampleError",
    "OutOfMemoryError",
    "Prioritized",
    "ReplayError",
    "ReplayWarning",
    "Sampler",
    "Transition",
    "Uniform",
    "UnknownIdError",
    "dqfd",
    "load",
    "sqil",
]
