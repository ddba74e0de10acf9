import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import add_goal_episode, buffer_of, sparse_reward
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import Prefetcher, ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


def relabelling_mix():
    goals, hindsight = rb.Buffer(30), rb.Hindsight(sparse_reward, goals=1)
    add_goal_episode(goals, 0, 30)
    samplers = {"a": rb.Sampler(goals, hindsight=hindsight), "b": rb.Sampler(goals, rb.Recent(4))}
    return rb.Mix(samplers, {"a": 2, "b": 1}, seed=8)


@pytest.mark.parametrize(
    ("workers", "start", "persistent"),
    [(0, None, False), (3, "fork", False), (2, "fork", True), (1, "spawn", True)],
)
def test_a_loader_gives_an_epochs_own_batches_in_every_pass(workers, start, persistent):
    options = {"number": 2, "rank": 1, "world_size": 2, "start": 1}
    expected = list(relabelling_mix().epoch(4, **options))
    loader = DataLoader(
        ReplayDataset(relabelling_mix().epoch(4, **options)),
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=start,
        persistent_workers=persistent,
    )
    assert len(loader) == len(expected) == 5
    assert list(loader) == expected == list(loader)
    assert isinstance(next(iter(loader)).reward, torch.Tensor)


def test_workers_divide_an_epoch_that_has_no_number_and_few_batches():
    buffer = buffer_of(7)
    dataset = ReplayDataset(rb.Sampler(buffer, seed=1).epoch(4))
    loader = DataLoader(dataset, batch_size=None, num_workers=3, multiprocessing_context="fork")
    assert list(loader) == list(rb.Sampler(buffer, seed=1).epoch(4))


def test_both_take_what_an_epoch_has_yet_to_give_and_leave_it_there():
    sampler, threads = rb.Sampler(buffer_of(20)), set(threading.enumerate())
    rest, epoch = list(sampler.epoch(3, number=0, start=2)), sampler.epoch(3, number=0, start=1)
    next(epoch)
    for batches in (ReplayDataset(epoch), Prefetcher(epoch, depth=1)):
        assert len(batches) == 5 and list(batches) == rest
    assert set(threading.enumerate()) <= threads and list(batches) == []
    assert list(ReplayDataset(epoch, batches=2)) == rest[:2] and list(epoch) == rest
    assert list(ReplayDataset(epoch)) == list(Prefetcher(epoch)) == []


@pytest.mark.parametrize("kind", [Prefetcher, ReplayDataset])
def test_a_batch_size_goes_with_a_source_and_a_length_with_an_end(kind):
    sampler = rb.Sampler(buffer_of(5))
    with pytest.raises(rb.InputError, match="leave out batch_size"):
        kind(sampler.epoch(2), 2)
    with pytest.raises(TypeError, match="batch_size must be a whole number"):
        kind(sampler)
    with pytest.raises(TypeError, match="or an epoch of one, not list"):
        kind(list(sampler.epoch(2)))
    endless = kind(sampler, 2)
    assert endless and len(ReplayDataset(sampler, 2, batches=3)) == 3
    with pytest.raises(TypeError, match="no length"):
        len(endless)


@pytest.mark.parametrize("way", ["dataset", "workers", "prefetcher"])
def test_text_stays_numpy(way):
    buffer = buffer_of(2, 2)
    buffer.label([0, 2], task=["lift", "stack"])
    epoch = rb.Sampler(buffer, fields=["*", "task"]).epoch(4)
    batches = Prefetcher(epoch, device="cpu") if way == "prefetcher" else ReplayDataset(epoch)
    if way == "workers":
        batches = DataLoader(batches, None, num_workers=1, multiprocessing_context="fork")
    (batch,) = batches
    assert batch.task.dtype.kind == "U" and isinstance(batch.obs, torch.Tensor)
    assert (batch.task == np.where(batch.obs < 100, "lift", "stack")).all()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    program = Path(__file__).with_name("distributed_training.py")
    result = subprocess.run(
        [sys.executable, program, folder], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return lambda name: [json.loads(line) for line in (folder / name).read_text().splitlines()]


@pytest.mark.parametrize(("kind", "length", "repeats"), [("sampler", 6, 1), ("mix", 7, 0)])
def test_distributed_ranks_cover_each_epoch_in_equally_many_batches(logs, kind, length, repeats):
    orders = []
    for number in range(2):
        ranks = [
            [r for r in logs(f"{kind}-whole-{rank}.jsonl") if r[0] == number] for rank in (0, 1)
        ]
        assert [[said for _, said, _ in rows] for rows in ranks] == [[length] * length] * 2
        orders.append([obs for rows in ranks for *_, batch in rows for obs in batch if obs < 1000])
        assert set(orders[-1]) == set(range(41)) and len(orders[-1]) == 41 + repeats
    assert orders[0] != orders[1]


@pytest.mark.parametrize("kind", ["sampler", "mix"])
@pytest.mark.parametrize("rank", [0, 1])
def test_killed_ranks_resume_with_the_batches_of_a_run_that_was_not(logs, kind, rank):
    whole, killed, resumed = (
        logs(f"{kind}-{run}-{rank}.jsonl") for run in ("whole", "killed", "resumed")
    )
    assert killed and resumed and killed + resumed == whole


def test_ranks_that_are_seeded_apart_are_told(logs):
    alike, apart, alone, again = zip(*(logs(f"mismatch-{r}.json")[0] for r in (0, 1)), strict=True)
    (message,) = filter(None, apart)
    assert "the same seed" in message and alike == alone == again == (None, None)
