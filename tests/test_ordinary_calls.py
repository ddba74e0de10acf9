"""Ordinary calls work, or raise a ReplayError whose advice can be followed."""

import itertools
import pickle
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import add_episode, buffer_of
from tensordict import TensorDict

import replaybank as rb
from replaybank._nested import leaves
from replaybank.integrations.torch import Prefetcher, ReplayDataset
from replaybank.integrations.torchrl import TensorDictReplay

WINDOWS = rb.Sequence(4, pad="zeros")


def holding(values, **extras):
    """One episode with these observations."""
    buffer, steps = rb.Buffer(len(values)), np.arange(len(values))
    buffer.extend(values, steps, steps, None, steps == steps[-1], steps < 0, **extras)
    return buffer


@pytest.mark.parametrize("dtype", [np.float32, "float32"])
def test_a_space_whose_dtype_was_assigned(dtype):
    envs = gym.make_vec("Pendulum-v1", 2)
    envs.single_observation_space.dtype = dtype
    buffer = rb.Buffer(10, like=envs)
    buffer.add([0, 0, 0], [0], 0, [1, 1, 1], False, False)
    assert buffer.read().obs.dtype == np.float32


def test_a_plain_dict_of_spaces():
    buffer = rb.Buffer(1, like=({"x": gym.spaces.Box(0, 1, (2,))}, gym.spaces.Discrete(2)))
    assert buffer.read().obs["x"].shape == (0, 2)


class Pool(gym.Env):
    """Keeps its limit where envpool does."""

    observation_space, action_space = gym.spaces.Box(0, 9, ()), gym.spaces.Discrete(2)

    def __init__(self, limit):
        self.spec = SimpleNamespace(config=namedtuple("Config", "max_episode_steps")(limit))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_envpools_time_limit(wrap):
    steps = np.arange(5)
    data = {"observations": steps, "actions": steps % 2, "rewards": steps, "dones": steps % 2 == 0}
    data["dones"][0] = False
    assert rb.load(data, like=wrap(Pool(3))).read().truncated.nonzero()[0].tolist() == [2]
    assert not rb.load(data, like=wrap(Pool(2**31 - 1))).read().truncated.any()


class Record:
    """Acts as a mapping without being one."""

    def __init__(self, values, _):
        self._values = values

    def items(self):
        return self._values.items()


@pytest.mark.parametrize("kind", [TensorDict, Record])
def test_observations_in_other_mappings(kind):
    def obs(value, *rows):
        full = torch.full((*rows, 2), float(value))
        return kind({"x": full, "more": kind({"y": -full}, rows)}, rows)

    buffer, no = rb.Buffer(9), np.zeros(2, bool)
    buffer.add(obs(0), 0, 0, obs(1), True, False)
    buffer.add_vector(obs(2, 2), [0, 0], [0, 0], obs(3, 2), no, no, where=[True, False])
    buffer.extend(obs(3, 1), [0], [0], obs(4, 1), [True], [False])
    assert buffer.read().next_obs["more"]["y"][:, 0].tolist() == [-1, -3, -4]
    assert buffer.stats().to_unit_range(obs(3))["x"].tolist() == [1, 1]
    with pytest.raises(rb.InputError, match="missing field 'obs.more'"):
        buffer.add(kind({"x": torch.ones(2)}, ()), 0, 0, obs(1), True, False)


def test_a_tensordict_can_be_loaded():
    steps = torch.arange(3)
    columns = {"obs": steps, "action": steps, "reward": steps, "terminated": steps == 2}
    columns |= {"truncated": steps < 0, "next_obs": steps + 1}
    assert rb.load(TensorDict(columns, [3])).read().next_obs.tolist() == [1, 2, 3]


def test_tensors_where_numpy_is_usual():
    buffer, obs = rb.Buffer(9), torch.zeros(2)
    buffer.extend(torch.zeros(0, 2), [], [], torch.zeros(0, 2), [], [])
    with pytest.warns(rb.ReplayWarning):
        buffer.add(obs, 0, 1, obs, False, False)
    buffer.cut()
    assert len(buffer.subset(where=lambda episode: episode.to_torch().reward.sum() > 0)) == 1


@pytest.mark.parametrize("scalar", [np.array, torch.tensor])
def test_arrays_of_no_axes_are_numbers(scalar):
    view = rb.Transition(scalar(2), scalar(0.5), one_step=scalar(True))
    sampler = rb.Sampler(buffer_of(5), rb.Prioritized(scalar(0.5)), view, seed=scalar(1))
    assert view == rb.Transition(2, 0.5, one_step=True)
    assert sampler.sample(scalar(3), beta=scalar(0.5)).size == 3


