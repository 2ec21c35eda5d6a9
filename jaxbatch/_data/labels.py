"""The arguments that give each row a label, such as its class, its group or its episode.

A label may be of any type. `labels_of` checks such an argument. `numbered` also replaces the labels
by small integers, which is how `stratify` and the sampler `Buckets` work with them.
"""

from typing import Any

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import as_objects, is_traced


def labels_of(name: str, labels: Any, n: int) -> np.ndarray:
    """Return the argument `name` as a vector, which has to hold a label for each of `n` rows."""
    if isinstance(labels, list | tuple):
        labels = as_objects(labels)  # NumPy would round wide integers, and pad strings.
    if not is_traced(labels):
        labels = dtypes.to_numpy(labels, name)
    labels = checks.concrete(name, labels)
    if labels.shape != (n,):
        raise ValueError(
            f"{name} must have one label for each of the {n} rows, got shape {labels.shape}. "
            f"{_fix_for_shape(labels.ndim)}"
        )

    if labels.dtype == object:
        is_missing = np.array([_is_missing(label) for label in labels])
    else:
        # Only NaN and NaT differ from themselves.
        is_missing = labels != labels
    if is_missing.any():
        row = is_missing.argmax()
        raise ValueError(
            f"{name} is {labels[row]} in row {row}. Give such rows a label of their own, or leave "
            "them out with subset."
        )
    return labels


def numbered(name: str, labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct labels from 0, in sorted order.

    Return the number of each row's label, in the smallest dtype that suffices, and how many rows
    have each number. For example, `["b", "a", "b"]` gives `[1, 0, 1]` and `[1, 2]`.
    """
    labels = labels_of(name, labels, n)
    if labels.dtype == object:
        distinct = sorted(set(labels), key=_sort_key)
        number_of = {label: number for number, label in enumerate(distinct)}
        numbers = np.fromiter((number_of[label] for label in labels), np.int64, n)
    elif labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < n:
        # Small integers can index a table, which is much quicker than the sort in `np.unique`.
        occurs = np.bincount(labels.astype(np.int64)) > 0
        number_by_label = np.cumsum(occurs) - 1
        numbers = number_by_label[labels]
    else:
        _, numbers = np.unique(labels, return_inverse=True)
    sizes = np.bincount(numbers)
    return numbers.astype(np.min_scalar_type(len(sizes))), sizes


def _fix_for_shape(ndim: int) -> str:
    """Return the advice for labels of the wrong shape, which have `ndim` axes."""
    if ndim == 0:
        return 'Pass the column itself, such as data["label"].'
    if ndim == 1:
        return (
            "Take them from these very rows, after any split or subset. For the lengths of runs, "
            "such as episodes, pass np.repeat(np.arange(len(lengths)), lengths)."
        )
    return (
        "Pass labels.argmax(1) for one-hot labels. For several columns, such as heights and "
        "widths, pass np.unique(labels, axis=0, return_inverse=True)[1]."
    )


def _is_missing(label: Any) -> bool:
    """Return whether a label is `None`, NaN, NaT or pandas' NA."""
    if label is None:
        return True
    # NaN and NaT are not equal to themselves. With NA, the comparison gives no boolean at all.
    equals_itself = label == label
    return equals_itself is not True and equals_itself is not np.True_


def _sort_key(label: Any) -> tuple[bool, bool, Any]:
    """Sort numbers before bytes, and bytes before strings, since Python cannot compare them."""
    return isinstance(label, str), isinstance(label, bytes), label
