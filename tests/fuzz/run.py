"""Feeds the readers damaged files. Nothing but a result or a ReplayError may come out.

    python tests/fuzz/run.py --target checkpoints --minutes 10
    python tests/fuzz/run.py --target tables --case 1234 --keep folder

A case depends only on its target and its number. Cases run in a child process, so that crashes,
hangs and large allocations are faults too.
"""

import argparse
import collections
import contextlib
import faulthandler
import importlib
import itertools
import multiprocessing
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from replaybank import ReplayError, ReplayWarning

TARGETS = ("checkpoints", "tables", "layouts", "episodes", "rlds", "tianshou")
_MOST_SECONDS, _MOST_RESIDENT, _MOST_ADDRESSES = 20, 1 << 30, 12 << 30
_LIBRARY_FAULTS = _HANG, _CRASH, _BLOAT = "a hang", "a crash", "over 1 GiB of memory"
_KNOWN_LIMIT = " on bytes that a C library reads (see docs/files.md)"


def run_case(target, number, folder):
    """Whether the files in `folder` were "read" or "refused". A fault is raised."""
    rng = random.Random(f"{target} {number}")
    module = importlib.import_module(f"fuzz.{target}")
    for use in (_prepared(module, rng, folder) for _ in range(100)):
        if use is None:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReplayWarning)
            warnings.filterwarnings("error", category=RuntimeWarning, module="replaybank")
            try:
                use()
            except ReplayError:
                return "refused"
        return "read"
    raise AssertionError("no damaged files could be written")


def _prepared(module, rng, folder):
    """None if the damage left something that its file cannot hold."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with warnings.catch_warnings(action="ignore"):
            return module.prepare(rng, folder)
    except Exception:
        return None


def _work(target, first, seconds, folder, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_ADDRESSES, _MOST_ADDRESSES))
    faulthandler.enable()
    for number in itertools.count(first):
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        try:
            outcome = run_case(target, number, folder)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "replaybank" in frame.filename] or frames
            outcome = f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}"
        usage = resource.getrusage(resource.RUSAGE_SELF)
        bloated = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) > _MOST_RESIDENT
        pipe.send((_BLOAT if bloated else outcome, time.process_time()))
        if bloated or time.process_time() > seconds:
            pipe.send(None)
            return


def _outcomes(target, first, seconds, folder):
    """Each case's outcome, and the processor time so far. A child that falls is replaced."""
    done = spent = 0
    while spent < seconds:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        work = (target, first + done, seconds - spent, folder, theirs)
        child, before = multiprocessing.Process(target=_work, args=work, daemon=True), spent
        child.start()
        theirs.close()
        try:
            for outcome, used in iter(ours.recv, None):
                done, spent = done + 1, before + used
                yield outcome, spent
        except EOFError:
            child.join()
            done += 1
            yield _HANG if child.exitcode == 1 else _CRASH, spent
        child.join()


def _fuzz(target, first, minutes, folder):
    """Until the time is up, or Ctrl-C. Returns whether a fault of ours was found."""
    from fuzz.files import RAW_DAMAGE

    counts, seconds = collections.Counter(), 0
    with contextlib.suppress(KeyboardInterrupt):
        for outcome, seconds in _outcomes(target, first, 60 * minutes, folder):  # noqa: B007
            if outcome in _LIBRARY_FAULTS and (folder / RAW_DAMAGE).exists():
                outcome += _KNOWN_LIMIT
            if outcome not in ("read", "refused") and counts[outcome] < 2:
                print(f"case {first + counts.total()}: {outcome}", flush=True)
            counts[outcome] += 1
    print(f"{counts.total():,} cases in {seconds / 60:.1f} minutes: {dict(counts.most_common())}")
    return any(not own.endswith(("read", "refused", _KNOWN_LIMIT)) for own in counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=TARGETS, required=True)
    parser.add_argument("--minutes", type=float, default=10, help="of processor time")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--case", type=int, help="run only this one, and show its traceback")
    parser.add_argument("--keep", type=Path, help="a new folder, for the files of that case")
    args = parser.parse_args()
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch, "case")
        if args.case is not None:
            print(run_case(args.target, args.case, folder))
            return 0
        return int(_fuzz(args.target, args.first, args.minutes, folder))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # as for the tests
    sys.exit(main())
