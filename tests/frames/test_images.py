"""Encoded and raw images, depth, and resizing."""

import io
import os

import cv2
import numpy as np
import pytest
from frames.cameras import camera_of, clip_of, frames_of, read
from frames.videos import decode_all, number_of, numbered, write_depth_video, write_video
from PIL import Image, ImageFile

from replaybank import FormatError, InputError
from replaybank._frames import Cache, Depth, File, ImageRows, decode_image, is_encoded_image

RNG = np.random.default_rng(0)
NOISE = RNG.integers(256, size=(48, 64, 4), dtype=np.uint8)
DEEP = RNG.integers(1 << 16, size=(48, 64, 3), dtype=np.uint16)


class Stored(list):
    """Rows that note how they are read."""

    def read(self, rows):
        self.reads = [*getattr(self, "reads", []), rows.tolist()]
        return [self[row] for row in rows]


@pytest.fixture
def rows_of(tmp_path):
    (path := tmp_path / "data.h5").write_bytes(b"rows")

    def make(stored, start=0, stop=None, **options):
        stored = stored if isinstance(stored, Stored) else Stored(stored)
        options |= {"member": "top", "encoded": not isinstance(stored[0], np.ndarray)}
        return ImageRows(File(path), 7, stored.read, start, stop or len(stored), **options)

    return make


def encoded(image, kind, **options):
    Image.fromarray(image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        *[(image, "PNG") for image in (NOISE, NOISE[..., :3], NOISE[..., 0], DEEP[..., 0])],
        *[(image, "TIFF") for image in (NOISE[..., :3], DEEP[..., 0], DEEP[..., 0].astype(">u2"))],
        (DEEP[..., 0] / np.float32(1000), "TIFF"),
    ],
)
def test_lossless_images_come_back_exactly(rows_of, image, kind):
    data = encoded(image, kind)
    assert is_encoded_image(data) and not is_encoded_image(b"text") and not is_encoded_image(None)
    (frame,) = frames_of(rows_of([data + bytes(50)]))
    assert np.array_equal(frame, image) and frame.dtype == image.dtype.newbyteorder("=")


def test_a_colour_png_keeps_its_16_bits():
    assert np.array_equal(decode_image(cv2.imencode(".png", DEEP[..., ::-1])[1]), DEEP)


def test_padded_jpegs_that_opencv_wrote(rows_of):
    stored = [cv2.imencode(".jpg", numbered(n))[1].tobytes().ljust(9000, b"\0") for n in range(3)]
    theirs = [cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) for data in stored]
    np.testing.assert_allclose(frames_of(rows_of(stored, bgr=True)), theirs, atol=1)


