"""Tables in memory, and the arguments that they share with Parquet."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.extras import is_instance
from jaxbatch._data.subset import subset
from jaxbatch._reading.source import Source
from jaxbatch._sources.arrow import Kind, decode_column, kinds_of, pyarrow
from jaxbatch._sources.columns import column_leaf
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.view import View

Nulls: TypeAlias = Literal["raise"] | Sequence[str]


def from_arrow(
    table: Any,
    columns: Sequence[str] | None = None,
    *,
    longest: Mapping[str, int] | None = None,
    nulls: Nulls = "raise",
) -> dict[str, Any]:
    """The columns of a table as a dataset, without a copy where Arrow allows.

    Numbers are array leaves, a fixed-size list adds an axis, and a list of numbers is a `Ragged`.
    Strings, bytes, structs and all else are columns for `Records`. It needs the `parquet` extra.

    Args:
        table: An Arrow table, a polars or pandas frame, or a Hugging Face dataset as it stands
            after `select`, `shuffle` or `filter`. A frame's index is left out. A dataset with a
            transform is refused: wrap that in `Records`.
        columns: The names to take; all of them by default.
        longest: By name, the length to pad lists to; each column's longest by default.
        nulls: The columns that may have nulls, which come as `Masked`. Elsewhere one is an error.
            In a pandas column that is named here, a NaN is a null. Under its mask, a null is 0,
            or an empty string or list.

    Examples:
        >>> import pyarrow
        >>> table = pyarrow.table({"age": [30, None], "ids": [[1, 2], [3]]})
        >>> batch = jb.take(jb.datasets.from_arrow(table, nulls=["age"]), [1, 0])
        >>> batch["age"].mask.tolist(), batch["ids"].data.tolist()
        ([False, True], [[3, 0], [1, 2]])
    """
    arrow = _as_arrow(table, columns, nulls)
    names = chosen_columns(columns, arrow.column_names)
    kinds = kinds_of({name: arrow[name].type for name in names}, arrow.schema.metadata)
    longest, masked = checked_options(kinds, longest, nulls)
    leaves = {}
    for name, kind in kinds.items():
        make_leaf = functools.partial(
            column_leaf,
            name=name,
            longest=longest.get(name),
            allows_nulls=name in masked,
            kind=kind,
        )
        if is_instance(table, "datasets", "Dataset"):
            leaves[name] = _hosted_leaf(table, name, kind, make_leaf, name in longest)
        else:
            leaves[name] = make_leaf(arrow[name])
    return leaves


def chosen_columns(columns: Sequence[str] | None, available: Sequence[str]) -> list[str]:
    """Return the argument `columns`, checked."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names. Pass columns=[{columns!r}].")
    names = list(available if columns is None else columns)
    counts = collections.Counter(available)
    for name in names:
        if not counts[name]:
            raise ValueError(f"There is no column {name!r}. The columns are {list(available)}.")
        if counts[name] > 1:
            raise ValueError(f"The table has two columns named {name!r}. Rename one.")
    return list(dict.fromkeys(names))


def checked_options(
    kinds: Mapping[str, Kind], longest: Any, nulls: Any
) -> tuple[dict[str, int], list[str]]:
    """Return the arguments `longest` and `nulls`, checked."""
    if isinstance(nulls, str) and nulls != "raise":
        raise ValueError(
            f'nulls must be "raise" or a list of columns, such as ["age"]; got {nulls!r}.'
        )
    if not isinstance(longest or {}, Mapping):
        raise TypeError(f'longest must name its columns, as in {{"ids": 512}}; got {longest!r}.')
    masked = [] if isinstance(nulls, str) else chosen_columns(nulls, list(kinds))
    lists = [name for name, kind in kinds.items() if kind.is_list]
    lengths = {}
    for name, length in (longest or {}).items():
        if name not in lists:
            raise ValueError(
                f"longest names {name!r}, but the columns of lists of numbers are {lists}."
            )
        lengths[name] = checks.integer("longest", length, 0)
    return lengths, masked


