"""Times training from cameras beside LeRobot's loader. Exits with 1 if a floor is missed.

A sample is two frames from each camera at 224 x 224 as uint8, the state, and 16 actions. The
contenders take turns, each time in a new process, and the figures are medians.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import psutil
import pyarrow.parquet  # noqa: F401  (no contender's imports are timed)
import torch
import torchcodec.decoders  # noqa: F401
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.video_utils import decode_video_frames
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import Resize

import replaybank as rb
from benchmarks import footage, report
from benchmarks.report import Target
from benchmarks.timing import Timer, median_microseconds
from replaybank.integrations.lerobot import LeRobotView, Metadata, to_lerobot

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("REPLAYBANK_TEST_DATA", ROOT.parent / "shared" / "data"))
SIZE, ACTIONS, BATCH, THREADS = (224, 224), 16, 32, 2
EPOCH_ROWS = 1200  # the rows that fill a cache are the first episodes', about this many
GROWTH = (2_000, 20_000)
FASTER = {
    "lazy": Target(1.5, 2),
    "cached": Target(50, 200),
    "first-epoch": Target(1.5, 4),
    "long-intervals": Target(10, 50),
    "first-batch": Target(1, 3),
}
MEGABYTES, MIX = Target(300, 150), Target(1.2, 1.05)
# A sample should take no longer in the larger set; the floor allows for noise.
OPENING, SAMPLE, OPEN_FILES = Target(10, 10), Target(1.1, 1), Target(256, 64)


class Cost(NamedTuple):
    """Milliseconds a sample."""

    processor: float
    clock: float


class Footprint(NamedTuple):
    opening: float  # seconds of processor time
    sample: float  # milliseconds of it
    megabytes: float  # the peak of private memory, less the small fields
    open_files: int  # the peak


# What a new process runs.


def described(root: Path) -> dict[str, Any]:
    return json.loads((root / "meta/info.json").read_text())


def delta_timestamps(cameras: Iterable[str], fps: float) -> dict[str, list[float]]:
    return {**{key: [-1 / fps, 0] for key in cameras}, "action": [k / fps for k in range(ACTIONS)]}


def load(root: Path, **options: Any) -> rb.Buffer:
    return rb.load(root, image_size=SIZE, threads=THREADS, progress=False, **options)


def sampler_of(buffer: rb.Buffer, seed: int | None = None) -> rb.Sampler:
    meta = Metadata(buffer)
    view = LeRobotView(delta_timestamps(meta.camera_keys, meta.fps), fps=meta.fps)
    return rb.Sampler(buffer, view=view, seed=seed)


def draws(source: rb.Sampler | rb.Mix) -> Iterator[dict[str, Any]]:
    return (to_lerobot(source.sample(BATCH), return_uint8=True) for _ in count())


def peer_dataset(root: Path) -> Dataset:
    info = described(root)
    cameras = [key for key, own in info["features"].items() if own["dtype"] in ("video", "image")]
    return LeRobotDataset(
        "local/benchmark",
        root=root,
        delta_timestamps=delta_timestamps(cameras, info["fps"]),
        image_transforms=Resize(SIZE),
        video_backend="torchcodec",
        return_uint8=True,
    )


def peer_batches(dataset: Dataset, workers: int = 0) -> Iterator[dict[str, Any]]:
    context = "fork" if workers else None
    options = {"num_workers": workers, "multiprocessing_context": context}
    loader = DataLoader(dataset, BATCH, shuffle=True, persistent_workers=bool(workers), **options)
    while True:
        yield from loader


def cost_of(batches: Iterable[dict[str, Any]]) -> Cost:
    processor, clock = time.process_time(), time.perf_counter()
    samples = sum(len(batch["index"]) for batch in batches)
    seconds = (time.process_time() - processor, time.perf_counter() - clock)
    return Cost(*(1e3 * taken / samples for taken in seconds))


def steady(batches: Iterator[dict[str, Any]], timed: int, untimed: int = 1) -> Cost:
    cost_of(islice(batches, untimed))
    return cost_of(islice(batches, timed))


def peer(root: Path, opened: Callable[[Path], Dataset] = peer_dataset) -> Cost:
    """The processor time without workers, which spares it their copies, and the clock with them."""
    dataset = opened(root)
    clock = steady(peer_batches(dataset, THREADS), 3 * THREADS, THREADS).clock
    return Cost(steady(peer_batches(dataset), 3).processor, clock)


def lazy(root: Path) -> Cost:
    return steady(draws(sampler_of(load(root, lazy=True))), 6)


def epoch(root: Path, **options: Any) -> Cost:
    batches = sampler_of(load(root, **options)).epoch(BATCH)
    return cost_of(to_lerobot(batch, return_uint8=True) for batch in batches)


def first_epoch(root: Path, scratch: Path, **options: Any) -> Cost:
    with tempfile.TemporaryDirectory(dir=scratch) as empty:
        return epoch(root, cache=empty, **options)


def cached(root: Path, **options: Any) -> Cost:
    sampler = sampler_of(load(root, **options))
    cost_of(sampler.epoch(BATCH))
    return steady(draws(sampler), 100)


def bare_decoder(root: Path, samples: int = 3 * BATCH) -> Cost:
    """Decodes each sample's packets from memory, and neither converts nor resizes the frames."""
    rng, total = np.random.default_rng(), 0.0
    for key in [key for key, own in described(root)["features"].items() if own["dtype"] == "video"]:
        with av.open(str(min((root / "videos" / key).rglob("*.mp4")))) as file:
            decoder = file.streams.video[0].codec_context
            decoder.thread_count = 1
            packets = [packet for packet in islice(file.demux(video=0), 2000) if packet.size]
            key_frames = np.flatnonzero([packet.is_keyframe for packet in packets])
            lasts = rng.integers(1, len(packets), samples)
            firsts = key_frames[key_frames.searchsorted(lasts - 1, "right") - 1]
            start = time.process_time()
            for first, last in zip(firsts, lasts, strict=True):
                for packet in packets[first : last + 1]:
                    decoder.decode(packet)
            total += 1e3 * (time.process_time() - start) / samples
    return Cost(total, total / THREADS)


