"""A folder of images, with a sub-folder for each class."""

import array
import collections
import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._files.file import identify
from jaxbatch._files.names import Format, Role, split_words, two_splits_in
from jaxbatch._files.paths import PathLike, local_path
from jaxbatch._files.patterns import THUMBNAILS, walk
from jaxbatch._files.places import DISK, Entry
from jaxbatch._sources.image_files import ImageFiles

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_OTHER_IMAGES = ".heic", ".heif", ".avif", ".jp2", ".jxl"
_FORMAT = Format("image", "|".join(map(re.escape, _SUFFIXES)))
_SIGNATURE = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0|GIF8|II[*+]\0|MM\0[*+]|P[1-6]\s+[#\d]"
)


def load_image_folder(
    root: PathLike, *, classes: Sequence[str] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The image files below `root`, labelled by the sub-folder that they are in.

    It takes JPEG, PNG, WebP, BMP, GIF, TIFF and PPM. Classes and files are sorted by name, so every
    host agrees. It follows links and nested folders, and skips hidden files and what is not an
    image. An image of another format is an error.

    Unless `classes` is given, all that would make the labels doubtful is an error too: an image
    outside the classes' folders, a folder with no image, a `root` that holds splits such as `train`
    and `val`, and a `root` such as `val` whose classes are not those of the `train` beside it.

    Args:
        root: The folder of the classes' folders.
        classes: The names in the order of their labels. Pass the training set's, so that a
            validation folder which lacks a class keeps its labels.

    Returns:
        `({"image": ..., "label": ...}, classes)`. The images are a lazy column of encoded bytes,
        for `Records`, and the labels are int32.
    """
    folder = local_path("root", root, "folder")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. {DISK.describe(folder.parent)}")
    found = _sub_folders(folder)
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
            f"{folder} has no image in a class's folder, as in cat/1.jpg. {DISK.describe(folder)}"
        )

    if classes is None:
        _check_folders_are_classes(folder, found, counts)
        _check_classes_are_those_of_training(folder, found)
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


def _sub_folders(folder: Path) -> list[str]:
    names = [entry.name for entry in DISK.entries(str(folder)) if entry.is_folder]
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def _images_of_class(folder: Path, name: str) -> list[bytes]:
    """Return the images in the sub-folder `name`, sorted, as paths below `folder`."""
    if name == THUMBNAILS:
        return []
    images = []
    for entry in walk(DISK, str(folder / name), skips_work_folders=False):
        if not entry.is_folder and _is_image(entry):
            images.append(os.fsencode(f"{name}/{entry.name}"))
    return sorted(images)


def _is_image(file: Entry) -> bool:
    name = posixpath.basename(file.name).lower()
    if name.endswith(_SUFFIXES):
        return True
    if name.endswith(_OTHER_IMAGES):
        raise ValueError(
            f"{file.path} is an image that jaxbatch.images cannot decode, and would be left out. "
            "Convert such files to PNG, or move them away."
        )
    role = _FORMAT.role(name)
    if role is Role.UNFINISHED:
        raise ValueError(f"{file.path} is still being written. Finish or delete it.")
    if role is not Role.DOUBTFUL or not os.path.isfile(file.path):
        return False
    with open(file.path, "rb") as stream:  # It has a name such as `0001` or `1.jpg_large`.
        return bool(_SIGNATURE.match(stream.read(12)))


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
    # `seg_train` and `seg_test` are splits, but `bullet_train` and `test_tube` are classes.
    by_other_words = collections.defaultdict(list)
    for name in names:
        _, others = split_words(name)
        by_other_words[tuple(others)].append(name)
    for alike in by_other_words.values():
        both = two_splits_in(alike)
        if both:
            raise ValueError(
                f"{folder} has the folders of {both}, which would be taken for classes. Pass the "
                "folder of one split; or, if they are classes, name all in classes=."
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


def _check_classes_are_those_of_training(folder: Path, classes: list[str]) -> None:
    """Raise if `folder` is held out, and its labels would not be those of the training folder."""
    for training in _training_folders(folder):
        theirs = set(_sub_folders(training)) - {THUMBNAILS}
        differing = sorted(theirs.symmetric_difference(classes))
        # Folders with no class in common are another task, as in few-shot learning.
        if differing and not theirs.isdisjoint(classes):
            raise ValueError(
                f"{folder} and {training} do not have the same classes, so their labels would not "
                f"agree: only one has {differing[:5]}. Pass the training set's classes=."
            )


def _training_folders(folder: Path) -> Iterator[Path]:
    """For `val`, yield the `train` beside it. For `val/images`, yield `train/images`."""
    for split in folder, folder.parent:
        splits, others = split_words(split.name)
        if not splits or "train" in splits:
            continue
        with contextlib.suppress(PermissionError):
            for name in _sub_folders(split.parent):
                training = split.parent / name / folder.relative_to(split)
                if split_words(name) == (["train"], others) and training.is_dir():
                    yield training
