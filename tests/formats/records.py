"""Writes RLDS datasets as TensorFlow Datasets does, spelling out protobuf's bytes itself."""

import io
import json
import struct
import zlib
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from PIL import Image


class Stored(NamedTuple):
    """Values with an encoding: "bytes", "zlib", "png", "jpeg", "label" or "sequence"."""

    values: Any
    encoding: str


def varint(number):
    number, data = number % 2**64, b""
    while number > 127:
        number, data = number >> 7, data + bytes([number & 127 | 128])
    return data + bytes([number])


def _field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(features, packed=True):
    """A tf.Example of arrays of numbers and lists of bytes, by their keys."""

    def feature(values):
        if isinstance(values, list):
            return _field(1, b"".join(_field(1, value) for value in values))
        if values.dtype.kind == "f":
            floats = values.astype("<f4").reshape(-1)
            apart = (b"\x0d" + value.tobytes() for value in floats)
            return _field(2, _field(1, floats.tobytes()) if packed else b"".join(apart))
        numbers = [varint(int(value)) for value in values.flat]
        apart = (b"\x08" + number for number in numbers)
        return _field(3, _field(1, b"".join(numbers)) if packed else b"".join(apart))

    entries = (_field(1, key.encode()) + _field(2, feature(own)) for key, own in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(data):
    return checked(struct.pack("<Q", len(data))) + checked(data)


def _image(pixels, kind):
    pixels = pixels.view(np.uint8) if pixels.dtype == np.float32 else pixels
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), kind)
    return file.getvalue()


def flattened(node, key="", in_steps=False):
    """An episode's features by their keys."""
    if isinstance(node, dict):
        members = (
            flattened(member, f"{key}/{name}".lstrip("/"), in_steps or name == "steps")
            for name, member in node.items()
        )
        return {own: values for member in members for own, values in member.items()}
    values, encoding = node if isinstance(node, Stored) else (node, "none")
    rows = np.asarray(values) if in_steps else np.asarray(values)[None]
    if encoding == "sequence":
        lengths = np.full(len(rows), rows.shape[1])
        return {f"{key}/ragged_flat_values": rows, f"{key}/ragged_row_lengths_0": lengths}
    if encoding in ("png", "jpeg"):
        return {key: [_image(row, encoding) for row in rows]}
    if encoding in ("bytes", "zlib"):
        return {key: [(zlib.compress if encoding == "zlib" else bytes)(r.tobytes()) for r in rows]}
    return {key: [text.encode() for text in rows.flat] if rows.dtype.kind == "U" else rows}


def declared(node, spelling="new", axes=0):
    """An episode's features.json, in one of TFDS's spellings: "new", "proto" or "old"."""

    def spelt(kind, key, content, old):
        name = f"tensorflow_datasets.core.features.{kind}"
        return {
            "new": {"pythonClassName": name, key: content},
            "proto": {"type": name, "content": content, "proto_cls": f"tensorflow_datasets.{key}"},
            "old": {"type": name, "content": old},
        }[spelling]

    def sequence(kind, inner):
        content = {"feature": inner, "length": "-1"}
        return spelt(kind, "sequence", content, {**content, "length": None})

    if isinstance(node, dict):
        members = {
            name: sequence("dataset_feature.Dataset", declared(member, spelling, 1))
            if name == "steps"
            else declared(member, spelling, axes)
            for name, member in node.items()
        }
        return spelt("features_dict.FeaturesDict", "featuresDict", {"features": members}, members)
    values, encoding = node if isinstance(node, Stored) else (node, "none")
    values = np.asarray(values)
    if encoding == "sequence":
        return sequence("sequence_feature.Sequence", declared(values, spelling, axes + 1))
    if encoding == "label":
        return spelt("class_label_feature.ClassLabel", "classLabel", {}, {"num_classes": 3})
    if values.dtype.kind == "U":
        return spelt("text_feature.Text", "text", {}, {})
    old = {"shape": list(values.shape[axes:]), "dtype": values.dtype.name}
    new = {**old, "shape": {"dimensions": list(map(str, old["shape"]))} if old["shape"] else {}}
    if encoding in ("png", "jpeg"):
        return spelt("image_feature.Image", "image", new, {**old, "encoding_format": encoding})
    both = ({**own, "encoding": encoding} for own in (new, old))
    return spelt("tensor_feature.Tensor", "tensor", *both)


def episode(number, rows=4, terminal=True, flagged=True, **steps):
    """Its states and actions count from 100 times its number. A flagged last row is padded."""
    t, last = np.arange(rows), (np.arange(rows) == rows - 1) & flagged
    count = np.float32(100 * number + t)
    return {
        "steps": {
            "observation": {"state": np.stack([count, -count, count / 2], 1)},
            "action": count * ~last,
            "reward": np.float32(t + 1) * ~last,
            "is_first": t == 0,
            "is_last": last,
            "is_terminal": last & terminal,
            **steps,
        }
    }


def files_of(splits, spelling="new"):
    """The JSON values and the shards' features by their files' names.

    `splits` maps each name to its shards, which are lists of episodes.
    """
    lengths = {name: [str(len(own)) for own in shards] for name, shards in splits.items()}
    listed = [{"name": name, "shardLengths": own} for name, own in lengths.items()]
    return {
        "features.json": declared(next(iter(splits.values()))[0][0], spelling),
        "dataset_info.json": {"name": "toy", "version": "1.0.0", "splits": listed},
        **{
            f"toy-{name}.tfrecord-{at:05}-of-{len(shards):05}": list(map(flattened, shard))
            for name, shards in splits.items()
            for at, shard in enumerate(shards)
        },
    }


def write_files(folder, files, packed=True):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(value, indent=1))
        else:
            (folder / name).write_bytes(b"".join(record(example(own, packed)) for own in value))
    return folder


def write_rlds(folder, *shards, **splits):
    return write_files(folder, files_of(splits or {"train": shards}))
