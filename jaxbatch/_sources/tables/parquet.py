"""Parquet's columns as sources. A row group is a chunk, fetched once for all the columns in use."""

import contextlib
import functools
import io
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.extras import require
from jaxbatch._running.threads import ThreadPool, fulfil, result_of
from jaxbatch._sources.interface import (
    ChunkCache,
    Chunking,
    LeafCache,
    Request,
    RowType,
    Spec,
    naming,
)
from jaxbatch._sources.sequences.padding import pad
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.stores.arrow import Decoded, Kind, decode, objects_at, pyarrow
from jaxbatch._sources.stores.chunked import Chunked
from jaxbatch._sources.tables.columns import too_long


class TableFile(NamedTuple):
    path: str
    size: int
    filesystem: Any
    """One of fsspec's, or `None` for a local file."""
    metadata: Any = None
    partition: Any = None
    """The values that its folders' names give, as Arrow scalars by column."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        library = require("pyarrow.parquet", "load_parquet", "parquet")
        try:
            with (
                pyarrow().OSFile(self.path) if self.filesystem is None else _Ranges(self)
            ) as source:
                if source.size() != self.size:
                    raise ValueError(f"{self.path} has changed since it was opened. Load it again.")
                yield library.ParquetFile(
                    source, metadata=self.metadata, pre_buffer=bool(self.filesystem)
                )
        except (pyarrow().ArrowException, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            kind = OSError if self.filesystem and isinstance(error, OSError) else ValueError
            raise kind(
                f"{self.path} is truncated, damaged or not Parquet ({error}). Copy it again."
            ) from error


class _Ranges(io.RawIOBase):
    """A remote file with no buffer of its own, so that only what is asked for is fetched.

    Python cannot exit while Arrow is in the middle of a call to `read`. So another thread waits for
    the server, and `read` gives up as soon as the thread that opened the file is told to stop.
    """

    def __init__(self, file: TableFile) -> None:
        self._file, self._at = file, 0
        self._opener, self._pool = threading.current_thread(), ThreadPool(1)

    def size(self) -> int:
        return self._file.size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> bytes:
        path, start = self._file.path, self._at
        self._at = self._file.size if size < 0 else min(start + size, self._file.size)
        if self._at <= start:
            return b""
        fetched: Future[bytes] = Future()
        self._pool.submit(fetched, self._file.filesystem.cat_file, path, start, self._at)
        data = result_of(fetched, thread=self._opener)
        if len(data) != self._at - start:
            raise ConnectionError(
                f"{path} gave {len(data):,} bytes for a range of {self._at - start:,}. The file "
                "has changed, or its server does not serve ranges; then download it."
            )
        return data


class Table:
    """The row groups of some files, end to end."""

    def __init__(
        self, files: Sequence[TableFile], kinds: dict[str, Kind], masked: Sequence[str]
    ) -> None:
        self.kinds, self._masked = kinds, masked
        self.groups = [
            (file, number)
            for file in files
            for number in range(file.metadata.num_row_groups)
            if file.metadata.row_group(number).num_rows
        ]
        self.edges = offsets_of([file.metadata.row_group(i).num_rows for file, i in self.groups])

    def fetch(self, chunk: int, names: list[str]) -> Any:
        file, number = self.groups[chunk]
        with file.opened() as opened:
            stored = [name for name in names if name not in file.partition]
            return opened.read_row_group(number, stored, use_threads=False)

    def decode(self, chunk: int, fetched: Any, name: str) -> Decoded:
        (file, _), first = self.groups[chunk], int(self.edges[chunk])
        if name in file.partition:
            array = pyarrow().repeat(file.partition[name], self.edges[chunk + 1] - first)
        else:
            column = fetched[name]
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return decode(array, self.kinds[name], name, first, name in self._masked)


class Column(Chunked):
    """A column's `"values"`, or whether each row is `"valid"`.

    The values of lists are read as padded rows; or end to end, given where each chunk's begin.
    """

    is_thread_safe = True

    def __init__(
        self,
        table: Table,
        name: str,
        sizes: np.ndarray,
        part: Literal["values", "valid"] = "values",
        edges: np.ndarray | None = None,
    ) -> None:
        self._table, self._name, self._sizes, self._part = table, name, sizes, part
        self._edges = table.edges if edges is None else edges

    def __len__(self) -> int:
        return int(self._edges[-1])

    def describe(self) -> Spec:
        is_mask = self._part == "valid"
        row = RowType((), np.dtype(bool)) if is_mask else self._table.kinds[self._name].value
        sizes = np.diff(self._table.edges) if is_mask else self._sizes
        chunks = Chunking(self._edges, int(sizes.sum()), int(sizes.max(initial=0)))
        return Spec(row, "storage", chunks)

    def claim(self, chunk: int, served: int, cache: LeafCache) -> tuple[Future[Any], bool]:
        cache.chunks.columns.setdefault(self._table, {})[self._name] = self, cache.keep
        size = self._edges[chunk + 1] - self._edges[chunk]
        return cache.chunks.claim((self._table, self._name, chunk), size, served, cache.keep)

    def load(self, chunk: int, cache: ChunkCache) -> Decoded:
        others = [x for name, x in list(cache.columns[self._table].items()) if name != self._name]
        claims = {x._name: x.claim(chunk, 0, LeafCache(cache, keep)) for x, keep in others}
        mine = {name: future for name, (future, is_mine) in claims.items() if is_mine}
        fulfil(fetched := Future[Any](), self._table.fetch, chunk, [self._name, *mine])

        def decoded(name: str) -> Decoded:
            return self._table.decode(chunk, fetched.result(), name)

        for name, future in mine.items():
            fulfil(future, decoded, name)
        return decoded(self._name)

    def values(self, decoded: Decoded, chunk: int, rows: Any) -> Any:
        if self._part == "valid":
            return True if decoded.valid is None else decoded.valid[rows]
        values = decoded.values
        return values[rows] if isinstance(values, np.ndarray) else objects_at(values, rows)

    def counted(self, longest: int | None = None) -> Ragged:
        """A column of lists as a `Ragged`, after one pass over it."""
        served = [(chunk, 0) for chunk in range(len(self._table.groups))]
        with naming("The table"):
            lengths = [np.diff(decoded.offsets) for decoded in self.decoded(served, None)]
        offsets = offsets_of(np.concatenate([np.zeros(0, int), *lengths]))
        edges = offsets[self._table.edges]
        sizes = np.diff(edges) * self._table.kinds[self._name].value.nbytes
        return Ragged(Column(self._table, self._name, sizes, edges=edges), offsets, longest=longest)


class PaddedColumn(Column):
    def __init__(self, table: Table, name: str, sizes: np.ndarray, longest: int) -> None:
        super().__init__(table, name, sizes)
        self._longest = longest
        self.count = functools.partial(Column(table, name, sizes).counted, longest)

    def describe(self) -> Spec:
        plain, longest = super().describe(), self._longest
        return Spec(plain.row.padded(longest), "storage", plain.chunks, {"": longest})

    def read(self, request: Request) -> PyTree:
        width = request.lengths.get("", self._longest)
        lists: list[Any] = [None] * len(request.rows)
        for _, (values, offsets, _), slots, within in self.visit(request):
            for slot, row in zip(slots.tolist(), within.tolist(), strict=True):
                lists[slot] = values[offsets[row] : offsets[row + 1]].copy()  # to free the chunk
                if (length := len(lists[slot])) > (limit := min(width, self._longest)):
                    raise too_long(self._name, request.rows[slot], length, limit)
        return pad(lists, width, self._table.kinds[self._name].value)
