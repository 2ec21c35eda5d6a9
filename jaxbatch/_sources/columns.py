"""The leaf for a column of Arrow or polars, which may be a store, a view or a `Ragged`."""

from collections.abc import Callable
from typing import Any

from jaxbatch._core.arrays import offsets_of
from jaxbatch._core.masked import Masked
from jaxbatch._reading.source import LeafError, Source
from jaxbatch._sources.arrow import decode_column, is_column
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.recognise import as_store
from jaxbatch._sources.view import end_to_end


def as_source(leaf: Any, name: str = "data") -> Source:
    """Wrap one leaf of a dataset, or say why it cannot be one."""
    return as_store(column_leaf(leaf, name, None) if is_column(leaf) else leaf, name)


def column_leaf(
    column: Any,
    name: str,
    longest: int | None,
    masked: bool = False,
    join: Callable[[list[Source]], Source] = end_to_end,
) -> Any:
    """`join` makes one source of those of the column's chunks."""
    chunks, lengths, valid = decode_column(column, name, masked)
    leaf = join(chunks).as_leaf()
    if lengths is not None:
        if longest is not None and lengths.max(initial=0) > longest:
            raise ValueError(
                f"The table {too_long(name, lengths.argmax(), lengths.max(), longest)}"
            )
        leaf = ragged_column(leaf, offsets_of(lengths), longest)
    return Masked(leaf, valid) if masked else leaf


def ragged_column(values: Any, offsets: Any, longest: int | None) -> Ragged:
    """A reader's `longest` is the width of the column, in all that is cut from it too."""
    ragged = Ragged(values, offsets, longest=longest)
    ragged._keeps_longest = longest is not None
    return ragged


def too_long(name: str, row: Any, length: Any, limit: int) -> LeafError:
    return LeafError(
        f"has a list of {length} in row {row} of column {name!r}, more than the {limit} that it is "
        "padded to. Raise longest=, or leave that out and call the column's truncate."
    )
