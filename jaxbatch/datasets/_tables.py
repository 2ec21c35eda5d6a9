"""Tables in memory, and the arguments that they share with Parquet."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.extras import is_instance
from jaxbatch._data.subset import subset
from jaxbatch._reading.source import Source
from jaxbatch._sources.arrow import Kind, decode_column, kind_of, pyarrow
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

    Examples:
        >>> import pyarrow
        >>> table = pyarrow.table({"age": [30, None], "ids": [[1, 2], [3]]})
        >>> batch = jb.take(jb.datasets.from_arrow(table, nulls=["age"]), [1, 0])
        >>> batch["age"].mask.tolist(), batch["ids"].data.tolist()
        ([False, True], [[3, 0], [1, 2]])
    """
    arrow = _as_arrow(table, columns)
    names = chosen_columns(columns, arrow.column_names)
    kinds = {name: kind_of(arrow.schema.field(name).type) for name in names}
    longest, masked = checked_options(kinds, longest, nulls)
    if not is_instance(table, "datasets", "Dataset"):
        return {x: column_leaf(arrow[x], x, longest.get(x), x in masked) for x in names}

    # A Hugging Face dataset is a table, mostly in a file, and the numbers of the rows in use.
    if table.format["type"] == "custom":
        raise ValueError(
            "The dataset has a transform, which from_arrow cannot apply. Pass "
            "jaxbatch.Records(dataset) for the transformed values, or dataset.with_format(None) "
            "for the stored ones."
        )
    rows = None if table._indices is None else table._indices.column(0).to_numpy()
    leaves = {}
    for name in names:
        column, limit, is_masked = arrow[name], longest.get(name), name in masked
        if rows is not None and (column.null_count or limit):  # rows not in use may be at fault
            leaves[name] = column_leaf(column.take(rows), name, limit, is_masked)
            continue
        join = functools.partial(_Hosted.of, table, name)
        leaf = column_leaf(column, name, limit, is_masked, join)
        leaves[name] = leaf if rows is None else subset(leaf, rows.astype(np.int64))
    return leaves


def chosen_columns(columns: Sequence[str] | None, available: Sequence[str]) -> list[str]:
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names. Pass columns=[{columns!r}].")
    names = list(available if columns is None else columns)
    if missing := [name for name in names if name not in available]:
        raise ValueError(f"There is no column {missing[0]!r}. The columns are {list(available)}.")
    if twice := [name for name in names if available.count(name) > 1]:
        raise ValueError(f"The table has two columns named {twice[0]!r}. Rename one.")
    return list(dict.fromkeys(names))


def checked_options(
    kinds: Mapping[str, Kind], longest: Any, nulls: Any
) -> tuple[dict[str, int], list[str]]:
    if isinstance(nulls, str) and nulls != "raise":
        raise ValueError(
            f'nulls must be "raise" or a list of columns, such as ["age"]; got {nulls!r}.'
        )
    if not isinstance(longest or {}, Mapping):
        raise TypeError(f'longest must name its columns, as in {{"ids": 512}}; got {longest!r}.')
    masked = [] if isinstance(nulls, str) else chosen_columns(nulls, list(kinds))
    lists = [name for name, kind in kinds.items() if kind.is_list]
    if wrong := [name for name in longest or {} if name not in lists]:
        raise ValueError(
            f"longest names {wrong[0]!r}, but the columns of lists of numbers are {lists}."
        )
    return {name: checks.integer("longest", n, 0) for name, n in (longest or {}).items()}, masked


def _as_arrow(table: Any, columns: Sequence[str] | None) -> Any:
    library = pyarrow()
    if is_instance(table, "datasets", "Dataset"):
        return table.data.table
    if is_instance(table, "pandas", "DataFrame"):
        # Column by column, since a float's NaN is a value here and not a null.
        names = chosen_columns(columns, list(map(str, table.columns)))
        arrays = {}
        for series in (x for label, x in table.items() if str(label) in names):
            is_float = isinstance(series.dtype, np.dtype) and series.dtype.kind == "f"
            arrays[str(series.name)] = array = (
                series.to_numpy() if is_float else library.array(series)
            )
            if series.dtype == object:  # Arrow makes floats of Python's integers beside floats
                while library.types.is_list(array.type):
                    array = array.flatten()
                if library.types.is_floating(array.type):
                    floats = array.to_numpy(zero_copy_only=False)
                    dtypes.check_integers(series.tolist(), floats, f"Column {series.name!r}", None)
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


class _Hosted(View):
    """A column of a Hugging Face dataset, which pickles as the path of its files."""

    _origin: tuple[Any, str] | None = None

    @classmethod
    def of(cls, dataset: Any, name: str, chunks: list[Source] | None = None) -> "_Hosted":
        column = cls(chunks or decode_column(dataset.data.table[name], name, allows_nulls=True)[0])
        column._origin = dataset, name
        return column

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.of, self._origin) if self._origin else Composite.__reduce__(self)
