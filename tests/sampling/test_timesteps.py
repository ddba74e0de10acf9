"""Timesteps, against a list of each stream's observations that is kept beside the buffer."""

import copy
import itertools
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
from formats.footage import counting_frames, lerobot

import replaybank as rb

FIELDS = ("obs", "action", "reward", "is_first", "is_last", "is_terminal", "obs_known")
FIELDS += ("latent", "t", "mask", "step_id")
ZEROS = {**dict.fromkeys(FIELDS, 0), "step_id": -1}


class Diary:
    """Writes steps to a buffer, and notes each stream's elements as they come to exist."""

    def __init__(self, buffer):
        self.buffer, self.streams, self.newest = buffer, {}, {}
        self.numbers = itertools.count(1)

    def step(self, stream, end=None, known=True):
        fresh = {**ZEROS, "obs": next(self.numbers), "is_first": 1, "obs_known": 1, "mask": 1}
        here = self.newest.pop(stream, fresh)
        action, reward, obs, latent = itertools.islice(self.numbers, 4)
        flags = (end == "terminated", end == "truncated")
        step = (here["obs"], action, reward, obs if known else None, *flags)
        step_id = self.buffer.add(*step, stream=stream, latent=latent)
        self.streams.setdefault(stream, []).append({**here, "latent": latent, "step_id": step_id})
        self.newest[stream] = {
            **ZEROS,
            **{"obs": obs if known else here["obs"], "action": action, "reward": reward},
            **{"t": here["t"] + 1, "obs_known": known, "is_terminal": flags[0], "mask": 1},
        }
        if end:
            self.close(stream)

    def close(self, stream):
        if stream in self.newest:
            self.streams[stream].append({**self.newest.pop(stream), "is_last": 1})

    def play(self, rng, steps, streams=(0, "b", 7)):
        for _ in range(steps):
            stream, chance = streams[rng.integers(len(streams))], rng.random()
            if chance < 0.05:
                self.buffer.cut(stream)
                self.close(stream)
            elif chance < 0.3:
                self.step(stream, rng.choice(["terminated", "truncated"]), rng.random() < 0.7)
            else:
                self.step(stream)

    def rows(self, view):
        """By the id of each step that can be drawn."""
        held, rows = set(self.buffer.ids.tolist()), {}
        for elements in self.streams.values():
            for at, element in enumerate(elements):
                if element["step_id"] in held and (
                    element["is_first"] or elements[at - 1]["step_id"] in held
                ):
                    row = elements[at : at + view.length]
                    ends = [place + 1 for place, each in enumerate(row) if each["is_last"]]
                    row = row[: ends[0]] if ends and not view.across_episodes else row
                    filler = {**row[-1], "mask": 0, "step_id": -1} if view.pad == "edge" else ZEROS
                    if view.pad or len(row) == view.length:
                        rows[element["step_id"]] = row + [filler] * (view.length - len(row))
        return rows


def assert_rows(sampler, rows):
    assert sampler.ids.tolist() == sorted(rows)
    if rows:
        for batch in (sampler.read(list(rows)), sampler.sample(5)):
            for name in FIELDS:
                expected = [[element[name] for element in rows[id]] for id in batch.id.tolist()]
                assert batch[name].tolist() == expected, name


def episodes_of(*lengths, capacity=None, **options):
    """Terminated episodes whose observations are 100 * episode + t."""
    buffer = rb.Buffer(capacity or sum(lengths), **options)
    for episode, length in enumerate(lengths):
        obs, ends = 100.0 * episode + np.arange(length + 1), np.arange(length) == length - 1
        buffer.extend(obs[:-1], obs[:-1] + 0.5, obs[1:], obs[1:], ends, ends & False)
    return buffer


VIEWS = [
    rb.Timesteps(length, across, pad)
    for length in (1, 2, 4, 7)
    for across in (False, True)
    for pad in (None, "zeros", "edge")
]


@pytest.mark.parametrize("capacity", [1, 3, 11, 30])
def test_rows_and_eligible_steps_follow_the_streams(capacity):
    rng, diary = np.random.default_rng(capacity), Diary(rb.Buffer(capacity))
    selectors = itertools.cycle([rb.Uniform(), rb.Prioritized(), rb.Uniform(), rb.Recent(99)])
    samplers = [rb.Sampler(diary.buffer, next(selectors), v, fields=["*", "t"]) for v in VIEWS]
    for turn in range(60):
        diary.play(rng, rng.choice([1, 1, 1, 2, 5, 40], p=[0.25, 0.25, 0.2, 0.15, 0.1, 0.05]))
        for sampler in samplers[turn % 2 :: 2]:
            assert_rows(sampler, diary.rows(sampler.view))


