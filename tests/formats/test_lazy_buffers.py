"""Whatever is done with a buffer gives the same when its frames stay in their files."""

import copy
import json
import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
from formats import footage
from formats.footage import ALL, counting_frames, lerobot
from frames.videos import number_of, write_video

import replaybank as rb
from replaybank._frames import FrameReader
from replaybank._store.buffer import store_of

TOP = "obs.images.top"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return lerobot(tmp_path_factory.mktemp("videos"))


@pytest.fixture
def lazy(dataset):
    return rb.load(dataset, lazy=True)


@pytest.fixture
def eager(dataset):
    return rb.load(dataset)


def seen(steps):
    return number_of(steps.next_obs["images"]["top"]) * 1.0


def closeness(achieved, desired, info):
    return (achieved == desired).reshape(len(achieved), -1).mean(axis=1)


VIEWS = [
    rb.Transition(),
    rb.Transition(3, 0.9, one_step=True, next_action=True),
    rb.Sequence(4, burn_in=1, pad="zeros"),
    rb.Sequence(4, pad="edge", obs_steps=2),
    rb.Episode(),
    rb.Transition(3, 0.9, one_step=True, chunk=True, timeouts="terminate"),
]
OPTIONS = [
    {},
    {"fields": ["obs.images", "task"], "where": {"task": "task 0"}},
    {"reward": seen},
    {"reward": lambda steps: seen(copy.deepcopy(steps)), "fields": ["reward", "obs.state"]},
    {"reward": lambda steps: number_of({**steps.obs["images"]}["top"]) + steps[:].action},
    {"transform": {TOP: lambda frames: frames / 255}},
]


@pytest.mark.parametrize("view", VIEWS)
def test_batches_equal_an_eager_buffers(lazy, eager, view):
    for options in OPTIONS:
        one, other = (rb.Sampler(b, view=view, seed=1, **options) for b in (lazy, eager))
        assert one.sample(5) == other.sample(5)


@pytest.mark.parametrize(("achieved", "desired"), [("images.top", "goal"), ("state", "aim")])
def test_hindsight_equals_an_eager_buffers(tmp_path, achieved, desired):
    path = footage.flat(tmp_path, "plain")
    names = {"obs.images.top": "obs/images/top", "obs.goal": "obs/images/top"}
    columns = {**names, "obs.state": "obs/state", "obs.aim": "obs/state"}
    hindsight = rb.Hindsight(closeness, achieved=achieved, desired=desired)
    one, other = (
        rb.Sampler(rb.load(path, columns=columns, lazy=lazy), hindsight=hindsight, seed=0).sample(9)
        for lazy in (True, False)
    )
    assert one == other and one.relabeled.any()


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, 3),
        ({"view": rb.Transition(3, 0.9, one_step=True)}, 5),
        ({"fields": ["obs.state", "action"], "reward": lambda steps: steps.obs["state"]}, 0),
        ({"view": rb.Sequence(4, obs_steps=1), "fields": [TOP], "reward": lambda s: s.action}, 2),
        ({"reward": seen}, 3),
    ],
)
def test_each_frame_that_is_needed_is_decoded_once(lazy, options, frames):
    sampler = rb.Sampler(lazy, **options)
    with counting_frames() as decoded:
        sampler.read([0, 1, 1, 0])
    assert len(decoded) == frames


def test_calls_that_need_no_frame_decode_none(lazy, tmp_path):
    with counting_frames() as decoded:
        lazy.stats("obs.state"), lazy.episodes.table(), rb.returns(lazy, 0.9)
        part = lazy.subset(where=lambda episode: episode.action[0] > 100)
        rb.save(part, tmp_path), copy.deepcopy(lazy)
    assert decoded == []
    assert number_of(part.read().obs["images"]["top"]).tolist() == ALL[5:].tolist()


def test_frames_are_decoded_with_the_lock_free(lazy, monkeypatch):
    locked, read = [], FrameReader.read
    note = lambda *given: locked.append(store_of(lazy).locked_here) or read(*given)  # noqa: E731
    monkeypatch.setattr(FrameReader, "read", note)
    rb.Sampler(lazy, reward=seen).sample(2), rb.Mix({"a": rb.Sampler(lazy)}).sample(2)
    lazy.read([0]), lazy.episodes[0], next(iter(lazy.episodes)), lazy.episode_of(0)
    assert len(locked) >= 6 and not any(locked)


def test_other_calls_give_the_pixels(lazy, eager, tmp_path):
    def results(buffer, name):
        buffer.annotate("seen", seen)
        online = rb.Buffer(20, like=buffer)
        online.add_episode(buffer.episode_of(6))
        rb.export(buffer, tmp_path / name)
        copies = (online, buffer.subset(indices=[2], capacity=9), rb.load(tmp_path / name))
        means = rb.Batch(mean=buffer.stats(TOP).mean)
        return [*buffer.episodes, *buffer.episodes[1:], means, *(b.read() for b in copies)]

    assert results(lazy, "lazy.npz") == results(eager, "eager.npz")


def test_it_takes_no_steps_and_says_what_does(lazy, eager):
    for buffer in (lazy, copy.deepcopy(lazy), lazy.subset(count=1)):
        with pytest.raises(rb.InputError, match="Mix"):
            buffer.add_episode(eager.episodes[0])
    assert "0.1 MB of frames left in their files" in repr(lazy)


