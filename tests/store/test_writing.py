import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import add_episode, buffer_of

from replaybank import Buffer, InputError, RateLimit, ReplayError, UnknownIdError
from replaybank._native import Declined
from replaybank._store.buffer import store_of

SPACES = (spaces.Box(-1, 1, (3,), np.float32), spaces.Discrete(4))


def good_step(**changes):
    step = {
        "obs": np.zeros(3, np.float32),
        "action": 1,
        "reward": 1.0,
        "next_obs": np.ones(3, np.float32),
        "terminated": False,
        "truncated": False,
        "level": np.uint8(3),
    }
    return {**step, **changes}


def test_it_holds_exactly_the_newest_steps():
    buffer = buffer_of(4, 3, capacity=5)
    assert len(buffer) == 5
    assert buffer.ids.tolist() == [2, 3, 4, 5, 6]
    assert buffer.read().obs.tolist() == [2, 3, 100, 101, 102]


def test_ids_are_not_reused_after_clear():
    buffer = buffer_of(3)
    buffer.clear()
    assert (len(buffer), buffer.read().size) == (0, 0)
    assert add_episode(buffer, 0, 2) == [3, 4]


def test_values_are_copied_in_and_out():
    buffer, step = Buffer(4), good_step()
    buffer.add(**step)
    step["obs"][:] = step["next_obs"][:] = 9
    buffer.read().obs[:] = 8
    assert (buffer.read().obs == 0).all() and (buffer.read().next_obs == 1).all()


@pytest.mark.parametrize(
    "like", [gym.make("Pendulum-v1"), gym.make_vec("Pendulum-v1", 3, vectorization_mode="sync")]
)
def test_like_gives_one_environments_shapes_and_dtypes(like):
    buffer = Buffer(4, like=like)
    assert buffer.read().obs.shape == (0, 3)
    buffer.add([0, 0, 0], [0.5], 1, np.ones(3), False, False)
    batch = buffer.read()
    assert (batch.obs.dtype, batch.action.dtype, batch.reward.dtype) == (np.float32,) * 3


def test_like_a_buffer_leaves_the_extras_to_the_first_step():
    model = Buffer(4)
    model.add(**good_step(note=1.5))
    buffer = Buffer(4, like=model)
    buffer.add(**good_step(level=7, obs=[1, 2, 3]))
    assert "note" not in buffer.read()
    assert (buffer.read().level.dtype, buffer.read().obs.dtype) == (np.uint8, np.float32)


def test_nested_spaces_come_back_nested():
    inner = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (20, 20), np.uint8), inner=inner)
    action_space = spaces.Dict(move=spaces.MultiDiscrete([3, 3]))
    buffer = Buffer(4, like=(observation_space, action_space))
    obs, next_obs, action = (
        observation_space.sample(),
        observation_space.sample(),
        action_space.sample(),
    )
    buffer.add(obs, action, 0, dict(reversed(next_obs.items())), True, False)
    batch = buffer.read()
    assert isinstance(batch.obs["inner"], tuple) and batch.obs["inner"][0].shape == (1,)
    assert np.array_equal(batch.next_obs["image"][0], next_obs["image"])
    assert np.array_equal(batch.action["move"][0], action["move"])
    assert list(buffer.read(fields=["obs.image"]).obs) == ["image"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"obs": np.zeros(4, np.float32)}, r"obs must have shape \(3,\), not \(4,\)"),
        ({"next_obs": np.zeros((1, 3), np.float32)}, "next_obs must have shape"),
        ({"obs": {"a": 1}}, "obs must be float32"),
        ({"obs": [[1], [1, 2]]}, "obs cannot be read"),
        ({"obs": np.array([1e300, 0, 0])}, "obs is stored as float32"),
        ({"obs": np.array([2**24 + 1, 0, 0])}, "cannot hold its value 16777217"),
        ({"obs": np.zeros(3, complex)}, "obs is complex"),
        ({"obs": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, "obs has masked"),
        ({"action": 1.5}, "action is stored as int64"),
        ({"action": np.nan}, "action is stored as int64"),
        ({"action": np.uint64(2**63)}, "action is stored as int64"),
        ({"action": 2**70}, "action must hold numbers"),
        ({"action": None}, "action must hold numbers"),
        ({"level": 256}, "level is stored as uint8"),
        ({"level": np.int8(-1)}, "level is stored as uint8"),
        ({"reward": float("nan")}, "reward must be finite"),
        ({"reward": np.float32("inf")}, "reward must be finite"),
        ({"reward": 1e39}, "reward is stored as float32"),
        ({"reward": np.ones(1)}, "reward must have shape"),
        ({"terminated": 2}, "terminated is stored as bool"),
        ({"truncated": {}}, "truncated must hold numbers"),
        ({"next_obs": None}, "must be terminated or truncated"),
        ({"other": 1}, "unknown field 'other'"),
        ({"stream": 1.5}, "stream is named by"),
        ({"stream": -(2**63)}, "out of range"),
    ],
)
def test_a_write_that_does_not_fit_names_the_field_and_changes_nothing(changes, named):
    buffer = Buffer(1, like=SPACES)
    buffer.add(**good_step())
    before = buffer.read()
    with pytest.raises(InputError, match=named):
        buffer.add(**good_step(**changes))
    assert buffer.read() == before


