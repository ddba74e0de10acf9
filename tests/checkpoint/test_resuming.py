import json
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
from helpers import ROOT, add_episode, assert_drawn_as, buffer_of

from checkpoint.runs import Run, files_of, vector_buffer
from replaybank import (
    Buffer,
    InputError,
    Mix,
    Prioritized,
    ReplayWarning,
    Sampler,
    load,
    restore,
    save,
)
from replaybank._checkpoint import writer as buffer_writer


def test_the_next_thousand_batches_equal_an_uninterrupted_runs(tmp_path):
    uninterrupted, interrupted, resumed = Run(), Run(), Run(seed=99)
    for step in range(400):
        uninterrupted.advance(step)
        interrupted.advance(step)
        if step % 133 == 0:
            save(interrupted.mix, tmp_path)
    resumed.advance(0)
    restore(resumed.mix, tmp_path)
    for step in range(400, 1400):
        assert resumed.advance(step) == uninterrupted.advance(step)


def test_a_checkpoint_of_format_1_opens_whole():
    """Never regenerate these files: they stand for what users have saved."""
    folder = ROOT / "tests" / "checkpoint" / "format_1"
    resumed, expected = Run(seed=99), np.load(folder / "expected.npz")
    restore(resumed.mix, folder / "mix")
    found = resumed.snapshot()
    assert found.keys() == set(expected.files)
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name, strict=True)


def test_priorities_round_trip(tmp_path):
    first, second = (
        Sampler(buffer, Prioritized(1, epsilon=0), seed=0) for buffer in (buffer_of(4), Buffer(4))
    )
    first.update_priorities([0, 1, 2, 3], [1, 2, 3, 4])
    save(first, tmp_path)
    restore(second, tmp_path)
    assert first.sample(64) == second.sample(64)
    assert_drawn_as(second.sample(10_000).id, {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4})


def test_resuming_and_saving_again_adds_nothing(tmp_path):
    save(buffer_of(60, 40), tmp_path)
    before = files_of(tmp_path)
    for _ in range(3):
        restore(buffer := Buffer(100), tmp_path)
        save(buffer, tmp_path)
    assert len(set(load(tmp_path).read().obs)) == len(buffer) == 100
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("streams", [1, 2])
def test_load_opens_a_buffer_at_any_capacity(tmp_path, streams):
    buffer = Buffer(10)
    for t in range(10):
        buffer.add(t, 0, 0, t + streams, False, False, stream=t % streams)
    save(buffer, tmp_path)
    roomy = load(tmp_path, capacity=20)
    assert len(roomy.episodes) == streams
    for t in range(2):
        roomy.add_vector([50 + t] * 5, [0] * 5, [0] * 5, [51 + t] * 5, [0] * 5, [0] * 5)
    assert roomy.read().obs.tolist() == [*range(10), *[50] * 5, *[51] * 5]
    with pytest.warns(ReplayWarning, match="capacity 4 is below the 10"):
        small = load(tmp_path, capacity=4)
    assert (small.read().obs.tolist(), len(small.episodes)) == ([6, 7, 8, 9], 0)
    with pytest.raises(InputError, match="capacity="):
        load(tmp_path).add(0, 0, 0, 1, False, False)


def test_ids_beyond_32_bits_survive(tmp_path):
    buffer = buffer_of(1, capacity=7)
    buffer._store.skip_to(2**40 - 3, 1)
    add_episode(buffer, 0, 9)
    save(buffer, tmp_path)
    assert load(tmp_path).read() == buffer.read() and buffer.ids[-1] == 2**40 + 5


@pytest.mark.parametrize("prioritized", [False, True])
def test_saving_one_percent_more_writes_under_five(tmp_path, prioritized):
    buffer = vector_buffer(100_000)
    sampler = Sampler(buffer, Prioritized() if prioritized else None, seed=0)
    save(sampler, tmp_path)
    before = files_of(tmp_path)
    vector_buffer(1000, buffer)
    sampler.update_priorities(buffer.ids, np.random.default_rng(0).random(100_000))
    save(sampler, tmp_path)
    written = sum(
        size
        for name, (size, _) in files_of(tmp_path).items()
        if files_of(tmp_path)[name] != before.get(name)
    )
    manifest = (tmp_path / "manifest.json").stat().st_size
    assert 0.008 * buffer.nbytes < written + manifest < 0.05 * buffer.nbytes
    assert load(tmp_path).read(fields=["obs", "next_obs"]) == buffer.read(
        fields=["obs", "next_obs"]
    )


def test_parts_that_nothing_needs_are_removed(tmp_path):
    buffer = vector_buffer(1000)
    for _ in range(12):
        save(vector_buffer(500, buffer), tmp_path)
    assert sum(size for size, _ in files_of(tmp_path).values()) < 1.2 * buffer.nbytes


