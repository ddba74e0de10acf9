"""Makes findings of what `load` warns of."""

import re
from collections.abc import Iterator
from dataclasses import replace

from replaybank._audit.finding import NO_CURE, Finding, Severity
from replaybank._audit.survey import Survey
from replaybank._formats.doubts import Doubt

# These have checks of their own, which start from the doubt and can say more.
_JUDGED_ELSEWHERE = ("timeout-as-terminal", "run-of-flags", "outside-space")
_SEVERITIES: dict[str, Severity] = {
    "unreachable-rewards": "error",
    "ended-at-time-limit": "note",
    "flags-inside-episodes": "note",
    "partial-episodes": "note",
    "renamed": "note",
    "skipped": "note",
}
# A warning's closing clause is its advice, if it names an option.
_ADVICE = re.compile(
    r"[.;] (?=[^.;]*(?:\b(?:columns|time_limit|episodes|fields|format)=|pip install|sort the rows))"
)
_OF_AN_EXTRA = re.compile(r"skipped ['\"]")
_ROW = re.compile(r"\bat row (\d+)")


def reported(survey: Survey, others: list[Finding]) -> Iterator[Finding]:
    """`others` are the audit's own findings, some of which explain a doubt."""
    kinds = {finding.kind for finding in others}
    for doubt in survey.doubts:
        if doubt.kind == "final-observation-after-reset":
            if "flag-without-reset" not in kinds:
                yield _after_reset(survey, doubt)
        elif doubt.kind not in _JUDGED_ELSEWHERE or _overlooked(doubt, kinds):
            yield _finding(survey, doubt, _severity(survey, doubt, kinds))


def _overlooked(doubt: Doubt, kinds: set[str]) -> bool:
    return doubt.kind == "timeout-as-terminal" and doubt.kind not in kinds


def _severity(survey: Survey, doubt: Doubt, kinds: set[str]) -> Severity:
    if doubt.kind == "no-timeouts" and len(survey.episodes) > 1 and survey.motion.can_see_leaps:
        return "warning" if "unflagged-jump" in kinds else "note"
    if doubt.kind == "skipped" and not _OF_AN_EXTRA.match(doubt.message):
        return "warning"
    return _SEVERITIES.get(doubt.kind, "warning")


def _after_reset(survey: Survey, doubt: Doubt) -> Finding:
    """Among few states, an episode may well end where the next begins."""
    episodes = survey.episodes
    doubt = doubt._replace(row=episodes.first_end(episodes.final_known & ~episodes.terminated))
    finding = _finding(survey, doubt, "error" if survey.motion.can_see_leaps else "warning")
    cure = survey.source.first_cure([{"columns": {"next_obs": None}}])
    return replace(finding, cure=cure)


def _finding(survey: Survey, doubt: Doubt, severity: Severity) -> Finding:
    message, advice = [*_ADVICE.split(doubt.message, maxsplit=1), NO_CURE][:2]
    row = doubt.row
    # A reader counts the file's rows, which are ours only if all were read.
    if row is None and survey.source.is_whole and (match := _ROW.search(message)):
        row = int(match[1])
    advice = advice[0].lower() + advice[1:]
    return Finding(severity, doubt.kind, message, advice, field=doubt.field, row=row)
