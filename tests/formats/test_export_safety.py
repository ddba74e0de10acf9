"""An export changes its path all at once or not at all, and never removes what is not its own."""

import copy
import os
import subprocess
import sys

import pytest
from helpers import buffer_of, needs_posix

import replaybank as rb
from replaybank._formats.writers import hdf5
from replaybank._formats.writers.steps import ExportedSteps

NAMES = ["a-v0", "a.hdf5", "a.npz", "a.parquet"]
every_format = pytest.mark.parametrize("name", NAMES)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@every_format
def test_only_overwrite_replaces(tmp_path, name):
    rb.export(buffer_of(2), tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rb.export(buffer_of(3), tmp_path / name)
    assert contents(tmp_path) == before
    rb.export(buffer_of(3), tmp_path / name, overwrite=True)
    assert len(rb.load(tmp_path / name)) == 3 and os.listdir(tmp_path) == [name]


@every_format
@pytest.mark.parametrize("mine", ["notes.txt", "data/metadata.json", "data/0/notes.txt"])
def test_other_folders_are_never_removed(tmp_path, name, mine):
    (tmp_path / name / mine).parent.mkdir(parents=True)
    (tmp_path / name / mine).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(rb.FileAccessError, match="never replaced"):
        rb.export(buffer_of(2), tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


def test_a_dataset_with_someones_file_in_it_is_kept(tmp_path):
    rb.export(buffer_of(2), tmp_path / "a-v0")
    (tmp_path / "a-v0" / "notes.txt").touch()
    with pytest.raises(rb.FileAccessError, match="holds 'notes.txt'"):
        rb.export(buffer_of(3), tmp_path / "a-v0", overwrite=True)


@needs_posix
def test_links_are_written_through_and_pipes_refused(tmp_path):
    (tmp_path / "link.npz").symlink_to("real.npz")
    with pytest.raises(FileExistsError):
        rb.export(buffer_of(2), tmp_path / "link.npz")
    rb.export(buffer_of(2), tmp_path / "link.npz", overwrite=True)
    assert (tmp_path / "link.npz").is_symlink() and len(rb.load(tmp_path / "real.npz")) == 2
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(rb.FileAccessError, match="not a regular file"):
        rb.export(buffer_of(2), tmp_path / "pipe.npz", overwrite=True)


@every_format
@pytest.mark.parametrize("place", [".", "new/folders"])
def test_an_interrupt_leaves_everything_as_it_was(tmp_path, name, place, monkeypatch):
    rb.export(buffer_of(2), tmp_path / name)
    before, read = contents(tmp_path), ExportedSteps.read

    def interrupted(self, columns):
        yield from read(self, columns)
        raise KeyboardInterrupt

    monkeypatch.setattr(ExportedSteps, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rb.export(buffer_of(3), tmp_path / place / name, overwrite=True)
    assert contents(tmp_path) == before


def test_an_interrupt_between_two_renames_puts_the_old_dataset_back(tmp_path, monkeypatch):
    rb.export(buffer_of(2), tmp_path / "a-v0")
    before, rename = contents(tmp_path), os.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rb.export(buffer_of(3), tmp_path / "a-v0", overwrite=True)
    assert contents(tmp_path) == before


@every_format
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, name, monkeypatch):
    read = ExportedSteps.read

    def racing(self, columns):
        (tmp_path / name).write_text("theirs")
        return read(self, columns)

    monkeypatch.setattr(ExportedSteps, "read", racing)
    with pytest.raises(FileExistsError):
        rb.export(buffer_of(3), tmp_path / name)
    assert contents(tmp_path) == {tmp_path / name: b"theirs"}


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("obs", [0.0, {"k" * 3000: ({"a": {"b": 0.0}}, 1.0)}], ids=["flat", "deep"])
def test_hdf5_stays_within_the_room_reserved_and_frees_the_rest(tmp_path, name, obs, monkeypatch):
    reserved, reserve = [], hdf5._reserve
    monkeypatch.setattr(hdf5, "_reserve", lambda *given: reserved.append(given) or reserve(*given))
    buffer = rb.Buffer(100)
    for _ in range(100):
        buffer.add(obs, 0, 0, copy.deepcopy(obs), True, False)
    rb.export(buffer, tmp_path / name)
    (file,) = tmp_path.rglob("*.hdf5")
    assert file.stat().st_size < reserved[-1][1]


FULL_DISK = """
import resource, sys
import numpy as np, replaybank as rb
obs, zeros = np.random.default_rng(0).random((600, 40)), np.zeros(600)
buffer = rb.Buffer(600)
buffer.extend(obs, zeros, zeros, None, np.arange(600) % 20 == 19, zeros)
for limit in (0, 500, 3000, 20_000, 100_000, 190_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for path in sys.argv[1:]:
        try:
            rb.export(buffer, path)
        except rb.FileAccessError as error:
            print(error)
"""


@needs_posix
def test_a_full_disk_gives_one_line_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-B", "-c", FULL_DISK, *NAMES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [f"cannot write {n}: File too large" for n in NAMES] * 6
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((buffer_of(2), "a.bin"), "does not tell the format"),
        ((buffer_of(2), "a.npz", "csv"), "format must be one of"),
        ((buffer_of(2), 3), "path must be a path"),
        (("a.npz", buffer_of(2)), "buffer must be a Buffer"),
        ((rb.Buffer(2), "a.npz"), "holds no steps"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rb.InputError, match=message):
        rb.export(*arguments)
    assert not contents(tmp_path)


def test_a_warning_made_an_error_writes_nothing(tmp_path):
    with pytest.raises(rb.ReplayWarning, match="still open"):
        rb.export(buffer_of(2, end=None), tmp_path / "a.npz")
    assert not contents(tmp_path)
