"""Experience replay for agents that learn from demonstrations, offline data and experience.

Everything public is imported from here; modules with a leading underscore may change freely.
"""

from replaybank import _moved
from replaybank._batch import Batch
from replaybank._checkpoint.checkpoint import restore, save
from replaybank._errors import (
    FileAccessError,
    FormatError,
    InputError,
    InputTypeError,
    MissingExtraError,
    MissingFileError,
    NothingToSampleError,
    OutOfMemoryError,
    RateLimitTimeoutError,
    ReplayError,
    ReplayWarning,
    ShutdownError,
    UnknownIdError,
)
from replaybank._formats.load import load
from replaybank._formats.writers.export import export
from replaybank._recipes import dqfd, sqil
from replaybank._recording.record import record
from replaybank._returns import advantages, returns
from replaybank._sampling.filters import Has
from replaybank._sampling.hindsight import Hindsight, add_hindsight
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._sampling.selectors import Earliest, Initial, Prioritized, Recent, Uniform, Weighted
from replaybank._sampling.timesteps import Timesteps
from replaybank._sampling.views import Episode, Sequence, Transition
from replaybank._store.buffer import Buffer
from replaybank._store.rate_limit import RateLimit
from replaybank._store.stats import Stats

__version__ = "0.1.0"

_moved.keep_old_paths()

__all__ = [
    "Batch",
    "Buffer",
    "Earliest",
    "Episode",
    "FileAccessError",
    "FormatError",
    "Has",
    "Hindsight",
    "Initial",
    "InputError",
    "InputTypeError",
    "MissingExtraError",
    "MissingFileError",
    "Mix",
    "NothingToSampleError",
    "OutOfMemoryError",
    "Prioritized",
    "RateLimit",
    "RateLimitTimeoutError",
    "Recent",
    "ReplayError",
    "ReplayWarning",
    "Sampler",
    "Sequence",
    "ShutdownError",
    "Stats",
    "Timesteps",
    "Transition",
    "Uniform",
    "UnknownIdError",
    "Weighted",
    "add_hindsight",
    "advantages",
    "dqfd",
    "export",
    "load",
    "record",
    "restore",
    "returns",
    "save",
    "sqil",
]
