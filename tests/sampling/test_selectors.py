import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

from replaybank import (
    Buffer,
    Earliest,
    Episode,
    Initial,
    InputError,
    NothingToSampleError,
    Prioritized,
    Recent,
    Sampler,
)

LENGTHS = (9, 30, 1, 70, 2, 5, 41)  # ids 0 to 157; a capacity of 140 evicts those below 18
STARTS = (39, 40, 110, 112, 117)


@pytest.mark.parametrize(
    ("select", "ids"),
    [
        (Initial(), STARTS),
        (Initial(within=3), (39, 40, 41, 42, 110, 111, 112, 113, 114, 117, 118, 119)),
        (Initial(within=12), (18, 19, 20, *range(39, 52), *range(110, 129))),
        (Recent(25), range(133, 158)),
        (Recent(1000), range(18, 158)),
        (Earliest(45), range(18, 45)),
    ],
)
def test_each_selector_draws_its_steps_alike_after_the_ring_has_wrapped(select, ids):
    drawn = Sampler(buffer_of(*LENGTHS, capacity=140), select, seed=0).sample(30_000).id
    assert_drawn_as(drawn, dict.fromkeys(ids, 1))


def test_whole_episodes_are_drawn_alike_whatever_their_lengths():
    drawn = Sampler(buffer_of(*LENGTHS, capacity=140), view=Episode(), seed=0).sample(3000).id
    assert_drawn_as(drawn, dict.fromkeys(STARTS, 1))


def test_a_warm_up_that_has_been_evicted_says_so():
    with pytest.raises(NothingToSampleError, match=r"Earliest\(steps=2\) covers none"):
        Sampler(buffer_of(9, capacity=4), Earliest(2)).sample(1)


def test_an_epoch_covers_everything_once_in_a_new_order():
    sampler = Sampler(buffer_of(10, 13), seed=0)
    first, second = ([batch.id.tolist() for batch in sampler.epoch(10)] for _ in range(2))
    assert [len(ids) for ids in first] == [10, 10, 3] and first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(23))


def test_every_order_of_an_epoch_is_as_likely():
    sampler = Sampler(buffer_of(3), seed=0)
    orders = [int(next(sampler.epoch(3)).id @ [100, 10, 1]) for _ in range(1200)]
    assert_drawn_as(orders, dict.fromkeys([12, 21, 102, 120, 201, 210], 1))


def test_an_epoch_leaves_out_what_is_evicted_on_the_way():
    buffer = buffer_of(10)
    batches = Sampler(buffer, seed=0).epoch(2)
    add_episode(buffer, 100, 6)
    assert sorted(np.concatenate([batch.obs for batch in batches])) == [6, 7, 8, 9]


def test_an_impossible_epoch_is_refused_at_the_call():
    with pytest.raises(InputError, match="Prioritized"):
        Sampler(buffer_of(3), Prioritized()).epoch(2)
    with pytest.raises(NothingToSampleError, match="empty"):
        Sampler(Buffer(3)).epoch(2)


@pytest.mark.parametrize("selector", [Initial, Recent, Earliest])
def test_a_count_below_one_is_refused(selector):
    with pytest.raises(InputError, match="at least 1"):
        selector(0)
