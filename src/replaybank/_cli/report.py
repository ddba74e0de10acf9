"""The report: one page with no scripts, which asks for nothing from the network."""

import html
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from replaybank._audit.finding import Finding, counted
from replaybank._audit.survey import Survey
from replaybank._cli import plots
from replaybank._cli.output import (
    FIELD_HEADINGS,
    TASK_HEADINGS,
    Summary,
    field_rows,
    overview_rows,
    printable,
    shortened,
    task_rows,
    verdict,
)
from replaybank._errors import FileAccessError, InputError
from replaybank._formats.columns import role_of
from replaybank._formats.writers.target import Target

_PAGE_STARTS = (b"<!doctype html", b"<html")
_TASKS_IN_VIEW, _MOST_TASKS, _LONGEST_TEXT = 20, 5000, 400
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
  max-width: 1120px; margin: 0 auto; padding: 24px 16px 48px; overflow-wrap: anywhere }
h1 { font-size: 1.6em; line-height: 1.25; margin: 0 }
h2 { font-size: 1.15em; margin: 32px 0 12px; padding-bottom: 4px; border-bottom: 1px solid #d1d9e0 }
h3 { font-size: 1em; margin: 16px 0 6px }
p { margin: 4px 0 }
.quiet, dt, th, figcaption { color: #59636e }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: 2px 20px;
  margin: 20px 0 0 }
dd { margin: 0 }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 4px 12px 4px 0; text-align: left; border-bottom: 1px solid #eff2f5;
  white-space: nowrap; vertical-align: top }
