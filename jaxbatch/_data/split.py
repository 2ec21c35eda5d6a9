"""Subsets of a dataset, and disjoint parts."""

import functools
import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, is_traced, namespace
from jaxbatch._core.rng import SPLIT, from_key, whole_order
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._data.stratify import grouped, stratified
from jaxbatch._reading.index import Index, Listed, Shuffled, consecutive
from jaxbatch._sources.view import select_rows


def subset(data: PyTree, rows: Any) -> PyTree:
    """The dataset of some `rows`: row numbers in any order, which may repeat, or a boolean mask.

    It copies what `split` copies, and reads nothing from disk. A `Ragged` stays a `Ragged`. Rows in
    rising order keep their storage's chunks, and so still suit `Chunks`.

    Examples:
        >>> data = {"x": np.arange(5) * 10}
        >>> jb.subset(data, data["x"] > 15), jb.subset(data, [4, 0, 0])
        ({'x': array([20, 30, 40])}, {'x': array([40,  0,  0])})
    """
    dataset = Dataset(data, numeric=False)
    if is_traced(rows):
        dataset.require_on_device("the rows are traced")
        if rows.dtype == bool:
            raise TypeError(
                "A mask decides the size of a subset, so it cannot be traced. Pass row numbers."
            )
    elif (rows := dtypes.to_numpy(rows, "rows")).dtype == bool:
        if rows.shape != (dataset.size,):
            raise ValueError(
                f"A mask needs one entry for each of the {dataset.size} rows, got shape "
                f"{rows.shape}. Compute it from a column of this data, as in "
                "np.asarray(column) == 1, or pass row numbers."
            )
        rows = np.flatnonzero(rows)
    if rows.ndim != 1:
        raise ValueError(f"rows must be a vector, got shape {rows.shape}. For batches, use take.")
    checked = checks.indices("rows", rows, dataset.size)
    rows = checked.copy() if checked is rows else checked  # the user may go on to change them
    return _select(dataset, Listed(rows), len(rows))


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
    views, which every driver accepts and which can be indexed.

    Args:
        key: Chooses the rows of each part. `None` gives consecutive rows.
        data: A dataset.
        sizes: Counts that sum to the number of examples, or fractions that sum to 1. Each part but
            the last gets the floor of its fraction.
        stratify: A label of any type for each row. Every part then gets the floor or the ceiling
            of its share of every class, and keeps its size.
        groups: A label for each row, such as a patient's id. A group's rows stay in one part, and
            sizes are within the largest group of those asked for.
        sort: Give the same parts, each in the data's own order. They then keep the chunks of their
            storage, for `Chunks`, and the order of their time steps, for `around`.

    Examples:
        >>> train, test = jb.split(jax.random.key(0), {"x": np.arange(100)}, [0.29, 0.71])
        >>> len(train["x"]), len(test["x"])
        (29, 71)
    """
    if not isinstance(sort, bool | np.bool_):
        raise TypeError(
            f"sort must be True or False, got {sort!r:.40}. To order the parts by a column, split "
            "subset(data, np.argsort(column)) with sort=True."
        )
    rng = from_key(key).fold(SPLIT)
    dataset = Dataset(data, numeric=False)
    if is_traced(rng):
        dataset.require_on_device("the key is traced")
    if dataset.size > checks.LIMIT and (rng.keyed or stratify is not None or groups is not None):
        raise ValueError(
            f"data has {dataset.size:,} rows, and at most {checks.LIMIT:,} can be shuffled. Pass "
            "key=None for consecutive parts, or split Windows of it."
        )
    count_examples(min(dataset.size, checks.LIMIT))  # which refuses an empty dataset
    counts = _counts(sizes, dataset.size)
    if stratify is not None and groups is not None:
        raise ValueError(
            "Give stratify or groups, not both. For both at once, pass the rows of scikit-learn's "
            "StratifiedGroupKFold to subset."
        )
    if groups is None and sum(map(bool, counts)) > 1:
        _warn_of_shared_values(dataset)
    starts = list(itertools.accumulate([0, *counts[:-1]]))
    indices: Iterable[Index]
    if stratify is not None or groups is not None:
        choose, labels = (stratified, stratify) if groups is None else (grouped, groups)
        chosen = choose(rng, labels, counts)
        counts = [len(rows) for rows in chosen]
        indices = (Listed(np.sort(rows) if sort else rows) for rows in chosen)
    elif not rng.keyed:
        indices = map(consecutive, starts, counts)
    elif sort:
        n, xp = dataset.size, namespace(rng)
        order = whole_order(rng, n) if xp is np else rng.permute(n, xp.arange(n))
        indices = (Listed(xp.sort(rows)) for rows in xp.split(order, starts[1:]))
    else:
        indices = (Shuffled(rng, start, dataset.size) for start in starts)
    return tuple(map(functools.partial(_select, dataset), indices, counts))


def _select(dataset: Dataset, index: Index, size: int) -> PyTree:
    leaves = [select_rows(source, index, size).as_leaf() for source in dataset.sources]
    return jax.tree.unflatten(dataset.structure, leaves)


def _warn_of_shared_values(dataset: Dataset) -> None:
    for name, source in zip(dataset.names, dataset.sources, strict=True):
        if source.spec.overlaps:
            warnings.warn(
                f"{name} is made of windows that overlap, so the parts share values, and a test "
                "set would be partly seen in training. Split the tokens with key=None, or split a "
                "Ragged of whole series, and then make Windows of each part. For around, split the "
                "steps first, with key=None, or by whole episodes with groups= and sort=True.",
                stacklevel=3,
            )
            return


def _counts(sizes: Any, n: int) -> list[int]:
    if np.ndim(sizes) != 1:
        raise TypeError(f"sizes must list every part, as in [0.8, 0.2]; got {sizes!r}.")
    sizes = list(jax.device_get(sizes))
    values = [checks.exact("sizes", size) for size in sizes]
    shown = f"got [{', '.join(map(str, sizes))}]"
    if any(value < 0 for value in values):
        raise ValueError(f"sizes must not be negative, {shown}.")
    if all(isinstance(size, numbers.Integral) for size in sizes):
        if sum(values) != n:
            raise ValueError(
                f"sizes must sum to the {n} examples, {shown}. Add a part for the rest."
            )
        return list(map(int, values))
    if abs(float(sum(values)) - 1) > 1e-6:
        raise ValueError(f"Fractional sizes must sum to 1, {shown}. Add a part for the rest.")
    ends = [min(end, n) for end in itertools.accumulate(math.floor(v * n) for v in values[:-1])]
    return np.diff([0, *ends, n]).tolist()
