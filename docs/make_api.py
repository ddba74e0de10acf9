"""Writes api.md, beside this file, from the signatures and docstrings of everything public."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import replaybank.integrations

PAGE = Path(__file__).with_name("api.md")
HEAD = """\
<!-- `make docs` writes this page. Change the docstrings instead. -->

# API reference

The names on this page are public, and keep working in later releases. Anything else may change.
Examples assume `from replaybank import *` and `import numpy as np`."""


def public_modules() -> list[ModuleType]:
    found = pkgutil.iter_modules(replaybank.integrations.__path__)
    names = [f"replaybank.integrations.{own.name}" for own in found if own.name[0] != "_"]
    return [replaybank, *map(importlib.import_module, names)]


def exports(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def is_exception(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseException)


def members(value: Any) -> dict[str, Any]:
    """A class's methods and properties, with those of its bases in private modules."""
    if not inspect.isclass(value):
        return {}
    found: dict[str, Any] = {}
    for kind in value.__mro__:
        is_private_base = kind.__module__.startswith("replaybank") and "._" in kind.__module__
        for name, member in vars(kind).items() if kind is value or is_private_base else ():
            if name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
                found.setdefault(name, getattr(value, name))
    return found


def call(name: str, value: Any) -> str:
    """The name with its parameters, if it has any, but without their annotations."""
    if not callable(value) or is_exception(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    kept = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def prose(value: Any) -> str:
    """A docstring in Markdown."""
    paragraphs = []
    for paragraph in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Args:\n"):
            paragraph = re.sub(r"^ {4}(\S[^:]*):", _bullet, paragraph[6:], flags=re.MULTILINE)
            paragraph = re.sub(r"^ +", "  ", paragraph, flags=re.MULTILINE)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _bullet(match: re.Match[str]) -> str:
    return "- " + ", ".join(f"`{name}`" for name in match[1].split(", ")) + ":"


def section(module: ModuleType) -> Iterator[str]:
    errors = {name: own for name, own in exports(module).items() if is_exception(own)}
    others = {name: own for name, own in exports(module).items() if name not in errors}
    yield from (f"## {module.__name__}", prose(module))
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in others)
    for name, value in others.items():
        yield from (f"### {name}", f"`{call(name, value)}`", prose(value))
        for member_name, member in members(value).items():
            yield from (f"#### `{call(f'{name}.{member_name}', member)}`", prose(member))
    if errors:
        rows = ["| Class | Derives from | Meaning |", "| --- | --- | --- |"]
        for name, error in errors.items():
            bases = ", ".join(f"`{base.__name__}`" for base in error.__bases__)
            rows.append(f"| `{name}` | {bases} | {' '.join(prose(error).split())} |")
        yield from ("### Errors and warnings", "\n".join(rows))


def page() -> str:
    parts = [part for module in public_modules() for part in section(module)]
    return "\n\n".join(filter(None, [HEAD, *parts])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
