"""Records a Gymnasium environment."""

from typing import Any

import gymnasium

from replaybank._recording.tape import PAST_THE_END, Tape, copied, step_before_reset


class Recorder(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, tape: Tape) -> None:
        super().__init__(env)
        self._tape = tape
        self._obs: Any = None
        self._ended = False
        self._resets_itself = _has_autoreset(env)

    @property
    def spec(self) -> Any:
        """Without this wrapper, which `gymnasium.make` could not put on again."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._tape.buffer.cut(self._tape.name)
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = copied("obs", obs), False
        return obs, info

    def step(self, action: Any) -> Any:
        if self._obs is None:
            raise step_before_reset()
        self._tape.warn_if_copy()
        kept_action = copied("action", action)
        result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        obs, self._obs = self._obs, copied("obs", next_obs)
        if self._ended:  # a filler step, or a step past the end, which is not a real one either
            self._ended = not self._resets_itself
            if self._ended:
                self._tape.warn_once(PAST_THE_END)
            return result
        self._ended = bool(terminated or truncated)
        tape = self._tape
        intervention = tape.intervention(info)
        taken = tape.action_taken(kept_action, intervention)
        step = (obs, taken, reward, self._obs, terminated, truncated)
        tape.buffer.add(*step, stream=tape.name, **tape.extras(info, intervention))
        return result

    def close(self) -> None:
        self._tape.buffer.cut(self._tape.name)
        super().close()


def _has_autoreset(env: gymnasium.Env) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, gymnasium.wrappers.Autoreset):
        env = env.env
    return isinstance(env, gymnasium.wrappers.Autoreset)
