"""Two gloo ranks on loopback that go through epochs with loader workers, and log their batches.

`python distributed_training.py FOLDER` runs them whole, then kills them halfway, and resumes them.
It is a program of its own so that they fork from a process that has only imported PyTorch.
"""

import json
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

RANKS, BATCH, EPOCHS, KILLED_AT = 2, 4, 2, [1, 3]
SIZES = {"long": 41, "short": 7}


def make_source(kind, seed=11):
    samplers = {}
    for index, (name, size) in enumerate(SIZES.items()):
        buffer, obs = rb.Buffer(size), 1000 * index + np.arange(size)
        buffer.extend(obs, obs, obs * 0.0, obs + 1, obs < 0, obs == obs[-1])
        samplers[name] = rb.Sampler(buffer, seed=seed)
    return samplers["long"] if kind == "sampler" else rb.Mix(samplers, {"long": 3, "short": 1})


def train(folder, rank, kind, run):
    log, progress = folder / f"{kind}-{run}-{rank}.jsonl", folder / f"{kind}-{rank}.json"
    first, start = json.loads(progress.read_text()) if run == "resumed" else (0, 0)
    source, workers = make_source(kind), {"whole": 2, "killed": 2, "resumed": 1}[run]
    for number in range(first, EPOCHS):
        epoch = source.epoch(BATCH, number=number, rank=rank, world_size=RANKS, start=start)
        loader = DataLoader(ReplayDataset(epoch), batch_size=None, num_workers=workers)
        for done, batch in enumerate(loader, start + 1):
            with log.open("a") as file:
                print(json.dumps([number, start + len(loader), batch.obs.tolist()]), file=file)
            progress.write_text(json.dumps([number, done]))
            dist.all_reduce(batch.obs.sum())  # a rank with one batch more would time out here
            if run == "killed" and [number, done] == KILLED_AT:
                os.killpg(0, signal.SIGKILL)  # this rank and its workers
        start = 0


def mismatch(folder, rank):
    """Logs what becomes of ranks that are seeded alike, apart, and apart but not sharing."""
    outcomes = []
    for seed, world_size in ((1, RANKS), (rank, RANKS), (rank, 1), (2, RANKS)):
        place = {"rank": rank % world_size, "world_size": world_size}
        try:
            ReplayDataset(make_source("sampler", seed).epoch(BATCH, number=9, **place))
            outcomes.append(None)
        except rb.InputError as error:
            outcomes.append(str(error))
    (folder / f"mismatch-{rank}.json").write_text(json.dumps(outcomes))


def join_and_train(folder, rank, kind, run):
    os.setpgid(0, 0)
    torch.manual_seed(os.getpid())  # which must not matter
    meeting, patience = (folder / f"{kind}-{run}.store").as_uri(), timedelta(seconds=60)
    dist.init_process_group("gloo", meeting, patience, world_size=RANKS, rank=rank)
    if run == "whole" and kind == "sampler":
        mismatch(folder, rank)
    train(folder, rank, kind, run)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    multiprocessing.set_start_method("fork")
    for kind in ("sampler", "mix"):
        for run in ("whole", "killed", "resumed"):
            jobs = [(Path(sys.argv[1]), rank, kind, run) for rank in range(RANKS)]
            ranks = [multiprocessing.Process(target=join_and_train, args=job) for job in jobs]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            codes = {process.exitcode for process in ranks}
            assert -signal.SIGKILL in codes if run == "killed" else codes == {0}, (run, codes)
