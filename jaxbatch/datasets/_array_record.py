"""Shards in ArrayRecord. Its library reads only from a path, so a remote one is fetched whole."""

import contextlib
import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxbatch._core.arrays import offsets_of
from jaxbatch._core.extras import require
from jaxbatch._files.file import BadFile, File, Identity
from jaxbatch._files.framing import Found, Framing, Tables
from jaxbatch._files.local import MOST_DESCRIPTORS
from jaxbatch._files.shard import LoadedRecords, RecentPieces, Shard, StreamedShard


def array_record_shard(file: File, size: int) -> Shard:
    _library()  # a missing extra is named now
    return _Remote(file, _Bare(), size) if file.is_remote else _Local(file, size)


class _Bare(Framing):
    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        raise TypeError("An ArrayRecord file has an index of its own.")


class _Local(Shard):
    def __init__(self, file: File, size: int) -> None:
        super().__init__(file, _Bare(), size, file.size)
        weakref.finalize(self, _opened.cache_clear)  # or a deleted file would keep its disk space

    def start(self, rows: list[int], recent: RecentPieces) -> Callable[[], list[bytes]]:
        return functools.partial(self._read, rows)

    def load(self, first: int, stop: int) -> LoadedRecords:
        return _loaded(self._read(first, stop), first)

    def _read(self, *rows: Any) -> list[bytes]:
        try:
            with _naming(self.file):
                reader, lock = _opened(self.file.path, self.file.identity)
                with lock:
                    self.require_count(reader.num_records(), self.size)
                    return reader.read(*rows)
        finally:
            self.file.check()


class _Remote(StreamedShard):
    def split_into_records(self, content: bytes, first: int, stop: int) -> LoadedRecords:
        with tempfile.NamedTemporaryFile() as copy, _naming(self.file):
            copy.write(content)
            copy.flush()
            with contextlib.closing(_reader(copy.name)) as reader:
                self.require_count(reader.num_records(), self.size)
                return _loaded(reader.read(0, self.size), 0)


def _loaded(records: list[bytes], first: int) -> LoadedRecords:
    return LoadedRecords(b"".join(records), offsets_of(list(map(len, records))), first)


def _library() -> Any:
    return require("array_record.python.array_record_module", "Reading ArrayRecord", "tfds")


def _reader(path: str) -> Any:
    reader = _library().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        reader.close()  # raises, with the cause
        raise RuntimeError("it does not open")
    return reader


@functools.lru_cache(maxsize=MOST_DESCRIPTORS)
def _opened(path: str, identity: Identity) -> tuple[Any, threading.Lock]:
    return _reader(path), threading.Lock()


@contextlib.contextmanager
def _naming(file: File) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BadFile(
            f"{file.name} is truncated, damaged or not ArrayRecord ({error}). Copy it again."
        ) from error
