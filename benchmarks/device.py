"""Times DeviceReplay against the tensors that projects with GPU simulators write by hand.

Alone, it needs only PyTorch: `python -m benchmarks.device [--device cuda] [--compile]`.
"""

import argparse
import functools
import importlib.util
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import report
from benchmarks.report import Target
from benchmarks.timing import median_microseconds
from replaybank.integrations.torch import DeviceReplay

ENVS, OBS, ACTIONS, EPISODE, BATCH, GAMMA = (
    4096,
    {"policy": 100, "critic": 200},
    20,
    1000,
    32768,
    0.99,
)
SPEED, BYTES = Target(0.9, 1.5), Target(56, 53)
OURS, BASELINE, FLAT = "replaybank", "by hand", "by hand with index_select"
Tensors = dict[str, torch.Tensor]


class ByHand:
    """(env, time) tensors with `obs` and `next_obs`, and n-step rows folded by masks at the draw.

    A window stops at either flag, and at the write head. As FastTD3 does, it gathers equally many
    rows of each environment along time. With `flat` it uses `index_select`, which is far faster on
    a CPU.
    """

    def __init__(self, length: int, n_step: int, device: Any) -> None:
        self.length, self.n_step, self.device = length, n_step, device
        shapes = {
            **{f"{when}{key}": (size,) for key, size in OBS.items() for when in ("", "next_")},
            **{"action": (ACTIONS,), "reward": ()},
        }
        zeros = functools.partial(torch.zeros, device=device)
        self.data = {name: zeros(ENVS, length, *shape) for name, shape in shapes.items()}
        for name in ("terminated", "truncated"):
            self.data[name] = zeros(ENVS, length, dtype=torch.bool)
        self.added, self.offsets = 0, torch.arange(n_step, device=device)
        self.powers = GAMMA ** torch.arange(n_step + 1, device=device)
        self.starts = torch.arange(ENVS, device=device)[:, None] * length
        self.nbytes = sum(tensor.nbytes for tensor in self.data.values())

    def add(self, step: Tensors) -> None:
        for name, values in step.items():
            self.data[name][:, self.added % self.length] = values
        self.added += 1

    def take(self, flat: bool, name: str, times: torch.Tensor) -> torch.Tensor:
        data = self.data[name]
        if flat:
            return data.flatten(0, 1).index_select(0, (self.starts + times).flatten())
        index = times[..., None].expand(-1, -1, data.shape[2]) if data.ndim == 3 else times
        return data.gather(1, index).flatten(0, 1)

    def sample(self, size: int, flat: bool = False) -> Tensors:
        take, held = functools.partial(self.take, flat), min(self.added, self.length)
        first = last = torch.randint(held, (ENVS, size // ENVS), device=self.device)
        if self.n_step == 1:
            reward, discount = take("reward", first), GAMMA
        else:
            window = ((first[..., None] + self.offsets) % self.length).flatten(1)
            stops = take("terminated", window) | take("truncated", window)
            stops = (stops | (window.flatten() == (self.added - 1) % self.length)).view(size, -1)
            taken = stops.cumsum(1) == stops  # no stop comes before it
            reward = (take("reward", window).view(size, -1) * taken) @ self.powers[:-1]
            steps = taken.sum(1)
            last, discount = (first + steps.view_as(first) - 1) % self.length, self.powers[steps]
        batch = {name: take(name, first) for name in (*OBS, "action")}
        after = (*(f"next_{key}" for key in OBS), "terminated", "truncated")
        batch |= {name: take(name, last) for name in after}
        return {**batch, "reward": reward, "discount": discount * ~batch["terminated"]}


def simulated(device: Any) -> list[Tensors]:
    """Steps to go round and round. One in EPISODE times out, and its successor starts afresh."""
    torch.manual_seed(0)
    rand, steps = functools.partial(torch.rand, device=device), []
    frames = [{key: rand(ENVS, size) for key, size in OBS.items()} for _ in range(4)]
    for obs, following in itertools.pairwise([*frames, frames[0]]):
        ends = rand(ENVS) < 1 / EPISODE
        finals = {f"next_{k}": rand(v.shape).where(ends[:, None], v) for k, v in following.items()}
        flags = {"terminated": torch.zeros_like(ends), "truncated": ends}
        steps.append(
            {**obs, **finals, "action": rand(ENVS, ACTIONS), "reward": rand(ENVS), **flags}
        )
    return steps


class Ours:
    def __init__(self, length: int, n_step: int, device: Any, compiled: bool = False) -> None:
        self.replay = DeviceReplay(ENVS * length, ENVS, device=device, n_step=n_step, gamma=GAMMA)
        self.sample = self.replay.sample
        if compiled:
            self.add(simulated(device)[-1])  # which allocates
            self.add = torch.compile(self.add, fullgraph=True)
            self.sample = torch.compile(self.sample, fullgraph=True)

    def add(self, step: Tensors) -> None:
        obs, next_obs = ({key: step[when + key] for key in OBS} for when in ("", "next_"))
        flags = step["terminated"], step["truncated"]
        self.replay.add(obs, step["action"], step["reward"], next_obs, *flags)


class TorchRL:
    """It has no n-step rows at the draw, so it is timed only for 1."""

    def __init__(self, length: int, device: Any) -> None:
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.storage = LazyTensorStorage(ENVS * length, device=device)
        buffer = ReplayBuffer(storage=self.storage)
        self.add = lambda step: buffer.extend(TensorDict(step, ENVS))
        self.sample = buffer.sample


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def in_turn(calls: list[Callable[[], Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def timed(calls: dict[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    """Microseconds a call. As in a training loop, a batch is kept until the next is there."""
    kept: dict[str, Any] = {}
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None

    def timer(name: str, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            kept[name] = calls[name]()
        wait(device)
        return time.perf_counter() - start

    wait(device)
    return median_microseconds({name: functools.partial(timer, name) for name in calls}, rounds=9)


def compare(length: int, n_step: int, device: torch.device, compiled: bool) -> bool:
    steps, adds, draws = simulated(device), {}, {}

    def enter(name: str, contender: Any, way: Callable[..., Any] = lambda call: call) -> Any:
        for step in steps * (length // len(steps) + 1):
            contender.add(step)
        adds[name] = in_turn([way(functools.partial(contender.add, step)) for step in steps])
        contender.sample(BATCH)
        draws[name] = way(functools.partial(contender.sample, BATCH))
        return contender

    replay = enter(OURS, Ours(length, n_step, device)).replay
    by_hand = enter(BASELINE, ByHand(length, n_step, device))
    draws[FLAT] = functools.partial(by_hand.sample, BATCH, flat=True)
    sizes = {OURS: replay.nbytes / len(replay), BASELINE: by_hand.nbytes / ENVS / length}
    if n_step == 1 and importlib.util.find_spec("torchrl"):
        sizes["TorchRL"] = enter("TorchRL", TorchRL(length, device)).storage[:1].bytes()
    if compiled:
        enter("compiled", Ours(length, n_step, device, compiled=True))
    if device.type == "cuda":  # the name keeps alive the tensors that its graphs use
        _graphed = enter("in CUDA graphs", Ours(length, n_step, device), captured)
    adding, drawing = timed(adds, device), timed(draws, device)
    both = {name: us + adding.get(name, adding[BASELINE]) for name, us in drawing.items()}
    for case, found in (("add", adding), ("draw", drawing), ("draw and add", both)):
        report.timings(f"n = {n_step}, {case}", found)
    fast = report.ratio({BASELINE: both[BASELINE] / both[OURS]}, SPEED)
    print(f"      {both[FLAT] / both[OURS]:.2f}x {FLAT}")
    report.timings("bytes a step", sizes)
    label = "ours, in percent of those by hand:"
    return report.memory({label: 100 * sizes[OURS] / sizes[BASELINE]}, label, BYTES) and fast


def on_device(device: str = "cpu", length: int = 128, compiled: bool = False) -> bool:
    where = torch.empty(0, device=device).device
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else where
    report.heading(
        f"{ENVS:,} environments of {length} steps on {name}, batches of {BATCH:,}; microseconds"
    )
    reached = [compare(length, n_step, where, compiled) for n_step in (1, 3)]
    return all(reached)


WORKLOADS = {"device": on_device}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--length", type=int, default=128, help="steps held of each environment")
    parser.add_argument("--compile", action="store_true", dest="compiled", help="ours as well")
    torch.set_num_threads(1)
    on_device(**vars(parser.parse_args()))
