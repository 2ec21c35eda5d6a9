"""Against Pillow, which shares no code with the decoder."""

import io
import struct

import numpy as np
import pytest

from jaxbatch import images

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("cv2")
PHOTO = Image.fromarray(pytest.importorskip("sklearn.datasets").load_sample_images().images[0])
SMALL = PHOTO.resize((97, 64))
FORMATS = ["JPEG", "PNG", "WEBP"]


def encode(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def distance(pixels, image):
    assert (pixels.dtype, pixels.shape) == (np.uint8, (image.height, image.width, 3))
    return np.abs(pixels.astype(int) - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}),
        *(("PNG", mode, {}) for mode in ("RGB", "L", "P", "LA", "RGBA", "1")),
        *(("WEBP", mode, {"lossless": flag}) for mode in ("RGB", "RGBA") for flag in (False, True)),
    ],
)
def test_every_mode_comes_out_as_rgb(kind, mode, options):
    encoded = encode(SMALL.convert(mode), kind, **options)
    theirs = Image.open(io.BytesIO(encoded))
    assert distance(images.decode(encoded), theirs) < 1.5
    assert distance(images.center_crop(encoded, 64, fraction=1), theirs.crop((16, 0, 80, 64))) < 1.5


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = SMALL.convert("L")
    assert (
        distance(
            images.decode(encode(Image.fromarray(np.asarray(grey, np.uint16) * 257), "PNG")), grey
        )
        == 0
    )


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_exif_orientation_is_applied_before_cropping(kind, orientation):
    from PIL.ImageOps import exif_transpose

    exif = Image.Exif()
    exif[274] = orientation
    encoded = encode(SMALL, kind, exif=exif)
    upright = exif_transpose(Image.open(io.BytesIO(encoded)))
    assert distance(images.decode(encoded), upright) < 1
    ours, theirs = (
        images.random_crop(np.random.default_rng(1), x, 40, ratio=(1.5, 2))
        for x in (encoded, encode(upright, "PNG"))
    )
    assert distance(ours, Image.fromarray(theirs)) < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [23, 64, 150, 224, 330, 500])
def test_crops_are_antialiased(kind, size):
    encoded = encode(PHOTO, kind, quality=95)
    box = (133, 26, 507, 400)
    expected = Image.open(io.BytesIO(encoded)).resize((size, size), Image.BILINEAR, box)
    assert distance(images.center_crop(encoded, size), expected) < (
        6 if kind == "JPEG" and size < 200 else 2
    )
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (2 * size + 3, size + 2)))
    assert (
        images.center_crop(encode(stripes, kind, quality=100), size, fraction=1)[:, 1:-1].std() < 10
    )


def test_random_crops_follow_the_generator_the_scale_and_the_ratio():
    rows, columns = np.indices((200, 250), np.uint8)
    encoded = encode(Image.fromarray(np.dstack([rows, columns, rows])), "PNG")

    def crop(seed, **options):
        return images.random_crop(np.random.default_rng(seed), encoded, 250, **options)

    boxes = np.array(
        [
            [*x[0, 0, :2], *(x[-1, -1, :2] - x[0, 0, :2] + 1)]
            for x in (crop(i, scale=(0.1, 0.4)) for i in range(200))
        ],
        int,
    )
    areas, ratios = boxes[:, 2] * boxes[:, 3] / 50_000, boxes[:, 3] / boxes[:, 2]
    np.testing.assert_allclose(
        [areas.min(), areas.mean(), areas.max()], [0.1, 0.25, 0.4], atol=0.02
    )
    np.testing.assert_allclose([ratios.min(), ratios.max()], [3 / 4, 4 / 3], atol=0.03)
    assert boxes[:, :2].min() < 3 < 190 < (boxes[:, 0] + boxes[:, 2]).max()
    assert (crop(3) == crop(3)).all()
    assert crop(0, scale=(1, 1), ratio=(5, 5))[[0, -1], 0, 0].tolist() == [75, 124]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("keep", [0, 9, 0.5, -30])
def test_a_truncated_file_is_an_error(kind, keep):
    encoded = encode(SMALL, kind)
    for call in images.decode, lambda x: images.center_crop(x, 8):
        with pytest.raises(ValueError, match="truncated"):
            call(encoded[: len(encoded) // 2 if keep == 0.5 else keep])


def test_too_many_pixels_and_wrong_arguments_are_refused():
    encoded = encode(SMALL, "PNG")
    with pytest.raises(ValueError, match="30,000 × 20,000 pixels, more than the limit"):
        images.decode(encoded[:16] + struct.pack(">II", 30_000, 20_000) + encoded[24:])
    with pytest.raises(TypeError, match="center_crop when rng is None"):
        images.random_crop(None, encoded, 8)
    with pytest.raises(TypeError, match="from_arrow"):
        images.decode(SMALL)
    assert distance(images.decode({"bytes": encoded, "path": None}), SMALL) == 0
