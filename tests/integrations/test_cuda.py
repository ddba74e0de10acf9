"""Every path between a buffer and a CUDA device. These skip without one."""

import numpy as np
import pytest
import torch
from helpers import buffer_of
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank._nested import named_leaves
from replaybank.integrations.torch import Prefetcher, ReplayDataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

BUSY = 50_000_000  # cycles; some tens of milliseconds


def frames(steps=64, size=1 << 18):
    """Every byte of an observation is its step's id, and a batch takes long to copy."""
    obs = np.arange(steps + 1, dtype=np.uint8)[:, None].repeat(size, axis=1)
    buffer, no = rb.Buffer(steps), np.zeros(steps, bool)
    buffer.extend(obs[:-1], np.arange(steps), np.zeros(steps), obs[1:], no, no)
    return buffer


def extremes(batch):
    """Queued on the current stream, without waiting for it."""
    return batch.id, batch.next_obs.amin(1), batch.next_obs.amax(1)


def assert_whole(found):
    torch.cuda.synchronize()
    for ids, least, most in found:
        assert least.tolist() == most.tolist() == (ids + 1).tolist()


def nested_mix():
    buffer = rb.Buffer(20)
    for t in range(20):
        obs, next_obs = ({"a": np.float64([k]), "b": (np.uint8([k]), k > 9)} for k in (t, t + 1))
        buffer.add(obs, t, t, next_obs, False, t == 19)
    return rb.dqfd(buffer, buffer, n_step=3, seed=0)


@pytest.mark.parametrize("way", ["to_torch", "dataset", "prefetcher"])
def test_every_field_reaches_the_device_unchanged(way):
    expected = dict(named_leaves(nested_mix().sample(8)))
    if way == "to_torch":
        batch = nested_mix().sample(8).to_torch("cuda")
    else:
        kind = ReplayDataset if way == "dataset" else Prefetcher
        batch = next(iter(kind(nested_mix(), 8, device="cuda")))
    found = dict(named_leaves(batch))
    assert found.keys() == expected.keys() and np.array_equal(found.pop("id"), expected["id"])
    for name, tensor in found.items():
        assert tensor.is_cuda and tensor.cpu().numpy().dtype == expected[name].dtype, name
        assert np.array_equal(tensor.cpu(), expected[name]), name


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_prefetched_batch_is_not_read_before_its_copy_ends(on_side_stream):
    stream, found = torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream(), []
    with Prefetcher(rb.Sampler(frames(), seed=0), 256, depth=1, device="cuda") as batches:
        for _ in range(12):
            if on_side_stream:
                torch.cuda._sleep(BUSY)  # a copy on the default stream would wait behind this
            with torch.cuda.stream(stream):
                found.append(extremes(next(batches)))
    assert_whole(found)


def test_a_dropped_batch_is_not_overwritten_while_work_on_it_is_queued():
    found = []
    with Prefetcher(rb.Sampler(frames(size=1024), seed=0), 32, device="cuda") as batches:
        for _ in range(20):
            batch = next(batches)
            torch.cuda._sleep(BUSY)
            found.append(extremes(batch))
    assert_whole(found)


def test_a_dataset_reuses_no_pinned_memory_while_its_copy_waits():
    batches = ReplayDataset(rb.Sampler(frames(size=1024), seed=0), 32, batches=20, device="cuda")
    torch.cuda._sleep(10 * BUSY)
    assert_whole([extremes(batch) for batch in batches])


@pytest.mark.parametrize("kind", [Prefetcher, ReplayDataset])
def test_floats_are_cast_and_depths_are_not(kind):
    depth = np.arange(9 * 4096, dtype=np.uint16).reshape(9, 4096) + 20_000
    buffer, no = rb.Buffer(8), np.zeros(8, bool)
    buffer.extend(depth[:-1], np.arange(8) / 4, np.ones(8), depth[1:], no, no)
    batches = iter(kind(rb.Sampler(buffer), 5, device="cuda", dtype=torch.bfloat16))
    for batch in [next(batches) for _ in range(6)]:
        assert batch.action.dtype == torch.bfloat16 and batch.obs.is_cuda
        assert batch.action.tolist() == (batch.id / 4).tolist()
        np.testing.assert_array_equal(batch.obs.cpu().numpy(), depth[batch.id], strict=True)


