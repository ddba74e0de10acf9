"""The per-step loops. Arrays must be contiguous and of exactly the annotated type."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from replaybank._batch import Batch

_Ids: TypeAlias = NDArray[np.int64]
_Floats: TypeAlias = NDArray[np.float32]
_Doubles: TypeAlias = NDArray[np.float64]
_Flags: TypeAlias = NDArray[np.bool_]
_Pick: TypeAlias = Callable[[Random, Any], _Ids | None]
_Method = TypeVar("_Method")

HEAD_BYTES: int
ID_BITS: int
OWN_LZ4: tuple[int, int]
REFERENCE_BYTES: int
LARGEST_UNCOMPRESSED: int
LOWEST_INT_STREAM: int
MOST_SOURCES: int
USUAL_ROWS: int  # for a larger batch it is worth asking first whether it can fit
UNLIMITED: int

class Quantity(enum.Enum):
    """What a Gather can read of a step."""

    VALUE = ...
    REWARD = ...
    TIME = ...
    EPISODE = ...
    STREAM = ...
    EPISODE_START = ...
    EPISODE_LENGTH = ...
    EPISODE_LAST = ...
    RECORD = ...
    NEXT_OBS = ...
    NEXT_VALUE = ...
    TERMINATED = ...
    TRUNCATED = ...
    NEXT_KNOWN = ...

class End(enum.IntEnum):
    """How an episode stands after its last step."""

    OPEN = ...
    TRUNCATED = ...
    TERMINATED = ...
    TRUNCATED_NEXT_UNKNOWN = ...
    TERMINATED_NEXT_UNKNOWN = ...

class Declined(enum.Enum):
    """Why a write changed nothing."""

    NEEDS_CONVERTING = ...
    SEALED = ...
    SHUT_DOWN = ...
    RATE_LIMITED = ...

class Ring:
    """The steps. `with ring:` holds its recursive lock."""

    sealed: bool
    version: int
    def __init__(
        self, capacity: int, stream_codes: dict[str, int], warn: Callable[[str], None], /
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, trace: object, /) -> None: ...
    @property
    def first_id(self) -> int: ...
    @property
    def next_id(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def whole_episodes(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def history(self) -> int: ...
    @property
    def next_serial(self) -> int: ...
    def define(
        self,
        fields: list[tuple[np.ndarray, int, int, bool]],
        obs_count: int,
        obs: Any,
        action: Any,
        extras: Any,
        codec: Sequence[int],
        files: Sequence[int],
        /,
    ) -> None: ...
    def after_fork(self) -> None: ...
    def disown_if(self, flag: np.ndarray, /) -> None:
        """From now on, taking the lock raises while this one byte is set."""
    @property
    def held_here(self) -> bool: ...
    @property
    def sole_writer_since(self) -> int:
        """The id from which this thread has added every step."""
    def share(
        self,
        control: int,
        log: int,
        files: list[int],
        create: bool,
        follow: Callable[[], None],
        without_signals: Callable[[Callable[[], None]], None],
        /,
    ) -> None: ...
    def set_writer(self, writer: int, /) -> None: ...
    def draft(self) -> None: ...
    def publish(self) -> None: ...
    def count_update(self) -> None: ...
    @property
    def edition(self) -> int: ...
    @property
    def updates(self) -> int: ...
    @staticmethod
    def memory_file(name: str, /) -> int: ...
    def limit(self, samples_per_step: float, min_size: int, tolerance: float, /) -> None: ...
    def shut_down(self) -> None: ...
    def note_nothing_eligible(self) -> None: ...
    def set_refilling(self, refilling: bool, /) -> None: ...
    @property
    def closed(self) -> bool: ...
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        stream: Any,
        /,
    ) -> int | Declined: ...
    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        next_known: Any,
        streams: Any,
        /,
    ) -> _Ids | Declined: ...
    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        next_known: Any,
        stream: Any,
        limited: bool,
        /,
    ) -> _Ids | Declined: ...
    def cut(self, stream_code: int | None, /) -> None: ...
    def clear(self) -> None: ...
    def mute_warnings(self, muted: bool, /) -> bool:
        """Returns whether they were muted before."""
    def require_held(self, ids: _Ids, /) -> None: ...
    def require_issued(self, ids: _Ids, /) -> None: ...
    def overwrite(self, field: int | None, ids: _Ids, values: np.ndarray, /) -> None: ...
    def episode_table(self, only_open: bool, /) -> dict[str, _Ids]: ...
    def summarize_episodes(self) -> tuple[_Ids, _Ids, _Doubles, _Flags]:
        """The first ids, lengths, sums of rewards and terminations of the whole episodes."""
    def open_streams(self) -> _Ids: ...
    def read_tails(self, field: int, records: _Ids, out: np.ndarray, places: _Ids, /) -> None: ...
    def replay(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        next_known: Any,
        stream_codes: _Ids,
        serials: _Ids,
        times: _Ids,
        /,
    ) -> None: ...
    def reset(self) -> None: ...
    def skip_to(self, first_id: int, next_serial: int, /) -> None: ...
    def selection(
        self,
        excluded_tail: Mapping[End, int],
        needs_whole: bool,
        stride: int,
        within: int,
        newest: int,
        earliest: int,
        needs_previous: bool,
        run: int,
    ) -> Selection:
        """The steps that a Rule admits, which follows the ring."""
    def timeline(self) -> Timeline:
        """An index of each episode's steps by time, which follows the ring."""
    def follow(self, starts: _Ids, width: int, /) -> _Ids:
        """The (rows, width) ids of each start and its successors, with -1 for padding."""
    def windows(
        self, starts: _Ids, most: int, for_targets: bool, /
    ) -> tuple[_Ids, _Ids, _Floats, _Flags]:
        """The bounds, ids, rewards and stops of windows laid end to end; see windows.h."""
    def fold(self, starts: _Ids, gamma: float, most: int, /) -> tuple[_Ids, _Floats, _Floats]:
        """`windows` and `fold` in one call: each window's last id, reward and discount."""
    def walker(
        self,
        length: int,
        gamma: float | None,
        parts: list[tuple[Callable[[_Ids, _Ids], Any], int]],
        mask: str | None,
        steps: str | None,
        /,
    ) -> Walker:
        """See native/bindings/window_bindings.cpp. The parts must not refer back to it."""
    def pipeline(
        self, source: Any, rng: Any, pick: _Pick, served: _Pick, weigh: Callable[..., Any] | None, /
    ) -> Pipeline:
        """See native/bindings/pipeline.h. The arguments must not refer back to it."""
    def scan(
        self,
        first_id: int,
        count: int,
        gamma: float,
        rewards: _Floats | None,
        values: _Floats | None,
        next_values: _Floats | None,
        lam: float | None,
        chained: bool,
        included: _Flags | None,
        /,
    ) -> _Floats:
        """The returns of consecutive ids, or with `lam` their advantages."""

