"""Reads numbers and truth values as people and spreadsheets spell them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from replaybank._formats.tables.text import shown

BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "none", "null", "\\n"))
_WORDS: dict[str, bool | float] = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar"), True),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"), False),
    **{"∞": np.inf, "-∞": -np.inf},
}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*([.,]\d+)?")
_NOT_OF_AN_INTEGER = re.compile(r"[.,eEnN]")
_SURE_MARK = {
    mark: re.compile(
        rf"\{mark}(?:(?!\d{{3}}$)|(?<!\d\{mark})|(?<=\d{{4}}\{mark}))|^-?0\{mark}", re.M
    )
    for mark in ".,"
}
_THREE_DIGITS_AFTER = {mark: re.compile(rf"\{mark}\d{{3}}$", re.M) for mark in ".,"}
_DOUBTFUL_MARK = {mark: re.compile(rf"^[+-]?[1-9]\d{{0,2}}\{mark}\d{{3}}$", re.M) for mark in ".,"}


class CellError(Exception):
    """A cell that cannot be stored. The message follows "'name' on line 7 ..."."""

    def __init__(self, index: int, value: object, fault: str) -> None:
        self.index, self.value, self.fault = index, value, fault

    def reason(self, place: str) -> str:
        return f"has {shown(self.value)} {place}, {self.fault}"


@dataclass
class Marks:
    """What some numbers show of the use of points and commas. 1,234 alone could mean two things."""

    decimal: set[str] = field(default_factory=set)  # marks that surely begin a fraction somewhere
    doubtful: dict[str, tuple[int, str]] = field(default_factory=dict)  # first index and value

    def watch(self, lines: str) -> None:
        """`lines` has one number a line, with at most one mark in each."""
        for mark in filter(lines.__contains__, ".,"):
            if _SURE_MARK[mark].search(lines):
                self.decimal.add(mark)
            if _THREE_DIGITS_AFTER[mark].search(lines):  # far quicker than the full pattern
                found = _DOUBTFUL_MARK[mark].search(lines)
                if found:
                    self.doubtful[mark] = (lines.count("\n", 0, found.start()), found[0])


def parse_scalars(texts: Sequence[str], marks: Marks) -> np.ndarray:
    """An array of bool, int64 or float64, whichever is the first to hold all of these."""
    lines = "\n".join(texts)
    if "_" in lines or " " in lines or '"' in lines:  # Python would read 1_0 as 10
        return _one_by_one(texts, marks)
    try:
        if not _NOT_OF_AN_INTEGER.search(lines):
            return np.fromiter(map(int, texts), np.int64, len(texts))
        pointed = [text.replace(",", ".") for text in texts] if "," in lines else texts
        values = np.fromiter(map(float, pointed), np.float64, len(texts))
    except (ValueError, OverflowError):
        return _one_by_one(texts, marks)
    marks.watch(lines)
    return values


def is_scalar(text: str) -> bool:
    try:
        _scalar(_plain(text, Marks()))
    except ValueError:
        return False
    return True


def has_thousands(text: str) -> bool:
    return _THOUSANDS.fullmatch(text) is not None


def _one_by_one(texts: Sequence[str], marks: Marks) -> np.ndarray:
    plain: dict[str, str] = {}
    values: dict[str, bool | int | float] = {}
    for text in dict.fromkeys(texts):  # a column of flags has only two
        try:
            plain[text] = _plain(text, marks)
            values[text] = value = _scalar(plain[text])
        except ValueError:
            fault = "which is not a number; correct it, or leave the column out"
            if has_thousands(text.strip()):
                fault = "which could be one number or several; drop the separators, or add brackets"
            raise CellError(texts.index(text), text, fault) from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            fault = "which does not fit in 64 bits; if it may be rounded, write it with .0"
            raise CellError(texts.index(text), text, fault)
    marks.watch("\n".join(map(plain.__getitem__, texts)))
    return np.array([values[text] for text in texts])


def _plain(text: str, marks: Marks) -> str:
    """Without padding, a spreadsheet's guard for text, and thousands separators that are sure."""
    text = text.strip().removeprefix("=").strip("\"'").replace("\u2212", "-")
    grouped = _THOUSANDS.fullmatch(text)
    if grouped and (fraction := grouped[2]) and fraction[0] != grouped[1]:
        marks.decimal.add(fraction[0])
        return f"{text.replace(grouped[1], '')}e0"  # the exponent clears 1.234 of doubt
    if grouped and grouped[1] not in ",. ":
        return text.replace(grouped[1], "")
    return text


def _scalar(text: str) -> bool | int | float:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if "_" in text:
        raise ValueError(text)
    return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