.fields td:first-child, .tasks td:last-child { white-space: normal; min-width: 8em }
.fields tr > :nth-child(n+4) { text-align: right }
.tasks tr > :not(:last-child) { text-align: right; width: 4.5em }
.tasks tr > :last-child { padding-left: 12px; unicode-bidi: plaintext }
summary { cursor: pointer; margin: 8px 0 }
article { border-left: 4px solid #818b98; background: #f6f8fa; padding: 6px 12px; margin: 8px 0 }
.error { border-color: #cf222e; background: #fff1f0 }
.warning { border-color: #bf8700; background: #fff9e5 }
.grid { display: grid; gap: 12px 16px; align-items: end;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--cell), 100%), 1fr)) }
.plots { --cell: 320px } .actions, .frames { --cell: 150px }
figure { margin: 0 }
figcaption { font-size: .85em }
img { display: block; width: 100% }
.frames img { image-rendering: pixelated; outline: 1px solid #d1d9e0 }
@media (max-width: 600px) { table { font-size: .8em } th, td { padding-right: 6px } }
"""


def report_page(survey: Survey, summary: Summary, findings: list[Finding]) -> str:
    path = Path(summary["path"])
    name = _text(path.name or str(path))
    folder = f'<p class="quiet">{_text(str(path))}</p>' if len(path.parts) > 1 else ""
    rows = [*overview_rows(summary, _LONGEST_TEXT), ("findings", verdict(findings))]
    with plots.plain_style():
        sections = {
            "Findings": "".join(map(_finding, findings)) or "<p>Nothing looks wrong.</p>",
            "Fields": _table("fields", FIELD_HEADINGS, field_rows(summary)),
            "Tasks": _tasks(summary),
            "Episodes": _episodes(survey),
            "Actions": _actions(survey),
            "Frames": _frames(survey),
        }
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{name} - replaybank</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
            f"<h1>{name}</h1>{folder}\n<dl>",
            *(f"<dt>{_text(term)}</dt><dd>{_text(value)}</dd>" for term, value in rows),
            "</dl>",
            *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items() if body),
            "</body>\n</html>\n",
        ]
    )


def _finding(finding: Finding) -> str:
    return (
        f'<article class="{finding.severity}"><p><b>{finding.severity}: {_text(finding.kind)}</b> '
        f'<span class="quiet">{_text(finding.where)}</span></p><p>{_text(finding.message)}</p>'
        f'<p class="quiet">&rarr; {_text(finding.advice)}</p></article>\n'
    )


def _table(kind: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scrolls"><table class="{kind}">{line("th", headings)}{body}</table></div>'


def _tasks(summary: Summary) -> str:
    rows = task_rows(summary, _MOST_TASKS, _LONGEST_TEXT)
    if not rows:
        return ""
    first, rest = rows[:_TASKS_IN_VIEW], rows[_TASKS_IN_VIEW:]
    more = counted(len(summary["tasks"]) - len(first), "more task")
    folded = f"<details><summary>{more}</summary>{_table('tasks', TASK_HEADINGS, rest)}</details>"
    return _table("tasks", TASK_HEADINGS, first) + folded * bool(rest)


def _episodes(survey: Survey) -> str:
    episodes = survey.episodes
    if not len(episodes):
        return ""
    lengths = {"Lengths": plots.by_ending(episodes.lengths, episodes, "steps")}
    if "reward" not in survey.ranges.fields:
        in_order = plots.in_order(episodes.lengths, episodes, "steps")
        return _grid("plots", {**lengths, "Lengths in order": in_order})
    returns = {
        "Returns": plots.by_ending(episodes.returns, episodes, "return"),
        "Returns in order": plots.in_order(episodes.returns, episodes, "return"),
    }
    return _grid("plots", {**returns, **lengths})


def _actions(survey: Survey) -> str:
    columns = survey.samples.actions()
    if not columns:
        return ""
    fields, steps = survey.ranges.fields, survey.episodes.lengths.sum()
    width = sum(math.prod(seen.shape) for name, seen in fields.items() if role_of(name) == "action")
    drawn = len(next(iter(columns.values())))
    which = f"the first {len(columns)} of {width:,} dimensions" if width > len(columns) else ""
    sample = f"{drawn:,} steps drawn at random" if drawn < steps else "all steps"
    large = len(columns) <= 3
    names = _dimension_names(survey)
    pictures = {
        f"{name} {names.get(name, '')}".rstrip(): plots.distribution(values, large)
        for name, values in columns.items()
    }
    note = f'<p class="quiet">Histograms of {which or "each dimension"}, over {sample}.</p>'
    return note + _grid("plots" if large else "actions", pictures)


def _dimension_names(survey: Survey) -> dict[str, str]:
    """What `info` calls dimensions such as action[0], where it has a name for each."""
    given, names = survey.info.get("names"), {}
    for field, own in given.items() if isinstance(given, dict) else ():
        flat, seen = np.ravel(np.array(own, object)), survey.ranges.fields.get(field)
        if seen is not None and own is not None and len(flat) == math.prod(seen.shape):
            for index, name in enumerate(flat):
                names[f"{field}[{index}]" if len(flat) > 1 else field] = shortened(str(name), 40)
    return names


def _frames(survey: Survey) -> str:
    parts = []
    for name, frames in survey.samples.frames.items():
        seen = survey.ranges.fields[name]
        pictures = {
            f"episode {survey.episodes.holding(row):,}, row {row:,}": plots.picture(
                frame, seen.low, seen.high
            )
            for row, frame in frames.items()
        }
        heading = f'<h3>{_text(name)} <span class="quiet">{seen.shape}</span></h3>'
        parts.append(heading + _grid("frames", pictures))
    return "\n".join(parts)


def _grid(kind: str, pictures: dict[str, str]) -> str:
    figures = "\n".join(
        f"<figure><figcaption>{_text(name)}</figcaption>"
        f'<img alt="{_text(name)}" src="{uri}"></figure>'
        for name, uri in pictures.items()
    )
    return f'<div class="grid {kind}">{figures}</div>'


def _text(text: str) -> str:
    return html.escape(printable(text))


def checked_destination(report: Path, dataset: Path) -> Path:
    """The real path to write. Only a page is replaced, so a slip cannot cost a file of data."""
    destination = Path(os.path.realpath(report))
    try:
        if destination.exists() and dataset.exists() and destination.samefile(dataset):
            raise InputError(f"--report {report} is the dataset itself; choose another path")
        if destination.exists() and not _is_page(destination):
            raise InputError(f"--report {report} exists and is not a page; choose another path")
        if not destination.parent.is_dir():
            raise InputError(f"cannot write {report}: its folder does not exist; create it first")
    except OSError as error:
        raise FileAccessError(
            f"cannot write {report}: {error.strerror}; choose another --report path"
        ) from error
    return destination


def write_atomically(destination: Path, page: str) -> None:
    with Target(destination, folder=None, overwrite=True).staged() as draft:
        draft.write_text(page, "utf-8")


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or start.lstrip().lower().startswith(_PAGE_STARTS)
