"""Whatever is public is promised for ever, so nothing joins or leaves it unnoticed.

After a deliberate change: `python tests/test_surface.py > tests/public_surface.txt`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re

from helpers import ROOT, buffer_of

import replaybank.integrations

PROTOCOLS = {"__len__", "__getitem__", "__iter__", "__next__"}


def public_modules():
    found = pkgutil.iter_modules(replaybank.integrations.__path__)
    names = [f"replaybank.integrations.{module.name}" for module in found if module.name[0] != "_"]
    return [replaybank, *map(importlib.import_module, names)]


def members(value):
    """A class's methods and properties, with those of its bases in private modules."""
    found = {}
    for kind in value.__mro__ if inspect.isclass(value) else ():
        is_private_base = kind.__module__.startswith("replaybank") and "._" in kind.__module__
        for name, member in vars(kind).items() if kind is value or is_private_base else ():
            if name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
                found.setdefault(name, getattr(value, name))
    return found


def returned_objects():
    """The members of what users are handed, but whose classes they cannot name."""
    buffer = buffer_of(1)
    handed = {
        "Buffer.episodes": buffer.episodes,
        "Sampler.epoch()": replaybank.Sampler(buffer).epoch(1),
    }
    for name, value in handed.items():
        kind = type(value)
        for member in (*members(kind), *PROTOCOLS & vars(kind).keys()):
            yield f"replaybank.{name}.{member}", getattr(kind, member)


def public_objects():
    for module in public_modules():
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for member_name, member in members(value).items():
                yield f"{module.__name__}.{name}.{member_name}", member


def call(name, value):
    """The name with its parameters, if it has any, but without their annotations."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return name
    parameters = inspect.signature(value).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def surface():
    return sorted(call(name, value) for name, value in (*public_objects(), *returned_objects()))


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_names_and_signatures_are_the_pinned_ones():
    pinned = (ROOT / "tests" / "public_surface.txt").read_text().splitlines()
    assert set(surface()) == set(pinned)


def test_the_package_has_no_other_public_name_or_module():
    assert public(vars(replaybank)) == {*replaybank.__all__, "integrations"}
    assert public(own.name for own in pkgutil.iter_modules(replaybank.__path__)) == {"integrations"}
    for module in public_modules()[1:]:
        assert not public(own.name for own in pkgutil.iter_modules(getattr(module, "__path__", [])))
        own = {
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        }
        assert public(own) <= set(module.__all__)


def test_objects_have_no_other_public_attribute():
    buffer = buffer_of(3)
    mix = replaybank.dqfd(buffer, buffer)
    mix.sample(2)
    sampler = mix.samplers["demo"]
    for value in (buffer, buffer.stats(), mix, sampler, sampler.select, sampler.view):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        assert public(dir(value)) == {*members(type(value)), *(own.name for own in fields)}


def test_every_public_class_and_function_has_a_docstring():
    def is_documented(value):  # a dataclass without one is given its signature
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    callables = {name: own for name, own in public_objects() if callable(own)}
    assert [name for name, own in callables.items() if not is_documented(own)] == []


def test_the_api_reference_has_every_public_module():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("api*.md"))
    listed = re.findall("^::: (.*)", pages, re.MULTILINE)
    assert sorted(listed) == sorted(module.__name__ for module in public_modules())


if __name__ == "__main__":
    print(*surface(), sep="\n")
