"""TFRecord and `Example`, written from their specifications, and with no protobuf library."""

import json
import struct

import numpy as np


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values, list):
        return field(1, b"".join(field(1, value) for value in values))
    if (values := np.ravel(values)).dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values.tolist()))))


def example(**features):
    """A list is of bytes, and anything else of numbers."""
    entries = (field(1, name.encode()) + field(2, feature(x)) for name, x in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def checksum(content):
    import google_crc32c

    crc = google_crc32c.value(content)
    return struct.pack("<I", (crc // 2**15 + crc * 2**17 + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(content):
    return header(len(content)) + content + checksum(content)


def from_text(_, text):
    return json.loads(text)
