"""Resizing pixels of any dtype and any number of channels."""

import math

import numpy as np

from jaxbatch.images._decode import opencv

_OPENCV_DTYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))
_OPENCV_CHANNELS = 4


def resize_nearest(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Give each pixel of the result the value that lies under its centre."""
    for axis, length in enumerate(size):
        twice_centres = 2 * np.arange(length) + 1
        pixels = pixels.take(twice_centres * pixels.shape[axis] // (2 * length), axis)
    return pixels


def resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with antialiasing, and keep the dtype and the channels."""
    if pixels.ndim == 3 and pixels.shape[2] > _OPENCV_CHANNELS:
        groups = []
        for first in range(0, pixels.shape[2], _OPENCV_CHANNELS):
            groups.append(resize(pixels[..., first : first + _OPENCV_CHANNELS], size))
        return np.concatenate(groups, axis=2, dtype=pixels.dtype)
    if pixels.dtype in _OPENCV_DTYPES:
        # OpenCV drops the axis of a single channel.
        return _resize_with_opencv(pixels, size).reshape(size + pixels.shape[2:])
    resized = resize(pixels.astype(np.float64), size)
    if pixels.dtype.kind in "biu":
        resized = resized.round()
    return resized.astype(pixels.dtype)


def _resize_with_opencv(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize bilinearly, after a blur that widens the triangle filter as antialiasing does."""
    cv2 = opencv()
    height, width = size
    # The blur has only three taps, so averaging first brings the picture within twice the size.
    rows = min(pixels.shape[0], 2 * height)
    columns = min(pixels.shape[1], 2 * width)
    if (rows, columns) != pixels.shape[:2]:
        pixels = cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)
    if rows > height or columns > width:
        pixels = cv2.GaussianBlur(
            pixels, (3, 3), _sigma(columns / width), sigmaY=_sigma(rows / height)
        )
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


def _sigma(factor: float) -> float:
    """Return the sigma of the blur that goes before shrinking by `factor`.

    The wider triangle has (factor² - 1) / 6 more variance, and the taps (a, 1 - 2a, a) have 2a.
    """
    side_tap = max(factor**2 - 1, 1e-6) / 12
    return (2 * math.log((1 - 2 * side_tap) / side_tap)) ** -0.5
