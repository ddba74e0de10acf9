"""`sample(out=)`, which writes into an earlier batch."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import add_goal_episode, buffer_of, sparse_reward

import replaybank as rb
from replaybank._nested import named_leaves

FRAME = (40, 36, 3)


def filmed(first=0, lengths=(5, 9, 2), **storage):
    """Every pixel of a frame says which step it is from, and tasks' names differ in length."""

    def obs(k):
        return {"top": np.full(FRAME, k, np.uint8), "state": np.float32([k, -k])}

    buffer, k = rb.Buffer(sum(lengths), **storage), first
    for length in lengths:
        for t in range(length):
            cost = np.full(1024, k, np.float32)
            last = buffer.add(obs(k), (k, 0.5), k, obs(k + 1), False, t == length - 1, cost=cost)
            k += 1
        buffer.label(last, task="x" * length)
        k += 1
    return buffer


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    path, steps = tmp_path_factory.mktemp("out") / "steps.hdf5", filmed().read()
    buffer = rb.Buffer(steps.size)
    flags = steps.terminated, steps.truncated
    buffer.extend(steps.obs, steps.reward, steps.reward, steps.next_obs, *flags)
    rb.export(buffer, path)
    return rb.load(path, lazy=True)


def assert_same_draws(make, prepare=lambda batch: batch, rows=3, **options):
    """Returns whether every leaf stayed in the memory that it had."""
    plain, writing = make(), make()
    plain.sample(rows, **options)
    out = prepare(writing.sample(rows, **options))
    before = dict(named_leaves(out))
    for _ in range(6):
        assert writing.sample(rows, out=out, **options) is out
        expected, found = dict(named_leaves(plain.sample(rows, **options))), dict(named_leaves(out))
        assert found.keys() == expected.keys()
        for name, leaf in found.items():
            assert type(leaf) is type(before[name]), name
            np.testing.assert_array_equal(np.asarray(leaf), expected[name], name, strict=True)
    return all(leaf is before[name] for name, leaf in named_leaves(out))


VIEWS = [
    rb.Transition(),
    rb.Transition(3, 0.5, one_step=True, next_action=True),
    rb.Transition(3, 0.5, chunk=True, fold=["cost"], next_fields=["cost"]),
    rb.Sequence(4, burn_in=1, pad="edge", obs_steps=2),
    rb.Timesteps(4, pad="edge"),
    rb.Timesteps(4, across_episodes=True),
    rb.Episode(length=9),
    rb.Episode(),
]
OPTIONS = [
    {"select": rb.Prioritized(), "where": rb.Initial()},
    {"reward": lambda steps: steps.obs["top"][:, 0, 0, 0] * 2.0},
    {"transform": {"obs.top": lambda frames: frames / 2}},
]


@pytest.mark.parametrize("view", VIEWS, ids=repr)
@pytest.mark.parametrize("options", OPTIONS, ids=["prioritized", "reward", "transform"])
@pytest.mark.parametrize("prepare", [rb.Batch, rb.Batch.to_torch], ids=["arrays", "tensors"])
def test_it_gives_the_batches_of_a_plain_draw(view, options, prepare):
    buffers = {"a": filmed(), "b": filmed(100, (3, 4), compress=True), "empty": rb.Buffer(1)}

    def mix():
        return rb.Mix({n: rb.Sampler(b, view=view, **options) for n, b in buffers.items()}, seed=0)

    for make in (lambda: rb.Sampler(buffers["a"], view=view, seed=0, **options), mix):
        assert assert_same_draws(make, prepare) or view == rb.Episode()


@pytest.mark.parametrize("view", [rb.Transition(2, 0.5, one_step=True), *VIEWS[3:]], ids=repr)
def test_lazy_frames_are_decoded_into_it(lazy, view):
    def sampler(seed=0):
        return rb.Sampler(lazy, view=view, seed=seed)

    assert_same_draws(sampler, rb.Batch.to_torch)
    assert_same_draws(lambda: rb.Mix({"a": sampler(), "b": sampler(1)}), rb.Batch.to_torch)


def test_text_is_never_cut_short():
    buffer = filmed()
    assert_same_draws(lambda: rb.Sampler(buffer, fields=["*", "task", "stream"], seed=0), rows=1)


def test_streams_may_come_to_have_names():
    sampler = rb.Sampler(buffer := buffer_of(1), fields=["stream"])
    out = sampler.sample(2)
    buffer.add(0.0, 0, 0, 1.0, True, False, stream="robot")
    assert sampler.sample(2, out=out).stream.tolist() == ["robot"] * 2


