"""The records of some files, end to end. It is what the readers of records give."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, locate, offsets_of
from jaxbatch._files.file import File, FileFault
from jaxbatch._files.framing import PIECE, Contents, Framing
from jaxbatch._files.paths import PathLike, cache_folder
from jaxbatch._files.places import in_threads
from jaxbatch._files.record_index import index_of
from jaxbatch._reading.cache import Extents, LeafCache
from jaxbatch._reading.fetched import Fetched
from jaxbatch._reading.source import Request
from jaxbatch._reading.spans import Spans, by_piece, group_by
from jaxbatch._reading.spec import Chunking, Spec
from jaxbatch._reading.stack import stack
from jaxbatch._running.threads import result_of
from jaxbatch._sources.collate import Collated, Owner, Slot, on_host
from jaxbatch._sources.shard import Plain, Recent, Shard, Streamed


class Part(NamedTuple):
    """Some consecutive rows of a shard."""

    shard: Shard
    first: int
    stop: int


class Decoder:
    """From what a file holds for a record to what the user gets. This one changes nothing."""

    def one(self, stored: Any) -> Any:
        return stored

    def each(self, stored: list[Any]) -> list[Any]:
        return [self.one(x) for x in stored]

    def stacked(self, stored: list[Any]) -> PyTree | None:
        """The batch that stacking the records would give, if there is a quicker way to it."""
        return None


def indexed(files: Sequence[File], framing: Framing, cache: PathLike | None) -> list[Part]:
    """All the records of each file, after a pass over those that are not in `cache`."""
    folder, shards = cache_folder(cache), list[Shard]()
    indexes = in_threads(lambda file: index_of(file, framing, folder), files)
    for file, index in zip(files, indexes, strict=True):
        is_plain = not index.compression
        shards.append(
            Plain(file, framing, index, None) if is_plain else Streamed(file, framing, index)
        )
    if notes := [x.tables["warning"] for x in indexes if "warning" in x.tables]:
        others = f" So it is with {len(notes) - 1} more files." * (len(notes) > 1)
        warnings.warn(f"{notes[0]}{others}", stacklevel=3)
    return [Part(shard, 0, shard.size) for shard in shards]


class Shards(Collated):
    """Given as data, it is read as `Records` of it would be. Several threads may read at once.

    Each part is a chunk if any file is compressed, or if they are `always_chunks`.
    """

    collate: Callable[[list[Any]], PyTree] | None = None

    def __init__(
        self, parts: Sequence[Part], decoder: Decoder, always_chunks: bool = False
    ) -> None:
        self.longest: dict[str, int] = {}
        self._has_chunks = always_chunks or not all(x.shard.allows_any_order for x in parts)
        self._parts = [part for part in parts if part.stop > part.first]
        self._edges = offsets_of([stop - first for _, first, stop in self._parts])
        self._decoder, self._recent = decoder, Recent()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def describe(self) -> Spec:
        shards, chunks = [part.shard for part in self._parts], None
        is_remote = any(shard.file.is_remote for shard in shards)
        if self._has_chunks and shards:
            sizes = [shard.nbytes for shard in shards]
            is_optional = not is_remote and all(shard.allows_any_order for shard in shards)
            chunks = Chunking(self._edges, sum(sizes), max(sizes), is_optional=is_optional)
        listing = sum({shard.file.listing for shard in shards})
        return Spec(None, "storage", chunks, is_verbatim=True, listing=listing, is_remote=is_remote)

    def extents(self, spans: Spans) -> Iterator[Extents]:
        for number, some in () if self._has_chunks else by_piece(spans, self._edges):
            shard, first, _ = self._parts[number]
            if isinstance(shard, Plain) and shard.file.is_remote:
                starts, stops, offsets = some[:, 0], some[:, 0] + some[:, 1], shard.index.offsets
                nbytes = offsets[first + stops] - offsets[first + starts]
                yield Extents(
                    self, self._edges[number] + starts, self._edges[number] + stops, nbytes
                )

    def examples(self, request: Request) -> list[Any]:
        return self._decoded(self._contents(request), self._decoder.each)

    def fetch(self, request: Request) -> list[Fetched]:
        return list(map(Fetched, request.rows.tolist(), self.examples(request)))

    def read(self, request: Request) -> PyTree:
        found = self._contents(request)
        if found.rows and (batch := self._decoded(found, self._decoder.stacked)) is not None:
            return batch
        records = self._decoded(found, self._decoder.each)
        if not records:
            return self.combine([], request)  # which says why there is no such batch
        return on_host(
            stack(records, request.rows.tolist(), request.x64, stays=request.stays), request
        )

    def is_in_memory(self) -> bool:
        """Parsing holds the GIL, so with nothing to wait for, another thread gains nothing."""
        return all(part.shard.file.is_in_memory() for part in self._parts)

    def fetch_runs_user_code(self) -> bool:
        return False

    def owner(self, part: tuple[int, ...]) -> Owner:
        return self

    def mapped(self, fetched: list[Fetched], request: Request) -> list[Fetched]:
        return fetched

    def collated(self, slots: list[Slot], request: Request) -> PyTree:
        numbers, records = zip(*(slot.item[:2] for slot in slots), strict=True)
        return stack(records, numbers, request.x64, stays=request.stays)

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """As PyTorch asks for a batch."""
        every = range(len(self))
        return self.examples(Request(np.array([every[operator.index(i)] for i in rows], np.int64)))

    def __iter__(self) -> Iterator[Any]:
        for (shard, first, stop), edge in zip(self._parts, self._edges.tolist(), strict=False):
            step = max(1, min(4096, PIECE * shard.size // max(shard.nbytes, 1)))
            for start in range(0, stop - first, step):
                rows = edge + np.arange(start, min(start + step, stop - first))
                for one in self._contents(Request(rows)).one_by_one():
                    yield from self._decoded(one, self._decoder.each)

    def __repr__(self) -> str:
        return f"<{len(self)} records in {len(self._parts)} files>"

    def _contents(self, request: Request) -> Contents:
        """The bytes of each row. All are asked for before any is waited for."""
        rows, cache = np.asarray(request.rows, np.int64), request.cache
        parts = groups = locate(self._edges, rows)
        if extents := cache and cache.extents.get(self):
            held = extents.holding(rows, rows + 1)
            groups = np.where(held < 0, parts, len(self._parts) + held)
        order, slices = group_by(groups)
        numbers, within = parts[order].tolist(), (rows - self._edges[parts])[order].tolist()
        reads_chunks = self._has_chunks and cache and (cache.keep or not cache.is_in_order)
        recent = cache.chunks.streams.setdefault(self, Recent()) if cache else self._recent
        started = []
        for group, where in slices:
            shard, first, stop = self._parts[number := numbers[where.start]]
            own = [first + row for row in within[where]] if first else within[where]
            if extents and (extent := group - len(self._parts)) >= 0:
                shift = first - int(self._edges[number])
                first, stop = (int(x[extent]) + shift for x in (extents.starts, extents.stops))
            elif not reads_chunks:
                started.append((shard, own, shard.start(own, recent)))
                continue
            assert cache
            started.append((shard, own, self._from_chunk(Part(shard, first, stop), own, cache)))
        found = Contents([], [], [])
        for shard, own, wait in started:
            found.shards.extend([shard] * len(own))
            found.rows.extend(own)
            found.contents.extend(wait())
        back = np.argsort(order).tolist()
        return Contents._make(list(map(column.__getitem__, back)) for column in found)

    def _from_chunk(
        self, part: Part, rows: list[int], cache: LeafCache
    ) -> Callable[[], list[bytes]]:
        load = functools.partial(part.shard.load, part.first, part.stop)
        run = cache.start(part, self, part.stop - part.first, len(rows), load)
        return lambda: result_of(run).take(rows)

    def _decoded(self, found: Contents, decode: Callable[[list[Any]], Any]) -> Any:
        try:
            return decode(found.shards[0].framing.unwrap(found) if found.rows else [])
        except (FileFault, ImportError):
            raise
        except Exception as error:
            if len(found.rows) > 1:
                for one in found.one_by_one():  # to find the one at fault
                    self._decoded(one, self._decoder.each)
                raise
            (shard,), (row,), _ = found
            raise ValueError(
                f"{shard.file.name} is bad at {shard.framing.place(shard, row)}: "
                f"{str(error).rstrip('.')}. Correct the file, or pass over such records with "
                'Records(data, errors="mask").'
            ) from error
