"""Every call that takes an array gives the plain array's result for any form of the same values."""

import numpy as np
import pytest

import replaybank as rb


def strided(array):
    return np.repeat(array, 2, axis=0)[::2]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def tensor(array):
    return pytest.importorskip("torch").tensor(array, requires_grad=array.dtype.kind == "f")


def torch_bfloat16(array):
    return tensor(array).bfloat16() if array.dtype.kind == "f" else array


def jax_array(array, floats=None):
    jnp = pytest.importorskip("jax.numpy")
    return jnp.asarray(array, floats if array.dtype.kind == "f" else None)


FORMS = {
    "strided": strided,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "float16": lambda array: array.astype(np.float16) if array.dtype.kind == "f" else array,
    "longdouble": lambda array: array.astype(np.longdouble) if array.dtype.kind == "f" else array,
    "unsigned": lambda array: array.astype(np.uint64) if array.dtype.kind == "i" else array,
    "subclass": np.ma.asarray,
    "list": np.ndarray.tolist,
    "torch": tensor,
    "torch bfloat16": torch_bfloat16,
    "jax": jax_array,
    "jax bfloat16": lambda array: jax_array(array, "bfloat16"),
}


def session(form):
    """What a run of all those calls gives back. The values are exact in every float."""
    obs = np.arange(14, dtype=np.float32).reshape(7, 2)
    numbers, ids, ends = np.arange(6, dtype=np.float32) / 2, np.arange(6), np.arange(6) % 3 == 2
    step = (obs[:-1], ids, numbers, obs[1:], ends, np.zeros(6, bool))
    buffer = rb.Buffer(30)
    buffer.extend(*step, bonus=numbers)
    buffer.extend(*map(form, step), bonus=form(numbers + 1))
    buffer.add_vector(*map(form, step), streams=form(ids + 1), where=form(~ends), bonus=form(ids))
    buffer.add(
        form(obs[0]), form(ids)[1], form(numbers)[1], form(obs[3]), form(ends)[2], 0, bonus=1
    )
    values = np.arange(len(buffer), dtype=np.float32)
    buffer.annotate("note", form(values))
    buffer.annotate("twice", lambda steps: form(steps.reward * 2))
    buffer.update(form(ids), reward=form(numbers + 2), note=form(numbers))
    sampler = rb.Sampler(buffer, rb.Prioritized(), reward=lambda steps: form(steps.bonus), seed=0)
    sampler.update_priorities(form(ids), form(numbers))
    mix = rb.Mix({"only": sampler}, seed=0)
    drawn = mix.sample(6)
    mix.update_priorities(drawn.id, form(numbers))
    data = dict(zip(("obs", "acts", "rews", "next_obs", "dones"), map(form, step), strict=False))
    return [
        buffer.read(),
        buffer.read(form(ids)),
        sampler.read(form(ids)),
        mix.sample(20),
        buffer.subset(indices=form(ids[:2])).read(),
        buffer.subset(where=form(ends[1:])).read(),
        rb.load(data, like=buffer, time_limit=3).read(),
        rb.Batch(
            gae=rb.advantages(buffer, (form(values), form(values + 1)), 0.5, 0.5),
            returns=rb.returns(buffer, 0.5, value=lambda obs: form(obs[:, 0])),
            scaled=buffer.stats().standardize(form(obs)).astype(np.float16),
        ),
    ]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_gives_the_same(form):
    for found, expected in zip(session(form), session(np.asarray), strict=True):
        assert found == expected


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_can_fix_the_fields(form):
    buffer, obs = rb.Buffer(4), np.float32([[1, 2], [3, 4]])
    buffer.add(form(obs), form(np.arange(2)), 0, form(obs + 1), False, False)
    batch = rb.Sampler(buffer).sample(1)
    assert batch.next_obs.tolist() == [[[2, 3], [4, 5]]] and batch.obs.dtype.isnative


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"frame_stack": 2}])
def test_fields_and_calls_of_no_size(options, tmp_path):
    buffer, nothing, no = rb.Buffer(4, **options), np.empty((2, 0)), np.empty(0, bool)
    buffer.add(nothing, nothing, 1, nothing, True, False, extra=nothing)
    rows = np.empty((0, 2, 0))
    assert len(buffer.extend(rows, rows, [], rows, no, no, extra=rows)) == 0
    assert len(buffer.add_vector(rows, rows, [], rows, no, no, extra=rows)) == 0
    sampler = rb.Sampler(buffer, rb.Prioritized(), rb.Sequence(2, pad="edge"))
    assert sampler.update_priorities([], []) == buffer.update([], reward=[]) == 0
    assert sampler.read([]).obs.shape == (0, 2, 2, 0)
    assert sampler.sample(3).extra.shape == (3, 2, 2, 0)
    rb.save(buffer, tmp_path)
    assert rb.load(tmp_path).read() == buffer.read()


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2], [3]],
        np.array([1, None]),
        np.array(["1", "2"]),
        np.array([1, 2], "datetime64[s]"),
        np.zeros(2, [("x", float)]),
        np.ma.masked_equal([1, 2], 1),
        [1, 2**70],
        {1, 2},
    ],
    ids=repr,
)
def test_what_is_not_numbers_is_refused_by_name(value):
    buffer = rb.Buffer(4)
    with pytest.raises(rb.InputError, match="action"):
        buffer.add(0, value, 0, 1, False, False)
    assert len(buffer) == 0
