"""What only a CUDA device can show. `make gpu-check` runs the other tests here on it as well."""

import contextlib

import pytest
import torch

import replaybank as rb
from device.simulator import Simulator, demonstrations, make, same, tensors
from replaybank._device.face import device_store_of
from replaybank._nested import leaves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_kind = pytest.mark.parametrize(
    "options", [{}, {"n_step": 3}, {"n_step": 3, "demos": demonstrations(), "demo_share": 0.3}]
)


def beside_the_cpus(options):
    """A replay on the GPU and its like on the CPU, after one step, and their simulator."""
    simulator, replays = Simulator(), [make(12, device=on, **options) for on in ("cuda", "cpu")]
    step = simulator.step()
    for replay, on in zip(replays, ("cuda", "cpu"), strict=True):
        replay.add(**tensors(step, on))
    return *replays, simulator


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_waiting_is_noticed():
    value = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"), no_waiting():
        value.item()


@each_kind
def test_nothing_waits_for_the_device_and_the_batches_are_the_cpus(options):
    replay, on_cpu = (make(12, device=on, **options) for on in ("cuda", "cpu"))
    simulator = Simulator()
    for number in range(12):
        step = simulator.step()
        batches = []
        for target, values in ((replay, tensors(step, "cuda")), (on_cpu, tensors(step, "cpu"))):
            with no_waiting():
                if number % 4 == 3:
                    device_store_of(target).cut(values["next_known"])
                    device_store_of(target).add(**values, where=~values["truncated"])
                else:
                    target.add(**values)
                batches.append(target.sample(64))
        assert same(*batches)


@each_kind
def test_a_cuda_graph_of_add_and_sample_replays_also_after_a_restore(options, tmp_path):
    replay, on_cpu, simulator = beside_the_cpus(options)
    assert same(replay.sample(64), on_cpu.sample(64))
    inputs, graph = tensors(Simulator().step(), "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which records the calls, and does not run them
        replay.add(**inputs)
        batch = replay.sample(64)
    for number in range(12):
        if number == 6:
            on_cpu.sample(5)
            rb.save(on_cpu, tmp_path)
            rb.restore(replay, tmp_path)
        step = tensors(simulator.step(), "cpu")
        for static, value in zip(leaves(inputs), leaves(step), strict=True):
            static.copy_(value)
        graph.replay()
        on_cpu.add(**step)
        assert same(batch, on_cpu.sample(64))
    assert replay.to_buffer().read() == on_cpu.to_buffer().read()


def test_the_compilers_own_cuda_graphs_give_the_same_batches():
    replay, on_cpu, simulator = beside_the_cpus({"n_step": 3})

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def step(values):
        replay.add(**values)
        return replay.sample(64)

    for _ in range(8):
        values = simulator.step()
        on_cpu.add(**tensors(values, "cpu"))
        assert same(step(tensors(values, "cuda")), on_cpu.sample(64))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_first_step_cannot_be_captured():
    replay, step = make(device="cuda"), tensors(Simulator().step(), "cuda")
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(rb.InputError, match="a later one"),
    ):
        replay.add(**step)
