"""The subcommands. Each takes its arguments and the options for `load`, and returns its status."""

import argparse
import os
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

from replaybank._audit.audit import audit
from replaybank._audit.finding import Finding, counted
from replaybank._audit.source import AuditedData, Decoding, Options
from replaybank._audit.survey import survey_of
from replaybank._cli.output import (
    FIELD_HEADINGS,
    TASK_HEADINGS,
    Summary,
    aligned,
    counts_of,
    field_rows,
    finding_as_values,
    overview_rows,
    print_json,
    print_lines,
    printable,
    summary_of,
    task_rows,
    verdict,
)
from replaybank._cli.report import checked_destination, report_page, write_atomically
from replaybank._errors import InputError
from replaybank._formats.layouts.minari import datasets_root
from replaybank._formats.load import load
from replaybank._formats.writers.export import (
    FORMATS,
    Request,
    checked_target,
    export_merged,
    format_by_name,
    lerobot_options,
)
from replaybank._formats.writers.lerobot_features import Feature
from replaybank._formats.writers.note import labels_at
from replaybank._optional import require
from replaybank._paths import as_path
from replaybank._store.buffer import Buffer, store_of
from replaybank._system import DELETED_ON_CLOSE, allow_open_files

_NARROWEST, _WIDEST = 40, 100
_MOST_TASKS, _LONGEST_TEXT = 20, 120
_FILES_A_SOURCE = 8  # a buffer on disk keeps three open, and more for annotations


def inspect(args: argparse.Namespace, options: Options) -> int:
    path, destination = as_path("PATH", args.path), None
    if args.report is not None:  # what can fail should do so before a long read
        destination = checked_destination(as_path("--report", args.report), path)
        require("matplotlib", extra="report", purpose="--report")
    shown: Decoding = "none" if destination is None else "some"
    survey = survey_of(AuditedData(path, options, "all" if args.all_frames else shown))
    findings, summary = audit(survey), summary_of(survey)
    if destination is not None:
        write_atomically(destination, report_page(survey, summary, findings))
    if args.json:
        print_json({**summary, "findings": list(map(finding_as_values, findings))})
    else:
        _print_overview(summary, findings, args.report)
    return 0


def _print_overview(summary: Summary, findings: list[Finding], report: str | None) -> None:
    kinds = dict.fromkeys(finding.kind for finding in findings if finding.severity != "note")
    hint = f" ({', '.join(kinds)}); see replaybank check" if kinds else ""
    rows = [("path", summary["path"]), *overview_rows(summary, _LONGEST_TEXT)]
    rows += [("findings", verdict(findings) + hint), *([("report", report)] if report else [])]
    print_lines([*aligned(rows), "", *aligned([FIELD_HEADINGS, *field_rows(summary)])])
    if rows_by_task := task_rows(summary, _MOST_TASKS, _LONGEST_TEXT):
        print_lines(["", *aligned([TASK_HEADINGS, *rows_by_task])])


def check(args: argparse.Namespace, options: Options) -> int:
    path = as_path("PATH", args.path)
    survey = survey_of(AuditedData(path, options, "all" if args.all_frames else "some"))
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
        print_lines(line for finding in findings for line in _finding_lines(finding))
        print_lines([verdict(findings)])
    return 1 if counts["error"] else 0


def _finding_lines(finding: Finding) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
    yield f"{finding.severity}: {finding.kind}" + (f" ({finding.where})" if finding.where else "")
    for line in textwrap.wrap(printable(finding.message), width - 2, break_on_hyphens=False):
        yield f"  {line}"
    yield f"  -> {finding.advice}"  # on one line, since it holds code to copy
    yield ""


def convert(args: argparse.Namespace, options: Options) -> int:
    destination = as_path("DST", args.destination)
    _require_apart(args.sources, destination)
    if args.to is None and format_by_name(destination) is None:
        raise InputError(
            f"the name {destination} does not tell the format; pass --to with one of "
            f"{', '.join(FORMATS)}"
        )
    target, format = checked_target(destination, args.to, args.force)
    features = None if args.features is None else dict(args.features)
    for_lerobot = lerobot_options(format, args.fps, args.lossless, features)
    allow_open_files(_FILES_A_SOURCE * len(args.sources))
    # The steps wait on disk, so that they need not fit in memory. Frames stay in their files,
    # unless there are spaces that they may have to be cast to.
    options = {**options, "lazy": "like" not in options}
    # Windows removes their files by itself, but only with the buffers, which outlast a new folder.
    existing = next(filter(Path.exists, target.real_path.parents))
    with target.scratch() as scratch:
        folder = existing if DELETED_ON_CLOSE else scratch
        buffers = {source: load(source, directory=folder, **options) for source in args.sources}
        for buffer in buffers.values():
            _describe(buffer, args.task, args.robot_type)
        request = Request(target, format, options.get("like"), args.drop_unknown, True, for_lerobot)
        steps, episodes, written = export_merged(buffers, request)
    print(f"wrote {counted(steps, 'step')} in {counted(episodes, 'episode')} as {format}")
    print_lines(f"  {line}" for line in aligned(list(map(_feature_row, written))))
    return 0


def _describe(buffer: Buffer, task: str | None, robot_type: str | None) -> None:
    """Sets the robot's type, and the task of the episodes that have none."""
    if robot_type is not None:
        buffer.info["robot_type"] = robot_type
    if task is not None:
        firsts = buffer.episodes.table().first_id
        if label := labels_at(store_of(buffer), firsts).get("task"):
            firsts = firsts[~label.present | (label.values == "")]
        if len(firsts):
            buffer.label(firsts, task=task)


def _feature_row(feature: Feature) -> tuple[str, ...]:
    kind = feature.dtype.name if feature.kind == "numbers" else feature.kind
    return feature.key, f"{kind} {feature.shape}", ", ".join(part.name for part in feature.parts)


def _require_apart(sources: list[str], destination: Path) -> None:
    place, seen = Path(os.path.realpath(destination)), set()
    for source in sources:
        path = as_path("SRC", source)
        path = Path(os.path.realpath(path if path.exists() else datasets_root() / path))
        if path in seen:
            raise InputError(f"{source} is given twice, which would repeat its episodes")
        seen.add(path)
        if place.exists() and (_lies_in(path, place) or _lies_in(place, path)):
            raise InputError(
                f"writing {destination} would destroy the source {source}; name another DST"
            )


def _lies_in(inner: Path, outer: Path) -> bool:
    """Whether `inner` is or lies in `outer`. Files are compared, as names may differ in case."""
    both = inner.exists() and outer.exists()
    return both and any(outer.samefile(path) for path in (inner, *inner.parents))
