"""From the bytes of an image file to its pixels.

Pillow reads the header, and so decides the format. OpenCV decodes JPEG, PNG and WebP, since it is
quicker and holds the GIL for less of the time. It also has the 16-bit colour that Pillow lacks.
Pillow decodes all else.
"""

import contextlib
import functools
import importlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import is_traced
from jaxbatch._core.extras import require

_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "WEBP": "WebP",
    "BMP": "Bmp",
    "GIF": "Gif",
    "TIFF": "Tiff",
    "PPM": "Ppm",
}
_BY_OPENCV = "JPEG", "PNG", "WEBP"
_PNG_HEADER_BYTES = 33
_JPEG_SCAN = b"\xff\xda"  # A JPEG's header ends with this marker's segment, whose length follows.
_SHORT_JPEG_HEADER = 1024
_MOST_PIXELS = 2**28
# These are tags of TIFF and EXIF.
_BITS_PER_SAMPLE = 258
_ORIENTATION = 274
_PLANAR = 284
_SAMPLE_FORMAT = 339
_MIRRORED_AXES = (), (1,), (0, 1), (0,)  # Orientations 1 to 4 have these, and so have 5 to 8.


class _Header(NamedTuple):
    format: str
    width: int
    height: int
    mode: str
    """What Pillow would make of the pixels, such as `RGB`, `P` or `I;16`."""
    layout: str
    """It has Pillow's word for how they are stored, such as `RGB;16B`, or the maximum of a PPM."""
    dtype: str | None
    """The type of the stored integers, where Pillow may give them in another."""


def decode(encoded: Any, *, channels: int | None = 3) -> np.ndarray:
    """The upright image, of shape `(height, width, channels)`.

    A truncated file is an error, and so is one of more than 2**28 pixels. Of a file with several
    frames or pages, it gives the first.

    Args:
        encoded: The image. Pixels are given back as they are.
        channels: 1 for grey, 3 for RGB or 4 for RGBA, all as uint8. An image with no alpha is
            opaque. `None` gives the values that the file stores, as depth maps and masks need: its
            own channels and dtype, and the indices of a palette.
    """
    if channels is not None and checks.integer("channels", channels) not in (1, 3, 4):
        raise ValueError(f"channels must be 1, 3, 4 or None, got {channels}.")
    if is_pixels(encoded):
        return encoded
    image = ImageFile(encoded)
    if channels is None:
        return image.stored()
    if channels == 4:
        colours = image.decode(3)
        return np.dstack([colours, np.broadcast_to(image.alpha(), colours.shape[:2])])
    return image.decode(channels)


def is_pixels(image: Any) -> bool:
    if not isinstance(image, np.ndarray) or image.ndim < 2:
        return False
    if image.ndim > 3 or not image.size or image.dtype.kind in "cOSUmM":
        raise ValueError(
            "Pixels must be real numbers of shape (height, width) or (height, width, channels), "
            f"got {image.dtype}{list(image.shape)}. Pass one image at a time."
        )
    return True


def opencv() -> Any:
    return require("cv2", "jaxbatch.images", "images")


