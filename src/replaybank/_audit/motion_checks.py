"""Judges flags and actions by how the observations move.

It finds resets with no flag, flags with no reset, and actions recorded a row from their states.
"""

from collections.abc import Iterator

import numpy as np

from replaybank._audit.finding import Finding, Severity, as_code, counted
from replaybank._audit.motion import Leaps, Motion, Vectors
from replaybank._audit.source import Options
from replaybank._audit.survey import Survey
from replaybank._formats.columns import role_of
from replaybank._formats.dataset import Ending

_FEWEST_STARTS, _FEWEST_FLAGS, _FEWEST_DISCRETE_FLAGS = 5, 8, 30
_CERTAIN_LEAP, _CERTAIN_REACH, _NEAR = 4.0, 0.9, 0.3
_WAYS_TO_IGNORE_FLAGS: tuple[Options, ...] = (
    {"columns": {"terminated": None}},
    {"columns": {"done": None}},
    {"columns": {"terminated": None, "done": None}},
)
_FEWEST_CHANGES, _ROWS_A_FEATURE, _MOST_ROWS = 30, 5, 3_000
_FAR_BETTER, _BETTER, _ROUNDING, _FREE_CHOICE = 0.1, 0.25, 1e-3, 0.1
_DEGREE, _REFITS = 5, 5


def exact_jumps(survey: Survey) -> Iterator[Finding]:
    jumped = survey.episodes.jumped
    if jumped.any() and not any(
        diagnostic.kind == "shuffled-rows" for diagnostic in survey.diagnostics
    ):
        yield Finding(
            "warning",
            "unflagged-jump",
            f"at {counted(jumped.sum(), 'row')} with no flag, next_obs is not the following obs. "
            "Episodes are ended there as truncated, which is wrong if they terminated",
            'if a column marks those ends, name it with columns={"terminated": ...}',
            field="next_obs",
            row=survey.episodes.first_end(jumped),
        )


def hidden_jumps(survey: Survey) -> Iterator[Finding]:
    leaps = survey.motion.leaps
    if leaps is None:
        return
    severity: Severity
    cure = None
    if limit := _period(survey, leaps.rows):
        rows = leaps.rows[_steps_so_far(survey, leaps.rows) % limit == 0]
        severity, pattern = "error", f", every {limit} steps into an episode"
        cure = survey.source.first_cure([{"time_limit": limit}], int(rows[0]), [Ending.TRUNCATED])
    else:
        chosen = (leaps.sizes > _CERTAIN_LEAP) & (leaps.reaches > _CERTAIN_REACH)
        chosen &= _land_at_starts(survey.motion, leaps)
        chosen &= _steps_so_far(survey, leaps.rows) > 1  # bodies often settle with a jolt
        rows, pattern = leaps.rows[chosen], ""
        severity = "error" if _gather_at_start(survey.motion, leaps.landings[chosen]) else "warning"
    if rows.size:
        yield Finding(
            severity,
            "unflagged-jump",
            f"at {counted(rows.size, 'row')} with no flag{pattern}, the observation moves far "
            "more than in an ordinary step, as at a reset. Those rows are loaded as real steps, "
            "and smaller jumps may have gone unseen",
            f"pass {as_code(cure)}"
            if cure
            else 'if they are resets, mark them in a column and pass columns={"episode_end": ...}',
            cure,
            "obs",
            int(rows[0]),
        )


def _steps_so_far(survey: Survey, rows: np.ndarray) -> np.ndarray:
    episodes = survey.episodes
    holding = np.searchsorted(episodes.last_rows, rows)
    return np.asarray(rows - (episodes.last_rows - episodes.lengths)[holding])


