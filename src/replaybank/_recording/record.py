"""Wraps an environment so that its steps are added to a buffer."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from replaybank._arguments import instance_of
from replaybank._device.face import OnDevice
from replaybank._errors import InputError, InputTypeError
from replaybank._optional import require
from replaybank._recording.tape import Tape
from replaybank._store.buffer import Buffer


def record(
    env: Any,
    buffer: Buffer | OnDevice,
    *,
    info_keys: Iterable[str] | Mapping[str, Any] = (),
    action_key: str | None = None,
) -> Any:
    """Wrap `env` so that every real step is added to `buffer`, on streams of its own.

    It takes a Gymnasium environment, a vector environment in any autoreset mode, or a parallel or
    turn-based PettingZoo environment. Resetting or closing it cuts its open episodes. In turn-based
    play an agent's reward accumulates until its next turn.

    It also takes Isaac Lab's and ManiSkill's environments, and those in the style of rsl_rl. Final
    observations that they withhold are stored as unknown, with a warning. For these and for vector
    environments, `buffer` may be a DeviceReplay.

    Args:
        info_keys: keys of each step's `info` to keep as extra fields. For keys that only some steps
            have, pass a dict from each key to its default.
        action_key: the key under which `info` has the action that was really taken, on the steps
            where someone took over. That one is stored, and the field `intervened` marks them.
    """
    instance_of("buffer", buffer, Buffer, OnDevice, wanted="Buffer or DeviceReplay")
    kind = _recorder_for(env)
    if isinstance(buffer, Buffer):
        return kind(env, Tape(buffer, info_keys, action_key))
    from replaybank._recording.device_tape import DeviceTape

    if not hasattr(kind, "count_in"):
        raise InputError(
            "a DeviceReplay takes a step of many environments at once; record a vector environment "
            "or a simulator, or record to a Buffer"
        )
    return kind(env, DeviceTape(buffer, kind.count_in(env), info_keys, action_key))


def _recorder_for(env: Any) -> Any:
    # An environment's own framework is already imported, and no other need be.
    if _is(env, "pettingzoo", "AECEnv") or _is(env, "pettingzoo", "ParallelEnv"):
        from replaybank._recording.agents import ParallelRecorder, TurnRecorder

        return TurnRecorder if _is(env, "pettingzoo", "AECEnv") else ParallelRecorder
    is_vector, is_single = _is(env, "gymnasium.vector", "VectorEnv"), _is(env, "gymnasium", "Env")
    is_known = is_vector or is_single or hasattr(env, "get_observations")
    if is_known and hasattr(env.unwrapped if is_single else env, "num_envs"):
        require("gymnasium", extra="gymnasium", purpose="recording a simulator")
        from replaybank._recording.simulators import simulator_recorder

        if kind := simulator_recorder(env):
            return kind
    if is_vector:
        from replaybank._recording.vector import AtariRecorder, VectorRecorder

        is_atari = _is(env.unwrapped, "ale_py.vector_env", "AtariVectorEnv")
        return AtariRecorder if is_atari else VectorRecorder
    if is_single:
        from replaybank._recording.single import Recorder

        return Recorder
    raise InputTypeError(
        f"record takes a Gymnasium or PettingZoo environment, or a simulator's, not "
        f"{type(env).__name__}; if that wraps one, record the environment inside it"
    )


def _is(env: Any, module: str, class_name: str) -> bool:
    return isinstance(env, getattr(sys.modules.get(module), class_name, ()))
