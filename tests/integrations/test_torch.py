import copy
import gc
import threading

import numpy as np
import pytest
import torch
from helpers import buffer_of
from torch.utils.data import DataLoader
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.objectives.value import TD0Estimator
from torchrl.trainers import ReplayBufferTrainer

from replaybank import (
    Buffer,
    InputError,
    Mix,
    NothingToSampleError,
    Prioritized,
    Sampler,
    Transition,
    sqil,
)
from replaybank.integrations.torch import Prefetcher, ReplayDataset
from replaybank.integrations.torchrl import TensorDictReplay


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_data_loaders_workers_draw_different_batches(workers, start):
    dataset = ReplayDataset(sqil(buffer_of(50), buffer_of(50), seed=0), 8, batches=5)
    batches = list(
        DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=start)
    )
    assert len({tuple(batch.obs.tolist()) for batch in batches}) == len(batches) == 5
    assert all(isinstance(batch.obs, torch.Tensor) and batch.reward.sum() == 4 for batch in batches)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_persistent_worker_draws_afresh_in_each_pass():
    dataset = ReplayDataset(Sampler(buffer_of(50)), 8, batches=1)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    assert next(iter(loader)).obs.tolist() != next(iter(loader)).obs.tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["sampler", "mix", "mix of seeded samplers"])
def test_ranks_draw_different_rows_that_their_seeds_reproduce(kind, monkeypatch):
    def drawn(seed):
        source = Sampler(buffer_of(50), seed=None if kind == "mix" else seed)
        if kind != "sampler":
            source = Mix({"only": source}, seed=seed if kind == "mix" else None)
        torch.manual_seed(0)
        dataset = ReplayDataset(source, 16, batches=1)
        loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
        return [batch.obs.tolist() for batch in loader]

    first = drawn(100)
    assert first == drawn(100) != drawn(101) and (unseeded := drawn(None)) == drawn(None)
    monkeypatch.setenv("RANK", "1")
    assert first != drawn(100) == drawn(100) and drawn(None) != unseeded


def test_prefetched_batches_are_the_samplers_own_in_order():
    buffer, threads = buffer_of(50), set(threading.enumerate())
    expected = Sampler(buffer, seed=0)
    with Prefetcher(Sampler(buffer, seed=0), 8) as batches:
        assert all(next(batches).obs.tolist() == expected.sample(8).obs.tolist() for _ in range(9))
    assert set(threading.enumerate()) <= threads and list(batches) == []


def test_a_prefetcher_passes_errors_on_and_stops_when_dropped():
    threads = set(threading.enumerate())
    with pytest.raises(NothingToSampleError):
        next(Prefetcher(Sampler(Buffer(1)), 8))
    next(Prefetcher(Sampler(buffer_of(5)), 8, depth=1))
    gc.collect()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("kind", [Prefetcher, ReplayDataset])
@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named(kind, device):
    with pytest.raises(InputError, match=f"device='{device}'"):
        next(iter(kind(Sampler(buffer_of(5)), 2, device=device)))


def test_a_copied_buffer_is_whole_and_its_own():
    buffer = buffer_of(3, 4, capacity=5)
    copied = copy.deepcopy(buffer)
    assert copied.read() == buffer.read()
    copied.clear()
    assert len(buffer) == 5


@pytest.fixture(scope="module")
def collected():
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    env.set_seed(0)
    torch.manual_seed(0)
    return [steps.clone() for steps in Collector(env, frames_per_batch=40, total_frames=160)]


def test_a_collectors_steps_come_back_in_torchrls_layout(collected):
    replay = TensorDictReplay(buffer := Buffer(200))
    ids = torch.cat([replay.extend(steps) for steps in collected])
    everything = torch.cat([steps.reshape(-1) for steps in collected])
    assert (
        ids.tolist() == list(range(160))
        and len(buffer.episodes) == everything["next", "done"].sum()
    )
    batch = replay.sample(500)
    keys = [key for key in batch.keys(True, True) if key != "index"]
    assert len(keys) == 7
    for key in keys:
        torch.testing.assert_close(batch[key], everything[batch["index"]][key])


def test_a_trainer_hook_writes_priorities_and_saves_state(collected):
    def build():
        buffer = Buffer(200)
        sampler = Sampler(buffer, Prioritized(1, epsilon=0), Transition(3, 0.5), seed=0)
        return ReplayBufferTrainer(
            TensorDictReplay(buffer, sampler), batch_size=4, flatten_tensordicts=True
        )

    hook, resumed = build(), build()
    hook.extend(collected[0].clone())
    batch = hook.sample(None)
    assert batch["gamma"].shape == (4, 1)
    hook.update_priority(batch.set("td_error", torch.full((4, 1), 1e9)))
    resumed.load_state_dict(hook.state_dict())
    following = resumed.sample(None)
    assert (following == hook.sample(None)).all() and np.isin(
        following["index"], batch["index"]
    ).all()


def test_a_missing_key_is_named(collected):
    with pytest.raises(InputError, match="pixels"):
        TensorDictReplay(Buffer(9), observation_keys=["pixels"]).extend(collected[0])


def test_torchrls_own_estimator_discounts_n_step_rows_by_their_lengths():
    buffer = buffer_of(4, end="truncated")
    batch = TensorDictReplay(buffer, Sampler(buffer, view=Transition(3, 0.5), seed=0)).sample(20)
    targets = TD0Estimator(gamma=0.5, value_network=None).value_estimate(
        batch, next_value=torch.full((20, 1), 100.0)
    )
    assert (targets[:, 0] == torch.tensor([14.25, 14.25, 26.5, 51])[batch["index"]]).all()


def test_a_timeout_is_kept_without_a_terminated_key(collected):
    steps = collected[0][0, :2].exclude(("next", "terminated")).clone()
    steps["next", "done"][1] = steps["next", "truncated"][1] = True
    TensorDictReplay(buffer := Buffer(9)).extend(steps)
    assert buffer.read().truncated.tolist() == [False, True]
