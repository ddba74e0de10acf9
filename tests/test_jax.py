"""A Batch as a pytree, and the hand-over of its arrays."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import add_episode, buffer_of

import replaybank as rb


def sources():
    view = rb.Transition(2, 0.5, one_step=True)
    yield rb.Sampler(buffer_of(9, 9), rb.Prioritized(), view, seed=0)
    yield rb.Sampler(buffer_of(9, 9), view=rb.Sequence(4, pad="zeros"), seed=0)
    yield rb.dqfd(buffer_of(9), buffer_of(9, first=100), seed=0)
    named = rb.Buffer(9)
    add_episode(named, 0, 9, stream="left")
    yield rb.Sampler(named, fields=["obs", "reward", "stream"], seed=0)


@pytest.mark.parametrize("prepare", [lambda batch: batch, rb.Batch.to_jax, jax.device_put])
@pytest.mark.parametrize("source", list(sources()))
def test_batches_share_one_compilation(source, prepare):
    traced = []

    @jax.jit
    def double(batch):
        traced.append(batch.size)
        return jax.tree.map(lambda leaf: leaf * 2, batch)

    for _ in range(3):
        batch = source.sample(8)
        doubled = double(prepare(batch))
        assert doubled.obs.tolist() == (batch.obs * 2).tolist()
        assert doubled.keys() == batch.keys() - {"id", "step_id", "stream"}
        if "one_step" in batch:
            assert doubled.one_step.reward.tolist() == (batch.one_step.reward * 2).tolist()
    assert traced == [8]


@pytest.mark.parametrize(
    "change",
    [jax.jit(lambda batch: batch), jax.device_put, lambda b: jax.tree.map(lambda x: x[::-1], b)],
)
def test_ids_stay_with_the_batch_that_went_in(change):
    mix = rb.sqil(buffer_of(9), buffer_of(9), seed=0)
    batch = mix.sample(8)
    ids, changed = batch.id.copy(), change(batch)
    for ask in (lambda: changed.id, lambda: changed["id"]):
        with pytest.raises(rb.ReplayError, match="the batch that went in"):
            ask()
    assert batch.id.tolist() == ids.tolist() and mix.update_priorities(batch.id, changed.obs) == 8


def test_strings_are_not_leaves_and_order_does_not_count():
    first = rb.Batch(a=np.ones(2), b={"x": np.ones(2)}, task=np.array(["up", "down"]))
    second = rb.Batch(b={"x": np.ones(2)}, a=np.ones(2), id=np.arange(2))
    assert jax.tree.map(np.add, first, second) == {"a": [2, 2], "b": {"x": [2, 2]}}
    assert first.to_jax().task.tolist() == first.to_torch().task.tolist() == ["up", "down"]
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(first)]
    assert paths == ["['a']", "['b']['x']"]


def test_it_is_scanned_and_mapped_over():
    batch = rb.Sampler(buffer_of(9), view=rb.Sequence(3), seed=0).sample(4)
    assert jax.vmap(lambda row: row.obs.sum())(batch).tolist() == batch.obs.sum(1).tolist()
    total, _ = jax.lax.scan(lambda total, row: (total + row.reward.sum(), row), 0.0, batch)
    assert total == 12


def test_jax_may_be_imported_afterwards():
    code = (
        "import pickle, sys, numpy, replaybank\n"
        "saved = pickle.dumps(replaybank.Batch(x=numpy.ones(2)))\n"
        "assert 'jax' not in sys.modules\n"
        "import jax\n"
        "print(jax.jit(lambda batch: batch.x.sum())(pickle.loads(saved)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "2.0"


def test_to_jax_has_finished_copying_when_it_returns():
    for _ in range(60):
        frames = np.zeros((32, 4, 84, 84), np.uint8)
        batch = rb.Batch(obs=frames, next_obs=frames.copy(), id=np.zeros(32, np.int64))
        arrays = batch.to_jax()
        for array in reversed(list(batch.values())):
            array[::-1] = 1
        assert not any(np.asarray(array).any() for array in arrays.values())


def test_a_converted_batch_can_be_converted_again():
    batch = buffer_of(3).read()
    arrays = batch.to_torch().to_jax()
    assert isinstance(arrays.obs, jax.Array) and arrays.to_jax() == arrays == batch
    arrays.to_torch().reward.zero_()
    assert arrays.reward.tolist() == [1, 1, 1]
    assert batch.to_torch().to_torch("meta").obs.device.type == "meta"


def test_to_jax_copies_with_compilation_disabled():
    batch = buffer_of(3).read()
    with jax.disable_jit():
        arrays = batch.to_jax()
    batch.reward[:] = 0
    assert isinstance(arrays.reward, jax.Array) and arrays.reward.tolist() == [1, 1, 1]