class ImageFile:
    """A file's bytes, and what its header states. `height` and `width` are before any rotation."""

    def __init__(self, encoded: Any) -> None:
        self._content, self._name = _content_and_name(encoded)
        self._cv2 = opencv()
        with self._naming_damage():
            header = _header_of(self._content)
        self.format, self.width, self.height, self._mode, self._layout, self._dtype = header
        if self.height * self.width > _MOST_PIXELS:
            raise ValueError(
                f"{self._name} has {self.width:,} × {self.height:,} pixels, more than the limit of "
                f"{_MOST_PIXELS:,}. Scale it down, or cut it into tiles."
            )

    def decode(self, channels: int, reduction: int = 1) -> np.ndarray:
        """Return the upright picture, grey or RGB. A JPEG can be `reduction` times smaller."""
        if self.format not in _BY_OPENCV:
            return self._decode_with_pillow(channels)
        flags = self._cv2.IMREAD_GRAYSCALE if channels == 1 else self._cv2.IMREAD_COLOR_RGB
        if reduction > 1:
            flags |= getattr(self._cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}")
        return self._decode_with_opencv(flags)

    def stored(self) -> np.ndarray:
        """Return the upright picture with the file's own channels and depth."""
        is_deep = re.search(r"(RGB|RGBA|RGBX|LA);16[BLN]|'RGB', \d{4}", self._layout)
        if is_deep:
            return self._stored_deep(is_grey=is_deep[1] == "LA")
        pixels = _with_last_axis(np.array(self._with_pillow()))
        if self._dtype:
            return pixels.astype(self._dtype)
        if pixels.dtype == bool:
            return pixels.astype(np.uint8)
        if re.search(r"'L;[24]'", self._layout):  # Pillow has spread its levels over 0 to 255.
            return pixels // (85 if "L;2" in self._layout else 17)
        return pixels.astype(dtypes.native(pixels.dtype), copy=False)

    def alpha(self) -> np.ndarray:
        """Return the opacity of the upright picture, which may come from a palette or a colour."""
        with self._naming_damage():
            _, image = _open(self._content)
        if not image.has_transparency_data:
            return np.array(255, np.uint8)
        if self._mode not in ("L", "I;16", "RGB"):
            return np.asarray(self._with_pillow().convert("RGBA"))[..., 3]
        # One stored value is transparent. Pillow would compare it with pixels that it has scaled.
        is_opaque = (self.stored() != image.info["transparency"]).any(axis=2)
        return np.uint8(255) * is_opaque

    def orientation(self) -> int:
        """Return the EXIF orientation, from 1 to 8. From 5 on, height and width change places."""
        with self._naming_damage():
            _, image = _open(self._content)
            orientation = image.getexif().get(_ORIENTATION)
        return orientation if orientation in range(1, 9) else 1

    def _with_pillow(self) -> Any:
        """Return Pillow's upright picture."""
        with self._naming_damage():
            _, image = _open(self._content)
            image.load()
            return importlib.import_module("PIL.ImageOps").exif_transpose(image)

    def _decode_with_opencv(self, flags: int) -> np.ndarray:
        with self._naming_damage():
            pixels = self._cv2.imdecode(np.frombuffer(self._content, np.uint8), flags)
            if pixels is None:
                raise ValueError("OpenCV cannot decode it")
        return _with_last_axis(pixels)

    def _decode_with_pillow(self, channels: int) -> np.ndarray:
        if not self._mode.startswith(("I", "F")):
            converted = self._with_pillow().convert("RGBA").convert("L" if channels == 1 else "RGB")
            return _with_last_axis(np.array(converted))
        grey = self.stored()
        if grey.dtype != np.uint16:
            raise ValueError(
                f"{self._name} holds {grey.dtype}, which has no scale from black to white. Get its "
                "values with images.decode(encoded, channels=None), and crop those."
            )
        return (grey >> 8).astype(np.uint8).repeat(channels, axis=2)

    def _stored_deep(self, *, is_grey: bool) -> np.ndarray:
        """OpenCV gives BGR or BGRA, whatever is stored. With this flag it turns only a TIFF."""
        pixels = self._decode_with_opencv(self._cv2.IMREAD_UNCHANGED)
        order = [0, 3] if is_grey else [2, 1, 0, 3][: len(self._mode)]
        pixels = pixels[..., order]
        if self.format != "TIFF":
            is_turned, mirroring = divmod(self.orientation() - 1, 4)
            if is_turned:
                pixels = pixels.swapaxes(0, 1)
            pixels = np.flip(pixels, _MIRRORED_AXES[mirroring])
        return np.ascontiguousarray(pixels)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # The decoders have errors of many types.
            raise ValueError(
                f"{self._name} is truncated, damaged, or not JPEG, PNG, WebP, BMP, GIF, TIFF or "
                f'PPM ({error}). Replace it, or pass errors="mask" to Records.'
            ) from error


