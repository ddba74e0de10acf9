"""A Mix's large fields, which its sources write straight into the batch, and its cameras."""

import tracemalloc

import numpy as np
import pytest

from replaybank import (
    Buffer,
    Episode,
    InputError,
    Mix,
    Prioritized,
    Sampler,
    Sequence,
    Transition,
    export,
    load,
)
from replaybank._nested import named_leaves

FRAME = (40, 36, 3)


def filmed(first, lengths=(5, 9), cameras=None, capacity=None, **storage):
    """Every pixel of a frame says which step and which camera it is from."""
    cameras = cameras or {"top": (FRAME, np.uint8), "wrist": (FRAME, np.uint8)}

    def obs(k):
        frames = {
            name: np.full(shape, k + 50 * index, dtype)
            for index, (name, (shape, dtype)) in enumerate(cameras.items())
        }
        return {**frames, "state": np.float32([k, -k])}

    buffer = Buffer(capacity or sum(lengths), **storage)
    for start, length in zip(first + np.cumsum([0, *np.add(lengths, 1)]), lengths, strict=False):
        for k in range(start, start + length):
            action = np.full(1024, k, np.float32)
            buffer.add(obs(k), action, k, obs(k + 1), False, k == start + length - 1)
    return buffer


def assert_sources_own(mix, batch):
    """Each row is what its sampler reads alone. Only whole episodes may be padded further."""
    for index, (name, ids) in enumerate(mix.split(batch.id).items()):
        rows = dict(named_leaves(batch[batch.source == index]))
        for leaf, expected in named_leaves(mix.samplers[name].read(ids)) if len(ids) else ():
            if leaf not in ("id", "step_id"):
                np.testing.assert_array_equal(rows[leaf][*map(slice, expected.shape)], expected)
    arrays = [array for _, array in named_leaves(batch)]
    assert all(len(array) == batch.size and array.flags.c_contiguous for array in arrays)
    assert len({array.ctypes.data for array in arrays}) == len(arrays)


