"""Records a vector environment, in any autoreset mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper

from replaybank._casting import is_tensor
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._recording.masks import (
    Mask,
    as_mask,
    changed_rows,
    has_any,
    nobody,
    picked,
    with_rows,
)
from replaybank._recording.tape import PAST_THE_END, Tape, copied, step_before_reset

_NO_FINAL_INFO = (
    "the environment resets in the same step, but info has no 'final_info', so at an episode's "
    "end info_keys and action_key may record the next episode's values; use next-step autoreset"
)
_UNKNOWN = "final observations are stored as unknown, and steps that time out are not drawn, since "
_WITHHELD = (
    f"{_UNKNOWN}the environment resets in the same step, and info has no 'final_obs'. In Isaac "
    "Lab, set compute_final_obs = True in the environment's cfg"
)
_OVERWRITTEN = (
    "the environment writes its reset observations over the final ones in info; make it return "
    "new tensors, as with clone()"
)


class Members:
    """The `reset`, `step` and `close` of a wrapper around many environments.

    Masks are tensors where the tape keeps tensors, so nothing may depend on their values but
    through `has_any`.
    """

    env: Any
    _is_simulator = False
    _why_unusable: str | None = None  # of the final observations in info
    _withholds = False  # whether its settings say that there will be none
    _reset_leaves_filler = False

    def __init__(self, env: Any, tape: Tape, mode: AutoresetMode) -> None:
        self._tape, self._mode = tape, mode
        self._streams = [tape.stream(index) for index in range(self.count_in(env))]
        self._obs: Nested = None
        self._ended: Mask = None  # whose next step will not be a real one

    @staticmethod
    def count_in(env: Any) -> int:
        return int(env.num_envs if hasattr(env, "num_envs") else env.unwrapped.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask, index = map((options or {}).get, ("reset_mask", "env_idx"))  # reset may pop them
        obs, info = self.env.reset(seed=seed, options=options)
        if mask is None:
            self._began(obs, index, is_sure=self._is_simulator)
        else:
            self._began(
                obs, mask != 0 if is_tensor(mask) else np.asarray(mask, bool), is_sure=False
            )
        return obs, info

    def step(self, actions: Any) -> Any:
        if self._obs is None:
            raise step_before_reset()
        (tape := self._tape).warn_if_copy()
        kept_actions = self._kept_actions(actions)
        result = self.env.step(actions)
        returned, rewards, terminated, truncated, info = self._outcome(result)
        obs, self._obs = self._obs, tape.kept("obs", returned)
        terminated = as_mask("terminated", terminated, self._ended)
        truncated = as_mask("truncated", truncated, self._ended)
        ended = terminated | truncated
        next_obs, known, (real, final) = self._obs, None, self._real_and_final(ended, info)
        self._ended = ended & ~final | self._ended & (self._mode == AutoresetMode.DISABLED)
        if self._mode == AutoresetMode.DISABLED and has_any(~real):
            tape.warn_once(PAST_THE_END)
        if (is_same_step := self._mode == AutoresetMode.SAME_STEP) and has_any(final) is not False:
            next_obs = self._with_final_observations(returned, info, final)
        if next_obs is None:
            next_obs, known = self._obs, ~final
        if has_any(real) is not False:
            extras: Fields = {}
            if tape.defaults or tape.action_key is not None:
                kept_actions, extras = self._from_info(kept_actions, info, real, final)
            step = (obs, kept_actions, rewards, next_obs, terminated, truncated)
            tape.add_members(self._streams, step, None if is_same_step else real, known, extras)
        return result

    def close(self, **options: Any) -> None:
        if self._obs is not None:
            self._tape.cut_members(self._streams, ~nobody(self._obs))
        self.env.close(**options)

    def _began(self, obs: Nested, restarted: Any = None, is_sure: bool = True) -> None:
        """Note a reset of the members that `restarted` picks, or of all."""
        before, self._obs = self._obs, self._tape.kept("obs", obs)
        members = ~nobody(self._obs)
        if before is None:
            self._ended = ~members
        elif restarted is not None:
            members = picked(restarted, members)
            if not is_sure:  # some environments ignore the mask and reset every member
                members = members | changed_rows(before, self._obs)
        self._tape.cut_members(self._streams, members)
        if not self._reset_leaves_filler:
            self._ended = self._ended & ~members

    def _kept_actions(self, actions: Any) -> Nested:
        return self._tape.kept("action", actions)

    def _outcome(self, result: Any) -> tuple[Any, ...]:
        """A step's result in Gymnasium's form."""
        return tuple(result)

    def _with_final_observations(self, returned: Nested, info: Any, final: Mask) -> Nested:
        """The step's next_obs, for members that were reset too; None if theirs are unknown."""
        if isinstance(info, list):
            info = {"final_obs": [member.get("final_obs") for member in info]}
        key = next((key for key in ("final_obs", "final_observation") if is_given(info, key)), None)
        if key is None:
            if not (self._is_simulator or is_tensor(leaves(returned)[0])):
                raise _no_final_obs()
            if has_any(final) or self._withholds:
                self._tape.warn_once(_WITHHELD)
            return None
        found = info[key]
        if isinstance(found, list) or (isinstance(found, np.ndarray) and found.dtype == object):
            return _with_members_own(self._obs, found, final)
        if reason := self._why_unusable or (_shares_memory(found, returned) and _OVERWRITTEN):
            self._tape.warn_once(_UNKNOWN + reason)
            return None
        return with_rows(self._obs, final, self._tape.kept(key, found), f"info[{key!r}]")

    def _real_and_final(self, ended: Mask, info: Any) -> tuple[Mask, Mask]:
        """The members that took a real step, and those whose next_obs is in `info`."""
        return ~self._ended, ended & (self._mode == AutoresetMode.SAME_STEP)

    def _from_info(self, actions: Nested, info: Any, real: Mask, final: Mask) -> tuple[Any, Fields]:
        """The actions that were taken, and the extra fields."""
        tape, rows, taken = self._tape, {}, {}
        for index in np.flatnonzero(real).tolist():
            own = of_step = info[index] if isinstance(info, list) else _member_info(info, index)
            if final[index] and "final_info" in own:
                of_step = own["final_info"]  # the rest is the reset's
            elif final[index]:
                tape.warn_once(_NO_FINAL_INFO)
            intervention = tape.intervention(of_step)
            if _is_all_nan(intervention):  # Gymnasium's form of a None beside other members' floats
                intervention = None
            rows[index] = tape.extras({**own, **of_step}, intervention)
            if intervention is not None:
                taken[index] = tape.action_taken(_row(actions, index), intervention)
        members, filler = range(len(real)), next(iter(rows.values()))
        if taken:
            actions = _stacked([taken.get(index, _row(actions, index)) for index in members])
        return actions, _stacked([copied("", rows.get(index, filler)) for index in members])


