"""An .npz for each episode, whose first row is a dummy: DrQ-v2, ExORL, Dreamer 1 and 2, Crafter."""

import functools
import re
from pathlib import Path

import numpy as np

from replaybank._formats.arrays import Array, Block, Text, flag_on_last, shape_of
from replaybank._formats.columns import END_ROLES, Names, has_usual_name, loose_observations
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._formats.layouts.episodic import files_of, from_files
from replaybank._formats.row_orders import DUMMY_ROW, REWARD_FIRST, STEPS
from replaybank._nested import Fields

_DRQ_NAME = re.compile(r".+_[0-9]+_([0-9]{1,9})")  # which ends in the number of steps
_DREAMER_NAME = re.compile(r"[0-9]{8}T[0-9]{6}-\w+-(len)?[0-9]+")
_BOOKKEEPING = ("is_first", "is_last", "stepid", "id", "reset")
_NO_STATE = re.compile(r"logprob|log|log_.*|dyn|enc|dec|consec|(file_)?discount|is_terminal")


def matches(container: Container, options: ReadOptions) -> bool:
    if container.kind and "action" not in container.members:
        return False
    path, arrays = _sample(container, options)
    if options.format == "drq" or not _has_even_rows(arrays):
        return options.format == "drq" and bool(arrays)
    if any(has_usual_name(name, "next_obs") for name in arrays):
        return False
    is_like = "discount" in arrays and bool(arrays.keys() & {"observation", "image"})
    says_more = any(name == "is_first" or has_usual_name(name, *END_ROLES) for name in arrays)
    return _is_named(path, arrays) or (is_like and not says_more and _starts_idle(arrays))


def read(container: Container, options: ReadOptions) -> EpisodeList:
    path, first = _sample(container, options)
    is_dreamers = "is_first" in first or bool(_DREAMER_NAME.fullmatch(path.stem))
    if _has_even_rows(first) and not _starts_idle(first):
        because = "an episode's first action and reward are not 0, as a dummy row's would be"
        options.report_guess(DUMMY_ROW, REWARD_FIRST if is_dreamers else STEPS, because)
    elif not _is_named(path, first) and options.format is None:
        because = "its first row looks like DrQ-v2's dummy, but it is not named as those files are"
        options.report_guess(DUMMY_ROW, STEPS, because)
    return from_files(
        container,
        functools.partial(adapted, options),
        names=functools.partial(names, options),
        rows=DUMMY_ROW,
        states=states(first),
        format="dreamer" if is_dreamers else "drq",
    )


def adapted(options: ReadOptions, arrays: Fields) -> Fields:
    """The arrays with `terminated`, and without what only served the producer's own buffer."""
    asked = {*options.columns.values(), *(options.fields or ())}
    kept = {name: arrays[name] for name in arrays if name not in _BOOKKEEPING or name in asked}
    if "is_terminal" in kept.keys() - asked:
        kept["terminated"] = kept.pop("is_terminal")
    if "discount" in kept.keys() - asked:
        kept["file_discount"] = kept.pop("discount")  # as a batch has a discount of its own
    if "is_terminal" not in arrays and shape_of(arrays.get("discount")):
        kept.setdefault("terminated", _ends_in_zero(arrays["discount"]))
    return kept


def names(options: ReadOptions, arrays: Fields) -> Names:
    """Dreamer keeps the parts of an observation beside the action, under their own names."""
    seen = {name: arrays[name] for name in states(arrays) if not isinstance(arrays[name], Text)}
    return loose_observations(seen, options)


def states(arrays: Fields) -> list[str]:
    """The names of the arrays that came with the observation."""
    return [name for name in arrays if name not in _BOOKKEEPING and not _NO_STATE.fullmatch(name)]


def _sample(container: Container, options: ReadOptions) -> tuple[Path, Fields]:
    if container.kind:
        return container.path or Path(), container.arrays
    return files.sample if (files := files_of(container, options)) else (Path(), {})


def _is_named(path: Path, arrays: Fields) -> bool:
    length = _DRQ_NAME.fullmatch(path.stem)
    has_length = length is not None and shape_of(arrays.get("action"))[:1] == (int(length[1]) + 1,)
    is_named = has_length or _DREAMER_NAME.fullmatch(path.stem) is not None
    return is_named and bool(arrays.keys() & {"discount", "is_first"})


def _has_even_rows(arrays: Fields) -> bool:
    rows = shape_of(arrays.get("action"))[:1]
    return rows not in ((), (0,)) and shape_of(arrays.get("reward")) in (rows, (*rows, 1))


def _starts_idle(arrays: Fields) -> bool:
    return not (np.any(arrays["action"][:1]) or np.any(arrays["reward"][:1]))


def _ends_in_zero(discount: Array) -> Array:
    """Flags that are set on the last row if its discount is 0."""
    rows = discount.shape[0]
    return Block((rows,), np.dtype(bool), lambda: flag_on_last(rows, not discount[-1:].any())[:])
