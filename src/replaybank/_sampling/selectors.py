"""Which steps are drawn. Selectors are immutable settings; the state is the sampler's."""

from dataclasses import dataclass, replace
from typing import Literal

from replaybank._arguments import instance_of, one_of, real_number, whole_number
from replaybank._sampling.rule import UNLIMITED, Rule


class Selector:
    def _narrow(self, rule: Rule) -> Rule:
        """The view's rule, limited to the steps that this selector covers."""
        return rule


@dataclass(frozen=True)
class Uniform(Selector):
    """Draws every step alike."""


@dataclass(frozen=True)
class Prioritized(Selector):
    """Draws steps in proportion to `(abs(error) + epsilon) ** alpha`.

    New steps start at the highest priority seen so far (at least 1), or at the error in the field
    that `initial` names. `batch.weight` is `(N * P(i)) ** -beta` over its largest value in the
    batch, or among all eligible steps with `weights="buffer"`.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    weights: Literal["batch", "buffer"] = "batch"
    initial: str | None = None

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            object.__setattr__(self, name, real_number(name, getattr(self, name), 0) + 0.0)
        one_of("weights", self.weights, ("batch", "buffer"))
        if self.initial is not None:
            instance_of("initial", self.initial, str)


@dataclass(frozen=True)
class Initial(Selector):
    """Draws the first `within` steps of episodes, whatever their lengths."""

    within: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "within", whole_number("within", self.within, most=UNLIMITED))

    def _narrow(self, rule: Rule) -> Rule:
        return replace(rule, within=self.within)


@dataclass(frozen=True)
class _BySteps(Selector):
    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("steps", self.steps, most=UNLIMITED))


@dataclass(frozen=True)
class Recent(_BySteps):
    """Draws from the newest `steps` steps."""

    def _narrow(self, rule: Rule) -> Rule:
        return replace(rule, newest=self.steps)


@dataclass(frozen=True)
class Earliest(_BySteps):
    """Draws from what is left of the first `steps` steps ever added, such as a warm-up phase."""

    def _narrow(self, rule: Rule) -> Rule:
        return replace(rule, earliest=self.steps)


SELECTORS = (Uniform, Prioritized, Initial, Recent, Earliest)
