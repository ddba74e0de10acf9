"""Datasets with cameras, in every layout. The frame of episode e at time t shows 100 e + t + 1."""

import io
import itertools
import json
from contextlib import contextmanager

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from frames.videos import numbered, write_video
from PIL import Image

from replaybank._frames import Camera

LENGTHS, FPS, SIZE = (5, 3, 6), 10, (32, 48)
CAMERA = "observation.images.top"


def numbers(episode, count=None):
    return 100 * episode + 1 + np.arange(LENGTHS[episode] if count is None else count)


ALL = np.concatenate([numbers(episode) for episode in range(len(LENGTHS))])
LAST = np.roll(ALL, -1) != ALL + 1


def images(shown):
    return np.stack([numbered(number, *SIZE) for number in shown])


def encoded(image, kind="PNG"):
    Image.fromarray(image).save(file := io.BytesIO(), kind)
    return file.getvalue()


def steps(shown):
    return {"actions": np.float32(shown), "rewards": np.ones(len(shown))}


def lerobot(folder, camera="video", times=None, shown=ALL, fps=FPS, entries=None, **settings):
    """Version 3, with all the episodes in one table and one video."""
    t = ALL % 100 - 1
    columns = {
        **{"observation.state": np.float32(ALL), "action": np.float32(ALL), "next.reward": t * 1.0},
        **{"episode_index": ALL // 100, "timestamp": t / FPS if times is None else times(t)},
    }
    if camera == "video":
        write_video(folder / "videos/top.mp4", shown, gop=4, fps=fps, size=SIZE)
    elif camera is not None:
        columns[CAMERA] = [{"bytes": data, "path": None} for data in camera]
    bounds = np.cumsum([0, *LENGTHS]) / FPS
    spans = entries or itertools.pairwise(bounds)
    listed = [
        {"episode_index": at, "length": LENGTHS[at], "tasks": [f"task {at % 2}"]}
        | {f"videos/{CAMERA}/from_timestamp": start, f"videos/{CAMERA}/to_timestamp": stop}
        for at, (start, stop) in enumerate(spans)
    ]
    for name in ("data", "meta/episodes"):
        (folder / name).mkdir(parents=True)
    pq.write_table(pa.table(columns), folder / "data/rows.parquet", row_group_size=4)
    pq.write_table(pa.Table.from_pylist(listed), folder / "meta/episodes/list.parquet")
    kind = "video" if camera is None or camera == "video" else "image"
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": {CAMERA: {"dtype": kind, "info": settings}},
    }
    paths = {"data_path": "data/rows.parquet", "video_path": "videos/top.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info | paths))
    return folder


def lerobot_png(folder):
    return lerobot(folder, list(map(encoded, images(ALL))))


def put(group, name, shown, how):
    """Stores a camera in HDF5, in one of the ways that people do."""
    if how in ("plain", "chunked", "gzip"):
        options = {"plain": {}, "chunked": {"chunks": (2, 16, 48, 3)}}.get(how, {"compression": 4})
        group.create_dataset(name, data=images(shown), **options)
        return
    files = [encoded(image, "PNG" if how == "padded" else "JPEG") for image in images(shown)]
    if how == "ragged":
        dataset = group.create_dataset(name, len(files), h5py.vlen_dtype(np.uint8))
        for row, data in enumerate(files):
            dataset[row] = np.frombuffer(data, np.uint8)
    else:
        strings = np.array(files)
        group[name] = strings.view(np.uint8).reshape(len(files), -1) if how == "padded" else strings


def robomimic(folder, how, with_state=True):
    with h5py.File(folder / "a.hdf5", "w", userblock_size=512) as file:
        for episode in range(len(LENGTHS)):
            demo, shown = file.create_group(f"data/demo_{episode}"), numbers(episode)
            demo.update(steps(shown))
            for name, values in (("obs", shown), ("next_obs", shown + 1)):
                put(demo, f"{name}/images/top", values, how)
                demo.update({f"{name}/state": np.float32(values)} if with_state else {})
    return folder / "a.hdf5"


def minari(folder, how):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for episode, length in enumerate(LENGTHS):
            group, shown = file.create_group(f"episode_{episode}"), numbers(episode, length + 1)
            group.update({**steps(shown[:-1]), "observations/state": np.float32(shown)})
            put(group, "observations/images/top", shown, how)
    return folder / "a.hdf5"


def flat(folder, how):
    with h5py.File(folder / "a.hdf5", "w") as file:
        file.update({**steps(ALL), "timeouts": LAST, "obs/state": np.float32(ALL)})
        put(file, "obs/images/top", ALL, how)
    return folder / "a.hdf5"


def diffusion_policy(folder, version=2, zipped=False):
    path = folder / "a.zarr"
    store = zarr.storage.ZipStore(path, mode="w") if zipped else zarr.storage.LocalStore(path)
    root = zarr.open_group(store, mode="w", zarr_format=version)
    for name, values in {**steps(ALL), "obs/state": np.float32(ALL)}.items():
        root.create_array(f"data/{name}", data=values)
    root.create_array("data/obs/images/top", data=images(ALL), chunks=(4, 32, 24, 3))
    root.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    store.close()
    return path


def table(folder):
    pictures = [{"bytes": encoded(image), "path": "a.png"} for image in images(ALL)]
    obs = [
        {"state": float(n), "images": {"top": top}} for n, top in zip(ALL, pictures, strict=True)
    ]
    columns = {**steps(ALL), "episode": ALL // 100, "obs": obs}
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=4)
    return folder / "a.parquet"


@contextmanager
def counting_frames():
    """Gives a list that gets an entry for each frame that is decoded."""
    decoded, original = [], Camera.conformed
    Camera.conformed = lambda camera, frame: decoded.append(camera.name) or original(camera, frame)
    try:
        yield decoded
    finally:
        Camera.conformed = original
