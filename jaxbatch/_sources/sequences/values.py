"""The array of values that a `Ragged` or `Windows` is given."""

from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._sources.interface import Source
from jaxbatch._sources.stores import arrow
from jaxbatch._sources.stores.recognise import as_store
from jaxbatch._sources.views.view import end_to_end


def as_values(values: Any, name: str) -> Source:
    """The source of an argument that has to be one numeric array."""
    if arrow.is_column(values):
        chunks, lengths, _ = arrow.decode_column(values, name, masked=False)
        if lengths is not None:
            raise TypeError(f"{name} must be one array, got a column of lists.")
        values = end_to_end(chunks)
    source = as_store(np.asarray(values) if isinstance(values, list | tuple) else values, name)
    if not source.spec.is_array:
        raise TypeError(f"{name} must be one array, got {source!r}.")
    if source.spec.place != "device":
        dtypes.check_numeric(source.dtype, name)
    return source