OPTIONS = [
    {},
    {"reward": 1.0},
    {"reward": lambda steps: steps.obs["top"][:, 0, 0, 0]},
    {"transform": {"obs.top": lambda frames: frames // 2}},
    {"transform": {"obs": lambda obs: {**obs, "top": obs["wrist"]}}},
    {
        "transform": lambda batch: {
            "terminated": batch.terminated | (len(batch.obs["top"]) != len(batch.id))
        }
    },
]


@pytest.mark.parametrize(
    "view",
    [
        Transition(),
        Transition(3, 0.5, one_step=True, next_action=True),
        Sequence(4, pad="zeros"),
        Sequence(4, burn_in=1, pad="edge", obs_steps=2),
        Episode(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("options", OPTIONS)
def test_each_row_is_its_sources_own(view, options):
    samplers = {
        "a": Sampler(filmed(0), view=view, **options),
        "b": Sampler(filmed(100, (3, 4), compress=True), view=view),
        "c": Sampler(filmed(150, (7, 6), capacity=9), view=view, **options),
    }
    mix = Mix(samplers, {"a": 3, "b": 1, "c": 2}, seed=0)
    batches = [*(mix.sample(size) for size in (7, 7, 1, 2, 12)), *mix.epoch(9, number=0)]
    for batch in batches:
        assert_sources_own(mix, batch)


def test_a_batch_that_two_threads_gather_is_whole(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    view = Sequence(3, pad="zeros")
    mix = Mix({str(k): Sampler(filmed(k), Prioritized(), view) for k in (0, 100)}, "priority")
    for size in (2, 9, 401):
        assert_sources_own(mix, mix.sample(size))


def test_large_floats_of_two_widths_meet_in_float32():
    depths = [filmed(k, cameras={"depth": ((40, 40), t)}) for k, t in ((0, "f8"), (100, "f4"))]
    mix = Mix({"a": Sampler(depths[0]), "b": Sampler(depths[1]), "c": Sampler(depths[0])})
    for batch in [mix.sample(7) for _ in range(3)]:
        assert batch.obs["depth"].dtype == np.float32
        assert_sources_own(mix, batch)


def test_an_epoch_places_the_steps_that_stand_in():
    online = filmed(100, (4,))
    mix = Mix({"demo": Sampler(filmed(0)), "online": Sampler(online)})
    for batch in mix.epoch(6, number=0):
        assert_sources_own(mix, batch)
        step = online.read(online.ids[:1])[0]
        online.add(step.obs, step.action, 0, step.next_obs, True, False)


@pytest.mark.parametrize("way", ["sample", "epoch", "one source is empty"])
def test_frames_are_copied_once(way):
    options = {"view": Sequence(4, pad="edge", obs_steps=2), "fields": ["obs", "reward"]}
    options["transform"] = {"obs.state": np.negative}
    other = Buffer(1) if way == "one source is empty" else filmed(100)
    mix = Mix({"a": Sampler(filmed(0, (40,)), **options), "b": Sampler(other, **options)})
    draw = mix.epoch(32).__next__ if way == "epoch" else lambda: mix.sample(32)
    tracemalloc.start()
    try:
        batch = draw()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (batch.obs["top"].nbytes + batch.obs["wrist"].nbytes) < 1.1


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    export(filmed(0), path := tmp_path_factory.mktemp("filmed") / "steps.hdf5")
    return load(path, lazy=True)


@pytest.mark.parametrize("view", [Transition(), Sequence(2)], ids=repr)
@pytest.mark.parametrize(
    ("wrist", "message"),
    [
        (
            {"wrist": ((20, 18, 3), "u1")},
            r"camera 'obs.wrist' has shape .40, 36, 3.* in 'a' .*image_size=",
        ),
        ({"wrist": ((40, 36, 1), "u1")}, "its channels with transform=, .*fields="),
        ({"hand": (FRAME, "u1")}, "'obs.top', 'obs.hand' in 'b'.*fields=.*columns="),
        ({}, "'obs.top', 'obs.wrist' in 'a' and 'obs.top' in 'b'.*fields="),
    ],
)
def test_cameras_that_differ_are_refused_with_the_cure(view, wrist, message, lazy):
    buffers = {"a": lazy, "b": filmed(100, cameras={"top": (FRAME, "u1"), **wrist})}
    mix = Mix({name: Sampler(buffer, view=view) for name, buffer in buffers.items()})
    for size in (1, 1, 4):
        with pytest.raises(InputError, match=message):
            mix.sample(size)
    shared = Mix({n: Sampler(b, view=view, fields=["obs.top"]) for n, b in buffers.items()})
    assert_sources_own(shared, shared.sample(4))


def test_a_camera_that_only_one_sampler_asks_for_is_not_left_out(lazy):
    mix = Mix({"a": Sampler(lazy), "b": Sampler(filmed(100), fields=["action"])})
    with pytest.raises(InputError, match="'obs.wrist' in 'a' and none in 'b'"):
        mix.sample(2)


def test_lazy_sources_decode_straight_into_the_batch(lazy):
    mix = Mix({name: Sampler(lazy, fields=["obs.top"]) for name in "ab"})
    batch = mix.sample(512)
    assert not batch.obs["top"].flags.owndata  # it is the reader's reused memory, and no copy
    assert_sources_own(mix, batch)


def test_without_a_lazy_source_a_camera_is_left_out_as_in_the_first_release():
    buffers = {"a": filmed(0), "b": filmed(100, cameras={"top": (FRAME, "u1")})}
    with pytest.warns(match="not every source of this Mix has 'obs.wrist'"):
        batch = Mix({name: Sampler(buffer) for name, buffer in buffers.items()}).sample(2)
    assert list(batch.obs) == ["top", "state"]


def test_a_long_sequence_of_long_vectors_is_no_camera():
    view, vectors = Sequence(32, pad="zeros"), {"top": (FRAME, "u1"), "lidar": ((64,), "u1")}
    buffers = {"a": filmed(0, cameras=vectors), "b": filmed(100, cameras={"top": (FRAME, "u1")})}
    with pytest.warns(match="not every source of this Mix has 'obs.lidar'"):
        batch = Mix({name: Sampler(b, view=view) for name, b in buffers.items()}).sample(2)
    assert list(batch.obs) == ["top", "state"]
