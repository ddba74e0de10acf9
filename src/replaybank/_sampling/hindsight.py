"""The settings of hindsight relabelling, and what it does to steps once their goals are chosen."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from replaybank._arguments import instance_of, one_of, real_number
from replaybank._callbacks import call_back, finite_numbers
from replaybank._casting import Ids, as_flags, cast, one_per_row
from replaybank._errors import InputError, InputTypeError
from replaybank._native import put_rows
from replaybank._nested import Fields, find_path, get_at, named_leaves, take_rows
from replaybank._sampling.rule import UNLIMITED, Rule
from replaybank._store.schema import Schema, Spec

GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, Any]], Any]


@dataclass(frozen=True)
class Hindsight:
    """Gives a share `goals / (goals + 1)` of rows a goal that was really achieved.

    Args:
        reward: `reward(achieved, desired, info)`, called once a batch on the relabelled steps, like
            Gymnasium-Robotics' `compute_reward`. `info` is a dict of their extra fields.
        strategy: where goals come from: the step's own outcome or a later one ("future"), its
            episode's last ("final", which waits for the end), any in its episode ("episode") or
            any in the buffer ("random").
        terminated: is called like `reward`, and replaces the relabelled steps' flag.
        achieved, desired: keys of the observation, dotted when nested.
    """

    reward: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode", "random"] = "future"
    goals: float = 4
    terminated: GoalFunction | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise InputTypeError(
                "Hindsight's reward and terminated must be functions of (achieved, desired, info)"
            )
        one_of("strategy", self.strategy, ("future", "final", "episode", "random"))
        real_number("goals", self.goals, 0)
        instance_of("achieved", self.achieved, str)
        instance_of("desired", self.desired, str)
        if self.achieved == self.desired:
            raise InputError(f"achieved and desired are both {self.achieved!r}")

    def _narrow(self, rule: Rule) -> Rule:
        if self.strategy != "final":
            return rule
        return replace(rule, holdback=replace(rule.holdback, open=UNLIMITED))


class Relabeller:
    """Hindsight for the steps of one schema."""

    def __init__(self, hindsight: Hindsight, schema: Schema) -> None:
        self._hindsight, self._extras = hindsight, schema.extras
        self.achieved, achieved_spec = _goal_leaf(schema, "achieved", hindsight.achieved)
        self._desired, self._desired_spec = _goal_leaf(schema, "desired", hindsight.desired)
        if achieved_spec.shape != self._desired_spec.shape:
            raise InputError(
                f"{hindsight.achieved!r} is {achieved_spec}, so it cannot stand in for "
                f"{hindsight.desired!r}, which is {self._desired_spec}"
            )

    def relabel(self, steps: Fields, rows: Ids, goals: np.ndarray) -> None:
        """In place, give these steps these goals, and the rewards and flags that follow."""
        hindsight = self._hindsight
        goals = cast(hindsight.desired, goals, self._desired_spec.dtype)
        put_rows(get_at(steps["obs"], self._desired), rows, goals)
        put_rows(get_at(steps["next_obs"], self._desired), rows, goals)

        def arguments() -> tuple[Any, ...]:  # copies, since a function may change them
            achieved = get_at(steps["next_obs"], self.achieved).take(rows, axis=0)
            info = {
                name: take_rows(specs, steps[name], rows) for name, specs in self._extras.items()
            }
            return achieved, goals.copy(), info

        rewards = finite_numbers("hindsight reward", hindsight.reward, len(rows), *arguments())
        steps["reward"][rows] = rewards
        if hindsight.terminated is not None:
            name = "the hindsight terminated function's result"
            result = call_back("hindsight terminated", hindsight.terminated, *arguments())
            terminated = one_per_row(name, as_flags(name, result), rows.shape)
            # An episode that ended for the old goal's sake is merely cut short for the new one.
            ended = steps["terminated"][rows] | steps["truncated"][rows]
            steps["terminated"][rows], steps["truncated"][rows] = terminated, ended & ~terminated


def _goal_leaf(schema: Schema, role: str, key: str) -> tuple[tuple[Any, ...], Spec]:
    path = find_path(schema.obs, key)
    if path is None or not isinstance(spec := get_at(schema.obs, path), Spec):
        keys = [name for name, _ in named_leaves(schema.obs) if name]
        found = f"has {', '.join(keys)}" if keys else "is a plain array, not a dict"
        raise InputError(f"hindsight needs an array obs[{key!r}] ({role}=), but obs {found}")
    return path, spec
