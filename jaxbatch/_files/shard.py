"""The bytes of the records in one file. `_sources/shards.py` joins such files into a source.

A plain file is read at any offset. A compressed one can only be read from its beginning on, so it
is either decoded whole, as a chunk, or piece by piece as its rows come in order.
"""

import abc
import collections
import functools
import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import locate
from jaxbatch._files.compression import decompressed, naming_damage
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.framing import PIECE, Framing
from jaxbatch._files.record_index import Index, index_of
from jaxbatch._running.threads import check_stopped

_MOST_STREAMS = 8
_MOST_RECENT_BYTES = 2**30


class LoadedRecords(NamedTuple):
    """Consecutive records in memory, of which the first is row `first` of its shard."""

    content: bytes
    offsets: np.ndarray
    first: int = 0

    @property
    def nbytes(self) -> int:
        return len(self.content) + self.offsets.nbytes

    def take(self, rows: list[int]) -> list[bytes]:
        content, _, first = self
        offsets = self.offsets.data  # Indexing a memoryview is quicker than indexing NumPy.
        return [content[offsets[row - first] : offsets[row - first + 1]] for row in rows]


class Shard(abc.ABC):
    """A file of `size` records, which take `nbytes` in memory."""

    allows_any_order = True

    def __init__(self, file: File, framing: Framing, size: int, nbytes: int) -> None:
        self.file = file
        self.framing = framing
        self.size = size
        self.nbytes = nbytes

    @abc.abstractmethod
    def start(self, rows: list[int], recent: "RecentPieces") -> Callable[[], list[bytes]]:
        """Ask for some records. Calling the result waits for their bytes."""

    @abc.abstractmethod
    def load(self, first: int, stop: int) -> LoadedRecords:
        """Return at least the rows from `first` to `stop`, with one read."""

    def require_count(self, found: int, stated: int) -> None:
        if found != stated:
            raise BadFile(
                f"{self.file.name} holds {found:,} records, but its dataset's metadata says "
                f"{stated:,}. Copy the shard and dataset_info.json again, from one version."
            )

    def split_into_records(self, content: bytes, first: int, stop: int) -> LoadedRecords:
        """Find the records in bytes that should hold the rows from `first` to `stop`."""
        starts: list[Any] = []
        end = self.framing.scan_again(self, io.BytesIO(content), starts.append)
        offsets = np.concatenate([np.asarray(some, np.int64) for some in [*starts, [end]]])
        self.require_count(len(offsets) - 1, stop - first)
        return LoadedRecords(content, offsets, first)


class PlainShard(Shard):
    """A file that is not compressed.

    `known` is its index, or only the number of its records. In that case it is indexed when it is
    first read, and the index is kept in the folder `cache`.
    """

    def __init__(
        self, file: File, framing: Framing, known: Index | int, cache: Path | None
    ) -> None:
        if isinstance(known, Index):
            self.index = known
            size = len(known.offsets) - 1
        else:
            size = known
        super().__init__(file, framing, size, file.size)
        self._cache = cache

    @functools.cached_property
    def index(self) -> Index:
        index = index_of(self.file, self.framing, self._cache)
        self.require_count(len(index.offsets) - 1, self.size)
        return index

    def start(self, rows: list[int], recent: "RecentPieces") -> Callable[[], list[bytes]]:
        offsets = self.index.offsets
        numbers = np.array(rows)
        return self.file.pieces(offsets[numbers].tolist(), offsets[numbers + 1].tolist())

    def load(self, first: int, stop: int) -> LoadedRecords:
        is_indexed = "index" in vars(self)
        if not is_indexed:  # Indexing it now would read the file twice.
            return self.split_into_records(self.file.whole(), 0, self.size)
        offsets = self.index.offsets[first : stop + 1]
        content = self.file.whole(int(offsets[0]), int(offsets[-1]))
        return LoadedRecords(content, offsets - offsets[0], first)


