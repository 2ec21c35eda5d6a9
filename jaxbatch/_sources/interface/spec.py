"""What a source says about itself, so that nothing has to ask for its class."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked


@dataclasses.dataclass(frozen=True)
class RowType:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def repeated(self, length: int) -> "RowType":
        return RowType((length, *self.shape), self.dtype)

    def padded(self, length: int) -> PyTree:
        """That of a sequence of these, which is padded to `length`."""
        return Masked._make([self.repeated(length), RowType((length,), np.dtype(bool))])


class Chunking(NamedTuple):
    """How data is stored that can only be read a chunk at a time."""

    edges: np.ndarray | None
    """The row at which each chunk begins, and the end; `None` if a view has mixed the chunks."""
    total_bytes: int
    chunk_bytes: int
    """The size of the largest chunk. Both sizes are after decoding."""


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What a source gives, and how it is stored."""

    row: PyTree
    """One row, as a pytree of `RowType`. It is `None` for records, whose shapes nobody knows
    until they are read."""
    place: Literal["device", "memory", "storage"]
    chunks: Chunking | None = None
    padded: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The greatest length of each field that is padded. The whole row is the field ""."""
    masks_errors: bool = False
    random: bool = False
    """Whether requests need keys."""
    parts: tuple[int, ...] = ()
    """The sizes of the datasets, if it is a lazy `concat`."""
    overlaps: bool = False
    """Whether different rows share values, as windows may."""

    @property
    def is_array(self) -> bool:
        return isinstance(self.row, RowType)

    @property
    def row_bytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.row))
