"""Which part each row goes to, when a split has to respect classes or groups.

`split` calls `stratified` for its argument `stratify`, and `grouped` for `groups`. Each is given
the number of rows that is wanted in every part, and returns the rows of every part in the keyed
order. `labels` turns the user's labels into numbers. Saved runs depend on every tie here.
"""

from typing import Any

import numpy as np

from jaxbatch._core.arrays import is_traced, offsets_of
from jaxbatch._core.rng import Rng, whole_order
from jaxbatch._data.labels import numbered


def stratified(rng: Rng, labels: Any, counts: list[int]) -> list[np.ndarray]:
    """Return the rows of each part, such that every class is spread in proportion to `counts`.

    First a table says how many rows each class gives to each part. Then a class gives its first
    rows in the keyed order to the first part, its next rows to the second, and so on.
    """
    num_parts = len(counts)
    order = _keyed_order(rng, sum(counts))
    class_of_row, class_sizes = numbered("stratify", labels, len(order))
    table = _rounded_table(class_sizes, np.array(counts), rng.fold(1))

    # Once the rows are sorted by class, the cells of the table are consecutive runs of them.
    part_numbers = np.arange(num_parts, dtype=np.min_scalar_type(num_parts))
    part_of_cell = np.tile(part_numbers, len(class_sizes))
    by_class = np.argsort(class_of_row[order], kind="stable")
    parts = np.empty(len(order), part_numbers.dtype)
    parts[by_class] = np.repeat(part_of_cell, table.ravel())
    return [order[parts == part] for part in range(num_parts)]


def grouped(rng: Rng, labels: Any, counts: list[int]) -> list[np.ndarray]:
    """Return the rows of each part, such that no group is in two parts.

    The groups are laid end to end in a keyed order, or with no key in the order of their first
    rows. That line is then cut between groups, as near as possible to where `counts` would cut it.
    """
    num_parts = len(counts)
    order = _keyed_order(rng, sum(counts))
    group_of_row, group_sizes = numbered("groups", labels, len(order))
    num_groups = len(group_sizes)
    num_nonempty_parts = np.count_nonzero(counts)
    if num_groups < num_nonempty_parts:
        raise ValueError(
            f"groups has {num_groups} distinct values, fewer than the {num_nonempty_parts} "
            "parts. Ask for fewer parts, or use finer groups."
        )

    if rng.keyed:
        group_order = _keyed_order(rng.fold(1), num_groups)
    else:
        _, first_rows = np.unique(group_of_row, return_index=True)
        group_order = np.argsort(first_rows)
    cuts = _cuts_between_groups(group_sizes[group_order], np.array(counts))

    part_of_group = np.empty(num_groups, np.min_scalar_type(num_parts))
    part_of_group[group_order] = np.repeat(np.arange(num_parts), np.diff(cuts))
    parts = part_of_group[group_of_row[order]]
    return [order[parts == part] for part in range(num_parts)]


def _keyed_order(rng: Rng, n: int) -> np.ndarray:
    if is_traced(rng):
        raise TypeError("stratify and groups need a concrete key. Split outside jit.")
    return whole_order(rng, n)


def _cuts_between_groups(group_sizes: np.ndarray, part_sizes: np.ndarray) -> np.ndarray:
    """Return `cuts`, such that part `i` gets the groups `cuts[i]:cuts[i + 1]`."""
    # A group goes to the part in which its middle lies, which moves each cut to the nearest edge.
    edges = offsets_of(group_sizes)
    middles = (edges[:-1] + edges[1:]) / 2
    nearest_cuts = np.searchsorted(middles, offsets_of(part_sizes))

    # That may leave a small part with no group. So reserve one for every part that wants any rows,
    # and count the extra groups before each cut. Every such part has a group if that count never
    # falls, and never exceeds the extra groups that there are.
    reserved = offsets_of(part_sizes > 0)
    extra = np.maximum.accumulate(nearest_cuts - reserved)
    extra = np.minimum(extra, len(group_sizes) - reserved[-1])
    nonempty_cuts = reserved + extra

    # No part may miss its size by more than the largest group, even if one then has to stay empty.
    errors = abs(np.diff(edges[nonempty_cuts]) - part_sizes)
    if (errors <= group_sizes.max()).all():
        return nonempty_cuts
    return nearest_cuts