def _period(survey: Survey, rows: np.ndarray) -> int | None:
    """A limit whose multiples hold most of the leaps, and at most of which there is one."""
    times = _steps_so_far(survey, rows)
    gaps = np.minimum(times, np.diff(rows, prepend=-1))
    values, counts = np.unique(gaps[gaps >= 5], return_counts=True)
    for limit in sorted(values[np.argsort(-counts)[:4]].tolist()):
        hits = np.count_nonzero(times % limit == 0)
        places = int(((survey.episodes.lengths - 1) // limit).sum())
        if hits >= max(2, 0.6 * len(rows), 0.5 * places):
            return int(limit)
    return None


def _land_at_starts(motion: Motion, leaps: Leaps) -> np.ndarray:
    """Which leaps lead to where episodes begin, as a reset does and a collision does not."""
    if len(motion.firsts) < _FEWEST_STARTS:
        return np.ones(len(leaps.rows), bool)
    low, high = motion.firsts.min(axis=0), motion.firsts.max(axis=0)
    margin = (high - low) / 2 + 1e-6
    return np.asarray(((leaps.landings >= low - margin) & (leaps.landings <= high + margin)).all(1))


def _gather_at_start(motion: Motion, landings: np.ndarray) -> bool:
    """Whether many leaps lead to one small region, in which the first episode began."""
    if len(landings) < _FEWEST_STARTS or motion.sample is None:
        return False
    spread = motion.sample.obs.std(axis=0)
    distance = np.median(np.abs(landings - motion.firsts[0]), axis=0)
    return bool(np.median((distance / spread)[spread > 0]) < 0.5)


def flags_without_resets(survey: Survey) -> Iterator[Finding]:
    episodes = survey.episodes
    terminated = episodes.terminated
    if _goes_on(survey.motion, terminated & ~_before_repeats(survey)):
        row = episodes.first_end(terminated)
        cure = survey.source.first_cure(_WAYS_TO_IGNORE_FLAGS, row, [Ending.NONE, Ending.TRUNCATED])
        yield Finding(
            "error",
            "flag-without-reset",
            f"the observations go on from where they were after the "
            f"{counted(terminated.sum(), 'terminal flag')}, so those do not seem to end anything. "
            "Nothing bootstraps from a termination",
            f"if they mark a goal or a success, pass {as_code(cure)}" if cure else Finding.advice,
            cure,
            "terminated",
            row,
        )
    elif _goes_on(survey.motion, truncated := ~terminated & ~episodes.jumped):
        yield Finding(
            "note",
            "flag-without-reset",
            "truncated episodes are followed by no reset: each starts about where the last stopped",
            field="truncated",
            row=episodes.first_end(truncated),
        )


def runs_of_flags(survey: Survey) -> Iterator[Finding]:
    """Tells runs of flags from games that last one step, which the reader cannot."""
    reported = [
        diagnostic for diagnostic in survey.diagnostics if diagnostic.kind == "run-of-flags"
    ]
    repeated = _before_repeats(survey)
    goes_on = _goes_on(survey.motion, repeated)
    if goes_on is False or not (repeated.any() and (reported or goes_on)):
        return
    row = survey.episodes.first_end(repeated)
    cure = survey.source.first_cure(_WAYS_TO_IGNORE_FLAGS, row, [Ending.NONE])
    yield Finding(
        "error" if goes_on else "warning",
        "run-of-flags",
        f"{counted(repeated.sum(), 'terminal flag')} directly follow another"
        f"{', with no reset between them' if goes_on else ''}. Each is taken to end an episode, "
        "which makes one-step episodes",
        f"if they mark success and not an end, pass {as_code(cure)}" if cure else Finding.advice,
        cure,
        "terminated",
        row,
    )


def _before_repeats(survey: Survey) -> np.ndarray:
    """The terminated episodes after which the very next step terminates too."""
    episodes = survey.episodes
    lone_flags = episodes.terminated & (episodes.lengths == 1)
    return np.asarray(episodes.terminated & np.append(lone_flags[1:], False))


def _goes_on(motion: Motion, chosen: np.ndarray) -> bool | None:
    """Whether these episodes end much nearer to the next one's start than to other starts.

    After a reset, which start follows which end is mere chance. None if there is no telling.
    """
    ends = np.flatnonzero(chosen[: max(len(motion.firsts) - 1, 0)])
    if motion.sample is None:
        return None
    obs, next_obs, _, last = motion.sample
    # What stays the same all episode, such as a goal, may well stay for several.
    moving = (obs != next_obs)[~last].any(axis=0) | last.all()
    discrete = (obs == np.rint(obs)).all()
    if len(ends) < (_FEWEST_DISCRETE_FLAGS if discrete else _FEWEST_FLAGS) or not moving.any():
        return None
    ends = np.resize(ends, max(len(ends), 1000))  # each is compared with many other starts
    others = np.random.default_rng(0).integers(len(motion.firsts), size=len(ends))
    near, far = (
        np.abs(motion.firsts[starts] - motion.lasts[ends]).mean(axis=0)[moving]
        for starts in (ends + 1, others)
    )
    return bool(np.mean(near < _NEAR * far) >= 0.5)


def misaligned_actions(survey: Survey) -> Iterator[Finding]:
    sample, source = survey.motion.sample, survey.source
    if sample is None or not survey.motion.can_see_leaps:  # a fit needs continuous states
        return
    if _explains_better(sample, 1):
        names = survey.file_names
        after = {f"next_{ours}": names[ours] for ours in names if role_of(ours) == "obs"}
        is_tried = source.columns.get("obs", "") is None
        cure = None if is_tried else source.first_cure([{"columns": {"obs": None, **after}}])
        yield Finding(
            "error",
            "misaligned-actions",
            "the following row's action explains each change of state far better than the row's "
            "own, so each row seems to hold the state after its action",
            f"pass {as_code(cure)}" if cure else "move the actions up one row before loading",
            cure,
            "action",
        )
    elif _explains_better(sample, -1):
        yield Finding(
            "warning",
            "misaligned-actions",
            "the previous row's action explains each change of state far better than the row's own",
            "if actions take effect a step late, that is as it should be; otherwise move them down "
            "one row before loading",
            field="action",
        )


def _explains_better(sample: Vectors, shift: int) -> bool:
    """Whether the action `shift` rows away explains each change far better than the row's."""
    usable = ~sample.last & np.isfinite(np.hstack(sample[:3])).all(axis=1)
    rows = np.flatnonzero(usable[:-1] & usable[1:])[:_MOST_ROWS] + (shift < 0)
    obs, same, other = sample.obs[rows], sample.action[rows], sample.action[rows + shift]
    changed = (same != other).any(axis=1)
    features = _DEGREE * (obs.shape[1] + same.shape[1])
    if changed.sum() < _FEWEST_CHANGES or len(rows) < _ROWS_A_FEATURE * features:
        return False
    change = _standardized(sample.next_obs[rows] - obs)

    def unexplained(action: np.ndarray) -> np.ndarray:
        return np.quantile(_misses(np.hstack([obs, action]), change)[changed], 0.75, axis=0)

    with_other = unexplained(other)
    if not (with_other < _FAR_BETTER).any():
        return False
    with_same = unexplained(same)
    without = np.minimum(with_same, unexplained(same[:, :0]))
    if not ((with_other < _FAR_BETTER * without) & (without > _ROUNDING)).any():
        return False
    if ((with_same < _BETTER * with_other) & (with_other > _ROUNDING)).any():
        return False
    # An action that is a function of its own state gives that state away, and proves nothing.
    choices = _misses(sample.obs[rows + shift], _standardized(other))[changed]
    return bool(np.median(choices, axis=0).min() > _FREE_CHOICE)


def _misses(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A polynomial fit's absolute errors. Refitting plays down rare events, such as a bounce."""
    scaled = _standardized(inputs) / 2
    powers = np.cumprod([scaled] * _DEGREE, axis=0)
    design = np.hstack([np.ones((len(scaled), 1)), *powers])
    weights = np.ones((len(design), 1))
    ridge = np.diag(1e-11 * np.square(design).sum(axis=0))  # inputs often repeat each other
    for _ in range(_REFITS):
        weighted = design * weights
        fit = np.linalg.solve(weighted.T @ weighted + ridge, weighted.T @ (targets * weights))
        misses: np.ndarray = np.abs(design @ fit - targets)
        size = np.linalg.norm(misses, axis=1, keepdims=True)
        weights = 1 / np.maximum(size / (3 * np.median(size) + 1e-9), 1)
    return misses


def _standardized(values: np.ndarray) -> np.ndarray:
    """The values standardized, without the dimensions that never change."""
    varying = values[:, np.ptp(values, axis=0) > 0].astype(np.float64)
    return np.asarray((varying - varying.mean(axis=0)) / varying.std(axis=0))
