"""How the time, memory and open files of reading RLDS grow with the dataset."""

import resource
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import replaybank as rb
from benchmarks import report
from benchmarks.timing import median_seconds
from tests.formats.records import Stored, episode, example, files_of, flattened, record, write_files

_SHARDS, _EPISODES_A_SHARD, _ROWS = 5, 8, 40
_MOST_GROWTH, _MOST_FILES = 13, 16


def write_shards(folder: Path, shards: int, rows: int = _ROWS) -> int:
    """Episodes with a JPEG camera, an embedding and an instruction. Returns their bytes."""
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(rows, 96, 96, 3), dtype=np.uint8)
    one = episode(
        0,
        rows,
        observation={"image": Stored(frames, "jpeg"), "state": random.random((rows, 8), "f")},
        action={"world_vector": random.random((rows, 3), "f"), "open": np.ones(rows, bool)},
        language_embedding=random.random((rows, 512), "f"),
        language_instruction=["put the carrot on the plate"] * rows,
    )
    files = files_of({"train": [[one]]})
    files["dataset_info.json"]["splits"][0]["shardLengths"] = [_EPISODES_A_SHARD] * shards
    write_files(folder, {name: files[name] for name in files if name.endswith(".json")})
    data = record(example(flattened(one))) * _EPISODES_A_SHARD
    for at in range(shards):
        (folder / f"toy-train.tfrecord-{at:05}-of-{shards:05}").write_bytes(data)
    return shards * len(data)


@contextmanager
def _few_files() -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + _MOST_FILES, limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _peak_megabytes(load: Callable[[], object]) -> float:
    """Of Python's and NumPy's memory, which leaves out the buffer's own."""
    tracemalloc.start()
    load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def rlds() -> bool:
    report.heading(f"Loading RLDS, with at most {_MOST_FILES} more open files")
    ways = {"lazy": {"lazy": True}, "decoded at 32x32": {"image_size": (32, 32)}}
    seconds = []
    for shards in (_SHARDS, 10 * _SHARDS):
        with tempfile.TemporaryDirectory() as folder, _few_files():
            megabytes = write_shards(Path(folder), shards) / 1e6
            loads = {way: partial(rb.load, folder, progress=False, **ways[way]) for way in ways}
            seconds.append(median_seconds(loads, rounds=3))
            print(
                f"  {shards * _EPISODES_A_SHARD:,} episodes in {shards} shards, {megabytes:.0f} MB"
            )
            for way, load in loads.items():
                peak = _peak_megabytes(load)
                print(f"      {way}: {seconds[-1][way]:.2f} s, {peak:.0f} MB beside the buffer")
    growth = max(seconds[1][way] / seconds[0][way] for way in ways)
    print(f"  ten times the episodes took at most {growth:.1f} times as long")
    return growth <= _MOST_GROWTH


WORKLOADS = {"rlds": rlds}
