"""The datasets that `Records` takes, behind one small interface that reads them by position.

`by_position` chooses among three kinds: a dataset of the user's own, one of our sources, and a
dict whose columns are any of the three.
"""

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
from jaxbatch._reading.snapshot import snapshot
from jaxbatch._reading.source import Request, Source
from jaxbatch._running.turns import in_turns, turn
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.lazy_array import may_have_chunks
from jaxbatch._sources.mapped import as_mapped
from jaxbatch._sources.mistakes import check_rows_pair_up
from jaxbatch._sources.recognise import is_backed_sparse, is_sliceable, is_sparse

_CONTAINERS = list, tuple, range, np.ndarray


class MapStyle(abc.ABC):
    """Records that are read by their positions."""

    sources: tuple[Source, ...] = ()
    """Our own sources, if the records come from any."""
    has_user_dataset = False
    """Whether some of a record comes from the user's own code, and not from a list or a file."""
    may_reuse_memory = False
    """Whether `read_one` may give memory that the next call fills again."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read_together(self, request: Request) -> Any:
        """Return the records of all the rows, or `None` if they come only one at a time."""

    def read_one(self, index: Any, request: Request, slot: int) -> Any:
        """Return the record at `index`, which is the row in one slot of the request."""
        return self.read_together(request.only([slot]))[0]

    def __getitem__(self, index: Any) -> Any:
        return self.read_one(index, Request(as_objects([index]), x64=dtypes.x64_enabled()), 0)


def by_position(dataset: Any) -> MapStyle:
    """Return the way to read a map-style dataset, in which item `i` is the `i`th record."""
    if is_instance(dataset, "pandas", "DataFrame"):
        return _Columns(dict(dataset.items()))
    if is_instance(dataset, "pandas", "Series"):
        return UsersDataset(_Series(dataset))
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        return _Columns(dataset)
    if _is_read_as_source(dataset):
        return _SourceRows(as_source(dataset, "dataset"))
    return UsersDataset(dataset)


def require_map_style(dataset: Any) -> None:
    """Raise unless `by_position` can read the dataset."""
    if is_backed_sparse(dataset) or is_instance(dataset, "pyarrow", "Table", "RecordBatch"):
        as_source(dataset, "dataset")  # It raises, with the advice for these.
    is_iterable = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    has_length = hasattr(dataset, "__len__") or _is_chunked_array(dataset)
    if is_iterable or not has_length or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            "dataset must be map-style, with __len__ and __getitem__; got "
            f"{type(dataset).__name__}. An iterable dataset cannot be shuffled or resumed: read it "
            "into a list or an array."
        )


class UsersDataset(MapStyle):
    """Anything with `__len__` and `__getitem__`, such as a list or a dataset of PyTorch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.has_user_dataset = type(dataset) not in (*_CONTAINERS, _Series)
        self.may_reuse_memory = self.has_user_dataset

    def __len__(self) -> int:
        with turn(self._dataset):
            return len(self._dataset)

    def read_together(self, request: Request) -> Any:
        if type(self._dataset) in _CONTAINERS:  # They run none of the user's code.
            return list(map(self._dataset.__getitem__, request.rows.tolist()))
        if not _reads_batches(self._dataset):
            return None
        with turn(self._dataset):
            return snapshot(self._dataset.__getitems__(request.rows.tolist()))

    def read_one(self, index: Any, request: Request, slot: int) -> Any:
        return self._dataset[index]

    def read_each(self, rows: list[Any]) -> list[Any]:
        """Return the records of the rows one by one, in memory of their own."""
        dataset = self._dataset
        if self.may_reuse_memory:
            return in_turns(dataset, lambda row: snapshot(dataset[row]), rows)
        return in_turns(dataset, dataset.__getitem__, rows)


class _Series:
    """A column of pandas, whose own indexing would go by its labels."""

    def __init__(self, series: Any) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, index: Any) -> Any:
        value = self._series.iloc[index]
        if is_instance(value, "pandas.api.typing", "NAType"):
            return None
        return value


