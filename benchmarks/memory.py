"""Resident bytes a step: a fresh process's growth while it fills a buffer and draws from it."""

import gc
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from benchmarks import report
from benchmarks.report import Target
from benchmarks.steps import HELD, make_steps


def growth(build: Callable[[], Any]) -> int:
    gc.collect()
    before = psutil.Process().memory_info().rss
    kept = build()
    gc.collect()
    after = psutil.Process().memory_info().rss
    del kept
    return after - before


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _vector_bytes(module: str) -> tuple[str, float]:
    contender = importlib.import_module(f"benchmarks.contenders.{module}")
    steps = make_steps(HELD, 1)

    def build() -> Any:
        draws = contender.uniform(steps)[0]
        draws.draw()
        return draws.draw

    return contender.NAME, growth(build) / HELD


def vector_steps() -> bool:
    report.heading("Memory for vector steps (payload 98), resident bytes a step")
    modules = ("ours", "sb3", "cpprb", "tianshou", "torchrl")
    sizes = dict(in_fresh_process(_vector_bytes, module) for module in modules)
    return report.memory(sizes, "replaybank", Target(135, 110))


WORKLOADS = {"memory": vector_steps}
