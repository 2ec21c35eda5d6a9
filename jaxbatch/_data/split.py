"""Disjoint parts of a dataset. `stratify.py` chooses their rows if labels have a say."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_traced, namespace
from jaxbatch._core.extras import is_instance
from jaxbatch._core.rng import SPLIT, Rng, from_key, whole_order
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._data.leaks import has_traced_rows, parts_share_values, rows_overlap
from jaxbatch._data.stratify import grouped, stratified
from jaxbatch._data.subset import select_dataset
from jaxbatch._sources.index import Index, Listed, Shuffled, consecutive


def split(
    key: jax.Array | None,
    data: PyTree,
    sizes: Sequence[float],
    *,
    stratify: Any = None,
    groups: Any = None,
    sort: bool = False,
) -> tuple[PyTree, ...]:
    """Cut `data` into disjoint parts that together cover it.

    Arrays in memory or on a device are copied. Data on disk, `Records` and `Windows` become lazy
    views, which every driver accepts and which can be indexed. The rows of `Windows` and `around`
    may overlap, and parts that would share their steps are refused.

    The one token that windows share under `stride = length - 1` does not count. A view keeps its
    rows if the data later grows.

    Args:
        key: Chooses the rows of each part. `None` gives consecutive rows.
        data: A dataset. If it is one pandas frame, so are its parts, with their columns' names.
        sizes: Counts that sum to the number of examples, or fractions that sum to 1. Each part but
            the last gets the floor of its fraction.
        stratify: A label of any type for each row. Every part then gets the floor or the ceiling
            of its share of every class, and keeps its size.
        groups: A label for each row, such as a patient's id. A group's rows stay in one part, and
            sizes are within the largest group of those asked for. It is an error if that leaves a
            part empty.
        sort: Give the same parts, each in the data's own order. They then keep the chunks of their
            storage, for `Chunks`, and the order of their time steps, for `around`.

    Examples:
        >>> train, test = jb.split(jax.random.key(0), {"x": np.arange(100)}, [0.29, 0.71])
        >>> len(train["x"]), len(test["x"])
        (29, 71)
    """
    if is_instance(data, "pandas", "DataFrame"):
        rows = np.arange(len(data))
        parts_of_rows = split(key, rows, sizes, stratify=stratify, groups=groups, sort=sort)
        return tuple(data.iloc[part].copy() for part in parts_of_rows)
    if not isinstance(sort, bool | np.bool_):
        raise TypeError(
            f"sort must be True or False, got {sort!r:.40}. To order the parts by a column, split "
            "subset(data, np.argsort(column)) with sort=True."
        )
    rng = from_key(key).fold(SPLIT)
    dataset = Dataset(data, numeric=False)
    if is_traced(rng):
        dataset.require_on_device("the key is traced")
    has_labels = stratify is not None or groups is not None
    if dataset.size > checks.LIMIT and (rng.keyed or has_labels):
        raise ValueError(
            f"data has {dataset.size:,} rows, and at most {checks.LIMIT:,} can be shuffled. Pass "
            "key=None for consecutive parts, or split Windows of it."
        )
    count_examples(min(dataset.size, checks.LIMIT))  # It refuses an empty dataset.
    counts = _counts(sizes, dataset.size)
    if stratify is not None and groups is not None:
        raise ValueError(
            "Give stratify or groups, not both. For both at once, pass the rows of scikit-learn's "
            "StratifiedGroupKFold to subset."
        )

    if stratify is not None:
        parts = _listed(stratified(rng, stratify, counts), sort, is_random=rng.keyed)
    elif groups is not None:
        parts = _listed(grouped(rng, groups, counts), sort, is_random=rng.keyed and not sort)
        _refuse_empty_parts(parts, sizes)
    elif rng.keyed and sort:
        parts = _listed(_shuffled_rows(rng, counts), sort, is_random=max(counts) < dataset.size)
    else:
        parts = list(_without_tables(rng, counts))
    _refuse_shared_values(dataset, parts)
    return tuple(select_dataset(dataset, index, size) for index, size in parts)


def _listed(rows_of_parts: Sequence[Array], sort: bool, is_random: bool) -> list[tuple[Index, int]]:
    parts: list[tuple[Index, int]] = []
    for rows in rows_of_parts:
        if sort:
            rows = namespace(rows).sort(rows)
        parts.append((Listed(rows, is_random), len(rows)))
    return parts


def _shuffled_rows(rng: Rng, counts: list[int]) -> list[Array]:
    total = sum(counts)
    xp = namespace(rng)
    order = whole_order(rng, total) if xp is np else rng.permute(total, xp.arange(total))
    return xp.split(order, list(itertools.accumulate(counts[:-1])))


def _without_tables(rng: Rng, counts: list[int]) -> Iterator[tuple[Index, int]]:
    """Yield stretches of the key's order, or of the data's own, which need no memory."""
    start = 0
    for count in counts:
        if rng.keyed:
            yield Shuffled(rng, start, sum(counts)), count
        else:
            yield consecutive(start, count), count
        start += count


def _counts(sizes: Any, total: int) -> list[int]:
    """Return the number of rows in each part."""
    if np.ndim(sizes) != 1:
        raise TypeError(f"sizes must list every part, as in [0.8, 0.2]; got {sizes!r}.")
    sizes = list(jax.device_get(sizes))
    exact = [checks.exact("sizes", size) for size in sizes]
    got = f"got [{', '.join(map(str, sizes))}]"
    if any(size < 0 for size in exact):
        raise ValueError(f"sizes must not be negative, {got}.")

    if all(isinstance(size, numbers.Integral) for size in sizes):
        if sum(exact) != total:
            raise ValueError(
                f"sizes must sum to the {total} examples, {got}. Add a part for the rest."
            )
        return [int(size) for size in exact]

    if abs(float(sum(exact)) - 1) > 1e-6:
        raise ValueError(f"Fractional sizes must sum to 1, {got}. Add a part for the rest.")
    counts = []
    left = total
    for fraction in exact[:-1]:
        counts.append(min(math.floor(fraction * total), left))
        left -= counts[-1]
    return [*counts, left]


def _refuse_empty_parts(parts: list[tuple[Index, int]], sizes: Any) -> None:
    counts = [count for _, count in parts]
    for number, size in enumerate(jax.device_get(sizes)):
        if size > 0 and not counts[number]:
            raise ValueError(
                f"groups are too large for these sizes: whole groups give parts of {counts} rows, "
                f"so part {number} would be empty. Ask for a larger part, use finer groups, or "
                "choose each part's groups yourself: subset(data, np.isin(groups, chosen))."
            )


def _refuse_shared_values(dataset: Dataset, parts: list[tuple[Index, int]]) -> None:
    if sum(size > 0 for _, size in parts) < 2:
        return
    for name, source in zip(dataset.names, dataset.sources, strict=True):
        if not rows_overlap(source):
            continue
        if is_traced(parts) or has_traced_rows(source):
            raise ValueError(
                f"{name} is made of windows that overlap, and its rows are traced, so nothing can "
                "tell whether the parts share values. Split outside jit."
            )
        if parts_share_values(source, parts):
            raise ValueError(
                f"{name} is made of windows that overlap, so the parts would share values, and a "
                "test set would be partly seen in training. Split one series with key=None, or "
                "split a Ragged of whole series, and then make Windows of each part. For around, "
                "split the steps first, with key=None, or by whole episodes with groups= and "
                "sort=True. If the parts may share values, choose their rows with subset."
            )
