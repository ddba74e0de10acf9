"""Records a Gymnasium vector environment, in any autoreset mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper

from replaybank._casting import as_flags
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._recording.tape import PAST_THE_END, Tape, copied, step_before_reset

_NO_FINAL_INFO = (
    "the environment resets in the same step, but info has no 'final_info', so at an episode's "
    "end info_keys and action_key may record the next episode's values; use next-step autoreset"
)


class VectorRecorder(VectorWrapper):
    def __init__(self, env: VectorEnv, tape: Tape) -> None:
        super().__init__(env)
        self._tape = tape
        self._streams = [tape.stream(index) for index in range(env.num_envs)]
        # Metadata can be a class's, and so shared with other vectors of the same environment.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._obs: Nested = None
        self._ended = np.zeros(env.num_envs, bool)  # whose next step will not be a real one
        # Such workers carry out a pending autoreset even after a manual reset.
        self._reset_leaves_filler = (
            self._mode == AutoresetMode.NEXT_STEP
            and isinstance(env.unwrapped, AsyncVectorEnv)
            and not env.unwrapped.shared_memory
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # read first, since reset may pop it
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, copied("obs", obs)
        restarted = np.ones(self.num_envs, bool)
        if mask is not None and before is not None:
            # Some environments ignore the mask and reset every member.
            restarted = np.asarray(mask, bool) | _changed_rows(before, self._obs)
        for index in np.flatnonzero(restarted):
            self._tape.buffer.cut(self._streams[index])
        if not self._reset_leaves_filler:
            self._ended &= ~restarted
        return obs, info

    def step(self, actions: Any) -> Any:
        if self._obs is None:
            raise step_before_reset()
        self._tape.warn_if_copy()
        kept_actions = copied("action", _nested_as(self.single_action_space, actions))
        result = returned, rewards, terminated, truncated, info = self.env.step(actions)
        obs, self._obs = self._obs, copied("obs", returned)
        ended = as_flags("terminated", terminated) | as_flags("truncated", truncated)
        next_obs, (real, final) = self._obs, self._real_and_final(ended, info)
        self._ended = ended & ~final | self._ended & (self._mode == AutoresetMode.DISABLED)
        if self._mode == AutoresetMode.DISABLED and not real.all():
            self._tape.warn_once(PAST_THE_END)
        if final.any():
            next_obs = _with_final_observations(next_obs, info, final)
        if real.any():
            extras: Fields = {}
            if self._tape.defaults or self._tape.action_key is not None:
                kept_actions, extras = self._from_info(kept_actions, info, real, final)
            step = (obs, kept_actions, rewards, next_obs, terminated, truncated)
            self._tape.buffer.add_vector(*step, streams=self._streams, where=real, **extras)
        return result

    def close(self, **options: Any) -> None:
        for stream in self._streams:
            self._tape.buffer.cut(stream)
        super().close(**options)

    def _real_and_final(self, ended: np.ndarray, info: Any) -> tuple[np.ndarray, np.ndarray]:
        """The members that took a real step, and those whose next_obs is in `info`."""
        return ~self._ended, ended & (self._mode == AutoresetMode.SAME_STEP)

    def _from_info(
        self, actions: Nested, info: Any, real: np.ndarray, final: np.ndarray
    ) -> tuple[Nested, Fields]:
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
        members, filler = range(self.num_envs), next(iter(rows.values()))
        if taken:
            actions = _stacked([taken.get(index, _row(actions, index)) for index in members])
        return actions, _stacked([copied("", rows.get(index, filler)) for index in members])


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
        for index in np.flatnonzero(self._ended):
            self._tape.buffer.cut(self._streams[index])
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


def _with_final_observations(returned: Nested, info: Any, final: np.ndarray) -> Nested:
    next_obs = map_leaves(np.copy, returned)
    for index in np.flatnonzero(final):
        found = info[index].get("final_obs") if isinstance(info, list) else None
        found = info["final_obs"][index] if "final_obs" in info else found
        if found is None:
            raise InputError("the environment resets in the same step, but info has no 'final_obs'")
        map_leaves(lambda rows, row, at=index: rows.__setitem__(at, row), next_obs, found)
    return next_obs


def _changed_rows(before: Nested, after: Nested) -> np.ndarray:
    pairs = zip(leaves(before), leaves(after), strict=True)
    changed = [((a != b) & (a == a)).reshape(len(a), -1).any(axis=1) for a, b in pairs]
    return np.asarray(np.any(changed, axis=0))
