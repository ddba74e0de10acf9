"""The folders that each release's shards wrote still open, and give that release's batches."""

import json
import tarfile

import pytest
from helpers import ROOT
from released import runs, write_sharded
from released.test_released import assert_same

ARCHIVES = sorted((ROOT / "tests" / "released").glob(f"*/{write_sharded.ARCHIVE}"))
assert ARCHIVES


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.parent.name)
def released(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def shown(released, name):
    return json.loads((released / f"{name}.json").read_text())


def test_a_saved_folder_restores(released):
    assert_same(write_sharded.restored(released), shown(released, "restored"))


def test_a_checkpoints_folder_resumes(released):
    assert_same(write_sharded.resumed(released), shown(released, "resumed"))


def test_the_same_seed_gives_the_same_batches_and_files(released, tmp_path):
    def stored(place):
        """Without the streams' names, whose prefixes are random."""
        return [row[:3] if "stream" in row[0] else row for row in runs.stored(place)]

    def count(path):
        """The steps taken, after the run's random name."""
        return path.read_bytes()[16:]

    today = tmp_path / "today"
    assert_same(write_sharded.fresh(today), shown(released, "fresh"))
    for kind in ("saved", "checkpoints"):
        ours, theirs = (sorted((root / kind).iterdir()) for root in (today, released))
        assert [path.name for path in ours] == [path.name for path in theirs]
        for new, old in zip(ours, theirs, strict=True):
            read = stored if old.is_dir() else count
            assert read(new) == read(old)
