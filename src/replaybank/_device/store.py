"""Steps in tensors, written and drawn without reading any value back from their device.

Each environment has a column of rows, used as a ring. A step's `next_obs` is the `obs` of the row
after it, so an episode's newest or final observation takes a row that is no step. That row is what
stops a window, at an episode's end and at the write head alike. One more column holds the
demonstrations, in the same layout.

Whatever changes is a tensor that is updated in place, so that a CUDA graph can replay the calls.
"""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from replaybank._device.fields import (
    Field,
    Tensor,
    bits_of,
    checked,
    map_matching,
    require_tensor,
    torch,
)
from replaybank._errors import InputError, NothingToSampleError, OutOfMemoryError, warn
from replaybank._nested import Fields, Nested, leaves, map_leaves, map_named, named_leaves
from replaybank._process import Lock
from replaybank._store.schema import require_plain_nesting

# A row's flags, of which a row that is no step has none. Checkpoints hold them.
SERVED, TERMINATED, TRUNCATED, NEXT_UNKNOWN = 1, 2, 4, 8

# SplitMix64's constants, as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Settings(NamedTuple):
    capacity: int
    num_envs: int
    n_step: int
    gamma: float
    demo_share: float
    demo_rows: int  # 0 without demonstrations


class _Step(NamedTuple):
    """`add`'s arguments once checked, with the leaves of each field as bits."""

    obs: list[Tensor]
    action: list[Tensor]
    reward: Tensor
    next_obs: list[Tensor]
    terminated: Tensor
    truncated: Tensor
    next_known: Tensor
    where: Tensor


_Write = tuple[Tensor, Tensor, Tensor]  # a tensor, some of its rows, and their new values


def flags_of(terminated: np.ndarray, truncated: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Steps' flags. Termination wins, and needs no `next_obs`; an unknown one ends the episode."""
    ends = [SERVED | TERMINATED, TRUNCATED, SERVED | TRUNCATED]
    flags = np.select([terminated, unknown, truncated], ends, SERVED)
    return np.asarray(flags | unknown * NEXT_UNKNOWN, np.uint8)


_FLAGS_BY_MASKS = flags_of(*np.indices((2, 2, 2), bool))


def random_bits(counters: Tensor) -> Tensor:
    """SplitMix64 at these counters. A torch.Generator could not be compiled, or be on `meta`."""

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))

    bits = counters * _STRIDE
    for shift, factor in _ROUNDS:
        bits = folded(bits, shift) * factor
    return folded(bits, 31)


