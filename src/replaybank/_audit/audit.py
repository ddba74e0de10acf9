"""Runs every check on a survey, and makes findings of what `load` would warn of."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from replaybank._audit import alignment, end_checks, motion_checks, value_checks
from replaybank._audit.finding import NO_CURE, SEVERITIES, WITHOUT_FRAMES, Finding, Severity
from replaybank._audit.survey import Survey
from replaybank._formats.diagnostics import Diagnostic

_CHECKS = (
    value_checks.misfit,
    value_checks.wrong_scales,
    value_checks.outside_spaces,
    value_checks.not_finite,
    value_checks.flawed_cameras,
    end_checks.timeouts_as_terminals,
    motion_checks.hidden_jumps,
    motion_checks.exact_jumps,
    motion_checks.runs_of_flags,
    motion_checks.flags_without_resets,
    alignment.misaligned_actions,
    end_checks.overlong_episodes,
    end_checks.missing_terminations,
    end_checks.missing_final_observations,
    end_checks.unflagged_tail,
    value_checks.duplicate_episodes,
    value_checks.constants,
    value_checks.discrete_actions_as_floats,
    value_checks.frames_not_decoded,
)
# These have checks of their own, which start from the diagnostic and can say more.
_JUDGED_ELSEWHERE = ("timeout-as-terminal", "run-of-flags", "outside-space")
_OF_VIDEOS = ("missing-video", "damaged-video", "overlapping-videos")
# The others are warnings: each stands for a guess about the steps, or for a part left out.
_SEVERITIES: dict[str, Severity] = {
    "unreachable-rewards": "error",
    **dict.fromkeys(_OF_VIDEOS, "error"),
    "empty-cells": "note",  # not-finite warns of the NaN that they become
    "ended-at-time-limit": "note",
    "flags-inside-episodes": "note",
    "partial-episodes": "note",
    "renamed": "note",
    "skipped": "note",
}


def audit(survey: Survey) -> list[Finding]:
    """The findings, the gravest first."""
    if not len(survey.episodes):
        return [Finding("error", "empty", "there are no steps")]
    with np.errstate(all="ignore"):
        findings = [finding for check in _CHECKS for finding in check(survey)]
    findings += list(_reported(survey, findings))
    located = [
        finding
        if finding.row is None
        else replace(finding, episode=survey.episodes.holding(finding.row))
        for finding in findings
    ]
    return sorted(located, key=lambda finding: SEVERITIES.index(finding.severity))


def _reported(survey: Survey, others: list[Finding]) -> Iterator[Finding]:
    """The diagnostics as findings, but for those that the checks' findings already explain."""
    kinds = {finding.kind for finding in others}
    for diagnostic in survey.diagnostics:
        if diagnostic.kind == "final-observation-after-reset":
            if "flag-without-reset" not in kinds:
                yield _after_reset(survey, diagnostic)
        elif diagnostic.kind == "ambiguous-rows" and "misaligned-actions" in kinds:
            continue
        elif diagnostic.kind not in _JUDGED_ELSEWHERE or _overlooked(diagnostic, kinds):
            yield _finding(diagnostic, _severity(survey, diagnostic, kinds))


def _overlooked(diagnostic: Diagnostic, kinds: set[str]) -> bool:
    return diagnostic.kind == "timeout-as-terminal" and diagnostic.kind not in kinds


def _severity(survey: Survey, diagnostic: Diagnostic, kinds: set[str]) -> Severity:
    if (
        diagnostic.kind == "no-timeouts"
        and len(survey.episodes) > 1
        and survey.motion.can_see_leaps
    ):
        return "warning" if "unflagged-jump" in kinds else "note"
    return _SEVERITIES.get(diagnostic.kind, "warning")


def _after_reset(survey: Survey, diagnostic: Diagnostic) -> Finding:
    """The finding for finals that seem resets: only a warning among few states, as by chance."""
    episodes = survey.episodes
    diagnostic = diagnostic._replace(
        row=episodes.first_end(episodes.final_known & ~episodes.terminated)
    )
    finding = _finding(diagnostic, "error" if survey.motion.can_see_leaps else "warning")
    cure = survey.source.first_cure([{"columns": {"next_obs": None}}])
    return replace(finding, cure=cure)


def _finding(diagnostic: Diagnostic, severity: Severity) -> Finding:
    advice = diagnostic.advice or (WITHOUT_FRAMES if diagnostic.kind in _OF_VIDEOS else NO_CURE)
    return Finding(
        severity,
        diagnostic.kind,
        diagnostic.message,
        advice,
        field=diagnostic.field,
        row=diagnostic.row,
    )
