"""Where files lie. A place lists its folders and opens its files, and a disk is the plainest."""

import abc
import contextlib
import os
import posixpath
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from jaxbatch._files.file import File, Identity, identify
from jaxbatch._files.local import LocalFile
from jaxbatch._files.paths import PathLike
from jaxbatch._running.threads import ThreadPool, result_of

Item = TypeVar("Item")
Result = TypeVar("Result")


class Entry(NamedTuple):
    """Something in a folder."""

    name: str
    path: str
    is_folder: bool


class Place(abc.ABC):
    """A disk or a server. In its paths, `/` parts the folders."""

    here = ""
    """The folder that a relative path starts from."""

    @abc.abstractmethod
    def spelled(self, path: str) -> str:
        """Return a user's path or URL as the other methods take it."""

    @abc.abstractmethod
    def identify(self, path: str) -> Identity | None:
        """Return what is there now, or `None` if nothing is. Any other failure is an error."""

    @abc.abstractmethod
    def entries(self, folder: str) -> Iterable[Entry]: ...

    @abc.abstractmethod
    def open(self, path: str, identity: Identity) -> File: ...

    def probe(self, path: str) -> Identity | None:
        """Identify a name that is only a guess.

        S3 does not tell those who may not list a bucket that a name is missing. It refuses them.
        """
        try:
            return self.identify(path)
        except PermissionError:
            return None

    def file(self, path: str) -> File:
        """Open the one file of exactly this name."""
        identity = self.identify(path)
        if identity is None:
            folder = posixpath.dirname(path) or self.here
            raise FileNotFoundError(f"{self.shown(path)} does not exist. {self.describe(folder)}")
        if identity.is_folder:
            raise IsADirectoryError(
                f"{self.shown(path)} is a folder. Pass the path of the file itself."
            )
        return self.open(path, identity)

    def plain(self, path: str) -> str:
        """Return a path, or a part of one, without the escapes of a URL."""
        return path

    def shown(self, path: str) -> str:
        """Return a path as the user knows it, for messages."""
        return path

    def real(self, path: str) -> str:
        """Return where the links in a path lead."""
        return path

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Map a function that makes requests to this place."""
        return in_threads(function, items)

    def describe(self, folder: PathLike) -> str:
        """Return a sentence on what a folder holds, for an error about what it lacks."""
        folder = os.fspath(folder)
        try:
            names = sorted(entry.name for entry in self.entries(folder))
        except FileNotFoundError:
            return f"There is no folder {self.shown(folder)}."
        except NotADirectoryError:
            return f"{self.shown(folder)} is not a folder."
        except OSError:
            return "Its folder cannot be listed."
        if len(names) > 12:
            names[12:] = ["..."]
        return f"The folder {self.shown(folder)} holds: {', '.join(names) or 'nothing'}."


class Disk(Place):
    here = "."

    def spelled(self, path: str) -> str:
        path = os.path.expanduser(path.removeprefix("file://"))
        return path.replace(os.sep, "/")  # Windows takes either.

    def identify(self, path: str) -> Identity | None:
        return identify(path)

    def entries(self, folder: str) -> Iterable[Entry]:
        prefix = posixpath.join(folder, "")
        with os.scandir(folder) as found:  # One at a time, since there may be millions of images.
            for entry in found:
                yield Entry(entry.name, prefix + entry.name, entry.is_dir())

    def open(self, path: str, identity: Identity) -> File:
        return LocalFile(os.path.abspath(path))

    def real(self, path: str) -> str:
        return os.path.realpath(path).replace(os.sep, "/")

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(function, items))


DISK = Disk()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, for work that waits for storage. The first error in order is raised."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with contextlib.closing(ThreadPool(16)) as pool:
        futures = []
        finished = 0
        for item in items:
            futures.append(pool.submit(function, item))
            while finished < len(futures) and futures[finished].done():
                futures[finished].result()  # so that an error need not wait for all the others
                finished += 1
        return list(map(result_of, futures))
