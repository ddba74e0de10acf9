"""The checkpoint format: the manifest, the parts, and the arrays of a chunk of steps.

docs/checkpoints.md describes it. Released checkpoints depend on every detail here.
"""

import contextlib
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._casting import BOOL, FLOAT32, Ids, as_rewards
from replaybank._errors import FormatError, InputError, ReplayError
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves
from replaybank._store.labels import SOURCE_EPISODE
from replaybank._store.schema import MOST_NESTING, Schema, Spec, Steps
from replaybank._store.storage import Stack
from replaybank._store.streams import Stream, as_stream

Arrays: TypeAlias = dict[str, np.ndarray]

MANIFEST = "manifest.json"
FORMAT, VERSION = "replaybank checkpoint", 2
DEVICE_REPLAY = "device_replay"  # the key of its entry in a manifest
PART_NAME = re.compile(r"[0-9a-f]{64}\.npz(\.lz4)?")
END_FLAGS = ("terminated", "truncated", "next_known")

_DTYPE, _TEXT_DTYPE = re.compile(r"[<|][biufc]\d{1,2}"), re.compile(r"<U[1-9]\d{0,7}")
_LARGEST_UNPACKED = 1 << 32
_INVALID = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError)


class NewerFormatError(FormatError):
    """A later release wrote the checkpoint."""


@contextlib.contextmanager
def validating(file: str) -> Iterator[None]:
    """Turns errors into a FormatError about a file whose checksum holds, but that is not valid."""
    try:
        yield
    except _INVALID as error:
        if isinstance(error, ReplayError) and not isinstance(error, InputError):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{file} is not valid: {cause}") from error


# The manifest: a versioned, checksummed JSON document that says what the parts mean.


def encode_manifest(content: dict[str, Any]) -> bytes:
    document = {"format": FORMAT, "version": _version(content), "sha256": _checksum(content)}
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
    if document.get("sha256") != _checksum(content):
        raise FormatError(f"{MANIFEST} is damaged: it does not match its checksum")
    if not isinstance(content, dict):
        raise FormatError(f"{MANIFEST} is not valid: its content is not an object")
    if version != _version(content):
        raise FormatError(f"{MANIFEST} is damaged: its version does not match its content")
    return content


def _version(content: dict[str, Any]) -> int:
    """The earliest format that can hold the content, so that earlier releases read all they can."""
    with contextlib.suppress(*_INVALID):  # the reader says what is wrong with such content
        if DEVICE_REPLAY in content:
            return 2
        for entry in content["buffers"]:
            # `load` gives that label unasked, and a release without labels can do without it.
            labels = entry.get("labels", {}).keys() - {SOURCE_EPISODE}
            if labels or "info" in entry or "frames" in entry:
                return 2
    return 1


def info_to_json(info: dict[str, Any]) -> dict[str, Any]:
    """A copy of `buffer.info` as it will come back, with NumPy's values as plain ones."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        raise TypeError(f"it has a {type(value).__name__}")

    try:
        copy: dict[str, Any] = json.loads(json.dumps(info, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"buffer.info must hold JSON values to be saved, but {error}") from None
    return copy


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


def label_spec_from_json(node: dict[str, Any]) -> Spec:
    is_text = _TEXT_DTYPE.fullmatch(node["dtype"])
    numbers = specs_from_json(
        {"shape": node["shape"], "dtype": "|b1" if is_text else node["dtype"]}
    )
    return Spec(numbers.shape, np.dtype(node["dtype"]))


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


# A part: a set of named arrays, in a file that is named after its own checksum.


def encode_part(arrays: Arrays, compress: bool) -> tuple[str, bytes | memoryview]:
    """The file's name and contents. Equal arrays give equal names."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    data: bytes | memoryview = file.getbuffer()
    if compress:
        import lz4.frame

        data = lz4.frame.compress(data)
    return f"{hashlib.sha256(data).hexdigest()}.npz{'.lz4' * compress}", data


