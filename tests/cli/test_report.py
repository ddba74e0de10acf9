import base64
import io
import os
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import needs_posix
from matplotlib.image import imread

HOSTILE = '"><script>alert(1)<\\script><img src=x onerror=alert(2)>$\\frac{$&amp;'
STEPS = {"actions": np.arange(8) % 2, "rewards": np.arange(8.0), "dones": np.arange(8) % 4 == 3}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        return {attrs["alt"]: attrs["src"] for tag, attrs in self.tags if tag == "img"}


@pytest.fixture
def report(command, saved, tmp_path):
    def write(arrays):
        status, _, err = command("inspect", saved(arrays), "--report", tmp_path / "out.html")
        assert (status, err) == (0, "")
        return Page(tmp_path / "out.html")

    return write


@pytest.mark.skipif(os.sep != "/", reason="zipfile changes the backslashes in a name")
def test_the_page_is_self_contained_and_names_stay_text(report):
    arrays = {**STEPS, "obs": np.arange(8), HOSTILE: np.full((8, 16, 16), np.nan)}
    arrays[f"actions/{HOSTILE}"] = arrays.pop("actions")
    page = report(arrays)
    assert {"Returns", "Lengths", f"action.{HOSTILE}"} <= page.images.keys()
    assert page.text.count(HOSTILE) >= 5 and "not-finite" in page.text
    assert all(source.startswith("data:image/png;base64,") for source in page.images.values())
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    used = {name for _, attrs in page.tags for name in attrs}
    assert used <= {"lang", "charset", "http-equiv", "content", "name", "class", "alt", "src"}


GREY = np.random.default_rng(0).integers(256, size=(20, 24), dtype=np.uint8)
COLOUR = np.dstack([GREY, GREY // 2, 255 - GREY])


@pytest.mark.parametrize(
    ("image", "shown"),
    [
        *((GREY, GREY), (GREY[None], GREY), (COLOUR, COLOUR), (COLOUR / 255, COLOUR)),
        (COLOUR.transpose(2, 0, 1), COLOUR),
        (np.stack([GREY * 0] * 3 + [GREY]), GREY),
        (np.dstack([GREY * 0] * 3 + [GREY]), GREY),
        (np.stack([COLOUR * 0, COLOUR]), COLOUR),
        (np.stack([COLOUR * 0, COLOUR]).transpose(0, 3, 1, 2), COLOUR),
    ],
)
def test_frames_are_shown_the_right_way_round(report, monkeypatch, image, shown):
    monkeypatch.setattr("replaybank._cli.plots._drawn", lambda _: "")  # the plots are slow
    source = report({**STEPS, "obs": np.stack([image] * 8)}).images["episode 1, row 7"]
    pixels = imread(io.BytesIO(base64.b64decode(source.partition(",")[2])))[..., :3]
    assert (np.rint(255 * pixels) == np.atleast_3d(shown)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 1e20])
def test_extreme_values_can_be_drawn(report, value):
    values = np.full(8, value)
    assert (
        "Returns" in report({**STEPS, "obs": values, "actions": values, "rewards": values}).images
    )


@needs_posix
@pytest.mark.parametrize("target", ["data.npz", "link", "other.npz", "absent/out.html", "."])
def test_the_report_never_replaces_data(command, saved, tmp_path, target):
    path = saved({**STEPS, "obs": np.arange(8)})
    saved(STEPS, "other.npz")
    (tmp_path / "link").symlink_to(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    status, out, err = command("inspect", path, "--report", tmp_path / target)
    assert (status, out, err.count("\n")) == (2, "", 1) and str(tmp_path / target) in err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_failed_write_leaves_the_earlier_page(report, command, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    report({**STEPS, "obs": np.arange(8)})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full_disk)
    arguments = (tmp_path / "data.npz", "--episodes", "0", "--report", tmp_path / "out.html")
    status, _, err = command("inspect", *arguments)
    assert status == 2 and "out.html: No space left" in err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
