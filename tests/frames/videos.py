"""Images and videos whose frames show their own number."""

import os
from fractions import Fraction

import av
import numpy as np

os.environ.setdefault("SVT_LOG", "0")
ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265", "mpeg4": "mpeg4"}
_BITS = 1 << np.arange(16)


def numbered(number, height=48, width=64):
    """An RGB image with the number's 16 bits as a grid in green, over a moving texture."""
    y, x = np.mgrid[:height, :width]
    bits = (number & _BITS > 0).reshape(4, 4)[y * 4 // height, x * 4 // width]
    red, blue = 90 + (x + 2 * number) % 16 * 4, 90 + (x + y + number) % 32 * 2
    return np.stack([red, np.where(bits, 220, 30), blue], axis=2).astype(np.uint8)


def number_of(images):
    """The number that each image shows, for images of any size with any leading shape."""
    images = np.asarray(images)
    y, x = ((2 * np.arange(4) + 1) * length // 8 for length in images.shape[-3:-1])
    cells = images[..., 1][..., y, :][..., x]
    return (cells.reshape(*images.shape[:-3], 16) > 125) @ _BITS


def write_video(
    path,
    numbers,
    codec="h264",
    gop=None,
    fps=30,
    *,
    size=(48, 64),
    b_frames=None,
    open_gop=False,
    ticks=None,
    params=(),
    muxer=None,
    pix_fmt="yuv420p",
):
    """A video of these numbers. `ticks` are the frames' times in periods, by default 0, 1, 2...

    `params` go to x264, x265 or SVT-AV1 as "name=value", and the options `muxer` to the MP4 writer.
    """
    options = {"g": str(gop)} if gop else {}
    if b_frames is not None:
        options["bf"] = str(b_frames)
    if codec == "av1":
        options |= {"preset": "12", "crf": "30", "svtav1-params": ":".join(["lp=1", *params])}
    elif codec == "mpeg4":
        options |= {"qmax": "4", "sc_threshold": "1000000000"}
        options |= {} if open_gop else {"flags": "+cgop"}
    else:
        params = [f"open-gop={int(open_gop)}", "scenecut=0", "b-adapt=0", *params]
        params += ["log-level=none", "pools=none", "frame-threads=1"] if codec == "hevc" else []
        name = "x265-params" if codec == "hevc" else "x264-params"
        options |= {"preset": "veryfast", "crf": "20", name: ":".join(params)}
    frames = (av.VideoFrame.from_ndarray(numbered(number, *size)) for number in numbers)
    return _write(path, frames, ENCODERS[codec], options, fps, size, pix_fmt, ticks, muxer)


def write_depth_video(path, codes, fps=30):
    """LeRobot's depth video: these (frames, height, width) 12-bit codes, in lossless HEVC."""
    frames = (av.VideoFrame.from_ndarray(c.astype(np.uint16), format="gray12le") for c in codes)
    options = {"g": "2", "x265-params": "lossless=1:log-level=none:pools=none"}
    return _write(path, frames, "libx265", options, fps, codes.shape[1:], "gray12le", None, None)


def write_lossless(path, images, encoder, pix_fmt, fps=30):
    """A MOV of these images, which are in `pix_fmt`."""
    frames = (av.VideoFrame.from_ndarray(image, format=pix_fmt) for image in images)
    options = {"x265-params": "lossless=1:log-level=none:pools=none"} if "265" in encoder else {}
    size = images[0].shape[:2]
    return _write(path, frames, encoder, options, fps, size, pix_fmt, None, None, "mov")


def _write(path, frames, encoder, options, fps, size, pix_fmt, ticks, muxer, kind="mp4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=kind, container_options=muxer or {}) as file:
        stream = file.add_stream(encoder, fps, options=options)
        (stream.height, stream.width), stream.pix_fmt, stream.thread_count = size, pix_fmt, 1
        for at, frame in enumerate(frames):
            frame.pts, frame.time_base = at if ticks is None else ticks[at], 1 / Fraction(fps)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def decode_all(path):
    """Every frame, by a plain sequential decode."""
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
