"""Hindsight experience replay."""

import operator
from typing import Any

import numpy as np
import stable_baselines3
from gymnasium import spaces

from replaybank._casting import as_numbers
from replaybank._errors import InputError
from replaybank._nested import map_leaves, map_named
from replaybank._sampling.hindsight import Hindsight
from replaybank.integrations.sb3._buffers import ReplayBuffer

_ADDED_BY_SB3 = ("TimeLimit.truncated", "terminal_observation", "episode")


class HerReplayBuffer(ReplayBuffer, stable_baselines3.HerReplayBuffer):
    """Takes the arguments of SB3's own, and those of ReplayBuffer, such as `demos` and `n_steps`.

    It also draws from episodes that are still open, except with the "final" strategy. With
    `copy_info_dict`, the numeric entries of the first step's `info` are kept for every step.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        keys = getattr(observation_space, "spaces", {})
        if missing := {"achieved_goal", "desired_goal"} - set(keys):
            raise InputError(
                f"hindsight needs a Dict observation space with the key {min(missing)!r}"
            )
        self.env, self.n_sampled_goal, self.copy_info_dict = env, n_sampled_goal, copy_info_dict
        self._strategy = str(
            getattr(goal_selection_strategy, "name", goal_selection_strategy)
        ).lower()
        self._info_keys: list[str] | None = None
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as truncated."""
        self.steps.cut()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "env": None}

    def _sampler_options(self, is_demo: bool) -> dict[str, Any]:
        strategy: Any = self._strategy
        return {"hindsight": Hindsight(self._reward, strategy=strategy, goals=self.n_sampled_goal)}

    def _reward(self, achieved: np.ndarray, desired: np.ndarray, extras: dict[str, Any]) -> Any:
        if self.env is None:
            raise InputError("this HerReplayBuffer has no environment; call set_env first")
        kept = extras.get("info", {}) if self.copy_info_dict else {}
        rows = range(len(achieved))
        infos = np.array(
            [map_leaves(operator.itemgetter(row), kept) if kept else {} for row in rows]
        )
        goals = (goal[:, None] if goal.ndim == 1 else goal for goal in (achieved, desired))
        return self.env.env_method("compute_reward", *goals, infos, indices=[0])[0]

    def _extras(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        if self._info_keys is None:
            kept = (key for key in infos[0] if key not in _ADDED_BY_SB3)
            self._info_keys = [key for key in kept if _is_numeric(infos[0][key])]
        if missing := [key for key in self._info_keys for info in infos if key not in info]:
            raise InputError(
                f"copy_info_dict needs {missing[0]!r} in every step's info, as in the first"
            )
        rows = [
            map_named(_as_stored, {key: info[key] for key in self._info_keys}) for info in infos
        ]
        return {"info": map_leaves(lambda *values: np.stack(values), *rows)}


def _as_stored(name: str, value: Any) -> np.ndarray:
    """An info's value as an array. A Python int becomes a float, since fractions may follow."""
    array = as_numbers(name, value)
    return (
        array.astype(np.float64)
        if array.dtype.kind == "i" and not hasattr(value, "dtype")
        else array
    )


def _is_numeric(value: Any) -> bool:
    try:
        map_named(as_numbers, value)
    except InputError:
        return False
    return True
