"""Against the pixels that were written, and against Pillow where a format loses some."""

import io
import struct
import zlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import images

Image = pytest.importorskip("PIL.Image")
exif_transpose = pytest.importorskip("PIL.ImageOps").exif_transpose
cv2 = pytest.importorskip("cv2")
PHOTO = Image.fromarray(pytest.importorskip("sklearn.datasets").load_sample_images().images[0])
SMALL = PHOTO.resize((97, 64))
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF"]
NOISE = np.random.default_rng(0).integers(2**16, size=(5, 7, 4), dtype=np.uint16)


def encode(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def png(values, bits, colour_type, size=None, **chunks):
    """From the specification, since Pillow writes neither 16-bit colour nor 4-bit grey."""

    def chunk(name, content):
        checksum = zlib.crc32(name.encode() + content)
        return (
            struct.pack(">I", len(content)) + name.encode() + content + struct.pack(">I", checksum)
        )

    all_bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)
    rows = np.packbits(all_bits[..., -bits:].reshape(len(values), -1), axis=1)
    header = struct.pack(">IIBB3x", *(size or values.shape[1::-1]), bits, colour_type)
    data = zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())
    chunks = {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values()))


def distance(pixels, image):
    chex.assert_type(pixels, np.uint8)
    chex.assert_shape(pixels, (image.height, image.width, 3))
    return np.abs(pixels.astype(int) - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}),
        *(("BMP", mode, {}) for mode in ("RGB", "L", "P", "1")),
        *(("GIF", mode, {}) for mode in ("L", "P")),
        *(("TIFF", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "CMYK", "1")),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        *(("PPM", mode, {}) for mode in ("RGB", "L")),
        *(("PNG", mode, {}) for mode in ("RGB", "L", "P", "LA", "RGBA", "1")),
        *(("WEBP", mode, {"lossless": flag}) for mode in ("RGB", "RGBA") for flag in (False, True)),
    ],
)
def test_every_mode_comes_out_as_rgb(kind, mode, options):
    encoded = encode(SMALL.convert(mode), kind, **options)
    theirs = Image.open(io.BytesIO(encoded))
    assert distance(images.decode(encoded), theirs) < 1.5
    assert distance(images.center_crop(encoded, 64, fraction=1), theirs.crop((16, 0, 80, 64))) < 1.5


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    grey = SMALL.convert("L")
    encoded = encode(Image.fromarray(np.asarray(grey, np.uint16) * 257), kind)
    assert distance(images.decode(encoded), grey) == 0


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


@pytest.mark.parametrize("kind", [*FORMATS, "BMP", "GIF", "PPM"])
@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("keep", [0, 9, 0.5, -30])
def test_a_truncated_file_is_an_error(kind, keep):
    encoded = encode(SMALL, kind)
    for call in images.decode, lambda x: images.center_crop(x, 8):
        with pytest.raises(ValueError, match="truncated"):
            call(encoded[: len(encoded) // 2 if keep == 0.5 else keep])


def test_too_many_pixels_and_wrong_arguments_are_refused():
    encoded = encode(SMALL, "PNG")
    with pytest.raises(ValueError, match="30,000.*20,000.*limit"):
        images.decode(png(np.zeros((1, 1, 1)), 8, 0, size=(30_000, 20_000)))
    with pytest.raises(TypeError, match="rng.*None.*center_crop"):
        images.random_crop(None, encoded, 8)
    with pytest.raises(TypeError, match="from_arrow"):
        images.decode(SMALL)
    assert distance(images.decode({"bytes": encoded, "path": None}), SMALL) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_alpha_is_turned_with_the_picture(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    pixels = np.random.default_rng(0).integers(1, 256, (5, 7, 4), np.uint8)
    encoded = encode(Image.fromarray(pixels), kind, exif=exif, lossless=True)
    expected = np.asarray(exif_transpose(Image.open(io.BytesIO(encoded))))
    for channels in 4, None:
        decoded = images.decode(encoded, channels=channels)
        np.testing.assert_array_equal(decoded, expected, strict=True)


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


def upright(values, orientation):
    """As Pillow turns each channel."""
    planes = [Image.fromarray(np.ascontiguousarray(x)) for x in np.moveaxis(values, 2, 0)]
    for plane in planes:
        plane.getexif()[274] = orientation
    return np.dstack([np.asarray(exif_transpose(plane)) for plane in planes])


@pytest.mark.parametrize(
    ("colour_type", "channels", "bits"),
    [
        *((0, 1, bits) for bits in (1, 2, 4, 8, 16)),
        *((3, 1, bits) for bits in (1, 4, 8)),
        *((*layout, bits) for layout in ((4, 2), (2, 3), (6, 4)) for bits in (8, 16)),
    ],
)
@pytest.mark.parametrize("orientation", [1, 2, 5, 6, 8])
def test_the_stored_values_of_every_kind_of_png(colour_type, channels, bits, orientation):
    values = (NOISE[..., :channels] >> (16 - bits)).astype(np.uint16 if bits == 16 else np.uint8)
    (exif := Image.Exif())[274] = orientation
    chunks = {"PLTE": bytes(3 * 2**bits)} if colour_type == 3 else {}
    encoded = png(values, bits, colour_type, **chunks, eXIf=exif.tobytes()[6:])
    decoded = images.decode(encoded, channels=None)
    np.testing.assert_array_equal(decoded, upright(values, orientation), strict=True)
    assert decoded.flags.writeable


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*(("TIFF", x) for x in ("u1", "<u2", ">u2", "i4", "f4")), ("PPM", "u2"), ("BMP", "u1")],
)
def test_the_stored_values_of_depth_maps(kind, dtype):
    values = NOISE[..., :1].astype(dtype)
    decoded = images.decode(encode(Image.fromarray(values[..., 0]), kind), channels=None)
    np.testing.assert_array_equal(decoded, values.astype(dtype[-2:]), strict=True)


@pytest.mark.parametrize(("suffix", "channels"), [(".tiff", 3), (".tiff", 4), (".ppm", 3)])
def test_the_stored_values_of_deep_colour_that_opencv_wrote(suffix, channels):
    _, encoded = cv2.imencode(suffix, NOISE[..., [2, 1, 0, 3][:channels]])
    decoded = images.decode(encoded.ravel(), channels=None)
    np.testing.assert_array_equal(decoded, NOISE[..., :channels], strict=True)


@pytest.mark.parametrize(
    ("dtype", "channels"), [("i1", 1), ("i2", 1), ("u4", 1), ("i4", 1), ("u2", 3), (">u2", 4)]
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_the_stored_values_of_what_tifffile_wrote(dtype, channels, orientation):
    values = (NOISE[..., :channels].astype(np.uint32) * 65_537).astype(dtype)
    tags = [(274, "H", 1, orientation)]
    pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), values.squeeze(), extratags=tags)
    expected = np.rot90(values, -(orientation == 6)).astype(dtype[-2:])
    decoded = images.decode(file.getvalue(), channels=None)
    np.testing.assert_array_equal(decoded, expected, strict=True)


