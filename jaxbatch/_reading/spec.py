"""What a source says about itself, so that nothing has to ask for its class."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, first_difference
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
    assumed_edges: np.ndarray | None = None
    """For a slice of a lazy array: its edges if it began with a chunk. Saved orders use them."""
    is_shared: bool = False
    """Whether rows also read values from the chunks beside their own, as windows do."""
    columns: frozenset[tuple[Hashable, str]] = frozenset()
    """The tables and the names of the columns that it reads, so that they are fetched together."""
    with_others: float = 1.0
    """For records, the sizes are their largest column's. All columns take this many times that."""
    is_optional: bool = False
    """Whether single rows can be read without their chunks, as from a plain file on a disk."""

    @property
    def default_edges(self) -> np.ndarray | None:
        """The edges that `Chunks` follows, unless it is given others."""
        return self.edges if self.assumed_edges is None else self.assumed_edges

    def renumbered(self, rows_before: Callable[[np.ndarray], np.ndarray]) -> "Chunking":
        """The same chunks, for a source that has `rows_before(edges)` before each of the edges."""
        edges, assumed = (
            x if x is None else np.unique(rows_before(x)) for x in (self.edges, self.assumed_edges)
        )
        return self._replace(edges=edges, assumed_edges=assumed)

    def with_all_columns(self) -> "Chunking":
        total, chunk = (int(x * self.with_others) for x in (self.total_bytes, self.chunk_bytes))
        return self._replace(total_bytes=total, chunk_bytes=chunk, with_others=1.0)

    def beside(self, everything: Sequence["Chunking"]) -> "Chunking":
        """These edges and sizes, for a source that reads `everything`."""
        total = sum(chunks.total_bytes * chunks.with_others for chunks in everything)
        return self._replace(
            is_shared=any(chunks.is_shared for chunks in everything),
            columns=frozenset().union(*(chunks.columns for chunks in everything)),
            is_optional=all(chunks.is_optional for chunks in everything),
            with_others=max(1.0, total / max(self.total_bytes, 1)),
        )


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
    series: np.ndarray | None = None
    """If its rows are windows of a `Ragged`: how many each sequence has."""
    axis: str | None = None
    """The name of its first dimension, if its library names them."""
    is_verbatim: bool = False
    """Whether its records are all a reader's, which `examples` gives uncollated."""
    listing: int = 0
    """For a store that a reader made: a checksum of the names and sizes of its files."""
    is_remote: bool = False
    """For a store: whether each read is a request, so that long ranges are worth fetching."""

    @property
    def is_array(self) -> bool:
        return isinstance(self.row, RowType)

    @property
    def row_bytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.row))


def check_side_by_side(specs: Mapping[str, Spec]) -> None:
    """Leaves of equal length may still be such that row `i` of one is not that of another."""
    series = [(name, spec.series) for name, spec in specs.items() if spec.series is not None]
    for name, counts in series[1:]:
        if (at := first_difference(counts, series[0][1])) is not None:
            raise ValueError(
                f"{name} and {series[0][0]} differ in the number of windows of series {at}, so "
                "windows of different series would be paired. Give each series the same length in "
                "both, or lengths that differ as those of the windows do."
            )
    if len(axes := {spec.axis: name for name, spec in specs.items() if spec.axis}) > 1:
        (axis, name), (other_axis, other), *_ = axes.items()
        warnings.warn(
            f"{name} begins with the dimension {axis!r}, but {other} with {other_axis!r}, and a "
            f"row pairs the two by position. Put the same one first in each, as with "
            f"dataset.transpose({axis!r}, ...), and leave out the variables that lack it.",
            stacklevel=4,
        )
