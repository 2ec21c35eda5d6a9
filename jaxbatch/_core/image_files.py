"""The bytes of a JPEG, PNG or WebP file, and their decoding by OpenCV."""

import contextlib
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.arrays import is_traced
from jaxbatch._core.extras import require

_MOST_PIXELS = 2**28
_ORIENTATION = 274  # its tag in EXIF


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
