import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from helpers import add_episode, add_goal_episode, assert_drawn_as, buffer_of, sparse_reward
from hypothesis import given, settings
from hypothesis import strategies as st

import replaybank as rb
from replaybank import Buffer, InputError, Mix, NothingToSampleError, Prioritized, Sampler

quick = settings(max_examples=150, deadline=None, derandomize=True)


def steps(count, first=0, capacity=None):
    """One episode, whose observations count up from `first`."""
    buffer, obs = Buffer(capacity or max(count, 1)), np.arange(first, first + count)
    if count:
        buffer.extend(obs, obs, obs * 0.0, obs + 1, obs < 0, obs == obs[-1])
    return buffer


def mix_of(sizes, weights=None, seed=0):
    """Source k's observations start at 1000 * k."""
    samplers = {f"s{k}": Sampler(steps(size, 1000 * k)) for k, size in enumerate(sizes)}
    return Mix(samplers, weights and dict(zip(samplers, weights, strict=True)), seed=seed)


def seen(batches):
    return [obs for batch in batches for obs in batch.obs.tolist()]


def of_all_ranks(source, batch_size, ranks, **options):
    return [
        source.epoch(batch_size, number=1, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]


def in_turn(epochs):
    """The batches of each round, rank after rank. The ranks must have equally many."""
    return [batch for batches in zip(*epochs, strict=True) for batch in batches]


def with_hindsight(seed=3):
    buffer = Buffer(40)
    for start in (0, 100):
        add_goal_episode(buffer, start, 20)
    return Sampler(buffer, hindsight=rb.Hindsight(sparse_reward, goals=1), seed=seed)


def mix_with_hindsight(seed=3):
    return Mix({"a": with_hindsight(None), "b": with_hindsight(7)}, {"a": 1, "b": 2}, seed=seed)


either = pytest.mark.parametrize("make", [with_hindsight, mix_with_hindsight])


@quick
@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 6), st.booleans())
def test_ranks_take_slices_of_one_order(size, batch_size, ranks, drop_last):
    sampler = Sampler(steps(size), seed=5)
    order = seen(sampler.epoch(1000, number=1))
    assert sorted(order) == list(range(size))
    rounds, left = divmod(size, batch_size * ranks)
    epochs = of_all_ranks(sampler, batch_size, ranks, drop_last=drop_last)
    batches = in_turn(epochs)
    if drop_last or not left:
        assert seen(batches) == order[: size - left]
    else:
        assert seen(batches) == (order * (ranks + 1))[: size - left + max(left, ranks)]
        last = [batch.size for batch in batches[-ranks:]]
        assert 0 < min(last) >= max(last) - 1 and max(last) <= batch_size
    assert {len(epoch) for epoch in epochs} == {len(batches) // ranks}
    assert all(batch.size == batch_size for batch in batches[: rounds * ranks])


def test_every_order_is_as_likely_over_numbers_and_over_seeds():
    buffer, orders = steps(3), dict.fromkeys([12, 21, 102, 120, 201, 210], 1)
    sampler = Sampler(buffer)
    for epochs in (
        [sampler.epoch(3, number=number) for number in range(600)],
        [Sampler(buffer, seed=seed).epoch(3, number=0) for seed in range(600)],
    ):
        assert_drawn_as([int(next(epoch).id @ [100, 10, 1]) for epoch in epochs], orders)


def test_a_step_goes_to_every_rank_alike():
    sampler = Sampler(steps(12), seed=1)
    epochs = [(rank, n) for n in range(200) for rank in range(4)]
    takers = [r for r, n in epochs if 0 in seen(sampler.epoch(2, number=n, rank=r, world_size=4))]
    assert len(takers) == 200
    assert_drawn_as(takers, dict.fromkeys(range(4), 1))


def test_a_numbered_order_never_changes():
    """A run that is resumed with a later version must go on where it was."""
    assert seen(Sampler(steps(8), seed=1).epoch(3, number=2)) == [2, 0, 6, 3, 7, 4, 5, 1]
    assert seen(mix_of([4, 2], seed=1).epoch(4, number=2)) == [3, 1001, 2, 1000, 0, 1001, 1, 1000]


@either
def test_a_numbered_epoch_neither_follows_nor_changes_other_draws(make):
    source, twin = make(), make()
    expected = list(make().epoch(7, number=2))
    assert any(batch.relabeled.any() for batch in expected)
    for batch in source.epoch(7, number=2):
        assert batch == expected.pop(0) and source.sample(5) == twin.sample(5)
    assert expected == []
    assert list(source.epoch(7, number=2)) == list(make().epoch(7, number=2))
    assert list(source.epoch(7, number=2)) != list(source.epoch(7, number=3))
    assert list(source.epoch(7, number=2)) != list(make(4).epoch(7, number=2))
    assert list(make(None).epoch(7, number=2)) == list(make(0).epoch(7, number=2))


def test_hindsight_chooses_anew_in_each_batch_and_rank():
    batches = in_turn(of_all_ranks(with_hindsight(), 10, 2))
    assert len({tuple(batch.relabeled) for batch in batches}) == len(batches) == 4


def test_a_mix_that_seeds_a_sampler_leaves_its_numbered_epochs_alone():
    expected = seen((sampler := Sampler(steps(20))).epoch(5, number=0))
    Mix({"only": sampler}, seed=9)
    assert seen(sampler.epoch(5, number=0)) == expected


def test_the_seeds_of_its_samplers_order_an_unseeded_mix():
    def order(seed, **options):
        return seen(Mix({"only": Sampler(steps(20), seed=seed)}).epoch(5, **options))

    assert order(1, number=0) == order(1, number=0) != order(2, number=0)
    assert order(1) == order(1) != order(2)


@either
def test_without_a_number_each_epoch_is_new_and_follows_the_seed(make):
    source, twin = make(), make()
    first, second = list(source.epoch(7)), list(source.epoch(7))
    assert first != second and [first, second] == [list(twin.epoch(7)), list(twin.epoch(7))]


@either
def test_a_run_resumes_at_any_batch(make):
    options = {"number": 5, "rank": 1, "world_size": 2}
    whole = list(make().epoch(4, **options))
    for start in range(len(whole) + 1):
        rest = make().epoch(4, start=start, **options)
        assert len(rest) == len(whole) - start and list(rest) == whole[start:]


@either
@pytest.mark.parametrize("seed", [None, 3, 2**128])
def test_the_seed_survives_pickles_and_checkpoints(make, seed, tmp_path):
    source, restored = make(seed), make(99)
    source.sample(3)
    copied, expected = pickle.loads(pickle.dumps(source)), list(source.epoch(7, number=4))
    for _ in range(2):
        rb.save(source, tmp_path)
        rb.restore(restored, tmp_path)
        assert list(copied.epoch(7, number=4)) == expected
        source, restored = restored, make(98)
    assert list(source.epoch(7, number=4)) == expected


def test_skipped_batches_are_not_read():
    read = []
    sampler = Sampler(steps(100), transform={"action": lambda a: read.append(len(a)) or a})
    assert len(list(sampler.epoch(8, number=0, start=11))) == 2 and read == [8, 4]


@either
def test_an_epoch_is_an_iterator_that_can_be_pickled_halfway(make):
    epoch = make().epoch(7, number=0)
    length, _ = len(epoch), next(epoch)
    copied = pickle.loads(pickle.dumps(epoch))
    assert iter(epoch) is epoch and len(rest := list(epoch)) == length - 1 == len(epoch) - 1
    assert list(copied) == rest and list(epoch) == []


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("evicted", [5, 36, 40])
def test_ranks_keep_in_step_when_steps_are_evicted(evicted, drop_last):
    buffer = steps(40)
    epochs = of_all_ranks(Sampler(buffer, seed=0), 4, 2, drop_last=drop_last)
    add_episode(buffer, 100, evicted)
    batches = in_turn(epochs)
    assert len(batches) == 10 and set(range(evicted, 40)) <= set(seen(batches))
    assert set(seen(batches)) <= set(buffer.read().obs.tolist())
    assert min(batch.size for batch in batches) >= (4 if drop_last else 1)
    if evicted == 5 and not drop_last:  # no batch was emptied, so nothing stands in
        assert sorted(seen(batches)) == list(range(5, 40))


def test_a_transform_sees_each_row_once_while_steps_are_evicted():
    buffer, given = steps(40), []
    transform = {"reward": lambda rewards: given.append(len(rewards)) or rewards}
    epoch = Sampler(buffer, transform=transform, seed=0).epoch(8)
    add_episode(buffer, 100, 10)
    assert [batch.size for batch in epoch] == given and sum(given) == 30


def test_a_mix_keeps_its_shares_while_a_source_is_overwritten():
    online = steps(6, 1000)
    epoch = Mix({"demo": Sampler(steps(40)), "online": Sampler(online)}).epoch(8, number=0)
    for turn, batch in enumerate(epoch):
        assert batch.source.tolist() == [0, 1] * 4
        assert set(batch.obs[1::2].tolist()) <= set(online.read().obs.tolist())
        add_episode(online, 2000 + 10 * turn, 4)
    assert turn == 9


def test_a_rank_with_nothing_left_to_give_says_so():
    buffer = steps(8)
    alone, shared = Sampler(buffer).epoch(2, number=0), of_all_ranks(Sampler(buffer), 2, 2)[0]
    buffer.clear()
    assert list(alone) == []
    with pytest.raises(NothingToSampleError, match="steps are gone: the buffer is empty"):
        next(shared)


@quick
@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.sampled_from([1, 2, 3, 0.7, np.pi])),
        min_size=2,
        max_size=3,
    ),
    st.integers(1, 9),
    st.integers(1, 3),
)
def test_a_mix_keeps_its_shares_until_its_longest_source_is_seen(sources, batch_size, ranks):
    sizes, weights = zip(*sources, strict=True)
    mix, shares = mix_of(sizes, weights), np.array(weights) / sum(weights)
    epochs = of_all_ranks(mix, batch_size, ranks)
    batches = in_turn(epochs)
    assert {len(epoch) for epoch in epochs} == {len(batches) // ranks}
    for batch in batches:
        assert (batch.source == batch.obs // 1000).all() and 0 < batch.size <= batch_size

    counts = np.array([np.bincount(batch.source, minlength=len(sizes)) for batch in batches])
    full = counts[:-ranks]
    assert (full.sum(axis=1) == batch_size).all() and (abs(full - shares * batch_size) < 1).all()
    own = full[::ranks].cumsum(axis=0)
    assert (abs(own - own.sum(axis=1, keepdims=True) * shares) < 1).all()
    assert (abs(counts - counts.sum(axis=1, keepdims=True) * shares) < 2).all()

    everything = {1000 * k + t for k, size in enumerate(sizes) for t in range(size)}
    assert set(seen(batches)) == everything != set(seen(batches[:-ranks]))
    assert (counts.sum(axis=0) - sizes).min() < ranks  # one source is seen just once
    times = Counter(seen(batches))
    for k, size in enumerate(sizes):
        assert np.ptp([times[1000 * k + t] for t in range(size)]) <= 1

    dropped = in_turn(of_all_ranks(mix, batch_size, ranks, drop_last=True))
    assert dropped in (batches, batches[:-ranks])
    assert all(batch.size == batch_size for batch in dropped)


def test_a_mixs_last_batch_shrinks_in_every_source():
    batches = list(mix_of([10, 3], [1, 3]).epoch(16, number=0))
    assert [np.bincount(batch.source).tolist() for batch in batches] == [[4, 12], [4, 12], [2, 6]]


def test_a_short_source_starts_again_in_any_order_alike():
    obs = np.array(seen(mix_of([1800, 3], seed=2).epoch(60, number=0)))[1::2] - 1000
    laps = obs.reshape(-1, 3) @ [100, 10, 1]
    assert_drawn_as(laps, dict.fromkeys([12, 21, 102, 120, 201, 210], 1))


def test_a_mixs_epoch_has_the_rows_and_shares_of_its_draws():
    mix = mix_of([30, 30, 30], [0.1, 0.25, 0.65])
    for batch in mix.epoch(7, drop_last=True):
        drawn = mix.sample(7)
        assert list(batch) == list(drawn) and batch.source.tolist() == drawn.source.tolist()
        assert batch.weight.dtype == np.float32 and batch == {
            **mix.read(batch.id),
            "weight": [1] * 7,
        }


def test_a_source_with_no_share_or_no_steps_is_left_out():
    samplers = {"unwanted": Sampler(steps(50, 100), Prioritized()), "empty": Sampler(Buffer(1))}
    mix = Mix({**samplers, "only": Sampler(steps(9))}, {"unwanted": 0, "empty": 5, "only": 1})
    epoch = mix.epoch(4, number=0)
    mix.shares = {"unwanted": 0, "empty": 1, "only": 0}
    batches = list(epoch)
    assert [batch.source.tolist() for batch in batches] == [[2] * 4, [2] * 4, [2]]
    assert sorted(seen(batches)) == list(range(9))
    with pytest.raises(NothingToSampleError, match="'empty': the buffer is empty"):
        mix.epoch(4)


def test_whole_episodes_of_a_mix_are_padded_alike():
    buffers = {"a": buffer_of(2, 3), "b": buffer_of(5, first=1000)}
    (batch,) = Mix({n: Sampler(b, view=rb.Episode()) for n, b in buffers.items()}).epoch(4)
    assert sorted(batch.mask.sum(axis=1)) == [2, 3, 5, 5]


def test_a_mix_that_has_no_epoch_says_why():
    with pytest.raises(InputError, match='cannot have shares="priority"'):
        rb.dqfd(steps(3), steps(3)).epoch(2)
    with pytest.raises(InputError, match="the source 'b' cannot be Prioritized"):
        Mix({"a": Sampler(steps(3)), "b": Sampler(steps(3), Prioritized())}).epoch(2)
    with pytest.raises(InputError, match="share of 's1' is so small"):
        mix_of([3, 3], [1, 1e-12]).epoch(2)


@either
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"number": 0, "rank": 2, "world_size": 2}, "rank=2 is outside world_size=2"),
        ({"number": 0, "rank": -1, "world_size": 2}, "rank=-1 is outside"),
        ({"rank": 1}, "rank=1 is outside world_size=1"),
        ({"world_size": 2}, "needs number="),
        ({"number": 0, "world_size": 0}, "world_size must be at least 1"),
        ({"number": -1}, "number must be at least 0"),
        ({"number": 0.5}, "number must be a whole number"),
        ({"number": 0, "rank": "0"}, "rank must be a whole number"),
        ({"start": 99}, "start=99 is beyond the end of this epoch, which has"),
        ({"start": -1}, "start must be at least 0"),
        ({"drop_last": "yes"}, "drop_last must be True or False"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(make, options, message):
    source = make()
    with pytest.raises(InputError, match=message):
        source.epoch(4, **options)
    assert source.sample(9) == make().sample(9)


def test_an_epoch_keeps_eight_bytes_a_step():
    size = 200_000
    mix = mix_of([size, 10], [3, np.pi])
    mix.sample(2)
    tracemalloc.start()
    try:
        list(mix.epoch(8192, number=0, rank=2, world_size=7, start=6))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 8 * size < peak < 8 * size + 1_500_000


def test_an_epoch_covers_the_steps_that_pass_the_filter_when_it_begins():
    buffer = buffer_of(4, 5, 6)
    buffer.label([0, 4, 9], task=["lift", "stack the cups", "lift"])
    samplers = {
        task: Sampler(buffer, where={"task": task}, fields=["obs", "task"])
        for task in ("lift", "stack the cups")
    }
    alone, mixed = (of_all_ranks(s, 4, 2) for s in (samplers["lift"], Mix(samplers)))
    buffer.label(4, task="lift")
    assert sorted(seen(in_turn(alone))) == [0, 1, 2, 3, *range(200, 206)]
    batches = in_turn(mixed)
    assert set(seen(batches)) == set(buffer.read().obs.tolist()) and batches[0].task[0] == "lift"
    assert len(seen(samplers["lift"].epoch(4))) == 15
    with pytest.raises(InputError, match="cannot be Weighted"):
        Sampler(buffer, rb.Weighted("reward")).epoch(2)
