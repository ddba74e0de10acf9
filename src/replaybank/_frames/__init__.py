"""Camera frames that stay in their files until they are read, by int64 references."""

from replaybank._frames.cache import Cache
from replaybank._frames.camera import Camera
from replaybank._frames.images import ImageRows, decode_image, is_encoded_image
from replaybank._frames.pixels import Depth, resized
from replaybank._frames.reader import FrameReader, Request
from replaybank._frames.sources import File, Size, Source, explained
from replaybank._frames.video import Clip, VideoFile

__all__ = [
    "Cache",
    "Camera",
    "Clip",
    "Depth",
    "File",
    "FrameReader",
    "ImageRows",
    "Request",
    "Size",
    "Source",
    "VideoFile",
    "decode_image",
    "explained",
    "is_encoded_image",
    "resized",
]
