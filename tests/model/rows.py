"""From a window's steps to the row that the documentation promises."""

import numpy as np

from replaybank._nested import map_leaves

STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "bonus")


def stack(values):
    return map_leaves(lambda *parts: np.stack(parts), *values)


def zeros_like(value):
    return map_leaves(np.zeros_like, value)


def next_unknown(step):
    """Nothing may bootstrap from it, and it has no termination to make up for that."""
    return not step["next_known"] and not step["terminated"]


def with_goal(step, goal, hindsight):
    arguments = (step["next_obs"]["achieved_goal"], goal, {"bonus": step["bonus"]})
    changed = {
        **step,
        "obs": {**step["obs"], "desired_goal": goal},
        "next_obs": {**step["next_obs"], "desired_goal": goal},
        "reward": hindsight.reward(*arguments),
    }
    if hindsight.terminated:
        changed["terminated"] = hindsight.terminated(*arguments)
        changed["truncated"] = (step["terminated"] or step["truncated"]) and not changed[
            "terminated"
        ]
    return changed


def relabelled(window, drawn, goal, hindsight):
    window = [with_goal(step, goal, hindsight) for step in window if step["next_known"]]
    ends = [place for place, step in enumerate(window) if step["terminated"]]
    start = max((place + 1 for place in ends if place < drawn), default=0)
    stop = min((place + 1 for place in ends if place >= drawn), default=len(window))
    return window[start:stop], drawn - start


def folded(window, gamma):
    last = window[-1]
    row = {name: last[name] for name in ("next_obs", "terminated")}
    row["reward"] = sum((gamma if k else 1) ** k * step["reward"] for k, step in enumerate(window))
    if gamma is not None:
        row["discount"] = 0 if last["terminated"] or next_unknown(last) else gamma ** len(window)
    return row


def transition_row(view, window, episode, names):
    first, last = window[0], window[-1]
    row = {name: first[name] for name in names}
    row.update(folded(window, view.gamma), truncated=last["truncated"])
    if not view.require_next:
        row["next_known"] = last["next_known"]
    if view.next_action:
        row["next_action"] = 0 if last["terminated"] else episode[last["t"] + 1]["action"]
    if view.one_step:
        row["one_step"] = folded([first], view.gamma)
    return row


def sequence_row(view, window, drawn, names):
    def at(place):
        real = 0 <= place < len(window)
        step = window[min(max(place, 0), len(window) - 1)]
        values = {name: step[name] for name in (*names, "next_known")}
        values = values if real or view.pad == "edge" else zeros_like(values)
        return {**values, "mask": real, "step_id": step["id"] if real else -1}

    row = stack([at(place) for place in range(drawn - view.burn_in, drawn + view.length)])
    for name in ("obs", "next_obs"):
        row[name] = map_leaves(lambda leaf: leaf[: view.obs_steps], row[name])
    return row
