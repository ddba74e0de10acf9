"""Small programs that use only the public API, grouped by the packages that they need.

Released fixtures hold what these programs saved and drew, and their pickles name functions and
classes of these modules. So add scenarios freely, but never change, move or remove one.
"""

from collections.abc import Callable
from dataclasses import dataclass

GROUPS = {
    "core": (),
    "recorders": ("gymnasium", "pettingzoo"),
    "pytorch": ("torch", "tensordict"),
    "sb3": ("stable_baselines3",),
    "sharded": ("ray",),
}
SCRATCH = "scratch"  # the `directory` of buffers, under the working directory


@dataclass(frozen=True)
class Scenario:
    build: Callable  # from a seed to the subject, as a program makes it at its start
    play: Callable  # from the subject and a turn's number to all that the turn shows
    target: Callable | None = None  # from the subject to what `save` takes
    picklable: bool = True
    before: int = 9  # turns before the subject is saved
    after: int = 4


def value(make, use):
    """A scenario for an object that use does not change."""
    return Scenario(lambda seed: make(), lambda subject, turn: use(subject), before=0, after=1)


def outcome(function, *arguments, **options):
    """The function's result, or the error that it raised."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        return error
