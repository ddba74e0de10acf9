"""Judges the values themselves: NaN, constants and repeats."""

from collections.abc import Collection, Iterator

import numpy as np

from replaybank._audit.finding import Finding, as_code, counted, some_of
from replaybank._audit.ranges import role_of
from replaybank._audit.samples import is_image
from replaybank._audit.source import Options
from replaybank._audit.survey import Survey

_LEARNT_FROM = ("obs", "action", "reward", "next_obs")
_FEWEST_STEPS, _TOO_LONG_FOR_CHANCE, _MOST_LISTED = 20, 50, 8


def not_finite(survey: Survey) -> Iterator[Finding]:
    for name, own in {**survey.ranges.fields, **survey.ranges.finals}.items():
        if not own.not_finite:
            continue
        spoilt = sorted(own.spoilt_episodes)
        advice, cure = _leaving_out(survey, spoilt)
        if (extra := role_of(name) not in _LEARNT_FROM) and not survey.source.is_checkpoint:
            advice, cure = _leaving_out_extras(survey)
        yield Finding(
            "warning" if extra else "error",
            "not-finite",
            f"{name} is NaN or infinite in {counted(own.not_finite, 'value')}, in "
            f"{counted(len(spoilt), 'episode')} ({some_of(spoilt)})"
            + ("; load refuses such rewards" if name == "reward" else ""),
            advice,
            cure,
            name,
            own.first_not_finite,
        )


def constants(survey: Survey) -> Iterator[Finding]:
    fields = survey.ranges.fields
    if "reward" in fields and fields["reward"].low == fields["reward"].high == 0:
        advice = 'if another column holds them, name it with columns={"reward": ...}'
        yield Finding("warning", "zero-rewards", "every reward is 0", advice, field="reward")
    if survey.episodes.lengths.sum() < _FEWEST_STEPS:
        return
    for name, own in fields.items():
        constant = np.flatnonzero(own.lows == own.highs).tolist()
        if role_of(name) not in ("obs", "action") or not constant:
            continue
        if len(constant) == own.lows.size:
            vital = name in ("obs", "action") or is_image(own.shape)
            message = f"{name} is the same at every step"
            yield Finding("warning" if vital else "note", "constant-dimension", message, field=name)
        elif not is_image(own.shape):
            yield Finding(
                "note",
                "constant-dimension",
                f"{name} never changes in {len(constant):,} of its {own.lows.size:,} dimensions "
                f"({some_of(constant)}), so dividing by its standard deviation gives NaN",
                "no option of load changes this; Stats.standardize keeps such dimensions finite",
                field=name,
            )


def discrete_actions_as_floats(survey: Survey) -> Iterator[Finding]:
    own = survey.ranges.fields.get("action")
    if survey.source.like is not None or own is None or own.lows.size != 1:
        return
    if own.dtype.kind == "f" and own.whole_numbers and 0 <= own.low < own.high:
        yield Finding(
            "note",
            "discrete-actions-as-floats",
            f"the actions are whole numbers from {own.low:g} to {own.high:g}, stored as floats",
            "if they are discrete, pass like=env to load them as integers",
            field="action",
        )


def duplicate_episodes(survey: Survey) -> Iterator[Finding]:
    originals, episodes = survey.duplicates.originals, survey.episodes
    # Among few states, short episodes repeat by chance.
    if all(
        own.whole_numbers for name, own in survey.ranges.fields.items() if role_of(name) == "obs"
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
            f"is a copy of {original}. Data was merged twice, or a seed reused",
            *_leaving_out(survey, originals),
            row=int(episodes.last_rows[copy] - episodes.lengths[copy]) + 1,
        )


def _repeats_a_block(originals: dict[int, int], count: int = 5) -> bool:
    """Whether several episodes in a row repeat as many others in their order."""
    return any(
        all(originals.get(copy + step) == original + step for step in range(count))
        for copy, original in originals.items()
    )


def _leaving_out_extras(survey: Survey) -> tuple[str, Options | None]:
    """All those that are not finite."""
    fields, source = survey.ranges.fields, survey.source
    unwanted = {*_LEARNT_FROM, *(role_of(name) for name, own in fields.items() if own.not_finite)}
    extras = [name for name in dict.fromkeys(map(role_of, fields)) if name not in unwanted]
    kept = [name for name in source.options.get("fields") or () if role_of(name) == "obs"]
    kept += [survey.file_names.get(name, name) for name in extras if name not in source.columns]
    cure = source.first_cure([{"fields": kept}])
    return f"to leave the field out, pass {as_code(cure)}" if cure else Finding.advice, cure


def _leaving_out(survey: Survey, numbers: Collection[int]) -> tuple[str, Options | None]:
    count, unwanted = len(survey.episodes), set(numbers)
    if not survey.can_pick_episodes or len(unwanted) == count:
        return "no option of load leaves out just these; mend the data, or use subset", None
    kept = [number for number in range(count) if number not in unwanted]
    if len(unwanted) > _MOST_LISTED:
        return "pass the others as episodes=; the cure in --json lists them", {"episodes": kept}
    code = f"[n for n in range({count}) if n not in {sorted(unwanted)}]"
    return f"to leave them out, pass episodes={code}", {"episodes": kept}
