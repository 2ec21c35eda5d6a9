"""From records to a batch. A batch is collated once, however many parts its rows come from."""

import abc
import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, cast

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked, restrict
from jaxbatch._reading.fetched import Fetched, RecordSource
from jaxbatch._reading.index import Index
from jaxbatch._reading.padding import pad, value_type
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import group_rows
from jaxbatch._reading.spec import RowType
from jaxbatch._reading.uneven import Uneven, check_length, truncated
from jaxbatch._sources.view import View, with_rows

MOST_SEARCHED = 100
"""Bounds the search for a record that is readable, or that has a value in some field."""


class Owner(Protocol):
    """The `Records` that some rows belong to."""

    collate: Callable[[list[Any]], PyTree] | None
    longest: dict[str, int]
    too_long: Literal["error", "truncate"]

    def mapped(self, fetched: list[Fetched], request: Request) -> list[Fetched]: ...

    def collated(self, slots: list["Slot"], request: Request) -> PyTree: ...


class Slot(NamedTuple):
    owner: Owner
    item: Fetched


class Collated(RecordSource):
    """What `Records` and the views of them share."""

    too_long: Literal["error", "truncate"] = "error"

    @abc.abstractmethod
    def owner(self, part: tuple[int, ...]) -> Owner:
        """The `Records` that `Fetched.part` leads to."""

    def view(self, index: Index, size: int) -> Source:
        return RecordView([self], index, size)

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source:
        return RecordView(with_rows(parts))

    def arrays_in_memory(self) -> list[np.ndarray]:
        return []  # `map` may yet change them

    def combine(self, fetched: list[Fetched], request: Request) -> PyTree:
        return self.batch_of(self.slots(fetched, request), request)

    def slots(self, fetched: list[Fetched], request: Request) -> list[Slot]:
        """The records after `map`, with a stand-in for each one that is masked."""
        slots = self._mapped(fetched, request)
        for i, (_, item) in enumerate(slots if self.spec.masks_errors else ()):
            if item.error:
                slots[i] = self._next_readable(request.only([i]), item.error)
        return slots

    def batch_of(self, slots: list[Slot], request: Request) -> PyTree:
        request = request._replace(lengths={**self.spec.padded, **request.lengths})
        if not self.spec.masks_errors:
            return self._batch(slots, request)
        real = np.array([slot.item.error is None for slot in slots], bool)
        try:
            batch = self._batch(slots, request)
        except Exception:
            if real.all():
                raise
            # A stand-in may have another shape, as in another bucket. A record of the batch fits.
            fitting = slots[real.argmax()]
            batch = self._batch(
                [x if is_real else fitting for x, is_real in zip(slots, real, strict=True)], request
            )
        return Masked(restrict(batch, real), real)

    def uncollated(self, request: Request) -> list[Any]:
        """Each row's record after `map`. Only a `collate` or a mask makes more of it than that."""
        if self.spec.is_verbatim:
            return self.examples(request)
        fetched = self.fetch(request)
        if any(item.whole is not None for item in fetched):
            return self.examples(request)
        if not self.spec.masks_errors and not any(self.owner(x.part).collate for x in fetched):
            return [
                truncated(item.record, owner.longest)
                if owner.too_long == "truncate"
                else item.record
                for owner, item in self._mapped(fetched, request)
            ]
        batches = (self.combine([item], request.only([i])) for i, item in enumerate(fetched))
        return [jax.tree.map(lambda x: x[0], batch) for batch in batches]

    def _batch(self, slots: list[Slot], request: Request) -> PyTree:
        def padded(leaf: Any) -> PyTree:
            if not isinstance(leaf, Uneven):
                return leaf
            width, names = request.lengths[leaf.field], [leaf.name(x.item.number) for x in slots]
            for i, (owner, item) in enumerate(slots):
                longest = owner.longest[leaf.field]
                if owner.too_long == "truncate":
                    leaf.sequences[i] = leaf.sequences[i][: min(longest, width)]
                elif item.error:  # a stand-in may be longer than the bucket of the failed record
                    leaf.sequences[i] = leaf.sequences[i][:width]
                check_length(len(leaf.sequences[i]), names[i], longest, width)
            value = self._type_further_on(leaf.field, request) if leaf.has_no_type() else None
            return pad(
                leaf.sequences, width, value or value_type(leaf.sequences, names, request.x64)
            )

        batch = _collate(slots, request)
        return on_host(jax.tree.map(padded, batch) if request.lengths else batch, request)

    def _type_further_on(self, field: str, request: Request) -> RowType | None:
        """The type of a field's values in the next record that has any, if one is near."""
        for later in self._following(request.only([-1])):
            with contextlib.suppress(Exception):  # a record's fault is raised in its own batch
                slots = self._mapped(self.fetch(later), later)
                for leaf in () if slots[0].item.error else jax.tree.leaves(_collate(slots, later)):
                    if isinstance(leaf, Uneven) and leaf.field == field and not leaf.has_no_type():
                        return value_type(leaf.sequences, [""], request.x64)
        return None

    def _following(self, one: Request) -> Iterator[Request]:
        """Rows are counted in the whole view, so one part of a split never borrows another's."""
        for later in range(1, min(MOST_SEARCHED, len(self))):
            yield one._replace(rows=(one.rows.astype(np.int64) + later) % len(self))

    def _mapped(self, fetched: list[Fetched], request: Request) -> list[Slot]:
        by_part, slots = collections.defaultdict(list), {}
        for i, item in enumerate(fetched):
            by_part[item.part].append(i)
        for part, where in by_part.items():
            owner = self.owner(part)
            own = request if len(by_part) == 1 else request.only(where)
            for i, item in zip(where, owner.mapped([fetched[i] for i in where], own), strict=True):
                slots[i] = Slot(owner, item)
        return [slots[i] for i in range(len(slots))]

    def _next_readable(self, failed: Request, error: Exception | None) -> Slot:
        for request in self._following(failed):
            ((owner, item),) = self._mapped(self.fetch(request), request)
            if item.error is None:
                warnings.warn(f"{error} (it is masked)", stacklevel=1)
                return Slot(owner, item._replace(error=error))
        raise RuntimeError(
            f"{min(MOST_SEARCHED, len(self))} records in a row failed, so the cause is not a few "
            f"bad ones. The first: {error}"
        ) from error


