"""The replaybank command: picks a subcommand, and turns whatever stops it into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from replaybank import __version__
from replaybank._cli import check, convert, inspect
from replaybank._cli.terminal import print_problem
from replaybank._errors import InputError, ReplayError, ReplayWarning

_COMMANDS = {
    "inspect": (inspect, "show a dataset's format, fields, episodes and returns"),
    "check": (check, "find what would make training on a dataset go wrong"),
    "convert": (convert, "write datasets in another format, merged if there are several"),
}
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ReplayWarning)
            warnings.showwarning = _show_warning
            args = _parser().parse_args(argv)
            status: int = _COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_problem("error", "interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except (ReplayError, OSError) as error:
        print_problem("error", str(error))
        return _FAILED
    except Exception as error:  # Python's own status, 1, would read as a verdict on the data
        if sys.flags.dev_mode:
            raise
        print_problem("error", f"unexpected {error!r}; set PYTHONDEVMODE=1 for the traceback")
        return _FAILED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="replaybank", description="Inspect, check and convert datasets of steps.")
    parser.add_argument("--version", action="version", version=f"replaybank {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        description = f"{summary.capitalize()}."
        module.add_arguments(commands.add_parser(name, help=summary, description=description))
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_problem("warning", str(message))


def _discard_output() -> None:
    """Otherwise Python's own flush at exit fails again, and says so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
