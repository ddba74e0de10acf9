"""Runs every check on a survey."""

from dataclasses import replace

import numpy as np

from replaybank._audit import alignment, end_checks, reset_checks, space_checks, value_checks
from replaybank._audit.finding import SEVERITIES, Finding
from replaybank._audit.reported import reported
from replaybank._audit.survey import Survey

_CHECKS = (
    space_checks.misfit,
    space_checks.wrong_scales,
    space_checks.outside_spaces,
    value_checks.not_finite,
    end_checks.timeouts_as_terminals,
    reset_checks.hidden_jumps,
    reset_checks.exact_jumps,
    reset_checks.runs_of_flags,
    reset_checks.flags_without_resets,
    alignment.misaligned_actions,
    end_checks.overlong_episodes,
    end_checks.missing_terminations,
    end_checks.missing_final_observations,
    end_checks.unflagged_tail,
    value_checks.duplicate_episodes,
    value_checks.constants,
    value_checks.discrete_actions_as_floats,
)


def audit(survey: Survey) -> list[Finding]:
    """The findings, the gravest first."""
    if not len(survey.episodes):
        return [Finding("error", "empty", "there are no steps")]
    with np.errstate(all="ignore"):
        findings = [finding for check in _CHECKS for finding in check(survey)]
    findings += list(reported(survey, findings))
    located = [
        own if own.row is None else replace(own, episode=survey.episodes.holding(own.row))
        for own in findings
    ]
    return sorted(located, key=lambda finding: SEVERITIES.index(finding.severity))
