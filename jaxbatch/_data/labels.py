"""Arguments that give each row a label of any type, such as its class or its episode."""

from typing import Any

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import as_objects, is_traced

_FIXES = {  # for labels of the wrong shape, by their number of axes
    0: 'Pass the column itself, such as data["label"].',
    1: "Take them from these very rows, after any split or subset. For the lengths of runs, such "
    "as episodes, pass np.repeat(np.arange(len(lengths)), lengths).",
    2: "Pass labels.argmax(1) for one-hot labels. For several columns, such as heights and widths, "
    "pass np.unique(labels, axis=0, return_inverse=True)[1].",
}


def labels_of(name: str, labels: Any, n: int) -> np.ndarray:
    """The argument `name`, as a vector with a label of any type for each of `n` rows."""
    if isinstance(labels, list | tuple):  # NumPy would round wide integers, and pad strings
        labels = as_objects(labels)
    labels = checks.concrete(name, labels if is_traced(labels) else dtypes.to_numpy(labels, name))
    if labels.shape != (n,):
        fix = _FIXES[min(labels.ndim, 2)]
        raise ValueError(
            f"{name} must have one label for each of the {n} rows, got shape {labels.shape}. {fix}"
        )
    if labels.dtype == object:
        missing = np.array(
            [x is None or ((x == x) is not True and (x == x) is not np.True_) for x in labels]
        )
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(
            f"{name} is {labels[missing.argmax()]} in row {missing.argmax()}. Give such rows a "
            "label of their own, or leave them out with subset."
        )
    return labels


def numbered(name: str, labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's label as a small number, in sorted order, and how often each occurs."""
    labels = labels_of(name, labels, n)
    if labels.dtype == object:
        distinct = sorted(set(labels), key=lambda x: (isinstance(x, str), isinstance(x, bytes), x))
        number_of = {label: number for number, label in enumerate(distinct)}
        numbers = np.fromiter(map(number_of.__getitem__, labels), np.int64, n)
    elif labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < n:
        numbers = (np.cumsum(np.bincount(labels.astype(np.int64)) > 0) - 1)[labels]
    else:
        numbers = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(numbers)
    return numbers.astype(np.min_scalar_type(len(sizes))), sizes
