"""Which part each row goes to, when a split has to respect classes or groups."""

from typing import Any

import numpy as np

from jaxbatch._core.arrays import is_traced, offsets_of
from jaxbatch._core.rng import Rng, whole_order
from jaxbatch._data.labels import numbered


def stratified(rng: Rng, labels: Any, counts: list[int]) -> list[np.ndarray]:
    """Each class deals its rows, as they come in the keyed order, to the parts in turn."""
    order = _order(rng, sum(counts))
    classes, sizes = numbered("stratify", labels, len(order))
    shares = _round_together(sizes, np.array(counts), rng.fold(1))
    parts = np.empty(len(order), np.min_scalar_type(len(counts)))
    numbers = np.tile(np.arange(len(counts), dtype=parts.dtype), len(sizes))
    parts[np.argsort(classes[order], kind="stable")] = np.repeat(numbers, shares.ravel())
    return [order[parts == part] for part in range(len(counts))]


def grouped(rng: Rng, labels: Any, counts: list[int]) -> list[np.ndarray]:
    """Groups are laid end to end in a keyed order, and cut at the edges nearest those asked for."""
    order = _order(rng, sum(counts))
    groups, sizes = numbered("groups", labels, len(order))
    wanted = np.array(counts)
    if len(sizes) < np.count_nonzero(wanted):
        raise ValueError(
            f"groups has {len(sizes)} distinct values, fewer than the {np.count_nonzero(wanted)} "
            "parts. Ask for fewer parts, or use finer groups."
        )
    if rng.keyed:
        turn = _order(rng.fold(1), len(sizes))
    else:
        turn = np.argsort(np.unique(groups, return_index=True)[1])
    edges, targets = offsets_of(sizes[turn]), offsets_of(wanted)
    cuts = np.searchsorted((edges[:-1] + edges[1:]) / 2, targets)
    # A part that is smaller than a group still gets one, if sizes then stay within the largest.
    needs = offsets_of(wanted > 0)
    spread = np.minimum(np.maximum.accumulate(cuts - needs), len(sizes) - needs[-1]) + needs
    if (abs(np.diff(edges[spread]) - wanted) <= sizes.max()).all():
        cuts = spread
    part_of = np.empty(len(sizes), np.min_scalar_type(len(counts)))
    part_of[turn] = np.repeat(np.arange(len(counts)), np.diff(cuts))
    parts = part_of[groups[order]]
    return [order[parts == part] for part in range(len(counts))]


def _order(rng: Rng, n: int) -> np.ndarray:
    if is_traced(rng):
        raise TypeError("stratify and groups need a concrete key. Split outside jit.")
    return whole_order(rng, n)


def _round_together(classes: np.ndarray, parts: np.ndarray, rng: Rng) -> np.ndarray:
    """`class × part ÷ n`, each rounded up or down so that every class and every part adds up.

    Each part rounds up the classes that are most in need. That can strand a later part, which then
    takes a place from another along a chain of swaps; such a chain always exists.
    """
    shuffle = _order(rng, len(classes))  # or ties would favour the first labels
    shares, rests = np.divmod(np.outer(classes[shuffle], parts), classes.sum())
    spare, may = classes[shuffle] - shares.sum(1), rests > 0
    up = np.zeros_like(may)
    lacking, owed = parts - shares.sum(0), np.zeros(len(classes), np.int64)
    for part in range(len(parts)):
        owed += rests[:, part]
        able = np.flatnonzero(may[:, part] & (spare > 0))
        chosen = able[np.argsort(-owed[able], kind="stable")[: lacking[part]]]
        up[chosen, part] = True
        spare[chosen] -= 1
        owed[chosen] -= classes.sum()
        for _ in range(lacking[part] - len(chosen)):
            _make_room(part, up, may, spare)
    return (shares + up)[np.argsort(shuffle)]


def _make_room(part: int, up: np.ndarray, may: np.ndarray, spare: np.ndarray) -> None:
    """Round one more class up in `part`, by a breadth-first search over the parts."""
    reached: dict[int, tuple[int, int]] = {}  # a part that gives up a class, and to which part
    for here in (queue := [part]):
        free = np.flatnonzero(may[:, here] & ~up[:, here])
        if len(ends := free[spare[free] > 0]):
            spare[ends[0]] -= 1
            up[ends[0], here] = True
            while here != part:
                moved, to = reached[here]
                up[moved, here], up[moved, to], here = False, True, to
            return
        for other in np.flatnonzero(up[free].any(0)).tolist():
            if other not in queue:
                reached[other] = free[up[free, other].argmax()], here
                queue.append(other)
    raise AssertionError("A table with whole sums can always be rounded.")
