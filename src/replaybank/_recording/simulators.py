"""Records simulators that step all their environments as tensors: Isaac Lab's and ManiSkill's."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper

from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._recording.masks import Mask
from replaybank._recording.tape import Tape, copied
from replaybank._recording.vector import Members, is_given

# What `gymnasium.make` puts on, which changes nothing but has no `env_ids`.
_CHECKERS = (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)
_ONLY_OBS = (gymnasium.ObservationWrapper.step, VectorObservationWrapper.step)


def simulator_recorder(env: Any) -> "type[_Simulator] | None":
    """The recorder for a simulator with `num_envs`, told by its attributes; None for others."""
    if isinstance(env, VectorEnv):
        return ManiSkillRecorder if _autoreset_layer(env) else None
    if not isinstance(env, gymnasium.Env):
        return RslRlRecorder if hasattr(env, "get_observations") else None
    base = env.unwrapped
    single = getattr(base, "single_observation_space", None)
    spaces = (vars(layer).get("_observation_space") for layer in _layers(env))
    if single is not None and any(space is single for space in spaces):
        return None  # ManiSkill's CPUGymWrapper makes it an ordinary environment
    # Scripts give ordinary environments some of these attributes too.
    is_batched = single is not None or hasattr(base, "device") or "autoreset_mode" in base.metadata
    has_members = is_batched and isinstance(base.num_envs, int) and base.num_envs > 1
    return SimulatorRecorder if has_members or _is_isaac(base) or _is_maniskill(base) else None


class _Simulator(Members):
    """Unlike Gymnasium's wrappers it passes on attributes, such as `num_envs` and `device`."""

    _is_simulator = True

    def __init__(self, env: Any, tape: Tape, mode: AutoresetMode) -> None:
        super().__init__(env, tape, mode)
        self._base = base = getattr(env, "unwrapped", env)
        self._latest: Any = None
        is_on = getattr(getattr(base, "cfg", None), "compute_final_obs", False)
        self._withholds = not (is_on or isinstance(env, VectorEnv))
        if hasattr(base, "possible_agents"):
            raise InputError(
                "this simulator has several agents in each environment; record the result of "
                "Isaac Lab's multi_agent_to_single_agent"
            )
        for layer in _layers(env) if mode == AutoresetMode.SAME_STEP else ():
            if layer is _autoreset_layer(env):
                break
            if type(layer).step in _ONLY_OBS:
                self._why_unusable = (
                    f"{type(layer).__name__} changes the observations but not the final ones in "
                    "info; record the environment that is inside it"
                )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env if hasattr(self.env, name) else self._base, name)

    def step(self, actions: Any) -> Any:
        if self._latest is not None and self._base.obs_buf is not self._latest:
            # It was reset behind the recorder's back. The members that changed will be cut.
            self._obs = self._tape.kept("obs", self._base.obs_buf)
        result = super().step(actions)
        self._watch(result[0])
        return result

    def _began(self, obs: Nested, restarted: Any = None, is_sure: bool = True) -> None:
        super()._began(obs, restarted, is_sure)
        self._watch(obs)

    def _watch(self, obs: Nested) -> None:
        """Isaac Lab keeps the observations that it last returned."""
        self._latest = obs if getattr(self._base, "obs_buf", None) is obs else None

    def _kept_actions(self, actions: Any) -> Nested:
        kept = self._tape.kept("action", actions)
        space = getattr(self._base, "single_action_space", None)
        if len(self._streams) == 1 and leaves(kept)[0].shape == getattr(space, "shape", None):
            return map_leaves(lambda action: action[None], kept)  # ManiSkill takes it unbatched
        return kept

    def _from_info(self, actions: Nested, info: Any, real: Mask, final: Mask) -> tuple[Any, Fields]:
        """ManiSkill's `final_info` is the whole step's. Other keys need not have rows."""
        tape, of_step = self._tape, {**info, **info.get("final_info", {})}
        keys = [key for key in (*tape.defaults, tape.action_key) if is_given(of_step, key)]
        wanted = {key: copied(f"info[{key!r}]", of_step[key]) for key in keys}
        wanted = map_leaves(lambda a: a if a.ndim else a.repeat(len(real)), wanted)
        if tape.action_key is None:  # then no member need be looked at by itself
            absent = {key: v for key, v in tape.extras(wanted, None).items() if key not in wanted}
            repeated = map_leaves(lambda a: a[None].repeat(len(real), 0), copied("", absent))
            return actions, {**repeated, **wanted}
        if is_given(of_step, mask := f"_{tape.action_key}"):
            wanted[mask] = copied(mask, of_step[mask])
        return super()._from_info(actions, wanted, real, final & False)


