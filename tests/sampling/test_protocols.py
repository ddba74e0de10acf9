"""A new selector or view is one short class, and then works with everything else.

The classes are those of docs/contributing.md, run from the page itself.
"""

import dataclasses
import pickle
import re
import sys
from types import ModuleType

import numpy as np
import pytest
from helpers import ROOT, add_episode, add_goal_episode, assert_drawn_as, buffer_of, sparse_reward

import replaybank as rb

added = sys.modules["added_by_the_docs"] = ModuleType("added_by_the_docs")
PAGE = (ROOT / "docs/contributing.md").read_text("utf-8")
for block in re.findall(r"```python\n(.*?)```", PAGE, re.S):
    exec(block, vars(added))


def rewarded(*rewards, capacity=8):
    buffer = rb.Buffer(capacity)
    add_episode(buffer, 0, len(rewards), rewards=rewards)
    return buffer


def test_a_new_selector_gives_masses_to_steps_as_they_come_and_go():
    buffer = rewarded(1, 0, -3, 2, capacity=5)
    sampler = rb.Sampler(buffer, added.ByReward(power=2), seed=0)
    assert_drawn_as(sampler.sample(4000).id, {0: 1, 2: 9, 3: 4})
    add_episode(buffer, 100, 2, rewards=[4, 1])
    assert sampler.update_priorities([2], [1e6]) == 1  # which only Prioritized takes
    batch = sampler.sample(4000)
    assert_drawn_as(batch.id, {2: 9, 3: 4, 4: 16, 5: 1})
    assert "weight" not in batch
    with pytest.raises(rb.InputError, match="cannot be ByReward"):
        sampler.epoch(2)


def test_which_steps_and_how_likely_are_independent():
    @dataclasses.dataclass(frozen=True)
    class EarlyByReward(added.ByReward):
        def _filter(self, rule):
            return dataclasses.replace(rule, within=2)

    sampler = rb.Sampler(rewarded(1, 3, 100), EarlyByReward(), seed=0)
    assert_drawn_as(sampler.sample(2000).id, {0: 1, 1: 3})


def test_a_new_view_serves_only_what_its_rule_admits():
    sampler = rb.Sampler(buffer_of(4, 2, 3), view=added.Pair(gap=2), seed=0)
    batch = sampler.sample(200)
    assert set(batch.obs[:, 0]) == {0, 1, 200} and (batch.obs[:, 1] == batch.obs[:, 0] + 2).all()
    with pytest.raises(rb.NothingToSampleError, match="needs an episode of more than 2 steps"):
        rb.Sampler(buffer_of(2), view=added.Pair(gap=2)).sample(1)


@pytest.mark.parametrize("reward", [7.0, "bonus", lambda steps: 0 * steps.reward + 7])
def test_a_new_view_takes_every_kind_of_reward(reward):
    buffer = buffer_of(4)
    buffer.annotate("bonus", np.full(4, 7))
    assert rb.Sampler(buffer, view=added.Pair(), reward=reward).read([1]).reward.tolist() == [
        [7, 7]
    ]


def test_a_new_view_takes_hindsight():
    add_goal_episode(buffer := rb.Buffer(4), 0, 4)
    hindsight = rb.Hindsight(sparse_reward, strategy="final", goals=1e9)
    batch = rb.Sampler(buffer, view=added.Pair(3), hindsight=hindsight, seed=0).sample(1)
    assert batch.obs["desired_goal"].tolist() == [[[4], [4]]] and batch.reward.tolist() == [[-1, 0]]


def test_both_are_mixed_saved_and_pickled_with_no_further_code(tmp_path):
    def build(buffer, gap=1):
        samplers = {
            "new": rb.Sampler(buffer, added.ByReward(), added.Pair(gap)),
            "old": rb.Sampler(buffer, rb.Prioritized(), added.Pair(gap)),
        }
        return rb.Mix(samplers, seed=0)

    mix = build(rewarded(1, 2, 3, 4, 5))
    mix.sample(3)
    rb.save(mix, tmp_path)
    rb.restore(restored := build(rb.Buffer(8)), tmp_path)
    copied = pickle.loads(pickle.dumps(mix))
    assert mix.sample(50) == restored.sample(50) == copied.sample(50)
    with pytest.raises(rb.InputError, match=r"view\.gap is 1 in the checkpoint, but 2"):
        rb.restore(build(rb.Buffer(8), gap=2), tmp_path)
