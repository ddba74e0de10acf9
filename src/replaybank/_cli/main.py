"""The replaybank command: parses its arguments, and turns whatever stops it into one line."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from replaybank import __version__
from replaybank._cli import commands
from replaybank._cli.output import print_problem
from replaybank._errors import InputError, ReplayError, ReplayWarning
from replaybank._formats.row_orders import ROW_ORDERS
from replaybank._formats.writers.export import FORMATS
from replaybank._optional import require
from replaybank._system import is_closed_pipe

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141
_NUMBERS = re.compile(r"-?\d+(,-?\d+)*,?")
_IMAGE_SIZE = re.compile(r"(?:(.+)=)?(\d{1,9})[xX,](\d{1,9})")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?")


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
            status: int = args.run(args, _load_options(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_problem("error", "interrupted")
        return _INTERRUPTED
    except (ReplayError, OSError) as error:
        if isinstance(error, OSError) and is_closed_pipe(error):
            _discard_output()
            return _PIPE_CLOSED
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
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(run: Any, summary: str) -> argparse.ArgumentParser:
        description = f"{summary.capitalize()}."
        command = subparsers.add_parser(run.__name__, help=summary, description=description)
        command.set_defaults(run=run)
        return command

    inspect = add(commands.inspect, "show a dataset's format, fields, episodes and returns")
    check = add(commands.check, "find what would make training on a dataset go wrong")
    convert = add(commands.convert, "write datasets in another format, merged if there are several")
    for command in (inspect, check):
        command.add_argument("path", metavar="PATH", help="a dataset, a checkpoint or a Minari id")
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.add_argument(
            "--all-frames", action="store_true", help="decode every camera frame, which is slow"
        )
    inspect.add_argument("--report", metavar="HTML", help="also write a page with plots and frames")
    check.epilog = "The exit status is 1 if it finds errors, and 2 if it cannot read the data."
    convert.add_argument("sources", metavar="SRC", nargs="+", help="anything that load opens")
    convert.add_argument("destination", metavar="DST", help="the file or folder to write")
    convert.add_argument(
        "--to",
        metavar="FORMAT",
        choices=FORMATS,
        help=f"{', '.join(FORMATS)}; by default chosen by the end of DST's name",
    )
    convert.add_argument("--force", action="store_true", help="replace DST if it exists")
    convert.add_argument(
        "--drop-unknown",
        action="store_true",
        help="leave out truncated episodes' last steps where the final observation is unknown",
    )
    convert.add_argument("--task", metavar="TEXT", help="the task of episodes that have none")
    convert.add_argument("--robot-type", metavar="NAME", help="the kind of robot, as in aloha")
    _add_lerobot_arguments(convert)
    for command in (inspect, check, convert):
        _add_load_arguments(command)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_problem("warning", str(message))


def _discard_output() -> None:
    """Points standard output nowhere, or Python's flush at exit would fail again and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _add_lerobot_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --to lerobot")
    group.add_argument("--fps", type=float, help="the steps a second, if the source does not say")
    group.add_argument(
        "--lossless",
        action=argparse.BooleanOptionalAction,
        help="store cameras exactly, as PNG; by default they become video, which is lossy",
    )
    group.add_argument(
        "--features",
        metavar="KEY=FIELD[,FIELD]",
        nargs="+",
        action="extend",
        type=_feature,
        help="the fields to put under LeRobot's keys, as in observation.state=obs.qpos,obs.qvel",
    )


def _add_load_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read the data, as for load")
    group.add_argument("--format", metavar="NAME", help="detected from the content unless given")
    group.add_argument(
        "--columns",
        metavar="OURS=THEIRS",
        nargs="+",
        action="extend",
        type=_column,
        help="the file's names for obs, action, reward and so on; OURS=None ignores a column",
    )
    group.add_argument(
        "--rows",
        metavar="ORDER",
        choices=ROW_ORDERS,
        help=f"what a row holds, in the order of time: {', '.join(ROW_ORDERS)}",
    )
    group.add_argument("--time-limit", metavar="STEPS", type=_steps, help="an episode's most steps")
    group.add_argument(
        "--env", metavar="ID", help="a Gymnasium environment, for its spaces and its time limit"
    )
    group.add_argument(
        "--episodes",
        metavar="WHICH",
        type=_episodes,
        help="numbers (0,3,5), a slice (0:100) or the name of one of the file's splits",
    )
    group.add_argument(
        "--fields",
        metavar="NAME",
        nargs="*",
        action="extend",
        help="the extra fields, or parts of obs, to read; all by default",
    )
    group.add_argument(
        "--image-size",
        metavar="[CAMERA=]HxW",
        nargs="+",
        action="extend",
        type=_image_size,
        help="the height and width to resize all cameras to, as in 96x128, or those named",
    )


def _load_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `load`: only those that were given."""
    options = {
        "format": args.format,
        "columns": None if args.columns is None else dict(args.columns),
        "rows": args.rows,
        "time_limit": args.time_limit,
        "like": None if args.env is None else _environment(args.env),
        "episodes": args.episodes,
        "fields": args.fields,
        "image_size": None if args.image_size is None else _image_sizes(args.image_size),
    }
    return {name: value for name, value in options.items() if value is not None}


def _environment(name: str) -> Any:
    """The environment of this id, closed at once since only its spaces and limit are needed."""
    gymnasium = require("gymnasium", extra="gymnasium", purpose="--env")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # old data is often from an old version on purpose
            env = gymnasium.make(name)
        env.close()
    except Exception as error:  # an environment's own code may raise anything
        raise InputError(
            f"cannot make --env {name}: {' '.join(str(error).split()).rstrip('.')}. Give a "
            "registered id, or MODULE:ID if a module registers it"
        ) from error
    return env


def _column(text: str) -> tuple[str, str | None]:
    ours, equals, theirs = text.partition("=")
    if not (ours and equals):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not OURS=THEIRS, as in obs=states; paths go before the options"
        )
    return ours, None if theirs in ("", "None") else theirs


def _feature(text: str) -> tuple[str, list[str]]:
    key, _, fields = text.partition("=")
    if not (key and fields):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=FIELD, as in observation.state=obs.qpos; paths go before the "
            "options"
        )
    return key, fields.split(",")


def _image_size(text: str) -> tuple[str | None, tuple[int, int]]:
    if not (match := _IMAGE_SIZE.fullmatch(text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not HEIGHTxWIDTH, as in 96x128 or top=96x128; paths go before the options"
        )
    return match[1], (int(match[2]), int(match[3]))


def _image_sizes(given: list[tuple[str | None, tuple[int, int]]]) -> Any:
    sizes = dict(given)
    if len(sizes) < len(given) or (None in sizes and len(sizes) > 1):
        raise InputError("--image-size takes one size for all cameras, or one for each by name")
    return sizes.get(None, sizes)


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _episodes(text: str) -> list[int] | slice | str:
    if _NUMBERS.fullmatch(text):
        return [int(number) for number in text.rstrip(",").split(",")]
    if match := _SLICE.fullmatch(text):
        return slice(*(None if part is None else int(part) for part in match.groups()))
    return text
