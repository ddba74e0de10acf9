"""Where things have gone that pickles from earlier releases name."""

import importlib.machinery
import importlib.util
import sys
from typing import Any

# From each name's released path to its module now.
MOVED = {
    "_checkpoint.in_memory.unpickle_buffer": "_checkpoint.pickling",
    "_sampling.hindsight_copies.add_hindsight": "_sampling.hindsight",
    "_sampling.views.CountedTransition": "integrations.sb3._rows",
    "_targets.advantages": "_returns",
    "_targets.returns": "_returns",
}


def keep_old_paths() -> None:
    """Make the released paths resolve, importing a name's new module only if it is asked for."""
    for old in {path.rpartition(".")[0] for path in MOVED}:

        def find(name: str, old: str = old) -> Any:
            if (new := MOVED.get(f"{old}.{name}")) is None:
                raise AttributeError(f"module 'replaybank.{old}' has no attribute {name!r}")
            return getattr(importlib.import_module(f"replaybank.{new}"), name)

        spec = importlib.machinery.ModuleSpec(f"replaybank.{old}", None)
        module = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
        vars(module)["__getattr__"] = find
