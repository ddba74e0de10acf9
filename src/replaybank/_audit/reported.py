"""Makes findings of what `load` warns of."""

from collections.abc import Iterator
from dataclasses import replace

from replaybank._audit.finding import NO_CURE, Finding, Severity
from replaybank._audit.survey import Survey
from replaybank._formats.diagnostics import Diagnostic

# These have checks of their own, which start from the doubt and can say more.
_JUDGED_ELSEWHERE = ("timeout-as-terminal", "run-of-flags", "outside-space")
# The others are warnings: each stands for a guess about the steps, or for a part left out.
_SEVERITIES: dict[str, Severity] = {
    "unreachable-rewards": "error",
    "empty-cells": "note",  # not-finite warns of the NaN that they become
    "ended-at-time-limit": "note",
    "flags-inside-episodes": "note",
    "partial-episodes": "note",
    "renamed": "note",
    "skipped": "note",
}


def reported(survey: Survey, others: list[Finding]) -> Iterator[Finding]:
    """`others` are the audit's own findings, some of which explain a doubt."""
    kinds = {finding.kind for finding in others}
    for doubt in survey.doubts:
        if doubt.kind == "final-observation-after-reset":
            if "flag-without-reset" not in kinds:
                yield _after_reset(survey, doubt)
        elif doubt.kind not in _JUDGED_ELSEWHERE or _overlooked(doubt, kinds):
            yield _finding(doubt, _severity(survey, doubt, kinds))


def _overlooked(doubt: Diagnostic, kinds: set[str]) -> bool:
    return doubt.kind == "timeout-as-terminal" and doubt.kind not in kinds


def _severity(survey: Survey, doubt: Diagnostic, kinds: set[str]) -> Severity:
    if doubt.kind == "no-timeouts" and len(survey.episodes) > 1 and survey.motion.can_see_leaps:
        return "warning" if "unflagged-jump" in kinds else "note"
    return _SEVERITIES.get(doubt.kind, "warning")


def _after_reset(survey: Survey, doubt: Diagnostic) -> Finding:
    """Among few states, an episode may well end where the next begins."""
    episodes = survey.episodes
    doubt = doubt._replace(row=episodes.first_end(episodes.final_known & ~episodes.terminated))
    finding = _finding(doubt, "error" if survey.motion.can_see_leaps else "warning")
    cure = survey.source.first_cure([{"columns": {"next_obs": None}}])
    return replace(finding, cure=cure)


def _finding(doubt: Diagnostic, severity: Severity) -> Finding:
    advice = doubt.advice or NO_CURE
    return Finding(severity, doubt.kind, doubt.message, advice, field=doubt.field, row=doubt.row)
