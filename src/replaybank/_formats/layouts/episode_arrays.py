"""Arrays shaped (episode, time, ...), as in HER's and GAIL's demonstration files."""

import functools
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Block, View, flag_on_last, shape_of
from replaybank._formats.columns import Columns, find_parts
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.findings import report
from replaybank._formats.flat_ends import read_flags
from replaybank._formats.part_names import with_defaults
from replaybank._formats.picking import picked
from replaybank._nested import Fields, leaves, map_leaves

_BASELINES_NAMES = {
    **{"obs.observation": "o", "obs.achieved_goal": "ag", "obs.desired_goal": "g"},
    **{"action": "u", "reward": "r"},
}
_LENGTHS = ("lengths", "length", "lens", "episode_lengths", "ep_lens", "traj_lengths", "seq_lens")
_MASKS = ("mask", "valid", "valids", "filled", "attention_mask")
_FLAGS = ("terminated", "truncated", "done")
_FLOATS = (np.float32, np.float64)
_SAY_WHICH = 'pass format="episode-arrays" if its axes are (episode, time, ...)'


def is_episode_arrays(arrays: Fields, options: ReadOptions) -> bool:
    """Rewards and flags tell, having one value a step; without them, a final observation does."""
    roles = find_parts(arrays, _with_names(arrays, options).columns).roles
    action, obs = (_first_shape(roles.get(r, roles.get("next_obs"))) for r in ("action", "obs"))
    if "action" not in roles or len(action) < 2 or len(obs) < 2 or obs[0] != action[0]:
        return False
    scalars = [_first_shape(roles[role]) for role in roles.keys() & {"reward", *_FLAGS}]
    if any(shape[:2] == action[:2] and action[1] > 1 for shape in scalars):
        return True
    if action[1] < 2 or obs[1] - action[1] not in (0, 1) or len(obs) < 3:
        return False
    if _next_obs_follows(roles, axis=0):
        return False
    doubt = f"its observations {obs} and actions {action} can be read in two ways"
    advice = f'{_SAY_WHICH}, or format="flat" if each row is one step'
    if scalars or roles.keys() & {"episode", "episode_start", "episode_end"}:
        if len(action) > 2 and "next_obs" not in roles:  # flags may be one for each episode
            report("ambiguous-layout", f"{doubt}, and each row was taken as a step", advice)
        return False
    if list(arrays) == ["array"] or _lengths_name(arrays, action[0]):
        return True
    # Stacks of frames follow along the second axis too, but their actions have no such axis.
    if len(action) > 2 and (obs[1] > action[1] or _next_obs_follows(roles, axis=1)):
        return True
    if len(action) == 2 and len(obs) > 3 and getattr(roles["action"], "dtype", None) in _FLOATS:
        return False  # a vector of actions, beside images of about as many channels
    raise FormatError(f"{doubt}; {advice}")


def _next_obs_follows(roles: Fields, axis: int) -> bool:
    """Whether the first row's next_obs is the obs one further along this axis."""
    obs, next_obs = ([*leaves(roles.get(role)), None][0] for role in ("obs", "next_obs"))
    shape = shape_of(obs)
    if shape != shape_of(next_obs) or len(shape) < 2 or min(shape[:2]) < 2:
        return False
    first, after = obs[:2], next_obs[:1][0]  # type: ignore[index]
    return np.array_equal(*((after, first[1]) if axis == 0 else (after[:-1], first[0, 1:])))


def read_episode_arrays(arrays: Fields, options: ReadOptions) -> Dataset:
    options = _with_names(arrays, options)
    columns = find_parts(arrays, options.columns)
    action = _first_shape(columns.roles.get("action"))
    if len(action) < 2:
        raise FormatError(
            'it has no actions shaped (episode, time, ...); name them with columns={"action": ...}'
        )
    count, horizon = action[:2]
    for role, array in columns.roles.items():
        for shape in (s for s in map(shape_of, leaves(array)) if s and s[0] != count):
            raise FormatError(
                f"{role!r} has {shape[0]:,} episodes, but there are {count:,} of actions"
            )
    lengths, marker = _lengths(columns.others, count, horizon)
    if options.format is None and marker is None:
        _refuse_inner_flags(columns)
    split = {name: member for name, member in arrays.items() if name != marker}
    ends = {
        name: read_flags(name, arrays[name])
        for role, name in columns.file_names.items()
        if role in _FLAGS and shape_of(arrays.get(name)) == (count,)
    }
    episodes = []
    for at in picked(options.episodes, count):
        length = int(lengths[at])
        rows = map_leaves(functools.partial(_item, action, at, length), split)
        rows |= {name: flag_on_last(length, flags[at]) for name, flags in ends.items()}
        episodes.append(Episode(str(at), rows))
    return read_episodes(episodes, options)


def _with_names(arrays: Fields, options: ReadOptions) -> ReadOptions:
    """OpenAI Baselines' letters, under the keys of a goal-conditioned environment."""
    if not {"o", "u"} <= arrays.keys():
        return options
    names = {ours: theirs for ours, theirs in _BASELINES_NAMES.items() if theirs in arrays}
    if names.keys().isdisjoint({"obs.achieved_goal", "obs.desired_goal"}):
        names["obs"] = names.pop("obs.observation")
    return with_defaults(options, names)


def _first_shape(member: Any) -> tuple[int, ...]:
    return max(map(shape_of, leaves(member)), key=len, default=())


def _lengths_name(arrays: Fields, count: int) -> str | None:
    found = (n for n in arrays if n.lower() in _LENGTHS and shape_of(arrays[n]) == (count,))
    return next(found, None)


def _lengths(others: Fields, count: int, horizon: int) -> tuple[np.ndarray, str | None]:
    """How many of each episode's rows are not padding, and the array that says so."""
    if name := _lengths_name(others, count):
        lengths = others[name][:]
        if lengths.dtype.kind == "c" or not np.isin(lengths, np.arange(horizon + 1)).all():
            raise FormatError(f"{name!r} must be whole numbers up to {horizon}, the padded length")
        return lengths, name
    for name in (name for name in others if name.lower() in _MASKS):
        if shape_of(others[name]) in ((count, horizon), (count, horizon, 1)):
            mask = others[name][:].reshape(count, horizon)
            lengths = np.count_nonzero(mask, axis=1)
            if np.array_equal(mask, np.arange(horizon) < lengths[:, None]):
                return lengths, name
    return np.full(count, horizon), None


def _refuse_inner_flags(columns: Columns) -> None:
    """They are the sign of (time, environment) axes, of several agents, or of padding."""
    for role in (role for role in _FLAGS if len(shape_of(columns.roles.get(role))) > 1):
        if columns.roles[role][:][:, :-1].any():
            raise FormatError(
                f"{columns.file_names[role]!r} is set before the end of the second axis, so that "
                f"may not be time. To take each row whole, {_SAY_WHICH}; padded episodes need an "
                "array 'lengths' or 'mask'"
            )


def _item(action: tuple[int, ...], at: int, length: int, array: Any) -> Any:
    """One episode's rows. An array with a row more than the actions keeps it."""
    shape = shape_of(array)
    if not shape:
        return array
    if len(shape) < 2 or shape[0] != action[0]:
        return np.empty(())
    whole: Array = Block(shape[1:], array.dtype, lambda: array[at : at + 1][0])
    spare = shape[1] - action[1]
    return View(whole, 0, length + spare) if spare in (0, 1) else whole
