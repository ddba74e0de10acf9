"""A replay buffer that takes and returns TensorDicts in TorchRL's layout."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from replaybank._arguments import as_list, instance_of
from replaybank._batch import Batch, require_device
from replaybank._casting import as_numbers
from replaybank._checkpoint.pickling import from_files, to_files
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Fields, get_at, map_named
from replaybank._optional import require
from replaybank._sampling.mix import Mix, samplers_of
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._sampling.timesteps import Timesteps
from replaybank._sampling.views import Transition
from replaybank._store.buffer import Buffer, store_of

tensordict = require("tensordict", extra="torchrl", purpose="replaybank.integrations.torchrl")
torch = require("torch", extra="torchrl", purpose="replaybank.integrations.torchrl")

__all__ = ["TensorDictReplay"]

_TORCHRL_NAMES = {"id": "index", "weight": "priority_weight", "discount": "gamma"}
_ONE_A_SEQUENCE = {"id", "weight", "source", "relabeled"}


class TensorDictReplay:
    """Writes collectors' TensorDicts to `buffer`, and gives `source`'s batches to loss modules.

    Args:
        source: a Sampler or Mix; by default, uniform transitions from `buffer`.
        batch_size: for iteration, and for `sample` without one.
        observation_keys: with one key it is the buffer's `obs`; with several, `obs` is their dict.
        extra_keys: further root keys to keep as extra fields.
        device: where samples are moved to.
    """

    _trusts_truncated = True  # until a step that goes on has it set

    def __init__(
        self,
        buffer: Buffer,
        source: Sampler | Mix | None = None,
        *,
        batch_size: int | None = None,
        observation_keys: Sequence[str] = ("observation",),
        extra_keys: Sequence[str] = (),
        device: Any = None,
    ) -> None:
        instance_of("buffer", buffer, Buffer)
        self.buffer, self.source = buffer, Sampler(buffer) if source is None else source
        instance_of("source", self.source, Sampler, Mix)
        self._views()
        self._observation_keys, self._extra_keys = map(_root_keys, (observation_keys, extra_keys))
        if not self._observation_keys:
            raise InputError("observation_keys needs at least one key")
        self.batch_size, self._device = batch_size, device

    def add(self, data: Any) -> Any:
        """Add one step for each environment in the batch, and return the ids."""
        instance_of("data", data, tensordict.TensorDictBase)
        return self.extend(data.unsqueeze(-1))

    def extend(self, data: Any) -> Any:
        """Add steps, with time on the last batch axis and a stream for each row of the others."""
        instance_of("data", data, tensordict.TensorDictBase)
        if "steps_to_next_obs" in data and "steps_to_next_obs" not in self._extra_keys:
            raise InputError(
                "these steps are already folded, as by MultiStep; "
                "leave that out, and give the Sampler a Transition(n_step, gamma)"
            )
        rows = data.reshape(-1, data.shape[-1] if data.ndim else 1)
        ids = []
        for stream, steps in enumerate(rows.unbind(0)):
            mask = steps.get(("collector", "mask"), None)
            steps = steps if mask is None else steps[mask.reshape(-1)]
            ids.append(self.buffer.extend(**self._fields(steps), stream=stream))
        return torch.from_numpy(np.concatenate(ids))

    def sample(self, batch_size: int | None = None) -> Any:
        """Ids are "index", weights "priority_weight", and windows' lengths "steps_to_next_obs".

        Sequences and episodes have time as their second batch axis, unless `obs_steps` cuts some
        fields short. A step that padding follows is marked as done.
        """
        size = self.batch_size if batch_size is None else batch_size
        if size is None:
            raise InputError("give batch_size, here or when making the TensorDictReplay")
        fields = dict(self.source.sample(size))
        labels = [name for s in samplers_of(self.source) for name in source_of(s).label_names()]
        shape = _along_time(fields, labels) if self._has_time_axis() else fields["id"].shape
        following = self._observations(fields.pop("next_obs", None))
        if isinstance(fields.get("next"), Batch):
            following.update(fields.pop("next"))
        for name in fields.keys() & {"reward", "terminated", "truncated"}:
            following[name] = fields.pop(name)[..., None]
        if following.keys() >= {"terminated", "truncated"}:
            following["done"] = following["terminated"] | following["truncated"]
        if "discount" in fields:
            fields["steps_to_next_obs"] = self._steps_taken(fields)[:, None]
        root = self._observations(fields.pop("obs", None))
        for name, values in fields.items():
            root[_TORCHRL_NAMES.get(name, name)] = values[:, None] if name == "discount" else values
        tensors = map_named(lambda _, leaf: _as_entry(leaf), {**root, "next": following})
        result = tensordict.TensorDict(tensors, batch_size=shape)
        if self._device is None:
            return result
        require_device(torch, self._device)
        return result.to(self._device)

    def update_tensordict_priority(self, data: Any) -> None:
        """From the "td_error" that loss modules write. With several a row, the largest counts."""
        instance_of("data", data, tensordict.TensorDictBase, Mapping, wanted="TensorDict")
        if "td_error" not in data:
            return
        errors, ids = (as_numbers(key, data[key]) for key in ("td_error", "index"))
        if "step_id" in data and errors.shape[:2] == data["step_id"].shape:
            errors = errors.copy()
            errors[as_numbers("step_id", data["step_id"]) < 0] = 0  # padding
        self.source.update_priorities(
            ids.reshape(len(ids), -1)[:, 0], abs(errors).reshape(len(errors), -1).max(axis=1)
        )

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def __len__(self) -> int:
        return len(self.buffer)

    @property
    def storage(self) -> Any:
        """Has only `device`, which TorchRL's trainers look for here."""
        return SimpleNamespace(device="cpu" if self._device is None else self._device)

    @property
    def write_count(self) -> int:
        """The number of steps ever added."""
        return store_of(self.buffer).next_id

    def state_dict(self) -> dict[str, Any]:
        """The source's checkpoint, as a tensor of bytes for each file."""
        files = to_files(self.source).items()
        return {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the source, which must be built as it was for `state_dict`."""
        instance_of("state", state, Mapping, wanted="dict from state_dict")
        from_files(
            self.source, {name: as_numbers(name, data).tobytes() for name, data in state.items()}
        )

    def _views(self) -> list[Any]:
        views = [sampler.view for sampler in samplers_of(self.source)]
        if any(isinstance(view, Timesteps) for view in views):
            raise InputError(
                "TorchRL pairs an observation with the action taken there, and Timesteps with the "
                "one that led there; use Sequence, or the sampler's own batches"
            )
        return views

    def _has_time_axis(self) -> bool:
        view = self._views()[0]
        return not isinstance(view, Transition) and getattr(view, "obs_steps", None) is None

    def _steps_taken(self, fields: Fields) -> np.ndarray:
        """Each row's number of steps, to which loss modules raise their own gamma.

        Where the discount does not tell it, as after a termination, it has no effect on a target.
        """
        rows = fields.get("source", np.zeros(len(fields["id"]), int))
        gammas, most = np.array([(view.gamma, view.n_step) for view in self._views()]).T[:, rows]
        with np.errstate(all="ignore"):
            taken = np.rint(np.log(fields["discount"], dtype=float) / np.log(gammas))
        return np.asarray(np.where(np.isfinite(taken), taken, most), np.int64)

    def _observations(self, obs: Any) -> Fields:
        if obs is None or len(self._observation_keys) > 1:
            return dict(obs or {})
        return {self._observation_keys[0]: obs}

    def _fields(self, steps: Any) -> Fields:
        plain = steps.detach().cpu().to_dict()

        def get(*path: str) -> Any:
            try:
                return get_at(plain, path)
            except KeyError:
                raise InputError(f"the TensorDict has no {path}; it has {list(plain)}") from None

        def observation(*prefix: str) -> Any:
            found = {key: get(*prefix, key) for key in self._observation_keys}
            return found if len(found) > 1 else found.popitem()[1]

        done = get("next", "done").reshape(-1)
        # Only "done" ends an episode. A flattening trainer sets "truncated" on steps that go on,
        # and the jumps between its rows are noticed anyway.
        reward = get("next", "reward")
        timed_out = plain["next"].get("truncated", done & False).reshape(-1)
        terminated = plain["next"].get("terminated", done & ~timed_out).reshape(-1)
        done, timed_out = done.bool(), timed_out.bool()
        self._trusts_truncated &= not (timed_out & ~done).any()
        return {
            "obs": observation(),
            "action": get("action"),
            "reward": reward.squeeze(1) if reward.ndim > 1 else reward,
            "next_obs": observation("next"),
            "terminated": terminated,
            "truncated": done & (~terminated.bool() | timed_out & self._trusts_truncated),
            **{key: get(key) for key in self._extra_keys},
        }


def _root_keys(keys: Any) -> tuple[str, ...]:
    if (listed := as_list(keys)) is None or not all(isinstance(key, str) for key in listed):
        raise InputTypeError(
            f"keys must be a list of root keys, whose values may be nested, not {keys!r}"
        )
    return tuple(listed)


def _as_entry(array: np.ndarray) -> Any:
    is_text = array.dtype.kind in "OU"
    return (
        tensordict.NonTensorStack.from_list(array.tolist()) if is_text else torch.from_numpy(array)
    )


def _along_time(fields: Fields, labels: list[str]) -> tuple[int, ...]:
    """Fit sequences, in place, to value estimators, which run along the last batch axis."""
    mask: np.ndarray = fields["mask"]
    for name in fields.keys() & {*_ONE_A_SEQUENCE, *labels}:
        fields[name] = fields[name][:, None].repeat(mask.shape[1], axis=1)
    if fields.keys() >= {"terminated", "truncated"}:
        fields["truncated"][:, :-1] |= mask[:, :-1] & ~mask[:, 1:] & ~fields["terminated"][:, :-1]
    return mask.shape