def test_deep_planes_of_a_tiff_are_refused_and_not_misread():
    how = {"photometric": "rgb", "planarconfig": "separate"}
    pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), NOISE[:3], **how)
    with pytest.raises(ValueError, match="separate planes"):
        images.decode(file.getvalue(), channels=None)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
def test_the_stored_values_of_a_palette_are_its_indices(kind):
    mask = Image.fromarray(np.uint8([[1, 2, 15], [0, 255, 2]]))
    mask.putpalette(np.random.default_rng(0).bytes(768))
    decoded = images.decode(encode(mask, kind, optimize=False), channels=None)
    assert decoded[..., 0].tolist() == [[1, 2, 15], [0, 255, 2]]


def test_values_with_no_scale_are_refused_as_colours_and_the_advice_works():
    encoded = encode(Image.fromarray(np.full((4, 4), 1.5, np.float32)), "TIFF")
    with pytest.raises(ValueError, match="float32.*channels=None"):
        images.center_crop(encoded, 2)
    assert (images.center_crop(images.decode(encoded, channels=None), 2) == 1.5).all()


@pytest.mark.parametrize(
    ("colour_type", "channels", "bits"), [(0, 1, 4), (0, 1, 8), (0, 1, 16), (2, 3, 8), (2, 3, 16)]
)
def test_one_colour_may_be_transparent(colour_type, channels, bits):
    values = NOISE[..., :channels] >> (16 - bits)
    values[0, 0] = values[1, 1] ^ 1  # It differs from the transparent one in its last bit alone.
    encoded = png(values, bits, colour_type, tRNS=values[1, 1].astype(">u2").tobytes())
    rgba = images.decode(encoded, channels=4)
    chex.assert_type(rgba, np.uint8)
    assert (rgba[..., :3] == (17 * values if bits == 4 else values >> (bits - 8))).all()
    assert (images.decode(png(values, bits, colour_type), channels=4)[..., 3] == 255).all()
    assert (rgba[..., 3] == 255 * (values != values[1, 1]).any(axis=2)).all()
    np.testing.assert_array_equal(images.decode(encoded, channels=None), values)


def test_a_png_with_a_comment_that_pillow_refuses():
    values = NOISE[..., :3] >> 8
    encoded = png(values, 8, 2, zTXt=b"Comment\0\0" + zlib.compress(b"x" * 2**21))
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(encoded))
    assert (images.decode(encoded) == values).all()


@pytest.mark.parametrize("size", [(20, 30), (150, 200)])
@pytest.mark.parametrize("seed", range(4))
def test_a_mask_follows_its_photograph_and_gets_no_new_values(size, seed):
    labels = np.random.default_rng(0).choice([1, 15, 2**40], (PHOTO.height, PHOTO.width, 1))
    photo = encode(PHOTO, "JPEG")
    for crop in (
        lambda x, **how: images.random_crop(np.random.default_rng(seed), x, size, **how),
        lambda x, **how: images.center_crop(x, size, fraction=1 / (seed + 1), **how),
    ):
        _, box = crop(photo, return_box=True)
        mask, (top, left, height, width) = crop(labels, return_box=True, nearest=True)
        assert (top, left, height, width) == box
        rows = top + ((np.arange(size[0]) + 0.5) * height / size[0]).astype(int)
        columns = left + ((np.arange(size[1]) + 0.5) * width / size[1]).astype(int)
        np.testing.assert_array_equal(mask, labels[np.ix_(rows, columns)], strict=True)
        assert (crop(photo, nearest=True) == images.decode(photo)[np.ix_(rows, columns)]).all()


def test_jpegs_that_begin_alike_keep_their_own_sizes():
    """A comment or a table may hold the two bytes that end the header."""
    for options in {}, {"comment": b"\xff\xda\0\2"}, {"qtables": [[255, 218] * 32] * 2}:
        for picture in SMALL, SMALL.resize((64, 97)), SMALL.convert("L"), SMALL.convert("CMYK"):
            encoded = encode(picture, "JPEG", **options)
            for _ in range(2):
                _, box = images.center_crop(
                    encoded, picture.size[::-1], fraction=1, return_box=True
                )
                assert box == (0, 0, picture.height, picture.width)
