"""Wraps an environment so that its steps are added to a buffer."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from replaybank._arguments import instance_of
from replaybank._errors import InputTypeError
from replaybank._recording.tape import Tape
from replaybank._store.buffer import Buffer


def record(
    env: Any,
    buffer: Buffer,
    *,
    info_keys: Iterable[str] | Mapping[str, Any] = (),
    action_key: str | None = None,
) -> Any:
    """Wrap `env` so that every real step is added to `buffer`, on streams of its own.

    It takes a Gymnasium environment, a vector environment in any autoreset mode, or a parallel or
    turn-based PettingZoo environment. Resetting or closing it cuts its open episodes. In turn-based
    play an agent's reward accumulates until its next turn.

    Args:
        info_keys: keys of each step's `info` to keep as extra fields. For keys that only some steps
            have, pass a dict from each key to its default.
        action_key: the key under which `info` has the action that was really taken, on the steps
            where someone took over. That one is stored, and the field `intervened` marks them.
    """
    instance_of("buffer", buffer, Buffer)
    # An environment's own framework is already imported, and no other need be.
    if _is(env, "pettingzoo", "AECEnv") or _is(env, "pettingzoo", "ParallelEnv"):
        from replaybank._recording.agents import ParallelRecorder, TurnRecorder

        kind: Any = TurnRecorder if _is(env, "pettingzoo", "AECEnv") else ParallelRecorder
    elif _is(env, "gymnasium.vector", "VectorEnv"):
        from replaybank._recording.vector import AtariRecorder, VectorRecorder

        is_atari = _is(env.unwrapped, "ale_py.vector_env", "AtariVectorEnv")
        kind = AtariRecorder if is_atari else VectorRecorder
    elif _is(env, "gymnasium", "Env"):
        from replaybank._recording.single import Recorder

        kind = Recorder
    else:
        raise InputTypeError(
            f"record takes a Gymnasium or PettingZoo environment, not {type(env).__name__}"
        )
    return kind(env, Tape(buffer, info_keys, action_key))


def _is(env: Any, module: str, class_name: str) -> bool:
    return isinstance(env, getattr(sys.modules.get(module), class_name, ()))
