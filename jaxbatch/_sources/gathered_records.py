"""The same over records. To the views around it, the records of one row are a single record."""

import itertools
from typing import Any, NamedTuple, cast

import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._reading.fetched import Fetched
from jaxbatch._reading.source import Request, Source
from jaxbatch._sources.collate import Collated, Owner, Slot
from jaxbatch._sources.gathered import Gathered, Role
from jaxbatch._sources.stencil import Stencil


def gathered(source: Source, stencil: Stencil, role: Role = "alone") -> Source:
    return (GatheredRecords if isinstance(source, Collated) else Gathered)(source, stencil, role)


class _Group(NamedTuple):
    """The records of one row: as they were fetched, and later as slots."""

    items: list[Any]
    steps: np.ndarray
    fit: np.ndarray | None
    keys: np.ndarray | None = None


class GatheredRecords(Collated, Gathered):
    @property
    def _records(self) -> Collated:
        return cast(Collated, self.source)

    @property
    def collate(self) -> Any:
        """Parts of a `concat` for which this is equal are collated together."""
        return self.stencil.shape, self.stencil.repeats, self.role, self.source.spec.masks_errors

    @property
    def longest(self) -> dict[str, int]:
        return dict(self.spec.padded)

    def owner(self, part: tuple[int, ...]) -> Owner:
        return cast(Owner, self)

    def fetch_runs_user_code(self) -> bool:
        return self._records.fetch_runs_user_code()

    def fetch(self, request: Request) -> list[Fetched]:
        steps, fit = cast(Any, self.steps(request.rows))
        keys = None if request.keys is None else self.stencil.keys(request.keys)
        items = iter(self._records.fetch(request._replace(rows=steps.ravel(), keys=keys)))
        fits = [None] * len(steps) if fit is None else fit
        return [
            Fetched(row, _Group(list(itertools.islice(items, len(own))), own, fitting))
            for row, own, fitting in zip(request.rows.tolist(), steps, fits, strict=True)
        ]

    def mapped(self, fetched: list[Fetched], request: Request) -> list[Fetched]:
        def one(item: Fetched, key: np.ndarray | None) -> Fetched:
            group, keys = item.record, None if key is None else self.stencil.keys(key[None])
            slots = self._records.slots(group.items, Request(group.steps, keys))
            return item._replace(record=group._replace(items=slots, keys=keys))

        keys = itertools.repeat(None) if request.keys is None else request.keys
        return list(map(one, fetched, keys))

    def collated(self, slots: list[Slot], request: Request) -> PyTree:
        items, steps, fits, keys = zip(*(slot.item.record for slot in slots), strict=True)
        flat = request._replace(rows=np.concatenate(steps), keys=_joined(keys))
        batch = self._records.batch_of(list(itertools.chain(*items)), flat)
        return self.marked(
            self.by_row(batch, len(slots)), None if fits[0] is None else np.stack(fits)
        )


def _joined(keys: tuple[Any, ...]) -> np.ndarray | None:
    return None if keys[0] is None else np.concatenate(keys)
