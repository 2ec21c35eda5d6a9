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

# This is the signature of Riegeli, which ArrayRecord builds on.
_SIGNATURE = bytes.fromhex("83af70d10d884a3f")


def is_array_record(file: File) -> bool:
    return file.fetch(0, min(len(_SIGNATURE), file.size)) == _SIGNATURE


def array_record_shard(file: File, size: int | None = None) -> Shard:
    """Return the shard of a file. If no metadata gives its `size`, the file is asked for that."""
    _library()  # A missing extra is named now.
    if not file.is_remote:
        if size is None:
            with _local_reader(file) as reader:
                size = int(reader.num_records())
        return _Local(file, size)
    if size is None:
        with _reader_of_copy(file, file.whole()) as reader:
            size = int(reader.num_records())
    return _Remote(file, _Bare(), size)


class _Bare(Framing):
    """The library gives each record as it is, with nothing around it."""

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        raise TypeError("An ArrayRecord file has an index of its own.")


class _Local(Shard):
    def __init__(self, file: File, size: int) -> None:
        super().__init__(file, _Bare(), size, file.size)
        # A reader that stayed open would keep the disk space of a deleted file.
        weakref.finalize(self, _shared_reader.cache_clear)

    def start(self, rows: list[int], recent: RecentPieces) -> Callable[[], list[bytes]]:
        return functools.partial(self._read, rows)

    def load(self, first: int, stop: int) -> LoadedRecords:
        return _loaded(self._read(first, stop), first)

    def _read(self, *rows: Any) -> list[bytes]:
        """Read a list of rows, or the rows from one number to another."""
        with _local_reader(self.file) as reader:
            self.require_count(reader.num_records(), self.size)
            return reader.read(*rows)


class _Remote(StreamedShard):
    def split_into_records(self, content: bytes, first: int, stop: int) -> LoadedRecords:
        with _reader_of_copy(self.file, content) as reader:
            self.require_count(reader.num_records(), self.size)
            return _loaded(reader.read(0, self.size), 0)


@contextlib.contextmanager
def _local_reader(file: File) -> Iterator[Any]:
    try:
        with _naming_damage(file):
            reader, lock = _shared_reader(file.path, file.identity)
            with lock:
                yield reader
    finally:
        file.check()


@contextlib.contextmanager
def _reader_of_copy(file: File, content: bytes) -> Iterator[Any]:
    with tempfile.NamedTemporaryFile() as copy, _naming_damage(file):
        copy.write(content)
        copy.flush()
        with contextlib.closing(_open(copy.name)) as reader:
            yield reader


@functools.lru_cache(maxsize=MOST_DESCRIPTORS)
def _shared_reader(path: str, identity: Identity) -> tuple[Any, threading.Lock]:
    return _open(path), threading.Lock()


def _open(path: str) -> Any:
    reader = _library().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        reader.close()  # This raises, with the cause.
        raise RuntimeError("it does not open")
    return reader


def _library() -> Any:
    return require("array_record.python.array_record_module", "Reading ArrayRecord", "tfds")


def _loaded(records: list[bytes], first: int) -> LoadedRecords:
    return LoadedRecords(b"".join(records), offsets_of(list(map(len, records))), first)


@contextlib.contextmanager
def _naming_damage(file: File) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BadFile(
            f"{file.name} is truncated, damaged or not ArrayRecord ({error}). Copy it again."
        ) from error
