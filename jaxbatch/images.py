"""Decoding and cropping on the host, for `Records(..., map=)`. It needs the `images` extra.

It reads JPEG, PNG and WebP, with OpenCV, which releases the GIL. Grey, palette, CMYK and 16-bit
images come out as 8-bit RGB, alpha is dropped, and EXIF orientation is applied. `encoded` is the
bytes of a file, or a Hugging Face image that was not decoded: `{"bytes", "path"}`. It may also be
pixels, of shape `(height, width)` or `(height, width, channels)`, which keep their dtype and
channels.
"""

import contextlib
import math
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import ceil_div, is_traced
from jaxbatch._core.extras import require

__all__ = ["center_crop", "decode", "random_crop"]

_RESIZABLE = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))
_ATTEMPTS = 10
_MOST_PIXELS = 2**28
_ORIENTATION = 274  # its tag in EXIF
_Box: TypeAlias = tuple[int, int, int, int]  # top, left, height, width


def decode(encoded: Any, *, channels: int = 3) -> np.ndarray:
    """The image as uint8 of shape `(height, width, channels)`.

    A truncated file is an error, and so is one of more than 2**28 pixels.

    Args:
        encoded: The image. Pixels are given back as they are.
        channels: 1 for grey, 3 for RGB or 4 for RGBA. An image with no alpha is opaque.
    """
    if checks.integer("channels", channels) not in (1, 3, 4):
        raise ValueError(f"channels must be 1, 3 or 4, got {channels}.")
    return encoded if _is_pixels(encoded) else Encoded(encoded).decode(channels)


