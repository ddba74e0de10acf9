"""A DeviceReplay serves the rows that a Buffer would, and draws them uniformly."""

import itertools

import numpy as np
import pytest
import torch
from helpers import assert_drawn_as, chi_square
from hypothesis import given, settings
from hypothesis import strategies as st

import replaybank as rb
from device.simulator import (
    DEVICE,
    Simulator,
    assert_rows_of,
    demonstrations,
    make,
    rows_by_action,
    same,
    tensors,
)
from replaybank._device.face import device_store_of
from replaybank._device.store import random_bits

pytestmark = pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")  # of Buffer's cuts
RATES = st.sampled_from([0, 0.1, 0.5, 1])
FIELDS = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "next_known", "stream"]


def held_ids(buffer, rows):
    """Of each stream, the newest steps that fit in `rows`, with one more for each episode."""
    steps, held = buffer.read(fields=["stream", "episode"]), []
    for stream in set(steps.stream.tolist()):
        own = steps[steps.stream == stream][::-1]
        used = np.arange(own.size) + 1 + np.cumsum(np.diff(own.episode, prepend=-1) != 0)
        held += own.id[used <= rows].tolist()
    return sorted(held)


def assert_holds(replay, buffer, each, n_step, gamma):
    held, copy = buffer.read(held_ids(buffer, each + 1), FIELDS), replay.to_buffer()
    assert len(copy) == held.size
    if not held.size:
        return
    copied = copy.read(fields=FIELDS)
    copied = copied[copied.action.argsort()]
    assert all(rb.Batch(x=copied[name]) == rb.Batch(x=held[name]) for name in FIELDS)
    served = set(held.action[held.next_known | held.terminated].tolist())
    batch = replay.sample(20 * held.size)
    if served:
        assert set(batch.action.tolist()) == served
        assert_rows_of(batch, buffer, n_step, gamma)
        assert_rows_of(batch, copy, n_step, gamma)
    else:
        assert batch.reward.isnan().all()


