"""Buffers, samplers, mixes and the plain values around them."""

import functools
from pathlib import Path

import numpy as np

import replaybank as rb
from released.scenarios import SCRATCH, Scenario, outcome, value

CAPACITY, EPISODE, FIRST_TICKS, TICKS = 40, 7, 10, 4
# Each stream's period. The slow one's steps are all evicted before its next comes.
STREAMS = {0: 1, "left/é": 2, "slow": 50}
BATCH = 7


def vector(at):
    return np.float32([at, at / 3, -1])


def frames(at):
    return np.repeat(np.arange(at, at + 3) % 256, 300).astype(np.uint8).reshape(3, 300)


def frames_last(at):
    return frames(at).T


def goals(at):
    return {"desired_goal": np.float32([-1]), "achieved_goal": np.float32([at])}


def nested(at):
    parts = (np.int16(at), {"on": np.bool_(at % 2), "half": np.float16([at, 0.5])})
    return {"state": np.float64([at / 7]), "camera": frames(at), "parts": parts, "goal": goals(at)}


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def goal_reward(achieved, desired, info):
    return reached(achieved, desired, info) - info["cost"]


def shaped_reward(steps):
    return steps.reward - steps.cost


def step(observe, start, count):
    """A stream's episodes end in turn by termination, truncation, an unknown step and a jump."""
    episode, t = divmod(count, EPISODE)
    at, end = start + 10 * episode + t, episode % 4 if t == EPISODE - 1 else None
    return {
        "obs": observe(at),
        "action": np.int32(at),
        "reward": at % 5 - 1.3,
        "next_obs": None if end == 2 else observe(at + 1),
        "terminated": end == 0,
        "truncated": end in (1, 2),
        "cost": np.float32(at % 3 / 4),
        "info": {"lives": np.uint8(t), "hidden": np.float32([at, t])},
    }


