import json
import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import buffer_of

import replaybank as rb
from replaybank._store import quantiles, store
from replaybank._store.store import Store

QS = (0, 0.01, 0.25, 0.5, 1 / 3, 0.99, 1)


def holding(values, capacity=None, **options):
    """A buffer whose extra field `x` has these rows."""
    first = values
    while isinstance(first, dict | tuple):
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    zeros = np.zeros(len(first), np.float32)
    buffer = rb.Buffer(capacity or len(first), **options)
    buffer.extend(zeros, zeros, zeros, zeros.copy(), zeros, zeros, stream="arm", x=values)
    return buffer


def assert_as_numpy(stats, values, axis=0, shape=None):
    values = values.astype(np.float64)
    shape = values.shape[1:] if shape is None else shape
    for name in ("mean", "std", "min", "max"):
        expected = getattr(np, name)(values, axis=axis).reshape(shape)
        assert getattr(stats, name).shape == shape
        np.testing.assert_allclose(getattr(stats, name), expected, rtol=1e-11, atol=1e-13)
    for q in stats.quantiles:
        expected = np.quantile(values, q, axis=axis).reshape(shape)
        np.testing.assert_array_equal(stats.quantile(q), expected, strict=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def passes(monkeypatch):
    """Lists each pass over a buffer, and runs the functions in `passes.before` ahead of them."""

    class Passes(list):
        before = ()

    seen, chunks = Passes(), Store.chunks

    def counted(self, *arguments):
        if len(seen) < len(seen.before):
            seen.before[len(seen)]()
        seen.append(arguments)
        return chunks(self, *arguments)

    monkeypatch.setattr(Store, "chunks", counted)
    return seen


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "i4", "u8", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(("count", "shape"), [(1, (2,)), (2, ()), (301, (2, 3))])
def test_quantiles_equal_numpys(dtype, count, shape, monkeypatch, rng):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 64)
    size, dtype = (count, *shape), np.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype, endpoint=True)
    else:
        values = rng.normal(size=size) * 10.0 ** rng.integers(-4, 4, size)
        values = values > 0 if dtype.kind == "b" else values.astype(dtype)
    values[2::3] = 0  # ties, and for floats both zeros
    values[2::6] *= dtype.type(-1 if dtype.kind == "f" else 1)
    assert_as_numpy(holding(values).stats("x", quantiles=QS), values)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_wide_steps_take_more_passes_and_not_more_memory(dtype, monkeypatch, passes, rng):
    monkeypatch.setattr(quantiles, "_MOST_COUNTERS", 500)
    values = (rng.random((50, 20)) * 255).astype(dtype)
    assert_as_numpy(holding(values).stats("x", quantiles=[0.1, 0.7]), values)
    assert len(passes) == {"u1": 3, "f4": 15}[dtype]


@pytest.mark.parametrize(
    ("dtype", "asked", "expected"), [("u1", QS, 1), ("f4", QS, 3), ("f8", QS, 6), ("f8", (), 1)]
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_number_of_passes(dtype, asked, expected, per_channel, passes):
    holding(np.ones((3, 6, 6, 3), dtype)).stats("x", quantiles=asked, per_channel=per_channel)
    assert len(passes) == expected


def test_memory_does_not_grow_with_the_steps(monkeypatch, rng):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 4096)

    def peak(count):
        buffer = holding(rng.random(count, np.float32))
        tracemalloc.start()
        buffer.stats("x", quantiles=[0.01, 0.99])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(400_000) < 1.1 * peak(20_000)


def test_values_that_are_not_finite_spoil_only_their_own_dimension():
    values = np.tile(np.arange(9, dtype=np.float32)[:, None], 4)
    values[3, 1], values[4, 2], values[8, 3] = np.nan, -np.nan, np.inf
    with np.errstate(invalid="ignore"):
        stats = holding(values).stats("x", quantiles=[0.5, 0.95])
    np.testing.assert_array_equal(stats.quantile(0.5), [4, np.nan, np.nan, 4])
    np.testing.assert_allclose(stats.quantile(0.95), [7.6, np.nan, np.nan, np.inf])
    np.testing.assert_array_equal(stats.to_range(values[0])[:3], [-1, np.nan, np.nan])


