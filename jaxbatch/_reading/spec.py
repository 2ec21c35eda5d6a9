"""What a source says about itself. The feed decides how to read a leaf from this alone."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked

Place: TypeAlias = Literal["device", "memory", "storage", "remote"]
"""Where rows come from.

- `"device"`: from JAX arrays, so they are read inside a compiled program.
- `"memory"`: from NumPy arrays, so the training process copies them, even beside workers.
- `"storage"`: from a disk, a library's handle or the user's code. Worker processes may read them.
- `"remote"`: from a server. That is storage for which each read is a request.
"""


@dataclasses.dataclass(frozen=True)
class RowType:
    """The shape and the dtype of one row of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    """A dtype such as `np.dtype("int32")`, and not a type such as `np.int32`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def repeated(self, length: int) -> "RowType":
        """Return the type of a row that holds `length` of these."""
        return RowType((length, *self.shape), self.dtype)

    def padded(self, length: int) -> PyTree:
        """Return the types of a sequence of these that is padded to `length`, and of its mask."""
        mask = RowType((length,), np.dtype(bool))
        return Masked._make([self.repeated(length), mask])


OBJECTS = RowType((), np.dtype(object))
"""The type of a row that is one Python object, such as a string."""


class Chunking(NamedTuple):
    """Describes data that is decoded a chunk of rows at a time, as Parquet and Zarr are."""

    edges: np.ndarray | None
    """The first row of each chunk, and then the end. It is `None` if a view mixes the chunks."""
    total_bytes: int
    """The size of all the chunks, once they are decoded."""
    chunk_bytes: int
    """The size of the largest chunk, once it is decoded."""
    assumed_edges: np.ndarray | None = None
    """The edges that `Chunks` follows by default, if those are not the true ones.

    That is so only for a slice of a lazy array that begins inside a chunk. `Chunks` cuts it evenly
    from its first row, and the orders of saved runs depend on that.
    """
    is_shared: bool = False
    """Whether a row may also need values from the chunks beside its own, as a window does."""
    columns: frozenset[tuple[Hashable, str]] = frozenset()
    """Each table and column that the source reads. A table's columns are fetched together."""
    all_columns_factor: float = 1.0
    """For records, the two sizes are those of the largest column. Multiply by this for all."""
    allows_single_rows: bool = False
    """Whether single rows can also be read without their chunks, as from a plain file on a disk."""
    has_user_dataset: bool = False
    """Whether some columns come from a dataset of the user's, which may be slower than chunks."""

    @property
    def default_edges(self) -> np.ndarray | None:
        """The edges that `Chunks` follows, unless it is given others."""
        if self.assumed_edges is not None:
            return self.assumed_edges
        return self.edges

    def renumbered(self, rows_before: Callable[[np.ndarray], np.ndarray]) -> "Chunking":
        """Return the same chunks for a source that is built on this data, such as `Windows`.

        `rows_before(edges)` says how many of that source's rows begin before each edge.
        """
        chunks = self
        if self.edges is not None:
            chunks = chunks._replace(edges=np.unique(rows_before(self.edges)))
        if self.assumed_edges is not None:
            chunks = chunks._replace(assumed_edges=np.unique(rows_before(self.assumed_edges)))
        return chunks

    def mixed(self) -> "Chunking":
        """Return the same chunks for a source whose rows do not follow them."""
        return self._replace(edges=None, assumed_edges=None)

    def with_all_columns(self) -> "Chunking":
        """Return the same edges, with the sizes of all the columns together."""
        return self._replace(
            total_bytes=int(self.total_bytes * self.all_columns_factor),
            chunk_bytes=int(self.chunk_bytes * self.all_columns_factor),
            all_columns_factor=1.0,
        )

    def reading_all(self, everything: Sequence["Chunking"]) -> "Chunking":
        """Return these edges and sizes for a source that reads the chunks of `everything`."""
        total_bytes = sum(chunks.total_bytes * chunks.all_columns_factor for chunks in everything)
        return self._replace(
            is_shared=any(chunks.is_shared for chunks in everything),
            columns=frozenset().union(*(chunks.columns for chunks in everything)),
            all_columns_factor=max(1.0, total_bytes / max(self.total_bytes, 1)),
            allows_single_rows=all(chunks.allows_single_rows for chunks in everything),
            has_user_dataset=any(chunks.has_user_dataset for chunks in everything),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What the rows of a source are, and where they come from. Most need only the first two."""

    row: PyTree
    """The type of one row, as a pytree of `RowType`. It is `None` if only reading can tell."""
    place: Place
    chunks: Chunking | None = None
    """The chunks, if rows are decoded a chunk at a time."""
    padded: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The greatest length of each field that is padded. The field `""` is the whole row."""
    masks_errors: bool = False
    """Whether a batch is a `Masked` that is false where a row could not be read."""
    needs_keys: bool = False
    """Whether reading draws random numbers. Only a source of records may: spans carry no keys."""
    runs_user_code: bool = False
    """Whether reading enters the user's code or an open handle, and so wants only one thread."""
    files_checksum: int = 0
    """A checksum of the names and sizes of the source's files. Hosts and states compare it."""

    @property
    def is_typed(self) -> bool:
        """Whether the shapes and dtypes of a row are known before it is read."""
        return self.row is not None

    @property
    def is_array(self) -> bool:
        """Whether a row is a single array of a known type."""
        return isinstance(self.row, RowType)

    @property
    def row_bytes(self) -> int:
        return sum(row.nbytes for row in jax.tree.leaves(self.row))


def common_place(places: Iterable[Place]) -> Place:
    """Return the place of a source that reads from all these places."""
    distinct = set(places)
    if len(distinct) == 1:
        return distinct.pop()
    if "remote" in distinct:
        return "remote"
    return "storage"
