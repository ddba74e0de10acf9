"""The usual names of a step's parts, and `columns=`, which gives others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaybank._errors import InputError, InputTypeError
from replaybank._formats.dataset import ReadOptions

UNAMBIGUOUS_TERMINATED = ("terminated", "terminations", "terminateds")
USUAL_NAMES = {
    "obs": ("obs", "observations", "observation", "obs_old"),
    "action": ("actions", "action", "acts", "act", "acs"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_obs", "next_observations", "next_observation"),
        *("obs_new", "new_obs", "obs_next", "obs2"),
    ),
    "terminated": (*UNAMBIGUOUS_TERMINATED, "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "truncateds", "timeouts", "timeout"),
    "done": ("dones", "done", "dones_float"),
    "episode_start": ("episode_starts", "episode_start"),
    "episode_end": ("episode_terminals", "episode_end"),
    "episode": ("episode", "episode_id", "episode_ids", "episode_index", "eps_id"),
    "next_known": ("next_known",),
}
# Beside observations, "states" are the simulator's; they are the observations only by default.
STATE_NAMES = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}


def checked_columns(columns: Any) -> dict[str, str | None]:
    if columns is None:
        return {}
    if isinstance(columns, Mapping):
        columns = {ours: _with_commas(theirs) for ours, theirs in columns.items()}
    if not isinstance(columns, Mapping) or not all(
        isinstance(ours, str) and isinstance(theirs, str | None) for ours, theirs in columns.items()
    ):
        raise InputTypeError('columns must map our field names to the file\'s, as {"obs": "s"}')
    # A key such as "terminals" means that part, and not a new extra field.
    roles = {usual: role for role, names in USUAL_NAMES.items() for usual in names}
    checked = {}
    for ours, theirs in columns.items():
        head, dot, rest = ours.partition(".")
        checked[roles.get(head, head) + dot + rest] = theirs
    for ours in checked:
        if len(checked) < len(columns) or any(other.startswith(f"{ours}.") for other in checked):
            raise InputError(f"columns gives a field twice, among {list(columns)}")
    return checked


def _with_commas(theirs: Any) -> Any:
    """A list of a table's columns, as the command takes it."""
    is_names = isinstance(theirs, list | tuple) and all(isinstance(name, str) for name in theirs)
    return ",".join(theirs) if is_names else theirs


def with_defaults(options: ReadOptions, defaults: Mapping[str, str]) -> ReadOptions:
    """Adds a format's own names for the parts, wherever the caller has not spoken."""
    given = options.columns
    parts = {ours.partition(".")[0] for ours in given}
    own = {
        ours: theirs
        for ours, theirs in defaults.items()
        if ours.partition(".")[0] not in parts
        and theirs not in given.values()
        and given.get(theirs, theirs) is not None
    }
    return replace(options, columns={**own, **given})


def has_usual_name(name: str, *roles: str) -> bool:
    """Whether `name` would be taken for one of these parts, or with none named, for any."""
    return any(name.lower() in USUAL_NAMES[role] for role in roles or USUAL_NAMES)
