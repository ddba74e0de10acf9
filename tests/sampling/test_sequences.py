import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

from replaybank import (
    Buffer,
    Episode,
    InputError,
    Mix,
    NothingToSampleError,
    Prioritized,
    Sampler,
    Sequence,
    UnknownIdError,
)


def test_only_windows_that_fit_are_drawn():
    batch = Sampler(buffer_of(7, 7, capacity=10), view=Sequence(4), seed=0).sample(200)
    assert set(batch.obs[:, 0]) == {100, 101, 102, 103} and batch.mask.all()


def test_an_episode_that_is_open_or_partly_evicted_is_not_whole():
    buffer = buffer_of(2, 2, capacity=4)
    add_episode(buffer, 200, 1, end=None)
    assert (Sampler(buffer, view=Episode(), seed=0).sample(20).obs == [100, 101]).all()


def test_padding_and_burn_in():
    buffer = buffer_of(3, 4)
    zeros = Sampler(buffer, view=Sequence(3, pad="zeros")).read([3, 5])
    assert zeros.mask.tolist() == [[1, 1, 1], [1, 1, 0]] and zeros.step_id[1].tolist() == [5, 6, -1]
    edges = Sampler(buffer, view=Sequence(4, burn_in=2, pad="edge", obs_steps=3)).read([4])
    assert edges.action.tolist() == [[100, 100, 101, 102, 103, 103]]
    assert (edges.obs.tolist(), edges.mask.tolist()) == ([[100, 100, 101]], [[0, 1, 1, 1, 1, 0]])


def test_prioritized_sequences_follow_their_first_steps_priorities():
    buffer = buffer_of(12, 3, 9)
    sampler = Sampler(buffer, Prioritized(1, epsilon=0), Sequence(4, burn_in=2, stride=2), seed=0)
    sampler.update_priorities(buffer.ids, buffer.ids + 1)
    assert_drawn_as(sampler.sample(20_000).id, {i: i + 1 for i in (0, 2, 4, 6, 8, 15, 17, 19)})


def test_burn_in_is_found_in_an_episode_longer_than_the_ring():
    buffer = Buffer(10)
    sampler = Sampler(buffer, view=Sequence(1, burn_in=3), seed=0)
    for t in range(300):
        add_episode(buffer, t, 1, end=None)
        batch = sampler.sample(4)
        assert (batch.obs == (batch.id[:, None] + np.arange(-3, 1)) * batch.mask).all()
    assert sampler.read([290, 299]).mask.tolist() == [[0, 0, 0, 1], [1, 1, 1, 1]]


def test_a_request_that_no_episode_can_meet_says_so_and_can_be_met_later():
    buffer = buffer_of(3, capacity=10)
    sampler = Sampler(buffer, view=Sequence(4))
    with pytest.raises(NothingToSampleError, match="long enough for 4 steps"):
        sampler.sample(1)
    add_episode(buffer, 100, 4, end=None)
    assert sampler.sample(1).obs.tolist() == [[100, 101, 102, 103]]


def test_mixed_episodes_are_padded_to_the_longest_of_any_source():
    mix = Mix({name: Sampler(buffer_of(n), view=Episode()) for name, n in (("a", 1), ("b", 3))})
    batch = mix.sample(2)
    assert batch.mask.tolist() == [[1, 0, 0], [1, 1, 1]] and batch.step_id[0, 1] == -1


def test_recurrent_state_is_written_back_through_a_mix():
    buffers = {"demo": Buffer(9), "online": Buffer(9)}
    for buffer in buffers.values():
        add_episode(buffer, 0, 2, state=np.zeros(2))
    view = Sequence(3, pad="zeros", stride=5)
    mix = Mix({name: Sampler(buffer, view=view) for name, buffer in buffers.items()})
    batch = mix.sample(2)
    states = np.arange(12.0).reshape(2, 3, 2)
    with pytest.raises(UnknownIdError, match="mix"):
        buffers["online"].update(batch.step_id, state=states)
    assert mix.update(batch.step_id, state=states) == 4
    assert buffers["online"].read().state.tolist() == [[6, 7], [8, 9]]
    assert mix.update(int(batch.id[0]), reward=2) == 1
    assert mix.split(batch.step_id)["demo"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "options", [{"length": 0}, {"burn_in": -1}, {"pad": "wrap"}, {"stride": 0}, {"obs_steps": 5}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sequence(**{"length": 4, **options})


def test_sources_must_agree_on_where_the_drawn_step_is():
    views = {"a": Sequence(3, burn_in=2), "b": Sequence(5)}
    with pytest.raises(InputError, match="differ in burn_in"):
        Mix({name: Sampler(buffer_of(9), view=view) for name, view in views.items()})
