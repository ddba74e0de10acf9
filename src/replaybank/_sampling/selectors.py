"""Which steps are drawn. Selectors are immutable settings; the state is the sampler's."""

from dataclasses import dataclass
from typing import Literal

from replaybank._arguments import instance_of, one_of, real_number
from replaybank._sampling.rule import Rule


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
