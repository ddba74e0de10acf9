"""Turns a field's cells, as text or as JSON values, into an array of bool, int64 or float64.

Most cells are valid JSON, and are decoded together in one call. The rest of this module knows the
other spellings of people, spreadsheets, NumPy and PyTorch, and says what is wrong with a bad cell.
"""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from replaybank._formats.tables.text import quoted
from replaybank._store.schema import MOST_NESTING

_BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "none", "null", "\\n"))
_WORDS: dict[str, bool | float] = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar"), True),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"), False),
    **{"∞": np.inf, "-∞": -np.inf},
}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*([.,]\d+)?")
# Patterns that scan a whole chunk begin with a literal, which is many times faster to search for.
_DECIMAL = {
    mark: re.compile(
        rf"\{mark}(?:(?!\d{{3}}$)|(?<!\d.)|(?<=\d{{4}}.)|(?<=\n0.)|(?<=\n-0.))", re.MULTILINE
    )
    for mark in ".,"
}
_AMBIGUOUS = {mark: re.compile(rf"\n([+-]?[1-9]\d?\d?\{mark}\d\d\d)\n") for mark in ".,"}
_TIGHT_COMMA, _LOOSE_GAP = re.compile(r",\d(?<=\d,\d)"), re.compile(r"\d,? +-?\d")

_FLAT_LIST = re.compile(r"\[[^\[\]();=]*\]")
_TOKEN = re.compile(r"[\w.]*+\(|[\[\])]|[^\s,;\[\]()]+")
_KEYWORD = re.compile(r",\s*(?:dtype|device|grad_fn|requires_grad)=[^,()]*")
_CONSTRUCTOR = re.compile(r"(\w+\.)?(array|tensor|bool_?|(float|u?int)\d+)\(", re.I)
_CLOSERS = {"[": "]", "(": ")"}
_PACKED_BY_RLLIB = "BCJNG"  # an LZ4 frame's signature in base64
_NOT_AN_ARRAY = "which is not a number or a rectangular array; correct it, or leave the column out"
PICKLED = "which is a packed pickle, and pickles are never loaded"
TOO_BIG = "which does not fit in 64 bits; if it may be rounded, write it with .0"
_TOO_DEEP = f"which is nested {MOST_NESTING} or more deep; flatten it"


@dataclass
class CellError(Exception):
    """A cell that cannot be stored."""

    index: int
    value: object
    fault: str

    def reason(self, place: str) -> str:
        """The message, less the column's name at its start."""
        return f"has {quoted(self.value)} in {place}, {self.fault}"


@dataclass
class Marks:
    """How some numbers use points and commas, since 1,234 alone could mean two things."""

    decimal: set[str] = field(default_factory=set)  # marks that surely begin a fraction somewhere
    ambiguous: dict[str, tuple[int, str]] = field(default_factory=dict)  # first index and number

    def scan(self, numbers: str) -> None:
        """Records the marks in `numbers`, which has one a line."""
        lines = f"\n{numbers}\n"
        for mark in filter(lines.__contains__, ".,"):
            if _DECIMAL[mark].search(lines):
                self.decimal.add(mark)
            if found := _AMBIGUOUS[mark].search(lines):
                self.ambiguous[mark] = (lines.count("\n", 0, found.start()), found[1])


class Parsed(NamedTuple):
    values: np.ndarray | None  # of the rows that are not blank; None if all are
    blank: np.ndarray  # a flag for each row
    marks: Marks