class Walker:
    def rows(self, starts: _Ids, unused: Random, /) -> dict[str, Any]: ...

class Gather:
    def __init__(
        self, ring: Ring, outputs: list[tuple[Quantity, int, np.ndarray]], nesting: Any, /
    ) -> None: ...
    def run(self, firsts: _Ids, lasts: _Ids, /) -> Any: ...
    def run_into(
        self, firsts: _Ids, lasts: _Ids, targets: list[tuple[np.ndarray, _Ids] | None], /
    ) -> Any: ...

def timesteps(
    timeline: Timeline, starts: _Ids, length: int, across_episodes: bool, /
) -> tuple[np.ndarray, ...]:
    """The members of the struct in native/sampling/timesteps.h, in order."""

def fold(
    bounds: _Ids, ids: _Ids, rewards: _Floats, stops: _Flags, gamma: float, most: int, /
) -> tuple[_Ids, _Floats, _Floats]: ...

class EpisodeIndex:
    """The finished episodes that are held whole, in order. It follows the ring."""

    def __init__(self, ring: Ring, /) -> None: ...
    def starts(self, positions: _Ids, /) -> _Ids: ...

class Random:
    def __init__(self, state: Sequence[int], /) -> None: ...
    @property
    def state(self) -> list[int]: ...
    def shuffle(self, ids: _Ids, /) -> None: ...
    def thin(self, ids: _Ids, share: float, /) -> _Flags: ...

class Strategy(enum.Enum):
    FUTURE = ...
    FINAL = ...
    EPISODE = ...

class Timeline:
    def preceding(self, ids: _Ids, width: int, /) -> _Ids: ...
    def goals(self, ids: _Ids, strategy: Strategy, random: Random, /) -> _Ids: ...

def ahead(timeline: Timeline, ids: _Ids, gaps: _Ids, /) -> _Ids:
    """The step that many later in each id's episode, or its newest. Padding stays padding."""