def decode_part(name: str, data: bytes) -> Arrays:
    if hashlib.sha256(data).hexdigest() != name.partition(".")[0]:
        raise FormatError(f"parts/{name} is damaged or cut off: it does not match its checksum")
    try:
        if name.endswith(".lz4"):
            import lz4.frame

            size = lz4.frame.get_frame_info(data)["content_size"]
            data = lz4.frame.LZ4FrameDecompressor().decompress(data, min(size, _LARGEST_UNPACKED))
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("a member is compressed")
            return {
                entry.removesuffix(".npy"): np.lib.format.read_array(archive.open(entry))
                for entry in archive.namelist()
            }
    except Exception as error:  # whatever a forged part makes these libraries raise
        raise FormatError(f"parts/{name} is not a set of arrays ({error})") from error


# A chunk: consecutive ids, as arrays that stand alone and never go out of date. A step's next_obs
# is the obs of its episode's next step in the chunk, and each episode's last step there has a row
# of its own at the end of the observations.


class SavedSteps(NamedTuple):
    """Steps, with all that a store needs to put each back in its episode."""

    steps: Steps
    next_known: np.ndarray
    serials: Ids
    times: Ids
    streams: list[Stream]
    stream_places: Ids  # each step's, in `streams`


def array_names(field: str, specs: Nested) -> list[str]:
    """The names of a field's leaves, numbered so that any keys give distinct, harmless ones."""
    names = (name for name, _ in named_leaves(specs, field))
    return [f"{n}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)[:80]}" for n, name in enumerate(names)]


def named_arrays(field: str, values: Nested) -> Arrays:
    return dict(zip(array_names(field, values), leaves(values), strict=True))


def nested_arrays(field: str, specs: Nested, arrays: Arrays, rows: int) -> Nested:
    """The reverse of named_arrays, checked against the specs."""
    names = iter(array_names(field, specs))
    return map_leaves(lambda spec: checked(arrays, next(names), spec, rows), specs)


def checked(arrays: Arrays, name: str, spec: Spec, rows: int) -> np.ndarray:
    array = arrays[name]
    if (array.dtype, array.shape) != (spec.dtype, (rows, *spec.shape)):
        raise ValueError(f"{name} should be {rows} rows of {spec}")
    return np.ascontiguousarray(array)


def written_specs(schema: Schema) -> Fields:
    """The fields that Buffer.update can change."""
    return {"reward": Spec((), FLOAT32), **schema.extras}


def encode_chunk(
    steps: Fields, lasts: Fields, places: Ids, schema: Schema, stacks: list[Stack]
) -> Arrays:
    """A chunk's arrays. `lasts` has each episode's last step in it, and `places` indexes those."""
    streams, stream_places = stream_table(lasts["stream"].tolist())
    arrays = {
        "episode_of_step": places.astype(np.min_scalar_type(len(lasts["t"]))),
        "episode_number": lasts["episode"],
        "episode_last_t": lasts["t"],
        "episode_stream": stream_places,
        "streams": streams,
        **{f"episode_{flag}": lasts[flag] for flag in END_FLAGS},
        **named_arrays("steps", {name: steps[name] for name in ("action", *written_specs(schema))}),
    }
    earlier = np.full(len(places) + len(lasts["t"]), -1)
    earlier[_next_rows(places, np.argsort(places, kind="stable"))] = np.arange(len(places))
    pairs = zip(leaves(steps.pop("obs")), leaves(lasts.pop("next_obs")), strict=True)
    for name, pair, stack in zip(array_names("obs", schema.obs), pairs, stacks, strict=True):
        arrays[name] = np.concatenate(pair)
        if stack.frames > 1 and arrays[name].size:
            arrays[name], arrays[f"{name}-index"] = _to_frames(arrays[name], stack, earlier)
            arrays[f"{name}-axis"] = np.array(stack.axis)
    return arrays


