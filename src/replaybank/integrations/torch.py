"""Batches for PyTorch: as an IterableDataset, or drawn ahead in a background thread."""

import itertools
import os
import queue
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from replaybank._arguments import instance_of, whole_number
from replaybank._batch import Batch, require_float
from replaybank._device.transfer import Transfer, is_cuda, transfer_to
from replaybank._errors import InputError, InputTypeError, warn
from replaybank._optional import require
from replaybank._sampling.epochs import Epoch, part_of, parts_behind
from replaybank._sampling.mix import Mix, mixer_of, samplers_of
from replaybank._sampling.sampler import BaseSampler, Sampler, source_of
from replaybank._store.buffer import store_of
from replaybank._store.rate_limit import STOP_WAITING
from replaybank.integrations._device_replay import DeviceReplay

torch = require("torch", extra="torch", purpose="replaybank.integrations.torch")

__all__ = ["DeviceReplay", "Prefetcher", "ReplayDataset"]
DeviceReplay.__module__ = __name__  # so that pickles name the public path

_LONGEST_CLOSE = 5.0  # seconds; a thread that is stuck in a callback, or on a lock, is left behind
_NO_CUDA_IN_WORKERS = (
    "A forked worker cannot use CUDA: leave out device=, give the DataLoader pin_memory=True, and "
    "move each batch with to_torch(device); or use Prefetcher"
)
_COMPARED: Counter[str] = Counter()  # how often this rank has compared an epoch of each name


class ReplayDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined]
    """Yields `batches` batches of tensors from a Sampler or Mix, or goes on for ever.

    Give a DataLoader `batch_size=None`. Its workers each draw different batches: from the steps of
    a shared buffer as they arrive, and otherwise from those held when the workers started.
    Priorities belong to a sampler, so later updates never reach a worker. A worker's
    batches follow from the source's seed, PyTorch's seed and the process's rank.

    Given an epoch in place of the source and batch size, every pass yields the batches that the
    epoch has yet to give, in its order, and workers divide them. `device` and `dtype` are as for
    Prefetcher; a forked worker cannot use CUDA.
    """

    _dtype = None  # for pickles that are older than it
    _rank = 0  # of the process that pickled it, since a spawned worker is in no process group

    def __init__(
        self,
        source: BaseSampler[Any] | Mix | Epoch,
        batch_size: int | None = None,
        *,
        batches: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if dtype is not None:
            require_float(torch, dtype)
        if is_cuda(device) and torch.device(device).index is None and torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())  # a worker's would be 0
        self._batch_size = _checked_size(source, batch_size)
        self._batches = None if batches is None else whole_number("batches", batches, 0, 2**62)
        if isinstance(source, Epoch):
            _compare_with_other_ranks(source)
            source = part_of(source, slice(self._batches))
            self._batches = len(source)
        self._source, self._device, self._dtype, self._passes = source, device, dtype, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rank": _rank()}

    def __len__(self) -> int:
        return _length(self._batches)

    def __bool__(self) -> bool:  # or else an endless one would raise
        return True

    def __iter__(self) -> Iterator[Batch]:
        source, worker, first, step = self._source, torch.utils.data.get_worker_info(), 0, 1
        if worker is not None:
            first, step = worker.id, worker.num_workers
            self._passes += 1  # a persistent worker keeps its seed from one pass to the next
            drawn_from = parts_behind(source)[0] if isinstance(source, Epoch) else source
            _reseed(drawn_from, [worker.seed, self._passes], _rank() or self._rank)
            if worker.id == 0 and not isinstance(source, Epoch):
                _warn_of_frozen_priorities(source)
        try:
            transfer = transfer_to(self._device, self._dtype)
        except InputError as error:
            if worker is None or not is_cuda(self._device):
                raise
            raise InputError(f"{error}. {_NO_CUDA_IN_WORKERS}") from error
        which = slice(first, self._batches, step)
        for batch in _batches(source, self._batch_size, which, transfer):
            yield transfer.finish(*transfer.start(batch))