def parse_cells(cells: Sequence[Any] | str, width: int, as_float: bool = False) -> Parsed:
    """Parses rows of `width` cells, which a string holds one a line.

    The indices in its marks and in a CellError count rows.
    """
    count = cells.count("\n") + 1 if isinstance(cells, str) else len(cells)
    marks, blank = Marks(), np.zeros(count // width, bool)
    values = _in_bulk(cells, count, marks)
    if values is None:
        cells = cells.split("\n") if isinstance(cells, str) else cells
        blank[:] = list(map(is_blank, cells[::width]))
        for row in np.flatnonzero(blank).tolist():
            blank[row] = all(map(is_blank, cells[row * width : (row + 1) * width]))
        if blank.all():
            return Parsed(None, blank, marks)
        if blank.any():
            cells = list(compress(cells, np.repeat(~blank, width).tolist()))
            values = _in_bulk(cells, len(cells), marks)
    rows = np.flatnonzero(~blank)
    try:
        values = _cell_by_cell(cells, marks, as_float) if values is None else values
    except CellError as error:
        error.index = int(rows[error.index // width])
        if is_blank(error.value):
            error.fault = "where a number is missing; fill it in, with nan if it is unknown"
        raise
    for mark, (index, number) in marks.ambiguous.items():
        marks.ambiguous[mark] = (int(rows[index // width]), number)
    return Parsed(values, blank, marks)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _BLANKS)


def is_scalar(text: str) -> bool:
    try:
        _scalar(_normalized(text, Marks()))
    except ValueError:
        return False
    return True


def shape_mismatch(shape: tuple[int, ...], earlier: tuple[int, ...]) -> str:
    return f"which has shape {shape} after rows of shape {earlier}; give all rows one shape"


def _in_bulk(cells: Sequence[Any] | str, count: int, marks: Marks) -> np.ndarray | None:
    """The cells as an array, or None unless they are JSON's numbers or lists, all of one shape."""
    import msgspec

    try:
        lines = cells if isinstance(cells, str) else "\n".join(cells)
    except TypeError:  # they are decoded already
        return None if str in set(map(type, cells)) else _as_array(cells)
    has_lists = "[" in lines
    text = (lines if has_lists else lines.replace(",", ".")).replace("\n", ",")
    if has_lists and not lines.count("\n") + 1 == count == f"{lines}\n".count("]\n"):
        return None
    if '"' in text or (_mixes_separators(text) if has_lists else " " in text):
        return None
    try:
        decoded = msgspec.json.decode(f"[{text.lower()}]")
    except (ValueError, RecursionError):
        return None
    values = _as_array(decoded) if len(decoded) == count else None
    if values is not None and values.ndim == 1:
        if not values.all() and "-0," in f"{text},":  # JSON's -0 is an integer, and loses its sign
            return None
        marks.scan(lines)
    return values


def _as_array(decoded: Sequence[Any]) -> np.ndarray | None:
    shape, flat = _unnested(decoded)
    try:
        if flat and type(flat[0]) is float:  # three times as fast as letting NumPy find the dtype
            values = np.frombuffer(struct.pack(f"{len(flat)}d", *flat))
        else:
            values = np.array(flat)
        values = values.reshape(len(decoded), *shape, *values.shape[1:])
    except (ValueError, struct.error):
        return None
    if values.dtype.kind not in "bif" or values.ndim > MOST_NESTING:
        return None
    # NumPy makes floats of integers beyond 64 bits.
    return None if values.dtype.kind == "f" and (abs(values) >= 2.0**63).any() else values


def _unnested(items: Sequence[Any]) -> tuple[tuple[int, ...], Sequence[Any]]:
    """The shape that the items share as nested lists, and what those hold."""
    shape: tuple[int, ...] = ()
    while items and type(items[0]) is list and len(shape) < MOST_NESTING:
        if set(map(type, items)) != {list} or len(set(map(len, items))) > 1:
            break
        shape, items = (*shape, len(items[0])), list(chain.from_iterable(items))
    return shape, items


def _cell_by_cell(cells: Sequence[Any], marks: Marks, as_float: bool) -> np.ndarray:
    is_text = set(map(type, cells)) == {str}
    if is_text and cells[0].startswith(_PACKED_BY_RLLIB):
        raise CellError(0, cells[0], f"{PICKLED}; write it with compress_columns=[]")
    shape, first = _flattened(0, cells[0])
    if is_text and not shape and first == [cells[0].strip()]:
        return _scalars(cells, marks, as_float)
    numbers: list[str] = []
    for index, cell in enumerate(cells):
        cell_shape, texts = _flattened(index, cell)
        if cell_shape != shape:
            raise CellError(index, cell, shape_mismatch(cell_shape, shape))
        numbers += texts
    try:
        # Inside brackets a point is always decimal, and says nothing of the other cells.
        return _scalars(numbers, Marks() if shape else marks, as_float).reshape(len(cells), *shape)
    except CellError as error:
        error.index //= len(first)
        raise


def _scalars(texts: Sequence[str], marks: Marks, as_float: bool) -> np.ndarray:
    """An array of bool, int64 or float64, whichever is the first to hold all of these."""
    lines = "\n".join(texts)
    if "_" not in lines and " " not in lines:
        kind = float if as_float or re.search("[.,eEnN]", lines) else int
        with suppress(ValueError, OverflowError):  # numbers that JSON lacks, such as nan and .5
            values = np.array([kind(text.replace(",", ".")) for text in texts], kind)
            marks.scan(lines)
            return values
    normalized: dict[str, str] = {}
    scalars: dict[str, bool | int | float] = {}
    for text in dict.fromkeys(texts):  # a column of flags has only two
        try:
            normalized[text] = _normalized(text, marks)
            scalars[text] = value = _scalar(normalized[text])
        except ValueError:
            fault = "which is not a number; correct it, or leave the column out"
            if _THOUSANDS.fullmatch(text.strip()):
                fault = "which could be one number or several; drop the separators, or add brackets"
            raise CellError(texts.index(text), text, fault) from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise CellError(texts.index(text), text, TOO_BIG)
    marks.scan("\n".join(map(normalized.__getitem__, texts)))
    return np.array([scalars[text] for text in texts])


def _normalized(text: str, marks: Marks) -> str:
    """A number without padding, a spreadsheet's ="...", or unambiguous thousands separators."""
    text = text.strip().removeprefix("=").strip("\"'").replace("\u2212", "-")
    grouped = _THOUSANDS.fullmatch(text)
    if grouped and (fraction := grouped[2]) and fraction[0] != grouped[1]:
        marks.decimal.add(fraction[0])
        return f"{text.replace(grouped[1], '')}e0"  # with an exponent it is not ambiguous
    if grouped and grouped[1] not in ",. ":
        return text.replace(grouped[1], "")
    return text


def _scalar(text: str) -> bool | int | float:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if "_" in text:  # Python would read 1_0 as 10
        raise ValueError(text)
    return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))


def _flattened(index: int, cell: Any) -> tuple[tuple[int, ...], list[str]]:
    """A cell's shape, and its numbers as text."""
    try:
        shape, flat = _unnested([_nested_lists(cell.strip()) if isinstance(cell, str) else cell])
    except ValueError as error:
        raise CellError(index, cell, str(error)) from None
    if len(shape) >= MOST_NESTING:
        raise CellError(index, cell, _TOO_DEEP)
    if set(map(type, flat)) & {list, dict, bytes, tuple}:
        raise CellError(index, cell, _NOT_AN_ARRAY)
    return shape, list(map(str, flat))


def _mixes_separators(text: str) -> bool:
    """Whether it is like [0,5 1,5], where the commas may be decimal."""
    return bool(" " in text and _TIGHT_COMMA.search(text) and _LOOSE_GAP.search(text))


def _nested_lists(text: str) -> Any:
    """A printed array as lists of its numbers' texts. Any other text is returned as it is."""
    if "[" not in text and "(" not in text:
        if not re.search(r"[\s,;]", text) or is_scalar(text) or _THOUSANDS.fullmatch(text):
            return text
        if not all(map(is_scalar, _TOKEN.findall(text))):
            return text
        text = f"[{text}]"
    if re.fullmatch(r"\(\s*[\d.]+\s*\)", text):
        raise ValueError("which could be a negative number or a tuple; use a minus sign or [ ]")
    if "..." in text or "…" in text:
        raise ValueError("which was shortened when printed; write it in full, as .tolist() does")
    if ";" in text and "," in text:
        text = text.replace(",", ".")
    elif _mixes_separators(text):
        raise ValueError("where commas may be decimal; write decimal points inside a list")
    if _FLAT_LIST.fullmatch(text):
        return text[1:-1].replace(",", " ").split()
    items: list[Any] = []
    enclosing: list[tuple[str, list[Any]]] = []
    for token in _TOKEN.findall(_KEYWORD.sub("", text)):
        if token[-1] in _CLOSERS:
            enclosing.append((token, items))
            items = []
            if len(enclosing) >= MOST_NESTING:
                raise ValueError(_TOO_DEEP)
        elif token not in "])":
            items.append(token)
        elif enclosing and _CLOSERS[enclosing[-1][0][-1]] == token:
            opener, outer = enclosing.pop()
            if opener not in _CLOSERS and not (_CONSTRUCTOR.fullmatch(opener) and len(items) == 1):
                raise ValueError(_NOT_AN_ARRAY)
            outer.append(items if opener in _CLOSERS else items[0])
            items = outer
        else:
            raise ValueError(_NOT_AN_ARRAY)
    if enclosing or len(items) != 1:
        raise ValueError(_NOT_AN_ARRAY)
    return items[0]
