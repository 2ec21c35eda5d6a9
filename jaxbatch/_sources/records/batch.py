"""From records to a batch. A batch is collated once, however many parts its rows come from."""

import abc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked, restrict
from jaxbatch._sources.interface import Fetched, LeafError, RecordSource, Request, Source
from jaxbatch._sources.interface.index import Index
from jaxbatch._sources.interface.spans import group_rows
from jaxbatch._sources.views.view import View, with_rows

MOST_FAILURES = 100


class Owner(Protocol):
    """The `Records` that some rows belong to."""

    collate: Callable[[list[Any]], PyTree] | None
    longest: dict[str, int]

    def fetch(self, request: Request) -> list[Fetched]: ...

    def mapped(self, fetched: list[Fetched], keys: np.ndarray | None) -> list[Fetched]: ...

    def collated(self, slots: list["Slot"], request: Request) -> PyTree: ...


class Slot(NamedTuple):
    owner: Owner
    item: Fetched


class Collated(RecordSource):
    """What `Records` and the views of them share."""

    @abc.abstractmethod
    def owners(self, rows: np.ndarray) -> Iterator[tuple[Owner, np.ndarray, np.ndarray]]:
        """Each `Records` that holds some of `rows`: which of them, and their numbers there."""

    def select(self, index: Index, size: int) -> Source:
        return RecordView([self], index, size)

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source:
        return RecordView(with_rows(parts))

    def arrays_in_memory(self) -> list[np.ndarray]:
        return []  # `map` may yet change them

    def combine(self, fetched: list[Fetched], request: Request) -> PyTree:
        request = request._replace(lengths={**self.spec.padded, **request.lengths})
        slots = self._mapped(fetched, request)
        if not self.spec.masks_errors:
            return _collate(slots, request)
        real = np.array([slot.item.error is None for slot in slots], bool)
        for i in np.flatnonzero(~real).tolist():
            slots[i] = self._next_readable(request.only([i]), slots[i].item.error)
        return Masked(restrict(_collate(slots, request), real), real)

    def _mapped(self, fetched: list[Fetched], request: Request) -> list[Slot]:
        slots: dict[int, Slot] = {}
        for owner, where, _ in self.owners(np.asarray(request.rows)):
            items = owner.mapped([fetched[i] for i in where.tolist()], request.only(where).keys)
            slots.update(zip(where.tolist(), [Slot(owner, item) for item in items], strict=True))
        return [slots[i] for i in range(len(slots))]

    def _next_readable(self, failed: Request, error: Exception | None) -> Slot:
        """Rows are counted in the whole view, so one part of a split never borrows another's."""
        for later in range(1, min(MOST_FAILURES, len(self))):
            request = failed._replace(rows=(failed.rows.astype(np.int64) + later) % len(self))
            ((owner, item),) = self._mapped(self.fetch(request), request)
            if item.error is None:
                warnings.warn(f"{error} (it is masked)", stacklevel=1)
                return Slot(owner, item._replace(error=error))
        raise RuntimeError(
            f"{min(MOST_FAILURES, len(self))} records in a row failed, so the cause is not a few "
            f"bad ones. The first: {error}"
        ) from error


class RecordView(Collated, View):
    def owners(self, rows: np.ndarray) -> Iterator[tuple[Owner, np.ndarray, np.ndarray]]:
        rows = rows if self.index is None else np.asarray(self.index(rows))
        order, groups, within = group_rows(rows, self._edges)
        for number, where in groups:
            part = cast(Collated, self._part(number))
            for owner, some, numbers in part.owners(within[where]):
                yield owner, order[where][some], numbers

    def fetch(self, request: Request) -> list[Fetched]:
        fetched: dict[int, Fetched] = {}
        for owner, where, rows in self.owners(np.asarray(request.rows)):
            items = owner.fetch(request.only(where)._replace(rows=rows))
            fetched.update(zip(where.tolist(), items, strict=True))
        return [fetched[i] for i in range(len(fetched))]


def _collate(slots: list[Slot], request: Request) -> PyTree:
    if not slots:
        raise LeafError("is read record by record, so only a row can tell its shape. Take one.")
    groups: list[list[int]] = []
    for i, slot in enumerate(slots):
        group = next((group for group in groups if _go_together(slots[group[0]], slot)), None)
        if group is None:
            groups.append(group := [])
        group.append(i)
    batches = [slots[g[0]].owner.collated([slots[i] for i in g], request) for g in groups]
    if len(batches) == 1:
        return batches[0]
    _require_alike(batches, [slots[group[0]].item.number for group in groups])
    back = np.argsort(np.concatenate(groups))
    return jax.tree.map(lambda *xs: np.concatenate(xs)[back], *batches)


def _go_together(a: Slot, b: Slot) -> bool:
    return a.owner.collate == b.owner.collate and a.item.whole is b.item.whole


def _require_alike(batches: list[PyTree], numbers: Sequence[Any]) -> None:
    shapes = [jax.tree.map(lambda x: str(x.shape[1:]), batch) for batch in batches]
    for number, other in zip(numbers, shapes, strict=True):
        if other != shapes[0]:
            raise LeafError(
                f"has parts with different collate functions, which gave rows of {shapes[0]} for "
                f"record {numbers[0]} and {other} for record {number}. Give every part the same "
                "function, so that it sees the whole batch."
            )