def _rounded_table(class_sizes: np.ndarray, part_sizes: np.ndarray, rng: Rng) -> np.ndarray:
    """Return how many rows each class gives to each part, with the shape `(classes, parts)`.

    The exact share is `class_size * part_size / n`. Each is rounded up or down, in such a way that
    every class and every part still adds up to its size. Such a rounding always exists.

    All shares start rounded down, which leaves each class with some spare rows, and each part
    lacking some. The parts then take turns. Each rounds up the classes that have lost the most by
    rounding so far. A late part may find that the classes which it could round up have no spare
    row left. `_round_up_by_swaps` then changes some of the earlier choices.
    """
    # Ties go to the first class, so the classes are shuffled, or the first labels would gain.
    shuffle = _keyed_order(rng, len(class_sizes))
    class_sizes = class_sizes[shuffle]
    n = class_sizes.sum()

    floors, remainders = np.divmod(np.outer(class_sizes, part_sizes), n)
    spare_rows = class_sizes - floors.sum(axis=1)
    lacking_rows = part_sizes - floors.sum(axis=0)
    is_fraction = remainders > 0
    is_rounded_up = np.zeros_like(is_fraction)
    losses = np.zeros(len(class_sizes), np.int64)  # They are counted in units of 1/n of a row.

    for part, lacking in enumerate(lacking_rows):
        losses += remainders[:, part]
        candidates = np.flatnonzero(is_fraction[:, part] & (spare_rows > 0))
        by_loss = np.argsort(-losses[candidates], kind="stable")
        chosen = candidates[by_loss[:lacking]]
        is_rounded_up[chosen, part] = True
        spare_rows[chosen] -= 1
        losses[chosen] -= n
        for _ in range(lacking - len(chosen)):
            _round_up_by_swaps(part, is_rounded_up, is_fraction, spare_rows)

    table = floors + is_rounded_up
    return table[np.argsort(shuffle)]


def _round_up_by_swaps(
    short_part: int, is_rounded_up: np.ndarray, is_fraction: np.ndarray, spare_rows: np.ndarray
) -> None:
    """Give `short_part` one more row, by changing `is_rounded_up` and `spare_rows` in place.

    The part can take a class's row away from another part that has rounded that class up. The other
    part then lacks a row, and may in turn take one from a third. The chain ends at a part that can
    round up a class with a spare row. This is an augmenting path, as in bipartite matching, and a
    breadth-first search over the parts finds it.
    """
    # For each part that the search has reached: the class that it would give up, and to which part.
    swaps: dict[int, tuple[int, int]] = {}
    queue = [short_part]
    for part in queue:  # The queue grows during the loop.
        candidates = np.flatnonzero(is_fraction[:, part] & ~is_rounded_up[:, part])
        with_spare_row = candidates[spare_rows[candidates] > 0]
        if len(with_spare_row):
            break
        givers = np.flatnonzero(is_rounded_up[candidates].any(axis=0))
        for giver in givers.tolist():
            if giver not in queue:
                given_class = candidates[is_rounded_up[candidates, giver].argmax()]
                swaps[giver] = (given_class, part)
                queue.append(giver)
    else:
        raise AssertionError("A table with whole sums can always be rounded.")

    # The last part of the chain takes a spare row. Then each part passes one on to the one before.
    spare_rows[with_spare_row[0]] -= 1
    is_rounded_up[with_spare_row[0], part] = True
    while part != short_part:
        given_class, taker = swaps[part]
        is_rounded_up[given_class, part] = False
        is_rounded_up[given_class, taker] = True
        part = taker
