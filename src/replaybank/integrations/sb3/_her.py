"""Hindsight experience replay."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import stable_baselines3
from gymnasium import spaces

from replaybank._arguments import one_of, seed_sequence, whole_number
from replaybank._casting import Ids, as_numbers
from replaybank._errors import InputError
from replaybank._nested import map_leaves, map_named
from replaybank._sampling.hindsight import Hindsight, add_copies
from replaybank._store.buffer import store_of
from replaybank.integrations.sb3._buffers import ReplayBuffer, seed_or_global

_ADDED_BY_SB3 = ("TimeLimit.truncated", "terminal_observation", "episode")


class HerReplayBuffer(ReplayBuffer, stable_baselines3.HerReplayBuffer):
    """Takes the arguments of SB3's own, and those of ReplayBuffer, such as `demos` and `n_steps`.

    It also draws from episodes that are still open, except with the "final" strategy. With
    `copy_info_dict`, the numeric entries of the first step's `info` are kept for every step.

    Args:
        relabel: with "write", goals are changed once, when an episode ends, and not in each batch.
            Its copies, as `add_hindsight` makes them, join `steps` and count against `buffer_size`.
            Demonstrations are still relabelled when they are drawn.
    """

    relabel = "sample"  # also for pickles from before the option
    # The history, the next id and the open episodes' newest steps, as the last write left them.
    _open: tuple[int, int, Ids] = (-1, 0, np.empty(0, np.int64))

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
        *,
        relabel: Literal["sample", "write"] = "sample",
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
        one_of("relabel", relabel, ("sample", "write"))
        self.relabel = relabel
        if relabel == "write":
            whole_number("n_sampled_goal", self._hindsight().goals, 0)
            options["seed"] = seed = seed_or_global(options.get("seed"))
            self._goal_rng = np.random.default_rng(seed_sequence(seed).spawn(1)[0])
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

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step for each environment, with Box actions scaled to [-1, 1]."""
        self._write(super().add, obs, next_obs, action, reward, done, infos)

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as truncated."""
        self._write(self.steps.cut)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "env": None}
        state.pop("_open", None)
        return state

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        """Make a write, and with relabel="write" copy the episodes that it ends or cuts."""
        if self.relabel != "write":
            write(*arguments)
            return
        store = store_of(self.steps)
        history, first_new, open_ids = self._open
        if (history, first_new) != (store.history, store.next_id):  # it was restored or written to
            first_new, open_ids = store.next_id, store.episode_table(only_open=True).last_id
        write(*arguments)
        new_ids = np.arange(max(first_new, store.first_id), store.next_id)
        ids = np.concatenate([np.sort(open_ids[open_ids >= store.first_id]), new_ids])
        flags = store.read(ids, ["terminated", "truncated"])
        ended = flags["terminated"] | flags["truncated"]
        open_ids = ids[~ended & (store.episode_keys(ids)[2] == ids)]
        if ended.any():
            starts = store.episode_extents(ids[ended])[0]
            add_copies(store, store, self._hindsight(), lambda: starts, self._goal_rng)
        self._open = (store.history, store.next_id, open_ids)

    def _hindsight(self) -> Hindsight:
        strategy: Any = self._strategy
        return Hindsight(self._reward, strategy=strategy, goals=self.n_sampled_goal)

    def _sampler_options(self, is_demo: bool) -> dict[str, Any]:
        return {"hindsight": self._hindsight()} if is_demo or self.relabel == "sample" else {}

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
