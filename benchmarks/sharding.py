"""What a batch and a written step cost on a local Ray cluster, by the number of shards.

Where shards outnumber cores, the time on the clock says little. So each side's processor time is
measured too, and the model in docs/scaling.md is built from that.
"""

import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import report
from benchmarks.steps import BATCH, EPISODE, ERRORS, make_steps

_ROOT = Path(__file__).parent.parent
_LOCAL_RAY = runpy.run_path(str(_ROOT / "examples" / "local_ray.py"))
_HELD, _PARCEL, _ROUNDS, _ROUND_SECONDS = 100_000, 250, 5, 0.5


def _costs(action: Callable[[], int], pids: list[int]) -> dict[str, float]:
    """Microseconds for each of the units that `action` says it did, as the median of the rounds."""
    shards = [~pid << 3 | 2 for pid in pids]  # Linux's processor-time clocks

    def clocks() -> np.ndarray:
        each_shard = statistics.mean(map(time.clock_gettime, shards))
        return np.array([time.perf_counter(), time.process_time(), each_shard])

    action()
    rounds = []
    for _ in range(_ROUNDS):
        start, units = clocks(), 0
        while time.perf_counter() - start[0] < _ROUND_SECONDS:
            units += action()
        rounds.append(1e6 * (clocks() - start) / units)
    return dict(zip(("clock", "caller", "each shard"), np.median(rounds, axis=0), strict=True))


def _measure_draws(replay: Any, case: str) -> None:
    def draw_and_update() -> int:
        replay.update_priorities(replay.sample(BATCH).id, ERRORS)
        return 1

    report.timings(case, _costs(draw_and_update, [shard.pid for shard in replay.status()]))


def _measure_writes(replay: Any, steps: Any) -> None:
    rows = list(zip(*(field[: 2 * EPISODE] for field in steps), strict=True))
    pieces = [[field[at : at + _PARCEL] for field in steps] for at in range(0, len(rows), _PARCEL)]
    with replay.writer(batch_steps=_PARCEL) as writer:
        for name, write, calls in (("add", writer.add, rows), ("extend", writer.extend, pieces)):

            def write_all(write: Any = write, calls: Any = calls) -> int:
                for arguments in calls:
                    write(*arguments)
                return len(rows)

            costs = _costs(write_all, [replay.status()[0].pid])
            report.timings(f"a step through {name}", costs)
            print(f"      {1e6 / costs['clock']:,.0f} steps a second", flush=True)


def _measure_bare_call() -> None:
    import ray

    @ray.remote
    class Idle:
        def pid(self) -> int:
            return os.getpid()

    actor = Idle.remote()
    pid = ray.get(actor.pid.remote())
    report.timings("a bare Ray call", _costs(lambda: len(ray.get([actor.pid.remote()])), [pid]))


def _measure() -> None:
    from replaybank.integrations.ray import ShardedReplay

    report.heading(f"Ray: a prioritized batch of {BATCH} with its update, or a step; microseconds")
    _measure_bare_call()
    steps, view = make_steps(_HELD, 1).flat(), rb.Transition(n_step=3, gamma=0.99)
    for shards, prefetch in ((count, ahead) for count in (1, 2, 4) for ahead in (0, 2)):
        options = {"shards": shards, "prefetch": prefetch, "seed": 0}
        with ShardedReplay(shards * _HELD, rb.Prioritized(), view, **options) as replay:
            for _ in range(shards):
                with replay.writer(batch_steps=10_000) as writer:
                    writer.extend(*steps)
            _measure_draws(replay, f"shards={shards}, prefetch={prefetch}")
            if (shards, prefetch) == (1, 2):
                _measure_writes(replay, steps)


def sharding() -> bool:
    """It has no floor, and fails only if it cannot run."""
    command = _LOCAL_RAY["isolated"]([sys.executable, "-m", "benchmarks.sharding"])
    sys.stdout.flush()
    return subprocess.run(command, cwd=_ROOT, check=False).returncode == 0


WORKLOADS = {"sharding": sharding}

if __name__ == "__main__":
    with _LOCAL_RAY["cluster"]():
        _measure()
