"""Takes apart an array in one cell: JSON, a tuple, or NumPy's or torch's print-out."""

import re
from typing import Any

from replaybank._formats.tables.scalars import has_thousands, is_scalar
from replaybank._store.schema import MOST_NESTING

_KEYWORD = re.compile(r",\s*(?:dtype|device|grad_fn|requires_grad)=[^,()]*")
_TOKEN = re.compile(r"[\w.]*+\(|[\[\])]|[^\s,;\[\]()]+")
_TIGHT_COMMA, _LOOSE_GAP = re.compile(r"\d,\d"), re.compile(r"\d,? +-?\d")
_SEPARATOR = re.compile(r"[\s,;]")
_ACCOUNTING = re.compile(r"\(\s*[\d.]+\s*\)")
_CLOSERS = {"[": "]", "(": ")"}
NOT_AN_ARRAY = "which is not a number or a rectangular array; correct it, or leave the column out"


def unpack(cell: Any) -> tuple[tuple[int, ...], list[str]]:
    """A cell's shape and its numbers as text. A ValueError says what is wrong with it."""
    level, shape = [_lists_in(cell.strip()) if isinstance(cell, str) else cell], []
    while any(isinstance(item, list) for item in level):
        lengths = {len(item) if isinstance(item, list) else -1 for item in level}
        if len(lengths) > 1:
            raise ValueError(NOT_AN_ARRAY)
        shape.append(lengths.pop())
        _require_shallow(len(shape))
        level = [item for items in level for item in items]
    if any(isinstance(item, dict | bytes | tuple) for item in level):
        raise ValueError(NOT_AN_ARRAY)
    return tuple(shape), list(map(str, level))


def mixes_separators(text: str) -> bool:
    """As in [0,5 1,5], where the commas may be decimal."""
    return bool(" " in text and _TIGHT_COMMA.search(text) and _LOOSE_GAP.search(text))


def _lists_in(text: str) -> Any:
    if "[" not in text and "(" not in text:
        if not _SEPARATOR.search(text) or is_scalar(text) or has_thousands(text):
            return text
        if not all(map(is_scalar, _TOKEN.findall(text))):
            return text
        text = f"[{text}]"
    if _ACCOUNTING.fullmatch(text):
        raise ValueError("which could be a negative number or a tuple; use a minus sign or [ ]")
    if "..." in text or "…" in text:
        raise ValueError("which was shortened when printed; write it in full, as .tolist() does")
    if ";" in text and "," in text:
        text = text.replace(",", ".")
    elif mixes_separators(text):
        raise ValueError("where commas may be decimal; write decimal points inside a list")
    return _parse(_TOKEN.findall(_KEYWORD.sub("", text)))


def _parse(tokens: list[str]) -> Any:
    items: list[Any] = []
    enclosing: list[tuple[str, list[Any]]] = []
    for token in tokens:
        if token[-1] in _CLOSERS:
            enclosing.append((token, items))
            items = []
            _require_shallow(len(enclosing))
        elif token not in "])":
            items.append(token)
        elif enclosing and _CLOSERS[enclosing[-1][0][-1]] == token:
            opener, outer = enclosing.pop()
            outer.append(_content(opener, items))
            items = outer
        else:
            raise ValueError(NOT_AN_ARRAY)
    if enclosing or len(items) != 1:
        raise ValueError(NOT_AN_ARRAY)
    return items[0]


def _content(opener: str, items: list[Any]) -> Any:
    if opener in _CLOSERS:
        return items
    wraps = re.fullmatch(r"(\w+\.)?(array|tensor|bool_?|(float|u?int)\d+)\(", opener, re.I)
    if not wraps or len(items) != 1:
        raise ValueError(NOT_AN_ARRAY)
    return items[0]


def _require_shallow(depth: int) -> None:
    if depth >= MOST_NESTING:
        raise ValueError(f"which is nested {MOST_NESTING} or more deep; flatten it")
