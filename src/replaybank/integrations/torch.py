"""Batches for PyTorch: as an IterableDataset, or drawn ahead in a background thread."""

import itertools
import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from replaybank._arguments import instance_of, whole_number
from replaybank._batch import Batch, converted
from replaybank._errors import warn
from replaybank._optional import require
from replaybank._sampling.mix import Mix, mixer_of, samplers_of
from replaybank._sampling.sampler import BaseSampler, Sampler, source_of
from replaybank._store.buffer import store_of

torch = require("torch", extra="torch", purpose="replaybank.integrations.torch")

__all__ = ["Prefetcher", "ReplayDataset"]


class ReplayDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined]
    """Yields `batches` batches of tensors from a Sampler or Mix, or goes on for ever.

    Give a DataLoader `batch_size=None`. Its workers each draw different batches: from the steps of
    a shared buffer as they arrive, and otherwise from those held when the workers started.
    Priorities belong to a sampler, so later updates never reach a worker.
    """

    def __init__(
        self,
        source: BaseSampler[Any] | Mix,
        batch_size: int,
        *,
        batches: int | None = None,
        device: Any = None,
    ) -> None:
        instance_of("source", source, BaseSampler, Mix, wanted="Sampler, Mix or ShardedReplay")
        self._source, self._batch_size = source, whole_number("batch_size", batch_size)
        self._batches = None if batches is None else whole_number("batches", batches, 0, 2**62)
        self._device, self._passes = device, 0

    def __iter__(self) -> Iterator[Batch]:
        worker, first, step = torch.utils.data.get_worker_info(), 0, 1
        source = self._source
        if worker is not None:
            first, step = worker.id, worker.num_workers
            self._passes += 1  # a persistent worker keeps its seed from one pass to the next
            inner = mixer_of(source) if isinstance(source, Mix) else source_of(source)
            inner.reseed(np.random.SeedSequence([worker.seed, self._passes]))
            if worker.id == 0:
                _warn_of_frozen_priorities(source)
        for _ in itertools.count() if self._batches is None else range(first, self._batches, step):
            yield _on_device(source.sample(self._batch_size), self._device)


class Prefetcher(Iterator[Batch]):
    """Keeps up to `depth` batches of tensors ready, drawn by a background thread.

    So a batch can predate the last `depth + 1` priority updates. An error in the thread is raised
    by the `next` that would have given its batch. Use it in a `with` block, or call `close`.
    """

    def __init__(
        self, source: BaseSampler[Any] | Mix, batch_size: int, *, depth: int = 2, device: Any = None
    ) -> None:
        batches = ReplayDataset(source, batch_size, device=device)
        self._ready: queue.Queue[Batch | BaseException] = queue.Queue(whole_number("depth", depth))
        self._stop = threading.Event()
        # The thread knows nothing of this object, so dropping the object can stop the thread.
        thread = threading.Thread(
            target=_fill, args=(batches, self._ready, self._stop), daemon=True
        )
        self._finalizer = weakref.finalize(self, _shut_down, thread, self._ready, self._stop)
        thread.start()

    def __next__(self) -> Batch:
        while not self._stop.is_set():
            try:
                item = self._ready.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(item, Batch):
                return item
            self.close()
            raise item
        raise StopIteration

    def close(self) -> None:
        """Stop the thread, and wait for it."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _warn_of_frozen_priorities(source: BaseSampler[Any] | Mix) -> None:
    samplers = [sampler for sampler in samplers_of(source) if isinstance(sampler, Sampler)]
    if any(source_of(s).prioritized and store_of(s.buffer).storage.shared for s in samplers):
        warn(
            "a DataLoader worker sees a shared buffer's new steps, but not the learner's priority "
            "updates; use Prefetcher, or num_workers=0, with Prioritized"
        )


def _on_device(batch: Batch, device: Any) -> Batch:
    if device is None or torch.device(device).type != "cuda":
        return batch.to_torch(device)
    return converted(
        batch, lambda array: torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    )


def _fill(batches: ReplayDataset, ready: queue.Queue[Any], stop: threading.Event) -> None:
    try:
        for batch in batches:
            ready.put(batch)
            if stop.is_set():
                return
    except BaseException as error:
        ready.put(error)


def _shut_down(thread: threading.Thread, ready: queue.Queue[Any], stop: threading.Event) -> None:
    stop.set()
    while thread.is_alive() and thread is not threading.current_thread():
        while not ready.empty():
            ready.get_nowait()
        thread.join(0.01)
