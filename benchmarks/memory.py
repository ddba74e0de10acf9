"""Resident bytes a step: a fresh process's growth while it fills a buffer and draws from it."""

import gc
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from benchmarks import atari, report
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
    return report.memory(sizes, "replaybank", Target(112, 105))


def _pixel_bytes(module: str, game: str, *options: Any) -> tuple[str, float]:
    contender = importlib.import_module(f"benchmarks.contenders.{module}")
    atari.played(game)

    def build() -> Any:
        draw = contender.pixels(game, *options)[0].draw
        draw()
        return draw

    return contender.NAME, growth(build) / (options[0] if options else atari.HELD)


def pixel_steps() -> bool:
    report.heading("Memory for Pong with frame_stack=4, resident bytes a step")
    sizes = dict(in_fresh_process(_pixel_bytes, own, "Pong") for own in ("ours", "cpprb", "sb3"))
    reached = report.memory(sizes, "replaybank", Target(7200, 7100))
    report.heading("Memory for a million compressed Atari steps, resident bytes a step")
    sizes = {
        game: in_fresh_process(_pixel_bytes, "ours", game, HELD, True)[1] for game in atari.GAMES
    }
    sizes["mean"] = sum(sizes.values()) / len(sizes)
    return report.memory(sizes, "mean", Target(420, 250)) and reached


WORKLOADS = {"memory": vector_steps, "atari-memory": pixel_steps}
