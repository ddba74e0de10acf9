"""What the names of a table's columns say, however they are spelled."""

import re

from replaybank._formats.columns import FLAGS, has_usual_name, names_a_task
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.load_checks import may_be_overlooked

Key = tuple[str, ...]  # a column's name, and then the path through any objects inside it

COUNTERS = (
    *("step", "t", "timestep", "time_step", "step_index", "step_idx", "step_id", "step_number"),
    *("step_num", "episode_step", "frame_index", "transition_number"),
)
STREAMS = (
    *("env", "env_id", "env_index", "env_idx", "worker", "worker_id", "worker_index"),
    *("agent_id", "agent_index"),
)
_ROLES = ("obs", "action", "reward", "next_obs", *FLAGS, "episode", "episode_start", "episode_end")
# columns.py takes these only when it finds no better name.
_FALLBACKS = {
    **dict.fromkeys(("state", "states"), "state"),
    **dict.fromkeys(("next_state", "next_states"), "next_state"),
    **dict.fromkeys(("not_done", "not_dones"), "not_done"),
    "next_known": "next_known",
}
_ALIASES = {
    **dict.fromkeys(("state_feature", "current_state"), "state"),
    **dict.fromkeys(("next_state_feature", "new_state", "state_next"), "next_state"),
    **dict.fromkeys(("ep", "ep_id", "episode_number", "episode_num", "episode_no"), "episode"),
    **dict.fromkeys(("episode_idx", "traj_id", "trajectory_id", "trajectory"), "episode"),
    **dict.fromkeys(("traj", "traj_idx", "traj_index", "trajectory_index"), "episode"),
    **dict.fromkeys(("rollout", "rollout_id", "demo_id", "demo_index"), "episode"),
    **dict.fromkeys(("termination", "term"), "terminated"),
    **dict.fromkeys(("truncation", "trunc", "time_out", "time_outs", "timed_out"), "truncated"),
    **{f"is_{flag}": flag for flag in FLAGS},
}
_NUMBER_AT_END = re.compile(r"(?:[_. -]?(?<!\d)(\d{1,9})|\[(\d{1,9})\])$")
_LONGEST_NAME = 256  # longer ones are kept, but mean nothing


def tidy(name: str) -> str:
    return name.strip("\ufeff\u200b \t\r\n\xa0").strip('"').strip()


def plain(name: str) -> str:
    """A name in snake case: "Next Obs", "next-obs" and "nextObs" give "next_obs"."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def usual_spelling(name: str) -> str:
    return _ALIASES.get(plain(name), plain(name))


def role_named(name: str) -> str | None:
    """The role that a name stands for as it is written."""
    if name.lower() in _FALLBACKS:
        return _FALLBACKS[name.lower()]
    return next((role for role in _ROLES if has_usual_name(name, role)), None)


def split_number(name: str) -> tuple[str, tuple[int, ...]]:
    """A name's stem and the numbers after it: "obs_1_2" gives ("obs", (1, 2))."""
    numbers: tuple[int, ...] = ()
    while len(name) <= _LONGEST_NAME and len(numbers) < 4 and not has_usual_name(name, "next_obs"):
        found = _NUMBER_AT_END.search(name)
        if found is None or found.start() == 0:
            break
        name, numbers = name[: found.start()], (int(found[1] or found[2]), *numbers)
    return (name[:3], (2,)) if name.lower() == "obs2" and not numbers else (name, numbers)


def split_groups(name: str) -> Key:
    """A name's path: "obs.arm" and "obs/arm" give ("obs", "arm")."""
    parts = tuple(re.split(r"[./]", name))
    return parts if all(re.fullmatch(r"\w[\w -]*", part) for part in parts) else (name,)


class Names:
    """Judges names in the light of columns= and fields=."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._given = {
            name: ours.partition(".")[0]
            for ours, theirs in options.columns.items()
            if theirs is not None
            for name in (theirs, re.sub(r"\[[-\d:]*\]$", "", theirs), *theirs.split(","))
        }
        self.in_columns = {name for name in options.columns.values() if name is not None}
        self.asked = {*self._given, *(options.fields or ())}

    def part_of(self, name: str) -> str | None:
        """The role that a column is, or belongs to."""
        stem = split_number(name)[0]
        for spelling in (name, stem, split_groups(stem)[0]):
            if part := self._given.get(spelling) or role_named(usual_spelling(spelling)):
                return part
        return None

    def is_whole_part(self, name: str) -> bool:
        return name in self.asked or role_named(usual_spelling(name.replace(".", "_"))) is not None

    def is_label(self, key: Key) -> bool:
        """Whether its values are names, which need only be told apart."""
        name = ".".join(key)
        if name in self._given:
            return self._given[name] == "episode"
        return role_named(usual_spelling(name)) == "episode" or plain(name) in STREAMS

    def is_wanted(self, key: Key) -> bool:
        fields, path = self._options.fields, (*split_groups(key[0]), *key[1:])
        if fields is None or plain(key[0]) in (*COUNTERS, *STREAMS) or names_a_task(path[-1]):
            return True
        heads = {split_groups(name)[0] for name in self.asked}
        return bool(path[0] in heads or self.part_of(key[0]) or may_be_overlooked(".".join(key)))

    def is_kept(self, name: str) -> bool:
        """Whether fields= keeps this extra."""
        fields = self._options.fields
        return fields is None or any(f"{name}.".startswith(f"{field}.") for field in fields)

    def is_ignored(self, name: str) -> bool:
        """Whether columns= gives it a use of its own, or none."""
        return name in self._given or self._options.columns.get(name.lower(), "") is None
