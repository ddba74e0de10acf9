"""A real buffer and its model, written to together, and comparisons of what they give back."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from model.buffer import ModelBuffer
from model.rows import stack
from replaybank import Buffer
from replaybank._nested import named_leaves
from replaybank._store.buffer import buffer_over
from replaybank._store.shared_files import SharedFiles
from replaybank._store.shared_store import SharedStore

GAPS = (0, 1, 3, 100)


def observation(form, recent):
    """From the last three observation numbers; no two observations have the same last one."""
    number = recent[-1]
    if form == "flat":
        return np.array(recent[::-1] if number % 9 == 0 else recent, np.float32)
    frames = np.full((3, 300), 7, np.uint8)
    frames[:, :2] = [divmod(own, 256) for own in recent]
    return {
        "achieved_goal": np.int64(number),
        "desired_goal": np.int64(-1),
        "pair": (np.int16(number), np.array([number % 2 == 0])),
        "wide": np.random.default_rng(number).random(80, np.float32),
        "frames": frames[::-1] if number % 9 == 0 else frames,  # now and then, not a shift
        "channels": np.ascontiguousarray(frames.T),
    }


def value_of(obs):
    """Of one observation or of many."""
    return (obs["achieved_goal"] if isinstance(obs, dict) else obs[..., 0]) % 11


def assert_row(batch, index, expected, ignore=()):
    actual = {
        name: leaf[index]
        for name, leaf in named_leaves(batch)
        if name.partition(".")[0] not in ignore
    }
    wanted = dict(named_leaves(expected))
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        if name.endswith(("reward", "discount")):
            assert np.abs(actual[name] - value).max() < 1e-4, name
        else:
            assert np.array_equal(actual[name], value), name


def assert_steps(batch, steps, names, ignore=()):
    assert batch.size == len(steps)
    if "stream" in names:  # whose names may be of several types
        assert batch.stream.tolist() == [step["stream"] for step in steps]
    rows = [{name: step[name] for name in names if name != "stream"} for step in steps]
    assert_row(batch, ..., stack(rows), (*ignore, "stream"))


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *arguments).result()


def attached_anew(buffer):
    """A second attachment, which sees the first one's changes only as another process would."""
    store = buffer._store
    files = SharedFiles.attach(store._shared.handle())
    twin = SharedStore(store.capacity, None, store.storage, store.limiter.limit, files)
    return buffer_over(twin)


class World:
    def __init__(self, capacity, form, storage=(), limit=None):
        stacks = 3 if form == "flat" else {"frames": 3, "channels": (3, -1)}
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True) if storage else None
        options = {
            "frame_stack": stacks,
            "compress": True,
            "directory": self.folder and self.folder.name,
            "shared": True,
        }
        self.real = Buffer(capacity, rate_limit=limit, **{name: options[name] for name in storage})
        self.writer = attached_anew(self.real) if "shared" in storage else self.real
        self.model = ModelBuffer(capacity)
        self.form = form
        self.has_second_writer = "shared" in storage
        self.numbers = itertools.count(1)
        self.current = {}  # each stream's last three observation numbers

    def next_step(self, stream, event):
        """`event` is how the step ends, or "jump" for one that follows an unreported reset."""
        if event == "jump" or stream not in self.current:
            self.current[stream] = (next(self.numbers),) * 3
        recent = self.current.pop(stream)
        number, following = recent[-1], (*recent[1:], next(self.numbers))
        terminated = event in ("terminated", "both", "terminated unknown")
        truncated = event in ("truncated", "both", "truncated unknown")
        if not (terminated or truncated):
            self.current[stream] = following
        return {
            "obs": observation(self.form, recent),
            "action": np.int64(number),
            "reward": float(number % 7 - 3),
            "next_obs": None if "unknown" in event else observation(self.form, following),
            "terminated": terminated,
            "truncated": truncated,
            "bonus": float(number % 5),
            "cost": np.int16([number, 1]),
        }

    def add(self, stream, event):
        step = self.next_step(stream, event)
        assert self.writer.add(**step, stream=stream) == self.model.add(**step, stream=stream)

    def add_vectors(self, streams, times, as_rollout):
        """`times` has an event for each stream at each time; "skip" leaves it out."""
        grid = [
            [
                None if e == "skip" else self.next_step(s, e)
                for s, e in zip(streams, at, strict=False)
            ]
            for at in times
        ]
        vectors = [stack([self.as_row(step) for step in steps]) for steps in grid]
        for mask in ("where", "next_known"):
            if all(vector[mask].all() for vector in vectors):
                vectors = [{k: v for k, v in vector.items() if k != mask} for vector in vectors]
        if as_rollout:
            ids = self.writer.extend_vector(**stack(vectors), streams=streams)
        else:
            ids = [self.writer.add_vector(**vector, streams=streams) for vector in vectors]
        for steps, found in zip(grid, ids, strict=True):
            pairs = zip(steps, streams, strict=True)
            added = [
                self.model.add(**step, stream=stream) if step else -1 for step, stream in pairs
            ]
            assert found.tolist() == [i for i in added if as_rollout or i >= 0]

    def as_row(self, step):
        """A step, or None, with its masks, and with nonsense in what they leave out."""
        row = step or {**World(1, self.form).next_step(0, "go"), "reward": np.nan}
        known = row["next_obs"] is not None
        next_obs = row["next_obs"] if known else observation(self.form, (9999,) * 3)
        return {**row, "next_obs": next_obs, "where": step is not None, "next_known": known}

    def extend(self, stream, events):
        steps = [self.next_step(stream, event) for event in events]
        ids = self.writer.extend(**stack(steps), stream=stream)
        assert ids.tolist() == [self.model.add(**step, stream=stream) for step in steps]

    def update(self, ids, field, values):
        pairs = [
            (self.model.steps[i], value) for i, value in zip(ids, values, strict=True) if i >= 0
        ]
        held = [(step, value) for step, value in pairs if self.model.holds(step)]
        for step, value in held:
            step[field] = value
        assert self.writer.update(ids, **{field: values}) == len(held)

    @contextmanager
    def annotation(self, wanted):
        if wanted and self.model.held:
            self.real.annotate("note", lambda steps: steps.action[:, None] * [2, 3])
            for step in self.model.held:
                step["note"] = step["action"] * np.array([2, 3])
            self.model.annotated = ("note",)
        yield
        self.real.annotate("note", None)
        self.model.annotated = ()

    def replace_real(self, copy):
        shared = self.writer is not self.real
        self.real, self.writer = copy, attached_anew(copy) if shared else copy
        self.has_second_writer = True  # its steps were restored, and not added by this thread

    def interlude(self, stream, action):
        """A second writer acts, in another thread."""
        self.has_second_writer = True
        if action in ("cut", "clear"):
            for buffer in (self.writer, self.model):
                in_another_thread(getattr(buffer, action))
        elif action:
            in_another_thread(self.extend, stream, action)

    def check(self):
        held = self.model.held
        assert len(self.real) == len(held)
        assert self.real.ids.tolist() == [step["id"] for step in held]
        if held:
            names = [name for name in held[0] if name != "note"]
            assert_steps(self.real.read(fields=names), held, names)
            later = [[self.model.ahead(step, k)["id"] for k in GAPS] for step in held]
            assert self.real.ahead(self.real.ids[:, None], GAPS).tolist() == later
        whole = [[step["id"] for step in episode] for episode in self.model.whole_episodes()]
        assert len(self.real.episodes) == len(whole)
        assert [episode.id.tolist() for episode in self.real.episodes] == whole
