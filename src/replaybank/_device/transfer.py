"""Takes a host buffer's batches to a device; to CUDA through pinned memory, on a side stream."""

import contextlib
from typing import Any

import numpy as np

from replaybank._batch import Batch, mapped, require_device, require_float
from replaybank._device.fields import Tensor, torch
from replaybank._nested import leaves
from replaybank._store.placement import Shared


def transfer_to(device: Any, dtype: Any) -> "Transfer":
    require_device(torch, device)
    return CudaTransfer(device, dtype) if is_cuda(device) else Transfer(device, dtype)


def is_cuda(device: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # require_device says what fails
        return device is not None and torch.device(device).type == "cuda"
    return False


class Transfer:
    """One thread calls `sample` and `start`, and the thread that uses the batch calls `finish`."""

    def __init__(self, device: Any, dtype: Any) -> None:
        if dtype is not None:
            require_float(torch, dtype)
        self._device, self._dtype = device, dtype

    def enter_thread(self) -> None:
        """Prepare a new thread for `sample` and `start`."""

    def sample(self, source: Any, size: int) -> Batch:
        """A batch for the next `start`, and for nothing else."""
        batch: Batch = source.sample(size)
        return batch

    def start(self, batch: Batch) -> tuple[Batch, Any]:
        """The arguments of `finish`."""
        return batch.to_torch(self._device, self._dtype), None

    def finish(self, batch: Batch, copied: Any) -> Batch:
        return batch


class _Stage:
    """Pinned memory for one batch, by dotted name, and the event that ends the copy out of it."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._copied: Any = None

    def await_copy(self) -> None:
        """Call this before any write to the tensors."""
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None

    def note_copy(self, stream: Any) -> Any:
        self._copied = stream.record_event(torch.cuda.Event(blocking=True))  # which does not spin
        return self._copied


class CudaTransfer(Transfer):
    """Two stages take turns, so one is filled while the other is copied."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self._stream = torch.cuda.Stream(device)
        super().__init__(self._stream.device, dtype)  # with its index, which threads do not share
        self._stages = [_Stage(), _Stage()]

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._device)  # or every rank would also take memory on device 0

    def sample(self, source: Any, size: int) -> Batch:
        if type(source).__module__.partition(".")[0] != "replaybank":  # a subclass may lack `out`
            return super().sample(source, size)
        (stage := self._stages[0]).await_copy()
        arrays = Shared({name: tensor.numpy() for name, tensor in stage.tensors.items()})
        batch: Batch = source.sample(size, out=arrays)
        return batch

    def start(self, batch: Batch) -> tuple[Batch, Any]:
        (stage := self._stages[0]).await_copy()
        self._stages.reverse()
        spare, stage.tensors = stage.tensors, {}

        def send(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):  # ids and text stay NumPy
                return leaf
            pinned = spare.pop(name, None)
            if pinned is None or (pinned.shape, pinned.dtype) != (leaf.shape, leaf.dtype):
                pinned = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu", pin_memory=True)
            if pinned.data_ptr() != leaf.data_ptr():  # or the draw has placed it
                np.copyto(pinned.numpy(), leaf.numpy())  # PyTorch's copy would start its threads
            stage.tensors[name] = pinned
            sent = pinned.to(self._device, non_blocking=True)
            return sent.to(self._dtype) if self._dtype and sent.is_floating_point() else sent

        with torch.cuda.stream(self._stream):
            return mapped(send, batch.to_torch()), stage.note_copy(self._stream)

    def finish(self, batch: Batch, copied: Any) -> Batch:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for leaf in leaves(batch):
            if isinstance(leaf, torch.Tensor):
                leaf.record_stream(stream)  # or a later copy could reuse its memory too soon
        return batch
