"""Only native/platform/ depends on the operating system, the processor or the compiler."""

import re

import pytest
from helpers import ROOT

NATIVE = ROOT / "native"
# The headers of standard C++ have neither a folder nor a suffix. The others allowed are Python's.
SYSTEM_HEADER = r"#\s*include\s*<(?!\w+>|nanobind/|numpy/|structmember\.h>).*"
CONDITION = r"#\s*(?:el)?if(?!ndef REPLAYBANK_IMPORTS_NUMPY\b).*"
EXTENSION = r"\b(?:gnu::\w+|__builtin_\w+|__attribute__|__u?int128\w*|(?:__)?asm(?:__)?\b)"
# These would come in with platform/system.h, and so compile without a header.
THREAD_CALL = r"\b(?:pthread|sched)_\w+"


def unportable(code):
    """The parts of some C++ that belong in the platform folder."""
    code = re.sub(r"//.*", "", code)
    found = re.findall("|".join([SYSTEM_HEADER, CONDITION, EXTENSION, THREAD_CALL]), code)
    quoted = re.findall(r'#\s*include\s*"(.*)"', code)
    return found + [name for name in quoted if not (NATIVE / name).is_file()]


def test_only_the_platform_folder_is_unportable():
    files = [path for path in NATIVE.rglob("*") if path.is_file()]
    folders = {path.parent.name for path in files if unportable(path.read_text())}
    details = {
        path.name: found
        for path in files
        if path.parent.name != "platform" and (found := unportable(path.read_text()))
    }
    assert folders == {"platform"}, details


@pytest.mark.parametrize(
    "line",
    [
        "#include <unistd.h>",
        "#include <sys/mman.h>",
        '#include "windows.h"',
        "#ifdef __linux__",
        "#  elif defined(_WIN32)",
        "#ifndef MADV_HUGEPAGE",
        "[[gnu::noinline]] void f();",
        "__builtin_prefetch(row);",
        "__uint128_t product;",
        'asm volatile("");',
        "pthread_atfork(f, g, h);",
    ],
)
def test_each_kind_of_dependence_is_noticed(line):
    assert unportable(line)
