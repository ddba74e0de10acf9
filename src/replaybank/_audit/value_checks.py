"""Judges the values: NaN, damaged frames, constants, repeats, and their fit to given spaces."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from replaybank._audit.finding import NO_CURE, WITHOUT_FRAMES, Finding, as_code, counted, some_of
from replaybank._audit.source import Options
from replaybank._audit.survey import Range, Survey, is_image
from replaybank._formats.arrays import shapes_agree
from replaybank._formats.columns import role_of
from replaybank._formats.load_checks import bounds_of
from replaybank._nested import named_leaves

_LEARNT_FROM = ("obs", "action", "reward", "next_obs")
_FEWEST_STEPS, _TOO_LONG_FOR_CHANCE, _MOST_LISTED = 20, 50, 8
_RESCALE = "no option of load rescales values; mend the data, or give the Sampler a transform="
_RARELY = 0.01


def not_finite(survey: Survey) -> Iterator[Finding]:
    for name, seen in {**survey.ranges.fields, **survey.ranges.finals}.items():
        if not seen.not_finite:
            continue
        affected = sorted(seen.affected_episodes)
        advice, cure = _leaving_out(survey, affected)
        if (extra := role_of(name) not in _LEARNT_FROM) and not survey.source.is_checkpoint:
            advice, cure = _leaving_out_extras(survey)
        yield Finding(
            "warning" if extra else "error",
            "not-finite",
            f"{name} is NaN or infinite in {counted(seen.not_finite, 'value')}, in "
            f"{counted(len(affected), 'episode')} ({some_of(affected)})"
            + ("; load refuses such rewards" if name == "reward" else ""),
            advice,
            cure,
            name,
            seen.first_not_finite,
        )


def flawed_cameras(survey: Survey) -> Iterator[Finding]:
    for name, flaws in survey.frames.flaws.items():
        for kind in dict.fromkeys(flaw.kind for flaw in flaws.values()):
            affected = sorted(episode for episode, flaw in flaws.items() if flaw.kind == kind)
            advice, cure = _leaving_out(survey, flaws)
            yield Finding(
                "error",
                kind,
                f"{name} lacks frames in {counted(len(affected), 'episode')} "
                f"({some_of(affected)}): {flaws[affected[0]].message}",
                advice if cure else WITHOUT_FRAMES,
                cure,
                name,
                episode=affected[0],
            )


def frames_not_decoded(survey: Survey) -> Iterator[Finding]:
    if (sampled := survey.sampled_cameras) and survey.source.frames != "all":
        yield Finding(
            "note",
            "frames-not-decoded",
            f"{sum(sampled.values()):,} of the {len(sampled) * survey.episodes.lengths.sum():,} "
            f"frames of {', '.join(sampled)} were decoded; damage inside the rest would not show",
            "to decode them all, pass --all-frames",
        )


def constants(survey: Survey) -> Iterator[Finding]:
    fields = survey.ranges.fields
    if "reward" in fields and fields["reward"].low == fields["reward"].high == 0:
        advice = 'if another column holds them, name it with columns={"reward": ...}'
        yield Finding("warning", "zero-rewards", "every reward is 0", advice, field="reward")
    if survey.episodes.lengths.sum() < _FEWEST_STEPS:
        return
    for name, seen in fields.items():
        constant = np.flatnonzero(seen.lows == seen.highs).tolist()
        if role_of(name) not in ("obs", "action") or not constant:
            continue
        if len(constant) == seen.lows.size:
            vital = name in ("obs", "action") or is_image(seen.shape)
            decoded = survey.sampled_cameras.get(name)
            if decoded == 1:
                continue
            where = f"in the {decoded} frames decoded" if decoded else "at every step"
            message = f"{name} is the same {where}"
            yield Finding("warning" if vital else "note", "constant-dimension", message, field=name)
        elif not is_image(seen.shape):
            yield Finding(
                "note",
                "constant-dimension",
                f"{name} never changes in {len(constant):,} of its {seen.lows.size:,} dimensions "
                f"({some_of(constant)}), so dividing by its standard deviation gives NaN",
                "no option of load changes this; Stats.standardize keeps such dimensions finite",
                field=name,
            )


def discrete_actions_as_floats(survey: Survey) -> Iterator[Finding]:
    seen = survey.ranges.fields.get("action")
    if survey.source.like is not None or seen is None or seen.lows.size != 1:
        return
    if seen.dtype.kind == "f" and seen.whole_numbers and 0 <= seen.low < seen.high:
        yield Finding(
            "note",
            "discrete-actions-as-floats",
            f"the actions are whole numbers from {seen.low:g} to {seen.high:g}, stored as floats",
            "if they are discrete, pass like=env to load them as integers",
            field="action",
        )


def duplicate_episodes(survey: Survey) -> Iterator[Finding]:
    originals, episodes = survey.duplicates.originals, survey.episodes
    # Among few states, short episodes repeat by chance.
    if all(
        seen.whole_numbers for name, seen in survey.ranges.fields.items() if role_of(name) == "obs"
    ):
        long = np.unique(episodes.lengths[list(originals)]).max(initial=0) >= _TOO_LONG_FOR_CHANCE
        if not long and not _repeats_a_block(originals):
            return
    if originals:
        copy, original = next(iter(originals.items()))
        yield Finding(
            "warning",
            "duplicate-episodes",
            f"an earlier episode's observations and actions are repeated exactly in "
            f"{counted(len(originals), 'episode')} ({some_of(list(originals))}); episode {copy} "
            f"is a copy of {original}. Data was merged twice, or a seed reused"
            + ". Cameras were not compared"
            * bool(survey.frames.cameras),
            *_leaving_out(survey, originals),
            row=int(episodes.first_rows[copy]),
        )


def _repeats_a_block(originals: dict[int, int], count: int = 5) -> bool:
    """Whether several episodes in a row repeat as many others in their order."""
    return any(
        all(originals.get(copy + step) == original + step for step in range(count))
        for copy, original in originals.items()
    )


def _leaving_out_extras(survey: Survey) -> tuple[str, Options | None]:
    """The advice and the options that leave out every extra field that is not finite."""
    fields, source = survey.ranges.fields, survey.source
    unwanted = {*_LEARNT_FROM, *(role_of(name) for name, seen in fields.items() if seen.not_finite)}
    extras = [name for name in dict.fromkeys(map(role_of, fields)) if name not in unwanted]
    kept = [name for name in source.options.get("fields") or () if role_of(name) == "obs"]
    kept += [survey.file_names.get(name, name) for name in extras if name not in source.columns]
    cure = source.first_cure([{"fields": kept}])
    return f"to leave the field out, pass {as_code(cure)}" if cure else NO_CURE, cure


def _leaving_out(survey: Survey, numbers: Collection[int]) -> tuple[str, Options | None]:
    count, unwanted = len(survey.episodes), set(numbers)
    if not survey.can_pick_episodes or len(unwanted) == count:
        return "no option of load leaves out just these; mend the data, or use subset", None
    kept = [number for number in range(count) if number not in unwanted]
    if len(unwanted) > _MOST_LISTED:
        return "pass the others as episodes=; the cure in --json lists them", {"episodes": kept}
    code = f"[n for n in range({count}) if n not in {sorted(unwanted)}]"
    return f"to leave them out, pass episodes={code}", {"episodes": kept}


def misfit(survey: Survey) -> Iterator[Finding]:
    if survey.misfit:
        yield Finding(
            "error",
            "space-mismatch",
            f"load refuses the data for this environment: {survey.misfit}",
            "check the environment and its wrappers, or pick other arrays with columns=",
        )


def outside_spaces(survey: Survey) -> Iterator[Finding]:
    steps = survey.episodes.lengths.sum()
    actions = {d.field: d.row for d in survey.diagnostics if d.kind == "outside-space"}
    for name, seen, space in _with_spaces(survey):
        excess = survey.outside.found.get(name)
        low, high = (np.broadcast_to(bound, space.shape).ravel() for bound in bounds_of(space))
        lows, highs = seen.lows.ravel(), seen.highs.ravel()
        beyond = np.maximum(low - lows, highs - high)
        if (excess is None and name not in actions) or not (beyond > 0).any():
            continue  # NaN alone, which has a finding of its own
        at = int(np.nanargmax(beyond))
        yield Finding(
            # Some environments leave their own space in the step that ends an episode.
            "warning" if excess and excess.rows < _RARELY * steps else "error",
            "outside-space",
            f"{name}{f'[{at}]' * (lows.size > 1)} runs from {lows[at]:.4g} to {highs[at]:.4g}, but "
            f"its space is [{low[at]:.4g}, {high[at]:.4g}]"
            + (f"; {counted(excess.rows, 'step')} are outside" if excess else ""),
            _RESCALE,
            field=name,
            row=excess.first_row if excess else actions[name],
        )


def wrong_scales(survey: Survey) -> Iterator[Finding]:
    for name, seen, space in _with_spaces(survey):
        if not hasattr(space, "low") or not -1 - 1e-5 <= seen.low < seen.high <= 1 + 1e-5:
            continue
        low, high = bounds_of(space)
        if name.startswith("action") and _normalised(seen, low.ravel(), high.ravel()):
            meant = "normalised for a policy, not as the environment takes them"
        elif is_image(seen.shape) and (high == 255).all() and seen.dtype.kind == "f":
            meant = "pixels divided by 255"
        else:
            continue
        yield Finding(
            "error",
            "wrong-scale",
            f"{name} runs from {seen.low:.4g} to {seen.high:.4g}, but its space is "
            f"[{low.min():.4g}, {high.max():.4g}]; the values seem to be {meant}",
            _RESCALE,
            field=name,
        )


def _normalised(seen: Range, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether actions reach 1 or -1 and stop there, though the space goes well beyond."""
    at_top = (seen.highs.ravel() > 0.95) & (high >= 1.5) & np.isfinite(high)
    at_bottom = (seen.lows.ravel() < -0.95) & (low <= -1.5) & np.isfinite(low)
    return bool((at_top | at_bottom).any())


def _with_spaces(survey: Survey) -> Iterator[tuple[str, Range, Any]]:
    if survey.source.like is None:
        return
    for name, space in named_leaves(
        dict(zip(("obs", "action"), survey.source.spaces, strict=True))
    ):
        seen = survey.ranges.fields.get(name)
        if seen is not None and shapes_agree(seen.shape, space.shape):
            yield name, seen, space
