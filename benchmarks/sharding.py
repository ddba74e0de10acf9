"""What a batch and a written step cost on a local Ray cluster, by the number of shards.

Where shards outnumber cores, the time on the clock says little. So each side's processor time is
measured too, and the model in docs/ray.md is built from that.
"""

import os
import runpy
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import report
from benchmarks.steps import BATCH, EPISODE, ERRORS, make_steps

_ROOT = Path(__file__).parent.parent
_LOCAL_RAY = runpy.run_path(str(_ROOT / "examples" / "local_ray.py"))
_HELD, _MESSAGE, _ROUNDS, _ROUND_SECONDS = 100_000, 250, 9, 0.2
_BARE_CALLS = report.Target(floor=1, goal=0.3)  # the caller's processor time for a batch
_BARE = "a bare Ray call"


def _round(action: Callable[[], int], processes: dict[str, list[int]]) -> dict[str, float]:
    """Microseconds for each of the units that `action` says it did, by clock and by process."""

    def clocks() -> np.ndarray:
        others = [  # Linux's processor-time clocks
            statistics.mean(time.clock_gettime(~pid << 3 | 2) for pid in pids)
            for pids in processes.values()
        ]
        return np.array([time.perf_counter(), time.process_time(), *others])

    action()
    start, units = clocks(), 0
    while time.perf_counter() - start[0] < _ROUND_SECONDS:
        units += action()
    costs = 1e6 * (clocks() - start) / units
    return dict(zip(("clock", "caller", *processes), costs, strict=True))


def _compare(cases: dict[str, tuple[Callable[[], int], dict[str, list[int]]]]) -> list[float]:
    """Prints the medians of rounds taken in turn, and returns the caller's for each case."""
    rounds = [{name: _round(*case) for name, case in cases.items()} for _ in range(_ROUNDS)]
    callers = []
    for name, costs in rounds[0].items():
        medians = {key: statistics.median(each[name][key] for each in rounds) for key in costs}
        report.timings(name, medians)
        callers.append(medians["caller"])
    return callers


def _relay_pid(replay: Any) -> int:
    """From the other end of the socket, as the library has no use for it."""
    peer = replay._client._relay._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", peer)[0]


def _measure_draws(replay: Any, prefetch: int, bare: Any) -> bool:
    def draw_and_update() -> int:
        replay.update_priorities(replay.sample(BATCH).id, ERRORS)
        return 1

    processes = {"each shard": (pids := [shard.pid for shard in replay.status()])}
    if prefetch:
        processes["relay"] = [_relay_pid(replay)]
    case = f"shards={len(pids)}, prefetch={prefetch}"
    call, batch = _compare({_BARE: bare, case: (draw_and_update, processes)})
    calls = batch / call
    if not prefetch:
        print(f"      {calls:.2f} bare calls", flush=True)
        return True
    floor, goal = _BARE_CALLS.floor, _BARE_CALLS.goal
    verdict = report.verdict(calls <= floor, calls <= goal)
    print(f"      {calls:.2f} bare calls (floor {floor:g}, goal {goal:g}): {verdict}", flush=True)
    return calls <= floor


def _measure_writes(replay: Any, steps: Any) -> None:
    rows = list(zip(*(field[: 2 * EPISODE] for field in steps), strict=True))
    starts = range(0, len(rows), _MESSAGE)
    pieces = [[field[at : at + _MESSAGE] for field in steps] for at in starts]
    shard = {"its shard": [replay.status()[0].pid]}

    def write_all(write: Any, calls: Any) -> int:
        for arguments in calls:
            write(*arguments)
        return len(rows)

    with replay.writer(batch_steps=_MESSAGE) as writer:
        adding = partial(write_all, writer.add, rows)
        extending = partial(write_all, writer.extend, pieces)
        _compare({"a step by add": (adding, shard), "a step by extend": (extending, shard)})


def _measure() -> bool:
    import ray

    from replaybank.integrations.ray import ShardedReplay

    @ray.remote
    class Idle:
        def pid(self) -> int:
            return os.getpid()

    report.heading(f"Ray: a prioritized batch of {BATCH} with its update, or a step; microseconds")
    idle = Idle.remote()
    bare = (lambda: len(ray.get([idle.pid.remote()])), {"actor": [ray.get(idle.pid.remote())]})
    steps, view = make_steps(_HELD, 1).flat(), rb.Transition(n_step=3, gamma=0.99)
    reached = []
    for shards, prefetch in ((1, 0), (4, 0), (1, 2), (4, 2), (8, 2), (8, 16)):
        options = {"shards": shards, "prefetch": prefetch, "seed": 0}
        with ShardedReplay(shards * _HELD, rb.Prioritized(), view, **options) as replay:
            for _ in range(shards):
                with replay.writer(batch_steps=10_000) as writer:
                    writer.extend(*steps)
            reached.append(_measure_draws(replay, prefetch, bare))
            if (shards, prefetch) == (1, 0):
                _measure_writes(replay, steps)
    return all(reached)


def sharding() -> bool:
    """Whether every prefetched batch cost its caller at most one bare Ray call."""
    command = _LOCAL_RAY["isolated"]([sys.executable, "-m", "benchmarks.sharding"])
    sys.stdout.flush()
    return subprocess.run(command, cwd=_ROOT, check=False).returncode == 0


WORKLOADS = {"sharding": sharding}

if __name__ == "__main__":
    with _LOCAL_RAY["cluster"]():
        sys.exit(0 if _measure() else 1)
