"""Whatever holds records, read by position."""

import abc
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import as_objects
from jaxbatch._core.extras import is_instance
from jaxbatch._core.masked import Masked
from jaxbatch._core.rng import Rng, bits
from jaxbatch._reading.fetched import RecordSource
from jaxbatch._reading.snapshot import snapshot
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import check_side_by_side
from jaxbatch._running.turns import in_turns, turn
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.libraries import may_have_chunks
from jaxbatch._sources.mapped import as_mapped
from jaxbatch._sources.recognise import is_sliceable
from jaxbatch._sources.sparse import is_backed_sparse, is_sparse


def by_position(dataset: Any) -> Any:
    """`dataset`, or something over it whose item `i` is its `i`th record."""
    if is_instance(dataset, "pandas", "DataFrame"):
        return _Columns(dict(dataset.items()))
    if is_instance(dataset, "pandas", "Series"):
        return _Series(dataset)
    if isinstance(dataset, Mapping) and dataset and all(isinstance(k, str) for k in dataset):
        return _Columns(dataset)
    is_mapped = isinstance(dataset, np.ndarray) and as_mapped(dataset) is not None
    is_column = is_sparse(dataset) or is_instance(dataset, "pyarrow", "Array", "ChunkedArray")
    if isinstance(dataset, Source) or is_mapped or is_column or _is_chunked_array(dataset):
        return _SourceRecords(as_source(dataset, "dataset"))
    return dataset


def read_together(records: Any, request: Request) -> Any:
    """Several records in one call, or `NotImplemented` if they come only one at a time."""
    if isinstance(records, OwnRecords):
        return records.read(request)
    if not _is_batched(records):
        return NotImplemented
    with turn(records):
        return snapshot(records.__getitems__(request.rows.tolist()))


def runs_user_code(records: Any) -> bool:
    if isinstance(records, _Columns):
        return any(map(runs_user_code, records.columns.values()))
    if isinstance(records, _SourceRecords):
        return isinstance(records.source, RecordSource) and not records.source.spec.is_verbatim
    return type(records) not in (list, tuple, range, np.ndarray, _Series)


def count(records: Any) -> int:
    if isinstance(records, OwnRecords):
        return len(records)
    with turn(records):
        return len(records)


def _is_batched(dataset: Any) -> bool:
    """PyTorch's `Subset` may only loop over its records, and would keep the turn all the while."""
    if is_instance(dataset, "torch.utils.data", "Subset") and type(dataset).__name__ == "Subset":
        return _is_batched(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def require_map_style(dataset: Any) -> None:
    if is_backed_sparse(dataset) or is_instance(dataset, "pyarrow", "Table", "RecordBatch"):
        as_source(dataset, "dataset")  # raises, with the advice for these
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


class OwnRecords(abc.ABC):
    """Records that we read ourselves, and can therefore pass the whole request to."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, request: Request) -> list[Any]: ...

    @abc.abstractmethod
    def sources(self) -> list[Source]: ...

    def __getitem__(self, index: Any) -> Any:
        return self.read(Request(as_objects([index]), x64=dtypes.x64_enabled()))[0]


class _SourceRecords(OwnRecords):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def sources(self) -> list[Source]:
        return [self.source]

    def read(self, request: Request) -> list[Any]:
        rows = np.asarray(indices := request.rows.tolist())  # PyTorch's samplers give any index
        is_plain = rows.ndim == 1 and 0 <= rows.min() <= rows.max() < len(self)
        if not is_plain or self.source.spec.place == "device":
            return [self.source[index] for index in indices]
        keys = _folded(request.keys, "") if self.source.spec.random else None
        return self.source.examples(request._replace(rows=rows, keys=keys, lengths={}, stays=False))


class _Columns(OwnRecords):
    def __init__(self, columns: Mapping[Any, Any] | Masked) -> None:
        self.columns, self._is_masked = {}, isinstance(columns, Masked)
        for name, column in (columns._asdict() if isinstance(columns, Masked) else columns).items():
            if isinstance(column, str | bytes):
                raise TypeError(f"dataset[{name!r}] must be a column, got {column!r:.60}.")
            require_map_style(column)
            self.columns[name] = (
                _Columns(column) if isinstance(column, Masked) else by_position(column)
            )
        lengths = {name: count(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of dataset must have one length, got {lengths}.")
        own = {name: x for name, x in self.columns.items() if isinstance(x, _SourceRecords)}
        check_side_by_side({f"dataset[{name!r}]": x.source.spec for name, x in own.items()})

    @functools.cached_property
    def _drawing(self) -> set[Any]:
        """The columns with a `map` inside them, which alone need keys."""
        own = {name: x for name, x in self.columns.items() if isinstance(x, OwnRecords)}
        return {name for name, x in own.items() if any(s.spec.random for s in x.sources())}

    def __len__(self) -> int:
        return min(map(count, self.columns.values()), default=0)

    def sources(self) -> list[Source]:
        return [s for x in self.columns.values() if isinstance(x, OwnRecords) for s in x.sources()]

    def read(self, request: Request) -> list[Any]:
        columns = []
        for name, column in self.columns.items():
            keys = _folded(request.keys, name) if name in self._drawing else None
            columns.append(_read_column(column, request._replace(keys=keys)))
        rows = zip(*columns, strict=True)
        if self._is_masked:
            return list(map(Masked._make, rows))
        return [dict(zip(self.columns, row, strict=True)) for row in rows]


def _folded(keys: np.ndarray | None, name: Any) -> np.ndarray | None:
    """Keys for the `Records` inside a column, so that no two `map`s draw the same."""
    if keys is None:
        return None
    return np.stack(bits(Rng((keys[:, 0], keys[:, 1])).fold(zlib.crc32(str(name).encode()))), -1)


def _read_column(column: Any, request: Request) -> list[Any]:
    values = read_together(column, request)
    if values is not NotImplemented:
        return values
    if not runs_user_code(column):
        return in_turns(column, column.__getitem__, request.rows.tolist())
    return in_turns(column, lambda row: snapshot(column[row]), request.rows.tolist())