@pytest.mark.parametrize("is_lenient", [False, True])
@pytest.mark.parametrize("padding", [0, 20_000])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_half_an_image_is_never_filled_in(rows_of, monkeypatch, kind, padding, is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    data = encoded(NOISE[..., :3], kind)
    camera, refs = camera_of(rows_of([data, data[: len(data) // 2] + bytes(padding)], chunk=2))
    with pytest.raises(FormatError, match="frame 1 of episode 7 in 'data.h5' .* cut off"):
        read(camera, refs)
    assert np.array_equal(read(camera, refs[0]), decode_image(data))


@pytest.mark.parametrize("is_lenient", [False, True])
def test_half_a_tiff_is_never_filled_in(monkeypatch, is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    with pytest.raises(FormatError, match="cut off"):
        decode_image(encoded(DEEP[..., 0], "TIFF")[:-1000])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "not a JPEG, PNG or TIFF"),
        (b"", "not a JPEG, PNG or TIFF"),
        (encoded(numbered(1, 20, 20), "PNG"), r"shape \(20, 20, 3\); .*image_size="),
        (encoded(DEEP[..., 0], "PNG"), "this is uint16"),
    ],
    ids=["null", "empty", "smaller", "deeper"],
)
def test_a_row_that_is_not_such_an_image(rows_of, bad, message):
    with pytest.raises(FormatError, match=f"frame 1 of episode 7 in 'data.h5' .*{message}"):
        frames_of(rows_of([encoded(numbered(0), "PNG"), bad]))


def test_a_size_unites_images_of_several(rows_of):
    stored = [encoded(numbered(n, 20 * n, 30 * n), "PNG") for n in (1, 2, 3)]
    assert number_of(frames_of(rows_of(stored), size=(40, 60))).tolist() == [1, 2, 3]


@pytest.mark.parametrize("chunk", [4, np.array([0, 4, 8])])
def test_each_chunk_is_read_once_and_a_raw_one_is_cached_whole(rows_of, tmp_path, chunk):
    stored = Stored(map(numbered, range(12)))
    camera, refs = camera_of(rows_of(stored, 2, 11, chunk=chunk))
    cache = Cache(tmp_path / "cache")
    for rows, options, reads in [
        ([8, 0, 3, 5, 3], {}, [[2], [5, 7], [10]]),
        ([8, 0], {"cache": cache}, [[2, 3], [8, 9, 10]]),
        ([1, 6, 7], {"cache": cache}, []),
    ]:
        stored.reads = []
        assert (number_of(read(camera, refs[rows], **options)) == np.add(rows, 2)).all()
        assert sorted(stored.reads) == reads


def test_a_folder_of_chunks_is_known_by_all_its_files(tmp_path):
    (chunk := tmp_path / "array" / "c" / "0").parent.mkdir(parents=True)
    descriptions = []
    for number in (1, 2):
        chunk.write_bytes(numbered(number).tobytes())
        os.utime(chunk, (number, number))
        stored, file = Stored([numbered(number)]), File(tmp_path / "array")
        camera, refs = camera_of(ImageRows(file, 0, stored.read, 0, 1, member="", encoded=False))
        assert number_of(read(camera, refs, cache=Cache(tmp_path / "cache"))) == [number]
        descriptions.append(camera.describe())
    assert descriptions[0] != descriptions[1]


def antialiased(images, size):
    """What torchvision's `resize` gives, before rounding."""
    torch = pytest.importorskip("torch")
    images = torch.tensor(np.float32(images)).permute(0, 3, 1, 2)
    images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return images.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("size", [(17, 23), (60, 70), (48, 5), (1, 1)])
@pytest.mark.parametrize(
    "image",
    [
        np.tile(NOISE, 2)[..., :5],
        NOISE[..., 2::-1],
        NOISE[::-1, :, :1],
        DEEP,
        np.float32(NOISE[..., :3]),
    ],
    ids=["five", "three", "one", "uint16", "float32"],
)
def test_images_are_resized_as_torch_does(rows_of, image, size):
    frames = frames_of(rows_of([image]), size=size)
    assert frames.dtype == image.dtype
    np.testing.assert_allclose(frames, antialiased([image], size), atol=0.6)
    first = frames_of(rows_of([image.transpose(2, 0, 1)]), size=size)
    assert np.array_equal(first, frames.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("size", [(56, 56), (37, 45), (150, 200)])
@pytest.mark.parametrize("params", [[], ["fullrange=on", "colormatrix=bt709"]])
def test_videos_are_resized_as_torch_does(tmp_path, size, params):
    path = write_video(tmp_path / "v.mp4", [0x5A5A, 77], size=(120, 160), params=params)
    plain = decode_all(path)
    frames = frames_of(clip_of(path, 2), size=size)
    np.testing.assert_allclose(frames, antialiased(plain, size), atol=0.6)
    assert np.array_equal(frames_of(clip_of(path, 2), size=(120, 160)), plain)


@pytest.mark.parametrize(
    ("dtype", "shape", "depth"),
    [
        ("u2", (9, 12), None),
        ("f4", (9, 12, 1), None),
        ("f8", (1, 9, 12), None),
        ("u1", (9, 12), True),
    ],
)
def test_depth_is_never_blended(rows_of, dtype, shape, depth):
    image = np.arange(108).astype(dtype).reshape(shape) * 2
    (frame,) = frames_of(rows_of([image], depth=depth), size=(3, 4))
    assert frame.ndim == len(shape)
    assert np.array_equal(frame.squeeze(), image.squeeze()[1::3, 1::3])


def test_rows_that_are_not_images_cannot_be_resized(rows_of):
    with pytest.raises(FormatError, match="cannot resize"):
        camera_of(rows_of([np.zeros((2, 2, 8, 8, 3), np.uint8)]), size=(4, 4))


def test_a_depth_video_gives_millimetres(tmp_path):
    truth = np.broadcast_to(np.repeat([500, 505, 510, 9000], 18), (3, 66, 72))
    codes = np.rint(4095 * np.log((truth + 3500) / 3510) / np.log(13500 / 3510))
    path = write_depth_video(tmp_path / "d.mp4", codes)
    frames = frames_of(clip_of(path, 3, depth=Depth()))
    assert frames.dtype == np.float32 and (frames == frames.round()).all()
    np.testing.assert_allclose(frames, truth[..., None], rtol=2e-4, atol=1)
    small = frames_of(clip_of(path, 3, depth=Depth()), size=(7, 7))
    assert small.shape == (3, 7, 7, 1) and set(small.flat) == set(frames.flat)
    assert np.array_equal(frames_of(clip_of(path, 3)), codes[..., None])  # with no formula

    fine = frames_of(clip_of(path, 3, depth=Depth(0.1, 0.5, use_log=False)))
    np.testing.assert_allclose(fine[..., 0], 100 + codes / 4095 * 400, atol=1e-3)


def test_depths_that_cannot_be_recovered_are_refused(tmp_path):
    with pytest.raises(FormatError, match="should have 12 bits"):
        camera_of(clip_of(write_video(tmp_path / "v.mp4", [1]), 1, depth=Depth()))
    for values in [(1, 1), (0.1, 2, -0.1), ("0", 1), (0, np.nan), (0, np.inf)]:
        with pytest.raises(InputError, match="no depths"):
            Depth(*values)
