"""IDX files, the format of MNIST and its look-alikes."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._files.paths import PathLike
from jaxbatch.datasets._files import (
    GZIP,
    describe_folder,
    first_bytes,
    require_same_length,
    truncated,
)

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_DEFLATED = 1032  # bytes that one byte of gzip can stand for


def load_idx(path: PathLike) -> np.ndarray:
    """Read an IDX file of any element type, gzipped or not, into native byte order."""
    path = Path(path).expanduser()
    zipped = first_bytes(path).startswith(GZIP)  # by content: browsers unzip and keep the name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            return _read(file, path, path.stat().st_size * (_MOST_DEFLATED if zipped else 1))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def load_mnist(directory: PathLike, split: str) -> dict[str, np.ndarray]:
    """Read `{"image", "label"}` of MNIST, Fashion-MNIST, KMNIST or another dataset like them.

    Values are as in the files: for MNIST, uint8 of shapes `(n, 28, 28)` and `(n,)`.

    Args:
        directory: A folder with files such as `train-images-idx3-ubyte.gz` or
            `t10k-labels.idx1-ubyte`, in it or up to two folders down, as torchvision keeps them.
        split: `"train"` or `"test"`.
    """
    checks.choice("split", split, ("train", "test", "t10k"))
    paths = [_find(Path(directory).expanduser(), split, kind) for kind in ("images", "labels")]
    images, labels = map(load_idx, paths)
    if images.ndim < 2 or not 0 < labels.ndim < images.ndim:
        raise ValueError(
            f"{paths[0]} has shape {images.shape} and {paths[1]} has {labels.shape}, which are not "
            "images and their labels. Check whether the files were swapped."
        )
    if labels.ndim > 1 and labels.size != len(labels):
        raise ValueError(
            f"{paths[1]} has shape {labels.shape}, which is not one label an image. Read the files "
            "with load_idx; in QMNIST's, the class is labels[:, 0]."
        )
    require_same_length(paths[0], len(images), paths[1], len(labels))
    return {"image": images, "label": labels.ravel()}


def _read(file: io.BufferedIOBase, path: Path, room: int) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] > 32:
        raise ValueError(f"{path} is not an IDX file: its magic number is 0x{magic.hex()}.")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError(f"{path} is truncated within its header. Download it again.")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > room:
        raise ValueError(
            f"{path} is truncated or damaged: its header claims shape {shape}, which is more than "
            "a file of its size can hold. Download or save it again."
        )
    data = bytearray()  # grows with what is really there, whatever the header claims
    while len(data) <= claimed and (piece := file.read(2**22)):
        data += piece
    if len(data) < claimed:
        raise truncated(path, shape, claimed, len(data))
    if len(data) > claimed:
        raise ValueError(f"{path} is damaged: it holds more than the shape {shape} in its header.")
    return np.frombuffer(data, dtype).astype(dtypes.native(dtype), copy=False).reshape(shape)


def _find(directory: Path, split: str, kind: str) -> Path:
    names = "train" if split == "train" else "t10k|test"
    pattern = re.compile(
        rf"(\w.*[-_])?({names})[-_]{kind}([-_.]idx\d?([-_.][a-z]+)?)?(\.gz)?", re.I
    )
    for depth in ("*", "*/*", "*/*/*"):
        found = sorted(
            p for p in directory.glob(depth) if pattern.fullmatch(p.name) and p.is_file()
        )
        # A file beside its own .gz, or under another spelling, is still one dataset.
        datasets = {(path.parent, path.name.lower().rpartition(kind)[0][:-1]) for path in found}
        if len(datasets) > 1:
            raise ValueError(
                f"{directory} holds several datasets: {', '.join(map(str, found))}. Pass the "
                "folder of one, or read its files with load_idx."
            )
        if found:
            return found[0]
    example = f"{names.split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise FileNotFoundError(
        f"Found no file like {directory / example} or {example}.gz. {describe_folder(directory)}"
    )
