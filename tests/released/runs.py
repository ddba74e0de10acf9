"""Runs a scenario from each starting point, and describes what it shows as plain data.

The writer and the tests both go through here. Everything happens in the working directory.
"""

import hashlib
import io
import json
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import lz4.frame
import numpy as np

import replaybank as rb
from released.scenarios import SCRATCH
from released.scenarios.core import contents

ARCHIVE = "fixtures.tar.xz"
SEED, OTHER_SEED = 7, 99
LONGEST_LISTED = 600  # of larger arrays a digest is kept


def described(thing, path=""):
    """A row of [path, type, shape, values] for each container and leaf, in order."""
    if isinstance(thing, Mapping | tuple | list):
        pairs = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        rows = [row for key, child in pairs for row in described(child, f"{path}/{key}")]
        return [[path, type(thing).__name__, [len(thing)], None], *rows]
    if isinstance(thing, Exception):  # its wording and private classes may change
        kinds = [
            k for k in type(thing).__mro__ if k.__name__ in rb.__all__ or k.__module__ == "builtins"
        ]
        return [[path, "error", [], sorted(kind.__name__ for kind in kinds)]]
    if not hasattr(thing, "dtype"):
        return [[path, type(thing).__name__, [], thing]]
    array = np.asarray(thing)
    values = (array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist()
    if array.size > LONGEST_LISTED:
        values = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    return [[path, f"{type(thing).__name__} {array.dtype}", list(array.shape), values]]


def turns(scenario, subject, first, stop):
    return [
        row
        for turn in range(first, stop)
        for row in described(scenario.play(subject, turn), f"turn {turn}")
    ]


def start(scenario, checkpoint):
    """The subject when it is saved, and what it has shown.

    It is also saved two turns earlier, so the checkpoint has several chunks and updated columns.
    """
    subject, rows = scenario.build(SEED), []
    earlier = max(scenario.before - 2, 0)
    for first, stop in ((0, earlier), (earlier, scenario.before)):
        rows += turns(scenario, subject, first, stop)
        if scenario.target:
            rb.save(scenario.target(subject), checkpoint)
    return subject, rows


def go_on(scenario, subject):
    return turns(scenario, subject, scenario.before, scenario.before + scenario.after)


def fresh(scenario, checkpoint):
    subject, rows = start(scenario, checkpoint)
    return rows + go_on(scenario, subject)


def restored(scenario, checkpoint):
    subject = scenario.build(OTHER_SEED)
    rb.restore(scenario.target(subject), checkpoint)
    return go_on(scenario, subject)


def loaded(checkpoint):
    """The checkpoint of one buffer, opened as data. Its newest steps may lack annotations."""
    buffer = rb.load(checkpoint)
    older = buffer.read(buffer.ids[:-8])
    for name in ("value", "latent"):
        if name in older:
            buffer.annotate(name, None)
    return described({"older": older, **contents(buffer)})


class Pickler(pickle.Pickler):
    """Keeps a buffer's `directory`, which is an absolute path, out of the pickle."""

    def persistent_id(self, thing):
        return SCRATCH if type(thing) is str and thing == os.path.realpath(SCRATCH) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return os.path.realpath(name)


def unpickled(scenario, data):
    return go_on(scenario, Unpickler(io.BytesIO(data)).load())


def stored(checkpoint):
    """The manifest with each part's arrays in place of its name, read without replaybank.

    Names are digests of bytes, which differ between versions of zipfile, NumPy and LZ4.
    """

    def opened(node):
        if isinstance(node, dict):
            return {key: opened(child) for key, child in node.items()}
        if isinstance(node, list):
            return [opened(child) for child in node]
        if not isinstance(node, str) or not re.fullmatch(r"[0-9a-f]{64}\.npz(\.lz4)?", node):
            return node
        data, is_packed = Path(checkpoint, "parts", node).read_bytes(), node.endswith(".lz4")
        with np.load(io.BytesIO(lz4.frame.decompress(data) if is_packed else data)) as arrays:
            return {"lz4": is_packed, **arrays}

    manifest = json.loads(Path(checkpoint, "manifest.json").read_bytes())
    return described(opened({**manifest, "sha256": len(manifest["sha256"])}))