def test_many_streams_that_come_and_go():
    rng, diary = np.random.default_rng(0), Diary(rb.Buffer(150))
    sampler = rb.Sampler(diary.buffer, view=rb.Timesteps(4, True), fields=["*", "t"])
    for turn in range(100):
        diary.play(rng, 15, [f"visitor {turn + rng.integers(4)}", 5000 + turn, turn % 40])
        assert_rows(sampler, diary.rows(sampler.view))


def test_an_assigned_view_has_its_own_eligible_steps():
    rng, diary = np.random.default_rng(0), Diary(rb.Buffer(25))
    sampler = rb.Sampler(diary.buffer, rb.Prioritized(), VIEWS[0], fields=["*", "t"])
    for view in rng.permutation(VIEWS):
        sampler.view = view
        for _ in range(3):
            diary.play(rng, 4)
            assert_rows(sampler, diary.rows(view))


def test_an_episode_of_three_steps_is_four_elements():
    row = rb.Sampler(episodes_of(3), view=rb.Timesteps(5, pad="zeros")).read([0])
    assert set(row.keys()) == {*FIELDS, "id"} - {"latent", "t"}
    assert row.obs.tolist() == [[0, 1, 2, 3, 0]]
    assert row.action.tolist() == [[0, 0.5, 1.5, 2.5, 0]]
    assert row.reward.tolist() == [[0, 1, 2, 3, 0]]
    assert row.step_id.tolist() == [[0, 1, 2, -1, -1]]
    assert row.is_terminal.tolist() == [[False, False, False, True, False]]
    assert row.mask.dtype == row.is_first.dtype == bool


def test_a_step_whose_predecessor_was_evicted_has_no_row():
    sampler = rb.Sampler(episodes_of(6, capacity=4), view=rb.Timesteps(2))
    assert sampler.ids.tolist() == [3, 4, 5]
    with pytest.raises(rb.InputError, match="predecessor is still held"):
        sampler.read([2])


def test_a_step_whose_stream_is_too_short_has_no_row():
    sampler = rb.Sampler(episodes_of(2, 2), view=rb.Timesteps(5, across_episodes=True))
    assert sampler.read([1]).obs.tolist() == [[1, 2, 100, 101, 102]]
    with pytest.raises(rb.InputError, match="5 elements of its stream"):
        sampler.read([2])


def test_rows_are_dreamers():
    """DreamerV3's driver stores each observation with the reward that came with it and the action
    chosen there, which is zeroed at a last one. Its replay cuts every window of a worker's records,
    and its agent shifts the actions by one.
    """
    rng, buffer, length = np.random.default_rng(0), rb.Buffer(1000), 6
    records, ids = ([], [], []), {}
    for number in range(1, 300):
        kept = records[worker := number % 3]
        first = not kept or kept[-1]["is_last"]
        last = not first and rng.random() < 0.25
        record = {
            **{"obs": number, "reward": 0 if first else number + 0.5},
            **{"is_first": first, "is_last": last, "is_terminal": last and rng.random() < 0.5},
            "chosen": 0 if last else -number,
            "action": kept[-1]["chosen"] if kept else 0,
        }
        if not first:
            step = (kept[-1]["obs"], kept[-1]["chosen"], record["reward"], number)
            ends = (record["is_terminal"], last and not record["is_terminal"])
            ids[worker, len(kept) - 1] = buffer.add(*step, *ends, stream=worker)
        kept.append(record)
    windows = {}
    for (worker, at), step_id in ids.items():
        window = records[worker][at : at + length]
        # Ours have a running episode's newest observation once its step has been added.
        if len(window) == length and (window[-1]["is_last"] or (worker, at + length - 1) in ids):
            windows[step_id] = window
    sampler = rb.Sampler(buffer, view=rb.Timesteps(length, across_episodes=True))
    assert sampler.ids.tolist() == sorted(windows) and len(windows) > 200
    batch = sampler.read(list(windows))
    for name in ("obs", "action", "reward", "is_first", "is_last", "is_terminal"):
        assert batch[name].tolist() == [[r[name] for r in window] for window in windows.values()]


def test_rows_across_episodes_show_ends_as_often_as_they_occur():
    lengths = np.random.default_rng(0).integers(10, 200, 400)
    buffer, share = episodes_of(*lengths.tolist()), len(lengths) / (lengths + 1).sum()

    def seen(across):
        sampler = rb.Sampler(buffer, view=rb.Timesteps(64, across), fields=[], seed=0)
        return sampler.sample(40_000).is_terminal.mean()

    assert seen(True) == pytest.approx(share, rel=0.03)
    assert seen(False) < share / 10


