"""`numpy_collate` is the `collate_fn` that makes PyTorch's `DataLoader` give NumPy.

It is the core's `stack` with PyTorch's conventions. `NumpyLoader` stacks its batches the same way.
"""

from collections.abc import Sequence
from typing import Any

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._reading.stack import stack


def numpy_collate(examples: Sequence[Any]) -> PyTree:
    """Stack examples into NumPy arrays.

    Tuples and lists become a list of stacked fields. Dicts and named tuples keep their structure.

    Examples:
        >>> jb.compat.numpy_collate([(np.zeros(2), 1), (np.ones(2), 0)])[1]
        array([1, 0])
    """
    if len(examples) == 0:
        raise ValueError("examples is empty. There must be at least one to collate.")
    indices = range(len(examples))
    return stack(examples, indices, dtypes.x64_enabled(), like_torch=True)
