"""`f`, applied to its inputs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxbatch._precompute.inputs import Given
from jaxbatch._precompute.values import rows_named
from jaxbatch._sources.records import reworded


def results(f: Callable[[Any], Any] | None, inputs: Iterable[Given]) -> Iterator[Given]:
    """Each record or batch that `f` gives, with the input rows that it came from.

    The next input is read before a result is handed on. A jitted `f` returns at once, so its device
    computes during that read.
    """
    if f is None:
        yield from inputs
        return
    inputs = iter(inputs)
    upcoming = next(inputs, None)
    while upcoming:
        rows, given = upcoming
        try:
            result = f(given)
        except Exception as error:
            raise _failed(error, rows) from error
        upcoming = next(inputs, None)
        if isinstance(result, Iterator):
            try:
                for each in result:
                    yield rows, each
            except Exception as error:
                raise _failed(error, rows) from error
        elif result is not None:
            yield rows, result


def _failed(error: Exception, rows: range) -> Exception:
    return reworded(error, f"f failed on {rows_named(rows)}")
