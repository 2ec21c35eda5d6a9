"""The columns of Parquet files. A row group is a chunk, and is fetched once for all columns in use.

`datasets/_parquet.py` finds the files and their types, and makes a `Column` for each leaf.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.extras import require
from jaxbatch._files.file import BadFile, File, FileFault, Unbuffered
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.padding import pad_sequences
from jaxbatch._reading.source import LeafError, Request, naming
from jaxbatch._reading.spec import OBJECTS, Chunking, RowType, Spec
from jaxbatch._sources.arrow import (
    Decoded,
    Kind,
    decode,
    is_void,
    objects_at,
    pyarrow,
    too_long_error,
)
from jaxbatch._sources.chunked import Chunked, load_in_groups
from jaxbatch._sources.ragged import Ragged, with_fixed_width

_LARGEST_ARRAY_BYTES = 2**30  # An array of Arrow's strings can hold only twice that.


class TableFile(NamedTuple):
    """One Parquet file."""

    file: File
    metadata: Any = None
    partition: Any = None
    """The columns that folders such as `year=2024` give, as Arrow scalars by name."""

    @property
    def name(self) -> str:
        return self.file.name

    @contextlib.contextmanager
    def opened(self, place: str = "its footer") -> Iterator[Any]:
        """Give a `pyarrow.parquet.ParquetFile`. Errors name the file, and the `place` in it."""
        parquet = require("pyarrow.parquet", "load_parquet", "parquet")
        file = self.file
        try:
            with self._stream() as stream:
                yield parquet.ParquetFile(
                    stream,
                    metadata=self.metadata,
                    pre_buffer=file.is_remote,
                    page_checksum_verification=True,
                )
        except FileFault:
            raise
        except (pyarrow().ArrowException, OSError) as error:
            file.check()
            # Arrow reports damage as a plain OSError with no number. Any other is the system's.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise BadFile(
                f"{file.name} is truncated, damaged or not Parquet, in {place} ({error}). Copy it "
                "again."
            ) from error
        file.check()

    def row_group(self, number: int, names: list[str]) -> Any:
        """Return some columns as an Arrow table. A very large column comes in several arrays."""
        group = self.metadata.row_group(number)
        with self.opened(f"row group {number}") as opened:
            if group.total_byte_size <= _LARGEST_ARRAY_BYTES or not names:
                return opened.read_row_group(number, names, use_threads=False)
            rows = max(1, group.num_rows * _LARGEST_ARRAY_BYTES // (4 * group.total_byte_size))
            batches = opened.iter_batches(rows, [number], names, use_threads=False)
            return pyarrow().Table.from_batches(list(batches))

    def _stream(self) -> Any:
        if self.file.is_remote:
            return Unbuffered(self.file, is_checked=False)
        return pyarrow().OSFile(self.file.path)


class RowGroup:
    """Some decoded columns. A fault in one is raised when it is read, to name the right leaf."""

    def __init__(self, columns: dict[str, Decoded | LeafError]) -> None:
        self._columns = columns
        self.nbytes = sum(x.nbytes for x in columns.values() if isinstance(x, Decoded))

    def __getitem__(self, name: str) -> Decoded:
        column = self._columns[name]
        if isinstance(column, LeafError):
            raise column
        return column


class Table:
    """The row groups of some files, end to end. All its columns share it."""

    def __init__(
        self,
        files: Sequence[TableFile],
        types: dict[str, Any],
        kinds: dict[str, Kind],
        nullable: Collection[str],
    ) -> None:
        self.kinds = kinds
        self.listing = files[0].file.listing
        self._types = types
        self._nullable = nullable
        self.groups: list[tuple[TableFile, int]] = []
        """The file of each row group that has rows, and its number there."""
        sizes = []
        for file in files:
            for number in range(file.metadata.num_row_groups):
                size = file.metadata.row_group(number).num_rows
                if size:
                    self.groups.append((file, number))
                    sizes.append(size)
        self.edges = offsets_of(sizes)

    def load(self, chunk: int, names: Collection[str]) -> RowGroup:
        """Fetch and decode some columns of a row group."""
        file, number = self.groups[chunk]
        first_row, stop = self.edges[chunk : chunk + 2].tolist()
        fetched = file.row_group(number, [name for name in names if name not in file.partition])
        columns: dict[str, Decoded | LeafError] = {}
        for name in names:
            try:
                if name in file.partition:
                    array = pyarrow().repeat(file.partition[name], stop - first_row)
                else:
                    array = self._as_one_array(fetched[name], name, file)
                allows_nulls = name in self._nullable
                columns[name] = decode(array, self.kinds[name], name, first_row, allows_nulls)
            except LeafError as error:
                columns[name] = error
        return RowGroup(columns)

    def _as_one_array(self, column: Any, name: str, file: TableFile) -> Any:
        """Return a column in the type that it has in all the files together."""
        common = self._types[name]
        try:
            if is_void(column.type):  # Arrow cannot cast this to every type.
                column = pyarrow().chunked_array([column.to_pylist()], common)
            elif column.type != common:
                column = column.cast(common)
        except pyarrow().ArrowException as error:
            raise LeafError(
                f"has a value in column {name!r} of {file.name} that does not fit the {common} of "
                f"the other files ({error}). Write the files with one schema."
            ) from error
        if column.num_chunks == 1:
            return column.chunk(0)
        if self.kinds[name].value == OBJECTS:
            return column  # Strings may be too many for one array.
        return column.combine_chunks()


class Column(Chunked):
    """One column of a table.

    Args:
        table: The table.
        name: The column's name.
        sizes: About how many bytes the column has in each row group, once it is decoded.
        part: Whether to give its `"values"`, or which of its rows are `"valid"`.
        edges: For a column of lists, where the items of each row group begin. The rows of this
            source are then those items, end to end.
    """

    def __init__(
        self,
        table: Table,
        name: str,
        sizes: np.ndarray,
        part: Literal["values", "valid"] = "values",
        edges: np.ndarray | None = None,
    ) -> None:
        self._table = table
        self._name = name
        self._sizes = sizes
        self._part = part
        self._edges = table.edges if edges is None else edges

    def __len__(self) -> int:
        return int(self._edges[-1])

    def describe(self) -> Spec:
        if self._part == "valid":
            row = RowType((), np.dtype(bool))
            sizes = np.diff(self._table.edges)
        else:
            row = self._table.kinds[self._name].value
            sizes = self._sizes
        columns = frozenset([(self._table, self._name)])
        chunks = Chunking(self._edges, int(sizes.sum()), int(sizes.max(initial=0)), columns=columns)
        return Spec(row, "storage", chunks, files_checksum=self._table.listing)

    def load(self, chunk: int, cache: LeafCache | None) -> RowGroup:
        return self._table.load(chunk, self._fetched_together(cache))

    def cache_name(self, cache: LeafCache) -> tuple[Table, frozenset[str]]:
        return self._table, self._fetched_together(cache)

    def rows_of(self, decoded: RowGroup, chunk: int, rows: np.ndarray | slice) -> Any:
        values, _, valid = decoded[self._name]
        if self._part == "valid":
            return True if valid is None else valid[rows]
        if isinstance(values, np.ndarray):
            return values[rows]
        return objects_at(values, rows, self._table.kinds[self._name].has_json)

    def _fetched_together(self, cache: LeafCache | None) -> frozenset[str]:
        if cache is not None and self._table in cache.columns:
            return cache.columns[self._table]
        return frozenset([self._name])


class PaddedColumn(Column):
    """A column of lists that are padded to `longest`. It needs no pass to count their lengths."""

    def __init__(self, table: Table, name: str, sizes: np.ndarray, longest: int) -> None:
        super().__init__(table, name, sizes)
        self._longest = longest

    def describe(self) -> Spec:
        spec = super().describe()
        row = spec.row.padded(self._longest)
        return dataclasses.replace(spec, row=row, padded={"": self._longest})

    def read(self, request: Request) -> PyTree:
        width = request.lengths.get("", self._longest)
        limit = min(width, self._longest)
        lists: list[Any] = [None] * len(request.rows)
        for _, group, slots, rows in self._touched_chunks(request):
            values, offsets, _ = group[self._name]
            for slot, row in zip(slots.tolist(), rows.tolist(), strict=True):
                items = values[offsets[row] : offsets[row + 1]]
                if len(items) > limit:
                    raise too_long_error(self._name, request.rows[slot], len(items), limit)
                lists[slot] = items.copy()  # A view would keep the whole chunk in memory.
        return pad_sequences(lists, width, self._table.kinds[self._name].value)

    def as_ragged(self) -> Ragged:
        return ragged_columns(self._table, [self._name], self._longest)[self._name]


def ragged_columns(
    table: Table, names: Sequence[str], longest: int | None = None
) -> dict[str, Ragged]:
    """Return columns of lists as `Ragged`, after one pass over them all to count their lengths."""
    lengths = {name: [np.zeros(0, int)] for name in names}
    load = functools.partial(table.load, names=names)
    with naming("The table"):
        for group in load_in_groups(load, range(len(table.groups))):
            for name in names:
                lengths[name].append(np.diff(np.asarray(group[name].offsets)))

    columns = {}
    for name in names:
        offsets = offsets_of(np.concatenate(lengths.pop(name)))
        edges = offsets[table.edges]
        sizes = np.diff(edges) * table.kinds[name].value.nbytes
        columns[name] = with_fixed_width(Column(table, name, sizes, edges=edges), offsets, longest)
    return columns