class SimulatorRecorder(_Simulator, gymnasium.Wrapper):
    """For Isaac Lab, and for ManiSkill without its vector wrapper."""

    def __init__(self, env: gymnasium.Env, tape: Tape) -> None:
        gymnasium.Wrapper.__init__(self, env)
        if (mode := _mode_of(env.unwrapped)) is None:
            raise InputError(
                "record cannot tell whether this simulator resets its environments itself; set "
                'its metadata["autoreset_mode"] to "SameStep", "NextStep" or "Disabled"'
            )
        _Simulator.__init__(self, env, tape, mode)

    @property
    def spec(self) -> Any:
        return self.env.spec

    def reset(self, *, env_ids: Any = None, **options: Any) -> Any:
        if env_ids is None:
            return super().reset(**options)
        env = next(layer for layer in _layers(self.env) if not isinstance(layer, _CHECKERS))
        obs, info = env.reset(env_ids=env_ids, **options)
        self._began(obs, env_ids)
        return obs, info


class ManiSkillRecorder(_Simulator, VectorWrapper):
    def __init__(self, env: VectorEnv, tape: Tape) -> None:
        VectorWrapper.__init__(self, env)
        # Its metadata says same-step even without auto_reset.
        resets = _autoreset_layer(env).auto_reset
        mode = AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
        _Simulator.__init__(self, env, tape, mode)


class RslRlRecorder(_Simulator):
    """For a step that returns the observations first, and `reward, dones, extras` last."""

    def __init__(self, env: Any, tape: Tape) -> None:
        vars(self)["env"] = env
        super().__init__(env, tape, AutoresetMode.SAME_STEP)

    def __setattr__(self, name: str, value: Any) -> None:
        """A runner assigns `episode_length_buf`."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)

    def get_observations(self) -> Any:
        result = self.env.get_observations()
        self._began(_first(result), slice(0))  # nobody is reset, but there may be fresh noise
        return result

    def reset(self, *arguments: Any, **options: Any) -> Any:
        result = self.env.reset(*arguments, **options)
        self._began(_first(result))
        return result

    def step(self, actions: Any) -> Any:
        if self._obs is None:  # the environment has reset itself
            self.get_observations()
        return super().step(actions)

    def _outcome(self, result: Any) -> tuple[Any, ...]:
        obs, *_, reward, dones, extras = result
        dones = dones != 0
        timeouts = dones & (extras["time_outs"] != 0 if "time_outs" in extras else False)
        return obs, reward, dones & ~timeouts, timeouts, extras


def _first(result: Any) -> Nested:
    return result[0] if isinstance(result, tuple) else result


def _layers(env: Any) -> Iterator[Any]:
    """A wrapper, and all that it wraps."""
    while env is not None:
        yield env
        env = vars(env).get("env")


def _autoreset_layer(env: Any) -> Any:
    """The ManiSkillVectorEnv among these layers, or None."""
    names = ("auto_reset", "ignore_terminations")
    return next((own for own in _layers(env) if all(hasattr(own, name) for name in names)), None)


def _is_isaac(base: Any) -> bool:
    return bool(getattr(base, "is_vector_env", False))


def _is_maniskill(base: Any) -> bool:
    return hasattr(base, "elapsed_steps") and hasattr(base, "obs_mode") and not _is_isaac(base)


def _mode_of(base: Any) -> AutoresetMode | None:
    if _is_maniskill(base):  # its vector wrapper writes another mode into the class's metadata
        return AutoresetMode.DISABLED
    if "autoreset_mode" in base.metadata:
        return AutoresetMode(base.metadata["autoreset_mode"])
    return AutoresetMode.SAME_STEP if _is_isaac(base) else None