def feed(buffer, observe, ticks):
    return [
        buffer.add(**step(observe, 1000 * number, tick // period), stream=stream)
        for tick in ticks
        for number, (stream, period) in enumerate(STREAMS.items())
        if tick % period == 0
    ]


def ticks_of(turn):
    return range(FIRST_TICKS + TICKS * turn, FIRST_TICKS + TICKS * (turn + 1))


def filled(observe=vector):
    buffer = rb.Buffer(CAPACITY)
    feed(buffer, observe, range(46))
    return buffer


def subset(observe=vector, **options):
    """A sealed buffer."""
    buffer = rb.Buffer(CAPACITY, **options)
    feed(buffer, observe, range(22))
    return buffer.subset(count=3, seed=4)


def loaded():
    """A sealed buffer, with no extra fields."""
    at = np.arange(18) + np.arange(18) // 6 * 4 + 5000
    arrays = {
        "observations": np.stack([vector(n) for n in at]),
        "actions": at.astype(np.int32),
        "rewards": at % 4 / 2,
        "next_observations": np.stack([vector(n + 1) for n in at]),
        "terminals": np.isin(at, (5005, 5025)),
        "timeouts": at == 5015,
    }
    return rb.load(arrays)


def contents(buffer):
    """All that a buffer shows of its steps."""
    return {
        "capacity": buffer.capacity,
        "steps": buffer.read(),
        "places": buffer.read(fields=["episode", "t", "stream"]),
        "episodes": [episode.id for episode in buffer.episodes],
    }


def buffers_of(target):
    if isinstance(target, rb.Mix):
        return {name: sampler.buffer for name, sampler in target.samplers.items()}
    return {"": target.buffer if isinstance(target, rb.Sampler) else target}


def draw(source, turn):
    first = source.sample(BATCH)
    held = source.update_priorities(first.id, (np.arange(BATCH) * 3 + turn) % 11 / 4 - 0.5)
    shown = {"first": first, "held": held, "second": source.sample(BATCH - 2, beta=0.7)}
    shown["read"] = source.read(first.id[:2])
    if isinstance(source, rb.Mix):
        shown["split"] = source.split(first.id)
        shown["shares"] = source.shares
    elif turn % 4 == 2 and not isinstance(source.select, rb.Prioritized):
        shown["epoch"] = list(source.epoch(16))
    return shown


def training(build, observe=vector, *, annotated=False, sealed=("demo",), picklable=True):
    """A learner's loop. Each turn ends with steps that no sampler or annotation has yet seen."""

    def play(target, turn):
        buffers, shown = buffers_of(target), {}
        growing = list(dict.fromkeys(b for name, b in buffers.items() if name not in sealed))
        for buffer in growing:
            if turn == 0:
                feed(buffer, observe, range(FIRST_TICKS))
            if annotated:
                ids = buffer.ids
                if turn:
                    shown["annotations"] = buffer.read(ids[:-8], ["value", "latent"])
                    shown["too new"] = outcome(buffer.read, ids[-1:], ["value"])
                buffer.annotate("value", np.float32(ids / 8 + turn))
                buffer.annotate("latent", {"z": np.int16([ids, -ids]).T}, ids=ids)
        if turn % 4 == 1:
            shown["contents"] = {name: contents(buffer) for name, buffer in buffers.items()}
            shown["refusals"] = [
                outcome(buffers[name].add, **step(observe, 0, 0))
                for name in sealed
                if name in buffers
            ]
        if not isinstance(target, rb.Buffer):
            shown.update(draw(target, turn))
        for buffer in growing:
            buffer.update(buffer.ids[[1, -3]], cost=np.float32([turn, 0.5]), reward=[2.0, turn])
        shown["added"] = [feed(buffer, observe, ticks_of(turn)) for buffer in growing]
        return shown

    return Scenario(build, play, lambda target: target, picklable)


def sampling(select=None, view=None, observe=vector, *, annotated=False, storage=None, **options):
    def build(seed):
        return rb.Sampler(rb.Buffer(CAPACITY, **storage or {}), select, view, seed=seed, **options)

    is_handle = "shared" in (storage or {})  # which opens only while its maker lives
    return training(build, observe, annotated=annotated, picklable=not is_handle)


def mixing(shares, selects=(None, None), view=None, observe=vector, demos=subset, **options):
    def build(seed):
        buffers = {"online": rb.Buffer(CAPACITY), "demo": demos()}
        samplers = {
            name: rb.Sampler(buffer, select, view, **options)
            for (name, buffer), select in zip(buffers.items(), selects, strict=True)
        }
        return rb.Mix(samplers, shares, seed=seed)

    return training(build, observe)


def one_buffer_mix(seed):
    buffer = rb.Buffer(CAPACITY)
    samplers = {
        "recent": rb.Sampler(buffer, rb.Recent(9)),
        "seeded": rb.Sampler(buffer, rb.Prioritized(), seed=seed + 1),
        "steep": rb.Sampler(buffer, rb.Prioritized(1.0)),
        "unused": rb.Sampler(buffer),
    }
    return rb.Mix(samplers, {"recent": 1, "seeded": 2, "steep": 3, "unused": 0}, seed=seed)


def standardizing(seed):
    stats = filled().stats()
    transform = {"obs": stats.standardize, "action": filled().stats("action").to_unit_range}
    return rb.Sampler(rb.Buffer(CAPACITY), view=FULL, transform=transform, seed=seed)


def with_loaded_demos(recipe, **options):
    """Its online steps have no extra fields either."""

    def play(mix, turn):
        shown = draw(mix, turn)  # at first from the demonstrations alone
        for count in range(5 * turn, 5 * turn + 5):
            mix.samplers["online"].buffer.add(*list(step(vector, 0, count).values())[:6])
        shown["updated"] = mix.update(shown["first"].id[:3], reward=[turn, 1, 2])
        return shown

    def build(seed):
        return recipe(loaded(), rb.Buffer(CAPACITY), seed=seed, **options)

    return Scenario(build, play, lambda mix: mix)


def late_start(build):
    """Saved before its first step."""
    return Scenario(build, training(build).play, lambda target: target, before=0, after=3)


FULL = rb.Transition(3, 0.9, next_action=True, one_step=True)
SELECTORS = {
    "uniform": rb.Uniform(),
    "prioritized": rb.Prioritized(),
    "prioritized_by_buffer": rb.Prioritized(0.8, 0.5, 0.01, "buffer"),
    "prioritized_linear": rb.Prioritized(1, 1, 0),
    "prioritized_initial": rb.Prioritized(initial="cost", epsilon=0.1),
    "initial": rb.Initial(),
    "initial_within": rb.Initial(3),
    "recent": rb.Recent(12),
    "earliest": rb.Earliest(70),
}
VIEWS = {
    "transition_gamma": rb.Transition(gamma=0.99),
    "transition_n_step": rb.Transition(4, 0.97),
    "transition_next_action": rb.Transition(next_action=True),
    "transition_one_step": rb.Transition(2, 0.9, one_step=True),
    "transition_unknown_next": rb.Transition(3, 0.9, require_next=False),
    "transition_full": FULL,
    "sequence": rb.Sequence(3),
    "sequence_burn_in": rb.Sequence(2, burn_in=2),
    "sequence_zeros": rb.Sequence(4, pad="zeros"),
    "sequence_edge": rb.Sequence(3, burn_in=1, pad="edge"),
    "sequence_stride": rb.Sequence(3, stride=2),
    "sequence_obs_steps": rb.Sequence(4, burn_in=1, pad="zeros", obs_steps=2),
    "episode": rb.Episode(),
}
HINDSIGHTS = {
    "hindsight_future": rb.Hindsight(goal_reward),
    "hindsight_final": rb.Hindsight(goal_reward, strategy="final", terminated=reached),
    "hindsight_episode": rb.Hindsight(goal_reward, strategy="episode", goals=1.5),
    "hindsight_random": rb.Hindsight(goal_reward, strategy="random", terminated=reached),
}
NESTED_HINDSIGHT = rb.Hindsight(
    goal_reward, achieved="goal.achieved_goal", desired="goal.desired_goal", terminated=reached
)
LIMIT = rb.RateLimit(3, min_size=5, tolerance=500, timeout=5)
STORAGES = {
    "plain": (vector, {}),
    "nested": (nested, {}),
    "frame_stack": (frames, {"frame_stack": 3}),
    "frame_stack_axis": (frames_last, {"frame_stack": (3, 1)}),
    "compress": (frames, {"compress": True}),
    "stack_by_key": (nested, {"frame_stack": {"camera": 3}, "compress": True}),
    "directory": (frames, {"directory": SCRATCH, "frame_stack": 3, "compress": True}),
    "shared": (nested, {"shared": True, "frame_stack": {"camera": 3}}),
    "rate_limit": (vector, {"rate_limit": LIMIT}),
}
PRIORITIZED = (rb.Prioritized(), rb.Prioritized(epsilon=1.0))
SHARES = {"online": 0.7, "demo": 0.3}

SCENARIOS = {
    **{name: sampling(select) for name, select in SELECTORS.items()},
    **{name: sampling(view=view) for name, view in VIEWS.items()},
    **{name: sampling(observe=goals, hindsight=h) for name, h in HINDSIGHTS.items()},
    **{
        f"stored_{name}": sampling(rb.Prioritized(), FULL, observe, annotated=True, storage=storage)
        for name, (observe, storage) in STORAGES.items()
    },
    "prioritized_sequences": sampling(rb.Prioritized(), rb.Sequence(3, 1, "zeros", 2)),
    "prioritized_episodes": sampling(rb.Prioritized(), rb.Episode()),
    "recent_sequences": sampling(rb.Recent(20), rb.Sequence(2), frames, storage={"frame_stack": 3}),
    "uniform_episodes": sampling(rb.Uniform(), rb.Episode(), annotated=True),
    "hindsight_n_step": sampling(rb.Prioritized(), FULL, nested, hindsight=NESTED_HINDSIGHT),
    "hindsight_sequences": sampling(
        None, rb.Sequence(3, 1, "edge"), goals, hindsight=HINDSIGHTS["hindsight_future"]
    ),
    "hindsight_episodes": sampling(
        None, rb.Episode(), goals, hindsight=HINDSIGHTS["hindsight_final"]
    ),
    "reward_constant": sampling(view=FULL, reward=0.25),
    "reward_field": sampling(view=FULL, reward="value", annotated=True),
    "reward_function": sampling(view=FULL, reward=shaped_reward),
    "reward_sequences": sampling(view=rb.Sequence(3, pad="zeros"), reward=shaped_reward),
    "fields": sampling(
        observe=nested, fields=["t", "obs.state", "stream", "reward", "info.lives", "episode"]
    ),
    "transform": training(standardizing),
    "buffer": training(lambda seed: rb.Buffer(CAPACITY), nested, annotated=True),
    "buffer_unwrapped": training(lambda seed: rb.Buffer(500)),
    "buffer_like": training(lambda seed: rb.Buffer(CAPACITY, like=filled())),
    "buffer_sealed": training(lambda seed: subset(frames, frame_stack=3), frames, sealed=("",)),
    "buffer_empty": late_start(lambda seed: rb.Buffer(CAPACITY)),
    "sampler_empty": late_start(
        lambda seed: rb.Sampler(rb.Buffer(CAPACITY), rb.Prioritized(), seed=seed)
    ),
    "mix_equal": mixing(None),
    "mix_shares": mixing(SHARES, (rb.Recent(15), None), FULL),
    "mix_prioritized_shares": mixing(SHARES, PRIORITIZED),
    "mix_half_prioritized": mixing(SHARES, (rb.Prioritized(), None)),
    "mix_priority": mixing("priority", PRIORITIZED, FULL),
    "mix_priority_by_buffer": mixing("priority", [SELECTORS["prioritized_by_buffer"]] * 2),
    "mix_sequences": mixing(SHARES, view=rb.Sequence(3, 1, "zeros")),
    "mix_episodes": mixing(SHARES, view=rb.Episode()),
    "mix_hindsight": mixing(
        SHARES,
        PRIORITIZED,
        FULL,
        nested,
        functools.partial(subset, nested, compress=True),
        hindsight=NESTED_HINDSIGHT,
    ),
    "mix_one_buffer": training(one_buffer_mix),
    "sqil": with_loaded_demos(rb.sqil),
    "sqil_n_step": with_loaded_demos(rb.sqil, demo_share=0.3, view=rb.Transition(3, 0.9)),
    "dqfd": with_loaded_demos(rb.dqfd),
    "dqfd_options": with_loaded_demos(rb.dqfd, gamma=0.9, n_step=3, alpha=0.7, demo_epsilon=0.5),
}


def setting(role, made, observe=vector):
    def use(given):
        batch = rb.Sampler(filled(observe), seed=3, **{role: given}).sample(BATCH)
        return given == made, hash(given) == hash(made), batch

    return value(lambda: made, use)


def use_stats(stats):
    obs = filled(nested).read().obs
    methods = (stats.standardize, stats.unstandardize, stats.to_unit_range, stats.from_unit_range)
    return stats.mean, stats.std, stats.min, stats.max, [method(obs)["goal"] for method in methods]


def use_limit(limit):
    buffer = rb.Buffer(CAPACITY, rate_limit=limit)
    sampler, ready = rb.Sampler(buffer), []
    for tick in range(4):
        feed(buffer, vector, [tick])
        ready.append(sampler.can_sample())
    return limit == LIMIT, ready


def unseeded_mix():
    samplers = {"a": rb.Sampler(filled(), rb.Prioritized()), "b": rb.Sampler(loaded())}
    return rb.Mix(samplers, {"a": 1, "b": 3})


def use_unseeded(mix):
    return mix.shares, [
        (s.select == rb.Uniform(), s.read([12 + s.buffer.ids[0]])) for s in mix.samplers.values()
    ]


def public_errors():
    names = (
        "FileAccessError FormatError InputError InputTypeError MissingExtraError MissingFileError "
        "NothingToSampleError OutOfMemoryError RateLimitTimeoutError ReplayError ReplayWarning "
        "ShutdownError UnknownIdError"
    )
    return [getattr(rb, name)(f"a {name}") for name in names.split()]


def raised_errors():
    """Those whose classes have no public name."""
    Path("taken.npz").touch()
    errors = [
        outcome(filled().episodes.__getitem__, 99),
        outcome(rb.export, loaded(), "taken.npz"),
    ]
    return [type(error)("a message") for error in errors]


def derived():
    """The other seeded draws."""
    copies = rb.Buffer(200)
    rb.add_hindsight(subset(goals), copies, HINDSIGHTS["hindsight_future"], seed=5)
    return copies, filled().subset(count=2, seed=6, capacity=30)


SCENARIOS |= {
    **{f"setting_{name}": setting("select", made) for name, made in SELECTORS.items()},
    **{f"setting_{name}": setting("view", made) for name, made in VIEWS.items()},
    **{f"setting_{name}": setting("hindsight", made, goals) for name, made in HINDSIGHTS.items()},
    "setting_rate_limit": value(lambda: LIMIT, use_limit),
    "batch": value(
        lambda: rb.Sampler(filled(nested), view=FULL, seed=1).sample(3),
        lambda batch: (batch, batch.size, batch[1:]),
    ),
    "stats": value(lambda: filled(nested).stats(), use_stats),
    "mix_unseeded": value(unseeded_mix, use_unseeded),
    "derived": value(derived, lambda buffers: [contents(buffer) for buffer in buffers]),
    "errors": value(public_errors, lambda errors: [(error, str(error)) for error in errors]),
    "errors_unnamed": value(raised_errors, list),
}
