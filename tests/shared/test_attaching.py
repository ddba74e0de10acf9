"""One buffer, seen from several processes."""

import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import actors
import numpy as np
import pytest
from actors import EPISODE, STACK, call, check_rows, check_whole, write
from helpers import assert_drawn_as

import replaybank as rb

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:RuntimeWarning")
METHODS = ["spawn", "forkserver", "fork"]


@pytest.mark.parametrize("method", METHODS)
def test_a_child_fixes_the_fields_and_its_stream_is_its_own(run, method):
    buffer = rb.Buffer(1000, shared=True)
    sampler = rb.Sampler(buffer, view=rb.Sequence(5), seed=0)
    run(write, buffer, 1, 10, method=method)
    write(buffer, 0, 10)
    run(write, buffer, 2, 10, method=method)
    write(buffer, 0, 10, first=10)
    check_whole(buffer)
    held = buffer.read(fields=["episode", "stream"])
    assert held.episode.tolist() == [0] * 10 + [1] * 10 + [2] * 10 + [1] * 10
    assert len(set(held.stream)) == 3 and held.stream[10] == 0
    actors.check_windows(sampler.sample(200))


@pytest.mark.parametrize("options", [{"frame_stack": STACK}, {"compress": True}, {}])
@pytest.mark.parametrize("on_disk", [False, True])
def test_storage_options_combine_with_it(run, tmp_path, options, on_disk):
    buffer = rb.Buffer(100, shared=True, directory=tmp_path if on_disk else None, **options)
    for writer in range(3):
        run(call, buffer, "extend", **actors.steps(writer, 0, 90, width=50))
        check_whole(buffer)
    assert buffer.ids[-1] == 269
    assert list(tmp_path.iterdir()) == []


def test_actors_record_environments(run):
    gymnasium = pytest.importorskip("gymnasium")
    buffer = rb.Buffer(1000, like=gymnasium.make("CartPole-v1"), shared=True)
    run(actors.record_cartpole, buffer, 50)
    run(actors.record_cartpole, buffer, 60)
    assert len(buffer) == 110
    assert all(episode.terminated[-1] for episode in buffer.episodes) and len(buffer.episodes) > 8


def test_actors_priorities_arrive_with_their_steps(run):
    buffer = rb.Buffer(100, shared=True)
    sampler = rb.Sampler(buffer, rb.Prioritized(alpha=1, initial="error"), seed=0)
    for writer in range(3):
        run(write, buffer, writer, 5)
    assert_drawn_as(sampler.sample(6000).id, {step: step // 5 + 1 for step in range(15)})


def test_cut_spares_the_streams_of_living_processes():
    buffer = rb.Buffer(100, shared=True)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        pool.apply(write, (buffer, 1, 5, "env"))
        write(buffer, 0, 5, "env")
        buffer.cut("env")
        buffer.cut()
        assert [episode.id[0] for episode in buffer.episodes] == [5]
        pool.apply(gc.collect)  # so that it has to attach anew
        pool.apply(write, (buffer, 1, 5, "env", 5))
    buffer.cut()
    assert [episode.size for episode in buffer.episodes] == [10, 5]


def test_annotations_and_updates_reach_every_process(run):
    buffer = rb.Buffer(100, shared=True)
    write(buffer, 0, 4)
    sampler = rb.Sampler(buffer)
    assert "note" not in sampler.sample(1)
    run(call, buffer, "annotate", "note", {"a": np.arange(4), "b": np.ones((4, 2))})
    run(call, buffer, "update", [1], reward=[9.0], note={"a": [7], "b": [[2, 3]]})
    row = sampler.read([1])
    assert (row.reward[0], row.note["a"][0], row.note["b"].tolist()) == (9, 7, [[2, 3]])
    run(write, buffer, 1, 1)
    with pytest.raises(rb.InputError, match="it was added since"):
        buffer.read()
    run(call, buffer, "clear")
    assert len(buffer) == 0 and "note" not in buffer.read()


def test_a_child_that_disagrees_about_the_fields_is_refused():
    buffer = rb.Buffer(100, shared=True)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(actors.length, (buffer,)) == 0
        write(buffer, 0, 1)
        with pytest.raises(rb.InputError, match="obs"):
            pool.apply(call, (buffer, "extend"), actors.steps(1, 0, 2, width=5))
    assert len(buffer) == 1


def test_a_checkpoint_has_every_writers_episodes_and_updates(run, tmp_path):
    buffer = rb.Buffer(100, shared=True)
    write(buffer, 0, 10)
    run(write, buffer, 1, EPISODE + 5)
    write(buffer, 0, 10, first=10)
    rb.save(buffer, tmp_path)
    run(call, buffer, "update", [3], reward=[-1.0])
    rb.save(buffer, tmp_path)
    again = rb.Buffer(100, shared=True)
    run(rb.restore, again, tmp_path)
    assert again.read([3]).reward == -1
    again.update([3], reward=[3.0])
    check_whole(again)
    assert (again.read(fields="episode").episode == buffer.read(fields="episode").episode).all()


def test_a_forked_child_can_save_where_its_parent_did(run, tmp_path):
    buffer = rb.Buffer(100, shared=True)
    write(buffer, 0, 10)
    rb.save(buffer, tmp_path)
    write(buffer, 0, EPISODE - 10, first=10)
    run(rb.save, buffer, tmp_path, method="fork")
    assert [episode.size for episode in rb.load(tmp_path).episodes] == [EPISODE]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", [None, 0])
def test_samplers_and_mixes_go_along_and_differ_unless_seeded(run, method, seed):
    online, demos = rb.Buffer(100, shared=True), rb.Buffer(100)
    write(online, 0, 50), write(demos, 1, 50)
    mix = rb.dqfd(demos, online, seed=seed)
    mix.update_priorities(mix.sample(32).id, np.arange(32))
    results = multiprocessing.get_context(method).Queue()
    run(actors.send_draw, mix, results, method=method)
    (ids, weights), own = results.get(), mix.sample(64)
    assert np.array_equal(ids, own.id) == np.array_equal(weights, own.weight) == (seed == 0)


def test_a_pickle_is_a_handle_and_a_copy_is_a_copy():
    buffer = rb.Buffer(10_000, shared=True)
    buffer.extend(**actors.steps(0, 0, 10_000))
    handle, copied = pickle.dumps(buffer), copy.deepcopy(buffer)
    assert len(handle) < 2000
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).clear()"
    subprocess.run([sys.executable, "-c", code], input=handle, check=True)
    assert (len(buffer), len(pickle.loads(handle)), len(copied)) == (0, 0, 10_000)
    del buffer
    with pytest.raises(rb.FileAccessError, match="holds no steps"):
        pickle.loads(handle)


def test_a_loaded_buffer_is_sealed_in_every_process():
    data = {"obs": [0, 1], "acts": [5, 6], "rews": [0, 1], "next_obs": [1, 2], "dones": [0, 1]}
    demos = rb.load(data, shared=True)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(actors.length, (demos,)) == 2
        with pytest.raises(rb.InputError, match="capacity="):
            pool.apply(call, (demos, "add", 0, 0, 0.0, 1, False, False))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_data_loader_workers_draw_different_batches_from_the_one_copy(method):
    torch = pytest.importorskip("torch")
    from replaybank.integrations.torch import ReplayDataset

    buffer = rb.Buffer(1000, shared=True)
    write(buffer, 0, 500)
    dataset = ReplayDataset(rb.Sampler(buffer, seed=0), 32, batches=4)
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, **options)
    assert len({tuple(batch["id"].tolist()) for batch in loader}) == 4
    buffer.clear()
    write(buffer, 1, 500)
    for batch in loader:
        assert batch["id"].min() >= 500
        check_rows(rb.Batch({name: np.asarray(value) for name, value in batch.items()}))


