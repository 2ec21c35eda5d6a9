"""IDX files, the format of MNIST and its look-alikes."""

import math
import re
import struct
from pathlib import Path
from typing import IO

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._files.compression import compression_of, reading_whole
from jaxbatch._files.file import BadFile
from jaxbatch._files.names import COMPRESSED
from jaxbatch._files.paths import PathLike, local_path
from jaxbatch._files.places import DISK
from jaxbatch.datasets._mistakes import first_bytes, require_same_length, truncated

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# These are the most bytes that one byte of a file can stand for. Other compressors have no bound.
_MOST_EXPANSION = {None: 1, "gzip": 1032}


def load_idx(path: PathLike) -> np.ndarray:
    """Read an IDX file of any element type, compressed or not, into native byte order."""
    file = DISK.file(str(local_path("path", path)))
    compression = compression_of(first_bytes(file))  # Browsers unzip a file and keep its name.
    with reading_whole(file.stream(), compression, file.name) as stream:
        room = file.size * _MOST_EXPANSION.get(compression, math.inf)
        return _read(stream, file.name, room)


def load_mnist(directory: PathLike, split: str) -> dict[str, np.ndarray]:
    """Read `{"image", "label"}` of MNIST, Fashion-MNIST, KMNIST or another dataset like them.

    Values are as in the files: for MNIST, uint8 of shapes `(n, 28, 28)` and `(n,)`.

    Args:
        directory: A folder with files such as `train-images-idx3-ubyte.gz` or
            `t10k-labels.idx1-ubyte`, in it or up to two folders down, as torchvision keeps them.
        split: `"train"` or `"test"`.
    """
    checks.choice("split", split, ("train", "test", "t10k"))
    folder = local_path("directory", directory, "folder")
    image_path = _find(folder, split, "images")
    label_path = _find(folder, split, "labels")
    images = load_idx(image_path)
    labels = load_idx(label_path)
    if images.ndim < 2 or not 0 < labels.ndim < images.ndim:
        raise ValueError(
            f"{image_path} has shape {images.shape} and {label_path} has {labels.shape}, which are "
            "not images and their labels. Check whether the files were swapped."
        )
    if labels.ndim > 1 and labels.size != len(labels):
        raise ValueError(
            f"{label_path} has shape {labels.shape}, which is not one label an image. Read the "
            "files with load_idx; in QMNIST's, the class is labels[:, 0]."
        )
    require_same_length(image_path, len(images), label_path, len(labels))
    return {"image": images, "label": labels.ravel()}


def _read(stream: IO[bytes], name: str, room: float) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] > 32:
        raise BadFile(f"{name} is not an IDX file: its magic number is 0x{magic.hex()}.")
    dtype = np.dtype(_DTYPES[magic[2]])
    ndim = magic[3]
    sizes = stream.read(4 * ndim)
    if len(sizes) < 4 * ndim:
        raise BadFile(f"{name} is truncated within its header. Download it again.")
    shape = struct.unpack(f">{ndim}I", sizes)
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > room:
        raise BadFile(
            f"{name} is truncated or damaged: its header claims shape {shape}, which is more than "
            "a file of its size can hold. Download or save it again."
        )

    data = bytearray()  # It grows with what is really there, whatever the header claims.
    while piece := stream.read(2**22):
        data += piece
        if len(data) > claimed:
            raise BadFile(f"{name} is damaged: it holds more than the shape {shape} in its header.")
    if len(data) < claimed:
        raise truncated(name, shape, claimed, len(data))
    return np.frombuffer(data, dtype).astype(dtypes.native(dtype), copy=False).reshape(shape)


def _find(folder: Path, split: str, kind: str) -> Path:
    splits = ["train"] if split == "train" else ["t10k", "test"]
    dataset = rf"(\w.*[-_])?({'|'.join(splits)})"
    pattern = re.compile(rf"(?i)({dataset})[-_]{kind}([-_.]idx\d?([-_.][a-z]+)?)?({COMPRESSED})?")
    for depth in "*", "*/*", "*/*/*":
        # A file beside its own .gz, or under another spelling, is still one dataset.
        by_dataset: dict[tuple[Path, str], Path] = {}
        for path in sorted(folder.glob(depth)):
            named = pattern.fullmatch(path.name)
            if named and path.is_file():
                by_dataset.setdefault((path.parent, named[1].lower()), path)
        found = list(by_dataset.values())
        if len(found) > 1:
            raise ValueError(
                f"{folder} holds several datasets: {', '.join(map(str, found))}. Pass the folder "
                "of one, or read its files with load_idx."
            )
        if found:
            return found[0]
    example = f"{splits[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise FileNotFoundError(
        f"Found no file like {folder / example} or {example}.gz. {DISK.describe(folder)}"
    )
