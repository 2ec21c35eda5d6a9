"""Choosing a part of an image, and resizing it."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import ceil_div
from jaxbatch.images._decode import ImageFile, is_pixels
from jaxbatch.images._resize import resize, resize_nearest

_ATTEMPTS = 10

_Box: TypeAlias = tuple[int, int, int, int]
"""The top, left, height and width of a part."""

_ChooseBox: TypeAlias = Callable[[int, int], _Box]
"""It is given the height and width of the upright picture."""


def random_crop(
    rng: np.random.Generator,
    encoded: Any,
    size: int | tuple[int, int],
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    return_box: bool = False,
    nearest: bool = False,
) -> Any:
    """A random part of the image, resized with antialiasing to `size`. A file gives uint8 RGB.

    If ten tries do not fit in the image, it is the largest central part with an allowed ratio. With
    equal generators, images of one size get the same part.

    Args:
        rng: The generator that `map` is given.
        encoded: The image.
        size: The side of the result, or its `(height, width)`.
        scale: The range of the part's share of the area, which is uniform.
        ratio: The range of its width over its height, whose logarithm is uniform.
        return_box: Give `(pixels, box)`. The box is `(top, left, height, width)` of the part, in
            the upright picture.
        nearest: Resize without making new values, as masks and depth maps need. Pass those as
            pixels, from `decode(encoded, channels=None)`.
    """
    _check_generator(rng)
    _check_range("scale", scale, 1)
    _check_range("ratio", ratio, math.inf)
    # Drawing them as an array would give the same numbers, but NumPy would give up the GIL for it.
    down = rng.random()
    across = rng.random()
    tries = [(rng.random(), rng.random()) for _ in range(_ATTEMPTS)]

    def choose_box(height: int, width: int) -> _Box:
        for of_scale, of_ratio in tries:
            area = height * width * (scale[0] + of_scale * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** of_ratio
            rows = round(math.sqrt(area / aspect))
            columns = round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(down * (height - rows + 1))
                left = int(across * (width - columns + 1))
                return top, left, rows, columns
        return _central(height, width, min(height, width / ratio[0]), min(width, height * ratio[1]))

    pixels, box = _crop(encoded, choose_box, _sides(size), nearest)
    return (pixels, box) if return_box else pixels


def center_crop(
    encoded: Any,
    size: int | tuple[int, int],
    *,
    fraction: float = 0.875,
    return_box: bool = False,
    nearest: bool = False,
) -> Any:
    """`fraction` of the largest central part with the shape of `size`, resized to that.

    For a square, that is `fraction` of the shorter side. The arguments are those of `random_crop`.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, got {fraction}.")
    rows, columns = _sides(size)

    def choose_box(height: int, width: int) -> _Box:
        most_rows = min(height, width * rows / columns)
        most_columns = min(width, height * columns / rows)
        return _central(height, width, fraction * most_rows, fraction * most_columns)

    pixels, box = _crop(encoded, choose_box, (rows, columns), nearest)
    return (pixels, box) if return_box else pixels


def _crop(
    image: Any, choose_box: _ChooseBox, size: tuple[int, int], nearest: bool
) -> tuple[np.ndarray, _Box]:
    if not is_pixels(image):
        file = ImageFile(image)
        if file.format == "JPEG" and not nearest:
            return _crop_jpeg(file, choose_box, size)
        image = file.decode(3)
    box = choose_box(*image.shape[:2])
    if nearest:
        return resize_nearest(_part(image, box), size), box
    return resize(_part(image, box), size), box


def _crop_jpeg(
    file: ImageFile, choose_box: _ChooseBox, size: tuple[int, int]
) -> tuple[np.ndarray, _Box]:
    """A JPEG decodes at a half, a quarter or an eighth of its size for less."""
    # The shape of the result usually shows whether it was turned, which spares reading the EXIF.
    box_as_stored = choose_box(file.height, file.width)
    box_if_turned = choose_box(file.width, file.height)
    reduction = 8
    for _, _, rows, columns in box_as_stored, box_if_turned:
        while reduction > 1 and (rows < reduction * size[0] or columns < reduction * size[1]):
            reduction //= 2
    pixels = file.decode(3, reduction)

    is_turned = len(pixels) != ceil_div(file.height, reduction)
    if pixels.shape[0] == pixels.shape[1] and file.height != file.width:
        is_turned = file.orientation() > 4
    box = box_if_turned if is_turned else box_as_stored
    return resize(_part(pixels, box, reduction), size), box


def _part(pixels: np.ndarray, box: _Box, reduction: int = 1) -> np.ndarray:
    """Return the box of a picture, of which `pixels` are `reduction` times smaller."""
    top, left, height, width = box
    rows = slice(round(top / reduction), round((top + height) / reduction))
    columns = slice(round(left / reduction), round((left + width) / reduction))
    return pixels[rows, columns]


def _central(height: int, width: int, part_height: float, part_width: float) -> _Box:
    rows = max(round(part_height), 1)
    columns = max(round(part_width), 1)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _sides(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a number or (height, width), got {size}.")
    height, width = (checks.integer("size", side, high=2**14) for side in sides)
    return height, width


def _check_generator(rng: Any) -> None:
    if isinstance(rng, np.random.Generator):
        return
    if rng is None:
        fix = (
            "map is given None under key=None and in take: pass a key, or use center_crop when rng "
            "is None."
        )
    else:
        fix = "It comes first. Pass the one that map is given, or np.random.default_rng(seed)."
    raise TypeError(f"rng must be a NumPy Generator, got a {type(rng).__name__}. {fix}")


def _check_range(name: str, pair: Any, most: float) -> None:
    is_pair = hasattr(pair, "__len__") and len(pair) == 2
    if not (is_pair and 0 < pair[0] <= pair[1] <= most):
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high <= {most}, got {pair}.")
