"""Arrays shaped (episode, time, ...), as in HER's and GAIL's demonstration files."""

import functools
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Array, Block, RowRange, Text, flag_on_last, part_of, shape_of
from replaybank._formats.columns import BOUNDARIES, FLAGS, Columns, Names, match_names
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import read_flags
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, leaves, map_leaves

_LENGTHS = ("lengths", "length", "lens", "episode_lengths", "ep_lens", "traj_lengths", "seq_lens")
_MASKS = ("mask", "valid", "valids", "filled", "attention_mask")
_FLOATS = (np.float32, np.float64)
_SAY_WHICH = 'pass format="episode-arrays" if its axes are (episode, time, ...)'


def matches(container: Container, options: ReadOptions) -> bool:
    if container.kind is None:
        return False
    return options.format is not None or _has_episode_axis(container.arrays, options)


def _has_episode_axis(arrays: Fields, options: ReadOptions) -> bool:
    """Judges by rewards and flags, which have one value a step, or else by a final observation."""
    roles = match_names(arrays, options.columns, _names(arrays)).roles
    action, obs = (_first_shape(roles.get(r, roles.get("next_obs"))) for r in ("action", "obs"))
    if "action" not in roles or len(action) < 2 or len(obs) < 2 or obs[0] != action[0]:
        return False
    scalars = [_first_shape(roles[role]) for role in roles.keys() & {"reward", *FLAGS}]
    if any(shape[:2] == action[:2] and action[1] > 1 for shape in scalars):
        return True
    if action[1] < 2 or obs[1] - action[1] not in (0, 1) or len(obs) < 3:
        return False
    if _next_obs_follows(roles, axis=0):
        return False
    ambiguity = f"its observations {obs} and actions {action} can be read in two ways"
    advice = f'{_SAY_WHICH}, or format="flat" if each row is one step'
    if scalars or roles.keys() & BOUNDARIES:
        if len(action) > 2 and "next_obs" not in roles:  # flags may be one for each episode
            options.diagnostics.report(
                "ambiguous-layout", f"{ambiguity}, and each row was taken as a step", advice
            )
        return False
    if list(arrays) == ["array"] or _lengths_name(arrays, action[0]):
        return True
    # Stacks of frames follow along the second axis too, but their actions have no such axis.
    if len(action) > 2 and (obs[1] > action[1] or _next_obs_follows(roles, axis=1)):
        return True
    if len(action) == 2 and len(obs) > 3 and getattr(roles["action"], "dtype", None) in _FLOATS:
        return False  # a vector of actions, beside images of about as many channels
    raise FormatError(f"{ambiguity}; {advice}")


def _next_obs_follows(roles: Fields, axis: int) -> bool:
    """Whether the first row's next_obs is the obs one further along this axis."""
    obs, next_obs = ([*leaves(roles.get(role)), None][0] for role in ("obs", "next_obs"))
    shape = shape_of(obs)
    if shape != shape_of(next_obs) or len(shape) < 2 or min(shape[:2]) < 2:
        return False
    first, after = obs[:2], next_obs[:1][0]  # type: ignore[index]
    return np.array_equal(*((after, first[1]) if axis == 0 else (after[:-1], first[0, 1:])))


def read(container: Container, options: ReadOptions) -> EpisodeList:
    arrays = container.arrays
    columns = match_names(arrays, options.columns, _names(arrays))
    action = _first_shape(columns.roles.get("action"))
    if len(action) < 2:
        raise FormatError(
            'it has no actions shaped (episode, time, ...); name them with columns={"action": ...}'
        )
    count, horizon = action[:2]
    for role, array in columns.roles.items():
        for shape in map(shape_of, leaves(array)):
            if shape and shape[0] != count:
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
        if role in FLAGS and shape_of(arrays.get(name)) == (count,)
    }

    def episode(at: int) -> Fields:
        length = int(lengths[at])
        rows: Fields = map_leaves(functools.partial(_item, action, at, length), split)
        return rows | {name: flag_on_last(length, flags[at]) for name, flags in ends.items()}

    return EpisodeList(range(count), episode, _names(arrays))


def _names(arrays: Fields) -> Names:
    """OpenAI Baselines' letters, if it has them, as a goal-conditioned environment's keys."""
    if not {"o", "u"} <= arrays.keys():
        return {}
    goals = {"obs.observation": "o", "obs.achieved_goal": "ag", "obs.desired_goal": "g"}
    return {
        **(goals if arrays.keys() & {"ag", "g"} else {"obs": "o"}),
        "action": "u",
        "reward": "r",
    }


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
    for name, array in others.items():
        if name.lower() in _MASKS and shape_of(array) in ((count, horizon), (count, horizon, 1)):
            mask = array[:].reshape(count, horizon)
            lengths = np.count_nonzero(mask, axis=1)
            if np.array_equal(mask, np.arange(horizon) < lengths[:, None]):
                return lengths, name
    return np.full(count, horizon), None


def _refuse_inner_flags(columns: Columns) -> None:
    """Raises for flags inside rows: a sign of (time, environment) axes, of agents or of padding."""
    for role in FLAGS:
        if len(shape_of(columns.roles.get(role))) > 1 and columns.roles[role][:][:, :-1].any():
            raise FormatError(
                f"{columns.file_names[role]!r} is set before the end of the second axis, so that "
                f"may not be time. To take each row whole, {_SAY_WHICH}; padded episodes need an "
                "array 'lengths' or 'mask'"
            )


def _item(action: tuple[int, ...], at: int, length: int, array: Any) -> Any:
    """One episode's rows. An array with a row more than the actions keeps it."""
    shape = shape_of(array)
    if isinstance(array, Text) and array.rows.shape[0] == action[0]:  # a string for each episode
        return part_of(array, at, at + 1)
    if not shape:
        return array
    if len(shape) < 2 or shape[0] != action[0]:
        return np.empty(())
    whole: Array = Block(shape[1:], array.dtype, lambda: array[at : at + 1][0])
    spare = shape[1] - action[1]
    return RowRange(whole, 0, length + spare) if spare in (0, 1) else whole