def test_a_missing_field_is_named():
    buffer = Buffer(4)
    buffer.add({"a": 0, "b": 0}, 0, 0, {"a": 1, "b": 1}, False, False, level=1)
    with pytest.raises(InputError, match="missing field 'level'"):
        buffer.add({"a": 1, "b": 1}, 0, 0, {"a": 2, "b": 2}, False, False)
    with pytest.raises(InputError, match="missing field 'next_obs.b'"):
        buffer.add({"a": 1, "b": 1}, 0, 0, {"a": 2}, False, False, level=1)


def test_a_refused_first_step_fixes_nothing():
    buffer = Buffer(4)
    with pytest.raises(InputError, match="reward"):
        buffer.add(**good_step(reward=np.nan))
    buffer.add(0, 0.5, 0, 1, False, False)
    assert buffer.read().action.tolist() == [0.5]


@pytest.mark.parametrize("name", ["id", "weight", "t", "episode", "size", "keys", "where", "_x"])
def test_reserved_names_are_refused(name):
    with pytest.raises(InputError, match="reserved"):
        Buffer(4).add(**good_step(**{name: 1}))


def test_one_bad_row_refuses_a_whole_bulk_write():
    buffer = buffer_of(2)
    before, flags = buffer.read(), np.zeros(3, bool)
    rows = (
        np.arange(3.0),
        np.arange(3),
        np.array([0, 0, np.nan]),
        np.arange(3.0) + 1,
        flags,
        flags,
    )
    for write in (buffer.extend, buffer.add_vector):
        with pytest.raises(InputError, match="reward must be finite, but is nan at index 2"):
            write(*rows)
    assert buffer.read() == before
    assert buffer.add_vector(*rows, where=np.array([True, True, False])).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"streams": [0, 0]}, "twice"),
        ({"streams": ["a"]}, "1 names for 2"),
        ({"streams": "ab"}, "list of names"),
        ({"where": [0, 1]}, "mask of booleans"),
        ({"where": [True]}, "where must have shape"),
    ],
)
def test_add_vector_checks_its_streams_and_mask(options, named):
    with pytest.raises(InputError, match=named):
        Buffer(4).add_vector([0, 0], [0, 0], [0, 0], [1, 1], [0, 0], [0, 0], **options)


@pytest.mark.parametrize("capacity", [0, -1, 2.5, "9", None, True, 2**31])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises(ReplayError, match="capacity"):
        Buffer(capacity)


@pytest.mark.parametrize("like", [3, (spaces.Text(5), spaces.Discrete(2)), Buffer(1)])
def test_an_unusable_like_is_refused(like):
    with pytest.raises(InputError, match="like|space"):
        Buffer(4, like=like)


def test_reading_names_the_unknown_id_or_field():
    buffer = buffer_of(4, capacity=2)
    with pytest.raises(UnknownIdError, match="id 1 has been evicted"):
        buffer.read([2, 1])
    for bad in (-1, 4):
        with pytest.raises(UnknownIdError, match=f"id {bad} was never"):
            buffer.read([bad])
    with pytest.raises(InputError, match="integers"):
        buffer.read([2.0])
    with pytest.raises(InputError, match="no field 'goal'"):
        buffer.read(fields=["goal"])


