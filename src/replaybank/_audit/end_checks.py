"""Judges how episodes end, from their lengths and flags."""

from collections.abc import Iterator

import numpy as np

from replaybank._audit.finding import NO_CURE, Finding, Severity, as_code, counted
from replaybank._audit.source import Options
from replaybank._audit.survey import EpisodeTotals, Survey
from replaybank._formats.dataset import Ending

_SHORTEST_USUAL_LIMIT, _FEWEST_TO_BE_SURE = 10, 5
_NOT_TERMINATED = (Ending.DONE, Ending.TRUNCATED)


def timeouts_as_terminals(survey: Survey) -> Iterator[Finding]:
    episodes = survey.episodes
    longest = int(episodes.lengths.max())
    at_longest = episodes.lengths == longest
    suspects = at_longest & episodes.terminated
    severity = _how_like_timeouts(survey, longest, suspects, at_longest & ~episodes.terminated)
    if severity is None:
        return
    row = episodes.first_end(suspects)
    cure = survey.source.first_cure(_ways_to_truncate(survey, longest), row, _NOT_TERMINATED)
    yield Finding(
        severity,
        "timeout-as-terminal",
        f"{suspects.sum():,} of {len(episodes):,} episodes terminate after exactly "
        f"{longest} steps and none is longer, which looks like a time limit. Nothing bootstraps "
        "from a termination",
        f"pass {as_code(cure)} to load them as truncations"
        if cure
        else "no option of load changes this; record those ends as truncated",
        cure,
        "terminated",
        row,
    )


def _how_like_timeouts(
    survey: Survey, longest: int, suspects: np.ndarray, timeouts: np.ndarray
) -> Severity | None:
    episodes, limit = survey.episodes, survey.time_limit
    if not suspects.any() or (limit is not None and longest < limit - 1):
        return None
    piled_up = _piled_up(episodes)
    if survey.suspects_time_limit:
        return "error" if piled_up or limit == longest else "note"
    if any(diagnostic.kind == "timeout-as-terminal" for diagnostic in survey.diagnostics):
        return "error" if piled_up or limit == longest else "warning"
    if timeouts.any() or suspects.sum() < 2:  # the data tells the two ends apart
        return None
    if limit == longest:
        return "error"
    if not piled_up:
        return None
    # The file says that they terminated, which a task of fixed length does, but never earlier.
    ends_earlier = (episodes.terminated & ~suspects).any()
    return "error" if ends_earlier and suspects.sum() >= _FEWEST_TO_BE_SURE else "warning"


def _piled_up(episodes: EpisodeTotals) -> bool:
    """Whether lengths gather at the longest, as at a limit; natural ones thin out towards it."""
    longest = int(episodes.lengths.max())
    at_longest = int(np.sum(episodes.lengths == longest))
    just_below = int(np.sum(episodes.lengths >= longest - 3)) - at_longest
    return longest >= _SHORTEST_USUAL_LIMIT and at_longest > max(just_below, 1)


def _ways_to_truncate(survey: Survey, limit: int) -> Iterator[Options]:
    yield {"time_limit": limit}
    name = survey.file_names.get("terminated")
    renamed = {"terminated": None} if "terminated" in survey.source.columns else {}
    # Ignoring the column of truncations loses nothing if it holds none.
    can_ignore = Ending.TRUNCATED not in survey.episodes.ending[:-1]
    if name:
        yield {"columns": {**renamed, "done": name}, "time_limit": limit}
    if name and can_ignore:
        yield {"columns": {**renamed, "done": name, "truncated": None}, "time_limit": limit}


def missing_terminations(survey: Survey) -> Iterator[Finding]:
    episodes = survey.episodes
    longest = int(episodes.lengths.max())
    early = (episodes.lengths < longest)[:-1]
    if episodes.terminated.any() or not early.any() or survey.source.is_checkpoint:
        return
    capped = _piled_up(episodes) and "reward" in survey.ranges.fields
    yield Finding(
        "warning" if capped and longest == (survey.time_limit or longest) else "note",
        "no-terminations",
        f"no episode terminates, yet {early.sum():,} of {len(episodes):,} end before the longest "
        f"({longest} steps). If they reached a terminal state, values are bootstrapped past it",
        'if a column marks those ends, name it with columns={"terminated": ...}',
        field="terminated",
        row=episodes.first_end(early),
    )


def overlong_episodes(survey: Survey) -> Iterator[Finding]:
    episodes, limit = survey.episodes, survey.time_limit
    if limit is None or not (overlong := episodes.lengths > limit).any():
        return
    longest, first = int(episodes.lengths.max()), int(np.argmax(overlong))
    whose = "the time limit" if survey.source.time_limit else "the limit that the file declares"
    cure = survey.source.first_cure([{"time_limit": longest}])
    yield Finding(
        "warning",
        "longer-than-limit",
        f"{counted(overlong.sum(), 'episode')} of up to {longest:,} steps run past {whose}, "
        f"{limit:,}: ends are missing, or the data was recorded with another limit",
        f"if the limit was {longest}, pass {as_code(cure)}" if cure else NO_CURE,
        cure,
        row=int(episodes.last_rows[first] - episodes.lengths[first]) + 1 + limit,
    )


def missing_final_observations(survey: Survey) -> Iterator[Finding]:
    episodes = survey.episodes
    unknown = ~episodes.final_known
    effect = "They terminated, so nothing bootstraps from it"
    if lost := (unknown & ~episodes.terminated).sum():
        effect = f"Transition does not draw the last step of the {lost:,} truncated"
    if unknown.any():
        yield Finding(
            "note",
            "missing-final-observation",
            f"the final observation is unknown in {unknown.sum():,} of "
            f"{counted(len(episodes), 'episode')}. {effect}",
            'if the file has the next observations, name them with columns={"next_obs": ...}',
            field="next_obs",
            row=episodes.first_end(unknown),
        )


def unflagged_tail(survey: Survey) -> Iterator[Finding]:
    """Notes a last episode shorter than the other truncated ones, the only sign of a cut file."""
    episodes, source = survey.episodes, survey.source
    length = int(episodes.lengths[-1])
    others = episodes.lengths[:-1][~episodes.terminated[:-1]]
    if len(episodes) < 2 or episodes.ending[-1] != Ending.TRUNCATED or source.is_checkpoint:
        return
    if length == survey.time_limit or (others.size and not length < others.min() == others.max()):
        return
    cure = {"episodes": slice(None, -1)} if survey.can_pick_episodes else None
    yield Finding(
        "note",
        "unflagged-tail",
        f"the data seems to stop inside its last episode, after {counted(length, 'step')}. That "
        "one is loaded as truncated, and its return is partial",
        "to leave it out, pass episodes=slice(-1)" if cure else NO_CURE,
        cure,
        row=int(episodes.last_rows[-1]),
    )
