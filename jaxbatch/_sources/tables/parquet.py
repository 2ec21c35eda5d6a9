"""Parquet's columns as sources. A row group is a chunk, fetched once for all the columns in use."""

import contextlib
import io
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.extras import require
from jaxbatch._running.threads import ThreadPool, result_of
from jaxbatch._sources.interface import (
    Chunking,
    LeafCache,
    LeafError,
    Request,
    RowType,
    Spec,
    naming,
)
from jaxbatch._sources.sequences.padding import pad
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.stores.arrow import Decoded, Kind, decode, objects_at, pyarrow
from jaxbatch._sources.stores.chunked import Chunked
from jaxbatch._sources.tables.columns import ragged_column, too_long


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

    def close(self) -> None:
        self._pool.close(patience=0)
        super().close()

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
        fetched = self._pool.submit(self._file.filesystem.cat_file, path, start, self._at)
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

    def load(self, chunk: int, names: Collection[str]) -> "RowGroup":
        (file, number), (first, stop) = self.groups[chunk], self.edges[chunk : chunk + 2].tolist()
        with file.opened() as opened:
            stored = [name for name in names if name not in file.partition]
            fetched = opened.read_row_group(number, stored, use_threads=False)
        columns: dict[str, Decoded | LeafError] = {}
        for name in names:
            if name in file.partition:
                array = pyarrow().repeat(file.partition[name], stop - first)
            else:
                column = fetched[name]
                array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            try:
                columns[name] = decode(array, self.kinds[name], name, first, name in self._masked)
            except LeafError as error:
                columns[name] = error
        return RowGroup(columns)


class RowGroup:
    """Some decoded columns. A fault in one is raised when that is read, and so names its leaf."""

    def __init__(self, columns: dict[str, Decoded | LeafError]) -> None:
        self._columns = columns
        self.nbytes = sum(x.nbytes for x in columns.values() if isinstance(x, Decoded))

    def __getitem__(self, name: str) -> Decoded:
        if isinstance(column := self._columns[name], LeafError):
            raise column
        return column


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
        self._read_together = frozenset([name])  # unless a cache asks for more

    def __len__(self) -> int:
        return int(self._edges[-1])

    def describe(self) -> Spec:
        is_mask = self._part == "valid"
        row = RowType((), np.dtype(bool)) if is_mask else self._table.kinds[self._name].value
        sizes = np.diff(self._table.edges) if is_mask else self._sizes
        chunks = Chunking(self._edges, int(sizes.sum()), int(sizes.max(initial=0)))
        return Spec(row, "storage", chunks._replace(columns=frozenset([(self._table, self._name)])))

    def name_in(self, cache: LeafCache) -> tuple[Table, frozenset[str]]:
        return self._table, cache.columns.get(self._table, self._read_together)

    def load(self, chunk: int, cache: LeafCache) -> RowGroup:
        return self._table.load(chunk, self.name_in(cache)[1])

    def values(self, decoded: RowGroup, chunk: int, rows: Any) -> Any:
        values, _, valid = decoded[self._name]
        if self._part == "valid":
            return True if valid is None else valid[rows]
        return values[rows] if isinstance(values, np.ndarray) else objects_at(values, rows)


def counted(table: Table, names: Sequence[str], longest: int | None = None) -> dict[str, Ragged]:
    """Columns of lists as `Ragged`, after one pass over them all."""
    lengths = {name: [np.zeros(0, int)] for name in names}
    reader = Column(table, names[0], np.diff(table.edges))
    reader._read_together = frozenset(names)
    with naming("The table"):
        for group in reader.decoded([(chunk, 0) for chunk in range(len(table.groups))], None):
            for name in names:
                lengths[name].append(np.diff(group[name].offsets))
    columns = {}
    for name in names:
        offsets = offsets_of(np.concatenate(lengths.pop(name)))
        edges = offsets[table.edges]
        values = Column(table, name, np.diff(edges) * table.kinds[name].value.nbytes, edges=edges)
        columns[name] = ragged_column(values, offsets, longest)
    return columns


class PaddedColumn(Column):
    def __init__(self, table: Table, name: str, sizes: np.ndarray, longest: int) -> None:
        super().__init__(table, name, sizes)
        self._longest = longest

    def count(self) -> Ragged:
        return counted(self._table, [self._name], self._longest)[self._name]

    def describe(self) -> Spec:
        plain, longest = super().describe(), self._longest
        return Spec(plain.row.padded(longest), "storage", plain.chunks, {"": longest})

    def read(self, request: Request) -> PyTree:
        width = request.lengths.get("", self._longest)
        lists: list[Any] = [None] * len(request.rows)
        for _, group, slots, within in self.visit(request):
            values, offsets, _ = group[self._name]
            for slot, row in zip(slots.tolist(), within.tolist(), strict=True):
                lists[slot] = values[offsets[row] : offsets[row + 1]].copy()  # to free the chunk
                if (length := len(lists[slot])) > (limit := min(width, self._longest)):
                    raise too_long(self._name, request.rows[slot], length, limit)
        return pad(lists, width, self._table.kinds[self._name].value)
