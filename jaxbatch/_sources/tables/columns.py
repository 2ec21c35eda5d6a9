"""The leaf for a column of Arrow or polars. It copies nothing that Arrow lets it share."""

from collections.abc import Callable
from typing import Any

from jaxbatch._core.arrays import offsets_of
from jaxbatch._core.masked import Masked
from jaxbatch._sources.interface.source import LeafError, Source
from jaxbatch._sources.leaves import unwrap
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.stores.arrow import decode_column
from jaxbatch._sources.views.view import View


def column_leaf(
    column: Any,
    name: str,
    longest: int | None,
    masked: bool = False,
    join: Callable[[list[Source]], Source] | None = None,
) -> Any:
    """`join` makes one source of those of the column's chunks."""
    try:
        chunks, lengths, valid = decode_column(column, name, masked)
    except LeafError as error:
        raise ValueError(f"The table {error}") from None
    leaf = unwrap(join(chunks) if join else chunks[0] if len(chunks) == 1 else View(chunks))
    if lengths is not None:
        if longest is not None and lengths.max(initial=0) > longest:
            raise ValueError(
                f"The table {too_long(name, lengths.argmax(), lengths.max(), longest)}"
            )
        leaf = Ragged(leaf, offsets_of(lengths), longest=longest)
    return Masked(leaf, valid) if masked else leaf


def too_long(name: str, row: Any, length: Any, limit: int) -> LeafError:
    return LeafError(
        f"has a list of {length} in row {row} of column {name!r}, more than the {limit} that it is "
        "padded to. Raise longest=, or leave that out and call the column's truncate."
    )
