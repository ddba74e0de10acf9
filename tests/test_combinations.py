"""The table "What works together" of docs/concepts.md, run. Ray's column is in on_ray/."""

import itertools
import random
import sys
import warnings

import numpy as np
import pytest

import replaybank as rb

STEPS, LENGTH = 40, 10


def steps():
    """Four episodes, every second one terminated, with stacks of two frames that show the time."""
    t = np.arange(STEPS)
    at, last = t + t // LENGTH * 5, t % LENGTH == LENGTH - 1

    def obs(at):
        image = (at[:, None, None, None] + np.arange(2)[:, None, None]) * np.ones((32, 32))
        return {"image": image.astype(np.uint8), "achieved_goal": at, "desired_goal": 0 * at}

    ends = {"terminated": last & (t // LENGTH % 2 == 0), "truncated": last & (t // LENGTH % 2 == 1)}
    return {
        "obs": obs(at),
        "action": t,
        "reward": t,
        "next_obs": obs(at + 1),
        **ends,
        "cost": t + 1,
    }


STORAGE = {
    "frame_stack": {"frame_stack": {"image": (2, 0)}},
    "compress": {"compress": True},
    "directory": {"directory": "scratch"},
    "shared": {"shared": True},
    "lazy": {"lazy": True},
}
SELECTORS = [
    *(rb.Uniform(), rb.Prioritized(), rb.Weighted("cost")),
    *(rb.Initial(3), rb.Recent(25), rb.Earliest(25)),
]
FILTERS = [None, {"task": "a"}, rb.Has("task"), rb.Initial(2), rb.Recent(30), rb.Earliest(30)]
VIEWS = [
    rb.Transition(3, 0.5, True, True, chunk=True, fold=["cost"], next_fields=["cost"]),
    rb.Transition(3, 0.5, timeouts="terminate"),
    *(rb.Sequence(3, 1, "edge"), rb.Episode(), rb.Timesteps(3), rb.Timesteps(3, True)),
]
HINDSIGHT = [None, rb.Hindsight(lambda achieved, desired, info: achieved - desired)]
DRAWS = {
    "sample": lambda source: source.sample(4),
    "distinct": lambda source: source.sample(2, replace=False),
    "epoch": lambda source: next(source.epoch(4, number=0)),
}
CHOICES = list(itertools.product(SELECTORS, FILTERS, VIEWS, HINDSIGHT, DRAWS))


def is_refused(select, where, view, hindsight, draw):
    return (
        (draw != "sample" and isinstance(select, rb.Prioritized | rb.Weighted))
        or (hindsight is not None and isinstance(view, rb.Timesteps))
        or (getattr(view, "across_episodes", False) and where in FILTERS[1:3])
    )


def loaded(**options):
    buffer = rb.load("steps.hdf5", **options)
    buffer.label(buffer.episodes.table().first_id, task=["a", "a", "a", "b"])
    return buffer


def sampler(buffer, select, where, view, hindsight):
    return rb.Sampler(buffer, select, view, where=where, hindsight=hindsight, seed=0)


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rb.export(rb.load(steps()), "steps.hdf5")
    warnings.filterwarnings("ignore", ".*where=Initial")  # Prioritized with Episode


def test_only_what_the_manual_lists_is_refused():
    buffer = loaded()
    for choice in CHOICES[::5]:
        *settings, draw = choice
        if is_refused(*choice):
            with pytest.raises(rb.InputError):
                DRAWS[draw](sampler(buffer, *settings))
        else:
            assert DRAWS[draw](sampler(buffer, *settings)).size > 0


@pytest.mark.parametrize("storage", STORAGE)
def test_storage_changes_no_batch_alone_or_mixed_or_restored(storage):
    if storage == "shared" and sys.platform != "linux":
        pytest.skip("shared=True needs Linux")
    plain, stored, restored = loaded(), loaded(**STORAGE[storage]), loaded(**STORAGE[storage])
    allowed = [choice for choice in CHOICES if not is_refused(*choice)]
    for *settings, draw in random.Random(storage).sample(allowed, 6):
        assert DRAWS[draw](sampler(stored, *settings)) == DRAWS[draw](sampler(plain, *settings))

        expected, saved, resumed = (
            rb.Mix({"a": sampler(buffer, *settings), "b": sampler(plain, *settings)}, seed=0)
            for buffer in (loaded(), stored, restored)
        )
        assert saved.sample(3) == expected.sample(3)
        batch = DRAWS[draw](expected)
        rb.save(saved, "checkpoint")
        rb.restore(resumed, "checkpoint")
        assert DRAWS[draw](resumed) == batch
