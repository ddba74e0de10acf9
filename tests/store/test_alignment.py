"""An array that was computed for one set of steps is never applied to another."""

import multiprocessing
import os
import pickle
import sys
import threading
import warnings

import numpy as np
import pytest
from helpers import add_episode, buffer_of

import replaybank as rb

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def add_numbered(buffer, count):
    """One-step episodes whose obs and reward are their id."""
    first = buffer.episodes[-1].obs[0] + 1 if len(buffer) else 0
    for number in np.arange(first, first + count, dtype=float):
        buffer.add(number, 0, number, -1.0, True, False)


def in_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join()


def in_process(function, *arguments):
    (child := multiprocessing.get_context("fork").Process(target=function, args=arguments)).start()
    child.join()
    assert child.exitcode == 0


WRITERS = {"self": lambda function, *arguments: function(*arguments), "thread": in_thread}
if sys.platform == "linux":
    WRITERS["process"] = in_process


@pytest.fixture(params=WRITERS)
def full(request):
    """A full buffer of 8, a function that adds steps to it, and whether another does that."""
    buffer = rb.Buffer(8, shared=request.param == "process")
    add_numbered(buffer, 8)
    write = WRITERS[request.param]
    return buffer, lambda count: write(add_numbered, buffer, count), request.param != "self"


