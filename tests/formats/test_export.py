"""What is exported loads back equal, or the difference is warned of."""

import threading
import tracemalloc
import warnings

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import add_episode, buffer_of
from hypothesis import given, settings
from hypothesis import strategies as st

import replaybank as rb
from replaybank._nested import leaves, map_leaves
from replaybank._store import store

FORMATS = ["minari", "d4rl", "npz", "parquet"]
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
every_format = pytest.mark.parametrize("format", FORMATS)


def exported(buffer, path, format, **options):
    """What loads back, and the export's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rb.export(buffer, path, format, **options)
    with warnings.catch_warnings():
        for message in (
            "every reward is on",
            r"\d+ episodes lack their final",
            "there is a run of terminal",
            "every truncated episode",
        ):
            warnings.filterwarnings("ignore", message)  # true of some random data
        return rb.load(path), " | ".join(str(warning.message) for warning in caught)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def by_episode(buffer):
    order = np.argsort(buffer.read(fields=["episode"]).episode, kind="stable")
    return {name: member for name, member in buffer.read(buffer.ids[order]).items() if name != "id"}


def one_episode(obs, action=0, **extras):
    buffer = rb.Buffer(3)
    for t in range(3):
        buffer.add(obs, action, t, map_leaves(np.copy, obs), t == 2, False, **extras)
    return buffer


templates = st.recursive(
    st.builds(np.zeros, st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)]), st.sampled_from(DTYPES)),
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "b.c", "0", "é x", "done"]), inner, min_size=1)
        | st.lists(inner, min_size=1, max_size=2).map(tuple)
    ),
    max_leaves=3,
)
ends = st.sampled_from(
    [None] * 5 + ["terminated", "truncated", "jump", "unknown", "unknown terminated"]
)


@st.composite
def buffers(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def random_leaf(like):
        if like.dtype.kind in "iu":
            limits = np.iinfo(like.dtype)
            return rng.integers(limits.min, limits.max, like.shape, like.dtype, endpoint=True)
        values = rng.normal(size=like.shape)
        return np.asarray(values > 0 if like.dtype == bool else values, like.dtype)

    def random(template):
        return map_leaves(random_leaf, template)

    obs, action = draw(templates), draw(templates)
    extras = draw(st.dictionaries(st.sampled_from(["logp", "Q 1", "Q 2", "é"]), templates))
    if draw(st.booleans()):
        extras["infos"] = {"a": draw(templates)}
    buffer, current = rb.Buffer(draw(st.integers(1, 30)), compress=draw(st.booleans())), {}
    with buffer._store.warnings_muted():
        for stream, end in draw(st.lists(st.tuples(st.integers(0, 2), ends), min_size=1)):
            before = current.pop(stream) if stream in current else random(obs)
            after = None if "unknown" in str(end) else random(obs)
            flags = ("terminated" in str(end), end in ("truncated", "unknown"))
            step = (before, random(action), rng.normal(), after, *flags)
            buffer.add(*step, stream=stream, **random(extras))
            if end is None:
                current[stream] = after
    if draw(st.booleans()):
        buffer.annotate("score", rng.normal(size=len(buffer)))
    return buffer


@every_format
@settings(max_examples=40)
@given(buffer=buffers(), rows_at_once=st.sampled_from([1, 3, 100]))
def test_any_buffer_loads_back_equal(format, tmp_path_factory, buffer, rows_at_once):
    steps = buffer.read()
    unknown = not (steps.next_known | steps.terminated).all()
    if format == "minari" and unknown and any(leaf.dtype.kind != "f" for leaf in leaves(steps.obs)):
        return  # loses steps; see test_export_minari.py
    whole = sum(episode.size for episode in buffer.episodes) == len(buffer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_CHUNK_ROWS", rows_at_once)
        loaded, warned = exported(buffer, tmp_path_factory.mktemp("any") / "out", format)
    assert bool(warned) == (not whole or (format == "minari" and not steps.next_known.all()))
    buffer.cut()
    assert_same(by_episode(loaded), by_episode(buffer))


@every_format
def test_interleaved_open_and_beheaded_episodes(tmp_path, format):
    buffer = rb.Buffer(7)
    for t in range(4):
        buffer.add(float(t), t, 1, t + 1.0, t == 3, False, stream="a")
        buffer.add(100.0 + t, t, 1, 101.0 + t, False, False, stream="b")
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert "1 of 2 episodes are still open" in warned
    assert "1 of 2 episodes have had their first steps evicted" in warned
    first, second = loaded.episodes
    assert first.obs.tolist() == [1, 2, 3] and first.terminated[-1]
    assert second.next_obs.tolist() == [101, 102, 103, 104] and second.truncated[-1]
    assert not buffer.read().truncated.any()


@every_format
def test_stacked_and_compressed_frames(tmp_path, format):
    frames = np.random.default_rng(0).integers(0, 256, (9, 32, 32), np.uint8)
    buffer = rb.Buffer(6, frame_stack=3, compress=True)
    for t in range(6):
        buffer.add(frames[t : t + 3], t, 1, frames[t + 1 : t + 4], t == 5, False)
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert not warned
    assert_same(by_episode(loaded), by_episode(buffer))


@every_format
def test_an_annotation_that_some_steps_lack_is_skipped(tmp_path, format):
    buffer = buffer_of(3, capacity=6)
    buffer.annotate("old", np.arange(3))
    add_episode(buffer, 100, 3)
    buffer.annotate("new", np.arange(6))
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert "skipped the annotation 'old'" in warned
    assert "old" not in loaded.read() and loaded.read().new.tolist() == list(range(6))


@every_format
def test_extras_named_like_parts_do_not_end_episodes(tmp_path, format):
    names = ["done", "timeouts", "Terminals", "rewards", "episode_starts", "next_observations"]
    buffer = one_episode(1.0, extra_done=7, **dict.fromkeys(names, True))
    loaded, warned = exported(buffer, tmp_path / "out", format)
    (episode,) = loaded.episodes
    assert episode.reward.tolist() == [0, 1, 2] and episode.extra_done.tolist() == [7] * 3
    assert episode.extra_done_.all() and episode.extra_timeouts.all()
    assert all(f"{name!r} was written as" in warned for name in names)


@every_format
@pytest.mark.parametrize(
    "names",
    [
        *(["state", "next_state"], ["indices"], ["qpos", "qvel"], ["data"], ["episode_0"]),
        *(["masks", "not_done"], ["speed_0", "speed_1"], ["obs_0", "action_1"], ["step", "index"]),
        *(["version", "columns", "num_episodes"], ["frame_index", "timestamp"], ["Case", "case"]),
        *(["discrete_action"], ["infos"], ["is_done", "nextObs"], ["env_id", "trajectory"]),
    ],
    ids=" ".join,
)
def test_extras_named_like_another_format_load_back_or_are_warned_of(tmp_path, format, names):
    buffer = one_episode(1.0)
    for number, name in enumerate(names):
        buffer.annotate(name, np.array([7, 5, 6]) + number)
    loaded, warned = exported(buffer, tmp_path / "out", format)
    kept = {name: f"extra_{name}" if repr(name) in warned else name for name in names}
    expected = {kept.get(name, name): member for name, member in by_episode(buffer).items()}
    assert_same(by_episode(loaded), expected)


@every_format
def test_keys_that_a_file_cannot_have_are_renamed_apart(tmp_path, format):
    keys = {"a/b": "a_b_", "a_b": "a_b", 1: "1_", "1": "1", "": "_", "..": "__", "x\0": "x_"}
    obs = {key: float(number) for number, key in enumerate(keys)}
    loaded, warned = exported(one_episode(obs, {"_index_0": 3}), tmp_path / "out", format)
    assert warned.count("was written as") == 6
    step = loaded.read([0])
    assert {key: step.obs[name][0] for key, name in keys.items()} == obs
    assert step.action == {"key_index_0": 3}


@every_format
def test_extras_that_clash_only_in_some_formats(tmp_path, format):
    buffer = one_episode(1.0, infos={"a": 1}, a=2, **{"x.y": 3})
    loaded, warned = exported(buffer, tmp_path / "out", format)
    changes = {"minari": {"a": "extra_a"}, "parquet": {"x.y": "x_y"}}.get(format, {})
    assert warned.count("was written as") == len(changes)
    expected = {changes.get(name, name): member for name, member in by_episode(buffer).items()}
    assert_same(by_episode(loaded), expected)


@every_format
def test_a_dotted_key_is_not_confused_with_nesting(tmp_path, format):
    buffer = one_episode({"a": {"b": 1.0}, "a.b": 2.0})
    loaded, warned = exported(buffer, tmp_path / "out", format)
    assert not warned
    assert_same(by_episode(loaded), by_episode(buffer))


@every_format
@pytest.mark.parametrize("empty", [np.zeros(0), np.zeros((2, 0)), np.zeros((0, 2)), {}], ids=str)
def test_empty_fields_load_back_or_are_skipped(tmp_path, format, empty):
    buffer = one_episode({"full": 1.0, "empty": empty}, void=empty)
    loaded, warned = exported(buffer, tmp_path / "out", format)
    expected = by_episode(buffer)
    if "skipped 'void'" in warned:
        del expected["void"]
    if "skipped 'obs.empty'" in warned:
        del expected["obs"]["empty"], expected["next_obs"]["empty"]
    assert_same(by_episode(loaded), expected)
    assert not warned or format in ("minari", "parquet") or isinstance(empty, dict)


@every_format
def test_complex_and_extended_numbers(tmp_path, format):
    buffer = one_episode(np.complex64([1 + 2j]), np.longdouble(0.5))
    loaded, warned = exported(buffer, tmp_path / "out", format)
    if format in ("d4rl", "npz"):
        assert not warned
        assert_same(by_episode(loaded), by_episode(buffer))
    else:
        assert "cannot hold 'obs' as complex64" in warned
        assert_same(loaded.read([0]).obs, np.float32([[[1, 2]]]))
        assert_same(loaded.read([0]).action, np.float64([0.5]))


def test_flat_files_suit_their_own_readers(tmp_path):
    buffer = buffer_of(2, capacity=4)
    add_episode(buffer, 100, 2, "truncated")
    expected = {
        "observations": [0, 1, 100, 101],
        "actions": [0, 1, 100, 101],
        "rewards": [1, 1, 1, 1],
        "next_observations": [1, 2, 101, 102],
        "terminals": [False, True, False, False],
        "timeouts": [False, False, False, True],
    }
    for name in ("a.hdf5", "a.npz", "a.parquet"):
        rb.export(buffer, tmp_path / name)
    with h5py.File(tmp_path / "a.hdf5") as hdf5, np.load(tmp_path / "a.npz") as npz:
        for file in (hdf5, npz):
            assert {name: file[name][:].tolist() for name in file} == expected
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    table = {**dict(zip(names, expected.values(), strict=True)), "episode": [0, 0, 1, 1]}
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == table


@every_format
def test_drop_unknown_leaves_only_true_transitions(tmp_path, format):
    loaded, warned = exported(
        buffer_of(3, 1, 2, end="unknown"), tmp_path / "out", format, drop_unknown=True
    )
    assert not warned
    assert [episode.next_obs.tolist() for episode in loaded.episodes] == [[1, 2], [201]]
    assert loaded.read().truncated.tolist() == [False, True, True]
    with pytest.raises(rb.InputError, match="none is left"):
        rb.export(buffer_of(1, end="unknown"), tmp_path / "none", format, drop_unknown=True)


@every_format
def test_a_writer_thread_does_not_disturb_it(tmp_path, format, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 8)
    buffer, stop = buffer_of(*[10] * 20), threading.Event()

    def write():
        start = 2000
        while not stop.is_set():
            add_episode(buffer, start := start + 100, 10)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        steps = exported(buffer, tmp_path / "out", format)[0].read()
    finally:
        stop.set()
        thread.join()
    assert steps.size == 200 and set(np.diff(steps.obs)) == {1, 91}
    assert (steps.action == steps.obs).all() and (steps.next_obs == steps.obs + 1).all()
    assert (steps.terminated == (steps.obs % 100 == 9)).all()


@every_format
def test_one_long_episode_is_never_in_memory_whole(tmp_path, format, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 1 << 18)
    obs, zeros = np.zeros((2000, 4096), np.uint8), np.zeros(2000)
    buffer = rb.Buffer(2000)
    buffer.extend(obs, zeros, zeros, obs.copy(), np.arange(2000) == 1999, zeros)
    tracemalloc.start()
    try:
        rb.export(buffer, tmp_path / "out", format)
        assert tracemalloc.get_traced_memory()[1] < obs.nbytes / 4
    finally:
        tracemalloc.stop()