def decode_chunk(arrays: Arrays, schema: Schema, rows: int) -> SavedSteps:
    """A chunk's steps. Call it while `validating`."""
    episodes = len(arrays["episode_number"])
    places = arrays["episode_of_step"].astype(np.int64, casting="safe")
    counts = np.bincount(np.minimum(places, episodes), minlength=episodes)
    if places.shape != (rows,) or len(counts) != episodes or not counts.all():
        raise ValueError("its steps and episodes do not match")
    order = np.argsort(places, kind="stable")
    next_rows = _next_rows(places, order)
    for name, spec in zip(array_names("obs", schema.obs), leaves(schema.obs), strict=True):
        if f"{name}-index" in arrays:
            index = arrays[f"{name}-index"]
            if index.size * arrays[name][0].nbytes != (rows + episodes) * spec.nbytes:
                raise ValueError(f"the frames of {name} do not make up its observations")
            arrays[name] = _from_frames(arrays[name], index, int(arrays[f"{name}-axis"]))
    observations = nested_arrays("obs", schema.obs, arrays, rows + episodes)
    values = nested_arrays(
        "steps", {"action": schema.action, **written_specs(schema)}, arrays, rows
    )
    is_last = next_rows >= rows
    terminated, truncated, known = (
        checked(arrays, f"episode_{flag}", Spec((), BOOL), episodes)[places] for flag in END_FLAGS
    )
    steps = Steps(
        map_leaves(lambda leaf: leaf[:rows], observations),
        values.pop("action"),
        as_rewards("reward", values.pop("reward")),
        map_leaves(lambda leaf: leaf[next_rows], observations),
        terminated & is_last,
        (truncated | ~known) & is_last,
        values,
    )
    times = np.empty(rows, np.int64)
    last_times = counted(arrays, "episode_last_t", episodes, least=counts - 1)
    times[order] = np.arange(rows) + (last_times + 1 - counts.cumsum())[places[order]]
    streams = stream_names(arrays["streams"])
    stream_places = counted(arrays, "episode_stream", episodes, most=len(streams) - 1)[places]
    serials = counted(arrays, "episode_number", episodes)[places]
    return SavedSteps(steps, known | ~is_last, serials, times, streams, stream_places)


def counted(arrays: Arrays, name: str, rows: int, least: int | Ids = 0, most: int = 2**51) -> Ids:
    numbers = checked(arrays, name, Spec((), np.dtype(np.int64)), rows)
    if ((numbers < least) | (numbers > most)).any():
        raise ValueError(f"{name} is out of range")
    return numbers


def stream_table(names: Iterable[Stream]) -> tuple[np.ndarray, Ids]:
    """The distinct names as JSON, which tells 1 from "1", and each name's place among them."""
    distinct: dict[Stream, int] = {}
    places = np.array([distinct.setdefault(name, len(distinct)) for name in names], np.int64)
    return np.array([json.dumps(name) for name in distinct], np.bytes_), places


def stream_names(table: np.ndarray) -> list[Stream]:
    return [as_stream(json.loads(name)) for name in table.tolist()]


def _next_rows(places: Ids, order: Ids) -> Ids:
    """For each step, the row of the observations that is its next_obs. `order` sorts `places`."""
    ordered = places[order]
    goes_on = np.append(ordered[1:] == ordered[:-1], False)
    next_rows = np.empty(len(places), np.int64)
    next_rows[order] = np.where(goes_on, np.roll(order, -1), len(places) + ordered)
    return next_rows


def _to_frames(stacks: np.ndarray, stack: Stack, earlier: Ids) -> tuple[np.ndarray, np.ndarray]:
    """Each frame of these stacks once, and the rows among them of each stack's frames.

    `earlier[i]` is the stack that stack i may be a shift of, or -1.
    """
    rows, count = len(stacks), stack.frames
    before, after = stacks.shape[1 : stack.axis + 1], stacks.shape[stack.axis + 2 :]
    split = stacks.reshape(rows, *before, count, stacks.shape[stack.axis + 1] // count, *after)
    by_frame = np.moveaxis(split, stack.axis + 1, 1)
    raw = stacks.reshape(rows, int(np.prod(before)), count, -1).view(np.uint8)
    shifts = earlier >= 0
    for frame in range(count - 1):
        shifts &= (raw[earlier, :, frame + 1] == raw[:, :, frame]).all(axis=(1, 2))
    new = np.ones((rows, count), bool)
    new[shifts, :-1] = False
    index = new.cumsum(dtype=np.int32).reshape(rows, count) - 1
    for frame in reversed(range(count - 1)):
        index[shifts, frame] = index[earlier[shifts], frame + 1]
    return by_frame[new], index


def _from_frames(frames: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate([frames[column] for column in index.T], axis=axis + 1)
