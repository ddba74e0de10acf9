"""What the state machine can choose from."""

from hypothesis import strategies as st

from replaybank import (
    Earliest,
    Episode,
    Has,
    Hindsight,
    Initial,
    Prioritized,
    Recent,
    Sequence,
    Transition,
    Uniform,
    Weighted,
)

SIDES = st.sampled_from([0, 0, 1])
STREAMS = st.sampled_from([0, 0, 1, 5000, "agent"])
_KNOWN = ["go"] * 8 + ["terminated", "truncated", "both", "jump"]
KNOWN_EVENTS = st.sampled_from(_KNOWN)
EVENTS = st.sampled_from([*_KNOWN, "terminated unknown", "truncated unknown"])
# What a second writer does: it extends a stream, cuts it, or clears the buffer.
INTERLUDES = st.tuples(
    STREAMS, st.sampled_from(["cut", "clear"]) | st.lists(KNOWN_EVENTS, max_size=4)
)
ERRORS = st.sampled_from([0.0, 0.25, -1.0, 3.0, -7.0])

_FLAGS = {name: st.booleans() for name in ("next_action", "one_step", "require_next")}
VIEWS = st.one_of(
    st.builds(Transition, **_FLAGS),
    st.builds(Transition, n_step=st.integers(1, 4), gamma=st.sampled_from([0, 0.5, 1]), **_FLAGS),
    st.builds(
        Sequence,
        length=st.integers(1, 4),
        burn_in=st.integers(0, 3),
        pad=st.sampled_from([None, "zeros", "edge"]),
        stride=st.sampled_from([1, 1, 2, 3]),
        obs_steps=st.sampled_from([None, None, 1]),
    ),
    st.just(Episode()),
)
PRIORITIZED = st.builds(
    Prioritized,
    alpha=st.sampled_from([0.5, 1.0]),
    epsilon=st.sampled_from([0.0, 0.5]),
    weights=st.sampled_from(["batch", "buffer"]),
    initial=st.sampled_from([None, None, "action"]),
)
_BY_TIME = st.one_of(
    st.builds(Initial, st.integers(1, 3)),
    st.builds(Recent, st.integers(1, 10)) | st.builds(Earliest, st.integers(1, 30)),
)
SELECTORS = st.one_of(
    st.just(Uniform()),
    PRIORITIZED,
    _BY_TIME,
    st.builds(Weighted, st.sampled_from(["action", "score", "mark"])),
)
ANY_SELECTORS = st.one_of(SELECTORS, SELECTORS, st.just(Weighted("bonus")))  # which can be negative
_BY_VALUE = [
    *map(Has, ("task", "context", "mark")),
    {"task": ["lift"]},
    {"task": ["push", "poussez ✓" * 3], "score": [0, 1, 2]},
    {"score": [1, 2]},
    {"bonus": [0, 1, 3, 0.25]},
    {"mark": [1, 2]},
]
FILTERS = st.just([]) | st.lists(_BY_TIME | st.sampled_from(_BY_VALUE), max_size=2)


def with_bonus(steps):
    return steps.reward + steps.bonus


def goal_reward(achieved, desired, info):
    return (achieved - desired) % 5 - info["bonus"]


def goal_reached(achieved, desired, info):
    return (achieved - desired) % 4 == 0


REWARDS = st.sampled_from([None, None, 2.0, "bonus", with_bonus])
HINDSIGHTS = st.none() | st.builds(
    Hindsight,
    st.just(goal_reward),
    strategy=st.sampled_from(["future", "final", "episode", "random"]),
    goals=st.just(3),
    terminated=st.sampled_from([None, goal_reached]),
)
