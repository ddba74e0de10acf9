"""How long files take to load: HDF5 beside h5py's plain read, and text in megabytes a second."""

import csv
import itertools
import json
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import replaybank as rb
from benchmarks import report
from benchmarks.steps import HELD, Steps, make_steps
from benchmarks.timing import median_seconds

_NAMES = Steps("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_MOST_TIMES_H5PY, _MOST_GROWTH = 3, 15
_FILE_COUNTS, _SPARE_FILES = (1_000, 10_000), 64


def _write(path: Path, count: int, compression: str | None) -> None:
    with h5py.File(path, "w") as file:
        for name, rows in zip(_NAMES, make_steps(count, 1).flat(), strict=True):
            file.create_dataset(name, data=rows, compression=compression)


def _readers(path: Path) -> dict[str, Callable[[], object]]:
    def plain() -> object:
        with h5py.File(path) as file:
            return [dataset[:] for dataset in file.values()]

    return {"replaybank": lambda: rb.load(path, progress=False), "h5py": plain}


def loading() -> bool:
    report.heading("Loading a D4RL-style file, milliseconds")
    cases = [(HELD, None), (10 * HELD, None), (HELD, "gzip")]
    ours, ratios = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for count, compression in cases:
            _write(path := Path(folder, "steps.hdf5"), count, compression)
            times = {name: 1e3 * own for name, own in median_seconds(_readers(path)).items()}
            ours[count, compression] = times["replaybank"]
            ratios += [times["replaybank"] / times["h5py"]] * (count == HELD)
            report.timings(f"{count:,} steps, {compression or 'uncompressed'}", times)
            print(f"      {times['replaybank'] / times['h5py']:.1f} times h5py's")
    make_steps.cache_clear()
    growth = ours[10 * HELD, None] / ours[HELD, None]
    print(f"  ten times the steps took {growth:.1f} times as long")
    return max(ratios) <= _MOST_TIMES_H5PY and growth <= _MOST_GROWTH


def _text_tables(folder: Path, count: int = 200_000) -> dict[str, Path]:
    """The same steps, with observations of 8 and actions of 2, written in four ways."""
    values = np.random.default_rng(0).normal(size=(count, 11)).round(6).tolist()
    header = ["episode", "obs", "action", "reward", "terminated"]
    rows = [[t // 997, v[:8], v[8:10], v[10], t % 997 == 996] for t, v in enumerate(values)]
    numbered = [*(f"obs_{i}" for i in range(8)), "action_0", "action_1"]
    flat = [[row[0], *row[1], *row[2], *row[3:]] for row in rows]
    names = ("CSV of numbers", "CSV of lists", "CSV with decimal commas", "JSON Lines")
    numbers, lists, commas, lines = paths = [folder / name for name in names]
    with numbers.open("w", newline="") as file:
        csv.writer(file).writerows([[header[0], *numbered, *header[3:]], *flat])
    with lists.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    commas.write_text(numbers.read_text().replace(",", ";").replace(".", ","))
    lines.write_text("\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
    return dict(zip(names, paths, strict=True))


def text_tables() -> bool:
    """Prints figures only: there is no peer to set a floor by."""
    report.heading("Loading a text table, megabytes a second")
    with tempfile.TemporaryDirectory() as folder:
        paths = _text_tables(Path(folder))
        loads = {name: partial(rb.load, path, progress=False) for name, path in paths.items()}
        for name, seconds in median_seconds(loads, rounds=3).items():
            megabytes = paths[name].stat().st_size / 1e6
            print(f"  {name}, {megabytes:.0f} MB: {megabytes / seconds:.1f}")
    return True


def _write_episodes(folder: Path, count: int, suffix: str, steps: int = 50) -> None:
    """Files with a state of 14 numbers and a camera of 32 by 32, compressed."""
    rng = np.random.default_rng(0)
    state, pixels = rng.normal(size=(steps, 14)), rng.integers(0, 4, (steps, 32, 32, 3), np.uint8)
    arrays = {"obs/qpos": state, "obs/top": pixels, "action": state, "reward": state[:, 0]}
    first = folder / f"episode_0{suffix}"
    if suffix == ".npz":
        np.savez_compressed(first, **arrays)
    else:
        with h5py.File(first, "w") as file:
            for name, rows in arrays.items():
                file.create_dataset(name, data=rows, compression="gzip", chunks=rows.shape)
    for number in range(1, count):
        shutil.copyfile(first, folder / f"episode_{number}{suffix}")


def episode_files() -> bool:
    """Runs under a limit of open files, so it fails if their number grows with the folder."""
    report.heading(f"Loading a file for each episode, seconds, with {_SPARE_FILES} files to spare")
    limits, seconds = resource.getrlimit(resource.RLIMIT_NOFILE), {}
    in_use = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + _SPARE_FILES, limits[1]))
    try:
        for suffix, count in itertools.product((".npz", ".hdf5"), _FILE_COUNTS):
            with tempfile.TemporaryDirectory() as folder:
                _write_episodes(Path(folder), count, suffix)
                for lazy in (False, True):
                    start = time.process_time()
                    buffer = rb.load(folder, lazy=lazy, progress=False)
                    seconds[suffix, lazy, count] = time.process_time() - start
                    rb.Sampler(buffer, seed=0).sample(1024)
                    del buffer
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    growths = []
    for suffix, lazy in itertools.product((".npz", ".hdf5"), (False, True)):
        few, many = (seconds[suffix, lazy, count] for count in _FILE_COUNTS)
        growths.append(many / few)
        print(
            f"  {suffix}{', lazily' * lazy}: {few:.1f} for {_FILE_COUNTS[0]:,} files and "
            f"{many:.1f} for {_FILE_COUNTS[1]:,}, {many / few:.1f} times as long"
        )
    return max(growths) <= _MOST_GROWTH


WORKLOADS = {"load": loading, "files": episode_files, "text": text_tables}
