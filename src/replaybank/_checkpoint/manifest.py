"""The manifest: a versioned, checksummed JSON document that says what the parts mean."""

import hashlib
import json
import re
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._nested import Nested
from replaybank._store.schema import MOST_NESTING, Spec

MANIFEST = "manifest.json"
FORMAT, VERSION = "replaybank checkpoint", 1

_DTYPE = re.compile(r"[<|][biufc]\d{1,2}")


class NewerFormatError(FormatError):
    """A later release wrote the checkpoint."""


def encode_manifest(content: dict[str, Any]) -> bytes:
    document = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content)}
    return _compact({**document, "content": content})


def decode_manifest(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{MANIFEST} is damaged or cut off ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f"{MANIFEST} is not that of a replaybank checkpoint")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(
            f"{MANIFEST} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade replaybank"
        )
    content = document.get("content")
    if version != VERSION or document.get("sha256") != _checksum(content):
        raise FormatError(f"{MANIFEST} is damaged: it does not match its checksum")
    if not isinstance(content, dict):
        raise FormatError(f"{MANIFEST} is not valid: its content is not an object")
    return content


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _checksum(content: Any) -> str:
    return hashlib.sha256(_compact(content)).hexdigest()


def specs_to_json(specs: Nested) -> dict[str, Any]:
    if isinstance(specs, dict):
        return {"dict": [[key, specs_to_json(child)] for key, child in specs.items()]}
    if isinstance(specs, tuple):
        return {"tuple": [specs_to_json(child) for child in specs]}
    return {"shape": list(specs.shape), "dtype": specs.dtype.str}


def specs_from_json(node: dict[str, Any], depth: int = 0) -> Nested:
    if depth > MOST_NESTING + 2:
        raise ValueError("fields are nested too deeply")
    if "dict" in node:
        if not all(isinstance(key, str | int) for key, _ in node["dict"]):
            raise ValueError("a field's key is neither a string nor an int")
        return {key: specs_from_json(child, depth + 1) for key, child in node["dict"]}
    if "tuple" in node:
        return tuple(specs_from_json(child, depth + 1) for child in node["tuple"])
    if not _DTYPE.fullmatch(node["dtype"]):
        raise ValueError(f"{node['dtype']!r} is not a numeric dtype")
    return Spec(tuple(map(count, node["shape"])), np.dtype(node["dtype"]))


def count(value: Any, most: int = 2**52 - 1) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{value!r} is not a count of at most {most}")
    return value
