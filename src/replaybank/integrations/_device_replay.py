"""Replay as tensors on a device, for simulators that step thousands of environments there."""

from typing import Any

import numpy as np

from replaybank._arguments import instance_of, real_number, seed_sequence, whole_number
from replaybank._batch import Batch, require_device
from replaybank._checkpoint.pickling import from_files, to_files
from replaybank._device.buffers import demo_column, put_demos, to_buffer
from replaybank._device.face import OnDevice, device_store_of
from replaybank._device.fields import torch
from replaybank._device.store import DeviceStore, Settings
from replaybank._store.buffer import Buffer


class DeviceReplay(OnDevice):
    """Holds about `capacity` steps of `num_envs` environments as tensors on `device`.

    `add` and `sample` never wait for the device, and can be compiled or captured in a CUDA graph.
    Each observation is stored once, and an episode's final one takes the place of a step.

    Args:
        n_step, gamma: rows are those of `Transition(n_step, gamma)`.
        demos: a Buffer, whose steps are copied to the device now, and fix the shapes and dtypes.
            Without it, the first step fixes them.
        demo_share: their exact share of each batch, with a remainder carried to the next.
        seed: gives the same batches on every device.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        *,
        device: Any,
        n_step: int = 1,
        gamma: float,
        demos: Buffer | None = None,
        demo_share: float = 0.5,
        seed: int | None = None,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs)
        sizes = whole_number("capacity", capacity, num_envs), num_envs
        view = whole_number("n_step", n_step), real_number("gamma", gamma, 0, 1)
        share = real_number("demo_share", demo_share, 0, 1)
        counter = int(seed_sequence(seed).generate_state(1, np.uint64)[0]) >> 2
        device = _resolved(device)
        if demos is not None:
            instance_of("demos", demos, Buffer)
        column = None if demos is None else demo_column(demos)
        settings = Settings(*sizes, *view, share, len(column.flags) if column else 0)
        super().__init__(DeviceStore(settings, device, counter))
        if column:
            put_demos(device_store_of(self), column)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        next_known: Any = None,
    ) -> None:
        """Add one step of every environment, from tensors with a row for each, or dicts of them.

        Either flag ends an episode, and `next_obs` is then its final observation. If `obs` is not
        the previous `next_obs`, the previous step becomes truncated. Rows outside the mask
        `next_known` end their episodes, and their `next_obs` is ignored.
        """
        device_store_of(self).add(obs, action, reward, next_obs, terminated, truncated, next_known)

    def sample(self, batch_size: int) -> Batch:
        """Draw transitions, uniformly among the steps that can be served, as tensors.

        With `demos`, `source` is 0 in their rows and 1 in the others. If every step so far is
        truncated with an unknown `next_obs`, which only the device knows, the demonstrations
        fill the batch; without any, its rewards, observations and actions are NaN.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number("batch_size", batch_size)
        batch = Batch.__new__(Batch)  # its __init__ may call JAX, which cannot be compiled
        batch.__dict__.update(device_store_of(self).sample(batch_size))
        return batch

    def to_buffer(self) -> Buffer:
        """A Buffer with copies of the steps, less the demonstrations. Environment i is stream i."""
        store = device_store_of(self)
        store.require_values("to_buffer")
        with store.locked():
            store.settle()
            return to_buffer(store)

    def __len__(self) -> int:
        """The number of steps held, less the demonstrations. It waits for the device."""
        store = device_store_of(self)
        store.require_values("len")
        with store.locked():
            store.settle()
            return int(store.flags[: store.demo_start].count_nonzero())

    def __bool__(self) -> bool:  # or else `if replay` would wait
        return True

    @property
    def nbytes(self) -> int:
        """The memory that it holds on the device. The first step, or `demos`, allocates it all."""
        return device_store_of(self).nbytes

    def __getstate__(self) -> tuple[Any, ...]:
        store = device_store_of(self)
        others = {name: value for name, value in vars(self).items() if value is not store}
        return store.settings._asdict(), str(store.device), to_files(self), others

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        settings, device, files, others = state
        OnDevice.__init__(self, DeviceStore(Settings(**settings), _resolved(device), 0))
        from_files(self, files)
        vars(self).update(others)

    def __repr__(self) -> str:
        store = device_store_of(self)
        sizes = f"{store.num_envs:,} environments, capacity {store.settings.capacity:,}"
        return f"<DeviceReplay of {sizes}, on {store.device}>"


def _resolved(device: Any) -> Any:
    """The device with its index, since "cuda" alone may be another one in each thread."""
    instance_of("device", device, str, int, torch.device, wanted="torch.device or its name")
    require_device(torch, device)
    return torch.empty(0, device=device).device
