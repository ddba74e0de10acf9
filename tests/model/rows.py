"""From a window's steps to the row that the documentation promises."""

import numpy as np

from replaybank._nested import map_leaves

STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "bonus", "cost")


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


def timed_out(step, view):
    """The step with the flags that the view gives it."""
    if view.timeouts == "terminate" and step["truncated"]:
        return {**step, "terminated": True, "truncated": False}
    return step


def following(step, episode, name):
    """That field of the step which starts at this one's next_obs."""
    return zeros_like(step[name]) if step["terminated"] else episode[step["t"] + 1][name]


def folded(view, window, episode):
    last, gamma = window[-1], view.gamma
    row = {name: last[name] for name in ("next_obs", "terminated")}
    for name in ("reward", *view.fold):
        row[name] = sum((gamma if k else 1) ** k * step[name] for k, step in enumerate(window))
    if gamma is not None:
        row["discount"] = 0 if last["terminated"] or next_unknown(last) else gamma ** len(window)
    if view.next_fields:
        row["next"] = {name: following(last, episode, name) for name in view.next_fields}
    return row


def transition_row(view, window, episode, names):
    window = [timed_out(step, view) for step in window]
    first, last = window[0], window[-1]
    row = {name: first[name] for name in names}
    row.update(folded(view, window, episode), truncated=last["truncated"])
    if not view.require_next:
        row["next_known"] = last["next_known"]
    if view.next_action:
        row["next_action"] = following(last, episode, "action")
    if view.one_step:
        row["one_step"] = folded(view, [first], episode)
    if view.chunk:
        missing = view.n_step - len(window)
        row["action"] = np.array([step["action"] for step in window] + [0] * missing)
        row["chunk_mask"] = np.array([True] * len(window) + [False] * missing)
    return row


def sequence_row(view, window, drawn, episode, names):
    def at(place):
        real = 0 <= place < len(window)
        step = window[min(max(place, 0), len(window) - 1)]
        values = {name: step[name] for name in (*names, "next_known")}
        if view.next_action:
            values["next_action"] = following(step, episode, "action")
        values = values if real or view.pad == "edge" else zeros_like(values)
        return {**values, "mask": real, "step_id": step["id"] if real else -1}

    row = stack([at(place) for place in range(drawn - view.burn_in, drawn + view.length)])
    for name in ("obs", "next_obs"):
        row[name] = map_leaves(lambda leaf: leaf[: view.obs_steps], row[name])
    return row


def element(step, before, names):
    """An observation with what led to it. `step` is None at an end, and `before` at a start."""
    led = {name: before[name] if before else 0 for name in ("action", "reward")}
    own = {name: step[name] if step else zeros_like(before[name]) for name in names}
    return {
        **own,
        **led,
        "obs": step["obs"] if step else before["next_obs"],
        "is_first": before is None,
        "is_last": step is None,
        "is_terminal": step is None and before["terminated"],
        "obs_known": step is not None or before["next_known"],
        "mask": True,
        "step_id": step["id"] if step else -1,
    }


def timesteps_row(view, elements):
    filler = elements[-1] if view.pad == "edge" else zeros_like(elements[-1])
    padding = [{**filler, "mask": False, "step_id": -1}] * (view.length - len(elements))
    return stack(elements + padding)
