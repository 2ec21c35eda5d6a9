"""Decoding and cropping on the host, for `Records(..., map=)`. It needs the `images` extra.

It reads JPEG, PNG and WebP, with OpenCV, which releases the GIL. Grey, palette, CMYK and 16-bit
images come out as 8-bit RGB, alpha is dropped, and EXIF orientation is applied. `encoded` is the
bytes of a file, or a Hugging Face image that was not decoded: `{"bytes", "path"}`. It may also be
pixels, of shape `(height, width)` or `(height, width, channels)`, which keep their dtype and
channels.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.image_files import Encoded, opencv

__all__ = ["center_crop", "decode", "random_crop"]

_RESIZABLE = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))
_ATTEMPTS = 10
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
    is_turned = len(pixels) != -(-image.height // reduction)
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