def test_an_array_that_writers_have_outrun_is_refused_unless_it_names_its_steps(run):
    buffer = rb.Buffer(10, shared=True)
    write(buffer, 0, 10)
    held = buffer.read()
    run(write, buffer, 1, 3)
    with pytest.raises(rb.InputError, match="may not line up"):
        buffer.annotate("note", held.reward)
    buffer.annotate("note", held.reward, ids=held.id)
    assert buffer.read(held.id[3:]).note.tolist() == held.reward[3:].tolist()
    with pytest.raises(rb.InputError, match="rising"):
        buffer.annotate("note", held.reward, ids=held.id[::-1])


def test_a_process_that_attaches_anew_knows_its_streams_names(tmp_path):
    buffer = rb.Buffer(100, shared=True)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        pool.apply(write, (buffer, 1, EPISODE, "env"))
        pool.apply(gc.collect)
        assert pool.apply(actors.save_and_subset, (buffer, tmp_path)) == "env"
    assert len(rb.load(tmp_path)) == EPISODE


@pytest.mark.parametrize("shared", [False, True])
def test_a_recorder_that_travels_keeps_apart_from_new_ones(run, shared):
    buffer = rb.Buffer(100, shared=shared)
    recorder = rb.record(pytest.importorskip("gymnasium").make("CartPole-v1").unwrapped, buffer)
    if shared:
        run(actors.record_beside, recorder, buffer)
    else:
        recorder, buffer = pickle.loads(pickle.dumps((recorder, buffer)))
        actors.record_beside(recorder, buffer)
    assert buffer.read(fields="t").t.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_restore_that_is_killed_leaves_no_steps(start, tmp_path):
    buffer = rb.Buffer(100, shared=True)
    write(buffer, 0, 10)
    rb.save(buffer, tmp_path)
    buffer.update([0], reward=[5])
    rb.save(buffer, tmp_path)
    process = start(actors.die_restoring, buffer, tmp_path)
    process.join(60)
    assert (process.exitcode, len(buffer)) == (-9, 0)
    write(buffer, 0, 10)
    check_whole(buffer)


def test_cut_ends_the_episodes_of_a_process_that_is_yet_to_be_joined(start):
    buffer = rb.Buffer(100, shared=True)
    process = start(write, buffer, 1, 5, method="fork")
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    buffer.cut()
    assert len(buffer.episodes) == 1
