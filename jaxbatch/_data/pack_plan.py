"""Which examples share a row. It needs only their lengths."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import counting_within, locate, offsets_of
from jaxbatch._core.rng import Rng, whole_order
from jaxbatch._data.best_fit import best_fit
from jaxbatch._data.first_fit import first_fit
from jaxbatch._sources.packed import Packing


class PackPlan(NamedTuple):
    budgets: dict[Any, Packing]
    """They all have the same pieces in the same rows."""
    examples: np.ndarray
    """The example that each piece is from, if any leaf needs that."""

    def by_example(self, most: int | None) -> Packing:
        """For the leaves with one value an example, which takes one slot for each piece."""
        firsts = next(iter(self.budgets.values())).firsts
        width = most or int(np.diff(firsts).max(initial=1))
        return Packing(
            width, firsts, self.examples, np.broadcast_to(np.int32(1), len(self.examples))
        )


def plan_length(
    offsets: np.ndarray, length: int, too_long: str, rng: Rng, most: int | None, has_others: bool
) -> PackPlan:
    """One length: the longest first, each into the fullest row that has room."""
    starts, sizes = _pieces(offsets, length, too_long)
    order = whole_order(rng, checks.integer("The number of sequences", len(sizes), low=0))
    order = order[np.argsort(-sizes[order], kind="stable")]
    rows = best_fit(sizes[order], length, most or length)
    order = order[np.argsort(rows, kind="stable")]
    packing = Packing(length, offsets_of(np.bincount(rows)), starts[order], sizes[order])
    examples = locate(offsets, packing.starts if has_others else packing.starts[:0])
    return PackPlan({None: packing}, examples)


def _pieces(offsets: np.ndarray, length: int, too_long: str) -> tuple[np.ndarray, np.ndarray]:
    """The start and size of everything to be packed."""
    starts, sizes = offsets[:-1], np.diff(offsets)
    if sizes.max(initial=0) > length and too_long == "error":
        raise ValueError(
            f"Sequence {sizes.argmax()} has length {sizes.max()}, longer than a row of {length}. "
            'Raise length, or pass too_long="split" or too_long="truncate".'
        )
    if sizes.max(initial=0) > length and too_long == "split":
        count = -(-sizes // length)
        skipped = counting_within(count) * length
        starts, sizes = np.repeat(starts, count) + skipped, np.repeat(sizes, count) - skipped
    elif not sizes.all():
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    return starts, np.minimum(sizes, length, out=sizes).astype(np.int32)


def plan_budgets(
    offsets: Mapping[Any, np.ndarray],
    budgets: Mapping[Any, int],
    pointed_at: Container[Any],
    rng: Rng,
    most: int | None,
) -> PackPlan:
    """Several budgets: in the key's order. One that is `pointed_at` keeps its last slot free."""
    sizes = {name: np.diff(offsets[name]) for name in budgets}
    room = {name: length - (name in pointed_at) for name, length in budgets.items()}
    for name, own in sizes.items():
        if (too_large := own > room[name]).any():
            kept = ", whose last slot is kept for padding" * (name in pointed_at)
            raise ValueError(
                f"Example {too_large.argmax()} has {own[too_large.argmax()]} in {name!r}, too many "
                f"for the budget of {budgets[name]}{kept}. Raise it to "
                f"{own.max() + (name in pointed_at)}, or leave such examples out with subset."
            )
    n = checks.integer("The number of examples", len(next(iter(sizes.values()))), low=0)
    order = whole_order(rng, n)
    ordered = [x[order] for x in sizes.values()]
    rows = first_fit([*ordered, np.ones(n, np.int8)], [*room.values(), most or max(n, 1)])
    order, firsts = order[np.argsort(rows, kind="stable")], offsets_of(np.bincount(rows))
    packings = {
        name: Packing(length, firsts, offsets[name][order], sizes[name][order].astype(np.int32))
        for name, length in budgets.items()
    }
    return PackPlan(packings, order)