class RecordView(Collated, View):
    def owner(self, part: tuple[int, ...]) -> Owner:
        return cast(Collated, self.parts[part[0]]).owner(part[1:])

    def fetch_runs_user_code(self) -> bool:
        return any(cast(Collated, part).fetch_runs_user_code() for part in self.parts)

    def read(self, request: Request) -> PyTree:
        if len(self.parts) == 1 and self.spec.is_verbatim:  # a reader may have a quicker way
            return View.read(self, request)
        return super().read(request)

    def fetch(self, request: Request) -> list[Fetched]:
        def fetch(number: int, own: Request) -> list[Fetched]:
            items = cast(Collated, self._part(number)).fetch(own)
            return [Fetched(*item[:-1], (number, *item.part)) for item in items]

        return self._by_part(request, fetch)

    def examples(self, request: Request) -> list[Any]:
        if not self._has_verbatim:
            return super().examples(request)
        return self._by_part(request, lambda number, own: self._part(number).examples(own))

    @functools.cached_property
    def _has_verbatim(self) -> bool:
        views = [part for part in self.parts if isinstance(part, RecordView)]
        return any(x.spec.is_verbatim for x in self.parts) or any(x._has_verbatim for x in views)

    def _by_part(self, request: Request, read: Callable[[int, Request], list[Any]]) -> list[Any]:
        rows = request.rows if self.index is None else self.index(request.rows)
        order, groups, within = group_rows(np.asarray(rows), self._edges)
        items = []
        for number, where in groups:
            items += read(number, request.only(order[where])._replace(rows=within[where]))
        return [items[i] for i in np.argsort(order).tolist()]


def _collate(slots: list[Slot], request: Request) -> PyTree:
    if not slots:
        raise LeafError("is read record by record, so only a row can tell its shape. Take one.")
    groups: list[list[int]] = []
    for i, slot in enumerate(slots):
        for group in groups:
            if _go_together(slots[group[0]], slot):
                group.append(i)
                break
        else:
            groups.append([i])
    batches = [slots[g[0]].owner.collated([slots[i] for i in g], request) for g in groups]
    if len(batches) == 1:
        return batches[0]
    numbers = [slots[group[0]].item.number for group in groups]
    _require_alike(batches, numbers)
    back, names = np.argsort(np.concatenate(groups)), [f"Record {number}" for number in numbers]

    def merge(*parts: Any) -> Any:
        if isinstance(parts[0], Uneven):
            sequences = [sequence for part in parts for sequence in part.sequences]
            return Uneven(parts[0].field, [sequences[i] for i in back])
        merged = np.concatenate(parts)
        dtypes.check_joined(parts, merged.dtype, names, request.x64)
        return merged[back]

    return jax.tree.map(merge, *batches)


def on_host(batch: PyTree, request: Request) -> PyTree:
    """NumPy's own strings would have another dtype in each batch, that of its longest."""
    if not request.stays:
        return batch
    return jax.tree.map(lambda x: x.astype(object) if x.dtype.kind in "SU" else x, batch)


def _go_together(a: Slot, b: Slot) -> bool:
    return a.owner.collate == b.owner.collate and a.item.whole is b.item.whole


def _require_alike(batches: list[PyTree], numbers: Sequence[Any]) -> None:
    shapes = [jax.tree.map(lambda x: str(getattr(x, "shape", ())[1:]), batch) for batch in batches]
    for number, other in zip(numbers, shapes, strict=True):
        if other != shapes[0]:
            raise LeafError(
                f"has parts with different collate functions, which gave rows of {shapes[0]} for "
                f"record {numbers[0]} and {other} for record {number}. Give every part the same "
                "function, so that it sees the whole batch."
            )