class Selection:
    def prioritize(
        self, alpha: float, epsilon: float, floor: float, track_least: bool, /
    ) -> None: ...
    def take_rule(self, other: Selection, /) -> None: ...
    def first_unseen(self) -> int: ...
    def count(self) -> int: ...
    def total_mass(self) -> float: ...
    def least_mass(self) -> float: ...
    def highest_mass(self) -> float: ...
    def raise_highest(self, mass: float, /) -> None: ...
    def set_highest(self, mass: float, /) -> None: ...
    def highest_held(self) -> float: ...
    def masses(self, ids: _Ids, /) -> _Floats: ...
    def set_masses(self, ids: _Ids, masses: _Floats, /) -> None: ...
    def draw(self, random: Random, count: int, /) -> _Ids | None: ...
    def draw_limited(self, random: Random, count: int, /) -> _Ids | None: ...
    def draw_distinct(self, random: Random, count: int, /) -> _Ids | None:
        """As `draw_limited`, without replacement. None also if there are too few steps."""
    def eligible(self, ids: _Ids, /) -> _Flags: ...
    def list(self) -> _Ids: ...
    def filter(self, ids: _Ids, passes: _Flags, /) -> None:
        """Record a filter's verdicts. From then on each new step needs one before a draw."""
    def passing(self) -> _Ids: ...
    def served(self, unused: Random, ids: _Ids, /) -> _Ids | None:
        """Those that have a row, whatever the filter says; None if none has."""
    def weigh(self, ids: _Ids, beta: float, /) -> tuple[_Floats, float]: ...
    def update(self, ids: _Ids, errors: _Doubles, apply: bool, /) -> int: ...
    def step_at(self, mass: float, /) -> int: ...

def interleave(parts: list[dict[str, Any]], sources: _Ids, /) -> tuple[dict[str, Any], bool]: ...
def spread(counts: list[int], /) -> _Ids: ...
def choose(random: Random, masses: list[float], rows: int, /) -> tuple[_Ids, list[int]]: ...
def tag_ids(ids: _Ids, source: int, /) -> None: ...
def count_held(
    ids: _Ids, local_bits: int, prefixes: list[int], first_ids: list[int], next_ids: list[int], /
) -> tuple[int, bool]: ...
def split_ids(ids: _Ids, source_count: int, /) -> tuple[_Ids, list[tuple[_Ids, _Ids]]]: ...
def put_rows(target: np.ndarray, rows: _Ids, values: np.ndarray, /) -> None: ...
def set_python_handler(number: int, handler: Any, /) -> None:
    """As signal.signal, but it keeps the system's action, which a library may have replaced."""

def resize_image(image: np.ndarray, height: int, width: int, /) -> np.ndarray: ...
def rescale(terms: _Doubles, in_place: bool, values: np.ndarray, /) -> np.ndarray:
    """`(values - terms[0]) / terms[1] * terms[2] + terms[3]`, as float32 unless given float64."""

def can_watch(statistics: Any, /) -> bool:
    """Whether it is a nest of dicts, tuples, plain arrays and floats, as a Rescaler needs."""

class Pipeline:
    def rows(
        self,
        pick: _Pick,
        wanted: Any,
        beta: float | None = None,
        into: Any = None,
        random: Random | None = None,
        view: Any = None,
        /,
    ) -> tuple[dict[str, Any], float] | None:
        """The rows of the ids picked, and the mass whose weight is 1; None if none is picked."""
    def slice(self, order: _Ids, first: int, count: int, least: int, /) -> Batch | None:
        """Of order[first : first + count], less those without a row; None if under `least`."""
    def forget(self) -> None:
        """Have the next rows ask the source for their stages."""

def define_batch(
    batch: type[Batch],
    stay_numpy: frozenset[str],
    convert_nest: Callable[[Any, Any], Any],
    register_pytree: Callable[[], bool],
    next_key: str,
    /,
) -> None: ...
def adopt(fields: dict[str, Any], /) -> Batch:
    """A Batch that takes over `fields` instead of copying it."""

def converted(batch: Batch, convert: Callable[[np.ndarray], Any], /) -> Batch:
    """A batch with `convert` applied to each array, except those that stay NumPy."""

class Rescaler:
    def __init__(
        self, steps: list[tuple[tuple[Any, ...], Any]], statistics: tuple[Any, ...], /
    ) -> None:
        """A step is a leaf's path, and its terms for `rescale` or a function."""
    def apply(self, fields: dict[str, Any], /) -> bool:
        """Change the leaves in place; or return False, if the statistics have changed."""

def same_rows(left: np.ndarray, right: np.ndarray, /) -> _Flags: ...
def check_errors(errors: _Doubles, alpha: float, epsilon: float, /) -> None:
    """Raise unless each error can be a priority. With alpha 0, any finite one can."""

def add_shortcut(ring_attribute: str, /) -> Callable[[_Method], _Method]:
    """A decorator that offers each call to the instance's ring, and runs the method if declined."""

def add_vector_shortcut(ring_attribute: str, /) -> Callable[[_Method], _Method]: ...
def sample_shortcut(pipeline_attribute: str, /) -> Callable[[_Method], _Method]: ...
def to_torch_shortcut(function_name: str, /) -> Callable[[_Method], _Method]: ...