def test_histories_that_part_ways_never_share_steps(tmp_path):
    save(buffer_of(3, capacity=9), tmp_path / "start")
    branches = [Buffer(9), Buffer(9)]
    for number, branch in enumerate(branches):
        restore(branch, tmp_path / "start")
        add_episode(branch, 100 * (number + 1), 2)
    for branch in (*branches, branches[0]):
        save(branch, tmp_path / "end")
        assert load(tmp_path / "end").read() == branch.read()
    restore(branches[0], tmp_path / "start")
    add_episode(branches[0], 900, 2)
    save(branches[0], tmp_path / "end")
    assert load(tmp_path / "end").read().obs[-1] == 901


def test_a_part_that_was_damaged_since_the_last_save_is_written_again(tmp_path):
    save(buffer := buffer_of(5), tmp_path)
    for part in (tmp_path / "parts").iterdir():
        part.write_bytes(b"damaged")
    save(buffer, tmp_path)
    assert load(tmp_path).read() == buffer.read()
    shutil.rmtree(tmp_path)
    save(buffer, tmp_path)
    assert load(tmp_path).read() == buffer.read()


def test_a_buffer_under_two_samplers_is_saved_once(tmp_path):
    def build(buffer):
        return Mix({"a": Sampler(buffer, Prioritized()), "b": Sampler(buffer)}, seed=0)

    save(saved := build(buffer_of(5)), tmp_path)
    restore(restored := build(Buffer(5)), tmp_path)
    assert restored.sample(8) == saved.sample(8)
    assert len(json.loads((tmp_path / "manifest.json").read_text())["content"]["buffers"]) == 1


def test_an_empty_buffer_round_trips(tmp_path):
    save(Buffer(5), tmp_path)
    restore(buffer := buffer_of(5), tmp_path)
    assert len(buffer) == len(load(tmp_path)) == 0 and add_episode(buffer, 0, 1) == [0]


def test_a_save_beside_a_busy_writer_is_one_moments_state(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer_writer, "_MOST_ROWS", 500)
    buffer, stop = Buffer(3000), threading.Event()
    sampler = Sampler(buffer, Prioritized())
    add_episode(buffer, 0, 3000, end=None)

    def write():
        while not stop.is_set():
            add_episode(buffer, buffer._ring.next_id, 1, end=None)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(3):
            save(sampler, tmp_path)
            restore(copy := Sampler(Buffer(3000), Prioritized()), tmp_path)
            steps = copy.buffer.read()
            assert (
                steps.size == 3000 and (steps.obs == steps.id).all() and not steps.truncated.any()
            )
    finally:
        stop.set()
        writer.join()
    assert steps.id[0] > 0


def test_the_lock_is_free_while_a_save_writes_its_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer_writer, "_MOST_ROWS", 100)
    buffer, write, free = buffer_of(1000), buffer_writer.Folder._stage, []

    def watched_write(*arguments):
        probe = threading.Thread(target=len, args=(buffer,))
        probe.start()
        probe.join(1)
        free.append(not probe.is_alive())
        return write(*arguments)

    monkeypatch.setattr(buffer_writer.Folder, "_stage", watched_write)
    save(buffer, tmp_path)
    assert len(free) >= 10 and all(free)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}, {"frame_stack": 4, "compress": True}])
def test_saving_and_loading_256_mb_allocates_little_beyond_the_buffer(tmp_path, options):
    frames = np.random.default_rng(0).integers(0, 256, (1004, 128, 128), np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    buffer, last = Buffer(4000, **options), np.arange(1000) == 999
    for _ in range(4):
        buffer.extend(stacks[:-1], last, last, stacks[1:], last, last)
    tracemalloc.start()  # it sees NumPy's and Python's memory, and not the buffer's
    save(buffer, tmp_path)
    loaded = load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48e6 and loaded.read([0, 3999]) == buffer.read([0, 3999])
    assert loaded.nbytes == pytest.approx(buffer.nbytes, rel=0.01)


def test_a_column_over_four_gigabytes_round_trips(tmp_path):
    width, steps = 1 << 20, 4100
    buffer, obs = Buffer(steps), np.zeros((2, width), np.uint8)
    for t in range(steps):
        obs[:, [0, -1]] = [[t % 251], [(t + 1) % 251]]
        buffer.add(obs[0], t, 0, obs[1], False, False)
    save(buffer, tmp_path)
    del buffer
    rows = load(tmp_path).read(range(4093, steps))
    shutil.rmtree(tmp_path)
    assert (rows.obs[:, 0] == rows.action % 251).all() and (
        rows.obs[:, -1] == rows.action % 251
    ).all()
