"""Against Pillow, which shares no code with the decoder."""

import io
import struct

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import images

Image = pytest.importorskip("PIL.Image")
exif_transpose = pytest.importorskip("PIL.ImageOps").exif_transpose
pytest.importorskip("cv2")
PHOTO = Image.fromarray(pytest.importorskip("sklearn.datasets").load_sample_images().images[0])
SMALL = PHOTO.resize((97, 64))
FORMATS = ["JPEG", "PNG", "WEBP"]


def encode(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def distance(pixels, image):
    chex.assert_type(pixels, np.uint8)
    chex.assert_shape(pixels, (image.height, image.width, 3))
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
    with pytest.raises(ValueError, match="30,000.*20,000.*limit"):
        images.decode(encoded[:16] + struct.pack(">II", 30_000, 20_000) + encoded[24:])
    with pytest.raises(TypeError, match="rng.*None.*center_crop"):
        images.random_crop(None, encoded, 8)
    with pytest.raises(TypeError, match="from_arrow"):
        images.decode(SMALL)
    assert distance(images.decode({"bytes": encoded, "path": None}), SMALL) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_alpha_is_turned_with_the_picture(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    pixels = np.random.default_rng(0).integers(1, 256, (5, 7, 4), np.uint8)
    encoded = encode(Image.fromarray(pixels), kind, exif=exif, lossless=True)
    expected = np.asarray(exif_transpose(Image.open(io.BytesIO(encoded))))
    np.testing.assert_array_equal(images.decode(encoded, channels=4), expected, strict=True)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_orientation_counts_after_other_metadata(kind):
    (exif := Image.Exif())[274] = 6
    encoded = encode(SMALL, kind, exif=exif)
    if kind == "JPEG":
        xmp = b"http://ns.adobe.com/xap/1.0/\0<x/>"
        encoded = encoded[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + encoded[2:]
    chex.assert_shape(images.decode(encoded), (97, 64, 3))


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), *(("PNG", x) for x in ("L", "P", "LA"))]
)
@pytest.mark.parametrize(("channels", "wanted"), [(1, "L"), (4, "RGBA")])
def test_one_channel_and_four(kind, mode, channels, wanted):
    image = SMALL.convert(mode)
    if mode == "LA":
        image.putalpha(SMALL.getchannel("R"))
    pixels = images.decode(encoded := encode(image, kind), channels=channels)
    expected = np.atleast_3d(Image.open(io.BytesIO(encoded)).convert(wanted))
    chex.assert_type(pixels, np.uint8)
    chex.assert_shape(pixels, (64, 97, channels))
    assert np.abs(pixels.astype(int) - expected).mean() < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "pixels"])
@pytest.mark.parametrize("size", [(40, 90), (300, 50), 30])
def test_a_crop_is_its_box_resized(kind, size):
    image = np.asarray(PHOTO) if kind == "pixels" else encode(PHOTO, kind, quality=95)
    height, width = np.broadcast_to(size, 2).tolist()
    crops = [
        images.random_crop(np.random.default_rng(i), image, size, return_box=True) for i in range(5)
    ]
    crops.append(images.center_crop(image, size, fraction=0.5, return_box=True))
    for pixels, (top, left, h, w) in crops:
        part = PHOTO.crop((left, top, left + w, top + h))
        assert distance(pixels, part.resize((width, height), Image.BILINEAR)) < 7
    central = {
        (40, 90): (142, 160, 142, 320),
        (300, 50): (106, 302, 214, 36),
        30: (106, 213, 214, 214),
    }
    assert crops[-1][1] == central[size]
    assert (images.random_crop(np.random.default_rng(0), image, size) == crops[0][0]).all()


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_box_of_a_nearly_square_jpeg_is_in_the_upright_picture(orientation):
    (exif := Image.Exif())[274] = orientation
    encoded = encode(PHOTO.resize((199, 194)), "JPEG", exif=exif)
    box = images.center_crop(encoded, 8, fraction=1, return_box=True)[1]
    assert box == ((0, 2, 194, 194) if orientation == 1 else (2, 0, 194, 194))


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "u2", ">u2", "i4", "i8", "f2", "f4", "f8", jnp.bfloat16]
)
@pytest.mark.parametrize("channels", [(), (1,), (2,), (9,)])
def test_pixels_keep_their_dtype_and_channels(dtype, channels):
    grey = np.asarray(SMALL.convert("L")) // 3
    shifts = np.arange(np.prod(channels, dtype=int))
    pixels = (grey[..., None] + shifts).reshape(grey.shape + channels).astype(dtype)
    cropped, (top, left, h, w) = images.center_crop(pixels, (12, 20), return_box=True)
    chex.assert_type(cropped, pixels.dtype)
    chex.assert_shape(cropped, (12, 20, *channels))
    expected = Image.fromarray(grey[top : top + h, left : left + w]).resize(
        (20, 12), Image.BILINEAR
    )
    assert (
        np.abs(np.atleast_3d(cropped).astype(float) - shifts - np.atleast_3d(expected)).mean() < 1
    )
    assert images.decode(pixels) is pixels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: images.decode(b"", channels=2), r"channels.* 2\b"),
        (lambda: images.center_crop(np.zeros((2, 8, 8, 3)), 4), r"\[2, 8, 8, 3\].*one image"),
        (lambda: images.center_crop(np.zeros((8, 8)), (4, 4, 3)), r"\(height, width\)"),
    ],
)
def test_wrong_channels_and_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_what_is_no_image_gets_its_own_advice(tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded := encode(SMALL, "PNG"))
    for given, advice, follow in [
        (path, "read_bytes", lambda x: x.read_bytes()),
        (io.BytesIO(encoded), "file.read", lambda x: x.read()),
        ({"png": encoded}, r"\['png'\]", lambda x: x["png"]),
        ([encoded], "list.*first", lambda x: x[0]),
        (SMALL, "np.asarray", np.asarray),
        (jnp.asarray(np.asarray(SMALL)), "np.asarray", np.asarray),
    ]:
        with pytest.raises(TypeError, match=advice):
            images.decode(given)
        assert distance(images.decode(follow(given)), SMALL) == 0
    with pytest.raises(TypeError, match=r"host.*\bjit\b"):
        jax.jit(images.decode)(np.asarray(SMALL))
    with pytest.raises(TypeError, match="default_rng"):
        images.random_crop(jax.random.key(0), encoded, 8)
    with pytest.raises(ValueError, match=r"scale.*\(low, high\)"):
        images.random_crop(np.random.default_rng(0), encoded, 8, scale=0.5)