@pytest.mark.parametrize(
    ("shape", "per_channel", "expected"),
    [
        ((6, 5, 3), True, (3,)),
        ((4, 4, 3), True, (3,)),
        ((4, 5, 3), True, (3,)),
        ((6, 6, 1), True, (1,)),
        ((3, 6, 5), True, (3, 1, 1)),
        ((4, 6, 6), True, (4, 1, 1)),
        ((2, 6, 5, 3), True, (3,)),
        ((3, 3, 6, 5), True, (3, 1, 1)),
        ((6, 5), True, ()),
        ((3, 3, 3), "first", (3, 1, 1)),
        ((6, 6, 12), "last", (12,)),
        ((6, 5), "last", (5,)),
        ((6, 5), "first", (6, 1)),
        ((4, 6, 6), "single", ()),
    ],
)
def test_statistics_by_channel(shape, per_channel, expected, rng):
    images, state = rng.integers(0, 256, (7, *shape), np.uint8), rng.random((7, 3))
    buffer = holding({"image": images, "state": state}, compress=True)
    stats = buffer.stats("x.image", quantiles=[0.02, 0.5], per_channel=per_channel)
    kept = images.ndim - len(expected)
    pooled = tuple(axis for axis in range(images.ndim) if axis != kept)
    assert_as_numpy(stats, images, pooled, expected)
    both = buffer.stats("x", per_channel=per_channel)
    np.testing.assert_allclose(both.std["state"], state.std(axis=0))
    scaled = both.standardize(buffer.read().x)["image"]
    np.testing.assert_allclose(scaled.mean(axis=pooled), 0, atol=1e-5)
    np.testing.assert_allclose(scaled.std(axis=pooled), 1, atol=1e-5)
    np.testing.assert_allclose(stats.from_range(stats.to_range(images[0])), images[0], atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 3, 3), (3, 8, 3), (8, 8, 8), (12, 8, 8), (3, 3, 7), (6, 5)])
def test_a_shape_that_does_not_show_its_channels_is_refused(shape):
    with pytest.raises(rb.InputError, match=r"'x' has shape .* per_channel=\"first\""):
        holding(np.zeros((2, *shape))).stats("x", per_channel=True)


@pytest.mark.parametrize("shape", [(6, 5, 3), (3, 6, 5)])
def test_statistics_by_channel_refuse_the_other_layout(shape):
    stats = holding(np.zeros((2, *shape))).stats("x", per_channel=True)
    with pytest.raises(rb.InputError, match="values has shape"):
        stats.standardize(np.zeros((3, *shape[::-1])))


