"""The file systems of fsspec as servers. A few need a class of their own to be right or quick."""

import sys
import threading
import urllib.parse
from typing import Any

from jaxbatch._core.extras import is_instance
from jaxbatch._files.file import FOLDER, BadFile, File, Identity
from jaxbatch._files.local import LocalFile
from jaxbatch._files.places import Entry
from jaxbatch._files.remote import MOST_REQUESTS, Server

# What fsspec's file systems call a file's version, with the surest first.
_VERSIONS = "ETag", "generation", "etag", "blob_id", "xet_hash", "Last-Modified", "mtime", "created"


def behind_cache(filesystem: Any) -> Any:
    """Return the file system that a cache of fsspec wraps, or else the one that is given."""
    if is_instance(filesystem, "fsspec.implementations.cached", "CachingFileSystem"):
        return filesystem.fs
    return filesystem


def identity_from_info(info: dict[str, Any]) -> Identity:
    if info["type"] == "directory":
        return FOLDER
    for field in _VERSIONS:
        if info.get(field):
            return Identity(info["size"], version=str(info[field]))
    return Identity(info["size"], version="")


class FsspecServer(Server):
    """Any file system of fsspec. If that is a cache, only the bytes of files come through it."""

    _downloading = threading.Lock()  # fsspec's record of its cached files is not safe for threads.

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self._origin = behind_cache(filesystem)

    def spelled(self, path: str) -> str:
        return self._origin._strip_protocol(path)

    def shown(self, path: str) -> str:
        return self._origin.unstrip_protocol(path)

    def open(self, path: str, identity: Identity) -> File:
        is_cache = self._origin is not self._filesystem
        if not (is_cache and getattr(type(self._filesystem), "local_file", False)):
            return super().open(path, identity)

        def download() -> str:
            with self._downloading, self._filesystem.open(path, "rb") as copy:
                return copy.name

        file = LocalFile(self._ask(path, download))
        file.name = self.shown(path)
        return file

    def _identify(self, path: str) -> Identity:
        self._origin.invalidate_cache(path)
        return identity_from_info(self._origin.info(path))

    def _entries(self, folder: str) -> list[Entry]:
        self._origin.invalidate_cache(folder)
        entries = []
        for info in self._origin.ls(folder, detail=True):
            path = info["name"].rstrip("/")
            # An object store may list the folder's own marker, and `ls` of a file gives the file.
            if path.strip("/") == folder.strip("/"):
                continue
            if info["type"] in ("file", "directory"):
                is_folder = info["type"] == "directory"
            else:
                is_folder = self._origin.isdir(path)  # It is a link.
            entries.append(Entry(path.rpartition("/")[2], path, is_folder))
        return entries

    def _range(self, path: str, start: int, stop: int) -> bytes:
        cat_file = self._filesystem.cat_file
        if getattr(cat_file, "__func__", None) is sys.modules["fsspec"].AbstractFileSystem.cat_file:
            # With no `cat_file` of its own, a file system opens the file, and would read far ahead.
            return cat_file(path, start=start, end=stop, cache_type="none")
        return cat_file(path, start=start, end=stop)


class S3(FsspecServer):
    """s3fs has ten connections unless it is told otherwise. So a copy of it is told otherwise."""

    def __init__(self, filesystem: Any) -> None:
        config = {"max_pool_connections": MOST_REQUESTS} | filesystem.config_kwargs
        if config != filesystem.config_kwargs:
            options = filesystem.storage_options | {"config_kwargs": config}
            filesystem = type(filesystem)(*filesystem.storage_args, **options)
        super().__init__(filesystem)


class Gcs(FsspecServer):
    """The `info` of gcsfs also lists the path, in case it is a folder. A file needs one request."""

    def _identify(self, path: str) -> Identity:
        bucket, key, generation = self._origin.split_path(path)
        if not key or key.endswith("/") or generation:
            return super()._identify(path)
        try:
            info = self._origin.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        except OSError:  # It is a folder, is missing, or may only be listed.
            return super()._identify(path)
        return Identity(int(info["size"]), version=str(info["generation"]))


class Web(FsspecServer):
    """To fsspec, all on a web server is a file, and every failure means that it is missing."""

    def plain(self, path: str) -> str:
        return urllib.parse.unquote(path)

    def shown(self, path: str) -> str:
        address, _, query = path.partition("?")
        if "=" in query:  # It may be a signature. Without `=`, the `?` is a wildcard.
            return self.plain(address)
        return self.plain(path)

    def _identify(self, path: str) -> Identity:
        try:
            info = self._origin.info(path)
        except FileNotFoundError as error:
            if error.__cause__ is None or getattr(error.__cause__, "status", 0) in (404, 410):
                raise
            raise error.__cause__ from None
        if info.get("mimetype") == "text/html":
            if "?" in self.shown(path) and "?" in path:
                raise FileNotFoundError(path)  # The server took the wildcard for a folder's query.
            name = urllib.parse.urlsplit(info["url"]).path.rpartition("/")[2]
            if "." not in name:
                return FOLDER
        if info["size"] is None:
            raise BadFile(f"The server does not tell the size of {self.shown(path)}. Download it.")
        return identity_from_info(info)

    def _entries(self, folder: str) -> list[Entry]:
        folder = folder.rstrip("/") + "/"
        self._origin.dircache.pop(folder, None)
        entries = {}
        for info in self._origin.ls(folder, detail=True):
            link = info["name"]
            name = link.removeprefix(folder).removeprefix("./").removesuffix("/")
            if name and not set(name) & set("/?#"):  # Other links sort the page, or leave it.
                entries[name] = Entry(self.plain(name), folder + name, link.endswith("/"))
        return list(entries.values())

    def _range(self, path: str, start: int, stop: int) -> bytes:
        # If the server might compress its reply, the range would count the compressed bytes.
        headers = self._origin.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"}
        return self._origin.cat_file(path, start=start, end=stop, headers=headers)
