"""Chooses the `Place` for a path or a URL: the disk, or the class for its kind of server."""

from typing import Any

from jaxbatch._core.extras import is_instance, require
from jaxbatch._files.arrow_server import ArrowServer
from jaxbatch._files.fsspec_servers import S3, FsspecServer, Gcs, Web, behind_cache
from jaxbatch._files.hub import Hub
from jaxbatch._files.places import DISK, Place


def locate(paths: list[str], filesystem: Any) -> list[tuple[Place, str]]:
    """Return where each path lies, and how it is spelled there.

    The paths of one file system share a place, and so its connections and what it has learnt.
    """
    places: dict[int, tuple[Place, Any]] = {}  # Holding each file system keeps its id in use.
    located = []
    for path in paths:
        own = filesystem
        if own is None and "://" in path and not path.startswith("file://"):
            own, path = require("fsspec", "Reading from a URL", "remote").url_to_fs(path)
        if is_instance(own, "fsspec.implementations.arrow", "ArrowFSWrapper"):
            path = own._strip_protocol(path)  # This also takes the host out of a URL of HDFS.
            own = own.fs
        if id(own) not in places:
            places[id(own)] = (_place_of(own, path), own)
        place, _ = places[id(own)]
        located.append((place, place.spelled(path)))
    return located


def _place_of(filesystem: Any, path: str) -> Place:
    if filesystem is None or type(filesystem).__name__ == "LocalFileSystem":
        return DISK
    if is_instance(filesystem, "pyarrow.fs", "FileSystem"):
        require("fsspec", "Reading from a server", "remote")  # It merges the ranges of a read.
        return ArrowServer(filesystem)
    if not is_instance(filesystem, "fsspec", "AbstractFileSystem"):
        raise TypeError(
            f"filesystem must be a file system of fsspec or pyarrow, got {filesystem!r:.60}. Pass "
            'one such as fsspec.filesystem("s3"), or leave it out and pass a URL.'
        )

    origin = behind_cache(filesystem)
    if path.startswith(("http://", "https://")):
        return Web(filesystem)
    if is_instance(origin, "huggingface_hub.hf_file_system", "HfFileSystem"):
        return Hub(filesystem)
    if is_instance(filesystem, "s3fs", "S3FileSystem"):
        return S3(filesystem)
    if is_instance(origin, "gcsfs.core", "GCSFileSystem"):
        return Gcs(filesystem)
    return FsspecServer(filesystem)
