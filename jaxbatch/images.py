"""Decoding and cropping on the host, for `Records(..., map=)`. It needs the `images` extra.

It reads JPEG, PNG and WebP, with OpenCV, which releases the GIL. Grey, palette, CMYK and 16-bit
images come out as 8-bit RGB, alpha is dropped, and EXIF orientation is applied. `encoded` is the
bytes of a file, or a Hugging Face image that was not decoded: `{"bytes", "path"}`.
"""

import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.extras import require

__all__ = ["center_crop", "decode", "random_crop"]

_MOST_PIXELS = 2**28
_ATTEMPTS = 10
_Box: TypeAlias = tuple[int, int, int, int]  # top, left, height, width


def decode(encoded: Any) -> np.ndarray:
    """The image as uint8 of shape `(height, width, 3)`.

    A truncated file is an error, and so is one of more than 2**28 pixels.
    """
    return _Encoded(encoded).decode(1)


def random_crop(
    rng: np.random.Generator,
    encoded: Any,
    size: int,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> np.ndarray:
    """A random part of the image, resized with antialiasing to uint8 `(size, size, 3)`.

    If ten tries do not fit in the image, it is the largest central part with an allowed ratio.

    Args:
        rng: The generator that `map` is given.
        encoded: The image.
        size: The side of the result.
        scale: The range of the part's share of the area, which is uniform.
        ratio: The range of its width over its height, whose logarithm is uniform.
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"rng must be a NumPy Generator, got {rng!r:.40}. map is given None under key=None and "
            "in take: pass a key, or use center_crop when rng is None."
        )
    for name, (low, high), most in ("scale", scale, 1), ("ratio", ratio, math.inf):
        if not 0 < low <= high <= most:
            raise ValueError(
                f"{name} must be (low, high) with 0 < low <= high <= {most}, got {(low, high)}."
            )
    (down, across), *tries = rng.random((1 + _ATTEMPTS, 2)).tolist()

    def box(height: int, width: int) -> _Box:
        for a, b in tries:
            area = height * width * (scale[0] + a * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** b
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                return int(down * (height - h + 1)), int(across * (width - w + 1)), h, w
        return _central(height, width, min(height, width / ratio[0]), min(width, height * ratio[1]))

    return _crop(_Encoded(encoded), box, size)


def center_crop(encoded: Any, size: int, *, fraction: float = 0.875) -> np.ndarray:
    """The central square of `fraction` of the shorter side, resized as `random_crop` does."""
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, got {fraction}.")

    def box(height: int, width: int) -> _Box:
        side = fraction * min(height, width)
        return _central(height, width, side, side)

    return _crop(_Encoded(encoded), box, size)


def _opencv() -> Any:
    return require("cv2", "jaxbatch.images", "images")


class _Encoded:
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
                f"encoded must be the bytes of an image file, got a {type(encoded).__name__}. "
                "Read a path with Path.read_bytes, and a Hugging Face dataset with "
                "datasets.from_arrow."
            )
        self.content, self.name = bytes(encoded), path or "The image"
        try:
            self.height, self.width = _stated_size(self.content)
        except (struct.error, IndexError, ValueError):
            raise self._damaged() from None
        if self.height * self.width > _MOST_PIXELS:
            raise ValueError(
                f"{self.name} has {self.width:,} × {self.height:,} pixels, more than the limit of "
                f"{_MOST_PIXELS:,}. Scale it down, or cut it into tiles."
            )

    def decode(self, reduction: int) -> np.ndarray:
        cv2 = _opencv()
        flag = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}", 0) | cv2.IMREAD_COLOR_RGB
        try:
            pixels = cv2.imdecode(np.frombuffer(self.content, np.uint8), flag)
        except cv2.error as error:
            raise self._damaged() from error
        if pixels is None:
            raise self._damaged()
        return pixels

    def _damaged(self) -> ValueError:
        return ValueError(
            f"{self.name} is truncated, damaged, or not JPEG, PNG or WebP. Replace it, or pass "
            'errors="mask" to Records.'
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


def _central(height: int, width: int, h: float, w: float) -> _Box:
    rows, columns = max(round(h), 1), max(round(w), 1)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _crop(image: _Encoded, box: Callable[[int, int], _Box], size: int) -> np.ndarray:
    size, sides = checks.integer("size", size, high=2**14), (image.height, image.width)
    # A JPEG decodes at a half, a quarter or an eighth for less. Only then is its rotation known.
    upright, turned = box(*sides), box(*sides[::-1])
    spare = min(*upright[2:], *turned[2:]) // size if image.content[0] == 0xFF else 1
    reduction = next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))
    pixels = image.decode(reduction)
    top, left, height, width = upright if len(pixels) == -(-image.height // reduction) else turned
    rows, columns = (
        slice(round(a / reduction), round((a + n) / reduction))
        for a, n in ((top, height), (left, width))
    )
    return _resize(pixels[rows, columns], size)


def _resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Bilinear, after a blur that widens its triangle filter as antialiasing does."""
    cv2 = _opencv()
    if max(pixels.shape[:2]) > 2 * size:
        smaller = [min(side, 2 * size) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)
    # Three taps (a, 1 - 2a, a) have the variance 2a, and the wider triangle has (f² - 1) / 6 more.
    taps = [max((side / size) ** 2 - 1, 1e-6) / 12 for side in pixels.shape[1::-1]]
    if max(pixels.shape[:2]) > size:
        across, down = ((2 * math.log((1 - 2 * a) / a)) ** -0.5 for a in taps)
        pixels = cv2.GaussianBlur(pixels, (3, 3), across, sigmaY=down)
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_LINEAR)