def test_latents_are_written_back_through_step_id():
    diary = Diary(rb.Buffer(40))
    diary.play(np.random.default_rng(1), 60)
    before = diary.buffer.read()
    sampler = rb.Sampler(diary.buffer, view=rb.Timesteps(6, True, "edge"))
    batch = sampler.read(sampler.ids[-12::3])
    assert batch.is_last.any() and not batch.mask.all()
    assert diary.buffer.update(batch.step_id, latent=-batch.obs) == (batch.step_id >= 0).sum()
    written = np.isin(before.id, batch.step_id)
    assert (diary.buffer.read().latent == np.where(written, -before.obs, before.latent)).all()


@pytest.mark.parametrize("view", [rb.Timesteps(5, True), rb.Timesteps(3), VIEWS[-1]])
def test_rows_are_the_same_after_a_restore_or_a_pickle(view, tmp_path):
    rng, diary = np.random.default_rng(2), Diary(rb.Buffer(30))
    sampler = rb.Sampler(diary.buffer, view=view, fields=["*", "t"], seed=0)
    diary.play(rng, 70)
    rb.save(sampler, tmp_path)
    assert '"version":1' in (tmp_path / "manifest.json").read_text()
    saved, expected = copy.deepcopy((diary.streams, diary.newest)), sampler.sample(8)
    assert_rows(pickle.loads(pickle.dumps(sampler)), diary.rows(view))
    diary.play(rng, 17)
    assert_rows(sampler, diary.rows(view))
    rb.restore(sampler, tmp_path)
    diary.streams, diary.newest = saved
    assert (sampler.sample(8).obs == expected.obs).all()
    for _ in range(10):
        assert_rows(sampler, diary.rows(view))
        diary.play(rng, 3)


def test_a_subset_keeps_each_streams_episodes_in_order():
    diary = Diary(rb.Buffer(100))
    diary.play(np.random.default_rng(3), 80)
    diary.buffer.cut()
    rows = []
    for buffer in (diary.buffer, diary.buffer.subset()):
        sampler = rb.Sampler(buffer, view=rb.Timesteps(9, across_episodes=True))
        rows.append(sorted(sampler.read(sampler.ids).obs.tolist()))
    assert rows[0] == rows[1] and len(rows[0]) > 40


def test_added_episodes_follow_one_another():
    source, buffer = episodes_of(1, 2), episodes_of(1, capacity=9)
    for position in (1, 0):
        buffer.add_episode(source.episodes[position])
    batch = rb.Sampler(buffer, view=rb.Timesteps(5, True, "zeros")).read([0, 1])
    assert batch.obs.tolist() == [[0, 1, 0, 0, 0], [100, 101, 102, 0, 1]]


def test_clearing_parts_a_stream():
    diary = Diary(rb.Buffer(20))
    sampler = rb.Sampler(diary.buffer, view=rb.Timesteps(4, True), fields=["*", "t"])
    for seed in range(5):
        diary.play(np.random.default_rng(seed), 15)
        assert_rows(sampler, diary.rows(sampler.view))
        diary.buffer.clear()
        diary.streams, diary.newest = {}, {}


def add_ended(buffer, obs):
    buffer.add(obs, 0, 0.0, obs + 1, True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="shared buffers need Linux")
def test_processes_with_one_stream_name_are_not_joined():
    buffer = rb.Buffer(10, shared=True)
    sampler = rb.Sampler(buffer, view=rb.Timesteps(4, True, "zeros"))
    add_ended(buffer, 10)
    other = multiprocessing.get_context("fork").Process(target=add_ended, args=(buffer, 20))
    other.start()
    other.join()
    add_ended(buffer, 30)
    assert sampler.read([0, 1]).obs.tolist() == [[10, 11, 30, 31], [20, 21, 0, 0]]


@pytest.mark.parametrize("options", [{}, {"frame_stack": {"image": 2}, "compress": True}])
def test_nested_and_stacked_observations(options):
    def obs(t):
        return {"image": np.uint8([np.full((20, 20), t + k) for k in (0, 1)]), "pair": (t, -t)}

    buffer = rb.Buffer(10, **options)
    for t in (1, 2, 5, 6):
        buffer.add(obs(t), {"push": t, "turn": 0}, 0.0, obs(t + 1), t % 4 == 2, False)
    view = rb.Timesteps(6, True, "edge")
    batch = rb.Sampler(buffer, view=view).read([1])
    assert batch.obs["image"][0, :, 1, 3, 3].tolist() == [3, 4, 6, 7, 8, 8]
    part = rb.Sampler(buffer, view=view, fields=["obs.pair.1", "action.push"]).read([1])
    assert part.obs["pair"][1].tolist() == [[-2, -3, -5, -6, -7, -7]]
    assert part.action["push"].tolist() == [[1, 2, 0, 5, 6, 6]] and "reward" not in part