class _SourceRows(MapStyle):
    """The rows of one of our sources. It gets the whole request, and so can use the cache."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.sources = (source,)
        self.has_user_dataset = source.spec.runs_user_code and not source.spec.is_typed

    def __len__(self) -> int:
        return len(self._source)

    def read_together(self, request: Request) -> list[Any]:
        source = self._source
        indices = request.rows.tolist()
        if not indices:
            return []
        rows = np.asarray(indices)
        # A sampler of PyTorch may give any index at all, such as a list or a negative number.
        are_row_numbers = rows.ndim == 1 and 0 <= rows.min() <= rows.max() < len(source)
        if not are_row_numbers or source.spec.place == "device":
            return [source[index] for index in indices]
        keys = _keys_for("", request.keys) if source.spec.needs_keys else None
        own = request._replace(rows=rows, keys=keys, lengths={}, stays_on_host=False)
        return source.examples(own)


class _Columns(MapStyle):
    """A dict of columns, whose records are dicts. A `Masked` of two columns gives `Masked` ones."""

    def __init__(self, columns: Mapping[Any, Any] | Masked) -> None:
        self._is_masked = isinstance(columns, Masked)
        named = columns._asdict() if isinstance(columns, Masked) else columns
        self._columns = {name: _as_column(column, name) for name, column in named.items()}

        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of dataset must have one length, got {lengths}.")
        direct_sources = {}
        for name, column in self._columns.items():
            self.sources += column.sources
            self.has_user_dataset |= column.has_user_dataset
            if isinstance(column, _SourceRows):
                direct_sources[f"dataset[{name!r}]"] = column.sources[0]
        check_rows_pair_up(direct_sources)

    def __len__(self) -> int:
        return min(map(len, self._columns.values()), default=0)

    def read_together(self, request: Request) -> list[Any]:
        columns = []
        for name, column in self._columns.items():
            keys = _keys_for(name, request.keys) if name in self._needing_keys else None
            values = column.read_together(request._replace(keys=keys))
            if values is None:
                assert isinstance(column, UsersDataset)
                values = column.read_each(request.rows.tolist())
            columns.append(values)
        rows = zip(*columns, strict=True)
        if self._is_masked:
            return list(map(Masked._make, rows))
        return [dict(zip(self._columns, row, strict=True)) for row in rows]

    @functools.cached_property
    def _needing_keys(self) -> set[Any]:
        """The names of the columns that have a `map` inside them."""
        names = set()
        for name, column in self._columns.items():
            if any(source.spec.needs_keys for source in column.sources):
                names.add(name)
        return names


def _as_column(column: Any, name: Any) -> MapStyle:
    if isinstance(column, str | bytes):
        raise TypeError(f"dataset[{name!r}] must be a column, got {column!r:.60}.")
    require_map_style(column)
    if isinstance(column, Masked):
        return _Columns(column)
    return by_position(column)


def _keys_for(name: Any, keys: np.ndarray | None) -> np.ndarray | None:
    """Return the keys for a `Records` inside another, so that no two `map`s draw the same."""
    if keys is None:
        return None
    rng = Rng((keys[:, 0], keys[:, 1])).fold(zlib.crc32(str(name).encode()))
    return np.stack(bits(rng), axis=-1)


def _is_read_as_source(dataset: Any) -> bool:
    """Return whether it is a source, or an array that a source reads better than indexing does."""
    if isinstance(dataset, np.ndarray) and as_mapped(dataset) is not None:
        return True
    if is_sparse(dataset) or is_instance(dataset, "pyarrow", "Array", "ChunkedArray"):
        return True
    return isinstance(dataset, Source) or _is_chunked_array(dataset)


def _is_chunked_array(dataset: Any) -> bool:
    return may_have_chunks(dataset) and is_sliceable(dataset)


def _reads_batches(dataset: Any) -> bool:
    """Return whether it has a `__getitems__` that does more than loop over its records."""
    if is_instance(dataset, "torch.utils.data", "Subset") and type(dataset).__name__ == "Subset":
        return _reads_batches(dataset.dataset)  # Its own loop would keep other threads waiting.
    return callable(getattr(dataset, "__getitems__", None))