def test_like_must_have_the_frames_as_they_are(dataset, eager):
    assert rb.load(dataset, like=eager, lazy=True).read() == eager.read()
    with pytest.raises(rb.ReplayError, match="image_size="):
        rb.load(dataset, like=eager, lazy=True, image_size=(8, 8))


@pytest.mark.parametrize("view", VIEWS[1:4])
def test_a_mix_with_raw_frames_equals_one_of_eager_buffers(dataset, view):
    online = rb.load(dataset, image_size=(32, 64), episodes=[2])

    def batches(lazy):
        demos = rb.load(dataset, image_size=(32, 64), lazy=lazy)
        samplers = {
            "demos": rb.Sampler(demos, rb.Prioritized(), view, seed=1),
            "rewarded": rb.Sampler(demos, view=view, reward=seen, seed=2),
            "online": rb.Sampler(online, view=view, seed=3),
        }
        mix = rb.Mix(samplers, seed=0)
        return [mix.sample(6), mix.sample(7)]

    assert batches(lazy=True) == batches(lazy=False)


def test_storage_options_keep_the_references(dataset, eager, tmp_path):
    for options in ({"shared": True}, {"directory": tmp_path, "compress": True}):
        buffer = rb.load(dataset, lazy=True, **options)
        assert buffer.read() == copy.deepcopy(buffer).read() == eager.read()
    with pytest.warns(rb.ReplayWarning, match="capacity"):
        assert rb.load(dataset, lazy=True, capacity=4).read() == eager.read()[-4:]


def report(buffers, results):
    results.put([number_of(buffer.read().obs["images"]["top"]).tolist() for buffer in buffers])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_processes_read_the_frames(dataset, tmp_path, method):
    paths = (dataset, footage.flat(tmp_path, "gzip"), footage.table(tmp_path))
    buffers = [rb.load(path, lazy=True, shared=path is dataset) for path in paths]
    before = [buffer.read() for buffer in buffers]  # which opens the files
    context = multiprocessing.get_context(method)
    child = context.Process(target=report, args=(buffers, results := context.Queue()))
    child.start()
    assert results.get(timeout=100) == [ALL.tolist()] * 3
    child.join()
    assert [buffer.read() for buffer in buffers] == before


def test_a_cache_serves_a_later_run_and_says_its_size(dataset, eager, tmp_path, capsys):
    assert rb.load(dataset, cache=tmp_path).read() == eager.read()
    assert "takes 0.1 MB" in capsys.readouterr().err
    with counting_frames() as decoded:
        assert rb.load(dataset, cache=tmp_path, cache_limit=1e9).read() == eager.read()
    assert decoded == [] and "takes 0.1 MB" in capsys.readouterr().err


def test_a_checkpoint_has_references_and_follows_a_dataset_that_moves(dataset, tmp_path):
    def sampler(path):
        buffer = rb.load(path, lazy=True, image_size=(16, 16), episodes=slice(None, None, -1))
        return rb.Sampler(buffer, rb.Prioritized(), fields=["*", "task"], seed=0)

    first, saved = sampler(shutil.copytree(dataset, tmp_path / "old")), tmp_path / "saved"
    first.update_priorities(first.sample(4).id, [1, 2, 3, 4])
    rb.save(first, saved)
    manifest = json.loads((saved / "manifest.json").read_text())
    assert manifest["version"] == 2 and "references to frames" in str(manifest)
    assert sum(part.stat().st_size for part in saved.glob("parts/*")) < len(ALL) * 16 * 16 * 3
    assert rb.load(saved).read() == first.buffer.read()
    expected = first.sample(6)
    second = sampler((tmp_path / "old").rename(tmp_path / "new"))
    rb.restore(second, saved)
    assert second.sample(6) == expected
    with pytest.raises(rb.MissingFileError, match="If the dataset has moved"):
        rb.load(saved)


def test_a_checkpoint_is_refused_where_its_references_would_mean_other_frames(
    dataset, lazy, eager, tmp_path
):
    rb.save(lazy, tmp_path / "lazy"), rb.save(eager, tmp_path / "eager")
    other = shutil.copytree(dataset, tmp_path / "other")
    write_video(other / "videos/top.mp4", ALL[::-1], fps=10, size=footage.SIZE)
    for target, saved, message in [
        (rb.load(other, lazy=True), "lazy", "'videos/top.mp4' has changed"),
        (rb.load(dataset, lazy=True, episodes=[1, 0, 2]), "lazy", "its episodes"),
        (rb.load(dataset, lazy=True, image_size=(8, 8)), "lazy", "shape"),
        (eager, "lazy", "not a lazy buffer"),
        (lazy, "eager", "is a lazy buffer"),
    ]:
        before = target.read()
        with pytest.raises(rb.InputError, match=message):
            rb.restore(target, tmp_path / saved)
        assert target.read() == before


def test_a_pickled_sampler_goes_on_with_the_same_batches(lazy):
    sampler = rb.Sampler(lazy, seed=0)
    data = pickle.dumps(sampler)
    assert pickle.loads(data).sample(4) == sampler.sample(4)
    assert np.prod(footage.SIZE) * 3 * len(ALL) > 2 * len(data)


def test_a_checkpoint_follows_a_file_that_is_renamed(tmp_path):
    path = footage.flat(tmp_path, "plain")
    rb.save(rb.load(path, lazy=True), tmp_path / "saved")
    rb.restore(buffer := rb.load(path.rename(tmp_path / "b.h5"), lazy=True), tmp_path / "saved")
    assert number_of(buffer.read().obs["images"]["top"]).tolist() == ALL.tolist()
