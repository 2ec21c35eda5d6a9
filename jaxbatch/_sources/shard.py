"""One file of records. A plain one is read at any offset, and any other from its beginning on."""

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
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.framing import PIECE, Framing, decompressed, naming_damage
from jaxbatch._files.record_index import Index, index_of, scanned
from jaxbatch._reading.cache import DECODED_BYTES
from jaxbatch._running.threads import check_stopped

_MOST_STREAMS = 8


class Run(NamedTuple):
    """Consecutive records in memory, from row `first` on."""

    content: bytes
    offsets: np.ndarray
    first: int = 0

    @property
    def nbytes(self) -> int:
        return len(self.content) + self.offsets.nbytes

    def take(self, rows: list[int]) -> list[bytes]:
        content, offsets, first = self.content, self.offsets.data, self.first
        return [content[offsets[row - first] : offsets[row - first + 1]] for row in rows]


class Shard(abc.ABC):
    """`size` records, which take `nbytes` in memory."""

    allows_any_order = True

    def __init__(self, file: File, framing: Framing, size: int, nbytes: int) -> None:
        self.file, self.framing, self.size, self.nbytes = file, framing, size, nbytes

    @abc.abstractmethod
    def start(self, rows: list[int], recent: "Recent") -> Callable[[], list[bytes]]:
        """Ask for some records. Calling the result waits for their bytes."""

    @abc.abstractmethod
    def load(self, first: int, stop: int) -> Run:
        """These rows at least, in one read."""

    def require_count(self, found: int, stated: int) -> None:
        if found != stated:
            raise BadFile(
                f"{self.file.name} holds {found:,} records, but its dataset's metadata says "
                f"{stated:,}. Copy the shard and dataset_info.json again, from one version."
            )


class Plain(Shard):
    """If its size is stated, it is indexed only when it is first read."""

    def __init__(
        self, file: File, framing: Framing, known: Index | int, cache: Path | None
    ) -> None:
        if isinstance(known, Index):
            self.index, known = known, len(known.offsets) - 1
        super().__init__(file, framing, known, file.size)
        self._cache = cache

    @functools.cached_property
    def index(self) -> Index:
        index = index_of(self.file, self.framing, self._cache)
        self.require_count(len(index.offsets) - 1, self.size)
        return index

    def start(self, rows: list[int], recent: "Recent") -> Callable[[], list[bytes]]:
        offsets, numbers = self.index.offsets, np.array(rows)
        return self.file.pieces(offsets[numbers].tolist(), offsets[numbers + 1].tolist())

    def load(self, first: int, stop: int) -> Run:
        if "index" not in vars(self):  # indexing the file would be a second pass
            offsets = scanned(
                io.BytesIO(content := self.file.whole()), self.file.name, self.framing
            )[0]
            self.require_count(len(offsets) - 1, self.size)
            return Run(content, offsets)
        offsets = self.index.offsets[first : stop + 1]
        return Run(self.file.whole(int(offsets[0]), int(offsets[-1])), offsets - offsets[0], first)


class Streamed(Shard):
    """Its index has only pieces, whose records are found again when they are read.

    That is a compressed file. It is also a remote one that was never indexed, as a single piece.
    """

    allows_any_order = False

    def __init__(self, file: File, framing: Framing, known: Index | int) -> None:
        if not isinstance(known, Index):
            known = Index(np.array([0, file.size]), np.array([0, known]), None, {})
        super().__init__(file, framing, int(known.rows[-1]), int(known.offsets[-1]))
        self.index = known

    def start(self, rows: list[int], recent: "Recent") -> Callable[[], list[bytes]]:
        def contents() -> list[bytes]:
            pieces, taken = locate(self.index.rows, numbers := np.array(rows)), dict[int, bytes]()
            for piece in np.unique(pieces).tolist():
                some = numbers[pieces == piece].tolist()
                taken.update(zip(some, recent.piece(self, piece).take(some), strict=True))
            if not self.file.is_remote:  # a server is asked only when bytes are fetched from it
                self.file.check()
            return [taken[row] for row in rows]

        return contents

    def load(self, first: int, stop: int) -> Run:
        content, compression = self.file.whole(), self.index.compression
        if compression:
            with naming_damage(self.file.name, compression):
                content = decompressed(io.BytesIO(content), compression).read(self.nbytes)
        return self.run(content, 0, self.size)

    def run(self, content: bytes, first: int, stop: int) -> Run:
        offsets = scanned(io.BytesIO(content), self.file.name, self.framing).offsets
        self.require_count(len(offsets) - 1, stop - first)
        return Run(content, offsets, first)


class Recent:
    """The pieces that were decoded last, and streams that stand just after them.

    So reading in order decodes each file once, in little memory. Threads may ask a little out of
    order. Each time that one asks for a piece which has only just gone, twice as many are kept.
    """

    def __init__(self) -> None:
        self._pieces = collections.OrderedDict[tuple[Streamed, int], Run]()
        self._streams = collections.OrderedDict[Streamed, tuple[IO[bytes], int]]()
        self._room, self._held, self._lock = 4 * PIECE, 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()

    def piece(self, shard: Streamed, number: int) -> Run:
        with self._lock, naming_damage(shard.file.name, shard.index.compression):
            if (shard, number) not in self._pieces:
                self._decode_up_to(shard, number)
            self._pieces.move_to_end((shard, number))
            return self._pieces[shard, number]

    def _decode_up_to(self, shard: Streamed, number: int) -> None:
        offsets, rows, compression, _ = shard.index
        stream, following = self._streams.pop(shard, (None, 0))
        if following > number and offsets[following] - offsets[number] <= 8 * self._room:
            self._room = min(2 * self._room, DECODED_BYTES)
        if stream is None or following > number:
            stream, following = decompressed(shard.file.stream(), compression), 0
            stream.seek(offsets[0])
        for piece in range(following, number + 1):
            check_stopped()
            content = stream.read(offsets[piece + 1] - offsets[piece])
            if (
                offsets[number] - offsets[piece] <= self._room
                and (shard, piece) not in self._pieces
            ):
                self._keep(shard, piece, shard.run(content, *rows[piece : piece + 2].tolist()))
        self._streams[shard] = stream, number + 1
        if len(self._streams) > _MOST_STREAMS:
            self._streams.popitem(last=False)

    def _keep(self, shard: Streamed, piece: int, run: Run) -> None:
        self._pieces[shard, piece], self._held = run, self._held + run.nbytes
        while self._held > self._room and len(self._pieces) > 2:
            self._held -= self._pieces.popitem(last=False)[1].nbytes
