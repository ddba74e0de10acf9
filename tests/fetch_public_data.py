"""Downloads the sets of public_data.toml, or those named, to where the tests look. It needs git."""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path, PurePosixPath

TESTS = Path(__file__).resolve().parent
DATA = Path(os.environ.get("REPLAYBANK_TEST_DATA", TESTS.parent.parent / "shared" / "data"))
SETS = tomllib.loads((TESTS / "public_data.toml").read_text())


def fetch(entry, target):
    """Check out only the set's files, of one commit, and then move them to `target` at once."""
    folder = PurePosixPath("/", entry["folder"])
    patterns = [
        f"!{folder / name[1:]}" if name[0] == "!" else str(folder / name)
        for name in entry.get("files", ["*"])
    ]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (tree := Path(scratch, "tree")).mkdir()
        for command in (
            ["init", "--quiet"],
            ["config", "core.autocrlf", "false"],
            ["remote", "add", "origin", f"https://github.com/{entry['repository']}"],
            ["fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", entry["commit"]],
            ["sparse-checkout", "set", "--no-cone", *patterns],
            ["checkout", "--quiet", "FETCH_HEAD"],
        ):
            subprocess.run(
                ["git", "--git-dir=../git", "--work-tree=.", *command], cwd=tree, check=True
            )
        (tree / entry["folder"]).rename(target)


def main(names):
    if unknown := set(names) - SETS.keys():
        sys.exit(f"no set is called {min(unknown)}; there are {', '.join(SETS)}")
    failed = []
    for name in names or SETS:
        print(DATA / name, flush=True)
        try:
            if not (DATA / name).exists():
                fetch(SETS[name], DATA / name)
        except subprocess.CalledProcessError:  # git has said why
            failed.append(name)
    if failed:
        sys.exit(f"could not fetch {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