def test_distinct_rows_hindsight_and_added_fields():
    buffer, goals = filmed(), rb.Buffer(9)
    add_goal_episode(goals, 0, 9)
    assert assert_same_draws(lambda: rb.Sampler(buffer, seed=0), replace=False)
    hindsight = rb.Hindsight(sparse_reward)
    assert assert_same_draws(lambda: rb.Sampler(goals, hindsight=hindsight, seed=0))
    add = lambda batch: {"mean": batch.obs["top"].mean(axis=1)}  # noqa: E731
    assert assert_same_draws(lambda: rb.Sampler(buffer, transform=add, seed=0))


@pytest.mark.parametrize("way", ["transitions", "timesteps", "lazy", "mix"])
def test_frames_go_straight_into_place(way, lazy):
    view = rb.Timesteps(2) if way == "timesteps" else rb.Transition()
    source = rb.Sampler(lazy if way == "lazy" else filmed(), view=view)
    if way == "mix":
        source = rb.Mix({"a": source, "b": rb.Sampler(filmed(100))})
    out = source.sample(256).to_torch()
    tracemalloc.start()
    try:
        source.sample(256, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.obs["top"].nbytes / 2


def changed(**fields):
    return lambda batch: rb.Batch(batch, **{name: f(batch) for name, f in fields.items()})


def without(name):
    return lambda batch: rb.Batch({key: batch[key] for key in batch if key != name})


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (dict, "out must be a Batch"),
        (lambda batch: batch[:3], r"has shape \(3,\), but batch_size is 4"),
        (without("reward"), "out has no field 'reward'"),
        (without("weight"), "out has no field 'weight'"),
        (changed(advantage=lambda b: np.zeros(4)), "no field 'advantage', so the one in out"),
        (changed(obs=lambda b: np.zeros((4, 1))), r"out.obs is float64\[4, 1\], but the batch's"),
        (changed(reward=lambda b: np.zeros(4)), r"out.reward is float64\[4\].* float32\[4\]"),
        (changed(reward=lambda b: b.reward.astype(">f4")), "out.reward is >f4"),
        (changed(obs=lambda b: np.broadcast_to(b.obs, 4)), "out.obs is read-only"),
        (changed(obs=lambda b: np.zeros(8)[::2]), "out.obs is not contiguous"),
        (changed(next_obs=lambda b: b.obs), "share memory"),
        (changed(truncated=lambda b: b.obs.view(bool)[9:13]), "share memory"),
        (changed(obs=lambda b: [0.0] * 4), "a NumPy array or a CPU tensor, not list"),
        (lambda batch: batch.to_torch("meta"), "is on meta"),
        (lambda batch: batch.to_torch(dtype=torch.bfloat16), "cannot be written to"),
        (changed(obs=lambda b: torch.zeros(4, requires_grad=True)), "cannot be written to"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_before_the_generator_moves(spoil, message, mixed):
    def make():
        samplers = {name: rb.Sampler(buffer_of(50), rb.Prioritized(), seed=0) for name in "abc"}
        return rb.Mix(samplers) if mixed else samplers["a"]

    source = make()
    with pytest.raises(rb.InputError, match=message):
        source.sample(4, out=spoil(make().sample(4)))
    assert source.sample(4) == make().sample(4)


def test_a_transforms_result_is_checked_too():
    out = rb.Sampler(buffer_of(5)).sample(4)
    with pytest.raises(rb.InputError, match=r"out.obs is float64\[4\], but the batch's is float32"):
        rb.Sampler(buffer_of(5), transform={"obs": np.float32}).sample(4, out=out)


def test_a_backward_pass_notices_that_its_batch_was_written_over():
    sampler = rb.Sampler(buffer_of(5))
    out = sampler.sample(4).to_torch()
    loss = (torch.ones(4, requires_grad=True) * out.reward).sum()
    sampler.sample(4, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_batch_that_was_moved_off_the_host_keeps_its_ids():
    sampler = rb.Sampler(buffer_of(50), seed=0)
    out = sampler.sample(8)
    ids, shared, moved = out.id.tolist(), out.to_torch("cpu"), out.to_torch("meta")
    sampler.sample(8, out=out)
    assert moved.id.tolist() == ids != shared.id.tolist() == out.id.tolist()
