"""How long files take to load: HDF5 beside h5py's plain read, and text in megabytes a second."""

import csv
import json
import tempfile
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


WORKLOADS = {"load": loading, "text": text_tables}
