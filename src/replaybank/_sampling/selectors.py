"""Which steps may be drawn, and how likely each is. The state is the sampler's, not theirs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from replaybank._arguments import instance_of, one_of, real_number, whole_number
from replaybank._casting import Ids, as_errors
from replaybank._errors import InputError
from replaybank._native import UNLIMITED, End, Selection, check_errors
from replaybank._sampling.rewards import scalar_field
from replaybank._store.schema import is_reserved
from replaybank._store.store import Store

Scores: TypeAlias = Callable[[Store, Ids], np.ndarray]  # a float64 for each step


@dataclass(frozen=True)
class Rule:
    """Which steps may be drawn. A view states one, and a selector can make it stricter.

    `excluded_tail` says how many of an episode's last steps cannot be served, by how the episode
    stands. A step that can be served must stay so as its episode grows and ends.
    """

    excluded_tail: Mapping[End, int] = field(default_factory=dict)
    needs_whole: bool = False  # the episode's first step must still be held
    stride: int = 1  # only every stride-th step of an episode
    within: int = UNLIMITED  # only this many first steps of an episode
    newest: int = UNLIMITED  # only this many of the newest steps
    earliest: int = UNLIMITED  # only ids below this
    needs_previous: bool = False  # the episode's step before it, if any, must still be held
    run: int = 0  # its stream must have this many timesteps from it on

    def selection(self, store: Store) -> Selection:
        return store.selection(**vars(self))

    def is_like(self, other: "Rule") -> bool:
        """Whether both admit the same steps, however each spells out a tail of 0."""
        return self == other or self._spelled_out() == other._spelled_out()

    def _spelled_out(self) -> "Rule":
        return replace(self, excluded_tail={end: self.excluded_tail.get(end, 0) for end in End})


class Masses(NamedTuple):
    """How likely each eligible step is: as `(max(abs(score), floor) + epsilon) ** alpha`.

    `scores` is asked once for each new step, under the lock. Without it, new steps start at the
    highest mass so far. With `follows`, only steps that have that field are eligible, and `scores`
    is asked again whenever a step's value of it changes.
    """

    scores: Scores | None
    alpha: float = 1.0
    epsilon: float = 0.0
    follows: str | None = None
    floor: float = 0.0


class Selector:
    """The protocol of selectors: a frozen dataclass that overrides either method, or both."""

    def _filter(self, rule: Rule) -> Rule:
        """The view's rule, limited to the steps that this selector covers."""
        return rule

    def _masses(self) -> Masses | None:
        """How likely each of those is; None if all are alike."""
        return None


@dataclass(frozen=True)
class Uniform(Selector):
    """Draws every step alike."""


@dataclass(frozen=True)
class Prioritized(Selector):
    """Draws steps in proportion to their mass, `(max(abs(error), floor) + epsilon) ** alpha`.

    New steps start at the highest priority seen so far (at least 1, and the floor), or at the error
    in the field that `initial` names. `batch.weight` is `(N * P(i)) ** -beta` over its largest
    value in the batch, or among all eligible steps with `weights="buffer"`.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    weights: Literal["batch", "buffer"] = "batch"
    initial: str | None = None
    floor: float = 0.0

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon", "floor"):
            object.__setattr__(self, name, real_number(name, getattr(self, name), 0) + 0.0)
        one_of("weights", self.weights, ("batch", "buffer"))
        if self.initial is not None:
            instance_of("initial", self.initial, str)
        if self.floor and self.alpha * math.log10(self.floor + self.epsilon) > 38:
            raise InputError(f"floor={self.floor:g} would give every step a mass above 1e38")

    def _masses(self) -> Masses:
        scores = None if self.initial is None else self._initial_errors
        return Masses(scores, self.alpha, self.epsilon, floor=self.floor)

    def _initial_errors(self, store: Store, ids: Ids) -> np.ndarray:
        errors = as_errors(scalar_field(store, self.initial or "", "initial")(ids), ids)
        try:
            check_errors(errors, self.alpha, self.epsilon)
        except InputError:
            worst = np.argmax(np.abs(errors))
            raise InputError(
                f"step {ids[worst]} has {self.initial}={errors[worst]}, which cannot be its "
                "initial priority; correct it with buffer.update"
            ) from None
        return errors


@dataclass(frozen=True)
class Weighted(Selector):
    """Draws steps in proportion to a field, annotation or label, and follows changes to it.

    Steps that lack it are left out. A value that is negative or not finite makes draws raise until
    it is corrected. Batches get no `weight`.
    """

    name: str

    def __post_init__(self) -> None:
        require_field_name("Weighted", self.name, "obs", "action", "reward")

    def _masses(self) -> Masses:
        return Masses(self._weights, follows=self.name)

    def _weights(self, store: Store, ids: Ids) -> np.ndarray:
        weights = as_errors(scalar_field(store, self.name, "Weighted: name")(ids), ids)
        if not (usable := usable_weights(weights)).all():
            raise InputError(
                f"step {ids[~usable][0]} has {self.name}={weights[~usable][0]}, but a weight must "
                "be from 0 to 1e38; correct it with update or label, or leave it out with where="
            )
        return weights


def usable_weights(weights: np.ndarray) -> np.ndarray:
    usable: np.ndarray = (weights >= 0) & (weights <= 1e38)
    return usable


def require_field_name(role: str, name: Any, *allowed: str) -> None:
    """Raise unless an extra field, an annotation, a label or one of `allowed` can be called so."""
    instance_of(f"the name in {role}", name, str)
    field = name.partition(".")[0]
    is_fixed = is_reserved(name) or field in ("obs", "action", "next_obs")
    if not name or (is_fixed and field not in allowed):
        raise InputError(
            f"{role} needs an extra field, an annotation or a label, and none can be called "
            f"{name!r}; derive one with annotate or label"
        )


@dataclass(frozen=True)
class Initial(Selector):
    """Draws the first `within` steps of episodes, whatever their lengths."""

    within: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "within", whole_number("within", self.within, most=UNLIMITED))

    def _filter(self, rule: Rule) -> Rule:
        return replace(rule, within=min(rule.within, self.within))


@dataclass(frozen=True)
class _BySteps(Selector):
    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("steps", self.steps, most=UNLIMITED))


@dataclass(frozen=True)
class Recent(_BySteps):
    """Draws from the newest `steps` steps."""

    def _filter(self, rule: Rule) -> Rule:
        return replace(rule, newest=min(rule.newest, self.steps))


@dataclass(frozen=True)
class Earliest(_BySteps):
    """Draws from what is left of the first `steps` steps ever added, such as a warm-up phase."""

    def _filter(self, rule: Rule) -> Rule:
        return replace(rule, earliest=min(rule.earliest, self.steps))
