"""Finds resets with no flag, and flags with no reset, by how the observations move."""

from collections.abc import Iterator

import numpy as np

from replaybank._audit.finding import NO_CURE, Finding, Severity, as_code, counted
from replaybank._audit.motion import Leaps, Motion
from replaybank._audit.source import Options
from replaybank._audit.survey import Survey
from replaybank._formats.dataset import Ending

_FEWEST_STARTS, _FEWEST_FLAGS, _FEWEST_DISCRETE_FLAGS = 5, 8, 30
_CERTAIN_LEAP, _CERTAIN_REACH, _NEAR = 4.0, 0.9, 0.3
_WAYS_TO_IGNORE_FLAGS: tuple[Options, ...] = (
    {"columns": {"terminated": None}},
    {"columns": {"done": None}},
    {"columns": {"terminated": None, "done": None}},
)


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
            f"if they mark a goal or a success, pass {as_code(cure)}" if cure else NO_CURE,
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
        f"if they mark success and not an end, pass {as_code(cure)}" if cure else NO_CURE,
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