@settings(max_examples=settings().max_examples // 4)
@given(
    envs=st.integers(1, 4),
    each=st.sampled_from([1, 2, 3, 5, 12]),
    n_step=st.sampled_from([1, 2, 3, 5, 20]),
    gamma=st.sampled_from([0, 0.9, 1]),
    rates=st.tuples(RATES, RATES, RATES, RATES),
    seed=st.integers(0, 1000),
    calls=st.lists(st.sampled_from(["one", "many", "some", "cut"]), min_size=2, max_size=6),
)
def test_its_steps_and_rows_are_a_buffers(envs, each, n_step, gamma, rates, seed, calls):
    replay, buffer = make(envs * each, envs, n_step=n_step, gamma=gamma), rb.Buffer(1000)
    simulator, store = Simulator(envs, *rates, seed), device_store_of(replay)
    for call in ["one", *calls]:
        mask = simulator.rng.random(envs) < 0.5
        if call == "cut":
            store.cut(tensors(mask))
            for stream in np.flatnonzero(mask):
                buffer.cut(stream)
        elif call == "some":
            step = simulator.step()
            store.add(**tensors(step), where=tensors(mask))
            buffer.add_vector(**step, where=mask)
        else:
            simulator.fill(1 if call == "one" else 7, replay, buffer)
        assert_holds(replay, buffer, each, n_step, gamma)


@pytest.mark.parametrize("steps", [9, 50])
@pytest.mark.parametrize("n_step", [1, 3])
def test_draws_are_uniform_when_environments_end_at_different_rates(steps, n_step):
    replay, buffer = make(4 * 20, n_step=n_step), rb.Buffer(1000)
    rates = {"ends": [0, 0.2, 0, 1], "timeouts": [0, 0.2, 0.9, 0], "resets": 0, "withheld": 0.7}
    Simulator(**rates).fill(steps, replay, buffer)
    held = buffer.read(held_ids(buffer, 21), FIELDS)
    served = held[held.next_known | held.terminated]
    drawn = torch.cat([replay.sample(2000).action for _ in range(10)]).tolist()
    assert_drawn_as(drawn, dict.fromkeys(served.action.tolist(), 1))
    alike_by_environment = 1 / np.bincount(served.stream)[served.stream]
    assert chi_square(drawn, dict(zip(served.action, alike_by_environment, strict=True))) < 1e-9


def test_rows_are_independent_within_and_between_batches():
    replay = Simulator(2, 0, 0, 0).fill(4, make(8, 2))
    drawn = torch.stack([replay.sample(50).action for _ in range(100)])
    for pairs in (drawn[:, ::2] * 8 + drawn[:, 1::2], drawn[::2] * 8 + drawn[1::2]):
        assert_drawn_as(pairs.flatten().tolist(), dict.fromkeys(range(64), 1))


def test_the_generator_is_splitmix64():
    bits = random_bits(torch.arange(1, 4, device=DEVICE)).cpu().numpy().view(np.uint64)
    assert bits.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_only_the_seed_decides_the_batches():
    state = torch.get_rng_state()
    batches = [Simulator().fill(9, make(seed=seed)).sample(50) for seed in (1, 1, 2, None, None)]
    assert [same(a, b) for a, b in itertools.pairwise(batches)] == [True] + [False] * 3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("n_step", [1, 3, 50])
@pytest.mark.parametrize("capacity", [1000, 20])
def test_demonstrations_keep_their_rows_however_often_it_wraps(n_step, capacity):
    demos, online = demonstrations(capacity=capacity), rb.Buffer(1000)
    replay = make(8, n_step=n_step, demos=demos)
    batch = Simulator().fill(20, replay, online).sample(8000)
    assert torch.equal(batch.source, (batch.action >= 0).long())
    assert_rows_of(batch[batch.source == 0], demos, n_step)
    assert_rows_of(batch[batch.source == 1], online, n_step)
    drawn = batch.action[batch.source == 0].tolist()
    assert_drawn_as(drawn, dict.fromkeys(rows_by_action(demos)[1], 1))
    assert replay.to_buffer().read().action.min() >= 0


@pytest.mark.parametrize(
    ("share", "size"), [(0.5, 64), (0.1, 10), (1 / 3, 9), (0.25, 7), (0.01, 3), (0, 5), (1, 5)]
)
def test_shares_are_exact_and_a_remainder_is_carried(share, size):
    replay = Simulator().fill(3, make(demos=demonstrations(), demo_share=share))
    counts = np.array([int((replay.sample(size).source == 0).sum()) for _ in range(100)])
    assert (abs(counts - share * size) < 1 - 1e-9).all()
    assert (abs(counts.cumsum() - share * size * np.arange(1, 101)) < 1 - 1e-9).all()


def test_demonstrations_fill_the_batch_until_a_step_can_be_served():
    replay = make(demos=demonstrations())
    assert not replay.sample(10).source.any()
    assert not Simulator(ends=0, timeouts=1, withheld=1).fill(3, replay).sample(10).source.any()
    assert Simulator(withheld=0).fill(1, replay).sample(10).source.sum() == 5


@pytest.mark.parametrize("n_step", [1, 3])
def test_rows_are_nan_while_only_the_device_knows_that_nothing_can_be_served(n_step):
    replay = Simulator(withheld=0).fill(2, make(8, n_step=n_step))
    batch = Simulator(ends=0, timeouts=1, withheld=1).fill(2, replay).sample(10)
    for values in (batch.reward, *batch.obs.values(), *batch.next_obs.values()):
        assert values.isnan().all()
    assert Simulator(withheld=0).fill(1, replay).sample(10).reward.isfinite().all()


def test_an_unknown_next_obs_ends_the_episode_even_without_a_flag():
    replay, simulator = make(envs=1), Simulator(1, 0, 0, 0)
    replay.add(**tensors({**simulator.step(), "next_known": np.array([False])}))
    steps = simulator.fill(1, replay).to_buffer().read()
    assert steps.truncated.tolist() == [True, False]
    assert steps.next_known.tolist() == [False, True]
    assert set(replay.sample(20).action.tolist()) == {1}


def test_a_reward_that_is_not_finite_stays_in_its_own_windows():
    replay, simulator = make(envs=1, n_step=4), Simulator(1, 1, 0, 0, 0)
    simulator.fill(1, replay).add(**tensors({**simulator.step(), "reward": np.array([np.nan])}))
    batch = simulator.fill(1, replay).sample(50)
    assert torch.equal(batch.reward.isnan(), batch.action == 1)
    with pytest.raises(rb.InputError, match="reward must be finite"):
        replay.to_buffer()


def test_an_observation_of_nan_does_not_cut_its_episode():
    replay, simulator = make(envs=1), Simulator(1, 0, 0, 0)
    for _ in range(2):
        nan = np.full((1, 2), np.nan)
        replay.add(**tensors({**simulator.step(), "obs": nan, "next_obs": nan}))
    assert not replay.sample(20).truncated.any()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("changed", range(4))
def test_a_change_to_any_element_cuts_the_episode_wherever_the_tensor_lies(offset, changed):
    replay, simulator = make(envs=2), Simulator(2, 0, 0, 0)
    frames = torch.zeros(2, 6, device=DEVICE)[:, offset : offset + 4]
    for _ in range(2):
        replay.add(**{**tensors(simulator.step()), "obs": frames, "next_obs": frames * 0})
        frames[1, changed] = 1
    rows = replay.to_buffer().read(fields=["obs", "truncated", "stream"])
    assert rows.stream[rows.truncated].tolist() == [1] and rows.obs.sum(0)[changed] == 1
