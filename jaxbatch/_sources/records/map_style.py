"""Whatever holds records, read by position."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._core.masked import Masked
from jaxbatch._sources.interface.source import Chunking, Source
from jaxbatch._sources.leaves import as_source, is_sliceable
from jaxbatch._sources.stores.lazy_array import may_have_chunks
from jaxbatch._sources.stores.mapped import as_mapped
from jaxbatch._sources.stores.sparse import is_sparse


def by_position(dataset: Any) -> Any:
    """`dataset`, or something over it whose item `i` is its `i`th record."""
    if is_instance(dataset, "pandas", "DataFrame"):
        return _Columns(dict(dataset.items()))
    if is_instance(dataset, "pandas", "Series"):
        return _Series(dataset)
    if isinstance(dataset, Mapping) and dataset and all(isinstance(k, str) for k in dataset):
        return _Columns(dataset)
    is_mapped = isinstance(dataset, np.ndarray) and as_mapped(dataset) is not None
    if (
        isinstance(dataset, Source)
        or is_mapped
        or _is_chunked_array(dataset)
        or is_sparse(dataset)
        or is_instance(dataset, "pyarrow", "Array", "ChunkedArray")
    ):
        return _SourceRecords(as_source(dataset, "dataset"))
    return dataset


def chunks_of(records: Any) -> Chunking | None:
    if isinstance(records, _Columns):
        chunkings = filter(None, map(chunks_of, records.columns.values()))
        return max(chunkings, key=lambda chunks: chunks.total_bytes, default=None)
    return records.source.spec.chunks if isinstance(records, _SourceRecords) else None


def read_together(records: Any, indices: list[Any]) -> list[Any]:
    batched = getattr(records, "__getitems__", None)
    return batched(indices) if callable(batched) else [records[index] for index in indices]


def require_map_style(dataset: Any) -> None:
    if is_instance(dataset, "pyarrow", "Table", "RecordBatch"):
        as_source(dataset, "dataset")  # it says what to do with them
    iterable_only = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    is_sized = hasattr(dataset, "__len__") or _is_chunked_array(dataset)
    if iterable_only or not (is_sized and hasattr(dataset, "__getitem__")):
        raise TypeError(
            "dataset must be map-style, with __len__ and __getitem__; got "
            f"{type(dataset).__name__}. An iterable dataset cannot be shuffled or resumed: read it "
            "into a list or an array."
        )


def _is_chunked_array(dataset: Any) -> bool:
    return may_have_chunks(dataset) and is_sliceable(dataset)


class _Series:
    def __init__(self, series: Any) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, index: Any) -> Any:
        value = self._series.iloc[index]
        return None if is_instance(value, "pandas.api.typing", "NAType") else value


class _SourceRecords:
    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        rows = np.asarray(indices)
        is_plain = rows.ndim == 1 and self.source.spec.place != "device"
        if self.source.spec.collated or not (
            is_plain and 0 <= rows.min() <= rows.max() < len(self)
        ):
            return [self.source[index] for index in indices]
        return self.source.examples(rows)


class _Columns:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        for name, column in columns.items():
            if isinstance(column, Masked):
                continue
            if isinstance(column, str | bytes):
                raise TypeError(f"dataset[{name!r}] must be a column, got {column!r:.60}.")
            require_map_style(column)
        self.columns = {
            name: _MaskedColumn(x._asdict()) if isinstance(x, Masked) else by_position(x)
            for name, x in columns.items()
        }
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of dataset must have one length, got {lengths}.")

    def __len__(self) -> int:
        return min(map(len, self.columns.values()), default=0)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}

    def __getitems__(self, indices: list[Any]) -> list[dict[str, Any]]:
        columns = [read_together(column, indices) for column in self.columns.values()]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]


class _MaskedColumn(_Columns):
    def __getitem__(self, index: Any) -> Any:
        return Masked(**super().__getitem__(index))

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        return [Masked(**record) for record in super().__getitems__(indices)]
