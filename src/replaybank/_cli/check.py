"""`replaybank check`: the audit."""

import argparse
import shutil
import textwrap
from collections.abc import Iterator

from replaybank._audit.audit import audit
from replaybank._audit.finding import Finding, counted
from replaybank._audit.source import Source
from replaybank._audit.survey import survey_of
from replaybank._cli.loading import add_load_arguments, load_options
from replaybank._cli.summary import counts_of, finding_as_values, summary_of, verdict
from replaybank._cli.terminal import print_json, print_lines, printable
from replaybank._paths import as_path

_NARROWEST, _WIDEST = 40, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dataset, a checkpoint or a Minari id")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.epilog = "The exit status is 1 if it finds errors, and 2 if it cannot read the data."
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    survey = survey_of(Source(as_path("PATH", args.path), load_options(args)))
    findings, summary = audit(survey), summary_of(survey)
    counts = counts_of(findings)
    if args.json:
        size = {name: summary[name] for name in ("path", "format", "steps", "episodes")}
        print_json({**size, "counts": counts, "findings": list(map(finding_as_values, findings))})
    else:
        size_text = (
            f"{counted(summary['steps'], 'step')}, {counted(summary['episodes'], 'episode')}"
        )
        print_lines([f"{summary['path']}: {summary['format']}, {size_text}", ""])
        print_lines(line for finding in findings for line in _lines(finding))
        print_lines([verdict(findings)])
    return 1 if counts["error"] else 0


def _lines(finding: Finding) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
    yield f"{finding.severity}: {finding.kind}" + (f" ({finding.where})" if finding.where else "")
    for line in textwrap.wrap(printable(finding.message), width - 2, break_on_hyphens=False):
        yield f"  {line}"
    yield f"  -> {finding.advice}"  # on one line, since it holds code to copy
    yield ""
