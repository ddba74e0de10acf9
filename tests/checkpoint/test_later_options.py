"""An option that a later release adds must not keep an older checkpoint or pickle from opening."""

import dataclasses
import pickle
import subprocess
import sys

import pytest
from helpers import add_goal_episode, sparse_reward

import replaybank as rb
from replaybank._moved import MOVED

PARTS = {
    "select": (rb.Prioritized, ()),
    "view": (rb.Transition, ()),
    "hindsight": (rb.Hindsight, (sparse_reward,)),
}


def with_option(kind, default):
    """The class as a later release might have it."""
    return dataclasses.make_dataclass(
        kind.__name__, [("later", object, default)], bases=(kind,), frozen=True
    )


def sampler_with(role, part):
    add_goal_episode(buffer := rb.Buffer(5), 0, 5)
    return rb.Sampler(buffer, **{role: part}, seed=0)


@pytest.mark.parametrize("role", PARTS)
@pytest.mark.parametrize(("default", "other"), [(0.0, 1.0), ("a", "b"), ((), ("c",)), (None, 1)])
def test_a_setting_that_the_checkpoint_lacks_counts_as_its_default(tmp_path, role, default, other):
    kind, arguments = PARTS[role]
    later = with_option(kind, default)
    rb.save(old := sampler_with(role, kind(*arguments)), tmp_path)
    rb.restore(new := sampler_with(role, later(*arguments)), tmp_path)
    assert new.sample(9) == old.sample(9)

    changed = sampler_with(role, later(*arguments, later=other))
    with pytest.raises(rb.InputError, match=f"{role}.later is"):
        rb.restore(changed, tmp_path)
    rb.save(changed, tmp_path)
    rb.restore(changed, tmp_path)
    with pytest.raises(rb.InputError, match=f"{role}.later is"):
        rb.restore(old, tmp_path)


def test_every_option_of_a_pickled_setting_has_a_plain_default_or_is_as_old_as_its_class():
    """Unpickling runs no constructor, so a new option has only its class attribute to go by."""
    kinds = [kind for kind in vars(rb).values() if dataclasses.is_dataclass(kind)]
    lacking = {
        f"{kind.__name__}.{field.name}"
        for kind in kinds
        for field in dataclasses.fields(kind)
        if not hasattr(kind, field.name)
    }
    assert lacking == {
        *("Earliest.steps", "Recent.steps", "Sequence.length", "Hindsight.reward"),
        *("RateLimit.samples_per_step", "Stats.mean", "Stats.std", "Stats.min", "Stats.max"),
        *("Has.name", "Weighted.name", "Timesteps.length"),
    }


RELEASED_PATHS = """
    _store.buffer.Buffer _sampling.sampler.Sampler _sampling.mix.Mix _checkpoint.checkpoint.save
    _checkpoint.checkpoint.restore _formats.load.load _formats.writers.export.export _recipes.sqil
    _recipes.dqfd _targets.returns _targets.advantages _recording.record.record
    _sampling.hindsight_copies.add_hindsight
"""


@pytest.mark.parametrize("path", RELEASED_PATHS.split())
def test_a_function_or_class_pickled_by_its_released_name_resolves(path):
    module, _, name = f"replaybank.{path}".rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(rb, name)


def test_a_moved_name_resolves_in_a_process_that_has_not_imported_the_package():
    module, _, name = f"replaybank.{next(iter(MOVED))}".rpartition(".")
    code = f"import pickle; print(pickle.loads(b'c{module}\\n{name}\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == name
