"""The records of some files, end to end. It is what `load_jsonl`, `load_tar` and their like give.

A reader says where records begin with a `Framing`, and what they hold with a `Decoder`.
`_files/shard.py` gets the bytes of records from one file, and this source decides how to ask.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, locate, offsets_of
from jaxbatch._files.file import File, FileFault
from jaxbatch._files.framing import PIECE, Contents, Framing
from jaxbatch._files.paths import PathLike, cache_folder
from jaxbatch._files.places import in_threads
from jaxbatch._files.record_index import index_of
from jaxbatch._files.shard import PlainShard, RecentPieces, Shard, StreamedShard
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.collate import read_records
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Extents, Spans, group_by, group_spans
from jaxbatch._reading.spec import Chunking, Spec
from jaxbatch._reading.stack import stack
from jaxbatch._running.threads import result_of


class Part(NamedTuple):
    """The rows from `first` to `stop` of one shard."""

    shard: Shard
    first: int
    stop: int


class Decoder:
    """Turns what a file holds for a record into what the user gets. This one changes nothing."""

    def one(self, stored: Any) -> Any:
        return stored

    def stacked(self, stored: list[Any]) -> PyTree | None:
        """Return the batch that stacking the records would give, if there is a quicker way."""
        return None


def indexed(files: Sequence[File], framing: Framing, cache: PathLike | None) -> list[Part]:
    """Return all the records of each file. It reads the files that `cache` has no index of."""
    folder = cache_folder(cache)
    indexes = in_threads(lambda file: index_of(file, framing, folder), files)
    parts = []
    for file, index in zip(files, indexes, strict=True):
        if index.compression:
            shard: Shard = StreamedShard(file, framing, index)
        else:
            shard = PlainShard(file, framing, index, cache=None)
        parts.append(Part(shard, 0, shard.size))
    return parts


class Shards(Source):
    """Indexing gives a record as it is stored, and a batch is stacked as `Records` would stack it.

    Each part is a chunk if any file can only be read from its beginning, or with `always_chunks`.
    """

    def __init__(
        self, parts: Sequence[Part], decoder: Decoder, always_chunks: bool = False
    ) -> None:
        self._has_chunks = always_chunks or not all(part.shard.allows_any_order for part in parts)
        self._parts = [part for part in parts if part.stop > part.first]
        self._edges = offsets_of([part.stop - part.first for part in self._parts])
        self._decoder = decoder
        self._recent = RecentPieces()  # This serves the reads that come with no cache.

    def __len__(self) -> int:
        return int(self._edges[-1])

    def describe(self) -> Spec:
        shards = [part.shard for part in self._parts]
        is_remote = any(shard.file.is_remote for shard in shards)
        chunks = None
        if self._has_chunks and shards:
            sizes = [shard.nbytes for shard in shards]
            allows_single_rows = not is_remote and all(shard.allows_any_order for shard in shards)
            chunks = Chunking(
                self._edges, sum(sizes), max(sizes), allows_single_rows=allows_single_rows
            )
        listing = 0
        if shards:
            listing = shards[0].file.listing  # One reader found them all, so they share it.
        return Spec(None, "remote" if is_remote else "storage", chunks, files_checksum=listing)

    def read(self, request: Request) -> PyTree:
        if not len(request.rows):
            return read_records(self, request)  # It raises, since only a record has a shape.
        contents = self._contents(request)
        batch = self._decode(contents, self._decoder.stacked)
        if batch is not None:
            return batch
        records = self._decode(contents, self._decode_each)
        return stack(records, request.rows.tolist(), request.x64, keeps_text=request.stays_on_host)

    def examples(self, request: Request) -> list[Any]:
        return self._decode(self._contents(request), self._decode_each)

    def is_in_memory(self) -> bool:
        # Parsing holds the GIL. So with nothing to wait for, another thread gains nothing.
        return all(part.shard.file.is_in_memory() for part in self._parts)

    def extents(self, spans: Spans) -> Iterator[Extents]:
        if self._has_chunks:
            return
        for number, own in group_spans(spans, self._edges):
            shard, first, _ = self._parts[number]
            if isinstance(shard, PlainShard) and shard.file.is_remote:
                starts = own[:, 0]
                stops = starts + own[:, 1]
                offsets = shard.index.offsets
                nbytes = offsets[first + stops] - offsets[first + starts]
                edge = self._edges[number]
                yield Extents(self, edge + starts, edge + stops, nbytes)

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """Return several records, as PyTorch asks for them."""
        every_row = range(len(self))
        checked = [every_row[operator.index(row)] for row in rows]
        return self.examples(Request(np.array(checked, np.int64)))

    def __iter__(self) -> Iterator[Any]:
        for number, part in enumerate(self._parts):
            start, stop = self._edges[number : number + 2].tolist()
            rows_in_piece = PIECE * part.shard.size // max(part.shard.nbytes, 1)
            at_once = max(1, min(4096, rows_in_piece))
            for first in range(start, stop, at_once):
                contents = self._contents(Request(np.arange(first, min(first + at_once, stop))))
                # Each is decoded in its turn, so that those before a bad record are still given.
                for one in contents.one_by_one():
                    yield from self._decode(one, self._decode_each)

    def __repr__(self) -> str:
        return f"<{len(self)} records in {len(self._parts)} files>"

    def _contents(self, request: Request) -> Contents:
        """Return the bytes of each row. All are asked for before any is waited for."""
        rows = np.asarray(request.rows, np.int64)
        cache = request.cache
        part_numbers = locate(self._edges, rows)

        # Rows are read in groups: those of one extent, and the other rows of each part.
        extents = cache.extents.get(self) if cache else None
        group_numbers = part_numbers
        if extents is not None:
            holding = extents.holding(rows, rows + 1)
            group_numbers = np.where(holding < 0, part_numbers, len(self._parts) + holding)
        order, groups = group_by(group_numbers)
        sorted_parts = part_numbers[order].tolist()
        sorted_rows = (rows - self._edges[part_numbers])[order].tolist()

        reads_chunks = cache is not None and self._reads_whole_chunks(cache)
        recent = cache.of_run.scratch.setdefault(self, RecentPieces()) if cache else self._recent
        started = []
        for group, where in groups:
            number = sorted_parts[where.start]
            part = self._parts[number]
            own = sorted_rows[where]
            if part.first:
                own = [part.first + row for row in own]
            if cache and extents and group >= len(self._parts):
                extent = self._extent_as_part(number, extents, group - len(self._parts))
                wait = self._from_cache(extent, own, cache)
            elif cache and reads_chunks:
                wait = self._from_cache(part, own, cache)
            else:
                wait = part.shard.start(own, recent)
            started.append((part.shard, own, wait))

        contents = Contents([], [], [])
        for shard, own, wait in started:
            contents.shards.extend([shard] * len(own))
            contents.rows.extend(own)
            contents.contents.extend(wait())
        original_order = np.argsort(order).tolist()
        return Contents._make([column[i] for i in original_order] for column in contents)

    def _reads_whole_chunks(self, cache: LeafCache) -> bool:
        """In order, a file is better decoded as it comes, which takes little memory."""
        return self._has_chunks and (cache.is_kept_whole or not cache.of_run.is_in_order)

    def _extent_as_part(self, number: int, extents: Extents, extent: int) -> Part:
        part = self._parts[number]
        shift = part.first - int(self._edges[number])
        first = int(extents.starts[extent]) + shift
        stop = int(extents.stops[extent]) + shift
        return Part(part.shard, first, stop)

    def _from_cache(
        self, chunk: Part, rows: list[int], cache: LeafCache
    ) -> Callable[[], list[bytes]]:
        load = functools.partial(chunk.shard.load, chunk.first, chunk.stop)
        size = chunk.stop - chunk.first
        future = cache.get(chunk, load, source=self, size=size, served=len(rows))
        return lambda: result_of(future).take(rows)

    def _decode_each(self, stored: list[Any]) -> list[Any]:
        return list(map(self._decoder.one, stored))

    def _decode(self, contents: Contents, decode: Callable[[list[Any]], Any]) -> Any:
        """Unwrap and decode some records, and name the file and the place of any that is bad."""
        if not contents.rows:
            return []
        try:
            return decode(contents.shards[0].framing.unwrap(contents))
        except (FileFault, ImportError):
            raise
        except Exception as error:
            if len(contents.rows) > 1:
                for one in contents.one_by_one():  # The one at fault raises here.
                    self._decode(one, self._decode_each)
                raise
            shard = contents.shards[0]
            place = shard.framing.place(shard, contents.rows[0])
            raise ValueError(
                f"{shard.file.name} is bad at {place}: {str(error).rstrip('.')}. Correct the file, "
                'or pass over such records with Records(data, errors="mask").'
            ) from error
