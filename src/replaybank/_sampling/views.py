"""What each draw becomes. Views are immutable settings, and can be shared."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from replaybank._arguments import one_of, real_number, truth_value, whole_number
from replaybank._errors import InputError
from replaybank._sampling.rule import UNLIMITED, Holdback, Rule


class View(ABC):
    @abstractmethod
    def _rule(self) -> Rule:
        """The steps that this view can serve."""

    @abstractmethod
    def _needs(self) -> str:
        """The same in words, to follow "it needs"."""


@dataclass(frozen=True)
class Transition(View):
    """The drawn step and up to `n_step - 1` successors, folded into one row.

    A window stops early at its episode's end or its stream's newest step. For the `k` steps taken,
    `reward` is their discounted sum, and `next_obs` and the flags are the last one's. With `gamma`,
    `discount` is `gamma ** k`, or 0 if terminated, so a target is always
    `batch.reward + batch.discount * value(batch.next_obs)`.

    Args:
        next_action: add the action taken at `next_obs` (zeros after termination), and draw only
            steps where it is known.
        one_step: add `batch.one_step`, with the 1-step reward, next_obs, terminated and discount.
        require_next: if false, also draw steps whose successor is unknown. Their `next_known` is
            false and their `discount` is 0.
    """

    n_step: int = 1
    gamma: float | None = None
    next_action: bool = False
    one_step: bool = False
    require_next: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_step", whole_number("n_step", self.n_step))
        if self.gamma is not None:
            object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))
        elif self.n_step > 1:
            raise InputError(f"n_step={self.n_step} needs gamma, to discount the rewards it sums")
        for name in ("next_action", "one_step", "require_next"):
            object.__setattr__(self, name, truth_value(name, getattr(self, name)))

    def _rule(self) -> Rule:
        if self.next_action:
            return Rule(Holdback(open=self.n_step, truncated=self.n_step, truncated_blind=1))
        return Rule(Holdback(truncated_blind=int(self.require_next)))

    def _needs(self) -> str:
        if self.next_action:
            return "a step whose next action is known, or whose episode terminates in its window"
        return "a step whose next_obs is known (require_next=False draws the others too)"


@dataclass(frozen=True)
class CountedTransition(Transition):
    """For frameworks that want `gamma ** k` even after a termination: it adds `k` as `_taken`."""


@dataclass(frozen=True)
class Sequence(View):
    """`burn_in` steps before the drawn one, then `length` steps starting with it.

    Fields are `(batch, time, ...)`. `mask` is true for real steps, burn-in included, and `step_id`
    is -1 for padding.

    Args:
        pad: None draws only steps with `length` steps available; "zeros" and "edge" draw all and
            pad. Missing burn-in is always padded, with zeros unless `pad` is "edge".
        stride: only every `stride`-th step of an episode starts a window.
        obs_steps: gather `obs` and `next_obs` for only this many leading time steps.
    """

    length: int
    burn_in: int = 0
    pad: Literal["zeros", "edge"] | None = None
    stride: int = 1
    obs_steps: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("burn_in", 0), ("stride", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        one_of("pad", self.pad, (None, "zeros", "edge"))
        if self.obs_steps is not None:
            width = self.burn_in + self.length
            object.__setattr__(
                self, "obs_steps", whole_number("obs_steps", self.obs_steps, 1, width)
            )

    def _rule(self) -> Rule:
        short = self.length - 1 if self.pad is None else 0
        return Rule(Holdback(short, short, short, short, short), stride=self.stride)

    def _needs(self) -> str:
        if self.pad is not None:
            return f"a step whose time is a multiple of {self.stride}"
        return f"an episode long enough for {self.length} steps in a row (or pass pad=)"


@dataclass(frozen=True)
class Episode(View):
    """The drawn step's whole episode, which must be finished, padded with zeros to the longest.

    Fields are as for Sequence. The default selector is `Initial()`, which draws episodes alike.
    """

    def _rule(self) -> Rule:
        return Rule(Holdback(open=UNLIMITED), needs_whole=True)

    def _needs(self) -> str:
        return "a finished episode whose first step is still held"


VIEWS = (Transition, Sequence, Episode)