def test_a_batch_too_large_for_the_machine_is_refused_before_it_is_drawn():
    buffer = holding(np.zeros((3, 1 << 22), np.uint8))
    for make in (lambda: rb.Sampler(buffer, seed=0), lambda: rb.sqil(buffer, buffer, seed=0)):
        source = make()
        with pytest.raises(rb.OutOfMemoryError, match="10,000,000 rows needs .* fewer rows"):
            source.sample(10**7)
        assert source.sample(8).id.tolist() == make().sample(8).id.tolist()


def test_memory_that_the_system_refuses():
    code = """
import os, resource, numpy as np, replaybank as rb
buffer, frame = rb.Buffer(2), np.zeros(1 << 22, np.uint8)
buffer.add(frame, 0, 0, frame + 1, True, False)
sampler, mix = rb.Sampler(buffer), rb.sqil(buffer, buffer)
ids, mixed = np.zeros(4000, int), mix.sample(1).id.repeat(4000)
endless = dict.fromkeys(["obs", "action", "reward", "done"], np.broadcast_to(0.0, 2 * 10**9))
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
for call, argument in (
    (sampler.sample, 4000), (mix.sample, 4000),
    (sampler.read, ids), (mix.read, mixed), (buffer.read, ids), (rb.load, endless),
):
    try:
        call(argument)
    except rb.OutOfMemoryError as error:
        print("fewer" in str(error) or "directory=" in str(error))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True"] * 6


def prioritized_windows():
    return rb.Sampler(buffer_of(3, 5), rb.Prioritized(), WINDOWS, seed=0)


def mixed_windows():
    return rb.Mix({"a": prioritized_windows(), "b": prioritized_windows()}, seed=0)


@pytest.mark.parametrize("filler", [0, np.nan, np.inf, 1e300])
@pytest.mark.parametrize("make", [prioritized_windows, mixed_windows])
def test_update_priorities_skips_padding(make, filler):
    source, twin = make(), make()
    batch, _ = source.sample(16), twin.sample(16)
    errors = np.where(batch.mask, batch.obs, filler)
    assert source.update_priorities(batch.step_id, errors) == batch.mask.sum() < errors.size
    assert np.array_equal(errors, np.where(batch.mask, batch.obs, filler), equal_nan=True)
    twin.update_priorities(batch.step_id[batch.mask], errors[batch.mask])
    assert source.update_priorities([-1], [filler]) == 0
    with pytest.raises(rb.InputError, match=r"\b1\b"):
        source.update_priorities([-1, batch.id[0]], [filler, np.nan])
    with pytest.raises(rb.UnknownIdError):
        source.update_priorities([-1, -2], [filler, 1])
    assert source.sample(64) == twin.sample(64)


@pytest.mark.parametrize("shape", [(8,), (10,), (10, 7), (9, 8)])
def test_update_names_the_whole_shape(shape):
    buffer = holding(np.arange(10.0), state=np.zeros((10, 8)))
    mix = rb.sqil(buffer, buffer, seed=0)
    for target, ids in ((buffer, buffer.ids), (mix, mix.sample(10).id)):
        ids[0] = -1
        with pytest.raises(rb.InputError) as caught:
            target.update(ids, state=np.ones(shape))
        assert str(caught.value) == f"state must have shape (10, 8), not {shape}"


def test_a_recipes_mismatch_says_how_to_mix_the_buffers():
    demos, online = (holding(np.arange(3.0), state=np.zeros((3, width))) for width in (1, 2))
    with pytest.raises(rb.InputError, match="make a Mix of Samplers"):
        rb.sqil(demos, online).sample(4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_dimension_that_varies_by_rounding_is_constant(dtype):
    joint = dtype(1.5696)
    values = np.array([[joint, 1], [np.nextafter(joint, dtype(2)), 3]] * 2, dtype)
    stats = pickle.loads(pickle.dumps(holding(values).stats()))
    assert stats.std.tolist() == [0, 1] and stats.max[0] == values[1, 0]
    moved = np.array([float(joint) + 1e-4, 3])
    for forward, back in (
        (stats.standardize, stats.unstandardize),
        (stats.to_unit_range, stats.from_unit_range),
    ):
        np.testing.assert_allclose(forward(moved), [0, 1], atol=1e-3)
        np.testing.assert_allclose(back(forward(moved)), moved)


def test_a_small_real_spread_is_kept():
    for values in (np.float32([1e-20, 3e-20]), np.float32([1.5696, 1.56961]), [2**40, 2**40 + 1]):
        np.testing.assert_allclose(holding(values).stats().standardize(values), [-1, 1])


def test_stats_made_by_hand():
    stats = rb.Stats(mean=[1, 2], std=2.0, min=0, max=4)
    assert stats.standardize([3, 2]).tolist() == [1, 0] and stats.to_unit_range(1) == 0.25


@pytest.mark.parametrize("convert", [lambda batch: batch, rb.Batch.to_torch, rb.Batch.to_jax])
@pytest.mark.parametrize(
    ("rows", "ids"),
    [([2, 0], [2, 0]), (range(2), [0, 1]), ([], []), (torch.tensor([1]), [1])],
)
def test_every_field_gets_the_same_rows(convert, rows, ids):
    picked = convert(buffer_of(3).read())[rows]
    assert picked.id.tolist() == picked.obs.tolist() == ids


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: buffer.read()[7:][[0]], "cannot pick these rows"),
        (lambda buffer: buffer.read()[[True, False]], "cannot pick these rows"),
        (lambda buffer: buffer.read()[["obs", "action"]], "index of rows"),
        (lambda buffer: buffer.read()["rewards"], "it has obs"),
        (lambda buffer: buffer.read().weight, "only Prioritized"),
        (lambda buffer: buffer.read()[0].size, r"batch\[\[i\]\]"),
        (lambda buffer: rb.Batch([1, 2]), "a dict of arrays"),
        (lambda buffer: rb.Batch(seed=np.array([2**40])).to_jax(), "seed has integers"),
        (lambda buffer: buffer.read().to_torch("gpu"), "device='gpu'"),
        (lambda buffer: next(Prefetcher(rb.Sampler(buffer), 2, device="gpu")), "device='gpu'"),
        (lambda buffer: next(iter(ReplayDataset(rb.Sampler(buffer), 2, device="gpu"))), "'gpu'"),
        (lambda buffer: TensorDictReplay(buffer, device="gpu").sample(1), "device='gpu'"),
        (lambda buffer: TensorDictReplay(buffer, observation_keys=[]), "at least one"),
        (lambda buffer: TensorDictReplay(buffer, extra_keys=None), "list of root keys"),
        (lambda buffer: TensorDictReplay(buffer).load_state_dict(None), "from state_dict"),
        (lambda buffer: TensorDictReplay(buffer).update_tensordict_priority(1), "TensorDict"),
        (lambda buffer: buffer.read(fields=np.array(1)), "list of field names"),
        (lambda buffer: buffer.episodes[np.arange(2)], "an int or a slice"),
        (lambda buffer: rb.Prioritized(10**400), "finite"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(rb.ReplayError, match=message):
        call(buffer_of(3))


def test_a_missing_field_is_still_the_built_in_error():
    batch = buffer_of(3).read()
    assert batch.get("weight") is None and not hasattr(batch, "weight")


def test_to_torch_copies_what_it_cannot_share():
    assert rb.Batch(obs=np.arange(3)[::-1]).to_torch().obs.tolist() == [2, 1, 0]


@pytest.mark.parametrize("reward", [None, 1.0, lambda steps: steps.reward])
@pytest.mark.parametrize(
    "view",
    [rb.Transition(), rb.Transition(1, 0.5, True, True), rb.Sequence(1), WINDOWS, rb.Episode()],
)
def test_no_two_arrays_of_any_batches_share_memory(view, reward):
    buffer = rb.Buffer(9)
    add_episode(buffer, 0, 5)
    where = rb.Initial() if view == rb.Episode() else None
    sampler = rb.Sampler(buffer, rb.Prioritized(), view, reward=reward, where=where)
    mix, ids = rb.Mix({"only": sampler}), np.arange(2)
    batches = [source.sample(2) for source in (sampler, sampler, mix, mix)]
    batches += [sampler.read(ids), buffer.read(ids), mix.read(batches[-1].id)]
    batches += rb.Sampler(buffer, rb.Uniform(), view, reward=reward).epoch(2)
    for first, second in itertools.combinations(leaves((ids, *batches)), 2):
        assert not np.shares_memory(first, second)
