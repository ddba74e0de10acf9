"""Writes the fixtures of the release that this Python imports, once.

Usage, from tests/, with that release installed:  python -m released.write COMMIT

COMMIT/fixtures.tar.xz then has a folder GROUP/SCENARIO with what the release saved (checkpoint/,
subject.pkl, or a model's files) and, as JSON, what it showed on going on from each of them.
"""

import argparse
import contextlib
import importlib
import io
import json
import pickle
import tarfile
import tempfile
import warnings
from pathlib import Path

import replaybank as rb
from released import runs
from released.scenarios import GROUPS, sb3


def write_scenario(scenario, folder, protocol):
    checkpoint = folder / "checkpoint"
    shown = {"fresh": runs.fresh(scenario, checkpoint)}
    if scenario.target:
        shown["restored"] = runs.restored(scenario, checkpoint)
        buffers = json.loads((checkpoint / "manifest.json").read_text())["content"]["buffers"]
        if len(buffers) == 1 and buffers[0]["chunks"]:
            shown["loaded"] = runs.loaded(checkpoint)
    if scenario.picklable:
        with in_new_folder(), (folder / "subject.pkl").open("wb") as file:
            runs.Pickler(file, protocol).dump(runs.start(scenario, "checkpoint")[0])
        shown["unpickled"] = runs.unpickled(scenario, (folder / "subject.pkl").read_bytes())
    for name, rows in shown.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))


def write_all(root):
    for group in GROUPS:
        # SB3's save_replay_buffer pickles the buffer with the highest protocol.
        protocol = pickle.HIGHEST_PROTOCOL if group == "sb3" else pickle.DEFAULT_PROTOCOL
        module = importlib.import_module(f"released.scenarios.{group}")
        for name, scenario in module.SCENARIOS.items():
            (root / group / name).mkdir(parents=True)
            with in_new_folder():
                write_scenario(scenario, root / group / name, protocol)
    for name in sb3.MODELS:
        folder = root / "sb3" / f"model_{name}"
        folder.mkdir()
        sb3.save_model(name, folder)
        rows = runs.described(sb3.resume_model(name, folder))
        (folder / "resumed.json").write_text(json.dumps(rows))


@contextlib.contextmanager
def in_new_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def packed(root):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:xz") as archive:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", help="the release's short hash, which names its folder")
    folder = Path(__file__).resolve().parent / parser.parse_args().commit
    if folder.exists():
        parser.error(f"{folder} exists, and a release's fixtures are never written again")
    warnings.simplefilter("error", rb.ReplayWarning)
    with tempfile.TemporaryDirectory() as root:
        write_all(Path(root))
        data = packed(Path(root))
    folder.mkdir()
    (folder / runs.ARCHIVE).write_bytes(data)
    print(f"wrote {len(data):,} bytes with {Path(rb.__file__).parent}")


if __name__ == "__main__":
    main()
