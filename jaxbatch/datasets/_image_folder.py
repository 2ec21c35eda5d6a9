"""A folder of images, with a sub-folder for each class."""

import os
import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._files.find import holds_two_splits, walk
from jaxbatch._files.paths import PathLike
from jaxbatch._files.places import DISK
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import OBJECTS, Spec
from jaxbatch.datasets._files import describe_folder

_SUFFIXES = ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"
_OTHER_IMAGES = ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".avif"
_USUAL_BYTES = 2**23  # A larger file takes more than one read.
_BLOCK_BYTES = 512


def load_image_folder(
    root: PathLike, *, classes: Sequence[str] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The JPEG, PNG and WebP files below `root`, labelled by the sub-folder that they are in.

    Classes and files are sorted by name, so every host agrees. It follows links and nested
    folders, and skips hidden files and what is not an image.

    Args:
        root: The folder of the classes' folders.
        classes: The names in the order of their labels. Pass the training set's, so that a
            validation folder which lacks a class keeps its labels.

    Returns:
        `({"image": ..., "label": ...}, classes)`. The images are a lazy column of encoded bytes,
        for `Records`, and the labels are int32.
    """
    folder = Path(root).expanduser().absolute()
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. {describe_folder(folder.parent)}")
    found = sorted(
        x.name for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "__MACOSX"))
    )
    if isinstance(classes, str) or len(set(classes or ())) < len(classes or ()):
        raise ValueError(f"classes must be a list of distinct names, got {classes!r:.80}.")
    names = found if classes is None else list(classes)
    label_of = {name: label for label, name in enumerate(names)}
    if unknown := [name for name in found if name not in label_of]:
        raise ValueError(
            f"{folder} has the folder {unknown[0]!r}, which is not in classes. Add it there, or "
            "move it away."
        )
    files, counts = [], []
    skipped = [x.name for x in folder.glob("[!.]*") if x.suffix.lower() in _SUFFIXES]
    for name in found:
        images = []
        below = walk(DISK, str(folder / name), skips_marked=False)
        for file in (f"{name}/{entry.name}" for entry in below if not entry.is_folder):
            if file.lower().endswith(_SUFFIXES):
                images.append(os.fsencode(file))
            elif file.lower().endswith(_OTHER_IMAGES):
                skipped.append(file)
        files += sorted(images)
        counts.append(len(images))
    if not files:
        raise ValueError(
            f"{folder} has no JPEG, PNG or WebP file in a class's folder, as in cat/1.jpg. "
            f"{describe_folder(folder)}"
        )
    if skipped:
        warnings.warn(
            f"{len(skipped)} images in {folder}, such as {skipped[0]}, are left out. Put each in "
            "its class's folder, as JPEG, PNG or WebP.",
            stacklevel=2,
        )
    if classes is None:
        _warn_of_odd_classes(folder, found, counts)
    labels = np.repeat(np.array([label_of[name] for name in found], np.int32), counts)
    return {"image": ImageFiles(str(folder), files, labels), "label": labels}, names


def _warn_of_odd_classes(folder: Path, names: list[str], counts: list[int]) -> None:
    if held := holds_two_splits(name for name in names if name.isalpha()):
        warnings.warn(
            f"{folder} has the folders of both train and {held}, which are taken for classes. Pass "
            "the folder of one split; or, if they are classes, name them all in classes=.",
            stacklevel=3,
        )
    elif empty := [name for name, count in zip(names, counts, strict=True) if not count]:
        warnings.warn(
            f"{folder / empty[0]} holds no image, but is a class, and so shifts the labels of "
            "those after it. Remove it; or, to keep these labels, name every class in classes=.",
            stacklevel=3,
        )


class Encoded(bytes):
    """The bytes of a file, which remember its path for the message if they do not decode."""

    path: str


class ImageFiles(Source):
    def __init__(self, root: str, names: Sequence[bytes], labels: np.ndarray) -> None:
        # One buffer costs a few bytes a name, where a list costs 50, and it pickles quickly.
        self._root, self._names = root, bytearray()
        self._offsets = offsets_of(np.fromiter(map(len, names), np.int64, len(names)))
        for name in names:  # `bytes.join` would take 80 bytes for each
            self._names += name
        self._listing = zlib.crc32(self._names, zlib.crc32(labels.data))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def describe(self) -> Spec:
        return Spec(OBJECTS, "storage", files_checksum=self._listing)

    def path(self, row: int) -> str:
        name = bytes(self._names[self._offsets[row] : self._offsets[row + 1]])
        return os.path.join(self._root, os.fsdecode(name))

    def read(self, request: Request) -> np.ndarray:
        return np.fromiter(self._contents(request.rows.tolist()), object, len(request.rows))

    def _contents(self, rows: list[int]) -> Iterable[bytes]:
        buffer = np.empty(_USUAL_BYTES, np.uint8).data
        for path in map(self.path, rows):
            encoded = Encoded(_read_whole(path, buffer))
            encoded.path = path
            yield encoded


def _read_whole(path: str, buffer: memoryview) -> memoryview | bytes:
    """Read a file with three system calls, since each makes the thread queue for the GIL again."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.readv(descriptor, [buffer]) if hasattr(os, "readv") else 0
        # A read stops early only at the end of the file, or on some network mounts after a block.
        if size % _BLOCK_BYTES:
            return buffer[:size]
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return b"".join([buffer[:size], file.readall()])
    finally:
        os.close(descriptor)