class StreamedShard(Shard):
    """A file whose index has only pieces. The records in a piece are found again when it is read.

    That is a compressed file. It is also a remote one of which only the number of records is
    `known`, and which is then a single piece.
    """

    allows_any_order = False

    def __init__(self, file: File, framing: Framing, known: Index | int) -> None:
        if not isinstance(known, Index):
            known = Index(np.array([0, file.size]), np.array([0, known]), None, {})
        super().__init__(file, framing, int(known.rows[-1]), int(known.offsets[-1]))
        self.index = known

    def start(self, rows: list[int], recent: "RecentPieces") -> Callable[[], list[bytes]]:
        return functools.partial(self._read, rows, recent)

    def load(self, first: int, stop: int) -> LoadedRecords:
        content = self.file.whole()
        compression = self.index.compression
        if compression:
            with naming_damage(self.file.name, compression):
                content = decompressed(io.BytesIO(content), compression).read(self.nbytes)
        return self.split_into_records(content, 0, self.size)

    def _read(self, rows: list[int], recent: "RecentPieces") -> list[bytes]:
        numbers = np.array(rows)
        pieces = locate(self.index.rows, numbers)
        contents: dict[int, bytes] = {}
        for piece in np.unique(pieces).tolist():
            own = numbers[pieces == piece].tolist()
            contents.update(zip(own, recent.piece(self, piece).take(own), strict=True))
        if not self.file.is_remote:  # A server is asked only when bytes are fetched from it.
            self.file.check()
        return [contents[row] for row in rows]


class RecentPieces:
    """The pieces that were decoded last, and open streams that stand just after them.

    So reading in order decodes each file once, in little memory. Threads may ask a little out of
    order. Each time that one asks for a piece which has only just gone, twice as many are kept.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces = collections.OrderedDict[tuple[StreamedShard, int], LoadedRecords]()
        # For each shard, this has a stream and the number of the piece that it will give next.
        self._streams = collections.OrderedDict[StreamedShard, tuple[IO[bytes], int]]()
        self._most_bytes = 4 * PIECE
        self._held_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentPieces, ()

    def piece(self, shard: StreamedShard, number: int) -> LoadedRecords:
        with self._lock, naming_damage(shard.file.name, shard.index.compression):
            if (shard, number) not in self._pieces:
                self._decode_up_to(shard, number)
            self._pieces.move_to_end((shard, number))
            return self._pieces[shard, number]

    def _decode_up_to(self, shard: StreamedShard, wanted: int) -> None:
        offsets = shard.index.offsets
        stream, next_piece = self._streams.pop(shard, (None, 0))
        has_passed = next_piece > wanted
        if has_passed and offsets[next_piece] - offsets[wanted] <= 8 * self._most_bytes:
            self._most_bytes = min(2 * self._most_bytes, _MOST_RECENT_BYTES)
        if stream is None or has_passed:
            stream = decompressed(shard.file.stream(), shard.index.compression)
            stream.seek(offsets[0])
            next_piece = 0

        for piece in range(next_piece, wanted + 1):
            check_stopped()
            content = stream.read(offsets[piece + 1] - offsets[piece])
            is_near = offsets[wanted] - offsets[piece] <= self._most_bytes
            if is_near and (shard, piece) not in self._pieces:
                first, stop = shard.index.rows[piece : piece + 2].tolist()
                self._keep(shard, piece, shard.split_into_records(content, first, stop))

        self._streams[shard] = (stream, wanted + 1)
        if len(self._streams) > _MOST_STREAMS:
            self._streams.popitem(last=False)

    def _keep(self, shard: StreamedShard, piece: int, records: LoadedRecords) -> None:
        self._pieces[shard, piece] = records
        self._held_bytes += records.nbytes
        while self._held_bytes > self._most_bytes and len(self._pieces) > 2:
            _, oldest = self._pieces.popitem(last=False)
            self._held_bytes -= oldest.nbytes
