"""The file systems of fsspec and pyarrow as places, and the choice of a place for a path."""

import os
import sys
import threading
import urllib.parse
from typing import Any

from jaxbatch._core.extras import is_instance, require
from jaxbatch._files.file import FOLDER, BadFile, File, Identity
from jaxbatch._files.local import LocalFile
from jaxbatch._files.places import DISK, Entry, Place
from jaxbatch._files.remote import Server

# What fsspec's file systems call a file's version, with the surest first.
_VERSIONS = "ETag", "generation", "etag", "blob_id", "xet_hash", "Last-Modified", "mtime", "created"


def place_of(path: str, filesystem: Any) -> tuple[Place, str]:
    """Where `path` lies, and how it is spelled there."""
    if filesystem is None and "://" in path and not path.startswith("file://"):
        filesystem, path = require("fsspec", "Reading from a URL", "remote").url_to_fs(path)
    if is_instance(filesystem, "fsspec.implementations.arrow", "ArrowFSWrapper"):
        filesystem, path = filesystem.fs, filesystem._strip_protocol(path)
    if filesystem is None or type(filesystem).__name__ == "LocalFileSystem":
        return DISK, os.path.expanduser(path.removeprefix("file://"))
    if is_instance(filesystem, "pyarrow.fs", "FileSystem"):
        require("fsspec", "Reading from a server", "remote")  # It merges the ranges of a read.
        return _Arrow(filesystem), path.rpartition("://")[2].rstrip("/")
    if not is_instance(filesystem, "fsspec", "AbstractFileSystem"):
        raise TypeError(
            f"filesystem must be a file system of fsspec or pyarrow, got {filesystem!r:.60}. Pass "
            'one such as fsspec.filesystem("s3"), or leave it out and pass a URL.'
        )
    server = (_Web if path.startswith(("http://", "https://")) else _Fsspec)(filesystem)
    return server, server.origin._strip_protocol(path)


class _Fsspec(Server):
    _downloading = threading.Lock()  # fsspec's record of its cached files is not safe for threads

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    @property
    def origin(self) -> Any:
        """The file system behind a cache, or else the one that was given."""
        is_cache = is_instance(
            self._filesystem, "fsspec.implementations.cached", "CachingFileSystem"
        )
        return self._filesystem.fs if is_cache else self._filesystem

    def open(self, path: str, identity: Identity) -> File:
        if self.origin is self._filesystem or not getattr(type(self._filesystem), "local_file", 0):
            return super().open(path, identity)

        def download() -> str:
            with self._downloading, self._filesystem.open(path, "rb") as copy:
                return copy.name

        file = LocalFile(self._ask(path, download))
        file.name = self.shown(path)
        return file

    def shown(self, path: str) -> str:
        return self.origin.unstrip_protocol(path)

    def _identify(self, path: str) -> Identity:
        if is_instance(self.origin, "huggingface_hub.hf_file_system", "HfFileSystem"):
            # Otherwise it would list the whole folder again.
            return identity_from_info(self.origin.info(path, refresh=True, expand_info=True))
        self.origin.invalidate_cache(path)
        return identity_from_info(self.origin.info(path))

    def _entries(self, folder: str) -> list[Entry]:
        self.origin.invalidate_cache(folder)
        entries = []
        for info in self.origin.ls(folder, detail=True):
            # An object store may list the folder's own marker, and `ls` of a file gives the file.
            if (path := info["name"].rstrip("/")).strip("/") != folder.strip("/"):
                is_plain = info["type"] in ("file", "directory")
                is_folder = info["type"] == "directory" if is_plain else self.origin.isdir(path)
                entries.append(Entry(path.rpartition("/")[2], path, is_folder))
        return entries

    def _range(self, path: str, start: int, stop: int) -> bytes:
        # With no `cat_file` of its own, a file system opens the file, and would read far ahead.
        inherited = sys.modules["fsspec"].AbstractFileSystem.cat_file
        opens = getattr(self._filesystem.cat_file, "__func__", None) is inherited
        options = {"cache_type": "none"} if opens else {}
        return self._filesystem.cat_file(path, start=start, end=stop, **options)


class _Web(_Fsspec):
    """To fsspec, all on a web server is a file, and every failure means that it is missing."""

    def plain(self, path: str) -> str:
        return urllib.parse.unquote(path)

    def shown(self, path: str) -> str:
        is_query = "=" in path.partition("?")[2]
        return self.plain(path.partition("?")[0] if is_query else path)

    def _identify(self, path: str) -> Identity:
        try:
            info = self.origin.info(path)
        except FileNotFoundError as error:
            if error.__cause__ is None or getattr(error.__cause__, "status", 0) in (404, 410):
                raise
            raise error.__cause__ from None
        if info.get("mimetype") == "text/html":
            if self.shown(path) == self.plain(path) and "?" in path:
                raise FileNotFoundError(path)  # the wildcard was taken for a folder's query
            if "." not in urllib.parse.urlsplit(info["url"]).path.rpartition("/")[2]:
                return FOLDER
        if info["size"] is None:
            raise BadFile(f"The server does not tell the size of {self.shown(path)}. Download it.")
        return identity_from_info(info)

    def _entries(self, folder: str) -> list[Entry]:
        entries, folder = {}, folder.rstrip("/") + "/"
        self.origin.dircache.pop(folder, None)
        for link in (info["name"] for info in self.origin.ls(folder, detail=True)):
            name = link.removeprefix(folder).removeprefix("./").removesuffix("/")
            if name and not set(name) & set("/?#"):  # links may also sort the page, or leave it
                entries[name] = Entry(self.plain(name), folder + name, link.endswith("/"))
        return list(entries.values())


def identity_from_info(info: dict[str, Any]) -> Identity:
    if info["type"] == "directory":
        return FOLDER
    for field in _VERSIONS:
        if info.get(field):
            return Identity(info["size"], version=str(info[field]))
    return Identity(info["size"], version="")


class _Arrow(Server):
    """fsspec can wrap these too, but then tells no ETag, and a file's time only to the second."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def _identify(self, path: str) -> Identity:
        info = self._filesystem.get_file_info(path)
        if info.type.name == "NotFound":
            raise FileNotFoundError(path)
        if not info.is_file:
            return FOLDER
        with self._filesystem.open_input_file(path) as file:
            version = file.metadata().get("ETag", info.mtime_ns)
            return Identity(file.size(), str(version))

    def _entries(self, folder: str) -> list[Entry]:
        found = self._filesystem.get_file_info(sys.modules["pyarrow.fs"].FileSelector(folder))
        return [Entry(info.base_name, info.path, not info.is_file) for info in found]

    def _range(self, path: str, start: int, stop: int) -> bytes:
        with self._filesystem.open_input_file(path) as file:
            return file.read_at(stop - start, start)