def _as_arrow(table: Any, columns: Sequence[str] | None, nulls: Nulls) -> Any:
    library = pyarrow()
    if is_instance(table, "datasets", "Dataset"):
        if table.format["type"] == "custom":
            raise ValueError(
                "The dataset has a transform, which from_arrow cannot apply. Pass "
                "jaxbatch.Records(dataset) for the transformed values, or "
                "dataset.with_format(None) for the stored ones."
            )
        return table.data.table
    if is_instance(table, "pandas", "DataFrame"):
        names = set(chosen_columns(columns, list(map(str, table.columns))))
        masked = [] if isinstance(nulls, str) else nulls
        arrays = {}
        for label, series in table.items():
            if str(label) in names:
                arrays[str(label)] = _from_pandas(series, nan_is_null=str(label) in masked)
        return library.table(arrays)
    if is_instance(table, "polars", "DataFrame"):
        return table.select(chosen_columns(columns, table.columns)).to_arrow()
    if hasattr(table, "__arrow_c_stream__"):
        return library.table(table)
    fix = " Pass one split, such as table['train']." if isinstance(table, Mapping) else ""
    raise TypeError(
        "table must be an Arrow table, a polars or pandas frame, or a Hugging Face dataset; got a "
        f"{type(table).__name__}.{fix}"
    )


def _from_pandas(series: Any, *, nan_is_null: bool) -> Any:
    """pandas marks a blank among plain floats with NaN, which is otherwise a value here."""
    library = pyarrow()
    name = f"Column {series.name!r}"
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
        return library.array(series.to_numpy(), from_pandas=nan_is_null)
    try:
        array = library.array(series)
    except OverflowError:  # Arrow takes Python's integers for int64.
        return _as_unsigned(series, name)
    except library.ArrowInvalid as error:
        raise ValueError(
            f"{name} has values that no one type holds exactly, as a large integer beside a float "
            f"({error}). Give them one type, or leave it out with columns=."
        ) from None
    if series.dtype == object:  # Arrow makes floats of Python's integers beside floats.
        flat = array
        while library.types.is_list(flat.type):
            flat = flat.flatten()
        if library.types.is_floating(flat.type):
            dtypes.check_integers(series.tolist(), flat.to_numpy(zero_copy_only=False), name, None)
    return array


def _as_unsigned(series: Any, name: str) -> Any:
    library = pyarrow()
    item = library.infer_type(series.to_numpy(), from_pandas=True)
    unsigned = library.uint64()
    while library.types.is_list(item):
        item = item.value_type
        unsigned = library.list_(unsigned)
    if library.types.is_integer(item):
        with contextlib.suppress(OverflowError):
            return library.array(series, unsigned)
    raise ValueError(f"{name} holds integers that fit neither int64 nor uint64. Give them as text.")


def _hosted_leaf(
    dataset: Any, name: str, kind: Kind, make_leaf: Callable[..., Any], has_longest: bool
) -> Any:
    """A Hugging Face dataset is a table, mostly in a file, and the numbers of the rows in use."""
    column = dataset.data.table[name]
    join = functools.partial(_Hosted.of, dataset, name, kind)
    if dataset._indices is None:
        return make_leaf(column, join=join)
    rows = dataset._indices.column(0).to_numpy().astype(np.int64)
    if column.null_count or has_longest:  # The rows that are not in use must raise no error.
        return make_leaf(column.take(rows))
    return subset(make_leaf(column, join=join), rows)


class _Hosted(View):
    """A column of a Hugging Face dataset, which pickles as the path of its files."""

    _origin: tuple[Any, str, Kind] | None = None

    @classmethod
    def of(cls, dataset: Any, name: str, kind: Kind, chunks: list[Source] | None = None) -> Self:
        if chunks is None:
            chunks, _, _ = decode_column(dataset.data.table[name], name, True, kind)
        column = cls(chunks)
        column._origin = (dataset, name, kind)
        return column

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin:
            return self.of, self._origin
        return Composite.__reduce__(self)
