"""What a checkpoint of 1M prioritized vector steps costs. No peer has one to compare."""

import itertools
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import replaybank as rb
from benchmarks import report
from benchmarks.contenders import ours
from benchmarks.memory import in_fresh_process
from benchmarks.steps import HELD, Steps, make_steps


def _watched(action: Callable[[], object], probe: Callable[[], float]) -> tuple[float, float]:
    """The action's seconds, and the most that `probe` gave, called every millisecond beside it."""
    done, readings = threading.Event(), [probe()]

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(probe())

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    action()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return seconds, max(readings)


def _measure() -> bool:
    steps, process = make_steps(HELD, 1), psutil.Process()
    buffer = ours.filled(steps)
    sampler = rb.Sampler(buffer, rb.Prioritized())
    sampler.update_priorities(buffer.ids, steps.reward.ravel())

    def extra_memory(name: str, action: Callable[[], object]) -> float:
        before = process.memory_info().rss
        seconds, extra = _watched(action, lambda: (process.memory_info().rss - before) / 1e6)
        print(f"  {name}: {seconds:.2f} s, peak {extra:.0f} MB beyond the buffer")
        return extra

    def one_add(add: Callable[[], None] = ours.adds(buffer, steps)) -> float:  # noqa: B008
        start = time.perf_counter()
        add()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "first")
        peaks = [extra_memory("first save", lambda: rb.save(sampler, folder))]
        old = set(folder.glob("parts/*"))
        buffer.extend(*Steps(*(rows[: HELD // 100] for rows in steps.flat())))
        sampler.update_priorities(buffer.ids, 2 * steps.reward.ravel())
        peaks.append(
            extra_memory(
                "after 1% new steps and all new priorities", lambda: rb.save(sampler, folder)
            )
        )
        new = itertools.chain(set(folder.glob("parts/*")) - old, [folder / "manifest.json"])
        share = sum(path.stat().st_size for path in new) / buffer.nbytes
        print(f"      it wrote {share:.1%} of the buffer's bytes")
        peaks.append(extra_memory("restore", lambda: rb.restore(sampler, folder)))
        seconds, wait = _watched(lambda: rb.save(sampler, Path(name, "second")), one_add)
        print(
            f"  full save beside a writer: {seconds:.2f} s, longest add {wait * 1e3:.0f} ms",
            flush=True,
        )
    return max(peaks) < 64 and share < 0.05


def costs() -> bool:
    report.heading("Checkpoints of 1M prioritized vector steps")
    return bool(in_fresh_process(_measure))


WORKLOADS = {"checkpoint": costs}