class VectorRecorder(Members, VectorWrapper):
    def __init__(self, env: VectorEnv, tape: Tape) -> None:
        VectorWrapper.__init__(self, env)
        # Metadata can be a class's, and so shared with other vectors of the same environment.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        Members.__init__(self, env, tape, mode)
        # Such workers carry out a pending autoreset even after a manual reset.
        self._reset_leaves_filler = (
            mode == AutoresetMode.NEXT_STEP
            and isinstance(env.unwrapped, AsyncVectorEnv)
            and not env.unwrapped.shared_memory
        )

    def _kept_actions(self, actions: Any) -> Nested:
        return super()._kept_actions(_nested_as(self.single_action_space, actions))


class AtariRecorder(VectorRecorder):
    """ale-py can flag a lost life and play on, so its resets are told by its counts of frames."""

    def __init__(self, env: VectorEnv, tape: Tape) -> None:
        batch_size = getattr(env.unwrapped, "batch_size", env.num_envs)
        if batch_size != env.num_envs:
            raise InputError(
                f"record needs every environment in each step, but this AtariVectorEnv returns "
                f"{batch_size} of {env.num_envs}; make it without batch_size"
            )
        super().__init__(env, tape)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = super().reset(seed=seed, options=options)
        self._first_frames = _first_frames(info)
        return obs, info

    def _real_and_final(self, ended: np.ndarray, info: Any) -> tuple[np.ndarray, np.ndarray]:
        before, self._first_frames = self._first_frames, _first_frames(info)
        was_reset = before != self._first_frames
        # Or the buffer would warn of episodes that start where the last one ended.
        self._tape.cut_members(self._streams, self._ended)
        if self._mode == AutoresetMode.SAME_STEP:
            return np.ones_like(ended), ended & was_reset
        return ~was_reset, np.zeros_like(ended)


def _first_frames(info: Any) -> np.ndarray:
    """The frame at which each of ale-py's games began."""
    if isinstance(info, list):
        return np.array([_first_frames(member) for member in info])
    return np.asarray(info["frame_number"] - info["episode_frame_number"])


def _nested_as(space: Any, actions: Any) -> Nested:
    """Gymnasium takes any sequence, both for a Tuple's parts and for the members' rows."""
    if isinstance(space, Dict) and isinstance(actions, Mapping):
        return {key: _nested_as(space.spaces.get(key), own) for key, own in actions.items()}
    if isinstance(space, Tuple) and len(actions) == len(space):
        return tuple(map(_nested_as, space.spaces, actions))
    return list(actions) if isinstance(actions, tuple) else actions


def _is_all_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.floating) and bool((value != value).all())


def _row(values: Nested, index: int) -> Nested:
    return map_leaves(lambda rows: rows[index], values)


def _stacked(rows: list[Nested]) -> Nested:
    return map_leaves(lambda *values: np.stack(values), *rows)


def _member_info(info: Mapping[str, Any], index: int) -> Fields:
    """One member's part of an info whose values are arrays, each with a mask under `_key`."""

    def part(values: Any) -> Any:
        if isinstance(values, Mapping):
            return _member_info(values, index)
        return values if values is None or np.isscalar(values) else values[index]

    return {
        key: part(values)
        for key, values in info.items()
        if not (key.startswith("_") and key[1:] in info)
        and (f"_{key}" not in info or info[f"_{key}"][index])
    }


def is_given(info: Mapping[Any, Any], key: Any) -> bool:
    return info.get(key) is not None


def _with_members_own(obs: Nested, found: Any, final: Mask) -> Nested:
    """A copy of the observations with these members' entries in `found`, which is on the host."""
    next_obs = map_leaves(lambda rows: rows.clone() if is_tensor(rows) else rows.copy(), obs)
    for index in np.flatnonzero(final.tolist()).tolist():
        if found[index] is None:
            raise _no_final_obs()
        map_leaves(lambda rows, row, at=index: rows.__setitem__(at, row), next_obs, found[index])
    return next_obs


def _shares_memory(found: Nested, returned: Nested) -> bool:
    def address(leaf: Any) -> int:
        return (leaf.data_ptr() if is_tensor(leaf) else 0) or id(leaf)

    return not set(map(address, leaves(found))).isdisjoint(map(address, leaves(returned)))


def _no_final_obs() -> InputError:
    return InputError("the environment resets in the same step, but info has no 'final_obs'")
