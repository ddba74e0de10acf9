"""`replaybank inspect`: what a dataset holds."""

import argparse

from replaybank._audit.audit import audit
from replaybank._audit.finding import Finding
from replaybank._audit.source import Source
from replaybank._audit.survey import survey_of
from replaybank._cli.loading import add_load_arguments, load_options
from replaybank._cli.report import report_page
from replaybank._cli.report_file import checked_destination, write_atomically
from replaybank._cli.summary import (
    FIELD_HEADINGS,
    Summary,
    field_rows,
    finding_as_values,
    overview_rows,
    summary_of,
    verdict,
)
from replaybank._cli.terminal import aligned, print_json, print_lines
from replaybank._optional import require
from replaybank._paths import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dataset, a checkpoint or a Minari id")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--report", metavar="HTML", help="also write a page with plots and frames")
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path, destination = as_path("PATH", args.path), None
    if args.report is not None:  # what can fail should do so before a long read
        destination = checked_destination(as_path("--report", args.report), path)
        require("matplotlib", extra="report", purpose="--report")
    survey = survey_of(Source(path, load_options(args)))
    findings, summary = audit(survey), summary_of(survey)
    if destination is not None:
        write_atomically(destination, report_page(survey, summary, findings))
    if args.json:
        print_json({**summary, "findings": list(map(finding_as_values, findings))})
    else:
        _print_text(summary, findings, args.report)
    return 0


def _print_text(summary: Summary, findings: list[Finding], report: str | None) -> None:
    kinds = dict.fromkeys(finding.kind for finding in findings if finding.severity != "note")
    hint = f" ({', '.join(kinds)}); see replaybank check" if kinds else ""
    rows = [("path", summary["path"]), *overview_rows(summary)]
    rows += [("findings", verdict(findings) + hint), *([("report", report)] if report else [])]
    print_lines([*aligned(rows), "", *aligned([FIELD_HEADINGS, *field_rows(summary)])])