@pytest.mark.parametrize(
    "awkward",
    [
        np.array([1, 0, 2, 0, 3, 0], np.float32)[::2],
        np.array([1, 2, 3], ">f4"),
        np.array([1, 2, 3], np.float16),
        np.frombuffer(b"\0" + np.array([1, 2, 3], np.float32).tobytes(), np.float32, offset=1),
        torch.tensor([1.0, 2, 3], requires_grad=True),
        (1, 2, 3),
    ],
)
def test_awkward_arrays_are_stored_by_value(awkward):
    buffer = Buffer(4, like=SPACES)
    for _ in range(2):
        buffer.add(**good_step(obs=awkward))
    assert buffer.read().obs.tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("width", [0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 81, 129, 256, 257])
def test_every_field_size_round_trips(width):
    obs = np.random.default_rng(width).integers(0, 256, (201, width), np.uint8)
    buffer, flags = Buffer(150), np.zeros(200, bool)
    buffer.extend(obs[:-1], obs[:-1], np.zeros(200), obs[1:], flags, flags)
    batch = buffer.read()
    assert np.array_equal(batch.action, obs[50:-1]) and np.array_equal(batch.next_obs, obs[51:])


def test_each_observation_is_stored_once():
    obs = np.random.default_rng(0).random((1001, 250), np.float32)
    buffer, flags = Buffer(1000), np.zeros(1000, bool)
    buffer.extend(obs[:-1], np.zeros(1000), np.zeros(1000), obs[1:], flags, flags)
    assert obs.nbytes < buffer.nbytes < 1.05 * obs.nbytes


def test_streams_that_vanish_are_forgotten():
    buffer, sizes = Buffer(10), []
    for round_number in range(3):
        for agent in range(5000):
            buffer.add(0, 0, 0, 1, False, False, stream=f"agent {round_number} {agent}")
        sizes.append(buffer.nbytes)
    assert sizes[0] == sizes[2] and len(buffer._store.streams.codes) < 2500
    assert buffer.read(fields=["stream"]).stream[-1] == "agent 2 4999"


def test_keywords_are_taken_as_python_would_take_them():
    buffer = Buffer(9)
    step = {
        "obs": 0,
        "action": 1,
        "reward": 2,
        "next_obs": 3,
        "terminated": True,
        "truncated": False,
    }
    for stream in ("a", "a", 7):  # the first is converted, and the others go straight to the ring
        spelt_anew = {"".join(name): value for name, value in {**step, "stream": stream}.items()}
        buffer.add(bonus=5, **dict(reversed(spelt_anew.items())))
    buffer.add(0, 1, 2, truncated=False, bonus=5, terminated=True, next_obs=3)
    held = buffer.read(fields=[*step, "bonus", "stream"])
    assert held.stream.tolist() == ["a", "a", 7, 0] and held.bonus.tolist() == [5] * 4
    assert all(held[name].tolist() == [value] * 4 for name, value in step.items())
    with pytest.raises(TypeError, match="multiple values for argument 'obs'"):
        buffer.add(*step.values(), obs=0, bonus=5)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'truncated'"):
        buffer.add(0, 1, 2, 3, True, bonus=5)
    assert len(buffer) == 4


def test_the_ring_says_why_it_declines_a_write():
    buffer = Buffer(9, rate_limit=RateLimit(1, tolerance=0))
    store = store_of(buffer)

    def offer(obs=0):
        return store.ring.add(obs, 0, 0, 1, True, False, {}, 0)

    assert offer() is Declined.NEEDS_CONVERTING  # there are no fields yet
    buffer.add(0, 0, 0, 1, True, False)
    assert offer([0]) is Declined.NEEDS_CONVERTING and offer() == 1
    with store.warnings_muted():  # which has no bearing on the limit
        assert offer() is Declined.RATE_LIMITED
    buffer.shutdown()
    assert offer() is Declined.SHUT_DOWN
    store.sealed = True
    assert offer() is Declined.SEALED and len(buffer) == 2
