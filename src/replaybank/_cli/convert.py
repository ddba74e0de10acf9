"""replaybank convert: writes datasets in another format, one after another if there are several."""

import argparse
import contextlib
import os
import resource
from pathlib import Path

from replaybank._cli.loading import add_load_arguments, load_options
from replaybank._errors import InputError
from replaybank._formats.layouts.minari import datasets_root
from replaybank._formats.load import load
from replaybank._formats.writers.export import (
    FORMATS,
    Request,
    checked_target,
    export_merged,
    format_by_name,
)
from replaybank._paths import as_path

_FILES_A_SOURCE = 8  # a buffer on disk keeps three open, and more for annotations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SRC", nargs="+", help="anything that load opens")
    parser.add_argument("destination", metavar="DST", help="the file or Minari dataset to write")
    parser.add_argument(
        "--to",
        metavar="FORMAT",
        choices=FORMATS,
        help=f"{', '.join(FORMATS)}; by default told by the end of DST's name",
    )
    parser.add_argument("--force", action="store_true", help="replace DST if it exists")
    parser.add_argument(
        "--drop-unknown",
        action="store_true",
        help="leave out truncated episodes' last steps where the final observation is unknown",
    )
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    destination = as_path("DST", args.destination)
    _require_apart(args.sources, destination)
    if args.to is None and format_by_name(destination) is None:
        raise InputError(
            f"the name {destination} does not tell the format; pass --to with one of "
            f"{', '.join(FORMATS)}"
        )
    target, format = checked_target(destination, args.to, args.force)
    options = load_options(args)
    _allow_open_files(_FILES_A_SOURCE * len(args.sources))
    # The steps wait on disk, so that they need not fit in memory.
    with target.scratch() as scratch:
        buffers = {source: load(source, directory=scratch, **options) for source in args.sources}
        request = Request(target, format, options.get("like"), args.drop_unknown)
        steps, episodes = export_merged(buffers, request)
    print(f"wrote {steps:,} steps in {episodes:,} episodes as {format}")
    return 0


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
    """Or is it. Files are compared and not names, which may differ only in letter case."""
    both = inner.exists() and outer.exists()
    return both and any(outer.samefile(path) for path in (inner, *inner.parents))


def _allow_open_files(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
    if soft != resource.RLIM_INFINITY:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
