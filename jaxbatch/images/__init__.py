"""Decoding and cropping on the host, for `Records(..., map=)`. It needs the `images` extra.

It reads JPEG, PNG, WebP, BMP, GIF, TIFF and PPM, whatever a file is named. Grey, palette, CMYK and
16-bit images come out as 8-bit RGB, alpha is dropped, and EXIF orientation is applied. `encoded` is
the bytes of a file, or a Hugging Face image that was not decoded: `{"bytes", "path"}`. It may also
be pixels, of shape `(height, width)` or `(height, width, channels)`, which keep their dtype and
channels.
"""

from jaxbatch.images._crops import center_crop, random_crop
from jaxbatch.images._decode import decode

__all__ = ["center_crop", "decode", "random_crop"]