class Prefetcher(Iterator[Batch]):
    """Keeps up to `depth` batches of tensors ready, drawn by a background thread.

    So a batch can predate the last `depth + 1` priority updates. An error in the thread is raised
    by the `next` that would have given its batch. Use it in a `with` block, or call `close`.
    Given an epoch in place of the source and batch size, it has a length, and ends.

    `dtype` casts floats, as in Batch.to_torch. For a CUDA device, rows are drawn into pinned memory
    that is reused, and copied on a stream of its own. A batch is ready for the stream that is
    current when `next` gives it.
    """

    def __init__(
        self,
        source: BaseSampler[Any] | Mix | Epoch,
        batch_size: int | None = None,
        *,
        depth: int = 2,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        size, self._transfer = _checked_size(source, batch_size), transfer_to(device, dtype)
        batches = _batches(source, size, slice(0, None, 1), self._transfer)
        self._length = len(batches) if isinstance(batches, Epoch) else None
        self._ready: queue.Queue[Any] = queue.Queue(whole_number("depth", depth))
        self._stop, self._pid = threading.Event(), os.getpid()
        if isinstance(source, Epoch):
            _compare_with_other_ranks(source)
        # The thread knows nothing of this object, so dropping the object can stop the thread.
        arguments = (batches, self._transfer, self._ready, self._stop)
        thread = threading.Thread(target=_fill, args=arguments, daemon=True)
        self._finalizer = weakref.finalize(
            self, _shut_down, thread, self._ready, self._stop, self._pid
        )
        thread.start()

    def __len__(self) -> int:
        return _length(self._length)

    def __bool__(self) -> bool:  # or else an endless one would raise
        return True

    def __next__(self) -> Batch:
        if os.getpid() != self._pid:
            raise InputError("a Prefetcher's thread does not survive a fork; make a new one here")
        while not self._stop.is_set():
            try:
                item = self._ready.get(timeout=0.1)
            except queue.Empty:
                continue
            if not isinstance(item, BaseException):
                return self._transfer.finish(*item)
            self.close()
            raise item
        raise StopIteration

    def close(self) -> None:
        """Stop the thread, and wait for it, though for no more than a few seconds."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_size(source: Any, batch_size: Any) -> int:
    """The batch size that goes with a source; 0 for an epoch, which has its own."""
    wanted = "Sampler, Mix or ShardedReplay, or an epoch of one"
    instance_of("source", source, BaseSampler, Mix, Epoch, wanted=wanted)
    if not isinstance(source, Epoch):
        return whole_number("batch_size", batch_size)
    if batch_size is not None:
        raise InputError("an epoch has its own batch size; leave out batch_size")
    return 0


def _batches(
    source: BaseSampler[Any] | Mix | Epoch, size: int, which: slice, transfer: Transfer
) -> Iterator[Batch]:
    """A slice of an epoch's batches, or as many draws."""
    if isinstance(source, Epoch):
        return part_of(source, which)
    turns = itertools.count() if which.stop is None else range(which.stop)[which]
    return (transfer.sample(source, size) for _ in turns)


def _length(batches: int | None) -> int:
    if batches is None:
        raise InputTypeError("batches that go on for ever have no length; an epoch's have one")
    return batches


def _compare_with_other_ranks(epoch: Epoch) -> None:
    """Raise if another rank has shuffled this epoch differently, so that their slices overlap.

    The first rank to come leaves its order's digest in the group's store. No rank waits for
    another, so the ranks need not all make this call.
    """
    plan, distributed = parts_behind(epoch)[1], torch.distributed
    settings, group = plan.settings, distributed.is_available() and distributed.group.WORLD
    if not hasattr(group, "get_group_store"):  # there is no group, or PyTorch is too old to tell
        return
    if not settings.world_size == group.size() > 1 or settings.rank != group.rank():
        return  # other ranks share the epoch, or none, and the rest may have any order
    sizes = [len(order.ids) for order in plan.orders]
    name = f"replaybank epoch {settings.number} of {sizes} by {settings.batch_size}"
    _COMPARED[name] += 1
    store, digest = group.get_group_store(), plan.digest()
    if store.compare_set(f"{name}, {_COMPARED[name]}", "", digest).decode() != digest:
        raise InputError(
            f"rank {settings.rank} shuffles epoch {settings.number} differently from another rank, "
            "so they would repeat some steps and miss others; give every rank's samplers and mix "
            "the same seed, and the same steps"
        )


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    found = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return int(next(filter(str.isdecimal, found), 0))


def _reseed(source: BaseSampler[Any] | Mix, words: list[int], rank: int) -> None:
    """Seed a worker's copy of the source from these words, the rank, and any seeds it was given."""
    inner = mixer_of(source) if isinstance(source, Mix) else source_of(source)
    for rng in (inner.rng, *(source_of(sampler).rng for sampler in samplers_of(source))):
        words += rng.random.state if rng.seeded else []
    inner.reseed(np.random.SeedSequence([*words, rank] if rank else words))


def _warn_of_frozen_priorities(source: BaseSampler[Any] | Mix) -> None:
    samplers = [sampler for sampler in samplers_of(source) if isinstance(sampler, Sampler)]
    if any(source_of(s).prioritized and store_of(s.buffer).storage.shared for s in samplers):
        warn(
            "a DataLoader worker sees a shared buffer's new steps, but not the learner's priority "
            "updates; use Prefetcher, or num_workers=0, with Prioritized"
        )


def _fill(
    batches: Iterator[Batch], transfer: Transfer, ready: queue.Queue[Any], stop: threading.Event
) -> None:
    STOP_WAITING.set(stop)
    try:
        transfer.enter_thread()
        while not stop.is_set():
            ready.put(transfer.start(next(batches)))
    except BaseException as error:  # StopIteration too, which ends the reader's loop
        ready.put(error)


def _shut_down(
    thread: threading.Thread, ready: queue.Queue[Any], stop: threading.Event, pid: int
) -> None:
    if os.getpid() != pid:  # the thread is not here, and may have left the queue locked
        return
    stop.set()
    deadline = time.monotonic() + _LONGEST_CLOSE
    while thread.is_alive() and thread is not threading.current_thread():
        while not ready.empty():
            ready.get_nowait()
        if time.monotonic() > deadline:
            return
        thread.join(0.01)