def random_crop(
    rng: np.random.Generator,
    encoded: Any,
    size: int | tuple[int, int],
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    return_box: bool = False,
) -> Any:
    """A random part of the image, resized with antialiasing to `size`. A file gives uint8 RGB.

    If ten tries do not fit in the image, it is the largest central part with an allowed ratio.

    Args:
        rng: The generator that `map` is given.
        encoded: The image.
        size: The side of the result, or its `(height, width)`.
        scale: The range of the part's share of the area, which is uniform.
        ratio: The range of its width over its height, whose logarithm is uniform.
        return_box: Give `(pixels, box)`. The box is `(top, left, height, width)` of the part, in
            the upright picture.
    """
    if not isinstance(rng, np.random.Generator):
        fix = (
            "map is given None under key=None and in take: pass a key, or use center_crop when rng "
            "is None."
            if rng is None
            else "It comes first. Pass the one that map is given, or np.random.default_rng(seed)."
        )
        raise TypeError(f"rng must be a NumPy Generator, got a {type(rng).__name__}. {fix}")
    for name, pair, most in ("scale", scale, 1), ("ratio", ratio, math.inf):
        if not (hasattr(pair, "__len__") and len(pair) == 2 and 0 < pair[0] <= pair[1] <= most):
            raise ValueError(
                f"{name} must be (low, high) with 0 < low <= high <= {most}, got {pair}."
            )
    # Drawing them as an array would give the same numbers, but NumPy would give up the GIL for it.
    (down, across), *tries = [(rng.random(), rng.random()) for _ in range(1 + _ATTEMPTS)]

    def box(height: int, width: int) -> _Box:
        for a, b in tries:
            area = height * width * (scale[0] + a * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** b
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                return int(down * (height - h + 1)), int(across * (width - w + 1)), h, w
        return _central(height, width, min(height, width / ratio[0]), min(width, height * ratio[1]))

    return _crop(encoded, box, _sides(size), return_box)


def center_crop(
    encoded: Any, size: int | tuple[int, int], *, fraction: float = 0.875, return_box: bool = False
) -> Any:
    """`fraction` of the largest central part with the shape of `size`, resized to that.

    For a square, that is `fraction` of the shorter side. The arguments are those of `random_crop`.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, got {fraction}.")
    rows, columns = _sides(size)

    def box(height: int, width: int) -> _Box:
        h, w = min(height, width * rows / columns), min(width, height * columns / rows)
        return _central(height, width, fraction * h, fraction * w)

    return _crop(encoded, box, (rows, columns), return_box)


def opencv() -> Any:
    return require("cv2", "jaxbatch.images", "images")


class Encoded:
    """A file's bytes, and the size that its header states."""

    def __init__(self, encoded: Any) -> None:
        path = getattr(encoded, "path", None)
        if isinstance(encoded, Mapping) and (encoded.get("bytes") or encoded.get("path")):
            path = encoded.get("path")
            encoded = encoded.get("bytes") or Path(encoded["path"]).read_bytes()
        is_buffer = (
            isinstance(encoded, np.ndarray) and encoded.dtype == np.uint8 and encoded.ndim == 1
        )
        if not (is_buffer or isinstance(encoded, bytes | bytearray | memoryview)):
            raise TypeError(
                "encoded must be the bytes of an image file or a NumPy array of pixels, got a "
                f"{type(encoded).__name__}. {_advice(encoded)}"
            )
        self.content, self.name = bytes(encoded), path or "The image"
        self.is_jpeg = self.content.startswith(b"\xff\xd8")
        try:
            self.height, self.width = _stated_size(self.content)
        except (struct.error, IndexError, ValueError):
            raise self._damaged() from None
        if self.height * self.width > _MOST_PIXELS:
            raise ValueError(
                f"{self.name} has {self.width:,} × {self.height:,} pixels, more than the limit of "
                f"{_MOST_PIXELS:,}. Scale it down, or cut it into tiles."
            )

    def decode(self, channels: int = 3, reduction: int = 1) -> np.ndarray:
        """The upright picture. Only a JPEG can be decoded `reduction` times smaller."""
        cv2 = opencv()
        flag = cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR_RGB
        flag |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}") if reduction > 1 else 0
        try:
            pixels = cv2.imdecode(np.frombuffer(self.content, np.uint8), flag)
        except cv2.error as error:
            raise self._damaged() from error
        if pixels is None:
            raise self._damaged()
        if channels == 4:
            return np.dstack([pixels, self._alpha(pixels.shape[:2])])
        return pixels[..., None] if channels == 1 else pixels

    def as_stored(self) -> tuple[np.ndarray, int]:
        """The pixels with all their channels and bits, and their EXIF orientation, from 1 to 8."""
        cv2, content = opencv(), np.frombuffer(self.content, np.uint8)
        pixels, kinds, blocks = cv2.imdecodeWithMetadata(content, flags=cv2.IMREAD_UNCHANGED)
        pairs = zip(np.ravel(kinds), blocks, strict=True)
        exif = next((x.tobytes() for kind, x in pairs if kind == cv2.IMAGE_METADATA_EXIF), b"")
        return pixels, _orientation(exif.removeprefix(b"Exif\0\0"))

    def _alpha(self, sides: tuple[int, ...]) -> np.ndarray:
        """OpenCV gives alpha only with pixels that it has neither turned nor scaled to 8 bits."""
        pixels, orientation = self.as_stored()
        if self.is_jpeg or pixels.shape[2:] != (4,):
            return np.full(sides, 255, np.uint8)
        alpha = (pixels[..., 3] >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
        is_turned, flips = divmod(orientation - 1, 4)
        return np.flip(alpha.T if is_turned else alpha, [(), (1,), (0, 1), (0,)][flips])

    def _damaged(self) -> ValueError:
        return ValueError(
            f"{self.name} is truncated, damaged, or not JPEG, PNG or WebP. Replace it, or pass "
            'errors="mask" to Records.'
        )


def _advice(given: Any) -> str:
    """How to get an image from what was given in place of one."""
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


def _stated_size(content: bytes) -> tuple[int, int]:
    """The height and width, before any rotation. OpenCV tells them only by decoding."""
    if content.startswith(b"\x89PNG\r\n\x1a\n"):
        width, height = struct.unpack_from(">II", content, 16)
    elif content.startswith(b"\xff\xd8"):
        at = 2
        while True:
            at = content.index(b"\xff", at) + 1
            if 0xC0 <= (marker := content[at]) <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
                break
            if 0xC0 <= marker < 0xFF and not 0xD0 <= marker <= 0xD9:
                at += 1 + struct.unpack_from(">H", content, at + 1)[0]
        height, width = struct.unpack_from(">HH", content, at + 4)
    elif content[8:16] == b"WEBPVP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", content, 26))
    elif content[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", content, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif content[8:16] == b"WEBPVP8X":
        width, height = (int.from_bytes(content[i : i + 3], "little") + 1 for i in (24, 27))
    else:
        raise ValueError
    return height, width


def _orientation(exif: bytes) -> int:
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        for entry in range(struct.unpack_from(f"{order}H", exif, start)[0]):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", exif, start + 2 + 12 * entry)
            if tag == _ORIENTATION and 1 <= value <= 8:
                return value
    return 1


def _is_pixels(image: Any) -> bool:
    if not isinstance(image, np.ndarray) or image.ndim < 2:
        return False
    if image.ndim > 3 or not image.size or image.dtype.kind in "cOSUmM":
        raise ValueError(
            "Pixels must be real numbers of shape (height, width) or (height, width, channels), "
            f"got {image.dtype}{list(image.shape)}. Pass one image at a time."
        )
    return True


def _sides(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a number or (height, width), got {size}.")
    height, width = (checks.integer("size", side, high=2**14) for side in sides)
    return height, width


def _central(height: int, width: int, h: float, w: float) -> _Box:
    rows, columns = max(round(h), 1), max(round(w), 1)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _crop(
    image: Any, box: Callable[[int, int], _Box], size: tuple[int, int], return_box: bool
) -> Any:
    if _is_pixels(image):
        pixels, reduction, chosen = image, 1, box(*image.shape[:2])
    else:
        pixels, reduction, chosen = _decode_for(Encoded(image), box, size)
    top, left, height, width = chosen
    rows, columns = (
        slice(round(a / reduction), round((a + n) / reduction))
        for a, n in ((top, height), (left, width))
    )
    resized = _resize_any(pixels[rows, columns], size)
    return (resized, chosen) if return_box else resized


def _decode_for(
    image: Encoded, box: Callable[[int, int], _Box], size: tuple[int, int]
) -> tuple[np.ndarray, int, _Box]:
    """The pixels, how many times smaller they are than the picture, and its box.

    A JPEG decodes at a half, a quarter or an eighth for less. Only then is its rotation known.
    """
    sides = image.height, image.width
    upright, turned = box(*sides), box(*sides[::-1])
    spare = min(min(x[2] // size[0], x[3] // size[1]) for x in (upright, turned))
    reduction = next(x for x in (8, 4, 2, 1) if x <= max(spare * image.is_jpeg, 1))
    pixels = image.decode(reduction=reduction)
    is_turned = len(pixels) != ceil_div(image.height, reduction)
    if pixels.shape[0] == pixels.shape[1] and image.height != image.width:
        is_turned = image.as_stored()[1] > 4  # it is too nearly square to tell by its sides
    return pixels, reduction, turned if is_turned else upright


def _resize_any(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """OpenCV takes few dtypes and at most four channels, and drops the axis of a single one."""
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        some = (pixels[..., first : first + 4] for first in range(0, pixels.shape[2], 4))
        return np.concatenate([_resize_any(each, size) for each in some], 2, dtype=pixels.dtype)
    if pixels.dtype in _RESIZABLE:
        return _resize(pixels, size).reshape(size + pixels.shape[2:])
    resized = _resize_any(pixels.astype(np.float64), size)
    return (resized.round() if pixels.dtype.kind in "biu" else resized).astype(pixels.dtype)


def _resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, after a blur that widens its triangle filter as antialiasing does."""
    cv2, (height, width) = opencv(), size
    smaller = min(pixels.shape[0], 2 * height), min(pixels.shape[1], 2 * width)
    if smaller != pixels.shape[:2]:
        pixels = cv2.resize(pixels, smaller[::-1], interpolation=cv2.INTER_AREA)
    # Three taps (a, 1 - 2a, a) have the variance 2a, and the wider triangle has (f² - 1) / 6 more.
    if max(factors := (smaller[1] / width, smaller[0] / height)) > 1:
        taps = (max(factor**2 - 1, 1e-6) / 12 for factor in factors)
        across, down = ((2 * math.log((1 - 2 * a) / a)) ** -0.5 for a in taps)
        pixels = cv2.GaussianBlur(pixels, (3, 3), across, sigmaY=down)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