USES = {
    "annotate": lambda buffer, values: buffer.annotate("r", values),
    "advantages": lambda buffer, values: rb.advantages(buffer, (values, np.zeros(8)), 0.9, 0.9),
    "returns": lambda buffer, values: rb.returns(buffer, 0.9, value=(np.zeros(8), values)),
}
OTHER_CALLS = {
    "stats": lambda buffer: buffer.stats("reward"),
    "pickle": lambda buffer: pickle.dumps(rb.Sampler(buffer, rb.Prioritized())),
    "annotate": lambda buffer: buffer.annotate("other", lambda steps: steps.obs),
    "episodes": lambda buffer: list(buffer.episodes),
}
LISTINGS = {
    "ids": lambda buffer: buffer.ids,
    "read": lambda buffer: buffer.read().obs,
    "view": lambda buffer: buffer.read().obs[:, None][:, 0],
    "returns": lambda buffer: rb.returns(buffer, 0.99),
    "read with ids": lambda buffer: buffer.read(buffer.ids.tolist()).obs,
    "returns with ids": lambda buffer: rb.returns(buffer, 0.99, ids=buffer.ids),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("listing", LISTINGS)
@pytest.mark.parametrize("added", [3, 8])
def test_a_listings_own_array_is_refused_whatever_is_listed_since(full, use, listing, added):
    buffer, add, _ = full
    stale = LISTINGS[listing](buffer)
    add(added)
    fresh = LISTINGS[listing](buffer)
    for _ in range(2):
        with pytest.raises(rb.InputError, match="may not line up.*ids="):
            USES[use](buffer, stale)
    USES[use](buffer, fresh)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("between", OTHER_CALLS)
def test_an_array_computed_from_a_listing_is_refused(full, use, between):
    buffer, add, by_another = full
    stale = 2 * rb.returns(buffer, 0.99)
    add(3)
    OTHER_CALLS[between](buffer)
    if by_another:  # the only writer's latest listing would be trusted
        buffer.ids, buffer.read(), rb.returns(buffer, 0.5)
    with pytest.raises(rb.InputError, match="may not line up"):
        USES[use](buffer, stale)
    USES[use](buffer, 2 * rb.returns(buffer, 0.99))


@pytest.mark.parametrize("added", [3, 8])
def test_a_loop_that_takes_turns_with_its_writers_works_without_ids(full, added):
    buffer, add, by_another = full
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            values = buffer.read(fields="obs").obs / 2
            advantages = rb.advantages(buffer, (values, 0 * values), 0.9, 0.9)
            buffer.annotate("doubled", 2 * advantages)
            assert (buffer.read().doubled == buffer.ids).all()
            add(added)
    assert sum("cannot be checked" in str(warning.message) for warning in caught) == by_another


def test_a_listings_own_arrays_and_constants_never_warn(full):
    buffer, add, _ = full
    for _ in range(3):
        buffer.annotate("r", rb.returns(buffer, 0.9))
        buffer.annotate("zero", np.zeros(8))
        assert (buffer.read().r == buffer.ids).all()
        add(3)


def test_indices_are_refused_if_an_earlier_episode_has_ended_since():
    add_episode(buffer := rb.Buffer(9), 0, 1, end=None, stream="a")
    add_episode(buffer, 100, 1, stream="b")
    list(buffer.episodes)
    in_thread(lambda: add_episode(buffer, 200, 1, stream="b"))
    assert buffer.subset(indices=[0]).read().obs.tolist() == [100]
    list(buffer.episodes)
    in_thread(lambda: add_episode(buffer, 1, 1, stream="a"))
    for _ in range(2):
        with pytest.raises(rb.InputError, match="indices may not line up"):
            buffer.subset(indices=[0])
    assert buffer.episodes[0].obs.tolist() == buffer.subset(indices=[0]).read().obs.tolist()


def test_the_only_writer_needs_no_listing_for_a_constant_or_a_whole_rollout():
    add_numbered(buffer := rb.Buffer(8), 8)
    for first in (0, 8, 16):
        values = np.arange(first, first + 8.0)
        assert not rb.advantages(buffer, (values, values), 0.9, 0.9).any()
        add_numbered(buffer, 8)
    buffer.read()
    add_numbered(buffer, 3)
    buffer.annotate("weight_", np.ones(8))
    assert buffer.read().weight_.all()


def test_the_only_writer_may_keep_a_sliding_window_of_values():
    add_numbered(buffer := rb.Buffer(8), 8)
    for first in (0, 3, 6):
        values = np.arange(first, first + 8.0)
        assert not rb.advantages(buffer, (values, values), 0.9, 0.9).any()
        add_numbered(buffer, 3)


def test_a_fresh_listing_after_a_restore_is_trusted(tmp_path):
    add_numbered(buffer := rb.Buffer(8), 8)
    buffer.read(), rb.save(buffer, tmp_path), rb.restore(buffer, tmp_path)
    buffer.annotate("doubled", 2 * buffer.read().obs)
    assert (buffer.read().doubled == 2 * buffer.ids).all()


@pytest.mark.skipif(sys.platform != "linux", reason="shared=True needs Linux")
def test_a_shared_buffer_refuses_an_array_from_before_a_whole_rollout():
    add_numbered(buffer := rb.Buffer(8, shared=True), 8)
    stale = 2 * rb.returns(buffer, 0.9)
    add_numbered(buffer, 8)
    with pytest.raises(rb.InputError, match="may not line up"):
        buffer.annotate("r", stale)


def test_a_mask_or_indices_over_episodes_that_have_moved_are_refused(full):
    buffer, add, by_another = full
    even = np.array([episode.obs[0] % 2 == 0 for episode in buffer.episodes])
    add(3)
    buffer.stats(), buffer.episodes[-1]
    if by_another:
        with pytest.raises(rb.InputError, match="indices may not line up"):
            buffer.subset(indices=np.flatnonzero(even))
    with pytest.raises(rb.InputError, match="mask may not line up"):
        buffer.subset(where=even)
    even = [buffer.episodes[at].obs[0] % 2 == 0 for at in range(8)]
    assert buffer.subset(where=even).read().obs.tolist() == [4, 6, 8, 10]
    add(1)
    assert buffer.subset(indices=[-1]).read().obs.tolist() == [11]


def test_ids_tie_values_and_results_to_their_steps(full):
    buffer, add, _ = full
    steps = buffer.read()[[7, 4, 5]]
    add(3)
    assert not rb.advantages(buffer, (steps.obs, np.zeros(3)), 0.9, 0.9, ids=steps.id).any()
    assert rb.returns(buffer, 0.9, ids=steps.id).tolist() == [7, 4, 5]
    assert rb.returns(buffer, 0.9, ids=[]).shape == (0,)
    with pytest.raises(rb.UnknownIdError):
        rb.returns(buffer, 0.9, ids=[2, 7])


def test_with_ids_a_function_sees_the_whole_episode_and_arrays_only_what_they_cover():
    buffer = buffer_of(4, end="truncated")
    assert rb.returns(buffer, 0.5, ids=[1, 0]).tolist() == [1.75, 1.875]
    assert rb.returns(buffer, 0.5, value=lambda obs: 2 * obs, ids=[2]).tolist() == [3.5]
    pair = (np.zeros(3), np.array([100, 10, 20]))
    assert rb.returns(buffer, 0.5, value=pair, ids=[0, 1, 3]).tolist() == [4, 6, 11]
    buffer.annotate("bonus", [2, 4], ids=[0, 3])
    pair = (np.zeros(2), np.full(2, 2))
    assert rb.advantages(buffer, pair, 0.5, 1, reward="bonus", ids=[0, 3]).tolist() == [3, 5]


CALLS_BACK = {
    "annotate": lambda buffer, hook: buffer.annotate("r", lambda steps: hook(steps.obs)),
    "value": lambda buffer, hook: rb.advantages(buffer, hook, 0.9, 0.9),
    "reward": lambda buffer, hook: rb.returns(buffer, 0.9, reward=lambda steps: hook(steps.obs)),
    "subset": lambda buffer, hook: buffer.subset(where=lambda episode: hook(True)),
    "iteration": lambda buffer, hook: [hook(episode) for episode in buffer.episodes],
}


@pytest.mark.parametrize("call", CALLS_BACK)
def test_a_restore_that_lands_during_a_call_is_an_error(tmp_path, call):
    rb.save(buffer_of(2, 4, first=1000), tmp_path)
    buffer = buffer_of(3, 3)

    def hook(result):
        in_thread(rb.restore, buffer, tmp_path)
        return result

    with pytest.raises(rb.InputError, match="restored during this call"):
        CALLS_BACK[call](buffer, hook)
    assert "r" not in buffer.read()


def test_arrays_and_ids_from_before_a_restore_are_refused(tmp_path):
    rb.save(buffer_of(2, 4, first=1000), tmp_path)
    steps = (buffer := buffer_of(3, 3)).read()
    rb.restore(buffer, tmp_path)
    for values in (steps.obs, steps.obs + 1):
        with pytest.raises(rb.InputError, match="may not line up"):
            buffer.annotate("r", values)
    for call in (
        lambda: buffer.annotate("r", steps.obs, ids=steps.id),
        lambda: buffer.update(steps.id, reward=steps.obs),
        lambda: rb.returns(buffer, 0.9, ids=steps.id),
    ):
        with pytest.raises(rb.InputError, match="before the buffer was restored"):
            call()


def test_annotating_some_steps_replaces_the_field_and_the_error_says_so():
    buffer = buffer_of(2)
    buffer.annotate("c", [1], ids=[0])
    buffer.annotate("c", [2], ids=[1])
    with pytest.raises(
        rb.InputError, match=r"step 0 .* replaces the whole field.* update\(ids, c="
    ):
        buffer.read()
    buffer.update([0], c=[3])
    assert buffer.read().c.tolist() == [3, 2]


def test_episode_of_finds_the_episode_that_ended_last():
    buffer = rb.Buffer(4)
    add_episode(buffer, 0, 1, end=None, stream="a")
    add_episode(buffer, 100, 1, stream="b")
    (last,) = add_episode(buffer, 1, 1, stream="a")
    assert buffer.episodes[-1].obs.tolist() == [100]
    assert buffer.episode_of(last).obs.tolist() == [0, 1]
    add_episode(buffer, 200, 2, end=None)
    assert buffer.episode_of(last).obs.tolist() == [1]
    assert buffer.episode_of(3).obs.tolist() == [200, 201]
    with pytest.raises(rb.UnknownIdError):
        buffer.episode_of(0)
    with pytest.raises(rb.InputError, match="one id"):
        buffer.episode_of([2, 3])


def forked(function):
    """Starts it in a child, and returns a function that lets it go on and gives its result."""
    ours, theirs = multiprocessing.Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.recv()
            theirs.send(function())
        except Exception as error:
            theirs.send(error)
        finally:
            os._exit(0)
    theirs.close()

    def result():
        ours.send(None)
        found = ours.recv()
        os.waitpid(pid, 0)
        return found

    return result


@pytest.fixture
def on_disk(tmp_path):
    """A loaded buffer in files, with a compressed extra field, and another's checkpoint."""
    for name, first in (("old", 0), ("new", 1000)):
        add_episode(buffer := rb.Buffer(50), first, 50 - first // 50, mask_=np.zeros(400, np.uint8))
        rb.save(buffer, tmp_path / name)
    return rb.load(tmp_path / "old", compress=True, directory=tmp_path / "files"), tmp_path / "new"


def test_a_forked_reader_of_files_keeps_its_rows_when_its_parent_restores(on_disk):
    buffer, other = on_disk
    before, result = buffer.read(), forked(buffer.read)
    rb.restore(buffer, other)
    assert result() == before and buffer.read().obs[0] == 1000


def test_a_forked_process_cannot_change_its_parents_files(on_disk):
    buffer, other = on_disk
    before = buffer.read()
    assert "shared=True" in str(forked(lambda: buffer.update([0], reward=[5]))())
    assert forked(lambda: rb.restore(buffer, other) or buffer.read().obs[0])() == 1000
    assert buffer.read() == before


def test_a_forked_reader_of_files_is_stopped_when_its_parent_moves_compressed_values(on_disk):
    buffer, _ = on_disk
    early, late = forked(buffer.read), forked(buffer.read)
    buffer.update([0], reward=[5])
    assert early().reward[0] == 5
    buffer.update([0], mask_=np.ones((1, 400), np.uint8))
    assert isinstance(late(), rb.InputError)
    assert forked(buffer.read)() == buffer.read()
