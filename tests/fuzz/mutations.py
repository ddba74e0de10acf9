"""Small random changes to nested values, arrays, text and bytes. Nothing is changed in place."""

import json
import re

import numpy as np

NUMBERS = (0, 1, -1, 2, 3, 7, 255, 1000, 2**16, 2**31 - 1, 2**31, 2**32, 2**51, 2**63 - 1, -(2**63))
FLOATS = (0.5, -0.0, 1e-300, 1e300, float("nan"), float("inf"), -float("inf"))
NAMES = (
    *("obs", "observations", "next_obs", "state", "states", "next_state", "action", "actions"),
    *("reward", "rewards", "done", "dones", "terminals", "timeouts", "terminated", "truncated"),
    *("episode", "episode_starts", "episode_terminals", "next_known", "not_done", "step", "t"),
    *("env_id", "id", "mask", "lengths", "infos", "data", "meta", "next", "next.reward", "type"),
    *("obs_0", "obs_2", "obs2", "obs_1_1", "obs.a", "obs/a", "action.0", "_index_0", "_index_1"),
    *("demo_7", "episode_7", "0", "", " ", ".", "a.b", "a/b", "_x", "é\n", "\0", "\ud800", "²"),
)
TEXTS = (
    *("", " ", "nan", "-inf", "NA", "TRUE", "no", "1,5", "1.234", "1,234", "1 000", "1_0", "1e999"),
    *("9" * 30, "9" * 5000, "²", "٣", "[]", "[[]]", "[1, 2]", "[1 2 3]", "[[1], [2, 3]]", "(1)"),
    *("[" * 2000, "array([1., 2.])", "[1 ... 2]", "{}", '{"a": 1}', '"', "#", "total", "1j", "="),
    *("<f4", "<f16", "|b1", "<c8", "<i3", "|O", "|V0", "<U2", "uint8", "video", "image", "v3.0"),
    *("arrow", "hdf5", "Tuple", "Discrete", "../x", "{a:9d}", "x" * 300, "\0", "\ud800"),
)
DTYPES = ("?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "g", "c8", ">f4", ">i8", "S3", "U2")


def odd_value(rng):
    array = np.zeros([rng.randrange(4) for _ in range(rng.randrange(3))], rng.choice(DTYPES))
    others = (None, True, False, [], {}, [[]], [None], [1, 2], {"a": 1}, {"a": {}}, 10**400, array)
    return rng.choice(rng.choice((NUMBERS, FLOATS, TEXTS, others, others)))


def mutated(rng, value):
    """One change, anywhere in it."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        changed = value.copy()
        changed[key] = mutated(rng, value[key])
        return changed
    change = _CHANGES.get(type(value))
    return odd_value(rng) if change is None or rng.random() < 0.2 else change(rng, value)


def _of_dict(rng, members):
    key = rng.choice([*members] or ["a"])
    rest = {name: own for name, own in members.items() if name != key}
    member, name = members.get(key), rng.choice((*NAMES, *members))
    return rng.choice((rest, {**rest, name: member}, {**members, name: member}, {name: members}))


def _of_list(rng, items):
    at = rng.randrange(len(items) + 1)
    before, item, after = items[:at], items[at : at + 1], items[at + 1 :]
    shuffled, odd = rng.sample(items, len(items)), [odd_value(rng)]
    return rng.choice(
        (before, before + after, before + item * 2 + after, before + odd + item + after, shuffled)
    )


def _of_text(rng, text):
    if text.startswith('{"') and text.endswith("}") and rng.random() < 0.9:
        return json.dumps(mutated(rng, json.loads(text)), default=np.ndarray.tolist)
    return rng.choice((rng.choice(NAMES), rng.choice(TEXTS), text[:-1], text + rng.choice(TEXTS)))


def _of_number(rng, number):
    return rng.choice((number + 1, number - 1, number * 2, -number, rng.choice(NUMBERS)))


def _of_array(rng, array):
    rows, kind = np.atleast_1d(array), rng.randrange(4)
    if kind == 0:
        return rng.choice((rows[:-1], rows[1:], rows[:0], rows[:1], np.concatenate([rows, rows])))
    if kind == 1:
        shapes = (rows[..., None], rows[None], rows[..., :0], rows[..., :1], rows.T, rows.ravel())
        return rng.choice((*shapes, np.stack([rows, rows], -1), np.zeros((), array.dtype)))
    if kind == 2 or not array.size:
        return array.astype(rng.choice(DTYPES))
    changed, value = array.copy(), np.array(rng.choice((0, 1) * 8 + NUMBERS + FLOATS))
    place = slice(None) if rng.random() < 0.3 else rng.randrange(array.size)
    changed.reshape(-1)[place] = value.astype(array.dtype)
    return changed


def mutated_bytes(rng, data):
    at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 4, 8, 64))
    before, after, kind = data[:at], data[at + length :], rng.randrange(7)
    if kind == 0 and (numbers := list(re.finditer(rb"\d+", data))):
        found = rng.choice(numbers)
        return data[: found.start()] + b"%d" % rng.choice(NUMBERS) + data[found.end() :]
    if kind == 1:
        return rng.choice((before, before + after, data + data, data[at:]))
    if kind == 2:
        return before + rng.choice(TEXTS).encode(errors="replace") + data[at:]
    if kind == 3:
        return before + bytes([rng.choice(b'\0\xff\x7f\n,;"')]) * length + after
    return before + rng.randbytes(length) + after


_CHANGES = {
    dict: _of_dict,
    list: _of_list,
    str: _of_text,
    int: _of_number,
    float: _of_number,
    bytes: mutated_bytes,
    np.ndarray: _of_array,
}
