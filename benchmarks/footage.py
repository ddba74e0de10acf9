"""Makes a LeRobot dataset of a scripted arm, whose frames cost as much to decode as real ones.

Texture, motion and sensor noise bring them to 6 to 8 KB each. Encoding is slow, so a few takes are
encoded and then repeated in one long video for each camera, as LeRobot joins its episodes.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from examples.lerobot_files import Episode, video_path, write_tables, write_video

HEIGHT, WIDTH, FPS = 480, 640, 30
CAMERAS = dict.fromkeys(("observation.images.top", "observation.images.wrist"), (HEIGHT, WIDTH, 3))
LENGTHS = (240, 212, 268, 226, 254)  # of the takes
EPISODES = 50
TASKS = ("pick up the red block", "push the block to the edge")
MARGIN = 160  # of the table beyond a frame, in which the wrist camera moves
NOISE = 2.0  # the sensor's standard deviation, in levels of 255


def footage(root: Path) -> Path:
    """The dataset at `root`, which is made unless it is there."""
    if not (root / "meta/info.json").exists():
        print(f"making footage in {root}", file=sys.stderr)
        for camera in CAMERAS:
            takes = root / "takes.mp4"
            path = video_path(root, camera)
            write_video(takes, film(moving=camera.endswith("wrist")), FPS)
            repeat(takes, path, EPISODES // len(LENGTHS))
            takes.unlink()
        write_tables(root, episodes(EPISODES), CAMERAS, FPS)
    return root


def linked(source: Path, root: Path, count: int) -> Path:
    """A dataset of `count` episodes, whose videos are hard links to those of `source`."""
    if not (root / "meta/info.json").exists():
        for camera in CAMERAS:
            for number in range(count // EPISODES):
                path = video_path(root, camera, number)
                path.unlink(missing_ok=True)
                os.link(video_path(source, camera), path)
        write_tables(root, episodes(count), CAMERAS, FPS)
    return root


def joints(take: int) -> np.ndarray:
    """Six smooth angles between -1 and 1, for each step of a take and the one after its last."""
    speed, phase = np.random.default_rng(take).uniform((0.5, 0), (1.5, 6), (6, 2)).T
    return np.sin(np.arange(LENGTHS[take] + 1)[:, None] / FPS * speed + phase).astype(np.float32)


def episodes(count: int) -> list[Episode]:
    paths = [joints(take) for take in range(len(LENGTHS))]
    takes = [{"observation.state": path[:-1], "action": path[1:]} for path in paths]
    return [
        Episode(TASKS[number % len(TASKS)], takes[number % len(takes)], number // EPISODES)
        for number in range(count)
    ]


def table(rng: np.random.Generator, roughness: float) -> Image.Image:
    """Wood grain at several scales, under scattered objects."""
    size = (WIDTH + 2 * MARGIN, HEIGHT + 2 * MARGIN)

    def grain(scale: int) -> np.ndarray:
        coarse = rng.normal(0, roughness * scale**0.3, (size[1] // scale, size[0] // (3 * scale)))
        return np.asarray(Image.fromarray(coarse.astype(np.float32)).resize(size, Image.BICUBIC))

    shade = sum(grain(scale) for scale in (1, 2, 4, 8, 32, 128))
    image = Image.fromarray((shade[..., None] + (165, 135, 100)).clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for _ in range(30):
        *circle, sides, turn = rng.integers((0, 0, 10, 3, 0), (*size, 45, 9, 90)).tolist()
        colour = tuple(rng.integers(20, 235, 3).tolist())
        pen.regular_polygon(circle, sides, turn, colour, (40, 35, 30), 2)
    return image


def film(moving: bool) -> Iterator[np.ndarray]:
    """The frames of all the takes, from above or, if `moving`, from the wrist."""
    rng = np.random.default_rng(moving)
    noise = rng.normal(0, NOISE, (2 * HEIGHT, 2 * WIDTH, 3)).round().astype(np.int16)
    for take in range(len(LENGTHS)):
        scene = table(rng, 1.15 if moving else 0.6)  # motion blurs some away
        for angles in joints(take)[:-1]:
            left, top = MARGIN * (1 + moving * angles[:2])
            view = (1, 0, left, 0, 1, top)
            image = scene.transform((WIDTH, HEIGHT), Image.AFFINE, view, Image.BILINEAR)
            headings = 0.7 * angles[2:5].cumsum()
            links = 130 * np.stack([np.sin(headings), -np.cos(headings)], axis=1)
            points = np.cumsum([(WIDTH / 2, HEIGHT), *links], axis=0)
            pen = ImageDraw.Draw(image)
            for width, colour in ((46, (25, 25, 30)), (36, (225, 225, 230))):
                pen.line(points.ravel().tolist(), colour, width, joint="curve")
            pen.circle(points[-1].tolist(), 30 + 8 * float(angles[5]), (200, 40, 35))
            y, x = rng.integers(HEIGHT), rng.integers(WIDTH)
            pixels = np.asarray(image) + noise[y : y + HEIGHT, x : x + WIDTH]
            yield pixels.clip(0, 255).astype(np.uint8)


def repeat(source: Path, target: Path, times: int) -> None:
    """Copies a video's packets, `times` over."""
    with av.open(str(source)) as takes, av.open(str(target), "w") as file:
        original = takes.streams.video[0]
        stream = file.add_stream_from_template(original, opaque=True)
        packets = [packet for packet in takes.demux(original) if packet.size]
        duration = round(len(packets) / FPS / original.time_base)
        for turn in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts = copy.dts = packet.pts + turn * duration
                copy.duration, copy.time_base = packet.duration, packet.time_base
                copy.is_keyframe, copy.stream = packet.is_keyframe, stream
                file.mux(copy)
