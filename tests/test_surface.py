"""Whatever is public is promised for ever, so nothing joins or leaves it unnoticed.

After a deliberate change: `python tests/test_surface.py > tests/public_surface.txt`.
"""

import dataclasses
import pkgutil
import runpy
from types import SimpleNamespace

from helpers import ROOT, buffer_of

import replaybank

api = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api.py")))


def public_objects():
    for module in api.public_modules():
        for name, value in api.exports(module).items():
            yield f"{module.__name__}.{name}", value
            for member_name, member in api.members(value).items():
                yield f"{module.__name__}.{name}.{member_name}", member


def surface():
    return sorted(api.call(name, value) for name, value in public_objects())


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_names_and_signatures_are_the_pinned_ones():
    pinned = (ROOT / "tests" / "public_surface.txt").read_text().splitlines()
    assert set(surface()) == set(pinned)


def test_the_package_has_no_other_public_name_or_module():
    assert public(vars(replaybank)) == {*replaybank.__all__, "integrations"}
    assert public(own.name for own in pkgutil.iter_modules(replaybank.__path__)) == {"integrations"}
    for module in api.public_modules()[1:]:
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
        assert public(dir(value)) == {*api.members(type(value)), *(own.name for own in fields)}


def test_every_public_class_and_function_has_a_docstring():
    def is_documented(value):  # a dataclass without one is given its signature
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    callables = {name: own for name, own in public_objects() if callable(own)}
    assert [name for name, own in callables.items() if not is_documented(own)] == []


def test_the_api_reference_is_current():
    assert api.PAGE.read_text() == api.page(), "run `make docs`"


if __name__ == "__main__":
    print(*surface(), sep="\n")
