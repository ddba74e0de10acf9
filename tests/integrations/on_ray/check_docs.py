"""The manual's blocks that need a cluster are fenced with tildes, which test_docs.py passes by."""

import re

from helpers import ROOT


def test_the_scaling_pages_blocks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = ROOT / "docs" / "ray.md", {"__name__": "__main__"}
    for block in re.findall(r"^~~~python\n(.*?)^~~~", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), names)
    assert names["batch"].size == 256
