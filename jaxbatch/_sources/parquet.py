"""Parquet's columns as sources. A row group is a chunk, fetched once for all the columns in use."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.extras import require
from jaxbatch._files.file import BadFile, File, FileFault, Unbuffered
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.padding import pad
from jaxbatch._reading.source import LeafError, Request, naming
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._sources.arrow import (
    OBJECTS,
    Decoded,
    Kind,
    decode,
    is_void,
    objects_at,
    pyarrow,
)
from jaxbatch._sources.chunked import Chunked
from jaxbatch._sources.columns import ragged_column, too_long
from jaxbatch._sources.ragged import Ragged

_LARGEST_ARRAY = 2**30  # bytes; Arrow's strings end at twice that


class TableFile(NamedTuple):
    file: File
    metadata: Any = None
    partition: Any = None
    """The values that its folders' names give, as Arrow scalars by column."""

    @property
    def name(self) -> str:
        return self.file.name

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        library, file = require("pyarrow.parquet", "load_parquet", "parquet"), self.file
        try:
            with (
                Unbuffered(file, is_checked=False)
                if file.is_remote
                else pyarrow().OSFile(file.path)
            ) as source:
                yield library.ParquetFile(source, metadata=self.metadata, pre_buffer=file.is_remote)
        except FileFault:
            raise
        except (pyarrow().ArrowException, OSError) as error:
            file.check()
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise BadFile(
                f"{file.name} is truncated, damaged or not Parquet ({error}). Copy it again."
            ) from error
        file.check()

    def row_group(self, number: int, names: list[str]) -> Any:
        """A table of some columns. If they are very large, each is in several arrays."""
        group = self.metadata.row_group(number)
        with self.opened() as opened:
            if group.total_byte_size <= _LARGEST_ARRAY or not names:
                return opened.read_row_group(number, names, use_threads=False)
            rows = max(1, group.num_rows * _LARGEST_ARRAY // (4 * group.total_byte_size))
            batches = opened.iter_batches(rows, [number], names, use_threads=False)
            return pyarrow().Table.from_batches(list(batches))


class Table:
    """The row groups of some files, end to end."""

    def __init__(
        self,
        files: Sequence[TableFile],
        types: dict[str, Any],
        kinds: dict[str, Kind],
        masked: Sequence[str],
    ) -> None:
        self._types, self.kinds, self._masked = types, kinds, masked
        self.listing = files[0].file.listing
        self.groups = [
            (file, number)
            for file in files
            for number in range(file.metadata.num_row_groups)
            if file.metadata.row_group(number).num_rows
        ]
        self.edges = offsets_of([file.metadata.row_group(i).num_rows for file, i in self.groups])

    def load(self, chunk: int, names: Collection[str]) -> "RowGroup":
        (file, number), (first, stop) = self.groups[chunk], self.edges[chunk : chunk + 2].tolist()
        fetched = file.row_group(number, [name for name in names if name not in file.partition])
        columns: dict[str, Decoded | LeafError] = {}
        for name in names:
            if name in file.partition:
                array = pyarrow().repeat(file.partition[name], stop - first)
            else:
                array = fetched[name]
                if is_void(array.type):
                    array = pyarrow().chunked_array([array.to_pylist()], self._types[name])
                if array.num_chunks == 1:
                    array = array.chunk(0)
                elif self.kinds[name].value != OBJECTS:  # strings may be too many for one array
                    array = array.combine_chunks()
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
        chunks = chunks._replace(columns=frozenset([(self._table, self._name)]))
        return Spec(row, "storage", chunks, listing=self._table.listing)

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
        return Spec(
            plain.row.padded(longest), "storage", plain.chunks, {"": longest}, listing=plain.listing
        )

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
