"""The options that every command passes on to `load`."""

import argparse
import re
import warnings
from typing import Any

from replaybank._errors import InputError
from replaybank._optional import require

_NUMBERS = re.compile(r"-?\d+(,-?\d+)*,?")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?")


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read the data, as for load")
    group.add_argument("--format", metavar="NAME", help="told by content unless given")
    group.add_argument(
        "--columns",
        metavar="OURS=THEIRS",
        nargs="+",
        action="extend",
        type=_column,
        help="the file's names for obs, action, reward and so on; OURS=None ignores a column",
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


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `load`: only those that were given."""
    options = {
        "format": args.format,
        "columns": None if args.columns is None else dict(args.columns),
        "time_limit": args.time_limit,
        "like": None if args.env is None else _environment(args.env),
        "episodes": args.episodes,
        "fields": args.fields,
    }
    return {name: value for name, value in options.items() if value is not None}


def _environment(name: str) -> Any:
    """Closed at once, since only its spaces and its limit are needed."""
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