def test_lazy_frames_are_decoded_only_for_the_elements(tmp_path):
    dataset, top = lerobot(tmp_path), ["obs.images.top"]
    lazy, eager = rb.load(dataset, lazy=True), rb.load(dataset)
    with counting_frames() as decoded:
        rb.Sampler(lazy, view=rb.Timesteps(2), fields=top).read([1, 2])
    assert len(decoded) == 3
    for pad, reward in itertools.product(["zeros", "edge"], [None, lambda steps: steps.action]):
        view = rb.Timesteps(7, True, pad)
        one, other = (rb.Sampler(b, view=view, reward=reward).read(b.ids) for b in (lazy, eager))
        assert one == other and one.is_last.any() and not one.mask.all()


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (7, [7, 7, 0, 7]),
        ("bonus", [1, 2, 0, 3]),
        (lambda steps: -steps.next_obs, [-1, -2, 0, -101]),
    ],
)
@pytest.mark.parametrize("pad", ["zeros", "edge"])
def test_a_replaced_reward_is_that_of_the_step_before(reward, expected, pad):
    buffer = episodes_of(2, 1)
    buffer.annotate("bonus", [1.0, 2.0, 3.0])
    batch = rb.Sampler(buffer, view=rb.Timesteps(5, True, pad), reward=reward).read([1])
    assert batch.reward.tolist() == [[*expected, expected[-1] * (pad == "edge")]]
    assert batch.bonus[0, :4].tolist() == [2, 0, 3, 0]
    assert batch.action[0, :4].tolist() == [0.5, 1.5, 0, 100.5]


def test_a_reward_function_is_not_needed_at_an_episodes_start():
    sampler = rb.Sampler(episodes_of(2), view=rb.Timesteps(1), reward=lambda steps: steps.obs + 5)
    assert sampler.read([0]).reward.tolist() == [[0]]
    assert sampler.read([0, 1]).reward.tolist() == [[0], [5]]


def test_labels_have_an_entry_an_element_only_across_episodes():
    buffer = episodes_of(1, 1)
    buffer.label([0, 1], task=["push", "lift"])
    within, across = (
        rb.Sampler(buffer, view=rb.Timesteps(5, spans, "zeros"), fields=["task", "episode"])
        for spans in (False, True)
    )
    assert within.read([0]).task.tolist() == ["push"]
    assert across.read([0]).task.tolist() == [["push", "push", "lift", "lift", ""]]
    assert across.read([0]).episode.tolist() == [[0, 0, 1, 1, 0]]
    filtered = rb.Sampler(buffer, view=rb.Timesteps(2), where={"task": "lift"})
    assert filtered.sample(1).obs.tolist() == [[100, 101]]


def test_a_mix_writes_back_to_each_source():
    buffers = {"a": episodes_of(2, 3), "b": episodes_of(4, 1)}
    for buffer in buffers.values():
        buffer.annotate("latent", np.full(5, -1.0))
    view, double = rb.Timesteps(4, across_episodes=True), {"obs": lambda obs: 2 * obs}
    sources = {name: rb.Sampler(b, view=view, transform=double) for name, b in buffers.items()}
    mix = rb.Mix(sources, seed=0)
    batch = mix.sample(64)
    assert ((batch.step_id == -1) == batch.is_last).all()
    mix.update(batch.step_id, latent=batch.obs)
    for buffer in buffers.values():
        assert (buffer.read().latent == 2 * buffer.read().obs).all()


def test_a_mix_refuses_sequences_beside_timesteps():
    views = {"a": rb.Timesteps(2), "b": rb.Sequence(2)}
    with pytest.raises(rb.InputError, match="differ in view"):
        rb.Mix({name: rb.Sampler(episodes_of(3), view=view) for name, view in views.items()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["next_obs"]}, "next element's obs"),
        ({"fields": ["terminated"]}, "is_terminal"),
        ({"fields": ["*"]}, "write over the stored field 'is_first'"),
        ({"fields": ["obs"], "where": {"split": 1}}, "episodes that where= excludes"),
        ({"hindsight": rb.Hindsight(reward=lambda achieved, desired: 0)}, "add_hindsight"),
    ],
)
def test_what_cannot_combine_is_refused(options, message):
    buffer = episodes_of(3)
    buffer.annotate("is_first", np.ones(3))
    buffer.label(0, split=1)
    view = rb.Timesteps(2, across_episodes=True)
    assert rb.Sampler(buffer, view=view, fields=["obs"]).sample(1).obs.shape == (1, 2)
    with pytest.raises(rb.InputError, match=message):
        rb.Sampler(buffer, view=view, **options)


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (2, "yes"), (2, False, "wrap")])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(rb.ReplayError):
        rb.Timesteps(*arguments)
