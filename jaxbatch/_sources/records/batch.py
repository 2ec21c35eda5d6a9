"""From records to a batch. A batch is collated once, however many parts its rows come from."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked, restrict
from jaxbatch._sources.interface.source import LeafError, Request

MOST_FAILURES = 100


class Fetched(NamedTuple):
    """One record, read and mapped. With `errors="mask"` it may be the error in its place."""

    owner: Any
    """The `Records` that it came from."""
    number: Any
    """Its index there."""
    record: Any
    error: Exception | None = None
    whole: Any = None
    """What `__getitems__` gave for all its part's rows, if that was a batch and not records."""


def read_records(source: Any, request: Request) -> PyTree:
    """`read`, for a source that has `fetch`."""
    fetched, lengths = source.fetch(request), {**source.spec.padded, **request.lengths}
    if not source.spec.masks_errors:
        return _collate(fetched, lengths)
    real = np.array([item.error is None for item in fetched], bool)
    for slot in np.flatnonzero(~real).tolist():
        fetched[slot] = _next_readable(source, request, slot, fetched[slot])
    return Masked(restrict(_collate(fetched, lengths), real), real)


def _next_readable(source: Any, request: Request, slot: int, failed: Fetched) -> Fetched:
    """Rows are counted in the whole view, so that one part of a split never borrows another's."""
    keys = None if request.keys is None else request.keys[slot : slot + 1]
    for later in range(1, min(MOST_FAILURES, len(source))):
        row = (int(request.rows[slot]) + later) % len(source)
        (item,) = source.fetch(Request(np.array([row]), keys))
        if item.error is None:
            warnings.warn(f"{failed.error} (it is masked)", stacklevel=1)
            return item._replace(error=failed.error)
    raise RuntimeError(
        f"{min(MOST_FAILURES, len(source))} records in a row failed, so the cause is not a few bad "
        f"ones. The first: {failed.error}"
    ) from failed.error


def _collate(fetched: list[Fetched], lengths: Mapping[str, int]) -> PyTree:
    if not fetched:
        raise LeafError("is read record by record, so only a row can tell its shape. Take one.")
    groups: list[list[int]] = []
    for slot, item in enumerate(fetched):
        slots = next((slots for slots in groups if _go_together(fetched[slots[0]], item)), None)
        if slots is None:
            groups.append(slots := [])
        slots.append(slot)
    batches = [fetched[g[0]].owner.combine([fetched[i] for i in g], lengths) for g in groups]
    if len(batches) == 1:
        return batches[0]
    _require_alike(batches, [fetched[slots[0]].number for slots in groups])
    back = np.argsort(np.concatenate(groups))
    return jax.tree.map(lambda *xs: np.concatenate(xs)[back], *batches)


def _go_together(a: Fetched, b: Fetched) -> bool:
    return a.owner.collate == b.owner.collate and a.whole is b.whole


def _require_alike(batches: list[PyTree], numbers: Sequence[Any]) -> None:
    shapes = [jax.tree.map(lambda x: str(x.shape[1:]), batch) for batch in batches]
    for number, other in zip(numbers, shapes, strict=True):
        if other != shapes[0]:
            raise LeafError(
                f"has parts with different collate functions, which gave rows of {shapes[0]} for "
                f"record {numbers[0]} and {other} for record {number}. Give every part the same "
                "function, so that it sees the whole batch."
            )
