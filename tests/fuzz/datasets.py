"""Opens a damaged dataset as a user would: with load or the command, and with some options."""

import numpy as np

from fuzz.files import write_damaged
from fuzz.mutations import NAMES
from replaybank import Sampler, load
from replaybank._audit.audit import audit
from replaybank._audit.source import AuditedData
from replaybank._audit.survey import survey_of
from replaybank._cli.output import field_rows, overview_rows, summary_of
from replaybank._formats.registry import format_names
from replaybank._formats.row_orders import ROW_ORDERS

_PARTS = ("obs", "obs.a", "action", "reward", "next_obs", "terminated", "done", "episode", "extra")


def steps():
    """Three episodes of four steps, under D4RL's names."""
    t, episode = np.arange(12) % 4, np.arange(12) // 4
    obs = np.stack([episode, t / 2], 1).astype(np.float32)
    return {
        "observations": obs,
        "actions": t % 2,
        "rewards": t / 4,
        "next_observations": obs + np.float32([0, 0.5]),
        "terminals": (t == 3) & (episode == 1),
        "timeouts": (t == 3) & (episode != 1),
    }


def without(members, *names):
    return {name: member for name, member in members.items() if name not in names}


def prepare(rng, folder, seeds):
    """Each seed is its files, and the options with which they load."""
    files, options = rng.choice(seeds)
    write_damaged(rng, folder, files)
    path = folder / next(iter(files)) if len(files) == 1 else folder
    options = {**options, **_odd_option(rng)} if rng.random() < 0.3 else options
    use = _audit if rng.random() < 0.25 else _load
    return lambda: use(path, options)


def _odd_option(rng):
    name = rng.choice(NAMES[:22]) + rng.choice(("", "", "", "[0]", "[0:1]"))
    return rng.choice(
        (
            {"time_limit": rng.choice((1, 3, 4))},
            {"episodes": rng.choice(([1], [2, 0], slice(1, None), "train"))},
            {"fields": rng.choice(([], ["obs.a"], [name]))},
            {"columns": {rng.choice(_PARTS): rng.choice((name, name, None))}},
            {"columns": {"obs": None, "next_obs": rng.choice(("obs", "observations"))}},
            {"rows": rng.choice(list(ROW_ORDERS))},
            {"lazy": True},
            {"image_size": (8, 8), "lazy": rng.random() < 0.5},
            {"format": rng.choice(format_names())},
        )
    )


def _load(path, options):
    buffer = load(path, progress=False, **options)
    assert sum(episode.size for episode in buffer.episodes) == len(buffer) == buffer.capacity
    Sampler(buffer, seed=0).sample(4)
    buffer.episodes.table()


def _audit(path, options):
    survey = survey_of(AuditedData(path, options))
    audit(survey)
    summary = summary_of(survey)
    overview_rows(summary, 80), field_rows(summary)
