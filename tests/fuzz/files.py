"""Writes plain values as the kind of file that a name's suffix stands for."""

import csv
import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from formats.records import example, record

from fuzz.mutations import mutated, mutated_bytes

RAW_DAMAGE = ".raw-damage"  # a mark beside files whose changed bytes go straight to a C library


def write_damaged(rng, folder, files):
    """`files` maps names to values. Most changes are made before the values are encoded."""
    files, in_bytes = dict(files), rng.random() < 0.25
    for _ in range(0 if in_bytes else rng.choice((1, 1, 2, 3, 5))):
        name = rng.choice(list(files))
        files[name] = mutated(rng, files[name])
    if len(files) > 1 and rng.random() < 0.03:
        del files[rng.choice(list(files))]
    contents = {name: encoded(rng, name, value) for name, value in files.items()}
    for _ in range(rng.choice((1, 2, 4)) if in_bytes else 0):
        name = rng.choice(list(contents))
        contents[name] = mutated_bytes(rng, contents[name])
        if name.endswith((".hdf5", ".parquet", ".arrow", ".mp4")):
            (folder / RAW_DAMAGE).touch()
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def encoded(rng, name, value):
    if isinstance(value, bytes):
        return value
    _WRITERS[name.rpartition(".")[2].partition("-")[0]](rng, file := io.BytesIO(), value)
    return file.getvalue()


def as_json(value, **style):
    return json.dumps(value, default=lambda array: array.tolist(), **style)


def _json(rng, file, value):
    file.write(as_json(value, indent=rng.choice((None, 1))).encode())


def _json_lines(rng, file, rows):
    file.write("".join(f"{as_json(row)}\n" for row in rows).encode())


def _csv(rng, file, rows):
    csv.writer(text := io.StringIO(), delimiter=rng.choice(",,,;\t ")).writerows(rows)
    file.write(text.getvalue().encode(rng.choice(("utf-8", "utf-8-sig", "utf-16")), "replace"))


def _npy(rng, file, array):
    np.save(file, array)


def _npz(rng, file, members):
    def flat(group, prefix):
        for name, member in group.items():
            yield from (
                flat(member, f"{prefix}{name}/")
                if type(member) is dict
                else [(prefix + name, member)]
            )

    rng.choice((np.savez, np.savez_compressed))(file, **dict(flat(members, "")))


def _hdf5(rng, file, members):
    """A name that starts with @ is an attribute's."""

    def put(group, members):
        for name, member in members.items():
            if name.startswith("@"):
                group.attrs[name[1:]] = member
            elif isinstance(member, dict):
                put(group.create_group(name), member)
            elif isinstance(member, list) and member and isinstance(member[0], bytes):
                dataset = group.create_dataset(name, len(member), h5py.vlen_dtype(np.uint8))
                for row, data in enumerate(member):
                    dataset[row] = np.frombuffer(data, np.uint8)
            else:
                group[name] = h5py.Empty("f") if member is None else member

    with h5py.File(file, "w") as root:
        put(root, members)


def _arrow_array(values):
    if isinstance(values, dict):
        return pa.StructArray.from_arrays(list(map(_arrow_array, values.values())), list(values))
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        return pa.array(values)
    if 0 in values.shape[1:]:
        return pa.array(values.tolist())
    inner = _arrow_array(values.reshape(-1, *values.shape[2:]))
    return pa.FixedSizeListArray.from_arrays(inner, values.shape[1])


def _table(columns):
    """A table's columns must be equally long, so all are cut to the shortest."""
    arrays = {name: _arrow_array(member) for name, member in columns.items()}
    rows = min(map(len, arrays.values()))
    return pa.table({name: member[:rows] for name, member in arrays.items()})


def _parquet(rng, file, columns):
    style = {"row_group_size": rng.choice((3, 100)), "compression": rng.choice(("none", "snappy"))}
    pq.write_table(_table(columns), file, **style)


def _arrow(rng, file, columns):
    table = _table(columns)
    with rng.choice((pa.ipc.new_stream, pa.ipc.new_file))(file, table.schema) as writer:
        writer.write_table(table, rng.choice((2, 100)))


def _tfrecord(rng, file, episodes):
    """Some records' bytes are changed before their checksums are taken, to reach the parser."""
    for features in episodes:
        data = example(features, packed=rng.random() < 0.9)
        file.write(record(mutated_bytes(rng, data) if rng.random() < 0.08 else data))


_WRITERS = {
    **dict.fromkeys(("json", "zarray", "zgroup"), _json),
    **{"jsonl": _json_lines, "csv": _csv, "parquet": _parquet, "arrow": _arrow},
    **{"npy": _npy, "npz": _npz, "hdf5": _hdf5, "tfrecord": _tfrecord},
}