def test_a_pinned_batch_is_drawn_into_again_after_each_copy():
    sampler, found = rb.Sampler(frames(), seed=0), []
    out = next(iter(DataLoader(ReplayDataset(sampler, 32), batch_size=None, pin_memory=True)))
    for _ in range(8):
        ids, *rest = extremes(sampler.sample(32, out=out).to_torch("cuda"))
        found.append((np.array(ids), *rest))
    assert out.next_obs.is_pinned()
    assert_whole(found)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_the_cure():
    torch.cuda.init()
    dataset = ReplayDataset(rb.Sampler(buffer_of(5)), 2, device="cuda")
    with pytest.raises(rb.InputError, match="pin_memory=True"):
        next(iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")))


@pytest.mark.parametrize("kind", [Prefetcher, ReplayDataset])
def test_the_device_is_the_one_that_was_current_when_it_was_built(kind):
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        batches = kind(rb.Sampler(buffer_of(5)), 2, device="cuda")
    assert next(iter(batches)).obs.device == torch.device("cuda", last)


def test_tensors_on_the_device_are_taken_as_steps_errors_and_values():
    def cuda(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device="cuda")

    buffer, obs = rb.Buffer(4), cuda([[0], [10]]).requires_grad_()
    flags = cuda([True, False], torch.bool), cuda([False, True], torch.bool)
    buffer.add_vector(obs, cuda([1, 2], torch.int64), cuda([1, 2], torch.bfloat16), obs + 1, *flags)
    assert buffer.read().next_obs.tolist() == [[1], [11]]
    sampler = rb.Sampler(buffer, rb.Prioritized(epsilon=0), reward=lambda s: cuda(s.reward * 2))
    sampler.update_priorities(cuda([0, 1], torch.int64), cuda([[0], [3]]).requires_grad_())
    assert sampler.sample(9).reward.tolist() == [4] * 9
    assert rb.returns(buffer, 0.5, value=lambda obs: cuda(obs)).tolist() == [1, 7.5]


def test_jax_arrays_on_the_device_keep_their_values():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    sampler = rb.Sampler(frames(), seed=0)
    for _ in range(20):
        batch = sampler.sample(32)
        moved = batch.to_jax()
        batch.next_obs[:] = 0
        assert (np.asarray(moved.next_obs) == batch.id[:, None] + 1).all()
    assert {device.platform for device in moved.obs.devices()} == {"gpu"}


def test_stable_baselines3_trains_on_the_device(tmp_path):
    pytest.importorskip("stable_baselines3")
    import gymnasium

    from replaybank.integrations.sb3 import PrioritizedDQN

    env = rb.record(gymnasium.make("CartPole-v1"), demos := rb.Buffer(100))
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    options = {"replay_buffer_kwargs": {"demos": demos}, "n_steps": 3, "pretrain_steps": 5}
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", learning_starts=10, device="cuda", **options)
    before = [weights.detach().clone() for weights in model.q_net.parameters()]
    model.learn(60).save_replay_buffer(tmp_path / "replay.pkl")
    for old, new in zip(before, model.q_net.parameters(), strict=True):
        assert new.isfinite().all() and not torch.equal(old, new)
    expected = model.replay_buffer.sample(8)
    model.load_replay_buffer(tmp_path / "replay.pkl")
    for found, wanted in zip(model.replay_buffer.sample(8), expected, strict=True):
        assert found.is_cuda and torch.equal(found, wanted)


def test_torchrl_samples_go_to_the_device_and_steps_come_from_it():
    pytest.importorskip("tensordict")
    from replaybank.integrations.torchrl import TensorDictReplay

    source = buffer_of(1)
    steps = TensorDictReplay(source, device="cuda").sample(1)
    assert steps["next", "observation"].is_cuda
    TensorDictReplay(copy := rb.Buffer(1)).extend(steps)
    assert copy.read() == source.read()
