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
    Timesteps,
    Transition,
    Uniform,
    Weighted,
)

SIDES = st.sampled_from([0, 0, 1])
STREAMS = st.sampled_from([0, 0, 1, 5000, "agent"])
_KNOWN = ["go"] * 8 + ["terminated", "truncated", "both", "jump"]
KNOWN_EVENTS = st.sampled_from(_KNOWN)
EVENTS = st.sampled_from([*_KNOWN, "terminated unknown", "truncated unknown"])
# By time and stream, for vector steps.
VECTOR_EVENTS = st.lists(
    st.tuples(*[EVENTS | st.sampled_from(["go", "go", "skip"])] * 3), min_size=1, max_size=4
)
# What a second writer does: it extends a stream, cuts it, or clears the buffer.
INTERLUDES = st.tuples(
    STREAMS, st.sampled_from(["cut", "clear"]) | st.lists(KNOWN_EVENTS, max_size=4)
)
ERRORS = st.sampled_from([0.0, 0.25, -1.0, 3.0, -7.0])

_FLAGS = {name: st.booleans() for name in ("next_action", "one_step", "require_next")}
_NAMES = st.sampled_from([(), (), ("cost",), ("bonus", "cost")])
_OPTIONS = {
    **_FLAGS,
    "chunk": st.booleans(),
    "next_fields": _NAMES,
    "timeouts": st.sampled_from(["bootstrap", "bootstrap", "terminate"]),
}
_PADS = st.sampled_from([None, "zeros", "edge"])
VIEWS = st.one_of(
    st.builds(Transition, **_FLAGS),
    st.builds(Transition, n_step=st.integers(1, 4), gamma=st.sampled_from([0, 0.5, 1]), **_FLAGS),
    st.builds(
        Transition,
        n_step=st.integers(1, 4),
        gamma=st.sampled_from([0.5, 1, 0]),
        fold=_NAMES,
        **_OPTIONS,
    ),
    st.builds(
        Sequence,
        length=st.integers(1, 4),
        burn_in=st.integers(0, 3),
        pad=_PADS,
        stride=st.sampled_from([1, 1, 2, 3]),
        obs_steps=st.sampled_from([None, None, 1]),
        next_action=st.booleans(),
    ),
    st.builds(Episode, length=st.sampled_from([None, None, 2, 5])),
    st.builds(Timesteps, length=st.integers(1, 7), across_episodes=st.booleans(), pad=_PADS),
)
# Between them these meet the rare cases, which random settings seldom do.
DEMANDING_VIEWS = [
    Transition(3, 0.5, one_step=True, chunk=True, fold=["cost"], next_fields=["bonus"]),
    Transition(2, 0.5, next_action=True, one_step=True, fold=["bonus"], timeouts="terminate"),
    Transition(3, 0.5, require_next=False, chunk=True, fold=["cost"]),
    Sequence(2, burn_in=1, next_action=True),
    Sequence(3, pad="edge", next_action=True),
    Episode(length=3),
    Timesteps(3),
    Timesteps(4, across_episodes=True),
    Timesteps(7, across_episodes=True, pad="edge"),
]
PRIORITIZED = st.builds(
    Prioritized,
    alpha=st.sampled_from([0.5, 1.0]),
    epsilon=st.sampled_from([0.0, 0.5]),
    weights=st.sampled_from(["batch", "buffer"]),
    initial=st.sampled_from([None, None, "action"]),
    floor=st.sampled_from([0, 0, 0.5, 2]),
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


def never_too_short(view):
    """For draws that are not to fail: the view, with any episode length at the largest capacity."""
    return Episode(length=40) if isinstance(view, Episode) and view.length else view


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