def _at(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, which on a CPU takes four times as long."""
    return values.index_select(0, index.flatten()).view(index.shape)


class DeviceStore(torch.nn.Module):  # type: ignore[misc]
    """The tensors behind a DeviceReplay. Column `c` starts at row `c * height`.

    It is a Module because torch.compile then knows that they stay in place, as CUDA graphs need.
    """

    def __init__(self, settings: Settings, device: Any, counter: int) -> None:
        super().__init__()
        self.settings, self.device, self.num_envs = settings, device, settings.num_envs
        envs, self.height = self.num_envs, -(-settings.capacity // settings.num_envs) + 1
        self.demo_start, demo_height = envs * self.height, max(settings.demo_rows, 1)
        # The last row takes the writes of environments that are left out of a step.
        self.rows = self.demo_start + demo_height + 1
        self.width = min(settings.n_step, max(self.height, demo_height))
        self._share = Fraction(settings.demo_share).limit_denominator(2**30).as_integer_ratio()
        self.obs: Nested = None
        self.action: Nested = None
        self.started = self._has_warned = False
        self._lock, self._is_whole = Lock(), True
        self._pending: list[_Write] = []

        def constant(values: Any, dtype: Any = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        with _allocating():
            self.flags = torch.zeros(self.rows, dtype=torch.uint8, device=device)
            self.reward = torch.zeros(self.rows, dtype=torch.float32, device=device)
            self.counter = constant(counter)
            # Each column's place of its newest observation.
            self.head = constant([self.height - 1] * envs)
            # The places of each column's served steps, oldest first: a ring from `first` to `end`.
            self._served = torch.zeros(self.rows, dtype=torch.int32, device=device)
            self._first, self._end = constant([0] * (envs + 1)), constant([0] * envs + [1])
            self._envs = constant(range(envs))
            self._heights = constant([self.height] * envs + [demo_height])
            self._offsets = constant(range(self.width + 1))
            wide = torch.float32 if device.type == "mps" else torch.float64
            self._powers = constant(np.cumprod([1, *[settings.gamma] * self.width]), wide)
            self._flags_by_masks = constant(_FLAGS_BY_MASKS, torch.uint8)
            # Without demonstrations, their column has one step of NaN, which is drawn when no
            # other can be. The host cannot know when that is, so it cannot raise.
            self.flags[self.demo_start], self.reward[self.demo_start] = SERVED, torch.nan

    def locked(self) -> Any:
        """The lock, to be followed by `settle`. A compiled graph cannot hold one."""
        return contextlib.nullcontext() if torch.compiler.is_compiling() else self._lock.held

    def settle(self) -> None:
        """Finish the write in progress, which a signal handler or Ctrl-C may have interrupted.

        Its parts can all be made twice.
        """
        if not self._is_whole:
            raise InputError("restoring this DeviceReplay was interrupted; restore it again")
        for target, places, values in self._pending:
            target.index_copy_(0, places, values)
        self._pending = []

    def _write(self, writes: list[_Write]) -> None:
        try:
            self._pending = writes
            self.settle()
        finally:
            self.settle()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """For replacing the rows, flags and heads. If the block fails, the store refuses calls."""
        self._pending, self._is_whole = [], False
        yield
        self.index()
        self._is_whole = True

    def define(self, obs: Nested, action: Nested) -> None:
        """Allocate the fields for values like these, which have an axis of rows."""
        if self.device.type == "cuda" and not torch.compiler.is_compiling():
            _require_no_capture(self.device)

        def field(name: str, value: Tensor) -> Field:
            made = Field(self.rows, tuple(value.shape[1:]), value.dtype, self.device)
            if value.dtype.is_floating_point:
                nan = torch.full(made.shape, torch.nan, device=self.device).to(value.dtype)
                made.bits[self.demo_start] = bits_of(nan)
            return made

        with _allocating():
            self.action, self.obs = map_named(field, action), map_named(field, obs)

    def add(
        self,
        obs: Nested,
        action: Nested,
        reward: Tensor,
        next_obs: Nested,
        terminated: Tensor,
        truncated: Tensor,
        next_known: Tensor = None,
        where: Tensor = None,
    ) -> None:
        """Add a step of each environment, or of those in the mask `where`."""
        envs, device = self.num_envs, self.device
        why = " as in the demos" if self.settings.demo_rows else ""

        def as_bits(name: str, like: Any, value: Any) -> Tensor:
            return bits_of(checked(name, value, (envs, *like.shape), like.dtype, device, why))

        def one_row(name: str, value: Any) -> Tensor:
            require_tensor(name, value, device)
            return value.new_empty(value.shape[1:], device="meta")

        with self.locked():
            like_obs, like_action = self.obs, self.action
            if like_obs is None:
                require_plain_nesting("obs", obs)
                require_plain_nesting("action", action)
                like_obs = map_named(one_row, obs, "obs")
                like_action = map_named(one_row, action, "action")
            step = _Step(
                leaves(map_matching(as_bits, "obs", like_obs, obs)),
                leaves(map_matching(as_bits, "action", like_action, action)),
                checked("reward", reward, (envs,), None, device).detach().float(),
                leaves(map_matching(as_bits, "next_obs", like_obs, next_obs)),
                self._mask("terminated", terminated),
                self._mask("truncated", truncated),
                None if next_known is None else self._mask("next_known", next_known),
                None if where is None else self._mask("where", where),
            )
            if self.obs is None:
                self.define(obs, action)
            if not torch.compiler.is_compiling():
                self._warn_if_aliased(step)
            self.settle()
            self._write(self._writes(step))
            self.started = True

    def _warn_if_aliased(self, step: _Step) -> None:
        """One leaf is enough, since the cuts that would show it stay on the device."""
        if self._has_warned or self.device.type == "meta":
            return
        names = named_leaves(self.obs, "obs")
        for (name, _), own, after in zip(names, step.obs, step.next_obs, strict=True):
            if own.numel() and own.data_ptr() == after.data_ptr():
                self._has_warned = True
                warn(
                    f"{name} and next_{name} are the same memory, so the simulator has probably "
                    "overwritten obs; clone it before stepping"
                )
                return

    def _mask(self, name: str, value: Any) -> Tensor:
        return checked(name, value, (self.num_envs,), torch.bool, self.device)

    def _writes(self, step: _Step) -> list[_Write]:
        """What adding the step changes, in order."""
        obs, action, reward, next_obs, terminated, truncated, known, where = step
        envs, height, obs_fields = self._envs, self.height, leaves(self.obs)
        starts = envs * height
        newest, latest = starts + self.head, starts + (self.head - 1) % height
        before = self.flags[latest]
        is_open = before == SERVED
        restarts = ~is_open
        for field, bits in zip(obs_fields, obs, strict=True):
            restarts = restarts | field.differs(newest, bits)
        place = (self.head + restarts) % height
        head = (place + 1) % height
        row, next_row = starts + place, starts + head
        unknown = torch.zeros_like(terminated) if known is None else ~known
        flags = self._flags_by_masks[terminated.long(), truncated.long(), unknown.long()]
        first = self._first[:-1] + (self.flags[row] & SERVED) + (self.flags[next_row] & SERVED)
        end = self._end[:-1] + (flags & SERVED)
        slot = starts + self._end[:-1] % height
        if known is not None:  # as in Buffer, the step's own obs stands in
            next_obs = [
                after.where(known.view(-1, *[1] * (after.ndim - 1)), own)
                for own, after in zip(obs, next_obs, strict=True)
            ]
        if where is not None:
            row, next_row, latest = (r.where(where, self.rows - 1) for r in (row, next_row, latest))
            head = head.where(where, self.head)
            first, end = first.where(where, self._first[:-1]), end.where(where, self._end[:-1])
        return [
            (self.reward, row, reward),
            *[(f.bits, row, bits) for f, bits in zip(obs_fields, obs, strict=True)],
            *[(f.bits, next_row, bits) for f, bits in zip(obs_fields, next_obs, strict=True)],
            *[(f.bits, row, bits) for f, bits in zip(leaves(self.action), action, strict=True)],
            (self._served, slot, place.int()),
            (self._first, envs, first),
            (self._end, envs, end),
            (self.head, envs, head),
            # Last, or the compiler would copy all the flags for the sake of the reads above.
            (self.flags, latest, before.masked_fill(is_open & restarts, SERVED | TRUNCATED)),
            (self.flags, row, flags),
            (self.flags, next_row, torch.zeros_like(flags)),
        ]

    def cut(self, where: Tensor = None) -> None:
        """End the open episodes as truncated: all, or those of the environments in this mask."""
        with self.locked():
            self.settle()
            latest = self._envs * self.height + (self.head - 1) % self.height
            flags = self.flags[latest]
            cut = flags == SERVED
            if where is not None:
                cut = cut & self._mask("where", where)
            self.flags.index_copy_(0, latest, flags.masked_fill(cut, SERVED | TRUNCATED))

    def sample(self, size: int) -> Fields:
        has_demos = self.settings.demo_rows > 0
        if not (self.started or (has_demos and self.settings.demo_share)):
            raise NothingToSampleError("nothing to sample: no step has been added")
        with self.locked():
            self.settle()
            start, height, place = self._draw(size)
            fields = self._transitions((place + self._offsets[:, None]) % height + start)
        return {**fields, "source": (start < self.demo_start).long()} if has_demos else fields

    def _draw(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Served steps, as their columns' starts and heights, and their places in those.

        Demonstrations come at their share, and each kind is drawn uniformly.
        """
        counters = self.counter + torch.arange(size, device=self.device)
        self.counter.add_(size)
        counts = self._end - self._first
        bounds = counts.cumsum(0)
        online, bits = bounds[-2], random_bits(counters)
        ranks = bits % online.clamp(min=1)  # of none, rank 0 is the last column's first step
        if self.settings.demo_rows:
            parts, whole = self._share
            is_demo = (counters % whole * parts % whole < parts) | (online == 0)
            ranks = torch.where(is_demo, online + bits % counts[-1], ranks)
        column = torch.searchsorted(bounds, ranks, right=True)
        start, height = column * self.height, _at(self._heights, column)
        slot = (ranks + _at(self._end - bounds, column)) % height
        return start, height, _at(self._served, start + slot)

    def _transitions(self, window: Tensor) -> Fields:
        """The rows of Transition(n_step, gamma), from `window[k]`: the rows k after their steps."""
        row = window[0]
        if self.width == 1:
            reward, discount = _at(self.reward, row), self._powers[1]
            last, next_row = row, window[1]
        else:
            steps = window[:-1]
            taken = (_at(self.flags, steps) & SERVED).cumprod(0)
            rewards = _at(self.reward, steps).masked_fill(taken == 0, 0)
            reward = (rewards * self._powers[:-1, None]).sum(0).float()
            count = taken.sum(0, keepdim=True)
            last, next_row = window.gather(0, count - 1)[0], window.gather(0, count)[0]
            discount = _at(self._powers, count[0])
        flags = _at(self.flags, last)
        terminated = (flags & TERMINATED).bool()
        return {
            "obs": map_leaves(lambda field: field.take(row), self.obs),
            "action": map_leaves(lambda field: field.take(row), self.action),
            "reward": reward,
            "next_obs": map_leaves(lambda field: field.take(next_row), self.obs),
            "terminated": terminated,
            "truncated": (flags & TRUNCATED).bool(),
            "discount": discount.float() * ~terminated,
        }

    def rows_by_age(self) -> Tensor:
        """The rows of each environment's column, oldest first, as (environment, height)."""
        places = (
            self.head[:, None] + 1 + torch.arange(self.height, device=self.device)
        ) % self.height
        return self._envs[:, None] * self.height + places

    def index(self) -> None:
        """List the served steps afresh, after the flags and heads have been replaced."""
        rows = self.rows_by_age()
        served = self.flags[rows] & SERVED
        in_order = rows.gather(1, served.argsort(dim=1, descending=True, stable=True))
        self._served[: self.demo_start] = (in_order % self.height).flatten()
        self._first.zero_()
        self._end[:-1] = served.sum(1)
        demos = self.flags[self.demo_start : -1] & SERVED
        self._served[self.demo_start : -1] = demos.argsort(descending=True, stable=True)
        self._end[-1] = demos.sum()

    @property
    def nbytes(self) -> int:
        fields = [field.bits for field in leaves((self.obs, self.action)) if field is not None]
        tensors = [own for own in vars(self).values() if isinstance(own, torch.Tensor)]
        return sum(tensor.nbytes for tensor in (*fields, *tensors))

    def require_values(self, purpose: str) -> None:
        if self.device.type == "meta":
            raise InputError(f"{purpose} needs values, which the meta device does not keep")


def require_sound(store: DeviceStore, flags: np.ndarray, head: np.ndarray) -> None:
    """Raise a ValueError unless these flags and heads could be this store's."""
    columns, demos = flags[: store.demo_start].reshape(len(head), -1), flags[store.demo_start :]
    if (
        head.min() < 0
        or head.max() >= store.height
        or not np.isin(flags, [0, *_FLAGS_BY_MASKS.flat]).all()
    ):
        raise ValueError("a head or a flag is out of range")
    runs_on = any(((own > SERVED) & (np.roll(own, -1, -1) > 0)).any() for own in (columns, demos))
    unbounded = columns[np.arange(len(head)), head].any() or (
        store.settings.demo_rows and demos[-1]
    )
    if runs_on or unbounded or not (demos & SERVED).any():
        raise ValueError("an episode lacks its last observation, or there is no demonstration")


@contextlib.contextmanager
def _allocating() -> Iterator[None]:
    try:
        with torch.inference_mode(False):  # or the tensors could be changed only in that mode
            yield
    except (MemoryError, RuntimeError) as error:
        if "allocate" not in str(error):  # PyTorch's allocators have no error class in common
            raise
        raise OutOfMemoryError(f"lower the capacity, which does not fit: {error}") from None


def _require_no_capture(device: Any) -> None:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise InputError(
                "the first step allocates, which a CUDA graph would repeat; capture a later one"
            )
