"""Short ways to a camera and its frames."""

from contextlib import contextmanager
from unittest import mock

import av
import numpy as np

from replaybank._frames import Camera, File, FrameReader, Request, VideoFile


def clip_of(path, rows, fps=30, depth=False):
    """The clip of an episode 7 that has the video to itself. `rows` is a count, or their times."""
    times = np.arange(rows) / fps if isinstance(rows, int) else np.asarray(rows)
    return VideoFile(File(path), {7: (None, None)}, depth).clip(7, times)


def camera_of(*sources, size=None):
    """A camera of these sources, and all its references."""
    camera = Camera("top", sources[0], size)
    return camera, np.concatenate([camera.add(source) for source in sources])


def read(camera, refs, **options):
    return FrameReader(**options).read([Request(camera, np.asarray(refs))])[0]


def frames_of(*sources, size=None, **options):
    return read(*camera_of(*sources, size=size), **options)


@contextmanager
def counting_packets():
    """Gives a list that grows by one with each packet that is decoded."""
    sizes = []

    def packet(size, real=av.Packet):
        sizes.append(size)
        return real(size)

    with mock.patch("av.Packet", packet):
        yield sizes
