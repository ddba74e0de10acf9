"""Prints pip constraints that hold packages to the lower bounds in the given pyproject.toml."""

import sys
import tomllib
from pathlib import Path

# NumPy 1.26 has no wheels for these.
FIRST_NUMPY = {(3, 13): "2.1.0", (3, 14): "2.3.2"}

project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
declared = project["dependencies"] + [
    own for extra in project["optional-dependencies"].values() for own in extra
]
bounds = dict(own.partition(",")[0].split(">=") for own in declared if ">=" in own)
python = sys.version_info[:2]
if project["requires-python"] != ">={}.{}".format(*python):
    # The other bounds are older than the later Pythons.
    bounds = {"numpy": FIRST_NUMPY.get(python, bounds["numpy"])}
for name, version in bounds.items():
    print(f"{name}=={version}")
