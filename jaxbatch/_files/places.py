"""Where files lie. A place lists its folders and opens its files, and a disk is the plainest."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from jaxbatch._files.file import File, Identity, identify
from jaxbatch._files.local import LocalFile
from jaxbatch._running.threads import ThreadPool, result_of

Item = TypeVar("Item")
Result = TypeVar("Result")


class Entry(NamedTuple):
    """Something in a folder."""

    name: str
    path: str
    is_folder: bool


class Place(abc.ABC):
    here = ""
    """The folder that a relative path starts from."""

    @abc.abstractmethod
    def identify(self, path: str) -> Identity | None:
        """Return what is there now, or `None` if nothing is. Any other failure is an error."""

    @abc.abstractmethod
    def entries(self, folder: str) -> Iterable[Entry]: ...

    @abc.abstractmethod
    def open(self, path: str, identity: Identity) -> File: ...

    def plain(self, path: str) -> str:
        """A path or a part of one, as it would be spelled on a disk."""
        return path

    def shown(self, path: str) -> str:
        return path

    def real(self, path: str) -> str:
        """Where its links lead."""
        return path

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return in_threads(function, items)

    def describe(self, folder: str) -> str:
        """A sentence on what a folder holds, for an error about what it lacks."""
        try:
            names = sorted(entry.name for entry in self.entries(folder))
        except FileNotFoundError:
            return f"There is no folder {self.shown(folder)}."
        except NotADirectoryError:
            return f"{self.shown(folder)} is not a folder."
        except OSError:
            return "Its folder cannot be listed."
        listing = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        return f"The folder {self.shown(folder)} holds: {listing or 'nothing'}."


class Disk(Place):
    here = "."

    def identify(self, path: str) -> Identity | None:
        return identify(path)

    def entries(self, folder: str) -> Iterable[Entry]:
        with os.scandir(folder) as found:  # one at a time, since there may be millions of images
            yield from (Entry(entry.name, entry.path, entry.is_dir()) for entry in found)

    def open(self, path: str, identity: Identity) -> File:
        return LocalFile(os.path.abspath(path))

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(function, items))


DISK = Disk()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, for work that waits for storage. The first error in order is raised."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with contextlib.closing(ThreadPool(16)) as pool:
        futures, finished = [], 0
        for item in items:
            futures.append(pool.submit(function, item))
            while finished < len(futures) and futures[finished].done():
                futures[finished].result()  # so that an error need not wait for all the others
                finished += 1
        return list(map(result_of, futures))
