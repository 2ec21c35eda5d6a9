"""The array of values that a `Ragged` or `Windows` is given."""

from collections.abc import Mapping
from typing import Any

from jaxbatch._core import dtypes
from jaxbatch._core.masked import Masked
from jaxbatch._reading.source import Source
from jaxbatch._sources import arrow
from jaxbatch._sources.recognise import as_store, is_sliceable
from jaxbatch._sources.view import end_to_end


def as_values(values: Any, name: str) -> Source:
    """The source of an argument that has to be one numeric array."""
    refuse_dict(values, name)
    if arrow.is_column(values):
        chunks, lengths, _ = arrow.decode_column(values, name, masked=False)
        if lengths is not None:
            raise TypeError(f"{name} must be one array, got a column of lists.")
        values = end_to_end(chunks)
    is_array = isinstance(values, Source) or dtypes.is_in_memory(values) or is_sliceable(values)
    if hasattr(values, "__len__") and hasattr(values, "__getitem__") and not is_array:
        raise TypeError(f"{name} must be one array, got a {type(values).__name__}. Use np.asarray.")
    source = as_store(values, name)
    if not source.spec.is_array:
        raise TypeError(f"{name} must be one array, got {source!r}.")
    if source.spec.place != "device":
        dtypes.check_numeric(source.dtype, name)
    return source


def list_as_array(values: Any, name: str) -> Any:
    is_list = isinstance(values, list | tuple) and not isinstance(values, Masked)
    return dtypes.to_numpy(values, name) if is_list else values


def refuse_dict(values: Any, name: str) -> None:
    if isinstance(values, Masked):
        fix = "Make one of its data and one of its mask, and pair those in a Masked"
    elif isinstance(values, Mapping) or arrow.is_table(values):
        table = "jaxbatch.datasets.from_arrow(table)" if arrow.is_table(values) else "data"
        fix = (
            f"Make one for each entry, as in {{name: Windows(x, 8) for name, x in {table}.items()}}"
        )
    else:
        return
    raise TypeError(
        f"Ragged and Windows take one column, but {name} is a {type(values).__name__}. {fix}."
    )
