"""Writes the folders of a ShardedReplay with the release that this Python imports, once.

Usage, from tests/, with that release installed:  python -m released.write_sharded COMMIT

COMMIT/sharded.tar.xz then has saved/ (from `save`), checkpoints/ (from `checkpoints=`) and, as
JSON, the batches that followed. Never change the functions that the tests also run.
"""

import argparse
import json
import runpy
import shutil
import tempfile
from pathlib import Path

import numpy as np

import replaybank as rb
from released import runs, write
from replaybank.integrations.ray import ShardedReplay

ARCHIVE = "sharded.tar.xz"


def build(seed, **options):
    select, view = rb.Prioritized(alpha=1, beta=0.5), rb.Transition(n_step=2, gamma=0.5)
    return ShardedReplay([12, 30], select, view, seed=seed, **options)


def play(replay, turns):
    """Each turn adds an episode to each shard, leaving one open, and draws with an update."""
    shown = []
    for turn in turns:
        for shard in range(2):
            obs = 1000.0 * shard + 10 * turn + np.arange(5 + shard)
            ends = (obs == obs[-1]) & bool(shard)
            writer = replay.writer(shard=shard)
            writer.extend(obs, obs.astype(int), obs / 8, obs + 1, ends, ends & False, note=-obs)
            writer.flush()
        batch = replay.sample(16)
        shown.append((batch, replay.update_priorities(batch.id, 1 + batch.action % 7), len(replay)))
    return runs.described(shown)


def fresh(folder):
    with build(runs.SEED, checkpoints=folder / "checkpoints", checkpoint_every=1e6) as replay:
        rows = play(replay, range(3))
        replay.save(folder / "saved")
        rows += play(replay, range(3, 4))
        replay.save()
        return rows + play(replay, range(4, 6))


def restored(folder):
    with build(runs.OTHER_SEED) as replay:
        replay.restore(folder / "saved")
        return play(replay, range(3, 6))


def resumed(folder):
    """It prefetches, so that the draws made ahead are pinned too."""
    options = {"checkpoints": folder / "checkpoints", "checkpoint_every": 1e6, "prefetch": 2}
    with build(runs.OTHER_SEED, resume=True, **options) as replay:
        batches = [replay.sample(size) for size in (16, 5, 40, 16)]
        return runs.described((batches, len(replay)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", help="the release's short hash, which names its folder")
    here = Path(__file__).resolve().parent
    archive = here / parser.parse_args().commit / ARCHIVE
    if archive.exists():
        parser.error(f"{archive} exists, and a release's fixtures are never written again")
    cluster = runpy.run_path(str(here.parents[1] / "examples" / "local_ray.py"))["cluster"]
    with cluster(), tempfile.TemporaryDirectory() as scratch:
        root, copy = Path(scratch, "root"), Path(scratch, "copy")
        shown = {"fresh": fresh(root)}
        shutil.copytree(root, copy)  # resuming takes the folder over
        shown.update(restored=restored(copy), resumed=resumed(copy))
        for name, rows in shown.items():
            (root / f"{name}.json").write_text(json.dumps(rows))
        archive.write_bytes(write.packed(root))
    print(f"wrote {archive.stat().st_size:,} bytes with {Path(rb.__file__).parent}")


if __name__ == "__main__":
    main()
