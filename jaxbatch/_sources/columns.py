"""The leaves for columns of Arrow and polars, and `as_source`, which takes any leaf at all.

Such a column may become a `View` or a `Ragged`, which are themselves built on `recognise.py`.
"""

from collections.abc import Callable
from typing import Any

from jaxbatch._core.arrays import offsets_of
from jaxbatch._core.masked import Masked
from jaxbatch._reading.source import Source
from jaxbatch._sources.arrow import Kind, decode_column, is_column, too_long_error
from jaxbatch._sources.ragged import with_fixed_width
from jaxbatch._sources.recognise import array_source, as_leaf
from jaxbatch._sources.view import end_to_end


def as_source(leaf: Any, name: str = "data") -> Source:
    """Return the source for one leaf of a dataset, or raise an error that says why it has none."""
    if is_column(leaf):
        leaf = column_leaf(leaf, name, longest=None)
    return array_source(leaf, name)


def column_leaf(
    column: Any,
    name: str,
    longest: int | None,
    allows_nulls: bool = False,
    join: Callable[[list[Source]], Source] = end_to_end,
    kind: Kind | None = None,
) -> Any:
    """Return a column as a leaf of a dataset. `join` makes one source of those of its chunks."""
    chunks, lengths, valid = decode_column(column, name, allows_nulls, kind)
    leaf = as_leaf(join(chunks))
    if lengths is not None:
        if longest is not None and lengths.max(initial=0) > longest:
            error = too_long_error(name, lengths.argmax(), lengths.max(), longest)
            raise ValueError(f"The table {error}")
        leaf = with_fixed_width(leaf, offsets_of(lengths), longest)
    if valid is not None:
        return Masked(leaf, valid)
    return leaf
