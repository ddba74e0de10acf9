"""The plain replay buffer, and SQIL's."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from replaybank._arguments import real_number, whole_number
from replaybank._batch import Batch
from replaybank._checkpoint.pickling import from_files, options_of, to_files
from replaybank._errors import InputError, ReplayWarning, warn
from replaybank._nested import map_leaves
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._sampling.selectors import Prioritized
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.storage import FrameStack
from replaybank.integrations.sb3 import _conventions as conventions
from replaybank.integrations.sb3._rows import CountedTransition, normalize_rewards

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated")
_REBUILT = ("steps", "demos", "source")


def seed_or_global(seed: int | None) -> int:
    """The seed, or else one from NumPy's global generator, which the model has just seeded."""
    return int(np.random.randint(2**31)) if seed is None else seed  # noqa: NPY002


class ReplayBuffer(buffers.ReplayBuffer):
    """Takes the place of SB3's ReplayBuffer, DictReplayBuffer and NStepReplayBuffer.

    The keyword arguments go in `replay_buffer_kwargs`. `steps` and `demos` are the Buffers beneath
    it, and `source` is the Sampler or Mix that it draws from.

    Args:
        n_steps, gamma: for n-step returns. SB3 does not pass on the model's own.
        frame_stack, compress, directory: as for Buffer.
        demos: a path, a dict of arrays or a Buffer, with actions on the environment's scale.
        demo_share: their share of each batch.
        demo_options: for `load`, such as `{"time_limit": 500}`.
        priorities: the arguments of Prioritized, for a learner that writes priorities back.
        seed: by default from NumPy's global generator, which the model has just seeded.
    """

    pos: int
    full: bool

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: FrameStack = None,
        compress: bool = False,
        directory: str | None = None,
        demos: Any = None,
        demo_share: float | None = 0.5,
        demo_options: Mapping[str, Any] | None = None,
        priorities: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        rows = max(whole_number("buffer_size", buffer_size) // n_envs, 1)
        # Skipping the parent's constructor skips its arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage  # observations are stored once anyway
        self.handle_timeout_termination = handle_timeout_termination
        # With that option a second learn() writes here. The reset is noticed without it.
        self.dones: Any = defaultdict(bool)
        self.n_steps, self.gamma = whole_number("n_steps", n_steps), gamma
        self._priorities = None if priorities is None else dict(priorities)
        self._demo_share = (
            None if demo_share is None else real_number("demo_share", demo_share, 0, 1)
        )
        if demos is not None and demo_share is None and priorities is None:
            raise InputError("demo_share=None draws by priority, so it needs priorities beside it")
        storage = {"frame_stack": frame_stack, "compress": compress, "directory": directory}
        self._transposed: list[str] = []
        if demos is not None:
            options = {**storage, **(demo_options or {})}
            demos, self._transposed = conventions.demonstrations(
                demos, observation_space, action_space, options
            )
            store_of(demos).is_saved_in_pickles = True  # model.save pickles these arguments
        self._build({"capacity": rows * n_envs, **storage}, demos, seed_or_global(seed))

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
        done = np.asarray(done, bool).reshape(-1)
        terminated, truncated = done, np.zeros(len(done), bool)
        if self.handle_timeout_termination and np.count_nonzero(done):
            terminated = done & ~np.array(
                [info.get("TimeLimit.truncated", False) for info in infos], bool
            )
            truncated = done & ~terminated
        self.steps.add_vector(
            conventions.in_shape(obs, self.observation_space),
            conventions.in_shape(action, self.action_space),
            np.reshape(reward, -1),
            conventions.in_shape(next_obs, self.observation_space),
            terminated,
            truncated,
            **self._extras(infos),
        )
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw rows, as SB3's tuple of tensors. `env` is a VecNormalize."""
        return self.as_samples(self.draw(batch_size, env), env)

    def draw(self, batch_size: int, env: Any = None, beta: float | None = None) -> Batch:
        """The rows with their ids and weights, for `as_samples`. `env` is a VecNormalize."""
        batch = self.source.sample(batch_size, beta=beta)
        if self._normalizes_rewards(env):
            normalize = functools.partial(self._normalize_reward, env=env)
            normalize_rewards(batch, normalize, self.gamma or 0.0)
        vars(batch).pop("_rewards", None)
        return batch

    def as_samples(self, batch: Batch, env: Any = None) -> Any:
        """SB3's tuple of tensors, for rows from `draw`."""

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(self.device)

        def observations(values: Any) -> Any:
            return map_leaves(tensor, self._normalize_obs(conventions.as_columns(values), env))

        discounts = None
        if "_taken" in batch and self.n_steps > 1:
            discounts = tensor(
                np.float32(self.gamma) ** batch["_taken"].astype(np.float32)[:, None]
            )
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations(batch.obs),
            tensor(batch.action.reshape(len(batch.action), -1)),
            observations(batch.next_obs),
            tensor(batch.terminated.astype(np.float32)[:, None]),
            tensor(batch.reward[:, None]),
            discounts,
        )

    def size(self) -> int:
        """The steps held for each environment, without the demonstrations."""
        return len(self.steps) // int(self.n_envs)

    def reset(self) -> None:
        """Drop the agent's steps. The demonstrations stay."""
        super().reset()
        self.steps.clear()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        demos = self.demos
        state["_saved"] = {
            "steps": options_of(self.steps),
            "demos": None if demos is None else (options_of(demos), store_of(demos).sealed),
            "files": to_files(self.source),
            "were_shared": demos is not None and store_of(demos).storage.shared,
        }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        saved, demos = self.__dict__.pop("_saved"), None
        if saved["demos"] is not None:
            demos = Buffer(**saved["demos"][0])
            store_of(demos).sealed = saved["demos"][1]
        self._build(saved["steps"], demos, 0)
        from_files(self.source, saved["files"])
        if saved.get("were_shared"):
            warn(
                "the demonstrations were a shared buffer, but this replay buffer has its own copy "
                "of them as they were saved; later ones reach it only through replay_buffer.demos"
            )

    def _build(self, options: dict[str, Any], demos: Buffer | None, seed: int) -> None:
        like = (self.observation_space, conventions.stored_action_space(self.action_space))
        self.steps, self.demos = Buffer(like=like, **options), demos
        self.source: Sampler | Mix
        if demos is None:
            self.source = self._sampler(self.steps, False, seed)
            return
        samplers = {"demo": self._sampler(demos, True), "online": self._sampler(self.steps, False)}
        share = self._demo_share
        self.source = Mix(
            samplers,
            "priority" if share is None else {"demo": share, "online": 1 - share},
            seed=seed,
        )

    def _sampler(self, buffer: Buffer, is_demo: bool, seed: int | None = None) -> Sampler:
        select = None
        transform: dict[str, Any] = dict.fromkeys(
            self._transposed * is_demo, conventions.channels_first
        )
        if self._priorities is not None:
            settings = dict(self._priorities)
            demo_epsilon = settings.pop("demo_epsilon", 1.0)
            select = Prioritized(**{**settings, "epsilon": demo_epsilon} if is_demo else settings)
        if is_demo and isinstance(self.action_space, spaces.Box):
            transform["action"] = functools.partial(
                conventions.scaled_actions, space=self.action_space
            )
        if self.n_steps > 1 and self.gamma is None:
            raise InputError(
                "n_steps needs gamma beside it in replay_buffer_kwargs: the model's own"
            )
        many = self.n_steps > 1
        view = CountedTransition(
            self.n_steps, self.gamma if many else None, one_step=many and select is not None
        )
        options = self._sampler_options(is_demo)
        sampler = Sampler(
            buffer, select, view, transform=transform or None, fields=_FIELDS, seed=seed, **options
        )
        source_of(sampler).view_is_fixed = "SB3 discounts by its own n_steps and gamma"
        return sampler

    def _sampler_options(self, is_demo: bool) -> dict[str, Any]:
        return {}

    def _extras(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        return {}

    def _normalizes_rewards(self, env: Any) -> bool:
        return env is not None and bool(env.norm_reward)


class SQILReplayBuffer(ReplayBuffer):
    """SQIL: demonstrations are rewarded 1 and the agent's own steps 0, whatever they earned.

    Args:
        expert_data: a path, a Buffer, or a dict of `obs`, `acts`, `next_obs` and `dones`.
    """

    def __init__(self, *arguments: Any, expert_data: Any = None, **options: Any) -> None:
        demos = options.pop("demos", None)
        demos = expert_data if demos is None else demos
        if demos is None:
            raise InputError("SQILReplayBuffer needs expert_data in replay_buffer_kwargs")
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "there are no rewards|every reward is on", ReplayWarning
            )
            super().__init__(*arguments, demos=demos, **options)

    def _sampler_options(self, is_demo: bool) -> dict[str, Any]:
        return {"reward": float(is_demo)}

    def _normalizes_rewards(self, env: Any) -> bool:
        return False  # VecNormalize's scale is that of the environment's rewards