def test_ids_count_as_read_gives_them(rng):
    values = rng.random((30, 2))
    buffer, ids = holding(values, capacity=20), [29, 11, 11, 17, 10]
    assert_as_numpy(buffer.stats("x", quantiles=QS), values[10:])
    assert_as_numpy(buffer.stats("x", quantiles=QS, ids=ids), values[ids])
    assert_as_numpy(buffer.stats("x", quantiles=QS, ids=12), values[[12]])
    buffer.annotate("some", [1.0, 3.0], ids=[12, 13])
    assert buffer.stats("some", ids=[13, 12]).mean == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [3]}, "evicted"),
        ({"ids": [99]}, "99"),
        ({"ids": []}, "ids names no step"),
        ({"ids": np.ones(5, bool)}, "integers"),
        ({"ids": [[5, 6]]}, "one-dimensional"),
        ({"quantiles": 0.5}, "must be a list"),
        ({"quantiles": [1, 99]}, "between 0 and 1"),
        ({"quantiles": [np.nan]}, "finite"),
        ({"per_channel": -1}, "True or False"),
        ({"per_channel": "HWC"}, "'first', 'last'"),
        ({"field": "stream"}, "holds text"),
        ({"field": "y"}, "no field 'y'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(rb.InputError, match=message):
        holding(np.arange(10.0), capacity=5).stats(**{"field": "x", **options})


@pytest.mark.parametrize("change", ["evict", "update"])
def test_a_change_between_passes_never_gives_a_wrong_quantile(change, passes):
    buffer = holding(np.float32([5, 1, 9]))
    changes = {
        "evict": lambda: buffer.add(0, 0, 0, 0, False, False, stream="arm", x=7),
        "update": lambda: buffer.update(0, x=7),
    }
    passes.before = (lambda: None, changes[change])
    with pytest.raises(rb.InputError, match="evicted or updated"):
        buffer.stats("x", quantiles=[0.5])


def test_a_quantile_must_have_been_asked_for():
    stats = holding(np.arange(101.0)).stats("x", quantiles=np.array([0.01, 0.99]))
    assert [stats.quantile(q) for q in (0, 1 - 0.99, np.float32(0.99), 1)] == [0, 1, 99, 100]
    with pytest.raises(rb.InputError, match=r"no quantile 0.5, .*quantiles=\[0.5\]"):
        stats.quantile(0.5)
    with pytest.raises(rb.InputError, match="no quantile 0.02"):
        stats.to_range(1.0, quantiles=(0.02, 0.99))


def test_ranges():
    joint = np.float32(1.5696)
    jitter = np.where(np.arange(101) % 2, joint, np.nextafter(joint, np.float32(2)))
    rare = np.arange(101) == 100
    values = np.float32([np.arange(101), jitter, 4 * rare, np.where(rare, joint + 2, jitter)]).T
    stats, pair = holding(values).stats("x", quantiles=[0.1, 0.9]), {"quantiles": (0.1, 0.9)}
    for arguments, options, ends in (
        ((), {}, [[-1, 0, -1, -1], [1, 0, 1, 1]]),
        ((), pair, [[-1.25, 0, -1, -1], [1.25, 0, 1, 1]]),
        ((2, 10), pair, [[1, 2, 2, 2], [11, 2, 10, 10]]),
    ):
        scaled = stats.to_range(values, *arguments, **options)
        assert scaled.dtype == np.float32
        np.testing.assert_allclose(scaled[[0, 100]], ends, atol=1e-5)
        back = stats.from_range(scaled, *arguments, **options)
        np.testing.assert_allclose(back, values, atol=1e-4)
    np.testing.assert_array_equal(stats.to_range(values, 0, 1), stats.to_unit_range(values))
    for arguments, options in (((1, 1), {}), ((), {"quantiles": (0.9, 0.1)})):
        with pytest.raises(rb.InputError, match="below high|a lower and a higher"):
            stats.to_range(values, *arguments, **options)


def test_the_ends_of_a_range_are_exact(rng):
    values = 1e6 + rng.random((9, 50))
    scaled = holding(values).stats("x").to_range(values)
    assert (scaled.min(axis=0) == -1).all() and (scaled.max(axis=0) == 1).all()


def test_saved_statistics_are_plain_json_and_come_back_exactly(rng):
    def leaf(*shape):
        return rng.normal(size=(5, *shape))

    odd = np.array([[np.nan, np.inf, -np.inf, 1]] * 5)
    values = {"a.b": leaf(), "t": (leaf(2), {1: leaf(1), "1x": odd}), "d": {"$tuple": leaf(2, 2)}}
    values["none"] = leaf(0, 3)
    with np.errstate(invalid="ignore"):
        stats = holding(values).stats("x", quantiles=[1e-5, 1 / 3])
    back = rb.Stats.from_dict(json.loads(json.dumps(stats.to_dict(), allow_nan=False)))
    np.testing.assert_equal(vars(back), vars(stats))
    assert type(back.mean["t"]) is tuple and list(back.quantile(1 / 3)["t"][1]) == [1, "1x"]
    assert back.std["a.b"].shape == () and back.max["d"]["$tuple"].dtype == np.float64
    assert back.min["none"].shape == (0, 3)
    pair = {"quantiles": (1e-5, 1 / 3)}
    some = {"a.b": values["a.b"], "d": values["d"]}
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(back.to_range(some, **pair), stats.to_range(some, **pair))


def test_the_saved_form_is_readable():
    saved = holding({"q": np.array([[0.0], [2.0]])}).stats("x", quantiles=[0.25]).to_dict()
    assert saved == {
        **{"mean": {"q": [1]}, "std": {"q": [1]}, "min": {"q": [0]}, "max": {"q": [2]}},
        "quantiles": {"0.25": {"q": [0.5]}},
    }


@pytest.mark.parametrize(
    "damage",
    [
        *({"std": bad} for bad in (None, [1, None], "wide", [1, 2, 3], [[1], 2], {"a": [1, 2]})),
        *({"quantiles": bad} for bad in ([0.5], {"half": [1, 2]}, {"0.5": [1]})),
        {"mean": {"$items": [1]}},
        {"mean": {"$tuple": 1}},
    ],
)
def test_damaged_statistics_are_refused(damage):
    saved = rb.Stats([1, 2], 2.0, [0, 0], [4, 4]).to_dict()
    assert rb.Stats.from_dict(saved).standardize([3, 2]).tolist() == [1, 0]
    with pytest.raises(rb.InputError, match="not statistics from Stats.to_dict"):
        rb.Stats.from_dict({**saved, **damage})


def test_what_is_not_a_saved_dict_is_refused():
    with pytest.raises(rb.InputError, match="need 'mean', but these have \\['obs'\\]"):
        rb.Stats.from_dict({"obs": {}})
    with pytest.raises(rb.InputTypeError, match="not str"):
        rb.Stats.from_dict("{}")


def test_a_pickle_without_quantiles_has_the_new_methods():
    stats = rb.Stats(1.0, 1.0, 0.0, 4.0)
    del vars(stats)["quantiles"]
    stats = pickle.loads(pickle.dumps(stats))
    assert stats.to_range(1) == -0.5 and stats.to_dict()["quantiles"] == {}


def test_a_label_counts_once_for_each_step_and_text_has_no_statistics():
    buffer = buffer_of(3, 1)
    buffer.label([0, 3], score=[0.0, 4.0], task="stack")
    assert buffer.stats("score").mean == 1
    with pytest.raises(rb.InputError, match="'task' holds text"):
        buffer.stats("task")
    with pytest.raises(rb.InputError, match="one field"):
        buffer.stats("*")