class PeerFrames(Dataset):
    """LeRobot's decoding and resizing alone, for a dataset that is too old for it to open."""

    def __init__(self, root: Path) -> None:
        self.fps, self.resize, self.rows = described(root)["fps"], Resize(SIZE), []
        for path in sorted(root.rglob("*.mp4")):
            with av.open(str(path)) as file:
                self.rows += [(path, at) for at in range(file.streams.video[0].frames)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, at = self.rows[index]
        times = [max(at - 1, 0) / self.fps, at / self.fps]
        pair = decode_video_frames(path, times, 1e-4, "torchcodec", return_uint8=True)
        return {"index": index, "frames": self.resize(pair)}


def first_batch(root: Path, ours: bool) -> Cost:
    def batches() -> Iterator[dict[str, Any]]:
        if ours:
            yield next(draws(sampler_of(load(root, lazy=True))))
        else:
            yield next(peer_batches(peer_dataset(root)))

    return Cost(*(BATCH * taken for taken in cost_of(batches())))


def footprint(root: Path, **options: Any) -> Footprint:
    process, done = psutil.Process(), threading.Event()

    def usage() -> tuple[int, int]:
        memory = process.memory_info()
        return memory.rss - memory.shared, process.num_fds()

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(usage())

    seen, watcher = [usage()], threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.process_time()
    buffer = load(root, **options)
    opening = time.process_time() - start
    sample = steady(draws(sampler_of(buffer)), 8, 2).processor
    done.set()
    watcher.join()
    features = Metadata(buffer).features.values()
    small = [own for own in features if own["dtype"] != "video"]
    row = sum(np.dtype(own["dtype"]).itemsize * np.prod(own["shape"]) for own in small)
    memory, files = np.max(seen, axis=0) - seen[0]
    return Footprint(opening, sample, (memory - row * len(buffer)) / 1e6, files)


def mixing(root: Path, **options: Any) -> dict[str, float]:
    """Microseconds of processor time a batch, from one buffer and from a Mix of two like it."""
    first, second = (sampler_of(load(root, **options)) for _ in range(2))
    for sampler in (first, second):
        cost_of(sampler.epoch(BATCH))

    def timer(batches: Iterator[dict[str, Any]]) -> Timer:
        return lambda calls: cost_of(islice(batches, calls)).processor * calls * BATCH / 1e3

    mix = rb.Mix({"first": first, "second": second})
    return median_microseconds({"one": timer(draws(first)), "mix": timer(draws(mix))})


# The rows.


def prepare() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", rb.ReplayWarning)


def apart(measure: Callable[[], Any]) -> Any:
    """Its result in a new process, which has done its imports and nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), prepare) as pool:
        return pool.submit(measure).result()


def in_turn(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(apart(measure))
    return {
        name: type(found[0])(*map(statistics.median, zip(*found, strict=True)))
        for name, found in results.items()
    }


def first_episodes(root: Path, rows: int) -> slice:
    info = described(root)
    return slice(max(1, round(rows * info["total_episodes"] / info["total_frames"])))


def faster(name: str, ours: Cost, theirs: Cost) -> bool:
    reached = []
    for what, own, other in zip(("processor", "clock"), ours, theirs, strict=True):
        rates = f" ({1e3 / own:,.0f} and {1e3 / other:,.0f} samples a second)" * (what == "clock")
        print(f"  {what}, ms a sample: replaybank {own:.3f}, LeRobot {other:.2f}{rates}")
        reached.append(report.ratio({"LeRobot": other / own}, FASTER[name]))
    return all(reached)


def at_most(what: str, value: float, target: Target) -> bool:
    verdict = report.verdict(value <= target.floor, value <= target.goal)
    print(f"  {what}: {value:,.2f} (floor {target.floor:g}, goal {target.goal:g}): {verdict}")
    return value <= target.floor


def drawing(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    root, few = options.dataset, first_episodes(options.dataset, EPOCH_ROWS)
    ours = {
        "lazy": partial(lazy, root),
        "cached": partial(cached, root, cache=options.scratch / "filled", episodes=few),
        "first-epoch": partial(first_epoch, root, options.scratch, episodes=few),
    }
    chosen = {name: measure for name, measure in ours.items() if name in options.rows}
    limit = {"limit": partial(bare_decoder, root)} if "lazy" in chosen else {}
    costs = in_turn({"peer": partial(peer, root), **chosen, **limit}, options.rounds)
    for name in chosen:
        report.heading(name)
        yield name, faster(name, costs[name], costs["peer"])
        if name == "lazy" and (bare := costs["limit"].processor):
            print(
                f"  the bare decoder takes {bare:.2f} ms, {costs['peer'].processor / bare:.1f}x "
                f"LeRobot; we take {costs[name].processor / bare:.2f} times as long"
            )


def long_intervals(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    report.heading("long-intervals, the first epoch with a cache")
    if not (root := options.long_intervals).exists():
        print(f"  not run: there is no {root}; name a dataset with --long-intervals")
        return
    ours = partial(first_epoch, root, options.scratch)
    costs = in_turn({"peer": partial(peer, root, PeerFrames), "ours": ours}, options.rounds)
    yield "long-intervals", faster("long-intervals", costs["ours"], costs["peer"])


def starting(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    report.heading("first-batch")
    ours, theirs = (partial(first_batch, options.dataset, own) for own in (True, False))
    apart(theirs)  # its first opening also converts the tables, which it keeps
    costs = in_turn({"replaybank": ours, "LeRobot": theirs}, options.rounds)
    report.timings("ms on the clock", {name: cost.clock for name, cost in costs.items()})
    ratio = costs["LeRobot"].clock / costs["replaybank"].clock
    yield "first-batch", report.ratio({"LeRobot": ratio}, FASTER["first-batch"])


def memory(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    report.heading("memory, the peak of private MB beyond the small fields")
    for name, value in (("lazy", True), ("cache", options.scratch / "memory")):
        found = apart(partial(footprint, options.dataset, **{name: value}))
        yield "memory", at_most(f"{name}=", found.megabytes, MEGABYTES)


def mix(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    report.heading("mix, times as long as one sampler")
    few = first_episodes(options.dataset, EPOCH_ROWS // 2)
    for name, kept in (("in memory", {}), ("cached", {"cache": options.scratch / "filled"})):
        took = apart(partial(mixing, options.dataset, episodes=few, **kept))
        report.timings("microseconds a batch", took)
        yield "mix", at_most(name, took["mix"] / took["one"], MIX)


def growth(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    report.heading(f"growth, from {GROWTH[0]:,} episodes of our footage to {GROWTH[1]:,}")
    source = footage.footage(options.footage / str(footage.EPISODES))
    sets = {f"{n:,}": footage.linked(source, options.footage / str(n), n) for n in GROWTH}
    measures = {name: partial(footprint, root, lazy=True) for name, root in sets.items()}
    found = in_turn(measures, options.rounds)
    for name, own in found.items():
        print(
            f"  {name}: opening {own.opening:.2f} s, a sample {own.sample:.2f} ms, "
            f"{own.megabytes:.0f} MB, {own.open_files:.0f} open files"
        )
    small, large = found.values()
    yield "growth", at_most("opening, times as long", large.opening / small.opening, OPENING)
    yield "growth", at_most("a sample, times as long", large.sample / small.sample, SAMPLE)
    yield "growth", at_most("open files", large.open_files, OPEN_FILES)
    yield "growth", at_most("private MB", large.megabytes, MEGABYTES)


ROWS = {
    **dict.fromkeys(("lazy", "cached", "first-epoch"), drawing),
    "long-intervals": long_intervals,
    "first-batch": starting,
    "memory": memory,
    "mix": mix,
    "growth": growth,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cameras", description=__doc__)
    add = parser.add_argument
    add("dataset", nargs="?", type=Path, help="a LeRobot v3 folder; by default footage is made")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--rounds", type=int, default=3)
    add("--footage", type=Path, default=ROOT / "build/footage", help="where that is kept")
    add(
        "--long-intervals",
        type=Path,
        default=DATA / "lerobot/gr00t-picknplace",
        help="a LeRobot folder with one camera and few key frames",
    )
    options = parser.parse_args()
    if options.dataset is None:
        options.dataset = footage.footage(options.footage / str(footage.EPISODES))
    elif not (options.dataset / "meta/info.json").is_file():
        parser.error(f"{options.dataset} is not a LeRobot dataset: it has no meta/info.json")
    options.footage.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(["lerobot.datasets", "torchcodec.decoders"])
    with tempfile.TemporaryDirectory(dir=options.footage) as scratch:
        options.scratch = Path(scratch)
        os.environ["HF_DATASETS_CACHE"] = scratch
        groups = dict.fromkeys(ROWS[name] for name in options.rows)
        missed = {name for group in groups for name, reached in group(options) if not reached}
    print(f"\nMissed a floor: {', '.join(sorted(missed))}" if missed else "\nNo floor was missed.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
