"""A folder of images, with a sub-folder for each class."""

import array
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._files.file import identify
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
    folders, and skips hidden files and what is not an image. An image of another format is an
    error. Unless `classes` is given, so is an image outside the classes' folders, a folder with no
    image, and a `root` that holds splits such as `train` and `val`.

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

    files = []
    sizes = array.array("q")
    counts = {}
    for name in found:
        images = _images_of_class(folder, name)
        files += images
        # Network file systems still remember the sizes from the listing that was just made.
        sizes.extend(_sizes(folder, images))
        if images:
            counts[name] = len(images)
    if not files:
        raise ValueError(
            f"{folder} has no JPEG, PNG or WebP file in a class's folder, as in cat/1.jpg. "
            f"{describe_folder(folder)}"
        )

    if classes is None:
        _check_folders_are_classes(folder, found, counts)
        classes = found
    label_of = {name: label for label, name in enumerate(classes)}
    for name in counts:
        if name not in label_of:
            raise ValueError(
                f"{folder} has the folder {name!r}, which is not in classes. Add it there, or move "
                "it away."
            )
    labels = np.array([label_of[name] for name in counts], np.int32).repeat(list(counts.values()))
    column = ImageFiles(str(folder), files, np.asarray(sizes), labels)
    return {"image": column, "label": labels}, list(classes)


def _images_of_class(folder: Path, name: str) -> list[bytes]:
    """Return the images in the sub-folder `name`, sorted, as paths below `folder`."""
    images = []
    for entry in walk(DISK, str(folder / name), skips_marked=False):
        if entry.is_folder:
            continue
        if entry.name.lower().endswith(_SUFFIXES):
            images.append(os.fsencode(f"{name}/{entry.name}"))
        elif entry.name.lower().endswith(_OTHER_IMAGES):
            raise ValueError(
                f"{entry.path} is an image, but not JPEG, PNG or WebP, and would be left out. "
                "Convert such files to PNG, or move them away."
            )
    return sorted(images)


def _sizes(folder: Path, images: list[bytes]) -> Iterator[int]:
    root = os.fspath(folder)
    for image in images:
        identity = identify(f"{root}/{os.fsdecode(image)}")
        if identity is None:
            yield 0  # A broken link is an error when it is read, which `Records` can mask.
        else:
            yield identity.size


def _check_folders_are_classes(folder: Path, names: list[str], counts: dict[str, int]) -> None:
    """Raise if it is in doubt that the sub-folders are the classes, and hold all the images."""
    held_out = holds_two_splits(name for name in names if name.isalpha())
    if held_out:
        raise ValueError(
            f"{folder} has the folders of both train and {held_out}, which would be taken for "
            "classes. Pass the folder of one split; or, if they are classes, name all in classes=."
        )
    for name in names:
        if name not in counts:
            raise ValueError(
                f"{folder / name} holds no image, and as a class it would shift the labels of "
                "those after it. Name the classes in classes=, with it or without it."
            )
    for path in sorted(folder.glob("[!.]*")):
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            raise ValueError(
                f"{path} is in no class's folder, and would be left out. Move such images into "
                "one; or, to leave them out, name the classes in classes=."
            )


class Encoded(bytes):
    """The bytes of a file, which remember its path for the message if they do not decode."""

    path: str


class ImageFiles(Source):
    def __init__(
        self, root: str, names: Sequence[bytes], sizes: np.ndarray, labels: np.ndarray
    ) -> None:
        # One buffer costs a few bytes a name, where a list costs 50, and it pickles quickly.
        self._root, self._names = root, bytearray()
        self._offsets = offsets_of(np.fromiter(map(len, names), np.int64, len(names)))
        for name in names:  # `bytes.join` would take 80 bytes for each
            self._names += name
        # Saved states hold this checksum, so it must never change.
        self._listing = zlib.crc32(self._names)
        for numbers in sizes, labels:
            self._listing = zlib.crc32(np.asarray(numbers, "<i8").data, self._listing)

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
