"""The way to CUDA, on a stand-in that puts off each operation until something waits for it.

So a pinned array that is written too soon, or a batch that is read too soon, has wrong values.
"""

import contextlib
import itertools
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import buffer_of
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank._device import transfer
from replaybank._nested import named_leaves
from replaybank.integrations.torch import Prefetcher, ReplayDataset

KINDS = [Prefetcher, ReplayDataset]


class Stream:
    def __init__(self, device):
        self.device, self.queued, self.lock = device, deque(), threading.RLock()

    def record_event(self, event):
        event.stream = self
        self.queued.append(lambda: setattr(event, "done", True))
        return event

    def wait_event(self, event):
        self.queued.append(event.synchronize)


class Event:
    done = False

    def __init__(self, blocking=False):
        pass

    def synchronize(self):
        with self.stream.lock:
            while not self.done:
                self.stream.queued.popleft()()


@pytest.fixture
def cuda(monkeypatch):
    """Device 1 is current in the test's thread, and device 0 in any new one."""
    local, empty, to = threading.local(), torch.empty, torch.Tensor.to
    local.index = 1
    state = SimpleNamespace(pinned=[], devices=set(), main=Stream(torch.device("cuda", 1)))

    def resolved(device):
        index = torch.device(device).index
        return torch.device("cuda", getattr(local, "index", 0) if index is None else index)

    def current_stream(device=None):
        return getattr(local, "stream", None) or state.main

    @contextlib.contextmanager
    def on_stream(stream):
        state.devices.add(resolved("cuda").index)
        local.stream = stream
        yield
        local.stream = None

    def pinned_empty(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        state.pinned += [tensor] * pin_memory
        return tensor

    def queued_to(tensor, target, non_blocking=False):
        is_cast = hasattr(tensor, "used_on")
        if not tensor.numel() or not (is_cast or transfer.is_cuda(target)):
            return tensor if transfer.is_cuda(target) else to(tensor, target)
        if not is_cast:
            assert non_blocking and any(tensor is own for own in state.pinned)
            state.devices.add(resolved(target).index)
        assert current_stream() is not state.main
        result = torch.ones(tensor.shape, dtype=target if is_cast else tensor.dtype)
        result.used_on = []
        current_stream().queued.append(lambda: result.copy_(tensor))
        return result

    for name, value in {
        "Stream": lambda device: Stream(resolved(device)),
        "Event": Event,
        "stream": on_stream,
        "current_stream": current_stream,
        "set_device": lambda device: setattr(local, "index", device.index),
        "current_device": lambda: resolved("cuda").index,
        "is_initialized": lambda: True,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", pinned_empty)
    monkeypatch.setattr(torch.Tensor, "to", queued_to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, stream: t.used_on.append(stream))
    return state


def consumed(cuda, batches, count):
    """The leaves as work on the main stream would see them, long after it was queued."""
    found = []

    def read(batch):
        found.append({name: torch.clone(a) if torch.is_tensor(a) else a for name, a in batch})

    for batch in itertools.islice(batches, count):
        leaves = list(named_leaves(batch))
        assert all(leaf.used_on == [cuda.main] for _, leaf in leaves if torch.is_tensor(leaf))
        cuda.main.queued.append(lambda leaves=leaves: read(leaves))
    cuda.main.record_event(Event()).synchronize()
    getattr(batches, "close", list)()
    return found


def filmed():
    buffer = rb.Buffer(30)
    for k in range(30):
        obs, next_obs = ({"depth": np.full(2048, t, np.uint16), "x": t / 4} for t in (k, k + 1))
        ends = k in (2, 9, 13, 29)
        step = buffer.add(obs, k, k, next_obs, False, ends)
        buffer.label(step, task="x" * (k // 4 + 1))
    return buffer


def assert_same(found, batches, dtype=None):
    for leaves, batch in zip(found, batches, strict=True):
        expected = dict(named_leaves(batch.to_torch(dtype=dtype)))
        assert leaves.keys() == expected.keys()
        for name, leaf in leaves.items():
            assert type(leaf) is type(expected[name]) and leaf.dtype == expected[name].dtype, name
            is_equal = leaf.tolist() == expected[name].tolist()  # or pytest diffs them for minutes
            assert is_equal, name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["sampler", "mix", "episodes", "epoch", "cast"])
def test_batches_arrive_whole_however_late_the_copies_run(cuda, kind, way):
    def sampler():
        view = rb.Episode() if way == "episodes" else rb.Transition(2, 0.5, one_step=True)
        return rb.Sampler(filmed(), view=view, fields=["*", "task"], seed=0)

    def source():
        return rb.Mix({"a": sampler(), "b": sampler()}, seed=0) if way == "mix" else sampler()

    dtype, plain, rows = torch.bfloat16 if way == "cast" else None, source(), 2
    arguments = [source().epoch(4, number=0)] if way == "epoch" else [source(), rows]
    expected = plain.epoch(4, number=0) if way == "epoch" else map(plain.sample, [rows] * 8)
    found = consumed(cuda, kind(*arguments, device="cuda", dtype=dtype), 8)
    assert_same(found, expected, dtype)
    assert cuda.devices == {1}
    if way not in ("episodes", "epoch"):  # whose shapes change
        assert len(cuda.pinned) == 2 * sum(map(torch.is_tensor, found[0].values()))


@pytest.mark.parametrize("fault", ["the host does not wait", "the consumer does not wait"])
def test_the_stand_in_shows_a_missing_wait(cuda, monkeypatch, fault):
    owner, name = (transfer._Stage, "await_copy") if "host" in fault else (Stream, "wait_event")
    monkeypatch.setattr(owner, name, lambda *arguments: None)
    found = consumed(cuda, ReplayDataset(rb.Sampler(filmed(), seed=0), 4, device="cuda"), 6)
    with pytest.raises(AssertionError):
        assert_same(found, map(rb.Sampler(filmed(), seed=0).sample, [4] * 6))


def test_frames_are_drawn_straight_into_pinned_memory(cuda, monkeypatch):
    batches = iter(ReplayDataset(rb.Sampler(filmed()), 4, device="cuda"))
    next(batches), next(batches)
    copied = []
    monkeypatch.setattr(np, "copyto", lambda target, values: copied.append(values.dtype))
    next(batches)
    assert np.float64 in copied and np.uint16 not in copied


def test_the_rows_may_change_their_form_on_the_way(cuda):
    def draws(sampler, draw):
        for view in (rb.Transition(), rb.Sequence(2), rb.Transition(2, 0.5)):
            sampler.view = view
            yield from (draw() for _ in range(3))

    sampler, plain = rb.Sampler(filmed(), seed=0), rb.Sampler(filmed(), seed=0)
    batches = draws(sampler, iter(ReplayDataset(sampler, 4, device="cuda")).__next__)
    assert_same(consumed(cuda, batches, 9), draws(plain, lambda: plain.sample(4)))


def test_a_dataset_keeps_the_device_that_was_current_when_it_was_built(cuda):
    dataset = ReplayDataset(rb.Sampler(filmed()), 4, device="cuda")
    torch.cuda.set_device(torch.device("cuda", 0))
    next(iter(dataset))
    assert 1 in cuda.devices


@pytest.mark.parametrize("kind", KINDS)
def test_dtype_casts_floats_on_any_device(kind):
    batch = next(iter(kind(rb.Sampler(buffer_of(5)), 2, device="cpu", dtype=torch.float16)))
    assert (batch.obs.dtype, batch.action.dtype) == (torch.float16, torch.int64)
    with pytest.raises(rb.InputError, match="like torch.float32"):
        kind(rb.Sampler(buffer_of(5)), 2, dtype=torch.int32)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_cannot_use_cuda_is_told_the_cure():
    dataset = ReplayDataset(rb.Sampler(buffer_of(5)), 2, device="cuda:99")
    with pytest.raises(rb.InputError, match="pin_memory=True"):
        next(iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")))


def test_a_dtype_that_pytorch_lacks_is_named():
    with pytest.raises(rb.InputError, match="for depth .*transform="):
        rb.Batch(depth=np.zeros(2, np.longdouble)).to_torch()


def test_a_subclass_with_its_own_sample(cuda):
    class Halved(rb.Sampler):
        def sample(self, batch_size):
            return super().sample(batch_size // 2)

    found = consumed(cuda, ReplayDataset(Halved(filmed(), seed=0), 4, device="cuda"), 4)
    assert_same(found, map(rb.Sampler(filmed(), seed=0).sample, [2] * 4))