def _header_of(content: bytes) -> _Header:
    if content.startswith(b"\x89PNG"):
        # Pillow sees only the first chunk. It refuses large colour profiles, which OpenCV skips.
        return _recent_header(content[:_PNG_HEADER_BYTES] + b"\0\0\0\0IDAT")
    scan = content.find(_JPEG_SCAN, 0, _SHORT_JPEG_HEADER)
    if content.startswith(b"\xff\xd8") and scan > 0:
        end = scan + 2 + int.from_bytes(content[scan + 2 : scan + 4])
        with contextlib.suppress(Exception):  # Those two bytes may have been part of a table.
            return _recent_header(content[:end])
    return _read_header(content)


@functools.lru_cache(maxsize=256)
def _recent_header(head: bytes) -> _Header:
    """A dataset's small images mostly begin alike, and their headers cost as much as the pixels."""
    return _read_header(head)


def _read_header(content: bytes) -> _Header:
    format_, image = _open(content)
    layout = str([tile[3] for tile in image.tile[:1]])
    dtype = None
    if format_ == "PPM" and image.mode == "I":
        dtype = "u2"
    if format_ == "TIFF":
        bits = image.tag_v2.get(_BITS_PER_SAMPLE, (1,))[0]
        if bits > 8 and len(image.getbands()) > 1 and image.tag_v2.get(_PLANAR) == 2:
            raise ValueError("its 16-bit channels lie in separate planes, which cannot be read")
        if bits >= 8 and image.mode in ("L", "I"):
            is_signed = image.tag_v2.get(_SAMPLE_FORMAT, (1,))[0] == 2
            dtype = f"{'i' if is_signed else 'u'}{bits // 8}"
    return _Header(format_, image.width, image.height, image.mode, layout, dtype)


def _open(content: bytes) -> tuple[str, Any]:
    """Return a file's format, and Pillow's image of which only the header has been read.

    `Image.open` would try formats that run other programs, and has a lower limit on pixels.
    """
    for format_, (open_image, accepts) in _openers().items():
        if accepts(content[:16]) is True:
            return format_, open_image(io.BytesIO(content))
    raise ValueError(f"it begins with {content[:8]!r}")


@functools.cache
def _openers() -> dict[str, Any]:
    pillow = require("PIL.Image", "jaxbatch.images", "images")
    for plugin in _PLUGINS.values():
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
    return {format_: pillow.OPEN[format_] for format_ in _PLUGINS}


def _with_last_axis(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., None] if pixels.ndim == 2 else pixels


def _content_and_name(encoded: Any) -> tuple[bytes, str]:
    path = getattr(encoded, "path", None)
    if isinstance(encoded, Mapping) and (encoded.get("bytes") or encoded.get("path")):
        path = encoded.get("path")
        encoded = encoded.get("bytes") or Path(encoded["path"]).read_bytes()
    is_buffer = isinstance(encoded, np.ndarray) and encoded.dtype == np.uint8 and encoded.ndim == 1
    if not (is_buffer or isinstance(encoded, bytes | bytearray | memoryview)):
        raise TypeError(
            "encoded must be the bytes of an image file or a NumPy array of pixels, got a "
            f"{type(encoded).__name__}. {_advice(encoded)}"
        )
    return bytes(encoded), path or "The image"


def _advice(given: Any) -> str:
    """Return how to get an image from what was given in place of one."""
    if isinstance(given, str | os.PathLike):
        return "Pass Path(path).read_bytes()."
    if hasattr(given, "read"):
        return "Pass file.read()."
    if isinstance(given, Mapping):
        return f"Pass the entry that holds the image, which is one of {list(given)}."
    if isinstance(given, list | np.ndarray):
        return "Pass one image at a time. Of a TFRecord's list of bytes, pass the first."
    if is_traced(given):
        return "It runs on the host, so call it in Records(..., map=), not in jit or transform=."
    return (
        "Pass np.asarray(image) for one of Pillow or JAX. A Hugging Face dataset gives bytes "
        "through datasets.from_arrow."
    )
